"""Scores and learns the windows of many streams, and stops at each window that needs a decision."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, Ints
from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import detection_kernel, features
from isolarm.engine.detection.kernel.baseline import (
    adopt_level,
    learn_views,
    reset_peaks,
    track_excursion,
    update_baseline,
    update_scales,
)
from isolarm.engine.detection.kernel.layout import (
    CORRELATION,
    DAY,
    FEATURE_CAPACITY,
    JUMP,
    LOW,
    MEAN_4,
    MIN_BLOCK_COUNT,
    PARAMETERS,
    PAUSE_COUNT,
    RING_LENGTH,
    SERIES,
    STREAM,
    VALUE,
    VIEW_COUNT,
    Row,
    Rows,
)
from isolarm.engine.detection.kernel.reference import learn_reference
from isolarm.engine.detection.kernel.seasonality import learn_slot
from isolarm.engine.detection.kernel.statistics import select_middle
from isolarm.engine.detection.kernel.votes import NOMINAL_THRESHOLD, compute_votes
from isolarm.util.arrays import Array2D, Flags, Floats2D, Ints2D

WARM_WINDOWS = 96
"""After this many learned windows, all views of a stream are scored."""
MIN_TIMEOUT_STEPS, MIN_TIMEOUT_SECONDS, TIMEOUT_PAUSES = 15, 60.0, 3.0
"""A stream has no data after the longest of these; the last multiplies its second longest pause."""
PAUSE_RETENTION = 28 * DAY
MAX_IDLE_STRIDE = 30
"""A stream that is idle as expected has one window in this many scored, and one in each slot."""

STREAM_INDEX, FIRST_COLUMN, COLUMN_COUNT, NEXT_WINDOW, END_WINDOW, NEXT_VALUE = range(6)
"""The columns of `entries`. The kernel advances `NEXT_WINDOW` and `NEXT_VALUE`."""
START, LOCAL_TIME, IS_LEARNABLE, THRESHOLD = range(4)
"""The rows of `windows`."""


@detection_kernel
def score_entries(
    streams: Annotated[NDArray[Any], STREAM],
    all_series: Annotated[NDArray[Any], SERIES],
    parameter_rows: Annotated[NDArray[Any], PARAMETERS],
    entries: Ints2D,
    series_indices: Ints,
    windows: Floats2D,
    values: Floats,
    downtimes: Floats2D,
    ranges: Floats2D,
    feature_log: Array2D[np.float32],
    is_paused: Flags,
) -> None:
    """Score each entry's windows, up to and including the first that the caller must inspect.

    That is a window that is near its threshold, breaks a limit, ends a gap or belongs to an open
    incident; `is_paused` is set for its entry. `ranges` receives the low and high bound of each
    value. `feature_log` receives each window's features, unless it is empty.
    """
    parameters = parameter_rows[0]
    for entry_index in range(len(entries)):
        entry = entries[entry_index]
        stream, first_column = streams[entry[STREAM_INDEX]], entry[FIRST_COLUMN]
        indices = series_indices[first_column : first_column + entry[COLUMN_COUNT]]
        needs_decision = False
        while entry[NEXT_WINDOW] < entry[END_WINDOW] and not needs_decision:
            window, first = entry[NEXT_WINDOW], entry[NEXT_VALUE]
            start, row = windows[START, window], values[first : first + len(indices)]
            chart_index = stream.window_count % RING_LENGTH
            stream.threshold = windows[THRESHOLD, window]
            position = windows[LOCAL_TIME, window] * parameters.slots_per_day / DAY
            is_learnable = _check_learnable(
                stream, parameters, start, windows[IS_LEARNABLE, window]
            )
            if _can_skip(stream, all_series, indices, parameters, row, start):
                _repeat_window(all_series, indices, row, chart_index, is_learnable)
                stream.learned_count += is_learnable
                is_active = is_breached = False
            else:
                is_active, is_breached = _read_values(
                    all_series, indices, parameters, row, start, position, chart_index
                )
                _score_window(stream, all_series, indices, parameters, position, is_learnable)
            has_gap = _record_arrival(stream, parameters.step, start, is_active, downtimes)
            for column in range(len(indices)):
                series = all_series[indices[column]]
                for side in range(2):
                    ranges[side, first + column] = series.chart_ranges[chart_index, side]
            if len(feature_log):
                for index in range(FEATURE_CAPACITY):
                    feature_log[window, index] = parameters.features[index]
            is_candidate = stream.score >= stream.threshold - tuning.PLUGIN_INFLUENCE
            is_open = stream.has_incident or stream.has_no_data
            needs_decision = is_candidate or is_breached or has_gap or is_open != 0
            entry[NEXT_WINDOW] += 1
            entry[NEXT_VALUE] += len(indices)
        is_paused[entry_index] = needs_decision


@detection_kernel
def _check_learnable(stream: Row, parameters: Row, start: float, is_learnable: float) -> bool:
    """With a baseline period, only its windows are learned, unless a stream has too few of them."""
    if start < parameters.baseline_start:
        return False
    if start < parameters.baseline_end:
        stream.pinned_count += 1
    elif stream.pinned_count >= WARM_WINDOWS and start >= parameters.baseline_end:
        return False
    return is_learnable != 0


@detection_kernel
def _can_skip(
    stream: Row, all_series: Rows, indices: Ints, parameters: Row, row: Floats, start: float
) -> bool:
    """Return whether the window only prolongs a run of zero counts that fills every ring."""
    if start - stream.active_end <= RING_LENGTH * parameters.step or start != stream.last_end:
        return False
    stride = min(max(parameters.windows_per_day // parameters.slots_per_day, 1), MAX_IDLE_STRIDE)
    is_quiet = stream.score < stream.threshold - tuning.PLUGIN_INFLUENCE
    if stream.window_count % stride == 0 or stream.has_incident or not is_quiet:
        return False
    previous_index = (stream.window_count - 1) % RING_LENGTH
    for column in range(len(indices)):
        series = all_series[indices[column]]
        if math.isfinite(row[column]):
            is_idle = row[column] == 0 and series.is_zero_idle and math.isnan(series.breach_start)
            if not is_idle or series.chart_ranges[previous_index, LOW] > 0:
                return False
    return True


@detection_kernel
def _repeat_window(
    all_series: Rows, indices: Ints, row: Floats, chart_index: int, is_learnable: bool
) -> None:
    """Chart a skipped window with the previous range, and count it towards the open block."""
    for column in range(len(indices)):
        series = all_series[indices[column]]
        series.chart_values[chart_index] = 0.0 if row[column] == 0 else math.nan
        for side in range(2):
            previous = series.chart_ranges[(chart_index - 1) % RING_LENGTH, side]
            series.chart_ranges[chart_index, side] = previous
        series.block_fill += is_learnable and series.has_value != 0


@detection_kernel
def _read_values(
    all_series: Rows,
    indices: Ints,
    parameters: Row,
    row: Floats,
    start: float,
    position: float,
    chart_index: int,
) -> tuple[bool, bool]:
    """Compute each series' views. Return whether any is active, and whether any breaks a limit."""
    is_active = is_breached = False
    for column in range(len(indices)):
        series, value = all_series[indices[column]], row[column]
        is_finite = math.isfinite(value)
        series.chart_values[chart_index] = value if is_finite else math.nan
        series.has_value = is_finite and not series.is_ignored
        series.is_breached = False
        if is_finite:
            is_active |= value != 0 or not series.is_zero_idle
            if series.lower_limit <= value <= series.upper_limit:
                series.breach_start = math.nan
            else:
                if not series.breach_start <= start:
                    series.breach_start = start
                duration = start + parameters.step - series.breach_start
                series.is_breached = duration >= series.limit_duration
                is_breached |= series.is_breached != 0
        if series.has_value and series.first_value_count < 3:
            # The origin is the median of the first three values, since any one may be wild.
            first_values = series.first_values
            clipped = min(max(value, -features.MAX_OFFSET), features.MAX_OFFSET)
            series.origin = select_middle(first_values[0], first_values[1], clipped)
            first_values[series.first_value_count % 2] = clipped
            series.first_value_count += 1
            series.has_value = series.first_value_count == 3
        if series.has_value:
            if series.needs_baseline:
                series.needs_baseline = False
                update_baseline(series, parameters)
                update_scales(series)
            if series.accepted_count:
                adopt_level(series, parameters, series.accepted_count)
                series.accepted_count = 0
                reset_peaks(series, VIEW_COUNT)
            features.compute_views(series, parameters, value, position)
        features.record_expected_range(series, chart_index)
    return is_active, is_breached


@detection_kernel
def _score_window(
    stream: Row,
    all_series: Rows,
    indices: Ints,
    parameters: Row,
    position: float,
    is_learnable: bool,
) -> None:
    """Score the window whose views have been computed, and then learn it."""
    chart_index, slot = stream.window_count % RING_LENGTH, math.floor(position)
    for scale in range(len(parameters.pooled)):
        for view in range(VIEW_COUNT):
            parameters.pooled[scale, view] = 0
    parameters.largest_record = parameters.longest_excursion = 0
    metric_count, heaviness_sum, weight_sum = 0, 0.0, 1e-30
    for index in indices:
        series = all_series[index]
        metric_count += series.value_count > 0
        if not series.has_value:
            for view in range(VIEW_COUNT):
                series.deviations[view] = series.ratios[view] = 0
            continue
        if series.partner and series.is_in_range and not series.has_trend:
            # If either metric is out of range, its own views report that.
            partner = all_series[indices[series.partner - 1]]
            if partner.has_value and partner.is_in_range and not partner.has_trend:
                predicted = series.partner_slope * partner.views[MEAN_4] + series.partner_intercept
                series.views[CORRELATION] = (series.views[MEAN_4] - predicted) / series.stretch
        ratio = features.compute_deviations(series)
        if is_learnable:
            features.record_peaks(series)
        if series.direction != 0 or series.min_change > 0:
            features.apply_rules(series, chart_index)
        features.pool_deviations(series, parameters)
        jump = abs(series.deviations[JUMP]) * series.inverse_scales[features.RMS, JUMP]
        weight = min(jump, features.MAX_RMS) ** 2 + 1e-6
        heaviness_sum += weight * series.heaviness
        weight_sum += weight
        if is_learnable:
            value = series.chart_values[chart_index]
            series.is_signed |= value < 0
            series.is_fractional |= value < 0 or value != np.floor(value)
            learn_slot(series, parameters.slots_per_day, slot, float(series.views[VALUE]) + 0.0)
            if not track_excursion(series, parameters, slot, ratio, value == 0):
                learn_views(series, parameters)

    heaviness = heaviness_sum / weight_sum
    highest = compute_votes(stream, parameters, max(metric_count, 1), heaviness)
    stream.score = -math.inf
    for index in range(parameters.vote_count):
        stream.score = max(stream.score, stream.votes[index] + parameters.vote_offsets[index])
    if parameters.contamination > 0 and stream.learned_count >= WARM_WINDOWS:
        stream.threshold = stream.score_quantile
    if is_learnable:
        stream.learned_count += 1
        size = float(parameters.features[0]) + 0.0
        _track_scores(stream, parameters.contamination, highest, size)
        if highest < NOMINAL_THRESHOLD and stream.learned_count > 2 * MIN_BLOCK_COUNT + 2:
            learn_reference(stream, all_series, indices, parameters, size)


@detection_kernel
def _track_scores(stream: Row, contamination: float, score: float, size: float) -> None:
    """Update the drift and the score's quantile, both by stochastic approximation."""
    rate = max(8 / (stream.learned_count + 8), 1 / 1024)
    side = 1.0 if size > stream.median_size else -1.0 if size < stream.median_size else 0.0
    is_flat = size < -2.99
    stream.median_size += side * rate / 8
    stream.drift += ((0.0 if is_flat else side) - stream.drift) / RING_LENGTH
    if contamination > 0:
        error = (score >= stream.score_quantile) - contamination
        stream.score_quantile += error * min(rate / contamination, 1.0) / 4


@detection_kernel
def _record_arrival(
    stream: Row, step: float, start: float, is_active: bool, downtimes: Floats
) -> bool:
    """Count the window, update the no-data timeout, and return whether that had expired."""
    stream.previous_end, stream.previous_timeout = stream.last_end, stream.timeout
    stream.starts[stream.window_count % RING_LENGTH] = start
    stream.window_count += 1
    stream.last_end, pauses = start + step, stream.pauses
    if is_active:
        duration = start - stream.active_end
        if duration > step / 2:
            for index in range(len(downtimes)):
                overlap_start = max(stream.active_end, downtimes[index, 0])
                duration -= max(min(start, downtimes[index, 1]) - overlap_start, 0.0)
            end = start
            # An insertion sort, after which expired pauses, now of zero length, are at the end.
            for _ in range(PAUSE_COUNT):
                for index in range(PAUSE_COUNT):
                    if start - pauses[index, 1] >= PAUSE_RETENTION:
                        pauses[index, 0] = 0.0
                    if index and pauses[index, 0] > pauses[index - 1, 0]:
                        for part in range(2):
                            moved = pauses[index, part]
                            pauses[index, part] = pauses[index - 1, part]
                            pauses[index - 1, part] = moved
            for index in range(PAUSE_COUNT):
                if duration > pauses[index, 0]:
                    duration, pauses[index, 0] = pauses[index, 0], duration
                    end, pauses[index, 1] = pauses[index, 1], end
        stream.active_end = stream.last_end
    usual_pause = pauses[1, 0] + step if pauses[1, 0] else 0.0
    timeout = max(TIMEOUT_PAUSES * usual_pause, MIN_TIMEOUT_STEPS * step, MIN_TIMEOUT_SECONDS)
    # A stream with few windows may never have been meant to last.
    stream.timeout = np.ceil(timeout / step) * step if stream.window_count >= 64 else math.inf
    return bool(start - stream.previous_end >= stream.previous_timeout)
