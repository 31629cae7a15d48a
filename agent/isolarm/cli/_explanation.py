"""Formats an incident's explanation and charts for the terminal."""

import bisect
from collections.abc import Iterator
from datetime import tzinfo
from typing import Any

import click
import msgspec
import tzlocal

from isolarm.api import Alert, Chart
from isolarm.api.message import describe_cause, describe_path_length, get_display_status
from isolarm.cli._terminal import sanitize_text, style_status
from isolarm.toolkit import charts
from isolarm.util.durations import format_duration
from isolarm.util.formatting import (
    format_count,
    format_distinct_numbers,
    format_number,
    format_stream_name,
)
from isolarm.web.formatting import describe_trigger

FIRST_CHART_HEIGHT, OTHER_CHART_HEIGHT = 9, 5
MIN_CHART_WIDTH, MAX_CHART_WIDTH = 20, 96
VOTE_BAR_WIDTH = 24


def format_explanation(incident: dict[str, Any], terminal_width: int) -> str:
    alert, zone = msgspec.convert(incident["alert"], Alert), tzlocal.get_localzone()
    sections = [
        _format_heading(alert, incident, zone),
        *_format_causes(alert, terminal_width, zone),
        _format_path_length(alert),
        _format_votes(alert),
        _format_section("Lines from the log", [f"│ {line}" for line in alert.evidence]),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def draw_chart(chart: Chart, width: int, height: int, zone: tzinfo, severity: str) -> list[str]:
    """Return lines that show the values of `chart` as dots over its shaded expected band."""
    points = charts.list_points(chart)
    low, high = charts.compute_value_range(points)
    labels = format_distinct_numbers([high, (high + low) / 2, low])
    label_width = max(map(len, labels))
    width = min(max(width - label_width - 4, MIN_CHART_WIDTH), MAX_CHART_WIDTH)
    start, end = min(chart.times), max(chart.times)
    to_column = charts.create_scale((start, end), (0, width - 1), digits=0)
    to_row = charts.create_scale((high, low), (0, height - 1), digits=0)

    grid = [[" "] * width for _ in range(height)]
    previous_row = None
    for column, point in enumerate(_resample_points(points, to_column, width)):
        if point.has_band:
            for row in range(int(to_row(point.high)), int(to_row(point.low)) + 1):
                grid[row][column] = click.style("░", dim=True)
        value_row = int(to_row(point.value)) if point.has_value else None
        if value_row is not None:
            top, bottom = sorted((value_row, value_row if previous_row is None else previous_row))
            for row in range(top + 1, bottom):
                grid[row][column] = "│"
            grid[value_row][column] = style_status("●", severity) if point.is_outlier else "•"
        previous_row = value_row
    row_labels = dict(zip((0, height // 2, height - 1), labels, strict=True))
    lines = [
        f"  {row_labels.get(row, ''):>{label_width}} {'┤' if row in row_labels else '│'}"
        + "".join(cells)
        for row, cells in enumerate(grid)
    ]
    ticks = charts.compute_time_ticks(start, end, zone) if end > start else []
    axis = _draw_time_axis([(int(to_column(time)), text) for time, text in ticks], width)
    return lines + [" " * (label_width + 3) + line for line in axis]


def _resample_points(
    points: list[charts.ChartPoint], to_column: charts.Scale, width: int
) -> Iterator[charts.ChartPoint]:
    """Yield one point per column: the farthest outside its band, so that spikes stay visible."""
    columns = [to_column(point.time) for point in points]
    for column in range(width):
        end = max(bisect.bisect_right(columns, column), 1)
        start = min(bisect.bisect_left(columns, column), end - 1)
        yield max(points[start:end], key=_rank_point)


def _rank_point(point: charts.ChartPoint) -> tuple[bool, bool, float]:
    distance = max(point.low - point.value, point.value - point.high) if point.is_outlier else 0.0
    return point.has_value, point.has_value and point.has_band, distance


def _draw_time_axis(ticks: list[tuple[int, str]], width: int) -> list[str]:
    """Return the axis and label lines for (column, label) `ticks`, omitting labels that overlap."""
    axis, labels = ["─"] * width, ""
    for column, text in ticks:
        start = column + 1 - len(text) // 2
        if len(labels) <= start <= width - len(text):
            axis[column], labels = "┬", f"{labels.ljust(start)}{text} "
    return ["└" + "".join(axis), labels.rstrip()]


def _format_heading(alert: Alert, incident: dict[str, Any], zone: tzinfo) -> list[str]:
    state = "still open"
    if alert.ended_at:
        duration = format_duration((alert.ended_at - alert.started_at).total_seconds())
        state = f"{alert.resolution or 'ended'} after {duration}"
    start = f"{alert.started_at.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"
    note = f': "{incident["note"]}"' if incident["note"] else "."
    lines = [
        alert.summary,
        f"Incident {alert.id} began {start}; {state}.",
        alert.note and f'Noted on a similar incident: "{alert.note}"',
        incident["not_sent"] and f"Not sent: {incident['not_sent']}.",
        incident["verdict"] and f"Marked {incident['verdict']}{note}",
    ]
    status = get_display_status(alert)
    title = sanitize_text(f"{status.upper()} {format_stream_name(alert.source, alert.labels)}")
    return [style_status(title, status), *map(sanitize_text, filter(None, lines))]


def _format_causes(alert: Alert, terminal_width: int, zone: tzinfo) -> Iterator[list[str]]:
    charts_by_metric = {chart.metric: chart for chart in alert.charts}
    for index, cause in enumerate(alert.causes):
        contribution = f"  ({cause.share:.0%} of the score)" if len(alert.causes) > 1 else ""
        lines = [click.style(sanitize_text(describe_cause(cause)), bold=True) + contribution]
        if chart := charts_by_metric.get(cause.metric):
            height = FIRST_CHART_HEIGHT if index == 0 else OTHER_CHART_HEIGHT
            lines += draw_chart(chart, terminal_width, height, zone, alert.severity)
            if index == 0:
                lines.append(click.style("  ░ expected  • inside it  ● outside it", dim=True))
        yield lines


def _format_path_length(alert: Alert) -> list[str]:
    path = alert.path_length
    if path is None:
        return []
    lines = [describe_path_length(path)]
    if alert.cuts:
        lines.append("The quickest tree split it off by:")
    for split in alert.cuts:
        condition = f"{split.metric} {split.view} {split.side} {format_number(split.threshold)}"
        remaining = format_count(split.remaining, "normal window")
        lines.append(f"  {condition}, which leaves {remaining}")
    return _format_section("Path length", lines)


def _format_votes(alert: Alert) -> list[str]:
    if not alert.votes:
        return []
    votes = alert.votes | {"score": alert.score or 0.0}
    max_vote, name_width = max(*votes.values(), 1), max(map(len, votes))
    lines = [
        f"{name:<{name_width}} {vote:5.1f} {'■' * round(VOTE_BAR_WIDTH * vote / max_vote)}"
        for name, vote in votes.items()
    ]
    lines.append(describe_trigger(alert.trigger, alert.threshold))
    return _format_section("Votes (3 is one window in a thousand)", lines)


def _format_section(title: str, lines: list[str]) -> list[str]:
    """Return `title` and the indented `lines`, or an empty list if `lines` is empty."""
    indented = [f"  {sanitize_text(line)}" for line in lines]
    return [click.style(title, bold=True), *indented] if lines else []
