"""Plain text: a header with a time and a level, and then a message that may hold fields."""

import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.duration_parsing import find_durations
from isolarm.toolkit.log_fields import find_records_with, is_duration
from isolarm.toolkit.spans import as_array
from isolarm_plugins.parsers._logs import columns, header_kernels
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.pair_kernels import LEVEL
from isolarm_plugins.parsers._logs.pairs import assign_roles, scan_json, scan_prose
from isolarm_plugins.parsers._logs.requests import add_request_fields

_LEVEL_KEYS = {"level": (LEVEL, 0), "lvl": (LEVEL, 1), "severity": (LEVEL, 2)}


def read_text(block: Block) -> LogRecords:
    """Parse times, levels, messages and fields. A line counts as parsed if it has a time."""
    times, spans = block.find_times()
    records = _split_headers(block, spans)
    records.times, records.parsed = times, ~np.isnan(times)
    return _extract_fields(block, records)


def read_messages(block: Block) -> LogRecords:
    """Parse text whose header has already been removed."""
    return _extract_fields(block, _split_headers(block, np.zeros_like(block.lines)))


def _split_headers(block: Block, times: Ints) -> LogRecords:
    records = columns.create_records(block)
    data = as_array(block.data)
    header_kernels.read_headers(data, block.lines, times, records.messages, records.levels)
    return records


def _extract_fields(block: Block, records: LogRecords) -> LogRecords:
    """Add the fields that the program table knows, and then those that general rules find."""
    block.programs.apply_patterns(block, records)
    has_duration = find_records_with(records, is_duration)
    prose, objects = block.lines.copy(), np.zeros_like(block.lines)
    header_kernels.split_objects(as_array(block.data), prose, objects)
    _read_objects(block, records, prose, objects)

    add_request_fields(records, prose)
    searched = prose.copy()
    np.copyto(searched[:, 1], prose[:, 0], where=has_duration)
    columns.add_span_field(records, "duration", find_durations(records.data, searched))
    pairs = scan_prose(block._replace(data=records.data, lines=prose))
    pairs = assign_roles(block, pairs, _LEVEL_KEYS)
    records.data = pairs.data
    records.levels = np.where(records.levels, records.levels, pairs.levels)
    columns.add_fields(records, pairs.field_names, pairs.fields)
    columns.add_skipped(records, **pairs.skipped)
    return records


def _read_objects(block: Block, records: LogRecords, prose: Ints, objects: Ints) -> None:
    """Parse the JSON `objects` that end lines. Extend `prose` over those that are invalid."""
    rows = np.flatnonzero(objects[:, 1])
    if not len(rows):
        return
    inner_block = block._replace(lines=objects.take(rows, 0))
    inner = assign_roles(inner_block, scan_json(inner_block))
    invalid = rows[~inner.parsed]
    prose[invalid] = block.lines[invalid]
    # The text before an object is the message, unless the object has one. It has the level too.
    messages = records.messages.take(rows, 0)
    is_split = inner.parsed & (messages[:, 0] < prose[rows, 1])
    messages[is_split, 1] = prose[rows[is_split], 1]
    has_message = inner.messages[:, 0] != inner.lines[:, 0]
    np.copyto(inner.messages, messages, where=~has_message[:, None])
    inner.levels[records.levels[rows] > 0] = 0
    inner.roles = records.roles[rows]
    columns.overlay_records(records, rows, inner)
    records.parsed |= ~np.isnan(records.times)
