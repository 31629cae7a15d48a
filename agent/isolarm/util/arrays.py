"""Array type aliases, ragged indexing, and validation of the arrays passed to detectors."""

import math
from typing import Annotated, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isolarm.util.jit import kernel_with

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def compute_offsets(lengths: Ints) -> Ints:
    """Return where each of consecutive ranges with `lengths` starts, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return the integers of each range, with its start and length, end to end."""
    offsets = compute_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


# A kernel is compiled for its annotations, in which an array without these markers is 1-D.
_Scalar = TypeVar("_Scalar", bound=np.generic)
Array2D = Annotated[NDArray[_Scalar], 2]
Array3D = Annotated[NDArray[_Scalar], 3]
Array4D = Annotated[NDArray[_Scalar], 4]
Floats2D = Array2D[np.float64]
Floats3D = Array3D[np.float64]
Ints2D = Array2D[np.int64]
Ints3D = Array3D[np.int64]


def group_indices(keys: Ints) -> list[Ints]:
    """Return, for each distinct key in ascending order, the indices at which it occurs."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def as_matrix(rows: ArrayLike, width: int | None = None) -> Floats:
    """Convert `rows` to a C-contiguous float64 matrix.

    `width` is the required column count: None accepts any, and 0 denotes an unfitted detector.
    """
    if width == 0:
        raise ValueError("the detector must be fitted first")
    try:
        matrix = np.asarray(rows, np.float64, "C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"rows must be a 2-D array of numbers: {error}") from None
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(f"rows must be a 2-D array with columns, not of shape {matrix.shape}")
    if width and matrix.shape[1] != width:
        raise ValueError(f"rows have {matrix.shape[1]} columns, but the fit had {width}")
    return matrix


def as_finite_matrix(rows: ArrayLike, width: int | None = None) -> Floats:
    """Convert `rows` like `as_matrix`, and raise ValueError for NaN or infinity."""
    matrix = as_matrix(rows, width)
    # The sum is the fastest check, but finite values can overflow it, so `isfinite` confirms.
    if not math.isfinite(_sum_matrix(matrix)) and not (finite := np.isfinite(matrix)).all():
        row, column = divmod(int(finite.argmin()), matrix.shape[1])
        value = "NaN" if np.isnan(matrix[row, column]) else "infinity"
        raise ValueError(f"row {row}, column {column} holds {value}; values must be finite")
    return matrix


@kernel_with(fastmath={"reassoc"})
def _sum_matrix(matrix: Floats2D) -> float:
    """Sum all elements without BLAS, whose threads can be 100 times slower under CPU load."""
    total, cells = 0.0, matrix.ravel()
    for index in range(len(cells)):
        total += cells[index]
    return total


def as_finite_row(row: ArrayLike, width: int | None = None) -> Floats:
    """Convert a 1-D array, or a 2-D array with one row, to a validated 1-D array."""
    rows = as_finite_matrix(np.atleast_2d(row), width)
    if len(rows) != 1:
        raise ValueError(f"expected one row, not shape {rows.shape}")
    return rows.reshape(-1)


def normalize_weights(weights: Floats) -> Floats:
    """Clip `weights` at 0 and scale them to sum to 1. They become equal if none is positive."""
    positive = np.maximum(weights, 0.0, dtype=np.float64)
    total = positive.sum()
    return positive / total if total > 0 else np.full(len(weights), 1 / len(weights))
