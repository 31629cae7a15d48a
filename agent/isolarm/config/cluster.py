"""The config's `cluster` section."""

import importlib.util
import re
import socket
import ssl
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from isolarm.api import ConfigPath, Duration, Options, Secret
from isolarm.config.document import Document
from isolarm.delivery.settings import OneOrMore
from isolarm.util.tls import create_tls_context


def _parse_server_address(text: str) -> str:
    if "@" in text:
        raise ValueError("give credentials as user and password, or token, and not in the address")
    parts = re.fullmatch(r"(?:(nats|tls)://)?([\w.-]+|\[[\w:.%]+\])(?::([0-9]{1,5}))?/?", text)
    if not parts or int(parts[3] or 0) > 65535:
        raise ValueError("write an address such as nats://10.0.0.1:4222 or tls://nats.example.org")
    return f"{parts[1] or 'nats'}://{parts[2]}:{parts[3] or 4222}"


def _validate_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]{1,40}", text):
        raise ValueError("use up to 40 letters, digits and hyphens")
    return text


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


class ClusterTls(Options):
    ca_file: ConfigPath | None = None
    """The authorities to trust, in place of the system's."""
    cert_file: ConfigPath | None = None
    """A client certificate, for servers that ask for one."""
    key_file: ConfigPath | None = None
    """Its private key, unless that is in the same file."""

    def create_context(self) -> ssl.SSLContext:
        return create_tls_context(self.ca_file, self.cert_file, self.key_file)

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        self.create_context()
        return self


class ClusterSettings(Options):
    servers: Annotated[
        OneOrMore[Annotated[str, AfterValidator(_parse_server_address)]], Field(min_length=1)
    ]
    """The addresses of NATS servers with JetStream."""
    name: Annotated[str, AfterValidator(_validate_name)] = "isolarm"
    """Starts the name of every subject, stream and bucket, so that clusters can share servers."""
    agent: Annotated[str, Field(min_length=1, max_length=200, default_factory=socket.gethostname)]
    """The `agent` label of this agent's alerts; by default, the host's name."""
    partitions: Annotated[int, Field(ge=1, le=1024)] = 16
    """The most workers that can share the work. It is the same everywhere, and cannot change."""
    replicas: Annotated[int, Field(ge=1, le=5)] | None = None
    """The servers that hold each message; by default three, or one on a lone server."""
    keep: Annotated[Duration, Field(ge=600)] = 6 * 3600.0
    """How long the servers keep windows, which is the longest that all workers may be away."""
    lease: Annotated[Duration, Field(ge=1, le=60)] = 5.0
    """How long a worker may be silent before others take its place."""
    agent_timeout: Annotated[Duration, Field(ge=30)] | None = 120.0
    """How long an agent may be silent before that raises an alert; null for no alert."""
    spool_mb: Annotated[float, Field(gt=0)] = 128
    """The megabytes that an agent holds while the servers are away. Beyond it the oldest go."""
    user: str | None = None
    """A user's name, with `password`."""
    password: Secret | None = None
    """That user's password."""
    token: Secret | None = None
    """A token, in place of a user."""
    credentials_file: ConfigPath | None = None
    """A `.creds` file, with a user's JWT and seed."""
    tls: ClusterTls | None = None
    """Certificates. This section, like a `tls://` address, makes TLS required."""

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if not all(map(importlib.util.find_spec, ("nats", "nkeys"))):
            raise ValueError("needs nats-py: pip install 'isolarm[cluster]'")
        if (self.user is None) != (self.password is None):
            raise ValueError("give both user and password, or neither")
        if sum(map(bool, (self.user, self.token, self.credentials_file))) > 1:
            raise ValueError("give only one of user, token and credentials_file")
        if path := self.credentials_file:
            content = _read_file(path)
            if b"BEGIN NATS USER JWT" not in content or b"BEGIN USER NKEY SEED" not in content:
                raise ValueError(f"{path} does not hold a user's JWT and seed")
        return self


def load_cluster_settings(document: Document) -> ClusterSettings:
    """Validate only the `cluster` section, so that commands need no access to sinks' secrets."""
    try:
        return ClusterSettings.model_validate(
            document.data["cluster"], context={"directory": document.directory}
        )
    except ValidationError as error:
        for detail in error.errors():
            document.add_error(("cluster", *detail["loc"]), detail["msg"])
        document.raise_errors()
        raise
