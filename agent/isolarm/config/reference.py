"""Generates the config reference from the options models. Run this module to print it."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import ByteSize, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from isolarm import registry
from isolarm.api import Options
from isolarm.config.loading import Config
from isolarm.delivery.settings import SinkSettings
from isolarm.engine.detection.settings import Voter
from isolarm.engine.settings import SourceSettings
from isolarm.util.durations import format_duration, parse_duration

COMMON_OPTIONS: dict[registry.PluginKind, type[Options]] = {
    "source": SourceSettings,
    "parser": Options,
    "detector": Voter,
    "sink": SinkSettings,
}
"""The keys that the core reads from every section of a kind."""

_PREAMBLE = """\
# Reference

Every key of the config. `make docs` writes this page from the code, so change the docstrings there.
[Configuration](configuration.md) says how values are written.
"""


class OptionHelp(NamedTuple):
    name: str
    default: str | None
    """The default in config syntax; None for a required option."""
    description: str
    section: type[Options] | None
    """The nested model, if the option is a section."""


def get_summary(plugin: type[Any]) -> str:
    """Return the first line of the docstring of `plugin`, or else of its module."""
    text = plugin.__doc__ or inspect.getdoc(inspect.getmodule(plugin)) or ""
    return text.strip().partition("\n")[0]


def describe_options(model: type[Options]) -> list[OptionHelp]:
    entries = []
    for name, field in model.model_fields.items():
        parts = [*_walk_annotation(field.annotation), *field.metadata]
        text = " ".join((field.description or "").split())
        literals = [part for part in parts if get_origin(part) is Literal]
        choices = [choice for literal in literals for choice in get_args(literal)]
        if not all(str(choice) in text for choice in choices):
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        if SecretStr in parts:
            text += " A secret."
        models = (part for part in parts if inspect.isclass(part) and issubclass(part, Options))
        entries.append(OptionHelp(name, _format_default(field, parts), text, next(models, None)))
    return entries


def _walk_annotation(annotation: Any) -> Iterator[Any]:
    """Yield `annotation` and, recursively, its type arguments."""
    yield annotation
    if get_origin(annotation) is not registry.PluginSpec:  # each plugin has its own table
        for argument in get_args(annotation):
            yield from _walk_annotation(argument)


def _format_default(field: FieldInfo, parts: list[Any]) -> str | None:
    value, extra = field.default, field.json_schema_extra
    if field.is_required():
        return None
    if isinstance(extra, dict) and "default" in extra:
        return str(extra["default"])
    if field.default_factory or value is None or isinstance(value, Options):
        return ""
    if isinstance(value, ByteSize):
        return value.human_readable().replace(".0", "")
    if isinstance(value, SecretStr):  # a default value is public
        return value.get_secret_value()
    if any(getattr(part, "func", None) is parse_duration for part in parts):
        return format_duration(value)
    serialized = to_json(value, fallback=str).decode()
    return "" if serialized in ("[]", "{}") else serialized.strip('"').replace('","', '", "')


class _ReferencePage:
    def __init__(self) -> None:
        self.lines = [_PREAMBLE]
        self._titles: dict[type[Options], str] = {}

    def add_table(self, model: type[Options], path: str, exclude: Collection[str] = ()) -> None:
        """Add the table of `model`, then those of its sections that are not yet on the page."""
        rows, sections = [], []
        for name, default, text, section in describe_options(model):
            if name in exclude:
                continue
            if section and section not in self._titles:
                self._titles[section] = f"{path}{name}"
                sections.append(section)
            if section:
                title = self._titles[section]
                text += f" See [`{title}`](#the-keys-of-{title.replace('.', '')})."
            default_cell = "required" if default is None else default and f"`{default}`"
            cells = (cell.replace("|", "\\|") for cell in (f"`{name}`", default_cell, text))
            rows.append(f"| {' | '.join(cells)} |")
        if rows:
            self.lines += ["| Key | Default | Meaning |", "| --- | --- | --- |", *rows, ""]
        for section in sections:
            title = self._titles[section]
            self.lines.append(f"{'####' if path else '###'} The keys of `{title}`\n")
            self.add_table(section, f"{title}.")


def render_reference() -> str:
    page = _ReferencePage()
    page.lines.append("## The top level\n")
    page.add_table(Config, "")
    base: Any
    for kind, base in registry.BASE_CLASSES.items():
        page.lines.append(f"## {kind.capitalize()}s\n")
        if COMMON_OPTIONS[kind].model_fields:
            page.lines.append(f"### Every {kind}\n")
            page.add_table(registry.build_options_model(base, COMMON_OPTIONS[kind]), f"{kind}.")
        for name, plugin in registry.get_default_registry().load_all(kind).items():
            if registry.is_built_in(plugin):
                page.lines += [f"### The `{name}` {kind}\n", f"{get_summary(plugin)}\n"]
                page.add_table(plugin.Options, f"{name}.", exclude=base.Options.model_fields)
    return "\n".join(page.lines)


if __name__ == "__main__":
    print(render_reference(), end="")
