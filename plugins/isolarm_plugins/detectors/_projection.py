"""The kernels of the Randomized PCA Forest.

Each node of a tree is a row of `nodes`, and owns a range of `members`. An internal node also has
a row of `axes` and of `thresholds`. Axes are quantised to int8 to save memory; they are
randomised estimates, so the precision is not needed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from isolarm.util.arrays import Array2D, Array3D, Floats, Floats32
from isolarm.util.jit import kernel_with

Indices = NDArray[np.int32]
Matrix = Array2D[np.float32]
Tree = tuple[Indices, Array2D[np.int32], Array3D[np.int8], Matrix]
"""members, nodes, axes, thresholds. Not a NamedTuple, which numba dispatches 2 µs slower."""
Scratch = tuple[Matrix, Matrix, Matrix, Matrix]

START, END, DEPTH, LEFT, SPLIT, AXES = range(6)  # columns of `nodes`; the right child is LEFT + 1
POWER_STEPS = 2
MAX_SPLIT_ATTEMPTS = 64
ZERO = np.float32(0)

summing_kernel = kernel_with(fastmath={"reassoc", "contract"})


@summing_kernel
def _compute_dot(left: NDArray[np.generic], i: int, right: Floats32, j: int) -> np.float32:
    total = ZERO
    for column in range(right.shape[1]):
        total += np.float32(left[np.uint64(i), column]) * right[np.uint64(j), column]
    return total


@summing_kernel
def _add_scaled(target: Floats32, i: int, source: Floats32, j: int, factor: np.float32) -> None:
    for column in range(source.shape[1]):
        target[np.uint64(i), column] += factor * source[np.uint64(j), column]


@summing_kernel
def _compute_axes(sample: Floats32, count: int, weights: Floats32, basis: Floats32) -> int:
    """Write principal axes to `basis` by power iteration from `weights`, and return their count."""
    rank = len(basis)
    for step in range(POWER_STEPS + 1):
        previous_rank, rank = rank, 0
        for axis in range(previous_rank):
            for column in range(basis.shape[1]):
                basis[rank, column] = 0
            for row in range(count):
                _add_scaled(basis, rank, sample, row, weights[axis, row])
            squared_norm = _compute_dot(basis, rank, basis, rank)
            for earlier in range(rank):
                _add_scaled(basis, rank, basis, earlier, -_compute_dot(basis, rank, basis, earlier))
            residual = _compute_dot(basis, rank, basis, rank)
            if residual > 1e-9 * squared_norm and residual > 1e-30:
                scale = np.float32(1 / math.sqrt(residual))
                for column in range(basis.shape[1]):
                    basis[rank, column] *= scale
                rank += 1
        if step < POWER_STEPS:
            for axis in range(rank):
                for row in range(count):
                    weights[axis, row] = _compute_dot(basis, axis, sample, row)
    return rank


@summing_kernel
def _sample_node(rows: Floats32, members: Indices, start: int, end: int, sample: Floats32) -> int:
    """Copy a centred, normalised sample of a node. Return its size, or 0 if all rows are equal."""
    width, count = rows.shape[1], min(end - start, len(sample) - 1)
    distinct, differs = start, False
    while not differs and distinct + 1 < end:
        distinct += 1
        for column in range(width):
            differs |= rows[members[distinct], column] != rows[members[start], column]
    if not differs:
        return 0
    for column in range(width):
        sample[count, column] = 0
    for index in range(count):
        # Always include one row that differs from the first, however rare such rows are.
        member = distinct if index == 1 else start + index * (end - start) // count
        row, first = np.uint64(members[member]), np.uint64(members[start])
        for column in range(width):
            sample[index, column] = rows[row, column] - rows[first, column]
        _add_scaled(sample, count, sample, index, np.float32(1 / count))
    squares = 1e-36
    for index in range(count):
        _add_scaled(sample, index, sample, count, np.float32(-1))
        squares += float(_compute_dot(sample, index, sample, index))
    scale = np.float32(1 / math.sqrt(squares))
    for index in range(count):
        for column in range(width):
            sample[index, column] *= scale
    return count


@summing_kernel
def grow_tree(rows: Matrix, leaf_size: int, noise: Floats, scratch: Scratch, tree: Tree) -> int:
    """Split the root of `tree` depth first, using Laplace `noise`. Return the number of splits."""
    sample, weights, basis, projections = scratch
    members, nodes, axes, thresholds = tree
    stack = np.zeros(len(rows) + 1, np.int32)
    stack_size, splits, noise_index, mask = 1, 0, 0, len(noise) - 1
    while stack_size:
        stack_size -= 1
        node = stack[stack_size]
        start, end = int(nodes[node, START]), int(nodes[node, END])
        if end - start <= leaf_size:
            continue
        count = _sample_node(rows, members, start, end, sample)
        for axis in range(len(basis)):
            for index in range(count):
                noise_index += 1
                weights[axis, index] = noise[noise_index & mask]
        axis_count = _compute_axes(sample, count, weights, basis)
        for axis in range(axis_count):
            for column in range(rows.shape[1]):
                rounded = np.int8(np.rint(basis[axis, column] * np.float32(126)))
                axes[splits, axis, column], basis[axis, column] = rounded, rounded
        for index in range(start, end):
            row = members[index]
            for axis in range(axis_count):
                projections[axis, np.uint64(index)] = _compute_dot(basis, axis, rows, row)

        for _ in range(MAX_SPLIT_ATTEMPTS if axis_count else 0):
            for axis in range(axis_count):
                total, squares, origin = 0.0, 0.0, projections[axis, start]
                for index in range(start, end):
                    offset = np.float64(projections[axis, np.uint64(index)] - origin)
                    total += offset
                    squares += offset * offset
                mean = total / (end - start)
                deviation = math.sqrt(abs(squares / (end - start) - mean * mean))
                noise_index += 1
                thresholds[splits, axis] = origin + mean + deviation * noise[noise_index & mask]
            # A failed attempt, with all rows on one side, leaves `members` unchanged.
            middle = start
            for index in range(start, end):
                below = 0
                for axis in range(axis_count):
                    below += int(projections[axis, np.uint64(index)] < thresholds[splits, axis])
                if 2 * below > axis_count:
                    members[index], members[middle] = members[middle], members[index]
                    middle += 1
            if start < middle < end:
                left = 2 * splits + 1
                nodes[node, LEFT], nodes[node, SPLIT], nodes[node, AXES] = left, splits, axis_count
                nodes[left, START], nodes[left, END] = start, middle
                nodes[left + 1, START], nodes[left + 1, END] = middle, end
                nodes[left, DEPTH] = nodes[left + 1, DEPTH] = nodes[node, DEPTH] + 1
                stack[stack_size], stack[stack_size + 1] = left + 1, left
                stack_size += 2
                splits += 1
                break
    return splits


@summing_kernel
def find_leaves(
    queries: Matrix,
    rows: Matrix,
    limit: int,
    tree: Tree,
    leaves: Indices,
    distances: Floats,
) -> None:
    """Find each query's leaf, and its mean distance to up to `limit` other rows in it."""
    members, nodes, axes, thresholds = tree
    flat_axes = axes.reshape(-1, rows.shape[1])
    for query in range(len(queries)):
        node = parent = 0
        while nodes[node, LEFT]:
            split, below = nodes[node, SPLIT], 0
            for axis in range(nodes[node, AXES]):
                projection = _compute_dot(flat_axes, split * axes.shape[1] + axis, queries, query)
                below += int(projection < thresholds[split, axis])
            parent, node = node, nodes[node, LEFT] + int(2 * below <= nodes[node, AXES])
        leaves[query] = node
        total, neighbour_count = 0.0, 0
        # A training row that is alone in its leaf is measured against the parent's rows.
        for owner in (node, parent):
            start, size = nodes[owner, START], nodes[owner, END] - nodes[owner, START]
            count, has_exact_match = min(size, limit), False
            for index in range(0 if neighbour_count else count):
                offset = index * size // limit if size > limit else index
                row = np.uint64(members[start + offset])
                square = ZERO
                for column in range(rows.shape[1]):
                    delta = rows[row, column] - queries[query, column]
                    square += delta * delta
                total += math.sqrt(square)
                neighbour_count += int(square > 0 or has_exact_match)
                has_exact_match |= square == 0
        distances[query] = total / max(neighbour_count, 1)
