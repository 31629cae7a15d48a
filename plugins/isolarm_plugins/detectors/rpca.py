"""Randomized PCA Forest (Rajabinasab et al., arXiv 2508.12776)."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from isolarm.api import Floats
from isolarm.api.detectors import ScaledDetector
from isolarm.util.arrays import as_finite_matrix
from isolarm_plugins.detectors import _projection as kernels
from isolarm_plugins.detectors._batches import create_rng, map_chunks, sample_rows, score_in_chunks
from isolarm_plugins.detectors._projection import DEPTH, END, LEFT, START, Indices, Tree

AXIS_ROWS = 48
"""A node's principal axes are estimated from at most this many of its rows."""
ROWS_PER_THREAD = 16384


class RandomizedPcaForest(ScaledDetector):
    """Splits along principal axes. An anomaly reaches a shallow leaf and is far from its rows."""

    class Options(ScaledDetector.Options):
        trees: int = Field(20, ge=1, le=10_000)
        """The number of trees."""
        components: int = Field(5, ge=1)
        """The number of principal axes that vote at each split."""
        leaf_size: int = Field(10, ge=1)
        """A node with more rows than this is split."""
        max_rows: int = Field(250_000, ge=2)
        """Keep at most this many training rows, drawn at random."""

    options: Options

    def _fit(self, rows: Floats) -> None:
        super()._fit(rows)
        sample = sample_rows(rows, self.options.max_rows, self.options.seed)
        self._rows = self.scale(sample).astype(np.float32)
        rngs = create_rng(self.options.seed).spawn(self.options.trees)
        chunk_size = max(ROWS_PER_THREAD // len(sample), 1)
        chunks = map_chunks(lambda span: [*map(self._grow_tree, rngs[span])], len(rngs), chunk_size)
        self._trees = [tree for chunk in chunks for tree in chunk]
        self._nodes = [nodes for _, nodes, _, _ in self._trees]
        # The maximum depth plus one, so that the deepest leaves do not score zero.
        self._heights = [nodes[:, DEPTH].max() + 1 for nodes in self._nodes]

    def _grow_tree(self, rng: np.random.Generator) -> Tree:
        count, width = self._rows.shape
        components = min(self.options.components, width)
        members = rng.permutation(count).astype(np.int32)
        nodes = np.zeros((2 * count, 6), np.int32)
        nodes[0, END] = count
        axes = np.zeros((count, components, width), np.int8)
        thresholds = np.zeros((count, components), np.float32)
        scratch = (
            np.empty((AXIS_ROWS + 1, width), np.float32),
            np.empty((components, AXIS_ROWS), np.float32),
            np.empty((components, width), np.float32),
            np.empty((components, count), np.float32),
        )
        noise = rng.laplace(size=2 ** min(count.bit_length() + 4, 16))
        tree = members, nodes, axes, thresholds
        splits = kernels.grow_tree(self._rows, self.options.leaf_size, noise, scratch, tree)
        nodes = nodes[: 2 * splits + 1].copy()
        return members, nodes, axes[:splits].copy(), thresholds[:splits].copy()

    def _find_leaves(self, rows: Floats) -> list[tuple[Indices, Floats]]:
        """Return, for each tree, every row's leaf and its mean distance to that leaf's rows."""
        queries, limit = self.scale(rows).astype(np.float32), self.options.leaf_size + 1
        results = [(np.empty(len(rows), np.int32), np.empty(len(rows))) for _ in self._trees]
        for tree, (leaves, distances) in zip(self._trees, results, strict=True):
            kernels.find_leaves(queries, self._rows, limit, tree, leaves, distances)
        return results

    def _score(self, rows: Floats) -> Floats:
        return score_in_chunks(self._score_chunk, rows, ROWS_PER_THREAD)

    def _score_chunk(self, rows: Floats) -> Floats:
        shallowness, distance = np.zeros(len(rows)), np.zeros(len(rows))
        results = zip(self._nodes, self._heights, self._find_leaves(rows), strict=True)
        for nodes, height, (leaves, distances) in results:
            shallowness += 1 - nodes[leaves, DEPTH] / height
            distance += distances
        return shallowness * distance / len(self._trees) ** 2

    def path_lengths(self, rows: ArrayLike) -> Floats:
        pairs = zip(self._nodes, self._find_leaves(as_finite_matrix(rows, self.width)), strict=True)
        lengths: Floats = np.mean([nodes[leaves, DEPTH] for nodes, (leaves, _) in pairs], 0)
        return lengths

    def typical_path_length(self) -> float:
        leaves = np.concatenate([nodes[nodes[:, LEFT] == 0] for nodes in self._nodes])
        return float(np.average(leaves[:, DEPTH], weights=leaves[:, END] - leaves[:, START]))

    def _blame(self, row: Floats) -> Floats:
        neighbours: list[int] = []
        pairs = zip(self._trees, self._find_leaves(row[None]), strict=True)
        for (members, nodes, _, _), (leaves, _) in pairs:
            start, end = nodes[leaves[0], [START, END]]
            # `members` is in tree order, so the entries next to a small leaf are near it.
            neighbours.extend(members[max(start - 1, 0) : end + 1][: self.options.leaf_size + 2])
        contributions: Floats = np.square(self._rows[neighbours] - self.scale(row)).sum(axis=0)
        return contributions
