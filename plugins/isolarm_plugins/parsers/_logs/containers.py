"""The base of parsers for container runtimes, which split long lines into fragments."""

from abc import abstractmethod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from isolarm.api import Floats, Ints, Lines, Parser, ParserContext, Records
from isolarm.toolkit.spans import Flags, as_array, find_line_spans
from isolarm.toolkit.textio import MAX_LINE_BYTES
from isolarm.toolkit.timestamps import TimeReader
from isolarm.util.masking import mask_secrets
from isolarm_plugins.parsers._logs import columns, traces
from isolarm_plugins.parsers._logs.base import normalize_text
from isolarm_plugins.parsers._logs.columns import Block
from isolarm_plugins.parsers._logs.mixed import parse_embedded
from isolarm_plugins.parsers._logs.programs import get_program_table

STDOUT, STDERR, UNWRAPPED = range(3)
"""The stream of a fragment. UNWRAPPED is for lines that are not in the runtime's format."""
_STREAM_NAMES = b"stdoutstderr\n"
_NEWLINE, _RETURN = b"\n\r"


class Fragments(NamedTuple):
    """One fragment of output for each line of a container's log."""

    data: bytes
    texts: Ints
    times: Floats
    streams: Ints
    ends_line: Flags
    """Whether to append a line break to the text."""


class _State(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """The saved state of a `ContainerParser`. Each list has an item for each stream."""

    partial_lines: list[str]
    """With secrets masked."""
    partial_times: list[float]
    traces: list[tuple[int, int, int]]


class ContainerParser(Parser):
    """Joins each stream's fragments, and parses the lines as JSON, logfmt, access or text."""

    def __init__(self, options: Parser.Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._programs = get_program_table(context.programs)
        self._partial_lines = [b""] * 3
        self._partial_times = [np.nan] * 3
        self._traces = [traces.create_trace_state() for _ in self._partial_lines]

    @abstractmethod
    def unwrap(self, block: Block) -> Fragments: ...

    def parse(self, lines: Lines) -> Records:
        reader = TimeReader(self.context.zone)
        block = Block(
            lines.data, find_line_spans(lines.data), reader, lines.written, self._programs
        )
        fragments = self.unwrap(block)
        rows = fragments.streams == UNWRAPPED
        fragments.texts[rows], fragments.ends_line[rows] = block.lines[rows], True
        return self._read(fragments)

    def flush(self) -> Records | None:
        streams = np.flatnonzero([bool(line) for line in self._partial_lines])
        records = None
        if len(streams):
            empty, times = np.zeros((len(streams), 2), np.int64), np.array(self._partial_times)
            ends_line = np.ones(len(streams), np.bool_)
            records = self._read(Fragments(b"", empty, times[streams], streams, ends_line))
        self._traces = [traces.create_trace_state() for _ in self._partial_lines]
        return records

    def save(self) -> _State:
        lines = [mask_secrets(text.decode(errors="replace")) for text in self._partial_lines]
        trace_states = [tuple(trace[:3].tolist()) for trace in self._traces]  # one sender
        return _State(lines, list(self._partial_times), trace_states)

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._partial_lines = [text.encode() for text in state.partial_lines]
        self._partial_times = state.partial_times
        self._traces = [np.array([*trace, 0], np.int64) for trace in state.traces]

    def _read(self, fragments: Fragments) -> Records:
        texts, sources = zip(*(self._join(fragments, stream) for stream in range(3)), strict=True)
        data = normalize_text(b"".join(texts))
        lines, source = find_line_spans(data), np.concatenate(sources)
        lines[:, 1] -= (lines[:, 1] > lines[:, 0]) & (as_array(data)[lines[:, 1] - 1] == _RETURN)
        too_long = lines[:, 1] - lines[:, 0] > MAX_LINE_BYTES
        lines[too_long, 1] = lines[too_long, 0] + MAX_LINE_BYTES

        reader = TimeReader(self.context.zone)
        block = Block(data + _STREAM_NAMES, lines, reader, None, self._programs)
        records = columns.create_records(block)
        columns.add_skipped(records, max_line_bytes=int(too_long.sum()))
        streams = fragments.streams[source]
        wrapped = np.flatnonzero(streams != UNWRAPPED)
        name_starts = len(data) + 6 * streams[wrapped]
        names = np.column_stack([wrapped, np.zeros_like(wrapped), name_starts, name_starts + 6])
        columns.add_fields(records, ["stream"], names)
        parse_embedded(block, records, wrapped, self.context.zone, headers=True)

        parts = traces.classify_groups(records, map(len, sources), self._traces)
        records.times, records.parsed = fragments.times[source], streams != UNWRAPPED
        order = np.argsort(source[parts == traces.FIRST], kind="stable")
        return columns.select_records(traces.join_lines(records, parts), order)

    def _join(self, fragments: Fragments, stream: int) -> tuple[bytes, Ints]:
        """Return the complete lines of `stream`, and the index of each one's last fragment."""
        rows = np.flatnonzero(fragments.streams == stream)
        texts, ends_line = fragments.texts[rows], fragments.ends_line[rows]
        if not len(rows):
            return b"", rows
        joined, ends = columns.gather_spans(fragments.data, texts, ends_line)
        sources = rows[np.searchsorted(ends, np.flatnonzero(joined == _NEWLINE), "right")]
        complete, newline, rest = (self._partial_lines[stream] + joined.data).rpartition(b"\n")
        self._partial_lines[stream] = rest[: MAX_LINE_BYTES + 1]
        self._partial_times[stream] = float(fragments.times[rows[-1]])
        return complete + newline, sources
