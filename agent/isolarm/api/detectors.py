"""Detector base classes, and the optional protocols of tree-based detectors."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from isolarm.api.plugins import Plugin
from isolarm.util.arrays import Floats, as_finite_matrix, as_finite_row, normalize_weights
from isolarm.util.scaling import Scaler


class Detector(Plugin, ABC):
    """The minimal detector interface: `fit` and `score`. `CheckedDetector` adds validation."""

    class Options(Plugin.Options):
        seed: int = 0
        """The random seed, which makes a randomised detector repeatable."""

    options: Options

    @abstractmethod
    def fit(self, rows: ArrayLike) -> Self:
        """Train on a 2-D array in raw units, discarding any previous fit."""

    @abstractmethod
    def score(self, rows: ArrayLike) -> Floats:
        """Return one score per row; a higher score is more anomalous."""

    def explain(self, row: ArrayLike, usual: ArrayLike | None = None) -> Floats:
        """Return each column's fraction of the score of `row`. The fractions sum to 1.

        This default is model-agnostic: it swaps values between `row` and `usual`, a baseline row
        such as the median. Subclasses that keep training statistics ignore `usual`.
        """
        if usual is None:
            raise ValueError("this detector needs a baseline row in the `usual` argument")
        target = as_finite_row(row)
        baseline = as_finite_row(usual, len(target))
        diagonal = np.eye(len(target), dtype=bool)
        # Resetting one column has no effect if another is anomalous too, so also isolate each.
        isolated = self.score(np.where(diagonal, target, baseline)) - self.score(baseline[None])
        reset = self.score(target[None]) - self.score(np.where(diagonal, baseline, target))
        return normalize_weights(np.maximum(isolated, 0) + np.maximum(reset, 0))


class CheckedDetector(Detector):
    """Validates input, so that `_fit` and `_score` get finite float64 rows of a fixed width."""

    width = 0
    """The number of columns; 0 before the first fit."""

    def fit(self, rows: ArrayLike) -> Self:
        matrix = as_finite_matrix(rows)
        if not len(matrix):
            raise ValueError("there are no rows to fit on")
        self.width = 0
        self._fit(matrix)
        self.width = matrix.shape[1]
        return self

    def score(self, rows: ArrayLike) -> Floats:
        matrix = as_finite_matrix(rows, self.width)
        return self._score(matrix) if len(matrix) else np.empty(0)

    def explain(self, row: ArrayLike, usual: ArrayLike | None = None) -> Floats:
        return normalize_weights(self._blame(as_finite_row(row, self.width)))

    @abstractmethod
    def _fit(self, rows: Floats) -> None: ...

    @abstractmethod
    def _score(self, rows: Floats) -> Floats: ...

    @abstractmethod
    def _blame(self, row: Floats) -> Floats:
        """Return each column's contribution to the score of `row`, in any unit."""


class ScaledDetector(CheckedDetector):
    """Also fits `scale`, which standardises rows, and provides a default `_blame`."""

    class Options(CheckedDetector.Options):
        scale: bool = True
        """Divide each column by its standard deviation; false suits columns in one unit."""

    options: Options
    scale: Scaler

    def _fit(self, rows: Floats) -> None:
        self.scale = Scaler(rows, unit_variance=self.options.scale)

    def _blame(self, row: Floats) -> Floats:
        return Detector.explain(self, row, self.scale.mean)


class TreeSplit(NamedTuple):
    """One split on a row's path from the root of a tree."""

    column: int
    threshold: float
    side: Literal["below", "above"]
    """The row's side of `threshold`."""
    remaining: int
    """The number of the tree's training rows on that side."""


@runtime_checkable
class Forest(Protocol):
    """A detector that reports the number of splits needed to isolate a row."""

    def path_lengths(self, rows: ArrayLike) -> Floats:
        """Return each row's mean path length over all trees."""

    def typical_path_length(self) -> float:
        """Return the mean path length of the training rows."""


@runtime_checkable
class AxisAlignedForest(Forest, Protocol):
    """A forest whose splits each test one column."""

    def cuts(self, row: ArrayLike) -> list[TreeSplit]:
        """Return the splits of the tree in which `row` has the shortest path."""
