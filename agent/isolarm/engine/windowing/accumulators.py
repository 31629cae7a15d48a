"""The running sums of the open windows, in a columnar hash table.

A cell is one bucket of one aggregate in one window. Samples are added in arrival order, so the
sums do not depend on batch boundaries.
"""

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, Ints
from isolarm.state import State, Table
from isolarm.util.arrays import Floats2D, Ints2D
from isolarm.util.jit import kernel_with

WINDOW, AGGREGATE, BUCKET = range(3)
"""The columns of a cell's key."""
TOTAL, WEIGHT = range(2)
"""The columns of a cell's sums."""

MAX_OPEN_CELLS = 8_000_000


class AccumulatorTable:
    """Stored as a log of chunks, each with the cells that changed since the previous chunk."""

    def __init__(self, state: State) -> None:
        self._log = Table(state, int, tuple[Ints, Floats], compress=True)
        self._cell_count = 0
        self._rebuild(np.empty((0, 3), np.int64), np.empty((0, 2)), np.empty(0, np.bool_))
        chunks = self._log.load()
        self._logged_chunk_count, self._logged_cell_count = len(chunks), 0
        for _, (keys, sums) in sorted(chunks.items()):
            self.add(keys, sums, overwrite=True)
            self._logged_cell_count += len(keys)
        self._is_dirty[:] = False
        self._needs_compaction = False

    @property
    def keys(self) -> Ints:
        return self._keys[: self._cell_count]

    def add(self, keys: Ints, sums: Floats, *, overwrite: bool = False) -> int:
        """Add `sums` to the cells at `keys`. Return the number of rows over `MAX_OPEN_CELLS`."""
        extra_capacity = min(len(keys), MAX_OPEN_CELLS - self._cell_count)
        if self._cell_count + extra_capacity > len(self._keys):
            used = slice(self._cell_count)
            self._rebuild(self.keys, self._sums[used], self._is_dirty[used], extra_capacity)
        table = self._slots, self._keys, self._sums, self._is_dirty, self._cell_count
        self._cell_count, rejected_count = _merge_rows(*table, keys, sums, overwrite)
        return rejected_count

    def pop(self, mask: NDArray[np.bool_]) -> tuple[Ints, Floats]:
        """Remove the cells that `mask` selects, and return their keys and sums."""
        keys, sums = self.keys, self._sums[: self._cell_count]
        retained = np.flatnonzero(~mask)
        if len(retained) < self._cell_count:
            self._rebuild(keys[retained], sums[retained], self._is_dirty[retained])
            self._needs_compaction = True
        return keys.compress(mask, axis=0), sums.compress(mask, axis=0)

    def save(self) -> None:
        """Append the dirty cells to the log, or rewrite it if cells were removed or it is long."""
        dirty = np.flatnonzero(self._is_dirty[: self._cell_count])
        if self._needs_compaction or self._logged_cell_count > 4 * self._cell_count:
            for chunk_index in range(self._logged_chunk_count):
                self._log.save(chunk_index, None)
            dirty = np.arange(self._cell_count)
            self._logged_chunk_count = self._logged_cell_count = 0
            self._needs_compaction = False
        if len(dirty):
            self._log.save(self._logged_chunk_count, (self._keys[dirty], self._sums[dirty]))
            self._is_dirty[dirty] = False
            self._logged_chunk_count += 1
            self._logged_cell_count += len(dirty)

    def _rebuild(
        self, keys: Ints, sums: Floats, is_dirty: NDArray[np.bool_], extra_capacity: int = 0
    ) -> None:
        """Replace the table with a new one that contains these cells."""
        capacity = min(MAX_OPEN_CELLS, len(keys) * 3 // 2 + extra_capacity + 64)
        self._slots = np.full(2 << capacity.bit_length(), -1, np.int32)
        self._keys: Ints = np.empty((capacity, 3), np.int64)
        self._sums: Floats = np.empty((capacity, 2))
        self._is_dirty: NDArray[np.bool_] = np.zeros(capacity, np.bool_)
        self._cell_count = 0
        if len(keys):
            self.add(keys, sums, overwrite=True)
        self._is_dirty[: len(keys)] = is_dirty


@kernel_with(_nrt=False)
def _merge_rows(
    slots: NDArray[np.int32],
    keys: Ints2D,
    sums: Floats2D,
    is_dirty: NDArray[np.bool_],
    cell_count: int,
    new_keys: Ints2D,
    new_sums: Floats2D,
    overwrite: bool,
) -> tuple[int, int]:
    """Insert rows with linear probing. Return the new cell count and the rejected row count."""
    rejected_count = 0
    for row in range(len(new_keys)):
        window, aggregate, bucket = new_keys[row, 0], new_keys[row, 1], new_keys[row, 2]
        slot = ((window * 1_000_003 + aggregate) * 1_000_003 + bucket) * 0x2545F4914F6CDD1D >> 32
        while True:
            slot &= len(slots) - 1
            cell = slots[slot]
            if cell < 0 or (
                keys[cell, 0] == window and keys[cell, 1] == aggregate and keys[cell, 2] == bucket
            ):
                break
            slot += 1
        is_new = cell < 0
        if is_new:
            if cell_count == len(keys):
                rejected_count += 1
                continue
            cell = slots[slot] = cell_count
            cell_count += 1
            keys[cell, 0], keys[cell, 1], keys[cell, 2] = window, aggregate, bucket
        for column in range(2):
            previous = 0.0 if is_new or overwrite else sums[cell, column]
            sums[cell, column] = new_sums[row, column] + previous
        is_dirty[cell] = True
    return cell_count, rejected_count
