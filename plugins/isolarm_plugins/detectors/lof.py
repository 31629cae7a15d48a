"""Local Outlier Factor (Breunig, Kriegel, Ng and Sander, SIGMOD 2000)."""

import numpy as np
from pydantic import Field

from isolarm.api import Floats, Ints
from isolarm_plugins.detectors._neighbours import NeighbourDetector


class LocalOutlierFactor(NeighbourDetector):
    """The ratio of the neighbours' density to the row's own. 1 is normal."""

    class Options(NeighbourDetector.Options):
        k: int = Field(20, ge=1)
        """The number of neighbours."""

    options: Options

    def _fit(self, rows: Floats) -> None:
        super()._fit(rows)
        distances, nearest = self.index.search(self.index.rows, self.options.k + 1)
        if len(distances) > 1:  # each row's nearest neighbour is itself
            distances, nearest = distances[:, 1:], nearest[:, 1:]
        radii = distances[:, -1]
        # More than k duplicates would have infinite density, so give them a small radius.
        median_radius = np.median(radii[radii > 0]) if radii.any() else 1.0
        self._radii = np.where(radii > 0, radii, median_radius / 10)
        self._densities = 1 / self._compute_reachability(distances, nearest)

    def _compute_reachability(self, distances: Floats, nearest: Ints) -> Floats:
        reachability: Floats = np.maximum(distances, self._radii[nearest]).mean(axis=1)
        return reachability

    def _score_neighbours(self, distances: Floats, nearest: Ints) -> Floats:
        densities: Floats = self._densities[nearest].mean(axis=1)
        return densities * self._compute_reachability(distances, nearest)
