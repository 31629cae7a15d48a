"""Detects label columns that were constant, or inconclusive, in a table's first rows."""

import functools
import math
import zlib

import msgspec
import numpy as np

from isolarm.toolkit.spans import decode_spans, factorize_spans, parse_numbers
from isolarm.toolkit.tables.cells import Cells
from isolarm.toolkit.tables.layout import normalize_cell
from isolarm.toolkit.tables.names import is_attribute_name
from isolarm.util.arrays import Floats, Ints
from isolarm.util.masking import mask_secrets

_MIN_ROWS = 16
_MIN_ROWS_PER_SERIES = 4
_MAX_ROWS = 4096
"""A column is no longer a candidate after this many rows without evidence."""


class LabelCandidates(msgspec.Struct, forbid_unknown_fields=True):
    """Tracks the rows of a table's first series, in case they belong to several series."""

    key: list[str]
    """The first series' texts in the columns that are already keys."""
    first_texts: dict[int, str] = msgspec.field(name="firsts")
    """The first text of each candidate column."""
    attribute_columns: list[int] = msgspec.field(name="descriptive")
    """The candidates, such as a weekday, whose values may alternate without being labels."""
    value_column: int = msgspec.field(name="measured")
    has_duplicate_times: bool = msgspec.field(name="shares_times")
    """Whether rows of one series have had the same time, as events do."""
    time_range: tuple[float, float] = msgspec.field(name="span")
    last_time: float = msgspec.field(name="last")

    @classmethod
    def from_cells(
        cls, cells: Cells, time_codes: Ints, keys: list[int], names: dict[int, str], value: int
    ) -> "LabelCandidates":
        """Start to track the columns in `names`. `value` is a numeric column."""
        first = {c: mask_secrets(cells.get_texts(c, slice(1))[0]) for c in [*keys, *names]}
        key, texts = [first[column] for column in keys], {column: first[column] for column in names}
        attributes = [column for column, name in names.items() if is_attribute_name(name)]
        has_duplicates = bool(cells.group_rows(keys, time_codes)[0].max() + 1 < len(cells))
        return cls(key, texts, attributes, value, has_duplicates, (math.inf, -math.inf), math.nan)


class LabelDetector:
    def __init__(self, state: LabelCandidates) -> None:
        self._state = state
        self._since_change: dict[int, Floats] = {}
        """For each column, the time, text hash and value of every row since it first changed."""

    def find_label(self, cells: Cells, times: Floats, keys: list[int]) -> tuple[int, str] | None:
        """Return a column that these rows show to be a label, with its first text; or None."""
        state, in_series = self._state, np.ones(len(cells), np.bool_)
        for column, text in zip(keys, state.key, strict=True):
            in_series &= _hash_column(cells, column) == _hash_text(text)
        if not in_series.any():
            return None
        cells, times = cells.drop_rows(~in_series), times[in_series]
        labels = [c for c in list(state.first_texts) if self._is_label(cells, times, c)]
        if labels:
            column = max(labels, key=lambda c: len(np.unique(_hash_column(cells, c))))
            state.key.insert(0, state.first_texts.pop(column))
            self._since_change = {}
            return column, state.key[0]
        low, high = state.time_range
        state.time_range = float(min(low, times.min())), float(max(high, times.max()))
        state.last_time = float(times[-1])
        return None

    def _is_label(self, cells: Cells, times: Floats, column: int) -> bool:
        state, hashes, start = self._state, _hash_column(cells, column), 0
        if column not in self._since_change:
            changed = hashes != _hash_text(state.first_texts[column])
            if not changed.any():
                return False
            start = int(changed.argmax())
            block = slice(start, start + _MIN_ROWS_PER_SERIES + 1)
            is_block = (hashes[block] == hashes[start]).all() and _is_ordered(times[block])
            if self._is_restart(times[:start], times[start], is_block):
                return True
            if column in state.attribute_columns:
                del state.first_texts[column]
                return False
        part = slice(start, start + _MAX_ROWS)
        data = cells.data.replace(b",", b".")
        numbers = parse_numbers(data, cells.spans[part, state.value_column])
        previous = self._since_change.get(column, np.empty((3, 0)))
        rows = np.hstack([previous, [times[part], hashes[part], numbers]])
        self._since_change[column] = rows
        if _is_interleaved(*rows[:, np.argsort(rows[0], kind="stable")]):
            return True
        if rows.shape[1] >= _MAX_ROWS:
            del state.first_texts[column], self._since_change[column]
        return False

    def _is_restart(self, before: Floats, time: float, is_block: bool) -> bool:
        """Return whether `time` repeats the last time, or starts a block that rewinds time."""
        state = self._state
        last = before[-1] if len(before) else state.last_time
        low, high = state.time_range
        low, high = before.min(initial=low), before.max(initial=high)
        if time == last:
            return not state.has_duplicate_times
        if not (is_block and _is_ordered(before)):
            return False  # the rows may be unsorted
        margin = (high - low) / 4
        return bool(abs(time - last) > 2 * margin and low - margin <= time <= high + margin)


def _is_interleaved(times: Floats, hashes: Floats, numbers: Floats) -> bool:
    """Return whether rows sorted by time belong to series whose times never coincide.

    Each such series has a regular interval or, in an irregular table, its own range of values.
    """
    _, codes, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(times) < max(_MIN_ROWS, _MIN_ROWS_PER_SERIES * len(counts)):
        return False
    if 4 * np.count_nonzero(np.diff(codes)) < len(times):
        return False  # a state, which changes only occasionally
    masks = [codes == code for code in np.flatnonzero(counts > 2)]
    if len(masks) > 1 and np.mean([_measure_regularity(times[rows]) for rows in masks]) >= 0.8:
        return True
    finite = np.isfinite(numbers)
    if _measure_regularity(times) >= 0.8 or not finite.any():
        return False
    codes, numbers = codes[finite], numbers[finite]
    means = np.bincount(codes, numbers) / np.maximum(np.bincount(codes), 1)
    return bool(np.var(numbers - means[codes]) < np.var(numbers) / 4)


def _is_ordered(times: Floats) -> bool:
    steps = np.diff(times)
    return bool(min(np.sum(steps < 0), np.sum(steps > 0)) <= len(steps) // 10)


def _measure_regularity(times: Floats) -> float:
    gaps = np.diff(times)
    median = np.median(gaps)
    return float(np.mean(np.abs(gaps - median) < median / 4))


def _hash_column(cells: Cells, column: int) -> Ints:
    codes, uniques = factorize_spans(cells.data, cells.spans[:, column])
    # With more distinct texts than this they are ids, and hash collisions are harmless.
    hashes = [_hash_text(text) for text in decode_spans(cells.data, uniques[:_MAX_ROWS])]
    return np.array(hashes).take(codes, mode="clip")


@functools.lru_cache(maxsize=2 * _MAX_ROWS)
def _hash_text(text: str) -> int:
    """Hash `text` so that neither spacing nor the masking of secrets changes the result."""
    return zlib.crc32("".join(filter(str.isalnum, normalize_cell(mask_secrets(text)))).encode())
