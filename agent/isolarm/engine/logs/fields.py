"""Read the fields of log records, and select the numeric fields to measure."""

import functools
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, Ints, Records
from isolarm.engine.logs.record_groups import Bools
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.state import Record, State
from isolarm.toolkit import log_fields, spans
from isolarm.toolkit.duration_parsing import fill_durations
from isolarm.toolkit.log_fields import select_field, select_fields
from isolarm.util.masking import is_secret_name

MAX_NAME_LENGTH = 100
_NAME_CACHE_SIZE = 4096
_TIMESTAMP_SCALES = np.array([1, 1e3, 1e6, 1e9])
_TIMESTAMP_TOLERANCE_SECONDS = 86400
_MIN_ID = 1e17
"""No quantity is this large, but most 64-bit ids are."""


def factorize_field(records: Records, name: str) -> tuple[Ints, Ints, list[str]]:
    """Return the indices of the records with field `name`, their codes, and the distinct values."""
    indices, bounds = select_field(records, name)
    codes, distinct_bounds = spans.factorize_spans(records.data, bounds)
    return indices, codes, spans.decode_spans(records.data, distinct_bounds)


def hash_field(records: Records, name: str) -> tuple[Ints, Floats]:
    """Return the indices of the records with field `name`, and a 48-bit hash of each value."""
    indices, codes, values = factorize_field(records, name)
    hashes = [int.from_bytes(blake2b(value.encode(), digest_size=6).digest()) for value in values]
    return indices, np.array(hashes, np.float64)[codes]


def read_status_classes(records: Records) -> Ints:
    """Return the first digit of each record's HTTP status, or 0 if it has none."""
    return log_fields.read_statuses(records) // 100


def read_numeric_field(records: Records, name: str) -> tuple[Ints, Floats]:
    """Return the indices of the records in which field `name` is a number, and its values."""
    indices, bounds = select_field(records, name)
    values, _ = _parse_values(records.data, bounds, np.full(len(indices), is_duration_field(name)))
    finite = np.isfinite(values)
    return indices[finite], values[finite]


def _parse_values(data: bytes, bounds: Ints, is_duration: Bools) -> tuple[Floats, Bools]:
    """Parse the spans `bounds` as numbers, or as durations in milliseconds. Mark the numbers."""
    values = spans.parse_numbers(data, bounds)
    is_number = ~np.isnan(values)
    fill_durations(data, bounds, is_duration, values)
    return values, is_number


def _is_timestamp_or_id(values: Floats, times: Floats) -> Bools:
    """Mark the `values` that are 64-bit ids, or Unix times near their records' `times`."""
    result = abs(values) >= _MIN_ID
    large = np.flatnonzero(values > 1e9)
    distances = abs(values[large, None] / _TIMESTAMP_SCALES - times[large, None])
    result[large] |= (distances < _TIMESTAMP_TOLERANCE_SECONDS).any(axis=1)
    return result


is_duration_field = log_fields.is_duration


class NumericFields:
    """The numeric fields that a source measures: the configured ones, or else the first seen."""

    def __init__(self, settings: MeasureSettings, by: tuple[str, ...], state: State) -> None:
        self._settings, self._by = settings, by
        self._saved: Record[list[str]] = Record(state, "fields", list[str], [])
        self.names = self._saved.value if settings.fields is None else list(settings.fields)
        self._units: Record[dict[str, str]] = Record(state, "units", dict[str, str], {})
        self._is_eligible = functools.lru_cache(_NAME_CACHE_SIZE)(self._is_quantity_name)

    def get_unit(self, name: str) -> str | None:
        """Return the unit of the duration field `name`, if known: `s`, `ms`, `us` or `ns`."""
        return self._units.value.get(name) or log_fields.get_unit_suffix(name)

    def read_values(self, records: Records, skipped: Counter[str]) -> tuple[Ints, Ints, Floats]:
        """Return the record index, the index into `names` and the value of each measurement."""
        names = records.field_names
        selected = [
            name in self.names or (self._is_eligible(name) and name not in records.id_names)
            for name in names
        ]
        indices, codes, bounds = select_fields(records, selected)
        is_duration = np.array([is_duration_field(name) for name in names], np.bool_)
        values, is_number = _parse_values(records.data, bounds, is_duration[codes])
        finite = np.isfinite(values)
        columns = self._map_to_columns(names)[codes]
        unmapped = np.flatnonzero(finite & (columns < 0))
        unmapped = unmapped[
            ~_is_timestamp_or_id(values[unmapped], records.times[indices[unmapped]])
        ]
        unmapped = unmapped[~self._is_masked(records, indices, codes, bounds, unmapped)]
        if len(unmapped):
            self._add_fields(names, indices[unmapped], codes[unmapped])
            columns = self._map_to_columns(names)[codes]
            skipped["max_fields"] += int(np.count_nonzero(columns[unmapped] < 0))
        measured = np.flatnonzero(finite & (columns >= 0))
        with_unit = np.flatnonzero(np.bincount(codes[finite & ~is_number])).tolist()
        self._save_units({**records.units, **{names[code]: "ms" for code in with_unit}})
        return indices[measured], columns[measured], values[measured]

    def _is_masked(
        self, records: Records, indices: Ints, codes: Ints, bounds: Ints, rows: Ints
    ) -> NDArray[np.bool_]:
        """Return which `rows` have a field whose first value is in a masked part of its line."""
        masked_codes = []
        if len(rows) and len(self.names) < self._settings.max_fields:
            for row in rows[np.unique(codes[rows], return_index=True)[1]].tolist():
                name = records.field_names[codes[row]]
                line_and_value = np.stack([records.lines[indices[row]], bounds[row]])
                line, value = spans.decode_spans(records.data, line_and_value)
                is_masked = self._settings.mask_fields_in_line(line, {name: value})[name] != value
                # The mask of a header extends to the line's end, where a duration may follow.
                if is_masked and not is_duration_field(name):
                    masked_codes.append(codes[row])
        return np.isin(codes[rows], masked_codes)

    def _save_units(self, units: dict[str, str]) -> None:
        known = self._units.value
        if added := {n: u for n, u in units.items() if n in self.names and known.get(n) != u}:
            self._units.save(known | added)

    def _map_to_columns(self, names: Sequence[str]) -> Ints:
        """Return the index of each of `names` in `self.names`, or -1."""
        columns = {name: column for column, name in enumerate(self.names)}
        return np.array([columns.get(name, -1) for name in names], np.int64)

    def _add_fields(self, names: Sequence[str], indices: Ints, codes: Ints) -> None:
        """Add fields up to `max_fields`, by first occurrence, with durations first in a tie."""
        if (free := self._settings.max_fields - len(self.names)) > 0:
            ranked = sorted(
                (indices[first], not is_duration_field(names[code]), names[code])
                for code, first in zip(*np.unique(codes, return_index=True), strict=True)
            )
            self.names += [name for *_, name in ranked[:free]]
            self._saved.save(self.names)

    def _is_quantity_name(self, name: str) -> bool:
        """Return whether `name` may be selected automatically, unlike an id, port or secret."""
        if self._settings.fields is not None or len(name) > MAX_NAME_LENGTH or name in self._by:
            return False
        if not log_fields.is_quantity(name) or is_secret_name(name):
            return False
        return self._settings.mask_text(name) == name
