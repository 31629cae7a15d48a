"""One JSON object on each line."""

import math
import re
from typing import Any

import msgspec
import numpy as np

from isolarm.api import InputError, Lines, ParserContext, Records, Samples
from isolarm.toolkit.log_fields import (
    find_records_with,
    is_duration,
    is_method,
    is_route,
    read_statuses,
)
from isolarm.toolkit.spans import parse_numbers
from isolarm_plugins.parsers._json_table import JsonTable
from isolarm_plugins.parsers._logs import pairs
from isolarm_plugins.parsers._logs.base import LogParser, LogState, measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.levels import LEVEL_KEYS
from isolarm_plugins.parsers._logs.pair_kernels import TIME
from isolarm_plugins.parsers._logs.pairs import KeyOptions, assign_roles, scan_json
from isolarm_plugins.parsers._logs.traces import infer_forms

_SEVERITY_KEY = re.compile("severity_?(?:number|text)", re.IGNORECASE)
_OBJECT = re.compile(rb'\s*\[?\{\s*"')
_LIST = re.compile(rb'\s*\[\s*\{(?: *\n\s*"|[^\n]*\}, ?\{"[^\n]*\n\Z)')


class _State(LogState):
    is_table: bool | None
    table: JsonTable


class Json(LogParser):
    """JSON lines: a log if they have a message, a level or a request, else a table of gauges."""

    class Options(KeyOptions, LogParser.Options):
        table: bool | None = None
        """Whether the lines are rows of gauges; by default, if they are not log records."""

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._is_table = False if options.message_key or options.level_key else options.table
        self._roles = options.build_roles()
        self._table = JsonTable({}, False)

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        rate = 1.0 if _LIST.match(lines.data) else measure_match_rate(lines, _OBJECT.match)
        # The square root tolerates the banners and traces that such programs also print.
        return 0.9 * math.sqrt(rate)

    def read(self, block: Block) -> LogRecords:
        records = scan_json(block)
        if self._is_table is None and not records.parsed.any() and _LIST.match(block.data):
            raise InputError("this is one JSON list, which cannot be followed; use jq -c '.[]'")
        if self._is_table is None and records.parsed.any():
            names, programs = set(records.field_names), self.context.programs.values()
            is_described = any(program.keys and names >= set(program.keys) for program in programs)
            self._is_table = not is_described and _is_gauge_table(records)
        if not self._is_table:
            records = assign_roles(block, records, self._roles)
            self.parse_unmatched(block, records)
            # A record without a level may be one line of a program's output, wrapped by a shipper.
            records.forms = infer_forms(records, records.parsed & (records.levels == 0))
            return records
        self._time_reader.strict = True
        time_roles = {name: entry for name, entry in self._roles.items() if entry[0] == TIME}
        return assign_roles(block, records, time_roles)

    def parse(self, lines: Lines) -> Records | Samples:
        block = self.create_block(lines)
        records = self.read(block)
        if not self._is_table:
            return self.finish(block, records)
        return self._table.to_samples(records, self.context.by)

    def save(self) -> _State:
        return _State(**self._dump_state(), is_table=self._is_table, table=self._table)

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._load_state(state)
        self._table = state.table
        if self._is_table is None:
            self._is_table = state.is_table


def _is_gauge_table(records: Records) -> bool:
    """Detect rows of gauges. Only text counts as a log `level`, since a tank has one too."""
    numeric = ~np.isnan(parse_numbers(records.data, records.fields[:, 2:]))
    names = [name.lower() for name in records.field_names]
    logged = [name in pairs.MESSAGE_KEYS + LEVEL_KEYS for name in names]
    messages = np.count_nonzero(np.array(logged, np.bool_)[records.fields[:, 1]] & ~numeric)
    has_context = find_records_with(records, is_route, is_method, is_duration)
    is_request = (read_statuses(records) > 0) & has_context
    messages += np.count_nonzero(is_request | find_records_with(records, _SEVERITY_KEY.fullmatch))
    return bool(numeric.any() and 10 * messages < records.parsed.sum())
