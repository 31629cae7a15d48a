"""Isolation Forest (Liu, Ting and Zhou, ICDM 2008)."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from isolarm.api import Floats, Ints
from isolarm.api.detectors import CheckedDetector, TreeSplit
from isolarm.util.arrays import Floats32, as_finite_matrix, as_finite_row, as_matrix
from isolarm.util.scaling import MAX_VALUE, Scaler
from isolarm_plugins.detectors import _isolation as kernels
from isolarm_plugins.detectors._batches import map_chunks
from isolarm_plugins.detectors._isolation import COLUMN, CONSTANT, LEFT, ORIGIN, SIZE

MIN_BLOCK_ROWS = 24
"""Below this row count, `score_rows` is faster than `score_blocks`."""
ROWS_PER_THREAD = 16384


class _Paths(NamedTuple):
    """One row's path through every tree. Arrays have one row per level and one column per tree."""

    nodes: Ints
    """-1 once the path has ended."""
    remaining: Ints
    """The number of the tree's training rows on the same side of the split."""
    reach: Floats
    """The probability that the row reaches the node without having been isolated."""
    survival: Floats
    """The probability that it is then not isolated at the node."""
    lengths: Floats
    """The expected path length in each tree."""


class IsolationForest(CheckedDetector):
    """Isolates anomalies with few random splits. Scores range from 0 to 1; 0.5 is normal."""

    class Options(CheckedDetector.Options):
        trees: int = Field(100, ge=1, le=10_000)
        """The number of trees."""
        sample_size: int = Field(256, ge=2, le=kernels.MAX_INDEX)
        """The number of training rows sampled for each tree."""
        range_aware: bool = True
        """Raise a row's score with its distance from the training range; false is as published."""
        kurtosis_columns: int | None = Field(None, ge=1)
        """Restrict each tree's splits to this many columns, those with the highest kurtosis."""

    options: Options

    def _fit(self, rows: Floats) -> None:
        count, width = rows.shape
        if width > kernels.MAX_INDEX:
            raise ValueError(f"iforest takes at most {kernels.MAX_INDEX} columns, not {width}")
        trees, size = self.options.trees, min(self.options.sample_size, count)
        state = np.array([self.options.seed % 2**64], np.uint64)
        samples = np.empty((trees, size), np.int64)
        kernels.draw_samples(state, np.zeros(count, bool), samples)
        candidates = np.arange(width)[None]
        if limit := self.options.kurtosis_columns:
            candidates = np.array([_rank_by_kurtosis(rows[sample])[:limit] for sample in samples])

        self._affine = affine = _fit_affine(rows)
        self._offsets = offsets = np.zeros(trees + 1, np.int64)
        links = np.empty((trees * size, 4), np.int16)
        splits = np.empty((trees * size, 3), np.float32)
        scratch = np.empty(size), np.empty((kernels.MAX_DEPTH, 4), np.int64)
        depth_limit, forest = math.ceil(math.log2(size)), (offsets, links, splits)
        kernels.grow_trees(rows, affine, samples, candidates, state, depth_limit, scratch, forest)
        self._links, self._splits = links[: offsets[-1]].copy(), splits[: offsets[-1]].copy()
        self._leaf_lengths = _compute_leaf_lengths(size)
        self._normalizer = max(float(self._leaf_lengths[-1]), 1.0)

        constants = np.empty(0, np.int64)
        if self.options.range_aware:
            unused = np.flatnonzero(np.bincount(self._links[:, COLUMN], minlength=width) == 0)
            constants = unused[(rows[:, unused] == rows[0, unused]).all(axis=0)]
            affine[ORIGIN, constants], affine[CONSTANT, constants] = rows[0, constants], 1
        arrays = affine, offsets, self._links, self._splits, self._leaf_lengths
        self._model: kernels.Model = *arrays, self.options.range_aware, len(constants)

    def score(self, rows: ArrayLike) -> Floats:
        # The kernels check for non-finite values as they read, which saves a pass.
        return self._score(as_matrix(rows, self.width))

    def path_lengths(self, rows: ArrayLike) -> Floats:
        return self._score(as_matrix(rows, self.width), as_lengths=True)

    def _score(self, rows: Floats, as_lengths: bool = False) -> Floats:
        results, normalizer = np.empty(len(rows)), 0.0 if as_lengths else self._normalizer
        if len(rows) < MIN_BLOCK_ROWS:
            finite = kernels.score_rows(rows, self._model, normalizer, results)
        else:
            finite = self._score_blocks(rows, normalizer, results)
        if not finite:
            as_finite_matrix(rows)  # raises, with the row and column
        return results

    def _score_blocks(self, rows: Floats, normalizer: float, results: Floats) -> bool:
        def score_chunk(chunk: slice) -> bool:
            block = _allocate_aligned(self.width, len(rows))
            stack = _allocate_aligned(kernels.MAX_DEPTH, len(rows))
            totals = results[chunk]
            return kernels.score_blocks(rows[chunk], self._model, normalizer, totals, block, stack)

        return all(map_chunks(score_chunk, len(rows), ROWS_PER_THREAD))

    def typical_path_length(self) -> float:
        children = self._links[:, LEFT : kernels.RIGHT + 1]
        leaves = -children[children < 0]
        size = len(self._leaf_lengths) - 1
        empty_tree_count = np.count_nonzero(np.diff(self._offsets) == 0)
        total = self._links[:, SIZE].sum() + (leaves * self._leaf_lengths[leaves]).sum()
        return float(total / size + empty_tree_count * self._leaf_lengths[-1]) / self.options.trees

    def cuts(self, row: ArrayLike) -> list[TreeSplit]:
        values = as_finite_row(row, self.width)
        if changed := self._find_changed_constants(values).tolist():
            return [_create_split(values, changed[0], self._affine[ORIGIN, changed[0]], 0)]
        paths = self._compute_paths(values)
        tree = paths.lengths.argmin()
        splits: list[TreeSplit] = []
        for level, node in enumerate(paths.nodes[paths.nodes[:, tree] >= 0, tree]):
            column = self._links[node, COLUMN]
            origin, factor, _ = self._affine[:, column]
            threshold, low, high = self._splits[node] / factor + origin
            if paths.survival[level, tree] < 0.5:  # the row is outside the node's range
                return [*splits, _create_split(values, column, values[column].clip(low, high), 0)]
            splits.append(_create_split(values, column, threshold, paths.remaining[level, tree]))
        return splits

    def _find_changed_constants(self, row: Floats) -> Ints:
        """Return the columns that were constant in training and in which `row` differs."""
        return np.flatnonzero(self._affine[CONSTANT] * (row != self._affine[ORIGIN]))

    def _compute_paths(self, row: Floats) -> _Paths:
        origin, factor, _ = self._affine
        shifted = (row.clip(-MAX_VALUE, MAX_VALUE) - origin) * factor
        values = shifted.clip(-kernels.MAX_MAGNITUDE, kernels.MAX_MAGNITUDE).astype(np.float32)
        shape = (kernels.MAX_DEPTH, self.options.trees)
        nodes, remaining, survival = np.full(shape, -1), np.zeros(shape, np.int64), np.ones(shape)
        leaf_lengths = np.full(self.options.trees, self._leaf_lengths[-1], np.float64)
        trees = np.flatnonzero(np.diff(self._offsets))
        current = self._offsets[trees]
        level = 0
        while len(trees):
            threshold, low, high = self._splits[current].T
            value = values[self._links[current, COLUMN]]
            child = self._links[current, LEFT + (value >= threshold)]
            nodes[level, trees] = current
            if self.options.range_aware:
                extended_range = np.maximum(value, high) - np.minimum(value, low)
                survival[level, trees] = (high - low) / extended_range
            is_leaf = child < 0
            remaining[level, trees[is_leaf]] = -child[is_leaf]
            leaf_lengths[trees[is_leaf]] = self._leaf_lengths[-child[is_leaf]]
            trees = trees[~is_leaf]
            current = self._offsets[trees] + child[~is_leaf]
            remaining[level, trees] = self._links[current, SIZE]
            level += 1
        cumulative = survival.cumprod(axis=0)
        reach = np.vstack([np.ones_like(leaf_lengths), cumulative[:-1]]) * (nodes >= 0)
        lengths = reach.sum(axis=0) + cumulative[-1] * leaf_lengths
        return _Paths(nodes, remaining, reach, survival, lengths)

    def _blame(self, row: Floats) -> Floats:
        """Credit each split's column with its information gain for `row`, minus the mean gain."""
        paths = self._compute_paths(row)
        visited = paths.nodes >= 0
        links = self._links[paths.nodes[visited]]
        size, survival = links[:, SIZE].astype(np.float64), paths.survival[visited]
        fraction = paths.remaining[visited] / size
        information = (1 - survival) * np.log(size) - survival * np.log(fraction)
        expected = -fraction * np.log(fraction) - (1 - fraction) * np.log1p(-fraction)
        weight = paths.reach[visited] / np.broadcast_to(paths.lengths, visited.shape)[visited]
        contributions = np.zeros(self.width)
        np.add.at(contributions, links[:, COLUMN], weight * (information - expected))
        # A changed constant column isolates the row at the root, in its share of the trees.
        tree_share = self.options.trees / max(self.width - self._affine[CONSTANT].sum(), 1)
        changed = self._find_changed_constants(row)
        contributions[changed] = tree_share * np.log(len(self._leaf_lengths))
        return contributions


def _create_split(row: Floats, column: int, threshold: float, remaining: int) -> TreeSplit:
    below = row[column] < threshold
    return TreeSplit(int(column), float(threshold), "below" if below else "above", int(remaining))


def _fit_affine(rows: Floats) -> Floats:
    """Return each column's origin and factor, from the median and IQR of up to 16 rows."""
    subset = np.sort(rows[:: len(rows) // 16 + 1].clip(-MAX_VALUE, MAX_VALUE), axis=0)
    span = subset[len(subset) * 3 // 4] - subset[len(subset) // 4]
    factor = 1 / np.where(span > 1 / MAX_VALUE, span, 1.0)
    return np.array([subset[len(subset) // 2], factor, np.zeros_like(span)])


def _rank_by_kurtosis(rows: Floats) -> Ints:
    """Return the column indices in order of descending kurtosis."""
    kurtosis = np.square(np.square(Scaler(rows)(rows))).mean(axis=0)
    return np.argsort(-kurtosis, kind="stable")


@functools.lru_cache(maxsize=16)
def _compute_leaf_lengths(size: int) -> Floats32:
    """Return the paper's c(n) for n from 0 to `size`, rounded so that adding a depth is exact."""
    counts = np.arange(2, size + 1)
    lengths = 2 * np.cumsum(1 / (counts - 1)) - 2 * (counts - 1) / counts
    return np.array([0, 0, *(np.rint(lengths * 2**16) / 2**16)], np.float32)


def _allocate_aligned(count: int, rows: int) -> Floats32:
    """Allocate `count` block rows, aligned to cache lines and padded to avoid cache aliasing."""
    stride = min(math.ceil(rows / kernels.LANES) * kernels.LANES, kernels.BLOCK) + 16
    memory = np.zeros(count * stride + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: count * stride].reshape(count, stride)
