"""The base class of `knn` and `lof`."""

from abc import abstractmethod

import numpy as np
from pydantic import Field

from isolarm.api import Floats, Ints
from isolarm.api.detectors import ScaledDetector
from isolarm_plugins.detectors._batches import sample_rows
from isolarm_plugins.detectors._search import NeighbourIndex


class NeighbourDetector(ScaledDetector):
    """Scores a row by its nearest training rows."""

    class Options(ScaledDetector.Options):
        k: int = Field(5, ge=1)
        """The number of neighbours."""
        max_rows: int = Field(20_000, ge=2)
        """Keep at most this many training rows, drawn at random."""

    options: Options
    index: NeighbourIndex

    def _fit(self, rows: Floats) -> None:
        super()._fit(rows)
        sample = sample_rows(rows, self.options.max_rows, self.options.seed)
        self.index = NeighbourIndex(sample, self.scale)

    def _score(self, rows: Floats) -> Floats:
        return self._score_neighbours(*self.index.search(self.scale(rows), self.options.k))

    @abstractmethod
    def _score_neighbours(self, distances: Floats, nearest: Ints) -> Floats:
        """Score rows from the distances and indices of their neighbours, sorted nearest first."""

    def _blame(self, row: Floats) -> Floats:
        scaled = self.scale(row)
        _, nearest = self.index.search(scaled[None], self.options.k)
        contributions: Floats = np.square(self.index.rows[nearest[0]] - scaled).sum(axis=0)
        return contributions
