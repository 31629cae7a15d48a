"""The config's `heartbeat` section."""

from typing import Annotated

from pydantic import AfterValidator, Field

from isolarm.api import ConfigPath, Duration, Options, Secret
from isolarm.util.validation import check_secret_url


class HeartbeatSettings(Options):
    url: Annotated[Secret, AfterValidator(check_secret_url)]
    """The URL that gets a GET request while the engine is healthy."""
    interval: Annotated[Duration, Field(ge=1)] = 60.0
    """The time between two requests."""
    proxy: Annotated[Secret, AfterValidator(check_secret_url)] | None = None
    """The URL of an HTTP proxy."""
    ca_file: ConfigPath | None = None
    """The CA certificates to trust instead of the system's."""
