"""Detects files whose tables have the same series over the same period, such as one per host.

Such files get a `path` label, because their values would otherwise be averaged.
"""

import math
import zlib

import msgspec
import numpy as np

from isolarm.api import Labels, Samples
from isolarm.state import SavedDict, State

MIN_ROWS = 3
MAX_COMPARED_SERIES = 64
_ASSUMED_INTERVAL_SECONDS = 20.0
"""The spacing of rows that is assumed for a file that has only one timestamp."""


class FileExtent(msgspec.Struct, array_like=True):
    """The series and the time range that one file covers."""

    path: str
    series_checksums: set[int]
    min_time: float = math.inf
    max_time: float = -math.inf
    row_count: int = 0
    has_path_label: bool = False
    ordinal: int = 0
    """Increases in the order in which files were first read."""

    def is_overlapping(self, other: "FileExtent") -> bool:
        """Require over half of the shorter range, as consecutive exports may overlap slightly.

        Consecutive exports never start at the same time, so that is decisive from the first row.
        """
        overlap = min(self.max_time, other.max_time) - max(self.min_time, other.min_time)
        shorter_range = min(self.max_time - self.min_time, other.max_time - other.min_time)
        has_enough_rows = min(self.row_count, other.row_count) >= MIN_ROWS
        return (
            (self.min_time == other.min_time or (has_enough_rows and 2 * overlap > shorter_range))
            and self is not other
            and not self.series_checksums.isdisjoint(other.series_checksums)
        )

    def may_overlap(self, older: "FileExtent") -> bool:
        """Return whether this file, still too short for `is_overlapping`, starts amid `older`.

        The next file of a rotation starts a whole interval after the last row of `older`.
        """
        span = older.max_time - older.min_time
        margin = (span / (older.row_count - 1) if span else _ASSUMED_INTERVAL_SECONDS) / 2
        return (
            (self.row_count < MIN_ROWS or self.min_time == self.max_time)
            and older.ordinal < self.ordinal
            and older.min_time - margin < self.min_time < older.max_time + margin
            and not self.series_checksums.isdisjoint(older.series_checksums)
        )


class OverlapDetector:
    def __init__(self, state: State) -> None:
        self._extents = SavedDict(state, str, FileExtent)

    def record_rows(self, origin: str, labels: Labels, rows: Samples) -> None:
        if (path := dict(labels).get("path")) is None:
            return
        if origin not in self._extents:
            keys = ((series.name, series.labels) for series in rows.catalog[:MAX_COMPARED_SERIES])
            checksums = {zlib.crc32(ascii(key).encode()) for key in keys}
            ordinal = max((extent.ordinal for extent in self._extents.values()), default=0) + 1
            self._extents[origin] = FileExtent(path, checksums, ordinal=ordinal)
        extent = self._extents[origin]
        extent.min_time = min(extent.min_time, float(np.nanmin(rows.times)))
        extent.max_time = max(extent.max_time, float(np.nanmax(rows.times)))
        extent.row_count += rows.rows
        if not extent.has_path_label:
            self._extents.mark_changed(origin)

    def assign_labels(self, origin: str) -> dict[str, str]:
        """Return the labels for `origin`, given the rows so far.

        The first file of an overlapping group stays unlabelled, so that its stream keeps its model.
        """
        extent = self._extents.get(origin)
        if extent is None:
            return {}
        if not extent.has_path_label:
            older = [
                other
                for other in self._extents.values()
                if not other.has_path_label and other.ordinal <= extent.ordinal
            ]
            extent.has_path_label = any(map(extent.is_overlapping, older))
            if not (extent.has_path_label or any(map(extent.may_overlap, older))):
                return {}
        return {"path": extent.path}

    def get_final_labels(self) -> dict[str, dict[str, str]]:
        """Return the labels of every overlapping origin, once all rows have been recorded."""
        return {
            origin: {"path": extent.path}
            for origin, extent in self._extents.items()
            if any(map(extent.is_overlapping, self._extents.values()))
        }

    def remove_origin(self, origin: str) -> None:
        self._extents.pop(origin, None)
