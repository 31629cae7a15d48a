"""A stream's reference rows, on which detector plugins are fitted, and its correlated metrics."""

import math

from isolarm.api import Ints
from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import detection_kernel
from isolarm.engine.detection.kernel.baseline import reset_view
from isolarm.engine.detection.kernel.layout import (
    CORRELATION,
    MEAN_4,
    PEAK_ROWS,
    QUANTIZATION,
    SAMPLE_ROWS,
    VIEW_COUNT,
    Row,
    Rows,
)

_PAIRING_WINDOWS = 256
_HASH_MODULUS = 2**31 - 1


@detection_kernel
def _store_row(all_series: Rows, indices: Ints, row: int) -> None:
    for index in indices:
        series = all_series[index]
        for view in range(VIEW_COUNT):
            ratio = series.ratios[view]
            size = min(QUANTIZATION * math.log(1.0 + abs(ratio)) + 0.5, 127.0)
            series.reference_rows[row, view] = int(size if ratio > 0 else -size)
        if row < SAMPLE_ROWS:
            series.sample_means[row] = series.views[MEAN_4] if series.has_value else math.nan


@detection_kernel
def learn_reference(
    stream: Row, all_series: Rows, indices: Ints, parameters: Row, size: float
) -> None:
    """Offer a normal window to the reservoir sample, and to the peak of its block by `size`."""
    row = count = stream.sample_count
    stream.sample_count += 1
    if count >= SAMPLE_ROWS:
        draw = (count * 48271 + stream.seed) % _HASH_MODULUS
        draw = (draw * draw + count) % _HASH_MODULUS * 16807 % _HASH_MODULUS
        row = draw % min(count + 1, max(7 * parameters.windows_per_day, 4 * SAMPLE_ROWS))
    if row < SAMPLE_ROWS:
        _store_row(all_series, indices, row)

    if stream.peak_fill == 0 or size > stream.peak_size:
        stream.peak_size = size
        _store_row(all_series, indices, SAMPLE_ROWS + stream.peak_count % PEAK_ROWS)
    stream.peak_fill += 1
    if stream.peak_fill >= stream.peak_length:
        stream.peak_count += 1
        stream.peak_fill = 0
        max_length = max(parameters.windows_per_day // 4, 16)
        stream.peak_length = min(max(count // (2 * PEAK_ROWS), 1), max_length)

    is_power_of_two = count & (count - 1) == 0
    is_due = count % _PAIRING_WINDOWS == 0 and (is_power_of_two or count % 2048 == 0)
    if count and is_due:
        for column in range(len(indices)):
            _select_partner(all_series, indices, column)


@detection_kernel
def _fit_line(series: Row, other: Row) -> tuple[float, float, float]:
    """Return the correlation, slope and intercept of `series` on `other`, over the sample."""
    count, x_sum, y_sum, xx_sum, xy_sum, yy_sum = 0, 0.0, 0.0, 0.0, 0.0, 0.0
    for row in range(SAMPLE_ROWS):
        x, y = float(other.sample_means[row]) + 0.0, float(series.sample_means[row]) + 0.0
        if x == x and y == y:
            count += 1
            x_sum, y_sum = x_sum + x, y_sum + y
            xx_sum, xy_sum, yy_sum = xx_sum + x * x, xy_sum + x * y, yy_sum + y * y
    x_variance, y_variance = xx_sum - x_sum * x_sum / count, yy_sum - y_sum * y_sum / count
    if count < SAMPLE_ROWS // 2 or not min(x_variance / xx_sum, y_variance / yy_sum) > 1e-6:
        return 0.0, 0.0, 0.0
    covariance = xy_sum - x_sum * y_sum / count
    slope = covariance / x_variance
    correlation = abs(covariance) / math.sqrt(x_variance * y_variance)
    return correlation, slope, (y_sum - slope * x_sum) / count


@detection_kernel
def _select_partner(all_series: Rows, indices: Ints, column: int) -> None:
    """Refit the line to the current partner, or find another if their correlation is gone."""
    series = all_series[indices[column]]
    if series.value_count < SAMPLE_ROWS:
        return
    partner, best = series.partner, tuning.MIN_CORRELATION
    if partner:
        line = _fit_line(series, all_series[indices[partner - 1]])
        if line[0] >= best**3:
            series.partner_slope, series.partner_intercept = line[1], line[2]
            return
    series.partner = 0
    for other in range(len(indices)):
        if other != column and all_series[indices[other]].value_count >= SAMPLE_ROWS:
            line = _fit_line(series, all_series[indices[other]])
            if line[0] > best:
                best, series.partner_slope, series.partner_intercept = line
                series.partner = other + 1
    reset_view(series, CORRELATION)
