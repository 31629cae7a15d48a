import math
import re
from datetime import UTC
from zoneinfo import ZoneInfo

import click
import pytest

from isolarm.api import Chart, PathLength
from isolarm.cli._explanation import draw_chart
from isolarm.toolkit.charts import compute_time_ticks
from isolarm.web.charts import build_histogram, build_plot
from isolarm_plugins.sinks._chart_image import draw_png
from support.alerts import NOON, make_firing_alert


def make_chart(values, low=80.0, high=140.0):
    times = [NOON + 60 * (index + 1 - len(values)) for index in range(len(values))]
    return Chart("m", times, values, [low] * len(values), [high] * len(values))


EDGE_CASES = {
    "one window": make_chart([5.0]),
    "flat": make_chart([0.0] * 9, 0.0, 0.0),
    "all missing": make_chart([None] * 9, None, None),
    "not finite": make_chart([1.0, math.inf, math.nan, 2.0], -math.inf),
    "no band": make_chart([1.0, None, 3.0], None, None),
    "huge": make_chart([-1.7e308, 1.7e308]),
    "huge and flat": make_chart([1.7e308] * 2, 1.7e308, 1.7e308),
    "tiny": make_chart([5e-324, 0.0], 0.0, 0.0),
    "small change on a large offset": make_chart([1e12 + 1, 1e12 + 2], 1e12, 1e12 + 1.5),
    "clock set back": Chart("m", [NOON, NOON + 60, NOON - 600], *[[1.0, 2.0, 3.0]] * 3),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_chart_stays_in_bounds_with_distinct_labels(name):
    layout = build_plot(EDGE_CASES[name], make_firing_alert(), UTC)
    numbers = [float(text) for text in re.findall(r"[^M,hz ]+", layout.line + layout.band)]
    assert all(math.isfinite(number) and 0 <= number <= 100 for number in numbers)
    labels = [tick.text for tick in layout.value_ticks]
    assert len(set(labels)) == len(labels) >= 2
    assert (
        max(
            len(click.unstyle(line)) for line in draw_chart(EDGE_CASES[name], 60, 5, UTC, "warning")
        )
        <= 60
    )
    if sum(value is not None for value in EDGE_CASES[name].values) >= 2:
        assert draw_png(EDGE_CASES[name], "red", UTC).startswith(b"\x89PNG")


def test_gap_splits_line_and_outlier_is_marked():
    layout = build_plot(make_chart([100.0, 110.0, None, 105.0, 400.0]), make_firing_alert(), UTC)
    assert layout.line.count("M") == 2
    assert layout.outliers == [
        (90.0, next(tick.position for tick in layout.value_ticks if tick.text == "400"))
    ]


def test_narrow_terminal_keeps_single_window_spike():
    for position in range(0, 200, 13):
        values = [100.0] * 200
        values[position] = 900.0
        assert "●" in draw_chart(make_chart(values), 30, 5, UTC, "warning")[0]


def test_time_ticks_are_round_in_local_time():
    ticks = compute_time_ticks(NOON, NOON + 4 * 3600, ZoneInfo("Asia/Kathmandu"))
    assert [text for _, text in ticks] == ["18:00", "19:00", "20:00", "21:00"]


@pytest.mark.parametrize("normal", [[8.0] * 21, [6 + n / 4 for n in range(21)]])
def test_short_path_is_left_of_histogram_bars(normal):
    layout = build_histogram(PathLength(3.0, 8.0, normal))
    assert layout.window_position < layout.bars[0].start
    assert max(bar.height for bar in layout.bars) == 100
