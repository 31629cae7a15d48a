"""Chart geometry shared by the SVG, terminal and PNG renderers."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from isolarm.api import Chart

Scale = Callable[[float], float]
"""Maps a time or a value to a coordinate."""
Polyline = list[tuple[float, float]]

_DAY_SECONDS = 86400
_TIME_TICK_INTERVALS = [
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)),
    *(_DAY_SECONDS * days for days in (1, 2, 7, 14, 28, 91, 364)),
]
_MAX_TIME_TICKS = 5
_MAX_MAGNITUDE = 1e300
"""Values are clamped to this magnitude, so that the difference of any two is finite."""


class ChartPoint(NamedTuple):
    """One window of a chart. A missing value or bound is NaN."""

    time: float
    value: float
    low: float
    high: float

    @property
    def has_value(self) -> bool:
        return math.isfinite(self.value)

    @property
    def has_band(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def is_outlier(self) -> bool:
        """Whether the value is outside the expected band."""
        return self.has_value and self.has_band and not self.low <= self.value <= self.high


def list_points(chart: Chart) -> list[ChartPoint]:
    columns = (
        [math.nan if number is None else number for number in column]
        for column in (chart.values, chart.low, chart.high)
    )
    return list(map(ChartPoint, chart.times, *columns))


def compute_value_range(points: Iterable[ChartPoint]) -> tuple[float, float]:
    """Return the minimum and maximum of all values and bounds, widened if they are equal."""
    numbers = [number for point in points for number in point[1:] if math.isfinite(number)]
    low, high = _clamp_value(min(numbers, default=0.0)), _clamp_value(max(numbers, default=0.0))
    is_constant = high - low <= max(abs(low) * 1e-13, 1e-300)
    margin = max(abs(low) * 1e-3, 1.0) if is_constant else 0.0
    return low - margin, high + margin


def create_scale(
    domain: tuple[float, float], output_range: tuple[float, float], digits: int = 2
) -> Scale:
    """Return the linear map of `domain` to `output_range`, clamped and rounded to `digits`."""
    (start, end), (output_start, output_end) = domain, output_range

    def scale_value(value: float) -> float:
        fraction = min(max((_clamp_value(value) - start) / (end - start or 1), 0), 1)
        return round(output_start + fraction * (output_end - output_start), digits)

    return scale_value


def build_polylines(points: Sequence[ChartPoint], to_x: Scale, to_y: Scale) -> list[Polyline]:
    """Return one polyline for each run of `points` that have a value."""
    return [
        [(to_x(point.time), to_y(point.value)) for point in run]
        for has_value, run in itertools.groupby(points, lambda point: point.has_value)
        if has_value
    ]


def build_band_polygons(points: Sequence[ChartPoint], to_x: Scale, to_y: Scale) -> list[Polyline]:
    """Return the outline of the expected band for each run of `points` that have one."""
    groups = itertools.groupby(points, lambda point: point.has_band)
    return [
        [(to_x(point.time), to_y(point.high)) for point in run]
        + [(to_x(point.time), to_y(point.low)) for point in reversed(run)]
        for run in (list(group) for has_band, group in groups if has_band)
    ]


def compute_value_ticks(low: float, high: float, max_intervals: int) -> list[float]:
    """Return evenly spaced round numbers that cover `low` to `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / max_intervals))
    intervals = (power * factor for factor in (1, 2, 2.5, 5, 10, 20))
    step = next(interval for interval in intervals if interval * max_intervals >= high - low)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def compute_time_ticks(start: float, end: float, zone: tzinfo) -> list[tuple[float, str]]:
    """Return (time, label) pairs at round local times, omitting the outer 5% at each end."""
    span = end - start
    step = next((step for step in _TIME_TICK_INTERVALS if span / step <= _MAX_TIME_TICKS), span / 4)
    utc_offset = datetime.fromtimestamp(start, zone).utcoffset()
    first_tick = start - (start + (utc_offset.total_seconds() if utc_offset else 0)) % step
    time_format = "%H:%M:%S" if step < 60 else "%H:%M" if step < _DAY_SECONDS else "%b %d"
    times = (first_tick + step * index for index in range(_MAX_TIME_TICKS + 2))
    return [
        (time, f"{datetime.fromtimestamp(time, zone):{time_format}}")
        for time in times
        if start + span / 20 <= time <= end - span / 20
    ]


def _clamp_value(value: float) -> float:
    return min(max(value, -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
