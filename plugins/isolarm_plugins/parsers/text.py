"""Plain text, in any layout."""

from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from isolarm.api import Lines, ParserContext
from isolarm.toolkit.spans import find_line_spans
from isolarm.toolkit.timestamps import TimeReader
from isolarm_plugins.parsers._logs.base import SNIFFED_LINES, LogParser, LogState, normalize_text
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.headers import read_messages, read_text
from isolarm_plugins.parsers._logs.programs import get_program_table
from isolarm_plugins.parsers._logs.traces import infer_forms


class _State(LogState):
    has_times: bool = msgspec.field(name="dated")


class Text(LogParser):
    """Any text: finds the time, the level and the message of each line."""

    _has_times = False
    """Once the input has had a time, a line without one counts as unparsed."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return cls.sniff_with_context(lines, ParserContext(ZoneInfo("UTC")))

    @classmethod
    def sniff_with_context(cls, lines: Lines, context: ParserContext) -> float:
        # Requests, and a known program's lines, may look like the rows of a table.
        data, reader = normalize_text(lines.data), TimeReader(context.zone)
        spans = find_line_spans(data)[:SNIFFED_LINES]
        roles = read_messages(
            Block(data, spans, reader, None, get_program_table(context.programs))
        ).roles
        return max(0.3, 0.85 * np.count_nonzero(roles) / max(len(roles), 1))

    def read(self, block: Block) -> LogRecords:
        records = read_text(block)
        # A time alone may have been added to each line of a program's output: `docker logs -t`.
        records.forms = infer_forms(records, records.levels == 0)
        return records

    def finish(self, block: Block, records: LogRecords, is_final: bool = False) -> LogRecords:
        records = super().finish(block, records, is_final)
        if not self._has_times:
            self._has_times = bool(records.parsed.any())
            records.parsed[: np.argmax(records.parsed) if self._has_times else None] = True
        return records

    def save(self) -> _State:
        return _State(**self._dump_state(), has_times=self._has_times)

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._load_state(state)
        self._has_times = state.has_times
