"""Stores the model as a snapshot of each stream, and a journal of the windows since.

Every window changes most of a stream's state, but the kernel is deterministic. So only the windows
are written as they close, a snapshot now and then, and a restart replays the journal.
"""

import zlib
from collections import deque
from functools import partial

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from isolarm.api import Floats, Ints, Labels, Series
from isolarm.engine.detection.kernel import layout
from isolarm.engine.detection.model import Model, ModelInput
from isolarm.engine.detection.streams import Stream, StreamIndex
from isolarm.state import State, Table
from isolarm.state.scopes import SchemaError

SNAPSHOT_WINDOWS = 512
"""A stream is saved once in this many windows. Its seed spreads a fleet's snapshots evenly."""
LAYOUT_CHECKSUM = zlib.crc32(repr((layout.STREAM.descr, layout.SERIES.descr)).encode())


class Snapshot(Struct):
    layout_checksum: int
    serial: int
    """The latest journal entry whose windows are included."""
    metrics: tuple[Series, ...]
    stream: NDArray[np.uint8]
    series: NDArray[np.uint8]
    """Both are the bytes of records, in rows of four, which compress best."""


class JournalEntry(Struct, array_like=True):
    """A `ModelInput`, with identifiers that survive a restart in place of indices."""

    stream_identifiers: Ints
    column_counts: Ints
    window_counts: Ints
    windows: Floats
    """A row per window."""
    values: Floats


class ModelStore:
    def __init__(self, model: Model, streams: StreamIndex, state: State) -> None:
        self._model, self._streams = model, streams
        self._snapshot_state = state.get_child("snapshots")
        self._snapshots = Table(self._snapshot_state, Labels, Snapshot, compress=True)
        self._journal = Table(state.get_child("journal"), int, JournalEntry, compress=True)
        self._serial = 0
        self._entry_sizes: deque[tuple[int, int]] = deque()
        """The serial and window count of each stored journal entry, oldest first."""
        self._journal_window_count = 0

    def load(self, downtimes: Floats) -> None:
        """Restore all streams, and replay the journal."""
        serials = {}
        for labels, snapshot in self._snapshots.iter_entries():
            if snapshot.layout_checksum != LAYOUT_CHECKSUM:
                raise SchemaError(self._snapshot_state.scope, str(labels), "unknown record layout")
            records = snapshot.series.reshape(len(snapshot.metrics), layout.SERIES.itemsize)
            series_indices = np.array(list(map(self._model.series.allocate, records)), np.int64)
            index = self._model.streams.allocate(snapshot.stream.ravel())
            stream = self._streams.register(labels, index, snapshot.metrics, series_indices)
            self._streams.apply_rules(stream)
            serials[index] = snapshot.serial
        if serials:
            rows = self._model.streams.rows
            rows["unsaved_serial"] = rows["has_incident"] = 0
            self._serial = max(serials.values())
        # The indices are 0, 1, 2..., since no row has been freed yet.
        snapshot_serials = np.array(list(serials.values()), np.int64)
        for serial, entry in self._journal.iter_entries(sort=True):
            self._replay_entry(serial, entry, snapshot_serials, downtimes)
            self._serial = max(self._serial, serial)
            self._entry_sizes.append((serial, len(entry.windows)))
            self._journal_window_count += len(entry.windows)

    def save_stream(self, stream: Stream) -> None:
        """Store `stream` as it is at the next transaction, after a change that is not a window."""
        self._model.streams.rows["unsaved_serial"][stream.index] = 0
        self._snapshots.save(stream.labels, partial(self._create_snapshot, stream))

    def delete_stream(self, labels: Labels) -> None:
        self._snapshots.save(labels, None)
        if not self._streams.by_labels:
            self._prune_journal()

    def save_windows(self, model_input: ModelInput) -> None:
        """Store the windows that the model has just scored."""
        self._serial += 1
        rows, indices = self._model.streams.rows, model_input.stream_indices
        unsaved_serials = rows["unsaved_serial"]
        unsaved_serials[indices[unsaved_serials[indices] == 0]] = self._serial
        phases = (rows["window_count"][indices] + rows["seed"][indices]) % SNAPSHOT_WINDOWS
        for index in indices[phases < model_input.window_counts].tolist():
            self.save_stream(self._streams.by_index[index])
        self.save_changed_streams()
        if unsaved_serials[indices].any():
            counts = model_input.column_counts, model_input.window_counts
            windows = np.ascontiguousarray(model_input.windows.T)
            entry = JournalEntry(rows["identifier"][indices], *counts, windows, model_input.values)
            self._journal.save(self._serial, entry)
            self._entry_sizes.append((self._serial, len(windows)))
            self._journal_window_count += len(windows)
        self._prune_journal()

    def save_changed_streams(self) -> None:
        for stream in self._streams.changed.values():
            self.save_stream(stream)
        self._streams.changed.clear()

    def _prune_journal(self) -> None:
        """Delete the entries that no stream needs, after saving the streams that have gone idle."""
        unsaved_serials = self._model.streams.rows["unsaved_serial"]
        oldest_needed = unsaved_serials[unsaved_serials > 0].min(initial=self._serial + 1)
        max_window_count = 2 * SNAPSHOT_WINDOWS * len(self._streams.by_labels)
        while self._entry_sizes:
            serial, window_count = self._entry_sizes[0]
            if serial >= oldest_needed:
                if self._journal_window_count <= max_window_count:
                    break
                for index in np.flatnonzero(unsaved_serials == serial).tolist():
                    self.save_stream(self._streams.by_index[index])
            self._entry_sizes.popleft()
            self._journal_window_count -= window_count
            self._journal.save(serial, None)

    def _create_snapshot(self, stream: Stream) -> Snapshot:
        stream_bytes = self._model.streams.get_bytes()[stream.index].reshape(-1, 4)
        series_bytes = self._model.series.get_bytes()[stream.series_indices].reshape(-1, 4)
        metrics = stream.columns.metrics
        return Snapshot(LAYOUT_CHECKSUM, self._serial, metrics, stream_bytes, series_bytes)

    def _replay_entry(
        self, serial: int, entry: JournalEntry, snapshot_serials: Ints, downtimes: Floats
    ) -> None:
        rows = self._model.streams.rows
        identifiers = rows["identifier"][: len(snapshot_serials)]
        if not len(identifiers):
            return
        order = np.argsort(identifiers)
        positions = identifiers[order].searchsorted(entry.stream_identifiers)
        indices = order[np.minimum(positions, len(order) - 1)]
        is_needed = identifiers[indices] == entry.stream_identifiers
        is_needed &= snapshot_serials[indices] < serial
        indices = indices[is_needed]
        streams = map(self._streams.by_index.__getitem__, indices.tolist())
        series_indices = bytearray().join([stream.series_indices.data for stream in streams])
        values = entry.values[is_needed.repeat(entry.column_counts * entry.window_counts)]
        model_input = ModelInput(
            indices,
            entry.column_counts[is_needed],
            np.frombuffer(series_indices, np.int64),
            entry.window_counts[is_needed],
            np.ascontiguousarray(entry.windows[is_needed.repeat(entry.window_counts)].T),
            values,
        )
        self._model.learn(model_input, downtimes)
        rows["unsaved_serial"][indices[rows["unsaved_serial"][indices] == 0]] = serial
