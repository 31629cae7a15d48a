"""The base class of log parsers: preprocessing, stack traces and saved state."""

import logging
import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from isolarm.api import Lines, Parser, ParserContext, Records, Samples
from isolarm.toolkit.spans import find_line_spans
from isolarm.toolkit.textio import MAX_LINE_BYTES
from isolarm.toolkit.timestamps import TimeOptions, TimeReader, TimeState
from isolarm.util.masking import mask_secrets
from isolarm_plugins.parsers._logs import traces
from isolarm_plugins.parsers._logs.columns import Block, LogRecords, overlay_records
from isolarm_plugins.parsers._logs.headers import read_text
from isolarm_plugins.parsers._logs.programs import get_program_table

SNIFFED_LINES = 60
SNIFFED_BYTES = 32 * 1024
"""The number of bytes examined in each line."""

_NO_BREAK_SPACES = "\u00a0".encode(), "\u202f".encode()
_COLOUR = re.compile(rb"\x1b\[[\d;]{0,20}m")


def normalize_text(data: bytes) -> bytes:
    """Remove ANSI colour codes, and replace no-break spaces with ordinary ones."""
    for space in _NO_BREAK_SPACES:
        data = data.replace(space, b" ") if space[:1] in data else data
    return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def measure_match_rate(lines: Lines, matches: Callable[[bytes], object]) -> float:
    """Return the fraction of the first lines that match, ignoring indented non-matches."""
    first = normalize_text(lines.data).split(b"\n", SNIFFED_LINES)[:-1]
    results = [(bool(matches(line[:SNIFFED_BYTES])), line) for line in first]
    counted = [is_match for is_match, line in results if is_match or re.match(rb"\S", line)]
    return sum(counted) / max(len(counted), 1)


class LogState(msgspec.Struct, forbid_unknown_fields=True):
    """The saved state of a `LogParser`."""

    times: TimeState
    trace: tuple[int, int, int]
    """With `sender`, the state of `traces.classify_lines`."""
    sender: int
    incomplete: str
    """The buffered lines of an incomplete record, with secrets masked."""


class LogParser(Parser):
    """A line that does not match the format is a record too, unless it continues a trace."""

    class Options(TimeOptions, Parser.Options):
        pass

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._time_reader = options.create_time_reader(context.zone)
        self._programs = get_program_table(context.programs)
        self._trace = traces.create_trace_state()
        self._incomplete = Lines(b"")
        self._has_warned_of_zone = False

    @abstractmethod
    def read(self, block: Block) -> LogRecords:
        """Return one record for each line of `block`.

        If it sets their `forms`, it also deals with the lines that do not match.
        """

    def parse(self, lines: Lines) -> Records | Samples:
        block = self.create_block(lines)
        return self.finish(block, self.read(block))

    def create_block(self, lines: Lines) -> Block:
        data = self._incomplete.data + normalize_text(lines.data)
        self._incomplete = Lines(b"")
        return Block(data, find_line_spans(data), self._time_reader, lines.written, self._programs)

    def parse_unmatched(self, block: Block, records: LogRecords) -> None:
        """Read the lines that did not match as text, but keep each whole as its message."""
        rows = np.flatnonzero(~records.parsed)
        if len(rows):
            reader, lines = TimeReader(self.context.zone), block.lines[rows]
            text = read_text(block._replace(data=records.data, lines=lines, time_reader=reader))
            overlay_records(records, rows, replace(text, messages=lines))

    def finish(self, block: Block, records: LogRecords, is_final: bool = False) -> LogRecords:
        """Join multi-line records. Unless `is_final`, buffer the last one if it is incomplete."""
        if (error := self._time_reader.zone_error) and not self._has_warned_of_zone:
            self._has_warned_of_zone = True
            logging.getLogger(__name__).warning("log times may be hours off: %s", error)
        if records.forms is None:
            self.parse_unmatched(block, records)
        parts = traces.classify_lines(records, slice(None), self._trace)
        if not is_final and traces.is_incomplete(self._trace) and traces.FIRST in parts:
            row = np.flatnonzero(parts == traces.FIRST)[-1]
            text = block.data[block.lines[row, 0] :]
            if len(text) <= MAX_LINE_BYTES:
                self._incomplete, parts[row:] = Lines(text, written=block.mtime), traces.BLANK
                self._trace = traces.create_trace_state()
        return traces.join_lines(records, parts)

    def flush(self) -> Records | None:
        records = None
        if self._incomplete.data:
            block = LogParser.create_block(self, replace(self._incomplete, data=b""))
            records = self.finish(block, self.read(block), is_final=True)
        self._trace = traces.create_trace_state()
        return records

    def save(self) -> LogState:
        return LogState(**self._dump_state())

    def _dump_state(self) -> dict[str, Any]:
        """Return the fields of `LogState`."""
        *trace, sender = self._trace.tolist()
        lines = self._incomplete.data.decode(errors="replace").split("\n")
        return {
            "times": self._time_reader.save(),
            "trace": tuple(trace),
            "sender": sender,
            "incomplete": "\n".join(map(mask_secrets, lines)),
        }

    def restore(self, saved: Any) -> None:
        self._load_state(msgspec.convert(saved, LogState))

    def _load_state(self, state: LogState) -> None:
        self._time_reader.restore(state.times)
        self._trace[:] = *state.trace, state.sender
        self._incomplete = Lines(state.incomplete.encode())
