"""Renders a cause's values and expected band as a small PNG image."""

import asyncio
import io
from datetime import datetime, tzinfo
from importlib.util import find_spec

import structlog

from isolarm.api import Chart
from isolarm.api.message import STATUS_COLORS, Message
from isolarm.toolkit import charts
from isolarm.util.formatting import format_distinct_numbers, truncate_text
from isolarm.util.masking import to_printable

WIDTH, HEIGHT = 1280, 480
"""The canvas, in pixels. It is downsampled by `_SUPERSAMPLING` for antialiasing."""
_SUPERSAMPLING = 2
_LEFT, _TOP, _RIGHT, _BOTTOM = 152, 88, WIDTH - 40, HEIGHT - 64
_BAND_COLOR, _LINE_COLOR, _TEXT_COLOR, _GRID_COLOR = "#d5e5f6", "#27364b", "#5b6675", "#e6e9ee"


async def render_chart(message: Message, zone: tzinfo) -> bytes | None:
    """Return a PNG, or None if Pillow is missing or the chart has fewer than two values."""
    chart = message.chart
    if chart is None or find_spec("PIL") is None:
        return None
    if sum(point.has_value for point in charts.list_points(chart)) < 2:
        return None
    try:
        return await asyncio.to_thread(draw_png, chart, STATUS_COLORS[message.tone], zone)
    except Exception as error:  # a rendering error must not prevent delivery of the alert
        structlog.get_logger().warning("cannot draw the chart", error=repr(error))
        return None


def draw_png(chart: Chart, marker_color: str, zone: tzinfo) -> bytes:
    """Return `chart` as a PNG, with its latest value marked in `marker_color`."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    canvas = ImageDraw.Draw(image)
    font, title_font = ImageFont.load_default(30), ImageFont.load_default(36)
    points = charts.list_points(chart)
    start, end = min(chart.times), max(chart.times)
    low, high = charts.compute_value_range(points)
    to_x = charts.create_scale((start, end), (_LEFT, _RIGHT))
    to_y = charts.create_scale((low, high), (_BOTTOM, _TOP))

    ticks = [low, (low + high) / 2, high]
    for y, label in zip(map(to_y, ticks), format_distinct_numbers(ticks), strict=True):
        canvas.line([(_LEFT, y), (_RIGHT, y)], _GRID_COLOR, 2)
        canvas.text((_LEFT - 16, y), label, _TEXT_COLOR, font, "rm")
    for polygon in charts.build_band_polygons(points, to_x, to_y):
        canvas.polygon(polygon, _BAND_COLOR)
    for polyline in charts.build_polylines(points, to_x, to_y):
        canvas.line(polyline, _LINE_COLOR, 4, joint="curve")
    *earlier_points, latest = (point for point in points if point.has_value)
    for point in earlier_points:
        radius, color = (6, STATUS_COLORS["warning"]) if point.is_outlier else (2, _LINE_COLOR)
        canvas.circle((to_x(point.time), to_y(point.value)), radius, color)
    canvas.circle((to_x(latest.time), to_y(latest.value)), 10, marker_color)

    title = truncate_text(to_printable(chart.metric), 40)
    canvas.text((_LEFT, 40), title, _LINE_COLOR, title_font, "lm")
    if any(point.has_band for point in points):
        canvas.rectangle((_RIGHT - 132, 26, _RIGHT - 92, 54), _BAND_COLOR)
        canvas.text((_RIGHT, 40), "usual", _TEXT_COLOR, font, "rm")
    time_format = "%b %d %H:%M" if end - start > 600 else "%H:%M:%S"
    for x, time, suffix, anchor in ((_LEFT, start, "", "lm"), (_RIGHT, end, " %Z", "rm")):
        label = datetime.fromtimestamp(time, zone).strftime(time_format + suffix)
        canvas.text((x, HEIGHT - 28), label, _TEXT_COLOR, font, anchor)

    png = io.BytesIO()
    downsampled = image.reduce(_SUPERSAMPLING).quantize(48, Image.Quantize.MAXCOVERAGE)
    downsampled.save(png, "PNG", optimize=True)
    return png.getvalue()
