"""Tukey's fences."""

import numpy as np
from pydantic import Field

from isolarm.api import Floats
from isolarm.api.detectors import CheckedDetector
from isolarm.util.scaling import MAX_VALUE, Scaler, standardize_rows

NORMAL_IQR = 1.349
"""The interquartile range of a normal distribution, in standard deviations."""


class InterquartileRange(CheckedDetector):
    """How far a row lies beyond the fences, in interquartile ranges. Inside them is negative."""

    class Options(CheckedDetector.Options):
        factor: float = Field(1.5, ge=0, allow_inf_nan=False)
        """The fences are this many interquartile ranges outside the quartiles; 3 is strict."""

    options: Options

    def _fit(self, rows: Floats) -> None:
        low, high = np.quantile(rows.clip(-MAX_VALUE, MAX_VALUE), [0.25, 0.75], axis=0)
        self._center = (low + high) / 2
        # A mostly constant column has an IQR of 0; use the standard deviation instead.
        self._spread = np.where(high > low, high - low, NORMAL_IQR * Scaler(rows).spread)
        self._half_range: Floats = (high - low) / 2 / self._spread

    def _compute_excess(self, rows: Floats) -> Floats:
        """Return each value's distance outside the quartiles, in interquartile ranges."""
        distances: Floats = np.abs(standardize_rows(rows, self._center, self._spread))
        return distances - self._half_range

    def _score(self, rows: Floats) -> Floats:
        scores: Floats = self._compute_excess(rows).max(axis=1) - self.options.factor
        return scores

    def _blame(self, row: Floats) -> Floats:
        return np.square(np.maximum(self._compute_excess(row), 0))
