"""Computes the views of a series' latest window, and their deviations from the baseline."""

import math

import numpy as np

from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import detection_kernel
from isolarm.engine.detection.kernel.baseline import (
    FLOAT32_RESOLUTION,
    restore_previous_level,
    update_sums,
)
from isolarm.engine.detection.kernel.layout import (
    CONSTANCY,
    CORRELATION,
    DIFFERENCE,
    HIGH,
    JUMP,
    JUMP_2,
    JUMP_BASE_WINDOWS,
    LOW,
    MEAN_4,
    MEAN_16,
    MEAN_64,
    RESIDUAL,
    RESIDUAL_2,
    RESIDUAL_4,
    RESIDUAL_16,
    RING_LENGTH,
    ROUGHNESS_16,
    SCALE_UPDATE_WINDOWS,
    STEP,
    VALUE,
    VIEW_COUNT,
    Row,
)
from isolarm.engine.detection.kernel.seasonality import NO_SLOT, predict_level
from isolarm.engine.detection.kernel.statistics import select_middle

MAX_OFFSET = 1e30
"""Offsets from a series' origin are clipped to this, so that their sums fit in float32."""
_RING_MASK = RING_LENGTH - 1

RMS, RECENT, RECORD, ROUTINE, EXCESS, HEAVY_EXCESS = range(6)
"""The rows of `pooled`: sums of squared deviations in four scales, and the largest tail excess,
first as it is and then with no tail counting as heavier than a power law."""
MAX_RMS, MAX_RECENT, MAX_RECORD, MAX_ROUTINE = np.array([10, 8, 3, 4], np.float32)
"""One metric contributes at most this to a pooled deviation, so that breadth counts."""


@detection_kernel
def compute_views(series: Row, parameters: Row, raw_value: float, position: float) -> None:
    """Append `raw_value` to the rings, and set `views`; NaN where the history is too short."""
    value = float(np.float32(min(max(raw_value - series.origin, -MAX_OFFSET), MAX_OFFSET)))
    count, views, residuals = series.value_count, series.views, series.residuals
    previous_level, had_profile = series.level, series.has_profile
    if series.has_trend:
        # Earlier days say nothing about a metric that keeps growing, so its own past is its level.
        series.level = series.band_low = series.band_high = series.sums[0, 2] / RING_LENGTH
        series.has_profile, series.stretch, series.cached_slot = False, 1.0, NO_SLOT
    else:
        predict_level(series, parameters, position)
    if series.level != previous_level and not (had_profile and series.has_profile):
        # Only a change of the profile is a change in what is expected of a jump.
        for age in range(1, JUMP_BASE_WINDOWS + 1):
            residuals[(count - age) & _RING_MASK] += previous_level - series.level
    if series.shift != 0:
        restore_previous_level(series, parameters, value)

    previous_index, scale = (count - 1) & _RING_MASK, 1 / series.stretch
    residual, previous_residual = value - series.level, float(residuals[previous_index])
    change = value - series.values[previous_index] if count else 0.0
    is_constant = count > 0 and change == 0
    series.constant_count = min(series.constant_count + 1, RING_LENGTH) if is_constant else 0

    clipped, difference, center = residual * scale, abs(change) * scale, series.centers[RESIDUAL]
    if center == center:
        lowest = center - tuning.GROSS_RATIO * series.units[LOW, RESIDUAL]
        highest = center + tuning.GROSS_RATIO * series.units[HIGH, RESIDUAL]
        clipped = min(max(clipped, lowest), highest)
        difference = min(difference, (highest - lowest) / 2)
    else:
        center = np.float32(0)

    base_count, base_sum = min(count, JUMP_BASE_WINDOWS), 0.0
    for age in range(1, base_count + 1):
        base_sum += residuals[(count - age) & _RING_MASK]
    earlier_base = (base_sum - previous_residual) / max(base_count - 1, 1)
    lasting_jump = select_middle(residual - earlier_base, previous_residual - earlier_base, 0.0)
    views[VALUE], views[RESIDUAL] = value, residual * scale
    views[RESIDUAL_2] = select_middle(residual * scale, previous_residual * scale, float(center))
    views[JUMP] = (residual - base_sum / base_count) * scale if count else math.nan
    views[JUMP_2] = lasting_jump * scale if count > 1 else math.nan
    views[DIFFERENCE] = change * scale if count else math.nan

    sums, index = series.sums, count & _RING_MASK
    for span_index in range(3):
        oldest = (count - (4 << 2 * span_index)) & _RING_MASK
        sums[0, span_index] += value - series.values[oldest]
        sums[1, span_index] += clipped - series.clipped_residuals[oldest]
        sums[2, span_index] += difference - series.differences[oldest]
    series.values[index], residuals[index] = value, residual
    series.clipped_residuals[index], series.differences[index] = clipped, difference
    series.value_count += 1
    if series.value_count % SCALE_UPDATE_WINDOWS == 0:
        update_sums(series)
    for span_index in range(3):
        span = 4 << 2 * span_index
        weight = 1 / span if count + 1 >= span else math.nan
        views[MEAN_4 + span_index] = sums[0, span_index] * weight
        if span_index < 2:
            views[RESIDUAL_4 + span_index] = sums[1, span_index] * weight
        if span_index > 0:
            views[ROUGHNESS_16 + span_index - 1] = math.sqrt(abs(sums[2, span_index]) * weight)
    preceding_mean = (views[RESIDUAL_16] * 16.0 - sums[1, 0]) / 12
    views[STEP] = views[RESIDUAL_4] - preceding_mean

    run_length = float(max(series.constant_count, 0))
    if raw_value == 0 and not series.is_fractional and series.constant_count >= 0:
        # A count cannot fall far below its range, so a zero weighs half the count that it lacks.
        expected_count = series.origin + min(series.level, sums[0, 2] / min(count + 1, RING_LENGTH))
        run_length = (run_length + 1) * min(max(expected_count / 2, 1.0), 16.0) - 1
    views[CONSTANCY], views[CORRELATION] = run_length, math.nan
    offset = views[RESIDUAL_4] - series.centers[RESIDUAL_4]
    is_routine = abs(offset) <= series.units[int(offset > 0), RESIDUAL_4]
    series.is_in_range = is_routine and not series.is_settling


@detection_kernel
def record_expected_range(series: Row, chart_index: int) -> None:
    """Store the routine range around the expected level, in the metric's own units."""
    center = series.level + series.centers[RESIDUAL] * series.stretch
    floor = max(series.noise_floor, series.drift_floor)
    low = center - max(series.routine[LOW, RESIDUAL] * series.stretch, floor)
    high = center + max(series.routine[HIGH, RESIDUAL] * series.stretch, floor)
    lowest = min(series.centers[VALUE] - series.routine[LOW, VALUE], series.band_low)
    highest = max(series.centers[VALUE] + series.routine[HIGH, VALUE], series.band_high)
    if lowest <= center <= highest and floor == 0 and not series.has_trend:
        low = max(min(low, series.band_low), lowest)
        high = min(max(high, series.band_high), highest)
    low, high = low + series.origin, high + series.origin
    # Rounding to float32 must not turn a bound of 0 into 6e-11.
    if series.origin != 0:
        resolution = FLOAT32_RESOLUTION * (high - low + abs(series.origin))
        low, high = low * (abs(low) > resolution), high * (abs(high) > resolution)
    if low < 0 and not series.is_signed:
        low, high = 0.0, max(high, 0.0)
    if not series.is_fractional and np.ceil(low) <= np.floor(high):
        low, high = np.ceil(low), np.floor(high)
    series.chart_ranges[chart_index, LOW] = low + 0.0  # not -0.0
    series.chart_ranges[chart_index, HIGH] = high + 0.0


@detection_kernel
def compute_deviations(series: Row) -> float:
    """Set `deviations` and `ratios`, and return the largest ratio that an excursion can have."""
    deviations, ratios, units = series.deviations, series.ratios, series.units
    for view in range(VIEW_COUNT):
        deviation = series.views[view] - series.centers[view]
        deviations[view] = deviation if deviation == deviation else np.float32(0)
    # A long mean counts only as far as the shorter one still agrees with it.
    deviations[MEAN_16] = select_middle(float(deviations[MEAN_16]), float(deviations[MEAN_4]), 0.0)
    deviations[MEAN_64] = select_middle(float(deviations[MEAN_64]), float(deviations[MEAN_16]), 0.0)
    shorter = float(deviations[RESIDUAL_4])
    deviations[RESIDUAL_16] = select_middle(float(deviations[RESIDUAL_16]), shorter, 0.0)
    deviations[CONSTANCY] = max(deviations[CONSTANCY], np.float32(0))
    # A jump back to the expected level is a recovery.
    max_jump = 2 * max(abs(deviations[VALUE]) / series.stretch, abs(deviations[RESIDUAL]))
    for view in range(JUMP, STEP + 1):
        deviations[view] = min(max(deviations[view], -max_jump), max_jump)
    # A level is routine as far as the seasonal band reaches.
    for view in range(MEAN_64 + 1):
        center, is_high = series.centers[view], deviations[view] > 0
        reach = series.band_high - center if is_high else center - series.band_low
        unit = units[int(is_high), view]
        series.max_inverse_scales[view] = 1 / min(reach, unit) if reach > 0 else math.inf
        if series.has_trend:
            deviations[view] = 0
        elif reach > unit:
            deviations[view] *= unit / reach
    for view in range(VIEW_COUNT):
        unit = units[HIGH, view] if deviations[view] > 0 else units[LOW, view]
        ratios[view] = deviations[view] / max(unit, np.float32(1e-37))
    level_ratio = max(abs(ratios[RESIDUAL]), abs(ratios[RESIDUAL_4]), abs(ratios[RESIDUAL_16]))
    return float(
        max(level_ratio, ratios[ROUGHNESS_16], ratios[CONSTANCY], abs(ratios[CORRELATION]))
    )


@detection_kernel
def record_peaks(series: Row) -> None:
    peaks = series.pending_peaks
    for view in range(VIEW_COUNT):
        peaks[0, LOW, view] = max(peaks[0, LOW, view], -series.deviations[view])
        peaks[0, HIGH, view] = max(peaks[0, HIGH, view], series.deviations[view])


@detection_kernel
def apply_rules(series: Row, chart_index: int) -> None:
    """Zero the deviations that the metric's `direction` or `min_change` declares harmless."""
    value, direction = series.chart_values[chart_index], series.direction
    low, high = series.chart_ranges[chart_index, LOW], series.chart_ranges[chart_index, HIGH]
    is_small = series.min_change > 0 and max(low - value, value - high) < series.min_change
    is_harmless = is_small or direction * series.deviations[RESIDUAL] < 0
    for view in range(VIEW_COUNT):
        if view == CONSTANCY:
            is_excluded = direction > 0
        elif ROUGHNESS_16 <= view < CONSTANCY:
            is_excluded = direction != 0 and series.deviations[view] < 0
        else:
            is_excluded = direction * series.deviations[view] < 0
        if is_harmless or is_excluded:
            series.deviations[view] = series.ratios[view] = 0


@detection_kernel
def pool_deviations(series: Row, parameters: Row) -> None:
    """Add the series to `pooled`, and to the maxima over the stream's series."""
    pooled, inverse_scales = parameters.pooled, series.inverse_scales
    record_sum = np.float32(0)
    for view in range(VIEW_COUNT):
        deviation, ratio = abs(series.deviations[view]), abs(series.ratios[view])
        is_high = series.deviations[view] > 0
        record = deviation * (inverse_scales[3, view] if is_high else inverse_scales[2, view])
        gain = series.tail_gains[HIGH, view] if is_high else series.tail_gains[LOW, view]
        max_inverse = series.max_inverse_scales[view]
        rms = min(deviation * min(inverse_scales[RMS, view], max_inverse), MAX_RMS)
        recent = min(deviation * min(inverse_scales[RECENT, view], max_inverse), MAX_RECENT)
        record, routine = min(record, MAX_RECORD), min(ratio, MAX_ROUTINE)
        pooled[RMS, view] += rms * rms
        pooled[RECENT, view] += recent * recent
        pooled[RECORD, view] += record * record
        pooled[ROUTINE, view] += routine * routine
        pooled[EXCESS, view] = max(pooled[EXCESS, view], (ratio - np.float32(1)) * gain)
        pooled[HEAVY_EXCESS, view] = max(pooled[HEAVY_EXCESS, view], ratio / np.float32(2))
        record_sum += record * record
    parameters.largest_record = max(parameters.largest_record, record_sum)
    if abs(series.ratios[RESIDUAL_16]) > tuning.EXCURSION_RATIO:
        parameters.longest_excursion = max(parameters.longest_excursion, series.excursion_count)
