"""Distance to the nearest neighbours."""

from typing import Literal

from isolarm.api import Floats, Ints
from isolarm_plugins.detectors._neighbours import NeighbourDetector


class NearestNeighbours(NeighbourDetector):
    """How far a row lies from its nearest training rows, in standard deviations."""

    class Options(NeighbourDetector.Options):
        distance: Literal["kth", "mean"] = "kth"
        """Take the distance to the k-th neighbour, or the mean over the k."""

    options: Options

    def _score_neighbours(self, distances: Floats, nearest: Ints) -> Floats:
        return distances[:, -1].copy() if self.options.distance == "kth" else distances.mean(axis=1)
