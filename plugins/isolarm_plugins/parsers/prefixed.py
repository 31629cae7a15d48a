"""Lines to which a supervisor has added the name of their writer, as `docker compose logs` does."""

import re
from zoneinfo import ZoneInfo

import numpy as np

from isolarm.api import Lines, ParserContext
from isolarm.toolkit.spans import find_line_spans
from isolarm_plugins.parsers._logs.base import (
    SNIFFED_BYTES,
    SNIFFED_LINES,
    LogParser,
    normalize_text,
)
from isolarm_plugins.parsers._logs.columns import Block, LogRecords, add_fields, create_records
from isolarm_plugins.parsers._logs.levels import WORDS
from isolarm_plugins.parsers._logs.mixed import parse_embedded
from isolarm_plugins.parsers._logs.programs import get_program_table
from isolarm_plugins.parsers._logs.traces import hash_senders, infer_forms

_FIRST_COLUMN = re.compile(
    rb"(?:[^a-z\s][^\s|]*|%b) +\| |(?![^\s|]*\d +\|)[^\s|]+ +\| .* \| " % "|".join(WORDS).encode()
)
"""The start of a line with `|` between its columns. The first is a time or a level, not a name."""


class Prefixed(LogParser):
    """Lines behind a prefix, such as `web-1 | `. The rest is read in its own format."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return cls.sniff_with_context(lines, ParserContext(ZoneInfo("UTC")))

    @classmethod
    def sniff_with_context(cls, lines: Lines, context: ParserContext) -> float:
        data = normalize_text(lines.data)
        spans = find_line_spans(data)[:SNIFFED_LINES]
        if not len(spans) or _FIRST_COLUMN.match(data, 0, SNIFFED_BYTES):
            return 0.0
        matches = get_program_table(context.programs).prefixes.match(data, spans)
        return 0.96 * float(np.mean(matches.patterns >= 0))

    def read(self, block: Block) -> LogRecords:
        prefixes, records = block.programs.prefixes, create_records(block)
        matches = prefixes.match(block.data, block.lines)
        rows = np.flatnonzero(matches.patterns >= 0)
        # A prefix ends in one space. Any more are the line's indentation.
        records.messages[rows, 0] = np.minimum(matches.last_steps + 1, block.lines[:, 1])[rows]
        add_fields(records, prefixes.field_names, matches.fields)
        records.senders = hash_senders(records, prefixes.field_names)
        parse_embedded(block, records, rows, self.context.zone, headers=True)
        records.forms = infer_forms(records)
        records.parsed[rows] = True
        self.parse_unmatched(block, records)
        return records
