"""SVG chart layout. Coordinates are percentages, so a chart resizes without scaling its text."""

import itertools
from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import NamedTuple

import numpy as np

from isolarm.api import Alert, Chart, PathLength
from isolarm.toolkit import charts
from isolarm.util.formatting import format_distinct_numbers, format_number

_PERCENT_RANGE = (0, 100)
_HISTOGRAM_BINS = 12


class Tick(NamedTuple):
    position: float
    text: str


class Marker(NamedTuple):
    x: float
    y: float


class Bar(NamedTuple):
    start: float
    width: float
    height: float


class Plot(NamedTuple):
    """A metric's values over its expected band. `line` and `band` are SVG path data."""

    line: str
    band: str
    outliers: list[Marker]
    tooltips: Iterator[tuple[Bar, str]]
    """The hover area and text of each window, computed lazily."""
    incident: Bar
    value_ticks: list[Tick]
    time_ticks: list[Tick]


class Histogram(NamedTuple):
    """The path lengths of normal windows, with the position of the anomalous window's."""

    bars: list[Bar]
    window_position: float
    typical_position: float
    ticks: list[Tick]


def build_plot(chart: Chart, alert: Alert, zone: tzinfo, max_intervals: int = 4) -> Plot:
    points = charts.list_points(chart)
    time_pairs = list(itertools.pairwise(chart.times))
    step = min((later - earlier for earlier, later in time_pairs if later > earlier), default=1.0)
    start, end = min(chart.times) - step / 2, max(chart.times) + step / 2
    ticks = charts.compute_value_ticks(*charts.compute_value_range(points), max_intervals)
    to_x = charts.create_scale((start, end), _PERCENT_RANGE)
    to_y = charts.create_scale((ticks[-1], ticks[0]), _PERCENT_RANGE)
    incident_start = to_x(alert.started_at.timestamp() - step / 2)
    incident_end = to_x(alert.ended_at.timestamp() - step / 2) if alert.ended_at else 100.0
    edges = [0.0, *(to_x(sum(pair) / 2) for pair in time_pairs), 100.0]
    time_ticks = charts.compute_time_ticks(start, end, zone)
    return Plot(
        # "h0" makes a polyline of one point visible.
        line=_format_path(charts.build_polylines(points, to_x, to_y), "h0"),
        band=_format_path(charts.build_band_polygons(points, to_x, to_y), "z"),
        outliers=[Marker(to_x(p.time), to_y(p.value)) for p in points if p.is_outlier],
        tooltips=(
            (_create_bar(left, right), _format_tooltip(point, zone))
            for point, (left, right) in zip(points, itertools.pairwise(edges), strict=True)
        ),
        incident=_create_bar(incident_start, incident_end),
        value_ticks=list(map(Tick, map(to_y, ticks), format_distinct_numbers(ticks))),
        time_ticks=[Tick(to_x(time), text) for time, text in time_ticks],
    )


def build_histogram(path: PathLength) -> Histogram:
    ticks = charts.compute_value_ticks(0, max(path.mean, path.typical, *path.normal, 1) * 1.02, 6)
    to_x = charts.create_scale((0, ticks[-1]), _PERCENT_RANGE)
    bars = []
    if quantiles := path.normal:
        margin = max(ticks[-1] / 8 - (quantiles[-1] - quantiles[0]), 1e-6) / 2
        edges = np.linspace(quantiles[0] - margin, quantiles[-1] + margin, _HISTOGRAM_BINS + 1)
        fractions = np.diff(np.interp(edges, quantiles, np.linspace(0, 1, len(quantiles))))
        heights = (100 * fractions / (fractions.max() or 1)).round(1).tolist()
        positions = list(map(to_x, edges.tolist()))
        bars = list(map(_create_bar, positions, positions[1:], heights))
    tick_marks = [Tick(to_x(tick), f"{tick:g}") for tick in ticks]
    return Histogram(bars, to_x(path.mean), to_x(path.typical), tick_marks)


def _create_bar(left: float, right: float, height: float = 100) -> Bar:
    return Bar(left, round(max(right - left, 0), 2), height)


def _format_path(polylines: list[charts.Polyline], terminator: str) -> str:
    subpaths = (" ".join(f"{x:g},{y:g}" for x, y in polyline) for polyline in polylines)
    return "".join(f"M{subpath}{terminator}" for subpath in subpaths)


def _format_tooltip(point: charts.ChartPoint, zone: tzinfo) -> str:
    value = format_number(point.value, 4) if point.has_value else "missing"
    text = f"{datetime.fromtimestamp(point.time, zone):%b %d %H:%M:%S}: {value}"
    if point.has_band:
        text += f", usually {format_number(point.low, 4)} to {format_number(point.high, 4)}"
    return text
