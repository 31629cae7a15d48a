"""The kernel that finds steady trends toward a bound.

A track is one series with one bound. Values are multiplied by -1 for a lower bound, so the kernel
only sees upper bounds. The headroom is the bound minus the value. Each track keeps the maximum of
its latest blocks at several block lengths, so a cycle shorter than a block leaves only its peaks.
"""

import numpy as np
from numpy.typing import NDArray

from isolarm.util.arrays import Array3D, Floats, Floats2D, Ints, Ints2D
from isolarm.util.jit import kernel

BLOCK_SECONDS = (300, 1200, 3600, 14400, 86400)
"""Each is a multiple of the first, which is also the interval between forecasts."""
RING_BLOCKS = 32
MIN_FIT_BLOCKS, MAX_FIT_BLOCKS = 8, 28
MIN_FIT_SECONDS = 3600
HORIZON_SECONDS = 86400.0
"""An incident opens at this much time left, and stays open up to twice as much."""
URGENT_SECONDS = 3600.0
HEADROOM_FRACTIONS = ((0, 1 / 16), (13 * 3600, 1 / 7), (25 * 3600, 1 / 2))
"""By the age of the history: the most that may be left of the least headroom before a trend.

Earlier peaks of a sawtooth or cycle set that headroom. Until a track has seen a whole day, a rise
may be the first of them, so less may be left.
"""
MIN_R_SQUARED = 0.9
MIN_SLOPE_FRACTION = 0.6
"""Of the overall slope, in each half of a trend. It excludes steps and curves that level off."""
REACHED_FRACTION = 0.1
"""An incident stays open while no more than this fraction of its first headroom is left."""
MIN_RESOLVE_SECONDS = 1800.0

BLOCK, MAXIMUM = range(2)
"""The columns of `pending`: the latest block of the shortest length, and its unrecorded maximum."""
LAST_BLOCK, HISTORY_START, PHASE, REACHED_HEADROOM, HAS_REACHED, ACTIVE_AT, OPENING_SCALE = range(7)
"""The columns of `status`."""
STATUS_FILL = (-np.inf, np.nan, 0.0, 0.0, 0.0, 0.0, 0.0)
CLOSED, OPEN, URGENT = range(3)
"""The values of `PHASE`."""

Rings = NDArray[np.float32]
"""Block maxima, whose last index is the block's modulo `RING_BLOCKS`. NaN is an empty block."""
Event = tuple[int, int, float, float, float, float, int, Rings]
"""A change of phase: the index into `rows`, the new phase, time, value, seconds left, slope per
second, scale, and the maxima of that scale's latest blocks, oldest first."""


@kernel
def update_tracks(
    rows: Ints,
    bounds: Floats,
    signs: Floats,
    locations: Ints2D,
    starts: Floats,
    values: Floats,
    step: float,
    pending: Floats2D,
    status: Floats2D,
    rings: Array3D[np.float32],
) -> tuple[list[Event], bool]:
    """Add windows to the tracks `rows`. Return events, and whether `status` or `rings` changed.

    A row of `locations` has a track's first window, window count, first value and value stride.
    """
    events = [(0, 0, 0.0, 0.0, 0.0, 0.0, 0, np.empty(0, np.float32)) for _ in range(0)]
    has_changed = False
    for index in range(len(rows)):
        row = rows[index]
        for offset in range(locations[index, 1]):
            start = starts[locations[index, 0] + offset]
            value = signs[index] * values[locations[index, 2] + offset * locations[index, 3]]
            block, end = start // BLOCK_SECONDS[0], start + step
            # The first pass records a block whose last window was absent; the second, this block.
            for is_second in (False, True):
                if is_second:
                    pending[row, BLOCK] = block
                    pending[row, MAXIMUM] = np.fmax(pending[row, MAXIMUM], value)
                next_block = end // BLOCK_SECONDS[0] if is_second else block
                maximum = pending[row, MAXIMUM]
                if next_block == pending[row, BLOCK] or np.isnan(maximum):
                    continue
                pending[row, MAXIMUM], has_changed = np.nan, True
                track, phase = status[row], status[row, PHASE]
                _record_block(track, rings[row], int(pending[row, BLOCK]), maximum)
                left, slope, scale = _find_trend(track, rings[row], bounds[index], maximum)
                _advance_phase(track, rings[row], bounds[index] - maximum, left, scale)
                if track[PHASE] != phase:
                    history = np.empty(RING_BLOCKS, np.float32)
                    latest = _get_block_index(track, scale)
                    for age in range(RING_BLOCKS):
                        history[-1 - age] = rings[row, scale, (latest - age) % RING_BLOCKS]
                    phase_code = int(track[PHASE])
                    events.append((index, phase_code, end, maximum, left, slope, scale, history))
    return events, has_changed


@kernel
def _get_block_index(track: Floats, scale: int) -> int:
    """Return the index, at `scale`, of the block that contains the last recorded one."""
    return int(track[LAST_BLOCK]) * BLOCK_SECONDS[0] // BLOCK_SECONDS[scale]


@kernel
def _record_block(track: Floats, rings: Rings, block: int, maximum: float) -> None:
    time = block * BLOCK_SECONDS[0]
    if np.isnan(track[HISTORY_START]) or block < track[LAST_BLOCK]:  # new, or the clock went back
        rings.fill(np.nan)
        track[HISTORY_START], track[LAST_BLOCK], track[ACTIVE_AT] = time, block, time
    for scale in range(len(BLOCK_SECONDS)):
        current = time // BLOCK_SECONDS[scale]
        for age in range(min(current - _get_block_index(track, scale), RING_BLOCKS)):
            rings[scale, (current - age) % RING_BLOCKS] = np.nan
        if time >= track[HISTORY_START]:
            slot = current % RING_BLOCKS
            rings[scale, slot] = np.fmax(rings[scale, slot], maximum)
    track[LAST_BLOCK] = block


@kernel
def _find_trend(
    track: Floats, rings: Rings, bound: float, value: float
) -> tuple[float, float, int]:
    """Return the seconds left, slope and scale of the shortest trend that qualifies.

    Without one, the seconds left are infinite.
    """
    now, is_open = (int(track[LAST_BLOCK]) + 1) * BLOCK_SECONDS[0], track[PHASE] != CLOSED
    fraction = HEADROOM_FRACTIONS[0][1]
    for min_age, age_fraction in HEADROOM_FRACTIONS:
        if is_open or now - track[HISTORY_START] >= min_age:
            fraction = age_fraction
    # A trend must begin before any block reached `level`.
    level, first_reached = bound - max(bound - value, 0.0) / fraction, now
    for scale in range(len(BLOCK_SECONDS)):
        latest = _get_block_index(track, scale)
        for block in range(latest - RING_BLOCKS + 1, latest + 1):
            if rings[scale, block % RING_BLOCKS] > level:
                first_reached = min(first_reached, (block + 1) * BLOCK_SECONDS[scale])
                break
    for scale in range(len(BLOCK_SECONDS)):
        length = BLOCK_SECONDS[scale]
        end = now // length
        shortest = max(
            MIN_FIT_BLOCKS, MIN_FIT_SECONDS // length, end + 1 - (first_reached - 1) // length
        )
        for count in range(shortest, MAX_FIT_BLOCKS + 1):
            ring, first, middle = rings[scale], end - count, end - count // 2
            slope, last_value, r_squared = _fit_line(ring, first, end)
            if np.isnan(ring[first % RING_BLOCKS]) or not (
                slope > 0 and r_squared >= MIN_R_SQUARED
            ):
                continue
            min_slope = MIN_SLOPE_FRACTION * slope
            left = (bound - last_value) / slope * length - (now - end * length)
            if (
                _fit_line(ring, first, middle)[0] >= min_slope
                and _fit_line(ring, middle, end)[0] >= min_slope
                and left <= HORIZON_SECONDS * (2 if is_open else 1)
            ):
                return max(left, 0.0), slope / length, scale
    return np.inf, 0.0, 0


@kernel
def _fit_line(ring: Rings, first: int, end: int) -> tuple[float, float, float]:
    """Fit the blocks `first:end`. Return the slope per block, the value at the last, and R squared.

    All are NaN if over a quarter of the blocks are empty.
    """
    count = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
    origin = np.nan
    for block in range(first, end):
        value = np.float64(ring[block % RING_BLOCKS])
        if not np.isnan(value):
            origin = value if count == 0 else origin
            x, y = block - end + 1, value - origin
            count, sum_x, sum_y = count + 1, sum_x + x, sum_y + y
            sum_xx, sum_xy, sum_yy = sum_xx + x * x, sum_xy + x * y, sum_yy + y * y
    if count < 0.75 * (end - first):
        return np.nan, np.nan, np.nan
    covariance = sum_xy - sum_x * sum_y / count
    slope = covariance / (sum_xx - sum_x * sum_x / count)
    r_squared = slope * covariance / (sum_yy - sum_y * sum_y / count)
    return slope, origin + (sum_y - slope * sum_x) / count, r_squared


@kernel
def _advance_phase(track: Floats, rings: Rings, headroom: float, left: float, scale: int) -> None:
    now = (track[LAST_BLOCK] + 1) * BLOCK_SECONDS[0]
    if track[PHASE] == CLOSED:
        track[HAS_REACHED] = headroom <= 0
        if left < np.inf and headroom > 0:
            track[PHASE], track[OPENING_SCALE] = OPEN, scale
            track[REACHED_HEADROOM] = REACHED_FRACTION * headroom
    if track[PHASE] != CLOSED:
        is_reached = headroom <= track[REACHED_HEADROOM]
        if is_reached:
            track[HAS_REACHED] = True
        if left <= URGENT_SECONDS:
            track[PHASE] = URGENT
        if is_reached or left < np.inf:
            track[ACTIVE_AT] = now
        # A cycle within one block must not resolve a trend of its peaks.
        timeout = max(MIN_RESOLVE_SECONDS, BLOCK_SECONDS[int(track[OPENING_SCALE])])
        if now - track[ACTIVE_AT] >= timeout:
            track[PHASE] = CLOSED
    if track[PHASE] == CLOSED and track[HAS_REACHED]:
        # Neither a peak at the bound nor the recovery from it may hide the next approach.
        rings.fill(np.nan)
        track[HISTORY_START] = now + MIN_FIT_SECONDS
