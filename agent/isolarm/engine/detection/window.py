"""A stream's latest window, read from the model while the kernel is paused at it."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats
from isolarm.engine.detection import tuning
from isolarm.engine.detection.ensemble import PluginEnsemble, PluginResult
from isolarm.engine.detection.kernel import layout
from isolarm.engine.detection.kernel.layout import RING_LENGTH, Row
from isolarm.engine.detection.model import VOTE_NAMES, Model
from isolarm.engine.detection.streams import Stream

_LASTING_VIEWS = [
    layout.RESIDUAL,
    layout.RESIDUAL_4,
    layout.RESIDUAL_16,
    layout.ROUGHNESS_16,
    layout.CONSTANCY,
    layout.CORRELATION,
]


class ScoredWindow:
    """Valid until the model scores another window of the stream, or allocates a row."""

    def __init__(self, model: Model, ensemble: PluginEnsemble, stream: Stream, step: float) -> None:
        self._all_series, self._ensemble = model.series.rows, ensemble
        self._indices, self.row = stream.series_indices, model.streams.rows[stream.index]
        self.labels, self.columns, self.step = stream.labels, stream.columns, step
        self._window_count = int(self.row["window_count"])
        self._ring_index = (self._window_count - 1) % RING_LENGTH
        self.start = float(self.row["starts"][self._ring_index])
        self.end = self.start + step
        self.threshold = float(self.row["threshold"])
        self.builtin_score = float(self.row["score"])
        """The highest built-in vote, including the offsets from feedback."""

    def get_field(self, name: str) -> NDArray[Any]:
        """Return a field of `layout.SERIES`, with a row per column."""
        field: NDArray[Any] = self._all_series[name][self._indices]
        return field

    def get_series(self, column: int) -> Row:
        return self._all_series[self._indices[column]]

    def find_column(self, name: str) -> int | None:
        return self.columns.names.index(name) if name in self.columns.names else None

    def reaches(self, score: float) -> bool:
        """Return whether the score is at least `score`. Plugins run only if they could decide."""
        if abs(self.builtin_score - score) > tuning.PLUGIN_INFLUENCE:
            return self.builtin_score > score
        return self.score >= score

    @cached_property
    def plugin_result(self) -> PluginResult | None:
        return self._ensemble.evaluate(self.row, self._all_series, self._indices.tolist())

    @cached_property
    def score(self) -> float:
        return self.builtin_score + (self.plugin_result.adjustment if self.plugin_result else 0.0)

    @cached_property
    def votes(self) -> dict[str, float]:
        votes = dict(self.plugin_result.votes) if self.plugin_result else {}
        for name, vote in zip(VOTE_NAMES, self.row["votes"].tolist(), strict=False):
            votes[name] = max(votes.get(name, 0.0), vote)
        return votes

    @cached_property
    def values(self) -> Floats:
        values: Floats = self._all_series["chart_values"][self._indices, self._ring_index]
        return values

    @cached_property
    def ranges(self) -> Floats:
        """The low and high bound of each column, or NaN."""
        ranges: Floats = self._all_series["chart_ranges"][self._indices, self._ring_index]
        return ranges

    @cached_property
    def offsets(self) -> Floats:
        """The distance of each value from the middle of its range, or 0 if that is unknown."""
        offsets: Floats = self.values - (self.ranges[:, 0] + self.ranges[:, 1]) / 2
        offsets[np.isnan(offsets)] = 0.0
        return offsets

    @cached_property
    def is_outside(self) -> NDArray[np.bool_]:
        return (self.values < self.ranges[:, 0]) | (self.values > self.ranges[:, 1])

    @cached_property
    def ratios(self) -> Floats:
        """The absolute deviation ratio of each column and view."""
        ratios: Floats = np.abs(self.get_field("ratios"), dtype=np.float64)
        return ratios

    @cached_property
    def excesses(self) -> Floats:
        """How far each column is beyond its routine, relative to the weight of its tail."""
        gains = self.get_field("tail_gains")
        is_high = self.get_field("ratios") > 0
        gains = np.where(is_high, gains[:, layout.HIGH], gains[:, layout.LOW])
        excesses: Floats = ((self.ratios - 1) * gains).max(axis=1)
        return excesses

    @cached_property
    def blame(self) -> Floats:
        """Each column's part in the score: its deviations in the routine and rms scales."""
        rms = np.abs(self.get_field("deviations")) * self.get_field("inverse_scales")[:, 0]
        blame: Floats = (self.ratios * np.minimum(rms, self.ratios * 4)).sum(axis=1)
        return blame

    def is_in_excursion(self, column: int) -> bool:
        ratios = self.get_series(column)["ratios"][_LASTING_VIEWS].tolist()
        return bool(max(map(abs, ratios)) > tuning.EXCURSION_RATIO)

    def get_points(self, column: int, count: int) -> Floats:
        """Return the start, value, low and high of up to `count` windows, ending with this one."""
        numbers = np.arange(max(self._window_count - count, 0), self._window_count) % RING_LENGTH
        series = self.get_series(column)
        values, ranges = series["chart_values"][numbers], series["chart_ranges"][numbers]
        return np.column_stack([self.row["starts"][numbers], values, ranges])

    def get_point(self, column: int) -> list[float]:
        return [self.start, self.values[column].item(), *self.ranges[column].tolist()]
