"""Row sampling, and parallel processing of large batches."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from isolarm.api import Floats

Result = TypeVar("Result")


def create_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


def sample_rows(rows: Floats, max_rows: int, seed: int) -> Floats:
    """Return a random sample of at most `max_rows` rows, in their original order."""
    if len(rows) <= max_rows:
        return rows
    indices = create_rng(seed).choice(len(rows), max_rows, replace=False, shuffle=False)
    return rows[np.sort(indices)]


def map_chunks(function: Callable[[slice], Result], count: int, chunk_size: int) -> list[Result]:
    """Call `function` on each slice of `range(count)`, in threads: the kernels release the GIL."""
    if count <= chunk_size:
        return [function(slice(count))]
    import numba

    chunks = [slice(start, start + chunk_size) for start in range(0, count, chunk_size)]
    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as executor:
        return list(executor.map(function, chunks))


def score_in_chunks(score: Callable[[Floats], Floats], rows: Floats, chunk_size: int) -> Floats:
    return np.concatenate(map_chunks(lambda chunk: score(rows[chunk]), len(rows), chunk_size))
