"""The log records of recent windows, for explaining alerts.

Nearly all windows never alert, so batches are retained unprocessed and read on demand. To survive
a restart or eviction from memory, a few masked records of each group are also stored.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from isolarm.api import Ints, Labels, Records
from isolarm.api.findings import RaisedException
from isolarm.engine.explanation import format_exception
from isolarm.engine.logs import exceptions, fields
from isolarm.engine.logs.excerpts import make_excerpt
from isolarm.engine.logs.record_groups import Bools, RecordAttributes, RecordGroups
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.state import Record, State
from isolarm.toolkit.log_fields import read_statuses
from isolarm.util.formatting import truncate_text

RETAINED_WINDOWS = 12
"""The number of scored windows retained: an incident may start several windows before its alert."""

_MAX_RETAINED_BYTES = 24 << 20
_MAX_STORED_RECORDS = 2000
_MAX_STORED_PER_SUSPICIOUS_GROUP = 20
_MAX_FIELDS = 24
_SAMPLE_SIZE = 200
_MAX_TRACED_LINE_LENGTH = 200


@dataclass(slots=True)
class RetainedBatch:
    records: Records
    streams: list[Labels]
    groups: RecordGroups
    is_stored: bool = False
    """Whether the stored samples account for this batch."""

    @property
    def size(self) -> int:
        """The approximate memory use in bytes."""
        return len(self.records.data) + self.records.fields.nbytes + 70 * len(self.records) + 3000


class SampledRecord(msgspec.Struct, array_like=True):
    """A masked record that represents `weight` records."""

    line: str
    message: str
    fields: dict[str, str]
    template: int
    weight: float
    exception: RaisedException | None
    status: int
    """The HTTP status, or 0."""


class _GroupKey(NamedTuple):
    stream: Labels
    window: int
    attributes: tuple[int, ...]


class _GroupSample(msgspec.Struct, array_like=True):
    record_count: int
    records: list[SampledRecord]


_Samples = dict[_GroupKey, _GroupSample]


class Query(NamedTuple):
    stream: Labels
    windows: range
    predicate: Callable[[RecordAttributes], Bools]


class EvidenceStore:
    def __init__(self, settings: MeasureSettings, state: State) -> None:
        self._settings = settings
        self._mask_field = functools.lru_cache(2000)(settings.mask_field)
        self._batches: deque[RetainedBatch] = deque()
        self._retained_bytes = 0
        self._first_open_window = -math.inf
        self._saved: Record[_Samples] = Record(state, "evidence", _Samples, {})
        self._samples = self._saved.value
        self._stored_count = sum(len(sample.records) for sample in self._samples.values())
        self._incomplete_windows = {key.window for key in self._samples}
        """The windows that have records outside the retained batches."""

    def retain_batch(self, batch: RetainedBatch) -> None:
        self._batches.append(batch)
        self._retained_bytes += batch.size
        while self._retained_bytes > _MAX_RETAINED_BYTES and len(self._batches) > 1:
            oldest = self._batches.popleft()
            self._retained_bytes -= oldest.size
            self._store_batch(oldest)
            self._incomplete_windows.update(oldest.groups.windows.tolist())
        self._saved.save_lazily(self._collect_samples)

    def release_windows(self, first_open_window: float) -> None:
        """Discard the records that are over RETAINED_WINDOWS before `first_open_window`."""
        if first_open_window == self._first_open_window:
            return
        self._first_open_window, cutoff = first_open_window, first_open_window - RETAINED_WINDOWS
        self._batches = deque(b for b in self._batches if b.groups.windows.max() >= cutoff)
        self._retained_bytes = sum(batch.size for batch in self._batches)
        self._incomplete_windows = {w for w in self._incomplete_windows if w >= cutoff}
        if expired := [key for key in self._samples if key.window < cutoff]:
            self._stored_count -= sum(len(self._samples.pop(key).records) for key in expired)
            self._saved.save_lazily(self._collect_samples)

    def is_complete(self, query: Query) -> bool:
        """Return whether the retained batches hold every record of the query's windows."""
        return not any(window in query.windows for window in self._incomplete_windows)

    def count_by_template(self, query: Query) -> dict[int, float]:
        """Return the number of matching records by template serial."""
        totals: Counter[int] = Counter()
        if not self.is_complete(query):
            for record in self._find_stored(query):
                totals.update({record.template: record.weight})
            return dict(totals)
        for batch, selected in self._find_groups(query):
            serials, sizes = batch.groups.attributes.template, batch.groups.sizes
            for serial, size in np.column_stack([serials, sizes])[selected].tolist():
                totals[serial] += size
        return dict(sorted(totals.items()))

    def sample_records(self, query: Query) -> list[SampledRecord]:
        """Return an even sample of the matching records, in input order."""
        if not self.is_complete(query):
            return self._find_stored(query)
        matches = list(self._find_records(query))
        total = sum(len(indices) for _, indices in matches)
        # An irrational stride cannot alias with a periodic log.
        offsets = np.unique((np.arange(_SAMPLE_SIZE) * 0.6180339887 % 1 * total).astype(np.int64))
        offsets = offsets if total > _SAMPLE_SIZE else np.arange(total)
        records: list[SampledRecord] = []
        weight = total / max(1, len(offsets))
        for batch, indices in matches:
            batch_offsets = offsets[(offsets >= 0) & (offsets < len(indices))]
            records += self._mask_records(batch, indices[batch_offsets], weight)
            offsets -= len(indices)
        return records

    def find_extremes(
        self, query: Query, field: str, low: float, high: float
    ) -> list[SampledRecord]:
        """Return the records whose numeric `field` is outside [`low`, `high`], furthest first."""
        ranked: list[tuple[float, SampledRecord]] = []
        for batch, matching in self._find_records(query):
            indices, values = fields.read_numeric_field(batch.records, field)
            excess = np.maximum(values - high, low - values) * np.isin(indices, matching)
            rows = np.argsort(-excess, kind="stable")[
                : min(_SAMPLE_SIZE, np.count_nonzero(excess > 0))
            ]
            ranked += zip(
                excess[rows].tolist(), self._mask_records(batch, indices[rows]), strict=True
            )
        ranked.sort(key=lambda pair: -pair[0])
        return [record for _, record in ranked[:_SAMPLE_SIZE]]

    def _find_groups(self, query: Query) -> Iterator[tuple[RetainedBatch, Bools]]:
        for batch in self._batches:
            if query.stream in batch.streams:
                groups, windows = batch.groups, query.windows
                selected = groups.streams == batch.streams.index(query.stream)
                selected &= (groups.windows >= windows.start) & (groups.windows < windows.stop)
                selected &= query.predicate(groups.attributes)
                if selected.any():
                    yield batch, selected

    def _find_records(self, query: Query) -> Iterator[tuple[RetainedBatch, Ints]]:
        for batch, selected in self._find_groups(query):
            yield batch, np.flatnonzero(selected[batch.groups.group_by_record])

    def _find_stored(self, query: Query) -> list[SampledRecord]:
        return [
            msgspec.structs.replace(record, weight=sample.record_count / len(sample.records))
            for key, sample in self._collect_samples().items()
            if key.stream == query.stream
            and key.window in query.windows
            and query.predicate(RecordAttributes(*np.array(key.attributes)[:, None]))[0]
            for record in sample.records
        ]

    def _collect_samples(self) -> _Samples:
        for batch in self._batches:
            self._store_batch(batch)
        return self._samples

    def _store_batch(self, batch: RetainedBatch) -> None:
        """Count each group in the open windows, and store its first few records, masked."""
        if batch.is_stored:
            return
        batch.is_stored = True
        streams, windows, attributes, first_indices, sizes, group_by_record = batch.groups
        suspicious = attributes.is_suspicious()
        routine_capacity = _MAX_STORED_RECORDS // 2
        eligible = suspicious | (self._stored_count < routine_capacity)
        selected = np.flatnonzero(eligible & (windows >= self._first_open_window - 1))
        columns = suspicious, first_indices, sizes, streams, windows, *attributes
        rows = zip(selected.tolist(), *(c[selected].tolist() for c in columns), strict=True)
        targets: dict[int, _GroupSample] = {}
        for group, is_suspicious, first, size, stream, window, *values in rows:
            key = _GroupKey(batch.streams[stream], window, tuple(values))
            free = (_MAX_STORED_RECORDS if is_suspicious else routine_capacity) - self._stored_count
            if key in self._samples or free > 0:
                sample = self._samples.setdefault(key, _GroupSample(0, []))
                sample.record_count += size
                group_capacity = _MAX_STORED_PER_SUSPICIOUS_GROUP if is_suspicious else 1
                if (count := min(group_capacity - len(sample.records), free, size)) > 0:
                    indices = np.flatnonzero(group_by_record == group) if count > 1 else [first]
                    targets |= {int(index): sample for index in indices[:count]}
                    self._stored_count += len(indices[:count])
        if targets:
            records = self._mask_records(batch, np.array(list(targets), np.int64))
            for sample, record in zip(targets.values(), records, strict=True):
                sample.records.append(record)

    def _mask_records(
        self, batch: RetainedBatch, indices: Ints, weight: float = 1.0
    ) -> list[SampledRecord]:
        """Return masked copies of the records at `indices`."""
        records, data, groups = batch.records, batch.records.data, batch.groups
        results, statuses = {}, read_statuses(records)
        for index in indices.tolist():
            line = make_excerpt(data, records.lines[index], self._settings)
            message = make_excerpt(data, records.messages[index], self._settings)
            serial = int(groups.attributes.template[groups.group_by_record[index]])
            results[index] = SampledRecord(
                line, message, {}, serial, weight, None, int(statuses[index])
            )
        selected = np.zeros(len(records), np.bool_)
        selected[indices] = True
        for index, bounds in zip(*exceptions.locate_exceptions(records, selected), strict=True):
            result = results[int(index)]
            result.exception = exceptions.read_exception(data, bounds, self._settings)
            # The exception can be anywhere in a long trace, so it replaces the end of the excerpt.
            suffix = f" | {format_exception(result.exception)}"
            result.line = truncate_text(result.line, _MAX_TRACED_LINE_LENGTH) + suffix
        for index, code, start, end in records.fields[selected[records.fields[:, 0]]].tolist():
            name, values = records.field_names[code], results[index].fields
            if len(values) < _MAX_FIELDS and max(len(name), end - start) <= fields.MAX_NAME_LENGTH:
                value = data[start:end].decode(errors="replace")
                values[self._mask_field("", name)] = self._mask_field(name, value)
        for index, result in results.items():
            if result.fields:
                start, end = records.lines[index].tolist()
                line = data[start:end].decode(errors="replace")
                result.fields = self._settings.mask_fields_in_line(line, result.fields)
        return list(results.values())
