"""The daily and weekly profile of a series: its mean and extremes in each slot of local time."""

import math

from isolarm.engine.detection.kernel import detection_kernel
from isolarm.engine.detection.kernel.layout import (
    EXTREME_DAYS,
    HIGH,
    LOW,
    MEAN,
    MEAN_DAYS,
    RESIDUAL,
    VALUE,
    Row,
)
from isolarm.engine.detection.kernel.statistics import compute_median, select_middle

WEEK_DAYS = 7
JOB_DAYS = 3
"""An extreme is expected after this many consecutive days, or on most of the last seven."""
NOISE_BAND_DEVIATIONS = 5.5
"""The width of the band of normal noise, in mean absolute deviations."""
NO_SLOT = -(2**60)


@detection_kernel
def read_slot(series: Row, slots_per_day: int, slot: int, statistic: int) -> float:
    """Return a `statistic` of `slot`, or NaN if its ring no longer holds it."""
    length = slots_per_day * (MEAN_DAYS if statistic == MEAN else EXTREME_DAYS)
    if not 0 <= series.newest_slot - slot < length:
        return math.nan
    if statistic == MEAN:
        return float(series.slot_means[slot % length])
    return float(series.slot_extremes[slot % length, statistic])


@detection_kernel
def _compute_band(series: Row, parameters: Row, slot: int, index: int) -> None:
    """Set `cached_bands[index]` to the low, high and mean that earlier days predict for `slot`."""
    slots_per_day, values = parameters.slots_per_day, parameters.sorted_values
    # After downtime or a pinned baseline, the latest learned days stand in for the missing ones.
    days_back = max(1, -((series.newest_slot - slot) // slots_per_day))
    center = float(series.centers[VALUE])
    for statistic in range(3):
        count, latest_low, latest_high = 0, math.inf, -math.inf
        for day in range(days_back, days_back + WEEK_DAYS):
            value = read_slot(series, slots_per_day, slot - day * slots_per_day, statistic)
            if value == value:
                values[count] = value
                count += 1
                if count <= JOB_DAYS:
                    latest_low, latest_high = min(latest_low, value), max(latest_high, value)
        if count == 0:
            expected = math.nan
        elif count >= JOB_DAYS:
            expected = compute_median(values, count)
            if statistic != MEAN:
                expected = (
                    min(expected, latest_high) if statistic == LOW else max(expected, latest_low)
                )
        elif statistic == MEAN:
            # One or two days may hold an incident, so the overall center counts as another day.
            values[count] = center
            expected = compute_median(values, count + 1)
        else:
            expected = min(latest_low, center) if statistic == LOW else max(latest_high, center)
        series.cached_bands[index, statistic] = expected

    week = WEEK_DAYS * slots_per_day
    latest = slot - week * -(-days_back // WEEK_DAYS)
    last_week = read_slot(series, slots_per_day, latest, MEAN)
    week_before = read_slot(series, slots_per_day, latest - week, MEAN)
    count = 0
    for day in range(1, WEEK_DAYS):
        values[count] = read_slot(series, slots_per_day, latest - day * slots_per_day, MEAN)
        count += not math.isnan(values[count])
    if count and not math.isnan(last_week + week_before):
        # Both weeks must differ the same way from the days between, so one incident has no effect.
        between = compute_median(values, count)
        weekly_offset = select_middle(0.0, last_week - between, week_before - between)
        for statistic in range(3):
            series.cached_bands[index, statistic] += weekly_offset


@detection_kernel
def predict_level(series: Row, parameters: Row, position: float) -> None:
    """Set the expected level, band and stretch at `position`, which is local time in slots.

    The level is interpolated between the two nearest slots, and the band covers both.
    """
    slot, bands = math.floor(position - 0.5), series.cached_bands
    if slot != series.cached_slot:
        for index in range(2):
            if index == 0 and slot == series.cached_slot + 1:
                for statistic in range(3):
                    bands[0, statistic] = bands[1, statistic]
            else:
                _compute_band(series, parameters, slot + index, index)
        series.cached_slot = slot
        series.band_low = min(bands[0, LOW], bands[1, LOW])
        series.band_high = max(bands[0, HIGH], bands[1, HIGH])
        series.has_profile = not math.isnan(bands[0, MEAN] + bands[1, MEAN])
        width = series.band_high - series.band_low if series.has_profile else math.nan
        series.band_widths[slot % parameters.slots_per_day] = width
    series.stretch = 1.0
    if series.has_profile:
        fraction = position - 0.5 - slot
        series.level = bands[0, MEAN] + fraction * (bands[1, MEAN] - bands[0, MEAN])
        # A band of twice the typical width or more shrinks anything inside it to a routine size.
        typical = max(NOISE_BAND_DEVIATIONS * series.mean_deviations[RESIDUAL], series.floor)
        typical = max(typical, 0.4 * (series.units[LOW, RESIDUAL] + series.units[HIGH, RESIDUAL]))
        if series.typical_width > typical:
            typical = series.typical_width
        stretch = 1.5 * (series.band_high - series.band_low) / typical - 1.25
        if stretch > 1 and typical > 0:
            series.stretch = stretch
    else:
        center = float(series.centers[VALUE])
        series.level = series.band_low = series.band_high = center if center == center else 0.0


@detection_kernel
def update_typical_width(series: Row, parameters: Row) -> None:
    count = 0
    for width in series.band_widths:
        if width == width:
            parameters.sorted_values[count] = width
            count += 1
    is_known = count >= min(parameters.slots_per_day, JOB_DAYS + 1)
    series.typical_width = compute_median(parameters.sorted_values, count) if is_known else math.nan


@detection_kernel
def learn_slot(series: Row, slots_per_day: int, slot: int, value: float) -> None:
    mean_length, extreme_length = MEAN_DAYS * slots_per_day, EXTREME_DAYS * slots_per_day
    if slot != series.newest_slot:
        for skipped in range(max(series.newest_slot + 1, slot - mean_length), slot):
            series.slot_means[skipped % mean_length] = math.nan
            series.slot_extremes[skipped % extreme_length, LOW] = math.nan
            series.slot_extremes[skipped % extreme_length, HIGH] = math.nan
        series.newest_slot, series.slot_fill = slot, 0
    series.slot_fill += 1
    index, extremes = slot % mean_length, series.slot_extremes[slot % extreme_length]
    if series.slot_fill == 1:
        series.slot_means[index] = extremes[LOW] = extremes[HIGH] = value
    else:
        series.slot_means[index] += (value - series.slot_means[index]) / series.slot_fill
        extremes[LOW], extremes[HIGH] = min(extremes[LOW], value), max(extremes[HIGH], value)


@detection_kernel
def shift_profile(series: Row, slots_per_day: int, end_slot: int, shift: float) -> None:
    """Add `shift` to all slots before `end_slot`."""
    mean_length, extreme_length = MEAN_DAYS * slots_per_day, EXTREME_DAYS * slots_per_day
    newest = series.newest_slot
    for slot in range(newest - mean_length + 1, min(end_slot, newest + 1)):
        series.slot_means[slot % mean_length] += shift
        if slot > newest - extreme_length:
            series.slot_extremes[slot % extreme_length, LOW] += shift
            series.slot_extremes[slot % extreme_length, HIGH] += shift
    series.cached_slot = NO_SLOT
