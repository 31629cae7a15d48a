"""Finds the series in a decoded JSON document by their structure, at any depth.

| Structure | Example |
| --- | --- |
| Rows | `[[TIME, 1.5], ...]`, with the time in any position, and any column names beside them |
| Columns | `{"times": [TIME, ...], "values": [1.5, ...]}`, or `[[TIME, ...], [1.5, ...]]` |
| Map | `{TIME: 1.5, ...}` |
| Points | `[{"time": TIME, "load": 1.5}, ...]` |
| Grid | `{"start": TIME, "step": 60, "values": [1.5, ...]}` |
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from isolarm.toolkit.tables import names
from isolarm_plugins.parsers._exports.json_metadata import (
    JsonObject,
    Scope,
    extend_scope,
    find_time,
    infer_point_role,
    is_label_container,
    is_log_record,
    is_time_value,
    iter_labels,
    rank_time_key,
)

MAX_DEPTH = 24
_COLUMN_NAME_KEYS = ("columns", "labels", "legend", "fields", "meta", "schema", "header", "dsnames")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf(?:inity)?)", re.IGNORECASE)
_SAMPLED_ITEMS = 20


class Column(NamedTuple):
    """One series. Its times and values are JSON scalars that have not been parsed yet."""

    name: str
    labels: tuple[tuple[str, str], ...]
    times: Sequence[Any]
    values: Sequence[Any]


def find_columns(document: Any) -> list[Column]:
    """Return the series in `document`; none if it is a log record, or one row of a table."""
    columns = _walk(document, Scope(), "", [], 0)
    if not isinstance(document, dict):
        return columns
    if is_log_record({key: value for key, value in document.items() if key != "message"}):
        return []
    name, point = document.get("metric"), document.get("data")
    if not columns and isinstance(name, str) and isinstance(point, dict) and "value" in point:
        return _read_points([point], Scope(name))  # one point below its metric's name, as in k6
    has_own_time = any(rank_time_key(key) == 0 and is_time_value(v) for key, v in document.items())
    if has_own_time and "dsnames" in document:  # collectd
        return _read_points([document], Scope())
    if has_own_time and (is_log_record(document) or all(len(c.times) < 2 for c in columns)):
        return []
    return columns


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or (type(value) is str and bool(_NUMBER.fullmatch(value)))


def _is_numeric(values: Sequence[Any]) -> bool:
    """Return whether the first of `values` that is not null is a number."""
    return is_number(next((value for value in values if value is not None), None))


def _is_time_list(values: Any) -> bool:
    is_list = isinstance(values, list | tuple) and len(values) > 0
    return is_list and all(map(is_time_value, values[:_SAMPLED_ITEMS]))


def _walk(node: Any, scope: Scope, key: str, header: list[Any], depth: int) -> list[Column]:
    """Return the series in `node`, which is at `key`. `header` describes any columns in it."""
    if depth > MAX_DEPTH or not node or not isinstance(node, dict | list):
        return []
    if isinstance(node, dict):
        return _walk_object(node, scope, key, header, depth)
    if isinstance(node[0], list):
        return _read_matrix(node, scope, header) or _walk_items(node, scope, depth)
    if isinstance(node[0], dict):
        # A list of series can have times too, such as the range that was queried.
        return _walk_items(node, scope, depth) or _read_points(node, scope)
    is_pair = key == "value" and len(node) == 2 and is_time_value(node[0])
    return _read_matrix([node], scope, []) if is_pair else []


def _walk_items(items: list[Any], scope: Scope, depth: int) -> list[Column]:
    return [column for item in items for column in _walk(item, scope, "", [], depth + 1)]


def _walk_object(
    node: JsonObject, scope: Scope, key: str, header: list[Any], depth: int
) -> list[Column]:
    if is_time_value(next(iter(node))) and _is_time_list(list(node)):
        scope = scope if scope.name else Scope(key, scope.labels)
        if all(isinstance(value, dict) for value in node.values()):
            return _read_points([{"time": time, **value} for time, value in node.items()], scope)
        return _read_table(list(node), {"value": list(node.values())}, scope)
    children = {name: child for name, child in node.items() if isinstance(child, dict | list)}
    if not children:
        return []
    scope, header = extend_scope(scope, node), _find_header(node) or header
    if columns := _read_parallel_lists(node, scope, header):
        return columns
    found = {name: _walk(child, scope, name, header, depth + 1) for name, child in children.items()}
    found = {name: columns for name, columns in found.items() if columns}
    # With several children, as in `{"cpu": [...], "disk": [...]}`, the key is the name.
    return [
        column._replace(name=name) if column.name == "value" and len(found) > 1 else column
        for name, columns in found.items()
        for column in columns
    ]


def _find_header(node: JsonObject) -> list[Any]:
    """Return the names of the columns, or the objects that describe them, if `node` has any."""
    for key in _COLUMN_NAME_KEYS:
        value = node.get(key)
        if isinstance(value, dict) and key in ("meta", "schema"):
            value = _find_header(value)
        if value and isinstance(value, list) and all(isinstance(v, str | dict) for v in value):
            return value
    return []


def _read_parallel_lists(node: JsonObject, scope: Scope, header: list[Any]) -> list[Column]:
    """Read lists of values that are beside a list of times, or beside a start and a step."""
    lists = {key: value for key, value in node.items() if value and isinstance(value, list)}
    time_keys = (key for key in lists if rank_time_key(key) is not None or key == "index")
    time_key = next((key for key in time_keys if _is_time_list(lists[key])), None)
    times = lists.pop(time_key) if time_key else None
    columns = []
    for key, values in lists.items():
        if values is header or is_label_container(key):
            continue
        if not (value_times := times or _build_grid(node, values)):
            continue
        if not isinstance(values[0], list):
            if len(values) == len(value_times):
                columns += _read_table(value_times, {key: values}, scope)
        elif len(values) == len(value_times) and len(values[0]) in (len(header), 1):
            columns += _read_unnamed(value_times, _transpose(values), scope, header)
        else:  # one list for each series
            descriptions = header or lists.get("series", [])
            columns += _read_unnamed(value_times, values, scope, descriptions)
    return columns


def _build_grid(node: JsonObject, values: list[Any]) -> list[float] | None:
    """Return the times of `values` if `node` gives a start and a step, and they have no times."""
    settings = node["meta"] if isinstance(node.get("meta"), dict) else node
    start, step = settings.get("start", ""), settings.get("step", "")
    first_row = values[0] if isinstance(values[0], list) else values[:1]
    if not (is_number(start) and is_number(step) and is_time_value(start)):
        return None
    if any(map(is_time_value, first_row[:1])):
        return None
    return [float(start) + index * float(step) for index in range(len(values))]


def _transpose(rows: list[Any]) -> list[Sequence[Any]]:
    """Return the columns of those `rows` that are as long as the first."""
    width = len(rows[0])
    return list(zip(*(r for r in rows if isinstance(r, list) and len(r) == width), strict=True))


def _read_matrix(rows: list[Any], scope: Scope, header: list[Any]) -> list[Column]:
    """Read a list of rows or a list of columns, one of which holds the times."""
    columns = _transpose(rows)
    time_indices = [index for index, column in enumerate(columns) if _is_time_list(column)]
    is_column_major = len(rows) == len(header) and _is_time_list(rows[0]) and len(rows[0]) > 1
    if (is_column_major and len(time_indices) < len(columns)) or not time_indices:
        columns, time_indices = rows, [0] if _is_time_list(rows[0]) else []
    if not time_indices:
        return []
    # A count of bytes can look like a Unix time, but does not advance in equal steps.
    index = min(time_indices, key=lambda index: _rank_time_column(columns[index]))
    if len(header) == len(columns):
        header = header[:index] + header[index + 1 :]
    return _read_unnamed(columns[index], columns[:index] + columns[index + 1 :], scope, header)


def _rank_time_column(values: Sequence[Any]) -> tuple[bool, int]:
    sample = values[:_SAMPLED_ITEMS]
    if not all(map(is_number, sample)):
        return False, 0
    steps = {float(after) - float(before) for before, after in pairwise(sample)}
    return 0 in steps, len(steps)


def _read_unnamed(
    times: Sequence[Any], columns: Sequence[Any], scope: Scope, header: list[Any]
) -> list[Column]:
    """Read `columns`, which `header` describes if it has one item for each."""
    if len(header) != len(columns):
        header = [f"column_{n + 1}" if len(columns) > 1 else "value" for n in range(len(columns))]
    table: dict[str, Sequence[Any]] = {}
    results = []
    for entry, values in zip(header, columns, strict=True):
        if not isinstance(values, list | tuple) or len(values) != len(times):
            continue
        described = extend_scope(Scope(), entry) if isinstance(entry, dict) else Scope(str(entry))
        name = described.name or "value"
        if described.labels or name in table:
            results += _read_table(times, {name: values}, scope.add_labels(dict(described.labels)))
        else:
            table[name] = values
    return results + _read_table(times, table, scope)


def _read_table(
    times: Sequence[Any], table: dict[str, Sequence[Any]], scope: Scope
) -> list[Column]:
    """Read named columns. With any text among them, each row is a point that has labels."""
    numeric = [name for name, values in table.items() if _is_numeric(values)]
    if numeric and any(isinstance(table[name][0], str) for name in table.keys() - numeric):
        rows = zip(times, *table.values(), strict=True)
        return _read_points([dict(zip(["time", *table], row, strict=True)) for row in rows], scope)
    return [Column(scope.format_name(name), scope.labels, times, table[name]) for name in numeric]


def _read_points(points: list[Any], scope: Scope) -> list[Column]:
    """Read objects that each have a time. Return no series if they are log records."""
    series: dict[tuple[str, Scope], tuple[list[str], list[Any]]] = {}
    for point in points:
        if not isinstance(point, dict):
            continue
        fields = dict(_flatten_object(point, "", 0))
        if (time := find_time(fields)) is None:
            continue
        if is_log_record(fields):
            return []
        for field, field_scope, value in _iter_measurements(fields, scope, "", 0):
            times, values = series.setdefault((field, field_scope), ([], []))
            times.append(time)
            values.append(value)
    return [
        Column(own_scope.format_name(field), own_scope.labels, *lists)
        for (field, own_scope), lists in series.items()
    ]


def _flatten_object(node: JsonObject, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict) and depth < MAX_DEPTH and not is_label_container(key):
            yield from _flatten_object(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def _iter_measurements(
    fields: JsonObject, scope: Scope, prefix: str, depth: int
) -> Iterator[tuple[str, Scope, Any]]:
    """Yield each number of a point, with its key and scope. Lists of objects share its time."""
    labels: dict[str, str] = {}
    numbers: JsonObject = {}
    lists: dict[str, list[Any]] = {}
    name = scope.name
    for key, value in fields.items():
        role, last = infer_point_role(key), key.rpartition(".")[2]
        if role == "unused" or key.startswith("timestamp."):
            continue
        if rank_time_key(key) is not None and is_time_value(value):
            continue
        if isinstance(value, dict | list):
            if is_label_container(last):
                labels.update(iter_labels(last, value))
            elif isinstance(value, list) and depth < MAX_DEPTH:
                lists[key] = value
        elif role == "any" and is_number(value) and not _is_textual_index(last, value):
            numbers[prefix + key] = value
        elif role == "name" and not name and not depth and isinstance(value, str):
            name = value
        elif type(value) in (str, int) and not names.is_attribute_name(last):
            labels[last] = str(value)
    if value_names := lists.pop("dsnames", None):  # collectd
        name = ".".join(filter(None, [labels.pop("plugin", ""), str(fields.get("type", ""))]))
        numbers |= dict(zip(map(str, value_names), lists.get("values", []), strict=False))
    if labels or name != scope.name:
        scope = Scope(labels.pop("__name__", name), scope.labels).add_labels(labels)
    yield from ((key, scope, value) for key, value in numbers.items())
    for key, items in lists.items():
        for item in items:
            if isinstance(item, dict):
                item_fields = dict(_flatten_object(item, "", depth))
                yield from _iter_measurements(item_fields, scope, f"{prefix}{key}.", depth + 1)


def _is_textual_index(key: str, value: Any) -> bool:
    """Return whether `value` is a number in quotes that identifies a series, as `"cpu": "0"` is."""
    return key in ("cpu", "intr", "key") and isinstance(value, str) and value.isdigit()
