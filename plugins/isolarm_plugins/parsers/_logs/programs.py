"""Applies the table of known programs to text lines and to keyed records."""

import functools
from collections.abc import Mapping

import numpy as np

from isolarm.api import Ints, Level
from isolarm.toolkit.log_fields import select_field
from isolarm.toolkit.programs import Program, load_builtin_programs
from isolarm.toolkit.spans import Flags
from isolarm_plugins.parsers._logs import columns
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.levels import LEVEL_KEYS, read_levels
from isolarm_plugins.parsers._logs.patterns import PatternSet

_ROLES = {
    "preambles": columns.PREAMBLE,
    "continuations": columns.CONTINUATION,
    "exceptions": columns.EXCEPTION,
    "wrappers": columns.WRAPPER,
    "lines": columns.STANDALONE,
}
_COLUMNS = ("time", "level", "message")


class ProgramTable:
    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = list(programs.values())
        self._keyed = [program for program in self._programs if program.keys]
        self._entries = [
            (program, role, pattern)
            for program in self._programs
            for section, role in _ROLES.items()
            for pattern in getattr(program, section)
        ]

    @functools.cached_property
    def lines(self) -> PatternSet:
        return PatternSet([pattern for *_, pattern in self._entries])

    @functools.cached_property
    def prefixes(self) -> PatternSet:
        return PatternSet([prefix for program in self._programs for prefix in program.prefixes])

    def apply_patterns(self, block: Block, records: LogRecords) -> None:
        """Set the role, time, level, message and fields of each line that matches a pattern."""
        patterns, _, fields = self.lines.match(block.data, block.lines)
        names = self.lines.field_names
        matched = np.flatnonzero(np.bincount(patterns + 1)[1:]).tolist()
        if not matched:
            return
        codes = [names.index(name) if name in names else -1 for name in _COLUMNS]
        times, levels, messages = (fields.compress(fields[:, 1] == code, 0) for code in codes)
        if len(times):
            records.times[times[:, 0]] = block.read_times(times[:, 2:])
            records.parsed |= ~np.isnan(records.times)
        records.messages[messages[:, 0]] = messages[:, 2:]
        for pattern in matched:
            program, role, _ = self._entries[pattern]
            rows = np.flatnonzero(patterns == pattern)
            records.roles[rows] = role
            if role == columns.CONTINUATION:
                continue
            stated = levels[patterns[levels[:, 0]] == pattern]
            _apply_program(program, records, rows, (stated[:, 0], stated[:, 2:]))
        if len(times) + len(levels) + len(messages):
            fields = fields.compress(~np.isin(fields[:, 1], codes), 0)
        columns.add_fields(records, names, fields)

    def apply_keys(self, records: LogRecords) -> None:
        """Rename the keys, and set the levels, of the records that a program's `keys` identify."""
        names = set(records.field_names)
        for program in self._keyed:
            if not names.issuperset(program.keys):
                continue
            if not (program.rename or program.levels or program.default_level):
                _describe_fields(program, records)
                continue
            key_counts = np.zeros(len(records), np.int64)
            for key in program.keys:
                key_counts[select_field(records, key)[0]] += 1
            is_member = key_counts == len(program.keys)
            for old in names.intersection(program.rename):
                _rename_field(records, is_member, old, program.rename[old])
            level_key = next((key for key in LEVEL_KEYS if key in records.field_names), "level")
            indices, spans = select_field(records, level_key)
            stated = indices[is_member[indices]], spans[is_member[indices]]
            _apply_program(program, records, np.flatnonzero(is_member), stated)


def _apply_program(
    program: Program, records: LogRecords, rows: Ints, stated: tuple[Ints, Ints]
) -> None:
    """Set the levels of `rows`. `stated` has the rows that name a level, and the names' spans."""
    if len(stated[0]):
        meanings = {name.lower(): Level[level.upper()] for name, level in program.levels.items()}
        records.levels[stated[0]] = read_levels(records.data, stated[1], meanings)
    if program.default_level:
        records.levels[rows[records.levels[rows] == 0]] = Level[program.default_level.upper()]
    _describe_fields(program, records)


def _describe_fields(program: Program, records: LogRecords) -> None:
    records.units = {**program.units, **records.units}
    records.id_names |= frozenset(program.ids)


def _rename_field(records: LogRecords, is_member: Flags, old: str, new: str) -> None:
    names = records.field_names = list(dict.fromkeys([*records.field_names, new]))
    owners, keys = records.fields[:, 0], records.fields[:, 1]
    keys[(keys == names.index(old)) & is_member[owners]] = names.index(new)


def get_program_table(configured: Mapping[str, Program]) -> ProgramTable:
    """Return the table of the `configured` programs, then the built-in ones with other names."""
    return _build_table(tuple((name, p.model_dump_json()) for name, p in configured.items()))


@functools.lru_cache(64)
def _build_table(configured: tuple[tuple[str, str], ...]) -> ProgramTable:
    programs = {name: Program.model_validate_json(text) for name, text in configured}
    builtin = load_builtin_programs()
    return ProgramTable(programs | {n: p for n, p in builtin.items() if n not in programs})
