"""Group a batch's records by every attribute that a log metric depends on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Ints, Level
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with

Bools = NDArray[np.bool_]

# The bits of `RecordAttributes.flags`.
HAS_METRIC, FAILURE, BURST, BURST_ONSET, NEW_FAILURE, UNUSUAL = 1, 2, 4, 8, 16, 32

_FIRST_INDEX, _SIZE, _HASH = range(3)
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class RecordAttributes(NamedTuple):
    """Columns that determine which metrics count a record or a group of records."""

    template: Ints
    """The template's serial number."""
    flags: Bytes
    level: Bytes
    status: Ints
    """The first digit of the HTTP status, or 0."""
    patterns: Ints
    """A bit for each matching pattern of `measure.counts`."""

    def has_flag(self, flags: int) -> Bools:
        """Return which rows have any of `flags`."""
        return self.flags & flags > 0

    def is_error(self) -> Bools:
        return (self.level >= Level.ERROR) | (self.status >= 5)

    def is_suspicious(self) -> Bools:
        return self.is_error() | self.has_flag(FAILURE | BURST) | (self.status >= 4)


class RecordGroups(NamedTuple):
    """Columns with a row for each group, in order of first occurrence."""

    streams: Ints
    windows: Ints
    attributes: RecordAttributes
    first_indices: Ints
    sizes: Ints
    """Line counts, in which a record that stands for repeated lines counts as all of them."""
    group_by_record: Ints
    """Each record's group index; unlike the other columns, it has a row for each record."""


def group_records(
    streams: Ints, windows: Ints, attributes: RecordAttributes, weights: Ints
) -> RecordGroups:
    """Group the records that have the same stream index, window number and attributes."""
    slots = np.full(2 << len(streams).bit_length(), -1, np.int32)
    table, indices = np.empty((len(streams), 3), np.int64), np.empty(len(streams), np.int64)
    count = _assign_groups(streams, windows, *attributes, weights, slots, table, indices)
    first, sizes = table[:count, _FIRST_INDEX].copy(), table[:count, _SIZE].copy()
    group_attributes = RecordAttributes._make(column[first] for column in attributes)
    return RecordGroups(streams[first], windows[first], group_attributes, first, sizes, indices)


def factorize_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Return `np.unique(keys, return_inverse=True)`, in linear time if `keys` are dense."""
    low = keys.min()
    if keys.max() - low > 8 * len(keys):
        return np.unique(keys, return_inverse=True)
    offsets = keys - low
    present = np.zeros(offsets.max() + 1, np.bool_)
    present[offsets] = True
    return np.flatnonzero(present) + low, (np.cumsum(present) - 1)[offsets]


@kernel_with(_nrt=False)
def _assign_groups(
    streams: Ints,
    windows: Ints,
    templates: Ints,
    flags: Bytes,
    levels: Bytes,
    statuses: Ints,
    patterns: Ints,
    weights: Ints,
    slots: NDArray[np.int32],
    table: Ints2D,
    group_by_record: Ints,
) -> int:
    """Fill `table` and `group_by_record`, using `slots` as a hash table; return the group count."""
    count = 0
    for index in range(len(streams)):
        key = streams[index] << 24 | flags[index] << 16 | levels[index] << 8 | statuses[index]
        key *= _HASH_MULTIPLIER
        key = (key ^ key >> 32 ^ windows[index]) * _HASH_MULTIPLIER
        key = (key ^ key >> 32 ^ templates[index] << 32 ^ patterns[index]) * _HASH_MULTIPLIER
        slot = key >> 32 & len(slots) - 1
        while slots[slot] >= 0 and table[np.uint64(slots[slot]), _HASH] != key:
            slot = slot + 1 & len(slots) - 1
        if slots[slot] < 0:
            table[count, _FIRST_INDEX], table[count, _SIZE], table[count, _HASH] = index, 0, key
            slots[slot], count = count, count + 1
        group_by_record[index] = slots[slot]
        table[np.uint64(slots[slot]), _SIZE] += weights[index]
    return count
