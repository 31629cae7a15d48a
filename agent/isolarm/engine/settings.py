"""The options that every source has, whatever its type."""

from typing import Annotated

import tzlocal
from pydantic import BeforeValidator, Field

from isolarm.api import Duration, Options, Source, Zone
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.registry import ParserSpec, PluginSpec, create_spec_validator
from isolarm.toolkit.programs import Program
from isolarm.util.validation import as_list

Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]

Format = Annotated[
    Annotated[ParserSpec, create_spec_validator("parser")] | None,
    BeforeValidator(lambda value: None if str(value).lower() == "auto" else value),
]


class SourceSettings(Options):
    format: Format = None
    """The parser for its lines: a name, a mapping with `type` and options, or `auto`."""
    programs: dict[str, Program] = {}
    """Additions, by name, to the table of programs whose log layouts are known."""
    step: Annotated[Duration, Field(ge=0.1)] | None = None
    """The window length. Default: a table's row interval, 1m for logs, and 10s otherwise."""
    by: Names | None = None
    """The labels, columns or log fields that split it into streams."""
    include: Names = ()
    """Patterns, such as `http_*`, for the only metrics to keep."""
    exclude: Names = ()
    """Patterns for metrics to exclude."""
    labels: dict[str, str] = {}
    """Labels to add to its alerts."""
    timezone: Zone | None = None
    """The time zone of its timestamps. Default: the config's."""
    lateness: Duration = 300.0
    """The maximum time that a window stays open for late or out-of-order records."""
    max_series: int = Field(20_000, ge=1)
    """Further series are dropped, until others have been idle for an hour."""
    detect: DetectSettings = Field(default_factory=DetectSettings)
    """Overrides for keys of the top-level `detect`."""
    measure: MeasureSettings = Field(default_factory=MeasureSettings)
    """The metrics to extract from its log records."""
    hang_after: Duration = 900.0
    """A source that yields nothing for this long is restarted; built-in listeners are not."""

    @property
    def zone(self) -> Zone:
        return self.timezone or tzlocal.get_localzone()


SourceSpec = PluginSpec[Source, SourceSettings]
