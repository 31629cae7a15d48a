"""Keeps one parser instance per origin of a source, and detects the format if none is set."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import Struct

from isolarm.api import Labels, Lines, Parser, ParserContext, Record, Records, Sample, Samples
from isolarm.registry import ParserSpec, Registry
from isolarm.state import State, Table
from isolarm.util.masking import mask_secrets

Parsed = Records | Samples

MIN_CONFIDENCE = 0.5
MAX_UNDETECTED_LINES = 30
"""With this many lines buffered, the best parser is selected even below `MIN_CONFIDENCE`."""


class _StoredParser(NamedTuple):
    name: str
    saved: Any
    """The result of `Parser.save`."""


class _UndetectedLines(Struct):
    """The buffered lines, with secrets masked, of an origin that has no parser yet."""

    data: bytes
    labels: Labels
    written: float | None


_StoredOrigin = _StoredParser | _UndetectedLines


class ParserPool:
    def __init__(
        self, spec: ParserSpec | None, context: ParserContext, registry: Registry, state: State
    ) -> None:
        """If `spec` is None, each origin gets the parser with the highest `sniff` confidence."""
        self._spec = spec
        self._context = context
        self._registry = registry
        self._table: Table[str, _StoredOrigin] = Table(state, str, _StoredOrigin)
        self._parsers: dict[str, tuple[str, Parser]] = {}
        self._undetected: dict[str, Lines] = {}
        """The buffered lines of each origin whose format is not known yet."""
        self._unflushed: dict[str, Lines] = {}
        """The last `Lines`, without data, of each origin that may have buffered input."""
        self.formats: frozenset[str] = frozenset()
        """The names of the parsers that have been used."""
        for origin, stored in self._table.load().items():
            if isinstance(stored, _UndetectedLines):
                self._undetected[origin] = Lines(stored.data, origin, stored.labels, stored.written)
                self._unflushed[origin] = replace(self._undetected[origin], data=b"")
            elif stored.name in ([spec.name] if spec else registry.list_plugins("parser")):
                origin_spec = spec or registry.create_spec("parser", stored.name)
                self._create_parser(origin, origin_spec, stored.saved)

    def list_unflushed(self) -> list[Lines]:
        return list(self._unflushed.values())

    def get_unflushed(self, origin: str) -> Lines | None:
        return self._unflushed.get(origin)

    def parse(self, lines: Lines) -> Parsed | None:
        origin = lines.origin
        self._unflushed[origin] = replace(lines, data=b"")
        self._table.save(origin, lambda: self._dump(origin))
        if origin not in self._parsers:
            if buffered := self._undetected.pop(origin, None):
                lines = replace(lines, data=buffered.data + lines.data)
            confidence, spec = (1.0, self._spec) if self._spec else self._detect_format(lines)
            if confidence < MIN_CONFIDENCE and lines.data.count(b"\n") < MAX_UNDETECTED_LINES:
                self._undetected[origin] = lines
                return None
            self._create_parser(origin, spec)
        return as_columns(self._parsers[origin][1].parse(lines))

    def flush(self, origin: str) -> list[Parsed]:
        """Parse and return the buffered input of `origin`, which has ended or is idle."""
        self._unflushed.pop(origin, None)
        flushed = []
        if buffered := self._undetected.pop(origin, None):
            _, spec = self._detect_format(buffered)
            flushed.append(as_columns(self._create_parser(origin, spec).parse(buffered)))
        if origin in self._parsers:
            flushed.append(self._parsers[origin][1].flush())
            self._table.save(origin, lambda: self._dump(origin))
        return [parsed for parsed in flushed if parsed is not None]

    def remove_origin(self, origin: str) -> None:
        for table in (self._parsers, self._undetected, self._unflushed):
            table.pop(origin, None)
        self._table.save(origin, None)

    def _create_parser(self, origin: str, spec: ParserSpec, saved: Any = None) -> Parser:
        parser: Parser = spec.create(self._context)
        if saved is not None:
            parser.restore(saved)
        self._parsers[origin] = spec.name, parser
        self.formats |= {spec.name}
        return parser

    def _detect_format(self, lines: Lines) -> tuple[float, ParserSpec]:
        """Return the highest confidence of any parser in the first `lines`, and that parser."""
        head = lines.data.split(b"\n", 2 * MAX_UNDETECTED_LINES)[:-1]
        sample = replace(lines, data=b"\n".join([*head, b""]))
        confidences: dict[str, float] = {}
        for name in sorted(self._registry.list_plugins("parser")):
            with suppress(Exception):  # A broken parser must affect only the configs that name it.
                confidences[name] = self._registry.sniff(name, sample, self._context)
        best = max(confidences, key=confidences.__getitem__)
        return confidences[best], self._registry.create_spec("parser", best)

    def _dump(self, origin: str) -> _StoredOrigin | None:
        if buffered := self._undetected.get(origin):
            lines = buffered.data.decode(errors="replace").split("\n")
            masked = "\n".join(map(mask_secrets, lines)).encode()
            return _UndetectedLines(masked, buffered.labels, buffered.written)
        if origin not in self._parsers:
            return None
        name, parser = self._parsers[origin]
        return _StoredParser(name, parser.save())


def as_columns(data: Parsed | Sequence[object]) -> Parsed | None:
    """Convert a list of `Record` or `Sample` items to columns. Return None for an empty list."""
    if isinstance(data, Records | Samples):
        return data
    if not data:
        return None
    if isinstance(data[0], Record):
        return Records.of(item for item in data if isinstance(item, Record))
    if isinstance(data[0], Sample):
        return Samples.of(item for item in data if isinstance(item, Sample))
    raise TypeError(f"expected lines, records or samples, but got a {type(data[0]).__name__}")
