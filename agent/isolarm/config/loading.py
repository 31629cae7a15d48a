"""The top-level config model, and the loading of a config file."""

from pathlib import Path
from typing import Annotated, Any

import tzlocal
from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError

from isolarm.api import ConfigPath, Zone
from isolarm.config.cluster import ClusterSettings
from isolarm.config.document import Document, Location
from isolarm.config.heartbeat import HeartbeatSettings
from isolarm.config.web import WebSettings
from isolarm.delivery.settings import (
    HEALTH_SOURCE,
    AlertSettings,
    OneOrMore,
    SinkSettings,
    SinkSpec,
)
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.settings import SourceSettings, SourceSpec
from isolarm.registry import Registry, create_spec_validator, get_default_registry


def _parse_switch(value: Any) -> Any:
    keyword = str(value).lower()
    if keyword in ("false", "off", "no"):
        return None
    return {} if keyword in ("true", "on", "yes") else value


class Config(AlertSettings):
    state_dir: ConfigPath = Path("state")
    """Where state is kept. Under systemd, or for a config in /etc/isolarm: /var/lib/isolarm."""
    timezone: Zone = Field(default_factory=tzlocal.get_localzone)
    """For times without a zone, and for daily seasonality; by default, the host's."""
    web: Annotated[WebSettings | None, BeforeValidator(_parse_switch)] = WebSettings()
    """The page, or false for none."""
    heartbeat: HeartbeatSettings | None = None
    """A dead man's switch, which is pinged while the engine is healthy."""
    watch: bool = False
    """Reload whenever this file is saved, as on SIGHUP."""
    plugin_dirs: OneOrMore[ConfigPath] = []
    """Directories whose Python files are plugins."""
    detect: DetectSettings = Field(default_factory=DetectSettings)
    """The default detection settings of every source."""
    sources: dict[str, Annotated[SourceSpec, create_spec_validator("source", SourceSettings)]] = {}
    """What to watch, by a name of your choice."""
    sinks: dict[str, Annotated[SinkSpec, create_spec_validator("sink", SinkSettings)]] = {}
    """Where alerts go, by a name of your choice."""
    cluster: ClusterSettings | None = None
    """Makes `run` an agent, whose windows are scored by the cluster's `worker` processes."""

    _registry: Registry = PrivateAttr(default_factory=get_default_registry)
    _text: bytes = b""

    @property
    def registry(self) -> Registry:
        return self._registry

    @property
    def text(self) -> bytes:
        """The raw content of the config file."""
        return self._text

    def resolve_source_settings(self, source: SourceSpec) -> SourceSettings:
        """Return the settings of `source`, with defaults from its plugin and the top level."""
        options = source.options
        detect = {key: getattr(options.detect, key) for key in options.detect.model_fields_set}
        resolved = {
            "detect": self.detect.model_copy(update=detect),
            "timezone": options.timezone or self.timezone,
            "step": options.step or source.plugin.default_step,
            "by": source.plugin.default_by if options.by is None else options.by,
        }
        if "format" not in options.model_fields_set and source.plugin.default_format != "auto":
            resolved["format"] = self.registry.create_spec("parser", source.plugin.default_format)
        return options.model_copy(update=resolved)


def load_config(path: Path) -> Config:
    """Load and validate `path`. Raise a ConfigError that lists every error."""
    document = Document(path)
    parse_error_locations = set(document.errors)
    values = {key: value for key, value in document.data.items() if value is not None}
    registry = _build_registry(document)
    context = {"directory": document.directory, "registry": registry}
    if HEALTH_SOURCE in _list_names(values, "sources"):
        document.add_error(("sources", HEALTH_SOURCE), "this name is reserved for health alerts")
    try:
        config = Config.model_validate(values | {"state_dir": document.state_dir}, context=context)
    except ValidationError as error:
        for item in error.errors():
            if item["loc"] not in parse_error_locations:
                document.add_error(item["loc"], item["msg"])
    for location, message in _find_unknown_names(values):
        document.add_error(location, message)
    document.raise_errors()
    for location, message in _find_unreachable_callbacks(config):
        document.add_error(location, message)
    document.raise_errors()
    config._registry, config._text = registry, document.text
    return config


def _build_registry(document: Document) -> Registry:
    """Load `plugin_dirs`. This precedes validation, which looks up plugins by name."""
    entries = document.data.get("plugin_dirs") or []
    directories = []
    for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        directory = document.resolve_path(entry)
        try:
            next(directory.iterdir(), None)
            directories.append(directory)
        except OSError as error:
            document.add_error(("plugin_dirs", index), f"cannot read {directory}: {error.strerror}")
    default = get_default_registry()
    return Registry([*default.directories, *directories]) if directories else default


def _find_unknown_names(values: dict[str, Any]) -> list[tuple[Location, str]]:
    """Check references to sources and sinks separately, so that other errors do not hide them."""
    section = {key: value for key, value in values.items() if key in AlertSettings.model_fields}
    try:
        alerts = AlertSettings.model_validate(section)
    except ValidationError:
        return []
    errors = alerts.find_unknown_names(_list_names(values, "sources"), _list_names(values, "sinks"))
    # A cluster's rules also cover the sources of other agents.
    is_cluster = bool(values.get("cluster"))
    return [(path, text) for path, text in errors if not (is_cluster and path[-1] == "source")]


def _find_unreachable_callbacks(config: Config) -> list[tuple[Location, str]]:
    return [
        (("sinks", name), "its buttons need `public_url` and the page, which receives the clicks")
        for name, spec in config.sinks.items()
        if spec.plugin.get_action_mode(spec.options) == "callback"
        if not (config.public_url and config.web)
    ]


def _list_names(values: dict[str, Any], section: str) -> list[str]:
    return list(values[section]) if isinstance(values.get(section), dict) else []
