"""How far each view of a series routinely deviates, and when a new level becomes normal.

A series' history is a list of blocks, of which only the extremes and moments are kept. When the
list is full, neighbours merge until a block is a day long; after that the oldest is dropped. The
routine deviation is the one that most days reach. It is an order statistic of the blocks, and no
block ends during an excursion, so an incident occupies one block and does not change it.
"""

import math

import numpy as np

from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import detection_kernel
from isolarm.engine.detection.kernel.layout import (
    BLOCK_CAPACITY,
    CONSTANCY,
    CORRELATION,
    COUNT,
    DEVIATION,
    DIFFERENCE,
    HIGH,
    JUMP,
    LOW,
    MEAN,
    MEAN_64,
    MIN_BLOCK_COUNT,
    RESIDUAL,
    RESIDUAL_16,
    RING_LENGTH,
    ROUGHNESS_16,
    ROUGHNESS_64,
    SCALE_UPDATE_WINDOWS,
    STEP,
    VALUE,
    VIEW_COUNT,
    VIEW_SPANS,
    Row,
)
from isolarm.engine.detection.kernel.seasonality import (
    JOB_DAYS,
    NO_SLOT,
    shift_profile,
    update_typical_width,
)
from isolarm.engine.detection.kernel.statistics import compute_median, select_middle, sort_prefix

FLOAT32_RESOLUTION = 1e-6
MIN_FLOOR = 1e-30
LEVEL_WINDOWS = 16
"""A new level and its noise are measured over at most this many windows."""
_NOISE_FRACTIONS = 1 / np.sqrt(VIEW_SPANS)


@detection_kernel
def learn_views(series: Row, parameters: Row) -> None:
    """Add the latest window's views to the open block, and close that block if it is due."""
    block = series.open_block
    for view in range(VIEW_COUNT):
        value = series.views[view]
        if value == value:
            if block[COUNT, view] == 0:
                block[LOW, view] = block[HIGH, view] = block[MEAN, view] = value
                block[DEVIATION, view] = 0
            block[COUNT, view] += 1
            weight = np.float32(1) / block[COUNT, view]
            block[LOW, view] = min(block[LOW, view], value)
            block[HIGH, view] = max(block[HIGH, view], value)
            block[MEAN, view] += (value - block[MEAN, view]) * weight
            center = series.centers[view]
            deviation = abs(value - (center if center == center else block[MEAN, view]))
            block[DEVIATION, view] += (deviation - block[DEVIATION, view]) * weight
    series.block_fill += 1
    series.learned_count += 1
    is_due = series.block_fill >= series.block_length and series.excursion_count == 0
    if is_due:
        _close_block(series, parameters.windows_per_day)
        update_baseline(series, parameters)
    if series.learned_count % SCALE_UPDATE_WINDOWS == 0:
        _learn_peaks(series, parameters.windows_per_day)
        is_due = True
    if is_due:
        update_scales(series)


@detection_kernel
def _close_block(series: Row, windows_per_day: int) -> None:
    blocks = series.blocks
    for view in range(VIEW_COUNT):
        for statistic in range(COUNT):
            value = series.open_block[statistic, view]
            is_known = series.open_block[COUNT, view] > 0
            blocks[statistic, series.block_count, view] = value if is_known else math.nan
        series.open_block[COUNT, view] = 0
    series.block_count += 1
    series.block_fill = 0
    if series.block_count < BLOCK_CAPACITY:
        return
    is_merging = series.block_length < windows_per_day
    series.block_count = BLOCK_CAPACITY // 2 if is_merging else BLOCK_CAPACITY - 1
    for statistic in range(COUNT):
        for index in range(series.block_count):
            for view in range(VIEW_COUNT):
                value = blocks[statistic, 2 * index + 1 if is_merging else index + 1, view]
                older = blocks[statistic, 2 * index, view] if is_merging else value
                if value != value:
                    value = older
                elif statistic == LOW:
                    value = older if older < value else value
                elif statistic == HIGH:
                    value = older if older > value else value
                elif older == older:
                    value = (value + older) / 2
                blocks[statistic, index, view] = value
    doubled = 2 * series.block_length
    series.block_length = doubled if doubled * math.sqrt(2) < windows_per_day else windows_per_day


@detection_kernel
def _gather_blocks(series: Row, parameters: Row, statistic: int, view: int) -> int:
    """Copy a `statistic` of the blocks that have it to `sorted_values`, and return their count."""
    count = 0
    for index in range(series.block_count):
        value = series.blocks[statistic, index, view]
        if value == value:
            parameters.sorted_values[count] = value
            count += 1
    return count


@detection_kernel
def update_baseline(series: Row, parameters: Row) -> None:
    """Derive each view's center and routine deviations from the closed blocks."""
    values = parameters.sorted_values
    days_per_block = series.block_length / parameters.windows_per_day
    _detect_trend(series, series.learned_count / parameters.windows_per_day)
    for view in range(VIEW_COUNT):
        count = _gather_blocks(series, parameters, MEAN, view)
        if count < MIN_BLOCK_COUNT:
            series.centers[view] = math.nan
            continue
        series.centers[view] = center = compute_median(values, count)
        between_blocks = min(values[count - 1 - count // 4] - center, center - values[count // 4])
        _gather_blocks(series, parameters, DEVIATION, view)
        series.mean_deviations[view] = compute_median(values, count) + between_blocks
        most_days = min(int(count * days_per_block / 2) + 2, (count + 1) // 2)
        rank = max(min(tuning.MIN_ROUTINE_RANK, count // 4 + 1), most_days)
        for side in range(2):
            _gather_blocks(series, parameters, side, view)
            latest = math.inf if days_per_block >= 1 else 0.0
            for index in range(count):
                values[index] = max((2 * side - 1) * (values[index] - center), 0.0)
                if index >= count - JOB_DAYS:
                    latest = min(latest, values[index])
            sort_prefix(values, count)
            series.routine[side, view] = max(values[count - rank], latest)
            series.routine_spread[side, view] = values[count - rank] - values[(count - rank) // 2]
    update_typical_width(series, parameters)


@detection_kernel
def reset_view(series: Row, view: int) -> None:
    """Discard the history of a view whose meaning has changed."""
    series.centers[view] = math.nan
    series.open_block[COUNT, view] = 0
    for statistic in range(COUNT):
        for index in range(series.block_count):
            series.blocks[statistic, index, view] = math.nan


@detection_kernel
def _detect_trend(series: Row, learned_days: float) -> None:
    """A series has a trend if, over most of a day or more, nearly all blocks move the same way."""
    fall_count = rise_count = 0
    for index in range(series.block_count):
        change = series.blocks[MEAN, index, DIFFERENCE]
        fall_count, rise_count = fall_count + (change < 0), rise_count + (change > 0)
    is_monotonic = (
        max(fall_count, rise_count) > (0.7 if series.has_trend else 0.9) * series.block_count
    )
    has_trend = is_monotonic and learned_days > 0.7 and series.value_count >= RING_LENGTH
    if has_trend != series.has_trend:
        series.has_trend, series.shift, series.drift_floor = has_trend, 0.0, 0.0
        for view in range(RESIDUAL, RESIDUAL_16 + 1):
            reset_view(series, view)
        reset_view(series, STEP)


@detection_kernel
def _learn_peaks(series: Row, windows_per_day: int) -> None:
    """Add the peaks of the previous interval to the scales; the delay spares a gradual onset."""
    # A long step would leave too few windows in a few days.
    intervals_per_day = max(windows_per_day, 96) / SCALE_UPDATE_WINDOWS
    interval_count = series.learned_count / SCALE_UPDATE_WINDOWS
    weight = 1 / min(interval_count, tuning.RMS_DAYS * intervals_per_day)
    recent_decay = 1 - SCALE_UPDATE_WINDOWS / tuning.RECENT_PEAK_WINDOWS
    record_decay = 1 - 1 / (tuning.RECORD_DAYS * intervals_per_day)
    pending = series.pending_peaks
    for view in range(VIEW_COUNT):
        unit = max(series.units[LOW, view], series.units[HIGH, view])
        if math.isnan(series.centers[view]) or unit == 0:
            continue
        record = max(series.records[LOW, view], series.records[HIGH, view])
        if record == 0:
            series.mean_squares[view] = (unit / 2.0) ** 2
        peak = 0.0
        for side in range(2):
            side_peak = min(pending[1, side, view], tuning.MAX_SCALE_GROWTH * max(record, unit))
            decayed = max(series.records[side, view] * record_decay, series.routine[side, view])
            series.records[side, view] = max(decayed, side_peak)
            pending[1, side, view], pending[0, side, view] = pending[0, side, view], 0
            peak = max(peak, side_peak)
        series.mean_squares[view] += (peak * peak - series.mean_squares[view]) * weight
        series.recent_peaks[view] = max(series.recent_peaks[view] * recent_decay, peak)


@detection_kernel
def _compute_floor(series: Row, level: float) -> float:
    """Return the smallest change in one window that is significant, in the metric's own units."""
    deviation = series.mean_deviations[VALUE]
    floor = FLOAT32_RESOLUTION * abs(series.centers[VALUE]) + 1e-14 * level + MIN_FLOOR
    if deviation <= floor:
        floor += tuning.FLAT_FRACTION * level
    if series.is_fractional and min(series.routine[LOW, JUMP], series.routine[HIGH, JUMP]) <= floor:
        # A gauge that rests at one value has no natural unit, except its earlier departures.
        for side in range(2):
            pending = max(series.pending_peaks[0, side, JUMP], series.pending_peaks[1, side, JUMP])
            floor = max(floor, max(pending, series.records[side, JUMP]) / 8)
    if not series.is_fractional:
        floor = max(floor, min(level / 10, 1.0))  # an integer can be off by one
    min_change = tuning.MIN_CHANGE_FRACTION * series.min_change
    return float(max(floor, deviation / 100, series.noise_floor, min_change))


@detection_kernel
def update_scales(series: Row) -> None:
    """Derive the divisors of each view's deviation from the baseline and the peaks."""
    if math.isnan(series.centers[VALUE]):
        return
    level = abs(series.origin + series.centers[VALUE])
    series.floor = floor = _compute_floor(series, level)
    is_sparse = not series.is_fractional and level < 1
    for view in range(VIEW_COUNT):
        if math.isnan(series.centers[view]):
            continue
        span = VIEW_SPANS[view]
        # A sparse integer gauge is either a rare count, or a flag that matters if it stays set.
        events = level + (1.0 if series.is_count else 1 / span)
        poisson = tuning.POISSON_DEVIATIONS * math.sqrt(events) * (series.is_count or is_sparse)
        view_floor = max(floor, poisson) * _NOISE_FRACTIONS[view]
        if ROUGHNESS_16 <= view <= ROUGHNESS_64:
            view_floor = math.sqrt(max(floor, poisson)) / 2
        elif view == CONSTANCY:
            view_floor = 4.0
        margin = (
            1
            + tuning.YOUNG_SERIES_MARGIN
            * (16 if view == CONSTANCY else span + 3)
            / series.learned_count
        )
        deviation = max(series.mean_deviations[view], poisson * _NOISE_FRACTIONS[view] / 4)
        for side in range(2):
            unit = series.routine[side, view] + tuning.ROUTINE_MARGIN * deviation
            if view == CONSTANCY:
                unit *= 2  # a run twice as long is only as rare as two runs
            # A count cannot fall far, so Poisson noise does not widen the low side of its level.
            is_low_level = side == LOW and view <= RESIDUAL_16 and not is_sparse
            unit = max(unit, floor * _NOISE_FRACTIONS[view] if is_low_level else view_floor)
            if view <= RESIDUAL_16:
                # Routine spikes may come in pairs or go the other way, although none has yet.
                single = VALUE if view <= MEAN_64 else RESIDUAL
                spike = max(series.routine[side, single], series.routine[1 - side, single] / 4)
                unit = max(unit, spike * _NOISE_FRACTIONS[view] / 2, series.drift_floor)
            series.units[side, view] = unit * margin
            # The tail is heavy if the routine is far from the bulk, or varies between blocks.
            weight = max(
                unit / (14 * deviation + MIN_FLOOR), 2.5 * series.routine_spread[side, view] / unit
            )
            if span >= 16 or view == CONSTANCY:
                weight = min(weight, 1.0)  # what lasts this long matters even without a bulk
            series.tail_gains[side, view] = 1 / max(weight, 0.3)
            record = max(series.records[side, view], series.records[1 - side, view] / 2, unit)
            series.inverse_scales[2 + side, view] = 1 / (record * margin)
        # The routine deviation bounds each scale, most of all while the peaks are still unknown.
        prior = max(view_floor, series.units[HIGH, view] * max(1 - 1 / margin, 0.2))
        series.inverse_scales[0, view] = 1 / max(2 * math.sqrt(series.mean_squares[view]), prior)
        series.inverse_scales[1, view] = 1 / max(series.recent_peaks[view], prior)
    bulk = max(
        series.mean_deviations[RESIDUAL], floor / 4, tuning.POISSON_DEVIATIONS / 4 * series.is_count
    )
    series.heaviness = math.log(min(max(series.units[HIGH, RESIDUAL] / bulk, 3.0), 30.0))


@detection_kernel
def shift_history(series: Row, slots_per_day: int, end_slot: int, shift: float) -> None:
    """Move the history before `end_slot` by `shift`, and restart the views at the new level."""
    shift_profile(series, slots_per_day, end_slot, shift)
    for view in range(MEAN_64 + 1):
        series.centers[view] += shift
        for index in range(series.block_count):
            for statistic in range(MEAN + 1):
                series.blocks[statistic, index, view] += shift
    series.level += shift
    series.band_low += shift
    series.band_high += shift
    center = series.centers[RESIDUAL]
    for index in range(RING_LENGTH):
        series.residuals[index] = center * series.stretch
        series.clipped_residuals[index] = center
        series.values[index] = series.level + center * series.stretch
    for view in range(VIEW_COUNT):
        series.open_block[COUNT, view] = 0
    series.excursion_count = series.block_fill = 0
    update_sums(series)


@detection_kernel
def update_sums(series: Row) -> None:
    """Recompute the running sums from the rings, which removes accumulated rounding errors."""
    value_sum = residual_sum = difference_sum = 0.0
    start = 0
    for span_index in range(3):
        end = 4 << 2 * span_index
        for age in range(start, end):
            index = (series.value_count - 1 - age) & (RING_LENGTH - 1)
            value_sum += series.values[index]
            residual_sum += series.clipped_residuals[index]
            difference_sum += series.differences[index]
        series.sums[0, span_index] = value_sum
        series.sums[1, span_index] = residual_sum
        series.sums[2, span_index] = difference_sum
        start = end


@detection_kernel
def adopt_level(series: Row, parameters: Row, window_count: int) -> None:
    """Make the level and noise of the last `window_count` windows normal."""
    if math.isnan(series.centers[RESIDUAL]):
        return
    values, newest = parameters.sorted_values, series.value_count - 1
    count = min(max(window_count, 1), LEVEL_WINDOWS, series.value_count)
    for age in range(count):
        values[age] = series.residuals[(newest - age) % RING_LENGTH]
    residual = compute_median(values, count)
    shift = residual - series.centers[RESIDUAL] * series.stretch
    if series.excursion_count >= LEVEL_WINDOWS:
        # A level that was still moving may go as far again, so a steady leak is one incident.
        series.drift_floor = min(3 * abs(residual - series.excursion_mean), abs(shift))
    for age in range(count - 1):
        older = series.residuals[(newest - age - 1) % RING_LENGTH]
        values[age] = abs(series.residuals[(newest - age) % RING_LENGTH] - older)
    # The median difference of normal noise is about one standard deviation.
    noise = 3.5 * compute_median(values, count - 1) if count > 1 else 0.0
    slot = series.excursion_slot if series.excursion_count else series.newest_slot
    if series.value_count < parameters.windows_per_day:
        slot = NO_SLOT  # on the first day, the change may be part of the daily profile
    if not series.is_settling or (slot == NO_SLOT) != (series.shift_slot == NO_SLOT):
        series.shift, series.shift_slot, series.noise_floor = 0.0, slot, 0.0
        series.previous_center = series.centers[VALUE]
    series.noise_floor = max(series.noise_floor, noise)
    series.shift += shift
    series.adoption_count += 1
    series.adoption_slot, series.is_settling = series.newest_slot, True
    if series.constant_count >= count - 1:
        series.constant_count = -(2**30)
    if abs(series.ratios[CORRELATION]) > 1:
        series.partner = 0
    shift_history(series, parameters.slots_per_day, slot, shift)
    for index in range(RING_LENGTH):
        series.differences[index] = series.centers[ROUGHNESS_16] ** 2
        if math.isnan(series.differences[index]):
            series.differences[index] = series.mean_deviations[JUMP]
    update_sums(series)
    update_scales(series)


@detection_kernel
def reset_peaks(series: Row, view_count: int) -> None:
    """Remove a change that a user has accepted from the scales of the first `view_count` views."""
    for view in range(view_count):
        series.recent_peaks[view] = series.routine[HIGH, view]
        series.mean_squares[view] = (series.units[HIGH, view] / 2.0) ** 2
        for side in range(2):
            series.records[side, view] = series.routine[side, view]
            series.pending_peaks[0, side, view] = series.pending_peaks[1, side, view] = 0
    update_scales(series)


@detection_kernel
def restore_previous_level(series: Row, parameters: Row, value: float) -> None:
    """Undo the latest level change if `value` is normal for the previous level only."""
    center = series.centers[RESIDUAL] * series.stretch
    offset = value - series.level - center
    preceding_offset = series.residuals[(series.value_count - 1) % RING_LENGTH] - center
    # Noise seldom goes twice as far as is routine, or beyond routine in two windows running.
    distance = max(abs(offset) / 2, abs(select_middle(offset, preceding_offset, 0.0)))
    is_abnormal = distance > series.routine[int(offset > 0), RESIDUAL] * series.stretch
    restored_offset = offset + series.shift
    tolerance = series.units[int(restored_offset > 0), RESIDUAL] * series.stretch
    # The level may have moved on since, so that undoing the shift would not restore it.
    error = max(
        abs(restored_offset), abs(series.centers[VALUE] - series.shift - series.previous_center)
    )
    if is_abnormal and abs(restored_offset) < tolerance and error < abs(series.shift) / 3:
        shift_history(series, parameters.slots_per_day, series.shift_slot, -series.shift)
        series.shift = series.noise_floor = series.drift_floor = 0.0
        series.is_settling = False
        update_scales(series)


@detection_kernel
def track_excursion(series: Row, parameters: Row, slot: int, ratio: float, is_zero: bool) -> bool:
    """Count the windows with a deviation `ratio` above routine, and adopt a level that lasts.

    Return whether a level was adopted.
    """
    days_since_adoption = (slot - series.adoption_slot) / parameters.slots_per_day
    if days_since_adoption > 1:
        series.is_settling = False
        if days_since_adoption > tuning.PREVIOUS_LEVEL_DAYS:
            series.shift = series.noise_floor = series.drift_floor = 0.0
    if ratio <= tuning.EXCURSION_RATIO:
        series.excursion_count = max(series.excursion_count - 1, 0)
        return False
    if series.excursion_count == 0:
        series.excursion_slot = slot
    series.excursion_count += 1
    residual = series.residuals[(series.value_count - 1) % RING_LENGTH]
    series.excursion_mean += (residual - series.excursion_mean) / series.excursion_count
    duration = min(series.learned_count / 4, tuning.NEW_LEVEL_SECONDS / parameters.step)
    if series.excursion_count < max(duration, LEVEL_WINDOWS) * (2 if is_zero else 1):
        return False
    adopt_level(series, parameters, LEVEL_WINDOWS)
    return True
