"""The arrays that hold a source's streams and series, and the calls into the kernel."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, Ints
from isolarm.engine.detection.kernel import layout, scoring
from isolarm.engine.detection.kernel.layout import Rows
from isolarm.engine.detection.kernel.seasonality import NO_SLOT
from isolarm.engine.detection.kernel.votes import FEATURE_NAMES
from isolarm.engine.detection.weights import VOTE_WEIGHTS
from isolarm.util.arrays import Floats32

VOTE_NAMES = tuple(name for name, _ in VOTE_WEIGHTS)
"""The name of each row of weights. A vote with several rows is the highest of them."""
_NO_FEATURE_LOG = np.empty((0, layout.FEATURE_CAPACITY), np.float32)


class RowPool:
    """A record array whose rows are allocated and freed. A row's index never changes."""

    def __init__(self, blank: Rows) -> None:
        self._blank = blank
        self.rows: Rows = np.zeros(0, blank.dtype)
        """Allocation can move this array, so views of it must not be kept."""
        self.used_count = 0
        """The rows from this index on have never been allocated."""
        self._free_indices: list[int] = []

    def __len__(self) -> int:
        return self.used_count - len(self._free_indices)

    def allocate(self, data: NDArray[np.uint8] | None = None) -> int:
        """Return the index of a new row that holds `data`, or the initial state."""
        if self._free_indices:
            index = self._free_indices.pop()
        else:
            index, self.used_count = self.used_count, self.used_count + 1
            if index == len(self.rows):
                # Resizing in place avoids holding two copies of a large array.
                self.rows.resize(index + index // 128 + 8, refcheck=False)
        self.get_bytes()[index] = self._blank.view(np.uint8) if data is None else data
        return index

    def free(self, index: int) -> None:
        self.get_bytes()[index] = self._blank.view(np.uint8)
        self._free_indices.append(index)

    def get_bytes(self) -> NDArray[np.uint8]:
        return self.rows.view(np.uint8).reshape(-1, self.rows.itemsize)


def _create_blank(dtype: np.dtype[Any], **values: float) -> Rows:
    blank = np.zeros(1, dtype)
    for name, value in values.items():
        blank[name] = value
    return blank


_UNKNOWN_FIELDS = (
    *("centers", "typical_width", "band_widths", "slot_means", "slot_extremes"),
    *("chart_values", "chart_ranges", "sample_means", "breach_start"),
)
_BLANK_SERIES = _create_blank(
    layout.SERIES,
    lower_limit=-math.inf,
    upper_limit=math.inf,
    block_length=2,
    stretch=1,
    max_inverse_scales=math.inf,
    heaviness=math.log(5),
    cached_slot=NO_SLOT,
    newest_slot=NO_SLOT,
    **dict.fromkeys(_UNKNOWN_FIELDS, math.nan),
)
_BLANK_STREAM = _create_blank(
    layout.STREAM, timeout=math.inf, peak_length=1, score=math.nan, median_size=-1
)


class ModelInput(NamedTuple):
    """The windows of several streams. Each entry is one stream, with all of its columns."""

    stream_indices: Ints
    column_counts: Ints
    series_indices: Ints
    """The series of all entries' columns, end to end."""
    window_counts: Ints
    windows: Floats
    """A column per window, with the rows `scoring.START` to `scoring.THRESHOLD`."""
    values: Floats
    """Each entry's matrix of windows by columns, flattened, end to end."""


class Model:
    def __init__(
        self,
        step: float,
        contamination: float | None = None,
        baseline: tuple[float, float] = (math.nan, math.nan),
    ) -> None:
        self.series, self.streams = RowPool(_BLANK_SERIES), RowPool(_BLANK_STREAM)
        self.parameters = _create_blank(
            layout.PARAMETERS,
            step=step,
            slots_per_day=min(max(layout.DAY // step, 1), layout.MAX_SLOTS_PER_DAY),
            windows_per_day=max(layout.DAY // step, 16),
            contamination=contamination or 0,
            baseline_start=baseline[0],
            baseline_end=baseline[1],
            vote_count=len(VOTE_WEIGHTS),
        )
        for row, (_, weights) in zip(self.parameters["weights"][0], VOTE_WEIGHTS, strict=False):
            row[: len(FEATURE_NAMES)] = [weights.get(name, 0) for name in FEATURE_NAMES]

    def score(
        self,
        model_input: ModelInput,
        downtimes: Floats,
        ranges: Floats,
        feature_log: Floats32 = _NO_FEATURE_LOG,
    ) -> Iterator[int]:
        """Score and learn all windows, and write the bounds of each value to `ranges`.

        Yield a stream's index whenever its latest window needs a decision. Until the next
        iteration, its records describe that window.
        """
        stream_indices, column_counts, series_indices, window_counts, windows, values = model_input
        value_counts = window_counts * column_counts
        entries = np.empty((len(stream_indices), 6), np.int64)
        entries[:, scoring.STREAM_INDEX] = stream_indices
        entries[:, scoring.FIRST_COLUMN] = column_counts.cumsum() - column_counts
        entries[:, scoring.COLUMN_COUNT] = column_counts
        entries[:, scoring.END_WINDOW] = window_counts.cumsum()
        entries[:, scoring.NEXT_WINDOW] = entries[:, scoring.END_WINDOW] - window_counts
        entries[:, scoring.NEXT_VALUE] = value_counts.cumsum() - value_counts
        state = self.streams.rows, self.series.rows, self.parameters
        while len(entries):
            is_paused = np.empty(len(entries), bool)
            scoring.score_entries(
                *state,
                entries,
                series_indices,
                windows,
                values,
                downtimes,
                ranges,
                feature_log,
                is_paused,
            )
            entries = entries[is_paused]
            yield from entries[:, scoring.STREAM_INDEX].tolist()

    def learn(self, model_input: ModelInput, downtimes: Floats) -> None:
        """Learn windows on which the decisions have already been made."""
        for _ in self.score(model_input, downtimes, np.empty((2, len(model_input.values)))):
            pass

    def adopt_levels(self, series_indices: Ints, window_count: int) -> None:
        """Make the level of the last `window_count` windows of these series normal."""
        self.series.rows["accepted_count"][series_indices] = max(window_count, 1)

    def set_vote_offsets(self, offsets: list[float]) -> None:
        self.parameters["vote_offsets"][0, : len(offsets)] = offsets
