"""What a log field holds, judged by its name in any spelling: `statusCode`, `http.status_code`."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from isolarm.api.records import Records
from isolarm.toolkit.spans import Flags, parse_numbers
from isolarm.util.arrays import Ints, Ints2D
from isolarm.util.jit import kernel_with

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HTTP = r"(?:http|response|resp|res|sc|downstream|elb|edge response|request|req)"
_STATUS = re.compile(
    rf"(?:(?:.* )?{_HTTP} ?|(?:fields|attributes|properties|context|extra|data|record extra) )?"
    rf"status(?: ?code)?|(?:.* )?(?:http|response|resp) ?code|(?:.* )?status ?code"
)
_POSSIBLE_STATUS = re.compile(r"(?:.* )?(?:status|code|resp|response|result|rc|sc|st)")
_UPSTREAM = re.compile(r"\b(?:upstream|origin|backend|target)\b")
_ROUTE = re.compile(r"(?:.* )?(?:path|uri|uri stem|url|route|endpoint|request|request line)")
_METHOD = re.compile(r"(?:.* )?(?:method|verb)")
_ELAPSED_TIME = re.compile("latenc|durat|elaps")
_DURATION = re.compile(r"latenc|durat|elaps|took|time|delay|wait|rtt|pause")
_UNIT_SUFFIXES = {
    "ms": re.compile(r"(?:^| )(?:ms|msecs?|millis|milliseconds)$"),
    "us": re.compile(r" (?:us|usecs?|micros|microseconds)$"),
    "ns": re.compile(r" (?:ns|nsecs?|nanos|nanoseconds)$"),
    "s": re.compile(r"(?<!per) (?:s|secs?|seconds)$|^secs?$"),
}
_LAST_WORDS = (
    r"(?!(?:in|un|pre)?(?:valid|paid)$|grid|a?void|bids?$|mid$|fluid|liquid|solid|humid)[a-z]*ids?",
    # Codes and classes
    r"status|code|errno|level|levelno|severity|priority|pri|prio|facility|version|ver|v|type|kind",
    r"err|hresult|level value|resp|rc",
    r"exit|signal|sig|mode|flags?|mask|opcode|rcode|qtype|sqlstate|proto|protocol|tos",
    # Sequence numbers
    r"seq|seqno|seqnum|sequence|offset|line|lineno|column|colno|num|no|nr|number|index|idx|serial|nonce",
    r"revision|rev|term|generation|lsn|ack|cursor",
    # Times and their parts
    r"ts|timestamp|date|epoch|at|year|month|of (?:second|day)|epoch (?:second|milli|micro|nano)s?",
    r"(?:start|end|unix|event|log|date) ?time(?: ms| us| ns)?|unix(?: nano| ms)?|relative created",
    # Identities
    r"[sdlr]?port|[sd]pt|thread|process|worker|shard|partition|fd|inode|ino|hash|sha|commit|crc",
    r"checksum|zip|phone|card|account|user|customer|tenant|order|job|session|ses|trace|span|key",
    r"request|conn|connection|ip|addr|client|host|program|method|path|referrer|agent|stream|name",
    r"for|goroutine|vlan|asn|repeat count",
)
_WHOLE_NAMES = (
    r"id .*|time|created|msecs?|ns|nanos?|nsec|usec|day|hour|minute|second|op|tag|ref"
    r"|(?:.* )?(?:timestamp|instant|date ?time) .*|time (?:millis|micros|nanos|seconds)"
)
_NON_QUANTITY = re.compile(rf"(?:.* )?(?:{'|'.join(_LAST_WORDS)})|{_WHOLE_NAMES}")

_cached = functools.lru_cache(4096)


@_cached
def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@_cached
def get_unit_suffix(name: str) -> str | None:
    """Return `s`, `ms`, `us` or `ns` if `name` ends in that time unit, as `wait_ms` does."""
    words = _split_words(name)
    return next((unit for unit, suffix in _UNIT_SUFFIXES.items() if suffix.search(words)), None)


@_cached
def is_duration(name: str) -> bool:
    return bool(_DURATION.search(name.lower()) or get_unit_suffix(name))


@_cached
def is_route(name: str) -> bool:
    """Return whether the field `name` may hold the path or URL of a request."""
    return bool(_ROUTE.fullmatch(_split_words(name)))


@_cached
def is_method(name: str) -> bool:
    return bool(_METHOD.fullmatch(_split_words(name)))


@_cached
def is_quantity(name: str) -> bool:
    """Return whether the field `name` may be a measurement, unlike an id, a code or a port."""
    words = _split_words(name)
    if _ELAPSED_TIME.search(words):
        return True
    return bool(words) and not (_NON_QUANTITY.fullmatch(words) or _STATUS.fullmatch(words))


@_cached
def _rank_status_name(name: str) -> int:
    """Return 3 for the name of an HTTP status, 2 for a possible one, 1 for an upstream's, or 0."""
    words = _split_words(name)
    rank = 3 if _STATUS.fullmatch(words) else 2 if _POSSIBLE_STATUS.fullmatch(words) else 0
    return int(rank > 0 and "status" in words) if _UPSTREAM.search(words) else rank


def read_statuses(records: Records) -> Ints:
    """Return each record's HTTP status, or 0 if it has none.

    A vague name, such as `code`, counts only in a record that has a method or a route too.
    """
    statuses = np.zeros(len(records), np.int64)
    ranks = [_rank_status_name(name) for name in records.field_names]
    for rank in sorted(set(ranks) - {0}):
        indices, _, bounds = select_fields(records, [other == rank for other in ranks])
        codes = parse_numbers(records.data, bounds)
        valid = (codes >= 100) & (codes < 600)
        if rank == 2 and valid.any():
            valid &= find_records_with(records, is_route, is_method)[indices]
        statuses[indices[valid]] = codes[valid]
    return statuses


def find_records_with(records: Records, *tests: Callable[[str], object]) -> Flags:
    """Return a mask of the records that have a field whose name passes any of `tests`."""
    selected = [any(test(name) for test in tests) for name in records.field_names]
    mask = np.zeros(len(records), np.bool_)
    mask[select_fields(records, selected)[0]] = True
    return mask


def select_field(records: Records, name: str) -> tuple[Ints, Ints]:
    """Return the indices of the records that have the field `name`, and its value spans."""
    indices, _, bounds = select_fields(records, [other == name for other in records.field_names])
    return indices, bounds


def select_fields(records: Records, selected: Sequence[bool]) -> tuple[Ints, Ints, Ints]:
    """Return the record index, name code and span of each value of the `selected` field names."""
    fields = np.ascontiguousarray(records.fields if any(selected) else records.fields[:0])
    indices, codes = np.empty((2, len(fields)), np.int64)
    bounds = np.empty((len(fields), 2), np.int64)
    count = _filter_rows(fields, np.array(selected, np.bool_), indices, codes, bounds)
    return indices[:count], codes[:count], bounds[:count]


@kernel_with(_nrt=False)
def _filter_rows(
    fields: Ints2D, selected: Flags, indices: Ints, codes: Ints, bounds: Ints2D
) -> int:
    count = 0
    for row in range(len(fields)):
        if selected[np.uint64(fields[row, 1])]:
            target = np.uint64(count)
            indices[target], codes[target] = fields[row, 0], fields[row, 1]
            bounds[target, 0], bounds[target, 1] = fields[row, 2], fields[row, 3]
            count += 1
    return count
