"""Exponential backoff."""

_MAX_EXPONENT = 64
"""Keeps the power within the range of a float after any number of retries."""


def compute_backoff(retry_index: int, *, initial: float = 1.0, maximum: float = 60.0) -> float:
    """Return the delay in seconds: `initial` at `retry_index` 0, doubling up to `maximum`."""
    return min(initial * 2.0 ** min(retry_index, _MAX_EXPONENT), maximum)
