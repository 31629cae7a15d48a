"""Discovers plugins through pluggy, and validates the config sections that select them."""

import contextlib
import functools
import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar, cast, overload

import pluggy
from pydantic import GetPydanticSchema, ValidationInfo, create_model
from pydantic_core import core_schema

from isolarm.api import (
    Detector,
    Lines,
    Options,
    Parser,
    ParserContext,
    Plugin,
    Sink,
    Source,
    hookimpl,
)
from isolarm.util.validation import suggest_name

PluginKind = Literal["source", "parser", "detector", "sink"]
BASE_CLASSES: dict[PluginKind, type[Plugin]] = {
    "source": Source,
    "parser": Parser,
    "detector": Detector,
    "sink": Sink,
}

PluginTable = Mapping[str, type[Plugin] | str]
"""Plugins by name: each is a class, or the name of a module that is imported on first use."""

PluginT = TypeVar("PluginT", bound=Plugin, covariant=True)
OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)

hookspec = pluggy.HookspecMarker("isolarm")


class HookSpecs:
    @hookspec
    def isolarm_sources(self) -> PluginTable | None:
        """Register sources."""

    @hookspec
    def isolarm_parsers(self) -> PluginTable | None:
        """Register parsers."""

    @hookspec
    def isolarm_detectors(self) -> PluginTable | None:
        """Register detectors."""

    @hookspec
    def isolarm_sinks(self) -> PluginTable | None:
        """Register sinks."""


class _CoreHooks:
    """Registers `ensemble`, which is in the core because it creates its members by name."""

    @hookimpl
    def isolarm_detectors(self) -> PluginTable:
        return {"ensemble": "isolarm.engine.ensemble"}


class _ImplicitHooks:
    """Hooks for a module that defines none: they register its plugin classes as `name`.

    An entry point may also name one class.
    """

    def __init__(self, name: str, target: object) -> None:
        for kind, base in BASE_CLASSES.items():
            plugin = _find_plugin_class(target, kind) if isinstance(target, ModuleType) else target
            if isinstance(plugin, type) and issubclass(plugin, base):
                setattr(self, f"isolarm_{kind}s", hookimpl(lambda plugin=plugin: {name: plugin}))
        if not vars(self) and not isinstance(target, ModuleType):
            raise TypeError("expected a module, or a Source, Parser, Detector or Sink subclass")


def _find_plugin_class(module: ModuleType, kind: PluginKind) -> type[Plugin] | None:
    """Return the last class of `kind` that `module` defines; earlier ones are usually its bases."""
    for member in reversed(vars(module).values()):
        is_local_class = isinstance(member, type) and member.__module__ == module.__name__
        if is_local_class and issubclass(member, BASE_CLASSES[kind]):
            return cast(type[Plugin], member)
    return None


def _import_file(path: Path) -> ModuleType:
    """Import `path`, caching by content, so that a reload restarts only edited plugins."""
    source_code = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source_code).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source_code, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def find_error_location(file: str, error: BaseException) -> str | None:
    """Return `file:line` of the innermost traceback frame of `error` that is in `file`."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{file}:{frame.lineno}" for frame in frames if frame.filename == file), None)


def is_built_in(plugin: type[Plugin]) -> bool:
    return plugin.__module__.partition(".")[0] in ("isolarm", "isolarm_plugins")


@dataclass(frozen=True)
class PluginSpec(Generic[PluginT, OptionsT]):
    """A plugin class with validated options."""

    name: str
    plugin: type[PluginT]
    options: OptionsT

    def create(self, *arguments: Any, **overrides: Any) -> PluginT:
        """Instantiate the plugin. `overrides` replace options; `arguments` follow the options."""
        options: Any = self.options.model_copy(update=overrides) if overrides else self.options
        return self.plugin(options, *arguments)


ParserSpec = PluginSpec[Parser, Options]


class Registry:
    def __init__(self, directories: Iterable[Path] = ()) -> None:
        self.manager = pluggy.PluginManager("isolarm")
        self.manager.add_hookspecs(HookSpecs)
        self.manager.register(_CoreHooks())
        self.directories: list[Path] = []
        self.load_errors: dict[str, str] = {}
        """The error message of each entry point or file that failed to load, by name."""
        # Register the built-ins first, so that a later plugin can override one by name.
        for entry in sorted(entry_points(group="isolarm"), key=lambda e: e.name != "builtin"):
            self._register(entry.name, entry.value, entry.load)
        for directory in directories:
            self.add_directory(directory)

    def add_directory(self, directory: Path) -> None:
        """Register the plugins in the Python files of `directory`."""
        directory = directory.resolve()
        if directory in self.directories:
            return
        self.directories.append(directory)
        for path in sorted(directory.glob("*.py")):
            if not path.name.startswith(("_", ".", "test_", "conftest.")):
                self._register(path.stem, str(path), functools.partial(_import_file, path))

    def list_plugins(self, kind: PluginKind) -> PluginTable:
        tables: list[PluginTable] = getattr(self.manager.hook, f"isolarm_{kind}s")()
        return {name: plugin for table in reversed(tables) for name, plugin in table.items()}

    def load(self, kind: PluginKind, name: str) -> Any:
        """Return the class of the plugin `name`, or raise ValueError with the reason."""
        # Checked first: a failed override must not silently fall back to the built-in.
        if name in self.load_errors:
            raise ValueError(self.load_errors[name])
        table = self.list_plugins(kind)
        if name not in table:
            failures = "".join(f" ({message})" for message in self.load_errors.values())
            raise ValueError(f"unknown {kind} {name!r}; {suggest_name(name, table)}{failures}")
        plugin: Any = table[name]
        if isinstance(plugin, str):
            try:
                plugin = _find_plugin_class(importlib.import_module(plugin), kind)
            except (Exception, SystemExit) as error:
                raise ValueError(f"the {kind} {name} cannot be loaded: {error}") from error
        if not (isinstance(plugin, type) and issubclass(plugin, BASE_CLASSES[kind])):
            raise ValueError(f"{table[name]} is not a {kind} class or a module that defines one")
        if missing := sorted(getattr(plugin, "__abstractmethods__", ())):
            raise ValueError(f"the {kind} {name} has no {' or '.join(missing)} method")
        return plugin

    def load_all(self, kind: PluginKind) -> dict[str, Any]:
        """Return the classes of `kind` by name, omitting those that fail to load."""
        plugins = {}
        for name in sorted(self.list_plugins(kind)):
            with contextlib.suppress(ValueError):
                plugins[name] = self.load(kind, name)
        return plugins

    def sniff(self, name: str, lines: Lines, context: ParserContext | None = None) -> float:
        """Return the confidence of the parser `name` that `lines` have its format."""
        parser = self.load("parser", name)
        # Built-in parsers that apply the source's `programs` have this method too.
        if context and hasattr(parser, "sniff_with_context"):
            return float(parser.sniff_with_context(lines, context))
        return float(parser.sniff(lines))

    def _register(self, name: str, origin: str, load: Callable[[], Any]) -> None:
        name, hooks = name.lower(), None
        try:
            module = load()
            has_hooks = any(hasattr(module, f"isolarm_{kind}s") for kind in BASE_CLASSES)
            hooks = module if has_hooks else _ImplicitHooks(name, module)
            self.manager.register(hooks)
            for kind in BASE_CLASSES:  # call each hook now, to attribute a failure to this module
                sorted(self.list_plugins(kind), key=str.lower)
        except (Exception, SystemExit) as error:
            if hooks is not None and self.manager.is_registered(hooks):
                self.manager.unregister(hooks)
            location = find_error_location(origin, error) or origin
            self.load_errors[name] = f"{location} failed to load: {type(error).__name__}: {error}"

    @overload
    def create_spec(self, kind: Literal["parser"], section: Any) -> ParserSpec: ...
    @overload
    def create_spec(
        self, kind: Literal["detector"], section: Any, common: type[OptionsT]
    ) -> PluginSpec[Detector, OptionsT]: ...
    @overload
    def create_spec(
        self, kind: Literal["source"], section: Any, common: type[OptionsT]
    ) -> PluginSpec[Source, OptionsT]: ...
    @overload
    def create_spec(
        self,
        kind: PluginKind,
        section: Any,
        common: type[OptionsT],
        context: Mapping[str, Any] | None = None,
    ) -> PluginSpec[Plugin, OptionsT]: ...
    def create_spec(
        self,
        kind: PluginKind,
        section: Any,
        common: type[Options] = Options,
        context: Mapping[str, Any] | None = None,
    ) -> PluginSpec[Plugin, Options]:
        """Validate `section`: a plugin name, or a mapping with `type` and options.

        `common` defines the keys that the core reads from every section of this kind.
        """
        if isinstance(section, str):
            section = {"type": section}
        if not isinstance(section, Mapping) or not section.get("type"):
            raise ValueError(f"needs a type: {', '.join(sorted(self.list_plugins(kind)))}")
        values = dict(section)
        name = str(values.pop("type")).lower()
        plugin = self.load(kind, name)
        try:
            model = build_options_model(plugin, common)
            options = model.model_validate(values, context={**(context or {}), "registry": self})
        except ValueError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise ValueError(f"the {kind} {name} failed to check its options: {reason}") from error
        return PluginSpec(name, plugin, options)


@functools.cache
def get_default_registry() -> Registry:
    """Return the registry of installed packages and of `--plugin-dir` directories."""
    return Registry()


@functools.cache
def build_options_model(plugin: type[Plugin], common: type[Options]) -> type[Options]:
    """Return a model with the fields of both `plugin.Options` and `common`."""
    if issubclass(plugin.Options, common):
        return plugin.Options
    if issubclass(common, plugin.Options):
        return common
    return create_model(plugin.__name__, __base__=(plugin.Options, common))


@dataclass(frozen=True)
class SpecValidator:
    """Converts a config section to a PluginSpec, using the registry in the validation context."""

    kind: PluginKind
    common: type[Options]

    def __call__(self, section: Any, info: ValidationInfo) -> PluginSpec[Plugin, Options]:
        if isinstance(section, PluginSpec):
            return section
        registry: Registry = (info.context or {}).get("registry") or get_default_registry()
        return registry.create_spec(self.kind, section, self.common, info.context)


def create_spec_validator(kind: PluginKind, common: type[Options] = Options) -> GetPydanticSchema:
    """Return the pydantic annotation for a config field that holds a `PluginSpec`."""
    # Unlike PlainValidator, this ignores the field's type, by which only `common` would be dumped.
    schema = core_schema.with_info_plain_validator_function(SpecValidator(kind, common))
    return GetPydanticSchema(lambda *_: schema.copy())
