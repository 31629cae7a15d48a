"""Column standardisation, shared by all detectors."""

import numpy as np

from isolarm.util.arrays import Floats, Floats2D
from isolarm.util.jit import kernel_with

MAX_VALUE = 1e140
"""Values are clipped to this magnitude, so that sums of their squares stay finite."""
MAX_Z_SCORE = 1e15
"""The corresponding limit for standardised values, which may be squared in float32."""


class Scaler:
    """Each column's mean and standard deviation. Calling an instance standardises rows."""

    def __init__(self, rows: Floats, *, unit_variance: bool = True) -> None:
        self._unit_variance = unit_variance
        self.spread = np.ones(rows.shape[1])
        self.count = 0
        self.mean = np.zeros(rows.shape[1])
        self._squares = np.zeros(rows.shape[1])
        self.update(rows)

    def update(self, rows: Floats) -> None:
        """Add `rows` by Welford's algorithm. The result does not depend on batch boundaries."""
        _update_moments(rows, self.count, self.mean, self._squares)
        self.count += len(rows)
        if self._unit_variance:
            deviation = np.sqrt(self._squares / self.count)
            varies = deviation > 4 * np.spacing(np.abs(self.mean))
            self.spread = np.where(varies, deviation, _compute_constant_spread(self.mean))

    def __call__(self, rows: Floats) -> Floats:
        return standardize_rows(rows, self.mean, self.spread)


def _compute_constant_spread(mean: Floats) -> Floats:
    """Return the spread for constant columns: a change of min(1, |mean|) gets a z-score of 10."""
    magnitude = np.abs(mean)
    return 0.1 * np.where(magnitude > 1 / MAX_VALUE, np.minimum(magnitude, 1.0), 1.0)


def standardize_rows(rows: Floats, center: Floats, spread: Floats) -> Floats:
    """Return `(rows - center) / spread` for 1-D or 2-D `rows`, clipped to MAX_Z_SCORE."""
    scaled = np.empty(rows.shape)
    shape = -1, len(center)
    _standardize_into(rows.reshape(shape), center, spread, scaled.reshape(shape))
    return scaled


@kernel_with(_nrt=False)
def _update_moments(rows: Floats2D, prior_count: int, mean: Floats, squares: Floats) -> None:
    for row in range(rows.shape[0]):
        weight = 1.0 / (prior_count + row + 1)
        for column in range(rows.shape[1]):
            value = min(max(rows[row, column], -MAX_VALUE), MAX_VALUE)
            delta = value - mean[column]
            mean[column] += delta * weight
            squares[column] += delta * (value - mean[column])


@kernel_with(_nrt=False)
def _standardize_into(rows: Floats2D, center: Floats, spread: Floats, scaled: Floats2D) -> None:
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            value = min(max(rows[row, column], -MAX_VALUE), MAX_VALUE)
            z = (value - center[column]) / spread[column]
            scaled[row, column] = min(max(z, -MAX_Z_SCORE), MAX_Z_SCORE)
