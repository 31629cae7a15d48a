"""Finds, by bisection, the lines, records or samples that make a batch fail."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Batch, Lines, Records, Samples
from isolarm.api.sources import Data

_Mask = NDArray[np.bool_]


class BadRecordSearch:
    """Each probe is the records found to be good so far, followed by one untested range."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        data = batch.data
        count = len(_split_lines(data)) if isinstance(data, Lines) else len(data)
        self._is_good = np.zeros(count, np.bool_)
        self._untested = [(0, count)] if count else []

    @property
    def is_done(self) -> bool:
        return not self._untested

    @property
    def good_count(self) -> int:
        return int(np.count_nonzero(self._is_good))

    @property
    def bad_count(self) -> int:
        """The number of records that have not been found to be good."""
        return len(self._is_good) - self.good_count

    def build_probe(self) -> Batch:
        mask = self._is_good.copy()
        mask[slice(*self._untested[-1])] = True
        return self._batch._replace(data=_select_records(self._batch.data, mask))

    def record_result(self, *, has_passed: bool) -> None:
        start, stop = self._untested.pop()
        if has_passed:
            self._is_good[start:stop] = True
        elif stop - start > 1:
            middle = (start + stop) // 2
            self._untested += [(middle, stop), (start, middle)]

    def reject_untested(self) -> None:
        self._untested.clear()

    def build_result(self) -> Batch:
        """Return the batch with only its good records, and with the others counted as dropped."""
        data = _select_records(self._batch.data, self._is_good) if self.good_count else ()
        dropped = {**self._batch.dropped, "failed_batches": 1, "bad_records": self.bad_count}
        return self._batch._replace(data=data, dropped=dropped)


def estimate_size(data: Data) -> int:
    """Return roughly the bytes of memory that `data` occupies."""
    return len(data.data) if isinstance(data, Lines | Records) else 32 * len(data)


def _split_lines(lines: Lines) -> list[bytes]:
    return lines.data.split(b"\n")[:-1]


def _select_records(data: Data, mask: _Mask) -> Data:
    indices = np.flatnonzero(mask).tolist()
    if isinstance(data, Lines):
        lines = _split_lines(data)
        return replace(data, data=b"".join(lines[index] + b"\n" for index in indices))
    if isinstance(data, Samples):
        weights = None if data.weights is None else data.weights[mask]
        series, times, values = data.series[mask], data.times[mask], data.values[mask]
        return replace(data, series=series, times=times, values=values, weights=weights)
    if isinstance(data, Records):
        fields = data.fields[mask[data.fields[:, 0]]]
        fields[:, 0] = (np.cumsum(mask) - 1)[fields[:, 0]]
        names = "times", "lines", "messages", "levels", "parsed"
        return replace(data, fields=fields, **{name: getattr(data, name)[mask] for name in names})
    selected: Sequence[str] = [data[index] for index in indices]  # type: ignore[misc]
    return selected
