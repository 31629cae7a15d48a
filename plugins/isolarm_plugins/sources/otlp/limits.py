"""Bounds the memory that one OTLP request takes when decoded, which its size in bytes does not."""

import functools
from typing import Any

import numpy as np

from isolarm.toolkit.spans import Bytes, as_array
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.sources._network.web import RejectedError

MAX_ITEMS = 500_000
"""The maximum number of log records, data points and histogram buckets in a request."""
MAX_MESSAGES = 2_000_000
"""The maximum number of nested protobuf messages, or of JSON objects and arrays, in a request."""

_ATTRIBUTES_PER_ITEM = 4
"""Resource attributes are copied to each log record, and this many take the memory of a record."""
_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5
_MAX_DEPTH = 100


def check_json_size(body: bytes) -> None:
    _check_count(body.count(b"{") + body.count(b"["), MAX_MESSAGES, "JSON objects and arrays")


def check_protobuf_size(body: bytes, descriptor: Any) -> None:
    """Count the messages in `body` without decoding them. Raise ValueError if it is malformed."""
    if len(body) <= 2 * MAX_MESSAGES:  # A message takes at least a tag and a length.
        return
    stack = np.empty((_MAX_DEPTH, 2), np.int64)
    count = _count_messages(as_array(body), _build_field_types(descriptor), stack, MAX_MESSAGES)
    if count < 0:
        raise ValueError("invalid length, varint, wire type or nesting depth")
    _check_count(count, MAX_MESSAGES, "nested messages")


def check_log_count(resource_logs: Any) -> None:
    count = sum(
        len(scope.log_records) * (1 + len(export.resource.attributes) // _ATTRIBUTES_PER_ITEM)
        for export in resource_logs
        for scope in export.scope_logs
    )
    _check_count(count, MAX_ITEMS, "log records, weighted by their resource attributes")


def check_point_count(resource_metrics: Any) -> None:
    count = sum(
        1 + len(getattr(point, "explicit_bounds", ()))
        for export in resource_metrics
        for scope in export.scope_metrics
        for metric in scope.metrics
        if (kind := metric.WhichOneof("data"))
        for point in getattr(metric, kind).data_points
    )
    _check_count(count, MAX_ITEMS, "data points and buckets")


def _check_count(count: int, limit: int, description: str) -> None:
    if count > limit:
        message = f"the request has more than {limit:,} {description}; send smaller batches"
        raise RejectedError(413, "max_items", message)


@functools.cache
def _build_field_types(root: Any) -> Ints2D:
    """Return each field's message type, or -1, by message type and field number. `root` is 0."""
    descriptors, entries = [root], []
    for index, descriptor in enumerate(descriptors):  # The list grows as types are found.
        for field in descriptor.fields:
            if field.message_type is not None:
                if field.message_type not in descriptors:
                    descriptors.append(field.message_type)
                entries.append((index, field.number, descriptors.index(field.message_type)))
    rows, numbers, types = np.array(entries).T
    table = np.full((len(descriptors), numbers.max() + 1), -1, np.int64)
    table[rows, numbers] = types
    return table


@kernel_with(_nrt=False)
def _count_messages(data: Bytes, field_types: Ints2D, stack: Ints2D, limit: int) -> int:
    """Return the number of nested messages, up to `limit + 1`, or -1 if `data` is malformed.

    `stack` is scratch space for the end offset and the type of each enclosing message.
    """
    depth = offset = count = 0
    stack[0, 0], stack[0, 1] = len(data), 0
    while offset < len(data) and count <= limit:
        while offset >= stack[depth, 0]:
            depth -= 1
        tag, offset = _read_varint(data, offset)
        number, wire_type = tag >> 3, tag & 7
        if tag < 0:
            return -1
        if wire_type in (_FIXED_64, _FIXED_32):
            offset += 8 if wire_type == _FIXED_64 else 4
            continue
        length, offset = _read_varint(data, offset)
        if wire_type == _VARINT:
            continue
        if wire_type != _LENGTH_DELIMITED or not 0 <= length <= len(data) - offset:
            return -1
        if number >= field_types.shape[1] or field_types[stack[depth, 1], number] < 0:
            offset += length
        elif depth + 1 == len(stack):
            return -1
        else:
            stack[depth + 1, 0] = offset + length
            stack[depth + 1, 1] = field_types[stack[depth, 1], number]
            depth, count = depth + 1, count + 1
    return count


@kernel_with(_nrt=False)
def _read_varint(data: Bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` as a signed number, or -1, and the offset after it."""
    value, end = 0, min(offset + 10, len(data))
    for index in range(offset, end):
        value |= int(data[index] & 0x7F) << 7 * (index - offset)
        if data[index] < 0x80:
            return value, index + 1
    return -1, end
