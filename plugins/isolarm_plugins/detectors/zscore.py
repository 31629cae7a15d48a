"""The z-score."""

from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from isolarm.api import Floats
from isolarm.api.detectors import ScaledDetector
from isolarm.util.arrays import as_finite_matrix


class ZScore(ScaledDetector):
    """How many standard deviations a row lies from the mean. 3 is a customary limit."""

    class Options(ScaledDetector.Options):
        norm: Literal["max", "l2"] = "max"
        """Use the largest z-score of the columns, or the Euclidean norm of all of them."""

    options: Options

    def update(self, rows: ArrayLike) -> Self:
        """Update the statistics with `rows`. The result equals one fit on all rows so far."""
        if not self.width:
            return self.fit(rows)
        self.scale.update(as_finite_matrix(rows, self.width))
        return self

    def _score(self, rows: Floats) -> Floats:
        order = np.inf if self.options.norm == "max" else 2
        scores: Floats = np.linalg.norm(self.scale(rows), order, axis=1)
        return scores

    def _blame(self, row: Floats) -> Floats:
        return np.square(self.scale(row))
