"""Infers the role of each column: time, label, metric name, measurement or none.

There is an entry point for each form of input. `infer_roles` takes the cells of a delimited table,
`infer_field_role` one key of JSON rows, and `find_skip_reason` a column from `read_table`. They
share the rules in `names`, and `time_columns` finds the time.
"""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from isolarm.toolkit.spans import decode_spans, factorize_spans, parse_numbers
from isolarm.toolkit.tables import names
from isolarm.toolkit.tables.cells import Cells
from isolarm.toolkit.tables.late_labels import LabelCandidates
from isolarm.toolkit.tables.layout import MISSING_VALUES, Layout, classify_cell
from isolarm.toolkit.tables.time_columns import SAMPLE_ROWS, TimeColumns, is_majority
from isolarm.util.arrays import Floats, Ints
from isolarm.util.masking import is_secret_name

FieldRole = Literal["gauge", "label", "unused"]

_MAX_ROWS = 20_000
_MIN_DENSITY = 0.2
"""The minimum fraction of a table's times at which its average series has a row."""
_MIN_NUMERIC_LABEL_DENSITY = 0.65
"""`_MIN_DENSITY` for labels that include a column of integers, such as a core number."""
_MIN_FIELD_ROWS = 30
_MIN_EPOCH_SECONDS = 3e8
_EPOCH = re.compile(r"1\d{9}(\d{3}){0,3}(\.\d+)?")
_NON_LABEL_VALUE = re.compile(r"[\[{]|(?:true|false)$|[\da-f-]{32}|\d{4}-\d\d-\d\d|(?:\S+ ){4}")


class ColumnRoles(msgspec.Struct, forbid_unknown_fields=True):
    """The roles of a delimited table's columns, by index. The `csv` parser saves it."""

    times: list[int]
    """One column, or one for each field of the time."""
    time_format: str | None
    labels: dict[str, int]
    metric: int | None
    """In a long table, the column that names each row's metric."""
    unmeasured: list[int]
    implied: dict[str, str]
    """For each label that was detected late, the value whose series continue without it."""
    candidates: LabelCandidates = msgspec.field(name="watch")

    @property
    def keys(self) -> list[int]:
        """The columns that together identify a row's series."""
        return _list_keys(self.labels, self.metric)


def infer_roles(layout: Layout, cells: Cells, time: TimeColumns, by: Sequence[str]) -> ColumnRoles:
    """Infer the roles of the columns other than `time`. Columns named in `by` are labels."""
    cells = cells.select_rows(slice(_MAX_ROWS))
    sample_rows = slice(None, None, len(cells) // SAMPLE_ROWS + 1)
    requested = {names.normalize_name(name): name for name in by}
    labels: dict[str, int] = {}
    numeric: dict[int, str] = {}
    metric_candidates: dict[int, str] = {}
    textual, integers, unmeasured = [], [], set(time.columns)
    for column, raw_name in enumerate(layout.names):
        if column in time.columns:
            continue
        name, is_identifier = names.normalize_name(raw_name), names.is_identifier(raw_name)
        texts = [text for text in cells.get_texts(column, sample_rows) if text]
        is_text = is_majority([classify_cell(text) == "text" for text in texts])
        if name in requested:
            labels[requested[name]] = column
        elif (is_text or is_identifier) and names.is_entity_name(name):
            labels[raw_name] = column
        if is_text and name not in requested:
            metric_candidates[column] = name
        if not (is_text or is_identifier):
            numeric[column] = name
        elif not names.is_free_text_name(name):
            textual.append(column)
        if "".join(texts).isdigit():
            integers.append(column)
        is_epoch = column in numeric and texts and _EPOCH.fullmatch(texts[0])
        is_fraction = any(names.is_subsecond_name(name, layout.names[c]) for c in time.columns)
        if is_identifier or is_fraction or (is_epoch and names.is_time_name(name)):
            unmeasured.add(column)

    metric = _find_metric_column(list(numeric.values()), metric_candidates)
    keys, time_codes = _list_keys(labels, metric), cells.group_rows(time.columns)[0]
    textual = [column for column in textual if column not in keys]
    detected = _find_labels(cells, time_codes, keys, textual, _MIN_DENSITY)
    if not detected and time_codes.any():
        candidates = textual + [column for column in integers if column not in unmeasured]
        detected = _find_labels(cells, time_codes, keys, candidates, _MIN_NUMERIC_LABEL_DENSITY)
    labels |= {layout.names[column]: column for column in detected}
    keys = _list_keys(labels, metric)
    unmeasured.update(keys)
    undecided = {column: layout.names[column] for column in textual if column not in detected}
    value_column = next((column for column in numeric if column not in unmeasured), 0)
    late = LabelCandidates.from_cells(cells, time_codes, keys, undecided, value_column)
    return ColumnRoles(*time, labels, metric, sorted(unmeasured), {}, late)


def infer_field_role(name: str, data: bytes, spans: Ints, times: Floats) -> FieldRole | None:
    """Infer the role of a JSON key from its values at `spans`. None if all are missing."""
    codes, uniques = factorize_spans(data, spans)
    texts = [s for s in decode_spans(data, uniques[:20]) if s.lower() not in MISSING_VALUES]
    if not texts:
        return None
    if names.is_per_row_name(name):
        return "unused"
    is_numeric = np.isfinite(parse_numbers(data, spans)).sum() >= len(texts) / 2
    if is_numeric and not names.is_numeric_label_name(name):
        return "gauge"
    if _NON_LABEL_VALUE.match(texts[0]) or names.is_attribute_name(name) or is_secret_name(name):
        return "unused"
    if not names.is_entity_name(name) and _MIN_FIELD_ROWS <= len(spans) == len(np.unique(times)):
        # No two rows share a time, so a label would have few values, and they would alternate.
        change_count = np.count_nonzero(np.diff(codes[np.argsort(times)]))
        if len(uniques) > len(spans) / 3 or 0 < change_count < len(spans) / 4:
            return "unused"
    return "label"


def find_skip_reason(name: str, column: Floats | list[str]) -> str | None:
    """Return "identifier", "time", "text" or "empty"; or None if `column` is a measurement."""
    if names.is_identifier(name):
        return "identifier"
    if isinstance(column, list):
        return "time" if names.is_time_name(name) else "text"
    values = column[np.isfinite(column)]
    if not len(values):
        return "empty"
    # The name alone is insufficient: `response_time` is a measurement.
    steps = np.diff(values)
    is_monotonic = len(steps) > 1 and ((steps > 0).all() or (steps < 0).all())
    is_time = names.is_time_name(name) and (is_monotonic or values.min() > _MIN_EPOCH_SECONDS)
    return "time" if is_time else None


def _list_keys(labels: dict[str, int], metric: int | None) -> list[int]:
    return [*labels.values()] if metric is None else [*labels.values(), metric]


def _find_metric_column(numeric_names: list[str], candidates: dict[int, str]) -> int | None:
    """Return the column of `candidates` that holds the metric names, if the table is long."""
    if any(name in names.VALUE_NAMES for name in numeric_names):
        preferred: Sequence[str] = names.METRIC_NAMES_BESIDE_VALUE
    else:
        preferred = names.METRIC_NAMES if len(numeric_names) == 1 else ()
    matches = (column for name in preferred for column in candidates if candidates[column] == name)
    return next(matches, None)


def _find_labels(
    cells: Cells, time_codes: Ints, keys: list[int], candidates: list[int], min_density: float
) -> list[int]:
    """Greedily select `candidates` that, with `keys`, distinguish rows of equal time.

    Return none of them unless the resulting series have rows at `min_density` of the times.
    """
    codes, min_group_count = cells.group_rows(keys, time_codes)[0], 0.95 * len(cells)
    if codes.max() + 1 >= min_group_count:
        return []
    counts = {column: len(cells.group_rows([column])[1]) for column in candidates}
    max_count = 0.6 * len(cells) if time_codes.any() else len(cells)
    recurring = [column for column in candidates if counts[column] <= max_count]
    selected = []
    while codes.max() + 1 < min_group_count:
        splits = {column: cells.group_rows([column], codes)[0] for column in recurring}
        best = max(splits, key=lambda column: (splits[column].max(), -counts[column]), default=None)
        if best is None or splits[best].max() == codes.max():
            return []  # rows share times because they are events, not separate series
        selected.append(best)
        codes = splits[best]
    series_count = len(cells.group_rows([*keys, *selected])[1])
    return selected if len(cells) >= min_density * series_count * (time_codes.max() + 1) else []
