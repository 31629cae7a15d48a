"""The kernels of the isolation forest.

The trees are concatenated, each in pre-order, with one row of `links` and of `splits` for each
internal node. `offsets` holds the index of each tree's root. A child link is an index within the
tree or, for a leaf, its negated row count.

Values are float32, after a per-column `affine` transform fitted to the data, which preserves
small changes on a large offset.
"""

import numpy as np
from numpy.typing import NDArray

from isolarm.util.arrays import Array2D, Floats, Floats2D, Floats32, Ints, Ints2D
from isolarm.util.jit import kernel

Links = Array2D[np.int16]
Model = tuple[Floats2D, Ints, Links, Array2D[np.float32], Floats32, bool, int]
"""affine, offsets, links, splits, leaf_lengths, range_aware, constant_count."""

COLUMN, LEFT, RIGHT, SIZE = range(4)  # columns of `links`
THRESHOLD, LOW, HIGH = range(3)  # columns of `splits`
ORIGIN, FACTOR, CONSTANT = range(3)  # rows of `affine`; CONSTANT is 1 for a constant column

MAX_INDEX = 2**15 - 1
"""The maximum column count and sample size, as `links` is int16."""
MAX_DEPTH = 16
MAX_MAGNITUDE = 1e30
BLOCK = 1024
LANES = 64
TILE = 16
ONE = np.float32(1)


@kernel
def _draw_uniform(state: NDArray[np.uint64]) -> float:
    """Advance the SplitMix64 generator `state`, and return a uniform number in [0, 1)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = state[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@kernel
def _draw_index(state: NDArray[np.uint64], start: int, end: int) -> int:
    return start + int(_draw_uniform(state) * (end - start))


@kernel
def _apply_affine(value: float, origin: float, factor: float) -> np.float32:
    shifted = (value - origin) * factor
    shifted = shifted if shifted < MAX_MAGNITUDE else MAX_MAGNITUDE
    return np.float32(shifted if shifted > -MAX_MAGNITUDE else -MAX_MAGNITUDE)


@kernel
def _compute_survival(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    """Return the probability that a random split is not between `value` and [`low`, `high`]."""
    return (high - low) / ((value if value > high else high) - (value if value < low else low))


@kernel
def draw_samples(state: NDArray[np.uint64], selected: NDArray[np.bool_], samples: Ints2D) -> None:
    """Fill each row of `samples` with distinct indices of `selected`, by Floyd's algorithm."""
    trees, size = samples.shape
    for tree in range(trees):
        for index in range(size):
            last = len(selected) - size + index
            choice = _draw_index(state, 0, last + 1)
            choice = last if selected[np.uint64(choice)] else choice
            selected[np.uint64(choice)] = True
            samples[tree, index] = choice
        for index in range(size):
            selected[np.uint64(samples[tree, index])] = False


@kernel
def grow_trees(
    rows: Floats2D,
    affine: Floats2D,
    samples: Ints2D,
    candidates: Ints2D,
    state: NDArray[np.uint64],
    depth_limit: int,
    scratch: tuple[Floats, Ints2D],
    forest: tuple[Ints, Links, Array2D[np.float32]],
) -> None:
    """Grow one tree per row of `samples`, splitting on its `candidates`. Reorders both arrays."""
    (values, stack), (offsets, links, splits) = scratch, forest
    node = 0
    for tree in range(len(samples)):
        members, columns = samples[tree], candidates[tree % len(candidates)]
        # The first `constant_count` entries of `columns` are known to be constant in the node.
        start, end, depth, constant_count, parent, side = 0, len(members), 0, 0, -1, LEFT
        stack_size = 0
        while True:
            column, low, high = 0, ONE, ONE
            can_split = end - start > 1 and depth < depth_limit
            while can_split and low == high and constant_count < len(columns):
                choice = _draw_index(state, constant_count, len(columns))
                column = columns[choice]
                minimum, maximum = np.inf, -np.inf
                for index in range(np.uint64(start), np.uint64(end)):
                    value = rows[np.uint64(members[index]), np.uint64(column)]
                    values[index] = value
                    minimum = value if value < minimum else minimum
                    maximum = value if value > maximum else maximum
                low = _apply_affine(minimum, affine[ORIGIN, column], affine[FACTOR, column])
                high = _apply_affine(maximum, affine[ORIGIN, column], affine[FACTOR, column])
                if low == high:
                    columns[choice], columns[constant_count] = columns[constant_count], column
                    constant_count += 1
            if parent >= 0:
                links[parent, side] = node - offsets[tree] if low < high else start - end
            if low < high:
                threshold = np.float32(high - _draw_uniform(state) * (high - low))
                threshold = threshold if threshold > low else high
                origin, factor = affine[ORIGIN, column], affine[FACTOR, column]
                middle = start
                for index in range(np.uint64(start), np.uint64(end)):
                    member = members[index]
                    members[index] = members[np.uint64(middle)]
                    members[np.uint64(middle)] = member
                    middle += int(_apply_affine(values[index], origin, factor) < threshold)
                links[node, COLUMN], links[node, SIZE] = column, end - start
                splits[node, THRESHOLD] = threshold
                splits[node, LOW], splits[node, HIGH] = low, high
                depth += 1
                stack[stack_size, 0], stack[stack_size, 1] = end, depth
                stack[stack_size, 2], stack[stack_size, 3] = constant_count, node
                stack_size += 1
                end, parent, side = middle, node, LEFT
                node += 1
            elif stack_size:
                stack_size -= 1
                start, end, depth = end, stack[stack_size, 0], stack[stack_size, 1]
                constant_count, parent, side = stack[stack_size, 2], stack[stack_size, 3], RIGHT
            else:
                break
        offsets[tree + 1] = node


@kernel
def _finalize_scores(
    rows: Floats, affine: Floats, constant_count: int, trees: int, normalizer: float, totals: Floats
) -> None:
    """Convert path length sums in `totals` to means or, if `normalizer` is not 0, to scores."""
    for row in range(len(rows)):
        length = totals[row] / trees
        changed_count = 0
        for column in range(rows.shape[1] if constant_count else 0):
            is_constant = affine[CONSTANT, column] > 0
            changed_count += is_constant & (rows[row, column] != affine[ORIGIN, column])
        if changed_count:
            # No tree splits on a constant column, yet any split there would isolate this row.
            probability = changed_count / (changed_count + rows.shape[1] - constant_count)
            length = (1 - (1 - probability) ** max(length, 1.0)) / probability
        totals[row] = 2.0 ** (-length / normalizer) if normalizer else length


@kernel
def score_blocks(
    rows: Floats2D,
    model: Model,
    normalizer: float,
    totals: Floats,
    block: Array2D[np.float32],
    stack: Array2D[np.float32],
) -> bool:
    """Write each row's mean path length or score to `totals`. Return whether `rows` is finite.

    Instead of traversing a tree per row, this evaluates every split on a block of rows, from the
    leaves up, and selects between the children's lengths. That takes eight times the comparisons,
    but they vectorise: memory access is contiguous, with no gather and no branch.
    """
    affine, offsets, links, splits, leaf_lengths, range_aware, constant_count = model
    finite = True
    tile = np.zeros((TILE, rows.shape[1]), np.float32)
    step = np.float32(0) if range_aware else ONE
    for start in range(0, len(rows), BLOCK):
        count = min(BLOCK, len(rows) - start)
        for tile_start in range(0, count, TILE):
            for row in range(min(TILE, count - tile_start)):
                totals[np.uint64(start + tile_start + row)] = 0
                for column in range(rows.shape[1]):
                    value = rows[np.uint64(start + tile_start + row), column]
                    finite &= value - value == 0
                    origin, factor = affine[ORIGIN, column], affine[FACTOR, column]
                    tile[row, column] = _apply_affine(value, origin, factor)
            for column in range(rows.shape[1]):
                for row in range(TILE):
                    block[column, np.uint64(tile_start + row)] = tile[row, column]
        lanes = (count + LANES - 1) // LANES * LANES
        for tree in range(len(offsets) - 1):
            height = 0
            for node in range(offsets[tree + 1] - 1, offsets[tree] - 1, -1):
                node_index = np.uint64(node)
                feature = np.uint64(links[node_index, COLUMN])
                threshold = splits[node_index, THRESHOLD]
                left, right = links[node_index, LEFT], links[node_index, RIGHT]
                height += int(left < 0) + int(right < 0) - 1
                top = np.uint64(height - 1)
                if left < 0 and right < 0:
                    below, above = leaf_lengths[-left] + step, leaf_lengths[-right] + step
                    for lane in range(lanes):
                        stack[top, lane] = below if block[feature, lane] < threshold else above
                elif left < 0:
                    below = leaf_lengths[-left]
                    for lane in range(lanes):
                        above = stack[top, lane]
                        goes_left = block[feature, lane] < threshold
                        stack[top, lane] = step + (below if goes_left else above)
                elif right < 0:
                    above = leaf_lengths[-right]
                    for lane in range(lanes):
                        below = stack[top, lane]
                        goes_left = block[feature, lane] < threshold
                        stack[top, lane] = step + (below if goes_left else above)
                else:
                    for lane in range(lanes):
                        below, above = stack[np.uint64(height), lane], stack[top, lane]
                        goes_left = block[feature, lane] < threshold
                        stack[top, lane] = step + (below if goes_left else above)
                if range_aware:
                    low, high = splits[node_index, LOW], splits[node_index, HIGH]
                    for lane in range(lanes):
                        survival = _compute_survival(block[feature, lane], low, high)
                        stack[top, lane] = ONE + survival * stack[top, lane]
            for row in range(count):
                totals[np.uint64(start + row)] += stack[0, row] if height else leaf_lengths[-1]
    _finalize_scores(rows, affine, constant_count, len(offsets) - 1, normalizer, totals)
    return finite


@kernel
def score_rows(rows: Floats2D, model: Model, normalizer: float, totals: Floats) -> bool:
    """Compute the same result as `score_blocks`, bit for bit, but faster for few rows.

    All trees descend one level together, so that their memory loads overlap.
    """
    affine, offsets, links, splits, leaf_lengths, range_aware, constant_count = model
    trees, size = len(offsets) - 1, len(leaf_lengths) - 1
    levels = 0
    while 1 << levels < size and len(links):
        levels += 1
    # The strides of 1-D arrays are compile-time constants.
    flat_links, flat_splits = links.ravel(), splits.ravel()
    values = np.empty(rows.shape[1], np.float32)
    children = np.empty(trees, np.int64)
    lengths = np.empty(trees, np.float32)
    survivals = np.empty((levels, trees), np.float32)
    finite = True
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            value = rows[row, column]
            finite &= value - value == 0
            values[column] = _apply_affine(value, affine[ORIGIN, column], affine[FACTOR, column])
        for tree in range(trees):
            children[tree] = 0 if offsets[tree + 1] > offsets[tree] else -size
        for level in range(levels):
            for tree in range(trees):
                child = children[tree]
                # A finished path reads the forest's first split and discards the result.
                node_index = (offsets[tree] + child) * (child >= 0)
                transformed = values[np.uint16(flat_links[np.uint64(4 * node_index + COLUMN)])]
                above = transformed >= flat_splits[np.uint64(3 * node_index + THRESHOLD)]
                next_child = flat_links[np.uint64(4 * node_index + LEFT + above)]
                children[tree] = child + (next_child - child) * (child >= 0)
                survival = ONE
                if range_aware:
                    low = flat_splits[np.uint64(3 * node_index + LOW)]
                    high = flat_splits[np.uint64(3 * node_index + HIGH)]
                    survival = _compute_survival(transformed, low, high)
                survivals[level, tree] = survival if child >= 0 else -ONE
        for tree in range(trees):
            lengths[tree] = leaf_lengths[np.uint64(-children[tree])]
        for level in range(levels - 1, -1, -1):
            for tree in range(trees):
                survival, length = survivals[np.uint64(level), tree], lengths[tree]
                lengths[tree] = length if survival < 0 else ONE + survival * length
        total = 0.0
        for tree in range(trees):
            total += lengths[tree]
        totals[row] = total
    _finalize_scores(rows, affine, constant_count, trees, normalizer, totals)
    return finite
