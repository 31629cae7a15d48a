"""Lines in a layout that the user describes."""

import functools
import re
from itertools import chain

import numpy as np
from pydantic import field_validator

from isolarm.api import ParserContext
from isolarm.util.patterns import BoundedPattern, Match, pop_timeouts
from isolarm_plugins.parsers._logs.base import LogParser
from isolarm_plugins.parsers._logs.columns import (
    Block,
    LogRecords,
    add_fields,
    add_skipped,
    create_records,
)
from isolarm_plugins.parsers._logs.pairs import assign_roles

MAX_MATCHED_CHARACTERS = 16 * 1024
_MAX_SEARCHED = 2048
"""A failing search can take time quadratic in this limit."""


class Regex(LogParser):
    """Lines that match a regular expression, whose named groups are the fields."""

    class Options(LogParser.Options):
        pattern: str
        """Groups named `time`, `level` and `message` are those; any other is a field."""

        @field_validator("pattern")
        @classmethod
        def _check_pattern(cls, pattern: str) -> str:
            pattern = re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", pattern)  # as most tools spell it
            try:
                named = re.compile(pattern).groupindex
            except re.error as error:
                raise ValueError(f"is not a regular expression: {error}") from None
            if not named:
                raise ValueError("needs a named group, such as (?P<message>.*)")
            return pattern

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._pattern = _compile_pattern(options.pattern)

    def read(self, block: Block) -> LogRecords:
        pattern, groups = self._pattern, self._pattern.compiled.groupindex
        lines = block.data.decode(errors="surrogateescape").split("\n")[:-1]
        matches = [
            pattern.search(line) if len(line) <= _MAX_SEARCHED else _search_long_line(pattern, line)
            for line in lines
        ]
        records = create_records(block)
        add_skipped(records, **pop_timeouts([pattern]))
        records.parsed[:] = [match is not None for match in matches]
        rows = np.flatnonzero(records.parsed)
        group_spans = chain.from_iterable(map(_to_byte_spans, filter(None, matches)))
        offsets = chain.from_iterable(group_spans)
        spans = np.fromiter(offsets, np.int64).reshape(len(rows), pattern.compiled.groups + 1, 2)
        spans = spans[:, list(groups.values())]
        matched, names = np.nonzero(spans[:, :, 0] >= 0)
        values = spans[matched, names] + block.lines[rows[matched], :1]
        add_fields(records, [*groups], np.column_stack([rows[matched], names, values]))
        return assign_roles(block, records)


@functools.lru_cache(256)
def _compile_pattern(pattern: str) -> BoundedPattern:
    """Cached, so that the parsers of all origins share one time budget."""
    return BoundedPattern(pattern, "format.pattern")


def _search_long_line(pattern: BoundedPattern, line: str) -> "Match | None":
    """Match a long line, starting where a search of its first characters matches."""
    prefix_match = pattern.search(line, _MAX_SEARCHED)
    return pattern.match(line, prefix_match.start() if prefix_match else 0, MAX_MATCHED_CHARACTERS)


def _to_byte_spans(match: Match) -> tuple[tuple[int, ...], ...]:
    if match.string.isascii():
        return match.regs

    def to_byte_offset(offset: int) -> int:
        return len(match.string[:offset].encode(errors="surrogateescape")) if offset >= 0 else -1

    return tuple(tuple(map(to_byte_offset, span)) for span in match.regs)
