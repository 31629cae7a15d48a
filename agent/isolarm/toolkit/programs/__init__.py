"""What is known about particular programs' logs, as data: `builtin.yaml` and the config."""

import functools
from importlib import resources
from typing import Annotated, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator

from isolarm.api.options import Options
from isolarm.toolkit.programs.syntax import check_pattern
from isolarm.util.validation import as_list

LevelName = Literal["debug", "info", "warning", "error", "critical"]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Patterns = Annotated[
    tuple[Annotated[str, AfterValidator(check_pattern)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Program(Options):
    """How to recognise one program's log records, and what their parts mean."""

    lines: Patterns = ()
    """Patterns for its text lines, such as `... served {path} {status:int} {latency_ms:int}`."""
    preambles: Patterns = ()
    """Patterns for header lines, which form one record with the lines after them."""
    continuations: Patterns = ()
    """Patterns for lines that belong to the record before them."""
    exceptions: Patterns = ()
    """Patterns for the first line of a stack trace."""
    wrappers: Patterns = ()
    """Patterns for lines whose `message` may be one line of a stack trace."""
    prefixes: Patterns = ()
    """Patterns for a prefix before other programs' lines, which the `prefixed` format removes."""
    keys: Names = ()
    """Keys that, all together, identify its JSON or logfmt records."""
    rename: dict[str, str] = {}
    """New names for keys of those records, such as `time`, `level`, `message` or `status`."""
    levels: dict[str, LevelName] = {}
    """The meaning of its own level names or numbers."""
    default_level: LevelName | None = None
    """The level of its records that state none."""
    units: dict[str, Literal["s", "ms", "us", "ns"]] = {}
    """The units of durations that it writes as bare numbers, by field."""
    ids: Names = ()
    """Numeric fields that are not measurements."""


@functools.cache
def load_builtin_programs() -> dict[str, Program]:
    text = resources.files(__name__).joinpath("builtin.yaml").read_text(encoding="utf-8")
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {name: Program(**entry) for name, entry in entries.items()}
