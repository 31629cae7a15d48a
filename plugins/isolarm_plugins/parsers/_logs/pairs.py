"""Parses keyed lines, and selects the keys that hold the message, time and level."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from isolarm.api import Ints, Records
from isolarm.toolkit.log_fields import select_fields
from isolarm.toolkit.spans import as_array, decode_spans
from isolarm.toolkit.timestamps import TimeOptions, parse_time
from isolarm_plugins.parsers._logs import pair_kernels as kernels
from isolarm_plugins.parsers._logs.columns import (
    STRUCTURED,
    Block,
    LogRecords,
    add_fields,
    add_skipped,
    create_records,
)
from isolarm_plugins.parsers._logs.levels import LEVEL_KEYS, read_level_words, read_levels
from isolarm_plugins.parsers._logs.pair_kernels import LEVEL, MESSAGE, TIME
from isolarm_plugins.parsers._logs.split_times import join_time_fields

Roles = Mapping[str, tuple[int, int]]
"""The role and rank of each key that has one, by its name in lower case."""

MESSAGE_KEYS: tuple[str, ...] = ("msg", "message", "log", "@message", "@m", "@mt", "short_message")
MESSAGE_KEYS += ("record.message", "renderedmessage", "messagetemplate")
_KEYS = {
    MESSAGE: [
        *MESSAGE_KEYS,
        *("event", "body", "text", "textpayload", "fields.message", "jsonpayload.message", "m"),
    ],
    LEVEL: [
        *(
            "level_name",
            "levelname",
            "severitytext",
            "severity_text",
            *LEVEL_KEYS,
            "record.level.name",
        ),
        *("error_severity", "@level", "levelstr", "level_label", "log.severity", "sev", "l"),
    ],
    TIME: [
        *("@timestamp", "timestamp", "ts", "@t", "time", "datetime", "asctime", "_time"),
        *("time_iso8601", "time_local", "__realtime_timestamp", "t.$date", "date", "t"),
        *("datetime.date", "record.time.timestamp", "instant.epochsecond", "clock"),
    ],
}
DEFAULT_ROLES: Roles = {
    name: (role, rank)
    for role, names in _KEYS.items()
    for rank, name in enumerate(dict.fromkeys(names))
}
_TIME_HINT = re.compile(r"time|date|stamp|epoch|utc|when|created|(\b|_)(at|ts|dt)$", re.IGNORECASE)
_LEVEL_HINT = re.compile(r"(?:level|lvl|severity|priority|prio|type|^status|^at)$", re.IGNORECASE)
_MAX_TIME_HINTS = 8


class KeyOptions(TimeOptions):
    time_key: str | None = None
    """The key that holds the time, if it has none of the usual names. Nested keys are `a.b`."""
    level_key: str | None = None
    """The key that holds the level."""
    message_key: str | None = None
    """The key that holds the message."""

    def build_roles(self) -> Roles:
        configured = {TIME: self.time_key, LEVEL: self.level_key, MESSAGE: self.message_key}
        defaults = {key: entry for key, entry in DEFAULT_ROLES.items() if not configured[entry[0]]}
        return defaults | {name.lower(): (role, 0) for role, name in configured.items() if name}


def scan_json(block: Block) -> LogRecords:
    """Return records with every key of each line's object as a field."""
    return _mark_structured(_scan_pairs(block, kernels.scan_json))


def scan_logfmt(block: Block) -> LogRecords:
    return _mark_structured(_scan_pairs(block, kernels.scan_equals, False))


def scan_ltsv(block: Block) -> LogRecords:
    return _mark_structured(_scan_pairs(block, kernels.scan_ltsv))


def _mark_structured(records: LogRecords) -> LogRecords:
    records.roles = records.parsed * np.uint8(STRUCTURED)
    return records


def scan_prose(block: Block) -> LogRecords:
    """Return records with the key=value pairs in free text as fields."""
    return _scan_pairs(block, kernels.scan_equals, True)


def add_pair_fields(block: Block, records: Records, spans: Ints) -> None:
    """Add the key=value pairs in each record's span, which may be empty, as fields."""
    if spans.any():
        pairs = scan_prose(block._replace(lines=spans))
        records.data, records.skipped = pairs.data, pairs.skipped
        add_fields(records, pairs.field_names, pairs.fields)


def _scan_pairs(block: Block, scanner: Callable[..., None], *mode: Any) -> LogRecords:
    records, data = create_records(block), as_array(block.data)
    max_pairs = int((block.lines[:, 1] - block.lines[:, 0]).sum()) // 3 + len(block.lines)
    pairs, escapes = np.empty((max_pairs, 4), np.int64), np.empty(max_pairs, np.int64)
    slots, keys = np.full(kernels.SLOTS, -1), np.empty((kernels.MAX_KEYS, 4), np.int64)
    counts = np.zeros(4, np.int64)
    scanner(data, block.lines, records.parsed, (pairs, escapes, slots, keys, counts), *mode)
    if counts[kernels.ESCAPED]:
        extra = np.empty(len(data), np.uint8)
        used = kernels.unescape_values(data, pairs, escapes[: counts[kernels.ESCAPED]], extra)
        records.data = block.data + extra[:used].data

    names: list[str] = []
    for parent, start, end, _ in keys[: counts[kernels.KEYS]].tolist():
        name = _decode_key(block.data[start:end])
        names.append(f"{names[parent]}.{name}" if parent >= 0 else name)
    add_fields(records, names, pairs[: counts[kernels.PAIRS]])
    add_skipped(records, max_keys=int(counts[kernels.DROPPED]))
    return records


def _decode_key(key: bytes) -> str:
    if b"\\" in key:
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(b'"%s"' % key, type=str)
    return key.decode(errors="replace")


def assign_roles(block: Block, records: LogRecords, roles: Roles = DEFAULT_ROLES) -> LogRecords:
    """Move each record's message, time and level from its fields to their columns."""
    block.programs.apply_keys(records)
    key_roles = [roles.get(name.strip().lower(), (-1, 0)) for name in records.field_names]
    if TIME not in dict(key_roles) and roles.get("timestamp") == DEFAULT_ROLES["timestamp"]:
        _infer_time_key(records, key_roles)
    present = {role for role, _ in key_roles if role >= 0}
    if not present:
        return records
    columns = np.zeros((3, len(records), 2), np.int64)
    columns[MESSAGE] = records.messages
    table, winners = np.array(key_roles, np.int64), np.empty((3, 2), np.int64)
    data, fields = as_array(records.data), records.fields
    count = kernels.extract_roles(data, len(block.data), fields, table, winners, columns)
    records.fields = fields[:count]
    records.messages = columns[MESSAGE]
    if TIME in present:
        time_data, time_spans = join_time_fields(records, columns[TIME])
        records.times = block._replace(data=time_data).read_times(time_spans)
    if LEVEL in present:
        levels = read_levels(records.data, columns[LEVEL])
        records.levels = np.where(records.levels, records.levels, levels)
    if roles.get("level") == DEFAULT_ROLES["level"] and not records.levels.all():
        _infer_levels(records)
    return records


def _infer_levels(records: Records) -> None:
    """Give a record without a level the one that a field such as `log_type` names in a word."""
    hinted = [bool(_LEVEL_HINT.search(name)) for name in records.field_names]
    indices, _, spans = select_fields(records, hinted)
    levels = read_level_words(records.data, spans)
    inferred = np.flatnonzero((levels > 0) & (records.levels[indices] == 0))
    records.levels[indices[inferred]] = levels[inferred]


def _infer_time_key(records: Records, key_roles: list[tuple[int, int]]) -> None:
    hinted = [key for key, name in enumerate(records.field_names) if _TIME_HINT.search(name)]
    for key in hinted[:_MAX_TIME_HINTS]:
        first = records.fields[records.fields[:, 1] == key][:1, 2:]
        if any(parse_time(text, ZoneInfo("UTC")) for text in decode_spans(records.data, first)):
            key_roles[key] = TIME, 0
            return
