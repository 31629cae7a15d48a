"""Exact nearest-neighbour search.

Distances are first estimated in float32: by a BLAS matrix product or, for rows with few columns,
within the nearby leaves of a k-d partition. The product's rounding depends on the batch size, so
estimates only prune candidates, with a margin for the worst-case error. The remaining candidates
are measured exactly, which makes the result independent of the batch.
"""

import math
from typing import NamedTuple

import numpy as np

from isolarm.util.arrays import Array2D, Floats, Floats2D, Floats32, Ints, Ints2D
from isolarm.util.jit import kernel, kernel_with
from isolarm.util.scaling import Scaler
from isolarm_plugins.detectors._batches import map_chunks

UNIT_ROUNDOFF = 2.0**-24
DISTANCES_PER_THREAD = 2**24
MAX_PARTITION_WIDTH = 3
"""With more columns than this, bounding boxes prune too few points."""
BOX_SIZE = 64
PADDING = 1e18
"""The coordinate of the points that pad the last box: beyond any standardised value."""


class BoundingBoxes(NamedTuple):
    """Groups of BOX_SIZE nearby points. The last axis of each array indexes points or boxes."""

    members: Ints
    columns: Array2D[np.float32]
    lows: Array2D[np.float32]
    highs: Array2D[np.float32]


def _partition_rows(rows: Floats32) -> BoundingBoxes:
    """Split `rows` at the median of each column in turn, until a part has BOX_SIZE rows."""
    count, width = rows.shape
    boxes = math.ceil(count / BOX_SIZE)
    levels = (boxes - 1).bit_length()
    padded = np.full((width, BOX_SIZE << levels), PADDING, np.float32)
    padded[:, :count] = rows.T
    members = np.arange(BOX_SIZE << levels)
    for level in range(levels):
        parts = members.reshape(2**level, -1)
        order = padded[level % width].take(parts).argpartition(parts.shape[1] // 2)
        members = np.take_along_axis(parts, order, axis=1).reshape(-1)
    members = members[: boxes * BOX_SIZE].copy()
    columns = padded.take(members, axis=1)
    by_box = columns.reshape(width, boxes, BOX_SIZE)
    highs = by_box.max(axis=2, where=by_box < PADDING / 2, initial=-PADDING)
    return BoundingBoxes(members, columns, by_box.min(axis=2), highs)


class NeighbourIndex:
    """Standardised rows, each with its squared norm as an extra column."""

    def __init__(self, rows: Floats, scale: Scaler) -> None:
        self._points = np.empty((len(rows), rows.shape[1] + 1), np.float32)
        step = 2**15 // rows.shape[1] + 1  # a chunk that fits in the CPU cache
        for start in range(0, len(rows), step):
            _pack_points(scale(rows[start : start + step]), self._points[start : start + step])
        use_partition = rows.shape[1] <= MAX_PARTITION_WIDTH and len(rows) >= 32 * BOX_SIZE
        self._boxes = _partition_rows(self.rows) if use_partition else None

    @property
    def rows(self) -> Floats32:
        return self._points[:, :-1]

    def search(self, rows: Floats | Floats32, k: int) -> tuple[Floats, Ints]:
        """Return the distances and indices of each row's nearest min(`k`, all) neighbours."""
        count, width = self._points.shape
        queries = np.empty((len(rows), width), np.float32)
        queries[:, :-1] = rows
        queries[:, -1] = -0.5
        shape = len(rows), min(k, count)
        squares, nearest = np.empty(shape), np.empty(shape, np.int64)

        def search_chunk(chunk: slice) -> None:
            self._search(queries[chunk], squares[chunk], nearest[chunk])

        map_chunks(search_chunk, len(rows), max(DISTANCES_PER_THREAD // count, 1024))
        return np.sqrt(squares, out=squares), nearest

    def _search(self, queries: Floats32, squares: Floats, nearest: Ints) -> None:
        count, width = self._points.shape
        if self._boxes and squares.shape[1] <= BOX_SIZE:
            boxes = self._boxes.lows.shape[1]
            floats = np.empty(boxes, np.float32), np.empty(boxes * BOX_SIZE, np.float32)
            indices = np.empty(boxes + 1, np.int64), np.empty(boxes * BOX_SIZE + 1, np.int64)
            _search_boxes(queries, self._points, self._boxes, floats, indices, squares, nearest)
            return
        # Tile size: narrow rows are limited by cache size, wide rows by BLAS repacking.
        tile = max(2**17 // count, min(4 * width, 2**22 // count), 1)
        estimates = np.empty((min(tile, len(queries)), count), np.float32)
        groups = min(count, 128 * math.ceil(math.sqrt(count * squares.shape[1]) / 128))
        scratch = np.empty(groups, np.float32), np.empty(groups + count + 1, np.int64)
        for start in range(0, len(queries), tile):
            chunk = slice(start, start + tile)
            block, outputs = queries[chunk], (squares[chunk], nearest[chunk])
            similarity = np.matmul(block, self._points.T, out=estimates[: len(block)])
            _select_nearest(block, self._points, similarity, *scratch, *outputs)


@kernel_with(fastmath={"reassoc", "contract"})
def _pack_points(scaled: Floats2D, points: Array2D[np.float32]) -> None:
    count, width = scaled.shape
    for row in range(count):
        squared_norm = 0.0
        for column in range(width):
            value = scaled[row, column]
            points[row, column] = value
            squared_norm += value * value
        points[row, width] = squared_norm


@kernel_with(fastmath={"reassoc", "contract"})
def _compute_squared_distance(queries: Floats32, query: int, points: Floats32, point: int) -> float:
    total = 0.0
    for column in range(points.shape[1] - 1):
        delta = np.float64(queries[query, column]) - np.float64(points[point, column])
        total += delta * delta
    return total


@kernel
def _find_lower_bound(values: Floats32, k: int, low: np.float32, high: np.float32) -> np.float32:
    """Bisect for a value that at least `k` of `values` reach, and usually few more."""
    minimum = values[0]
    for index in range(k):
        minimum = min(minimum, values[index])
    low = max(low, minimum)
    for _ in range(24):
        middle = np.float32(0.375) * low + np.float32(0.625) * high
        count_above = np.int32(0)
        for index in range(len(values)):
            count_above = np.int32(count_above + (values[index] >= middle))
        if k <= count_above <= k + k // 4 + 1:
            return middle
        low, high = (middle, high) if count_above >= k else (low, middle)
    return low


@kernel
def _rank_candidates(
    queries: Floats32, row: int, points: Floats32, candidates: Ints, squares: Floats, nearest: Ints
) -> None:
    """Compute exact distances to `candidates`, and insertion-sort the nearest into the outputs."""
    k = squares.shape[1]
    for index in range(k):
        squares[row, index] = math.inf
    for entry in range(len(candidates)):
        point = candidates[entry]
        square = _compute_squared_distance(queries, row, points, point)
        if square < squares[row, k - 1]:
            index = min(entry, k - 1)
            while index and square < squares[row, np.uint64(index - 1)]:
                squares[row, np.uint64(index)] = squares[row, np.uint64(index - 1)]
                nearest[row, np.uint64(index)] = nearest[row, np.uint64(index - 1)]
                index -= 1
            squares[row, index], nearest[row, index] = square, point
            if squares[row, k - 1] == 0:  # k exact duplicates: no candidate can be nearer
                break


@kernel
def _select_nearest(
    queries: Array2D[np.float32],
    points: Array2D[np.float32],
    similarity: Array2D[np.float32],
    group_maxima: Floats32,
    candidates: Ints,
    squares: Floats2D,
    nearest: Ints2D,
) -> None:
    """Find the nearest points, given `similarity`, an estimate of (|query|² - distance²) / 2."""
    count, width = points.shape
    groups, k = len(group_maxima), squares.shape[1]
    error = (width + 4) * UNIT_ROUNDOFF
    for query in range(len(queries)):
        # Group points by index modulo `groups`. If k group maxima reach a bound, so do the
        # k nearest points.
        for group in range(groups):
            group_maxima[group] = similarity[query, group]
        for start in range(groups, count, groups):
            for group in range(min(groups, count - start)):
                value, best = similarity[query, np.uint64(start + group)], group_maxima[group]
                group_maxima[group] = value if value > best else best
        squared_norm = 0.0
        for column in range(width - 1):
            squared_norm += np.float64(queries[query, column]) ** 2
        max_similarity = np.float32(squared_norm / 2)
        bound = _find_lower_bound(group_maxima, k, np.float32(-math.inf), max_similarity)
        margin = error * (8 * squared_norm + 2 * abs(squared_norm - 2 * bound))
        cutoff = np.float32(bound - margin - 1e-30)

        # Write every entry, but advance only if it passes: a branch would be mispredicted.
        selected = 0
        for group in range(groups):
            candidates[np.uint64(selected)] = group
            selected += group_maxima[group] >= cutoff
        end = selected
        for entry in range(selected):
            point = candidates[entry]
            while point < count:
                candidates[np.uint64(end)] = point
                end += similarity[query, np.uint64(point)] >= cutoff
                point += groups

        _rank_candidates(queries, query, points, candidates[selected:end], squares, nearest)


@kernel
def _search_boxes(
    queries: Array2D[np.float32],
    points: Array2D[np.float32],
    boxes: BoundingBoxes,
    float_scratch: tuple[Floats32, Floats32],
    index_scratch: tuple[Ints, Ints],
    squares: Floats2D,
    nearest: Ints2D,
) -> None:
    """Find the nearest points, scanning only the boxes that could contain one.

    `similarity` and `box_similarity` are negated squared distances to points and to boxes.
    """
    members, columns, lows, highs = boxes
    (box_similarity, similarity), (box_starts, candidates) = float_scratch, index_scratch
    k = squares.shape[1]
    for query in range(len(queries)):
        for box in range(len(box_similarity)):
            box_similarity[box] = 0
        for column in range(len(columns)):
            value = queries[query, column]
            for box in range(len(box_similarity)):
                delta = value - min(max(value, lows[column, box]), highs[column, box])
                box_similarity[box] -= delta * delta
        # The nearest box gives an initial bound; the boxes within that bound tighten it.
        nearest_box, best = 0, box_similarity[0]
        for box in range(len(box_similarity)):
            if box_similarity[box] > best:
                nearest_box, best = box, box_similarity[box]
        box_starts[0], count, cutoff = nearest_box * BOX_SIZE, 1, np.float32(-(PADDING**2) / 4)
        for first_pass in (True, False):
            if not first_pass:
                count = 0
                for box in range(len(box_similarity)):
                    box_starts[np.uint64(count)] = box * BOX_SIZE
                    count += box_similarity[box] >= cutoff
            for index in range(count * BOX_SIZE):
                similarity[index] = 0
            for column in range(len(columns)):
                value = queries[query, column]
                for entry in range(count):
                    start = box_starts[entry]
                    for index in range(BOX_SIZE):
                        delta = value - columns[column, np.uint64(start + index)]
                        similarity[np.uint64(entry * BOX_SIZE + index)] -= delta * delta
            bound = _find_lower_bound(similarity[: count * BOX_SIZE], k, cutoff, np.float32(0))
            cutoff = bound * np.float32(1.0001) - np.float32(1e-30)
        end = 0
        for index in range(count * BOX_SIZE):
            candidates[np.uint64(end)] = index
            end += similarity[index] >= cutoff
        for entry in range(end):
            index = candidates[entry]
            start = box_starts[np.uint64(index // BOX_SIZE)]
            candidates[entry] = members[np.uint64(start + index % BOX_SIZE)]
        _rank_candidates(queries, query, points, candidates[:end], squares, nearest)
