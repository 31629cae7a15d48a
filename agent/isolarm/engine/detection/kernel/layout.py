"""The records that hold detection's state, and the indices into their arrays.

`SERIES` and `STREAM` are stored as bytes, so changing either requires a migration.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Row = Any
"""One element of a record array, whose fields are attributes."""
Rows = NDArray[Any]

DAY = 86400.0

VIEW_COUNT = 16
VALUE, MEAN_4, MEAN_16, MEAN_64 = range(4)
RESIDUAL, RESIDUAL_2, RESIDUAL_4, RESIDUAL_16 = range(4, 8)
JUMP, JUMP_2, DIFFERENCE, STEP, ROUGHNESS_16, ROUGHNESS_64, CONSTANCY, CORRELATION = range(8, 16)
VIEW_SPANS = np.array([1, 4, 16, 64, 1, 2, 4, 16, 1, 2, 1, 4, 16, 64, 1, 4], np.float64)
"""The number of windows that each view covers."""
JUMP_BASE_WINDOWS = 8
"""A jump is measured from the mean of this many preceding windows."""

RING_LENGTH = 64
BLOCK_CAPACITY = 24
MIN_BLOCK_COUNT = 4
"""A view is scored once it has this many closed blocks."""
SCALE_UPDATE_WINDOWS = 8
MAX_SLOTS_PER_DAY = 48
MEAN_DAYS, EXTREME_DAYS = 15, 8
"""The days of slot means and slot extremes that are kept, including today."""
SAMPLE_ROWS, PEAK_ROWS = 96, 24
"""The detector plugins are fitted on the sample rows, and calibrated on the peak rows."""
QUANTIZATION = 32.0
"""A reference row stores log1p of each deviation ratio, times this."""
PAUSE_COUNT = 4

LOW, HIGH, MEAN, DEVIATION, COUNT = range(5)
"""The statistics of a block or slot. `LOW` and `HIGH` also index the two sides of a baseline."""

VOTE_CAPACITY = 12
FEATURE_CAPACITY = 32


def _define_record(**fields: Any) -> np.dtype[Any]:
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)), align=True)


_VIEWS = "f4", (VIEW_COUNT,)
_SIDED_VIEWS = "f4", (2, VIEW_COUNT)
_RING = "f4", (RING_LENGTH,)

SERIES = _define_record(
    # The rules from the config and the metric's hints.
    direction="f8",  # 1 if only a rise is anomalous, -1 if only a fall is, otherwise 0
    min_change="f8",
    lower_limit="f8",
    upper_limit="f8",
    limit_duration="f8",
    is_count="i4",
    is_ignored="i4",
    is_zero_idle="i4",  # whether a zero is what a window without samples gets
    # Requests that the kernel serves before the next value.
    needs_baseline="i4",
    accepted_count="i4",  # the number of windows whose level is to be adopted
    # All other values are offsets from `origin`, so that float32 keeps small changes.
    origin="f8",
    first_values=("f8", (2,)),
    first_value_count="i4",  # 3 once `origin` is set
    value_count="i8",
    learned_count="i8",
    is_fractional="i4",
    is_signed="i4",
    breach_start="f8",  # NaN while the latest value is within the limits
    is_breached="i4",
    # The latest window.
    has_value="i4",
    is_in_range="i4",
    has_profile="i4",
    has_trend="i4",
    constant_count="i4",
    level="f8",
    band_low="f8",
    band_high="f8",
    stretch="f8",  # how much wider than typical the seasonal band is
    views=_VIEWS,
    deviations=_VIEWS,
    max_inverse_scales=_VIEWS,  # a level inside the seasonal band is not large in any scale
    ratios=_VIEWS,  # signed deviation ratios; 0 where the rules exclude the change
    # Rings indexed by `value_count`, and their sums over 4, 16 and 64 windows.
    values=_RING,
    residuals=_RING,
    clipped_residuals=_RING,
    differences=_RING,
    sums=("f8", (3, 3)),
    # The baseline, derived from the blocks.
    floor="f8",
    heaviness="f8",
    centers=_VIEWS,
    mean_deviations=_VIEWS,
    routine=_SIDED_VIEWS,
    routine_spread=_SIDED_VIEWS,
    units=_SIDED_VIEWS,
    tail_gains=_SIDED_VIEWS,
    # Scales that include incidents. They add evidence; the `range` vote does not need them.
    pending_peaks=("f4", (2, 2, VIEW_COUNT)),
    mean_squares=("f8", (VIEW_COUNT,)),
    recent_peaks=_VIEWS,
    records=_SIDED_VIEWS,
    inverse_scales=("f4", (4, VIEW_COUNT)),  # rms, recent peak, low record and high record
    # Level changes.
    excursion_count="i8",
    excursion_slot="i8",
    excursion_mean="f8",
    shift="f8",
    shift_slot="i8",
    previous_center="f8",
    adoption_slot="i8",
    adoption_count="i8",
    noise_floor="f8",
    drift_floor="f8",  # how far the level was still moving when it was adopted
    is_settling="i4",  # whether that was within the last day
    # The correlated metric, as a column index plus one, and the line that predicts this one.
    partner="i4",
    partner_slope="f8",
    partner_intercept="f8",
    # Blocks of equal length, oldest first.
    block_count="i8",
    block_length="i8",
    block_fill="i8",
    open_block=("f4", (5, VIEW_COUNT)),
    # The seasonal profile: rings indexed by slot number.
    newest_slot="i8",
    slot_fill="i8",
    cached_slot="i8",
    typical_width="f8",
    cached_bands=("f8", (2, 3)),
    band_widths=("f4", (MAX_SLOTS_PER_DAY,)),
    # Rings indexed by the stream's `window_count`.
    chart_values=("f8", (RING_LENGTH,)),
    chart_ranges=("f8", (RING_LENGTH, 2)),
    blocks=("f4", (4, BLOCK_CAPACITY, VIEW_COUNT)),
    slot_means=("f4", (MEAN_DAYS * MAX_SLOTS_PER_DAY,)),
    slot_extremes=("f4", (EXTREME_DAYS * MAX_SLOTS_PER_DAY, 2)),
    reference_rows=("i1", (SAMPLE_ROWS + PEAK_ROWS, VIEW_COUNT)),
    sample_means=("f4", (SAMPLE_ROWS,)),
)

STREAM = _define_record(
    identifier="i8",
    unsaved_serial="i8",  # the oldest journal entry that its snapshot lacks, or 0
    seed="i8",
    first_start="f8",
    window_count="i8",
    learned_count="i8",
    pinned_count="i8",  # the windows inside the configured baseline period
    has_incident="i8",
    has_no_data="i8",
    # Missing data.
    last_end="f8",
    active_end="f8",  # the end of the latest window with more than counts of zero
    timeout="f8",
    previous_end="f8",  # `last_end` and `timeout` before the latest window
    previous_timeout="f8",
    pauses=("f8", (PAUSE_COUNT, 2)),  # the duration and end of the longest, longest first
    # The latest window.
    score="f8",
    threshold="f8",
    votes=("f4", (VOTE_CAPACITY,)),
    # Running statistics of the scores.
    score_quantile="f8",
    median_size="f8",
    drift="f8",
    # The reference rows.
    sample_count="i8",
    peak_count="i8",
    peak_fill="i8",
    peak_length="i8",
    peak_size="f8",
    starts=("f8", (RING_LENGTH,)),
)

PARAMETERS = _define_record(
    step="f8",
    slots_per_day="i8",
    windows_per_day="i8",
    contamination="f8",  # 0 if not set
    baseline_start="f8",  # NaN if not set
    baseline_end="f8",
    weights=("f4", (VOTE_CAPACITY, FEATURE_CAPACITY)),
    vote_offsets=("f4", (VOTE_CAPACITY,)),
    vote_count="i8",
    # Scratch space.
    sorted_values=("f8", (RING_LENGTH,)),
    pooled=("f4", (6, VIEW_COUNT)),
    largest_record="f4",
    longest_excursion="f4",
    features=("f4", (FEATURE_CAPACITY,)),
)
