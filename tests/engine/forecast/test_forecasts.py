"""Forecast incidents, through the scorer."""

import numpy as np
import pytest

from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.forecast.bounds import list_bounds
from support.scenarios import (
    DAY,
    HOUR,
    MONDAY,
    MemoryBackend,
    create_batch,
    create_detection,
    generate_noise,
    run_detection,
    score_batches,
    slice_batch,
)

DISK = "disk_used_percent"


def generate_values(days, function, step=60, deviation=0.1):
    times = np.arange(0, days * DAY, step)
    return function(times) + generate_noise(len(times), mean=0, deviation=deviation)


def generate_fill(fill_hours, step=60):
    """Return two days at 40, a steady rise to 100, and two hours at 100."""
    knots = [2 * DAY, 2 * DAY + fill_hours * HOUR]
    days = 2 + (fill_hours + 2) / 24
    return np.minimum(generate_values(days, lambda t: np.interp(t, knots, [40, 101]), step), 100)


def filter_forecasts(alerts):
    return [alert for alert in alerts if alert.trigger == "forecast"]


@pytest.mark.parametrize(
    ("fill_hours", "step", "summary"),
    [(12, 60, "6h"), (4, 10, "2h"), (120, 300, "1d"), (240, 3600, "1d")],
)
def test_filling_disk_warns_with_the_time_left_and_then_escalates(fill_hours, step, summary):
    alerts = run_detection({DISK: generate_fill(fill_hours, step)}, step)
    opened, escalated = filter_forecasts(alerts)
    full_at = MONDAY + 2 * DAY + fill_hours * HOUR * 60 / 61
    assert opened.summary == f"{DISK} reaches 100 in about {summary}"
    assert [(alert.id, alert.event, alert.severity) for alert in (opened, escalated)] == [
        (opened.id, "opened", "warning"),
        (opened.id, "escalated", "critical"),
    ]
    predicted = opened.measured_at.timestamp() + opened.findings[0].time_left
    assert predicted == pytest.approx(full_at, abs=max(2 * step, 0.02 * fill_hours * HOUR))
    assert opened.charts[0].values[-1] == pytest.approx(opened.causes[0].value, abs=0.5)


def test_cleanup_resolves_and_a_full_disk_does_not_hide_the_next_one():
    alerts = filter_forecasts(run_detection({DISK: np.tile(generate_fill(12), 2)}))
    assert [alert.event for alert in alerts] == [
        "opened",
        "escalated",
        "resolved",
        "opened",
        "escalated",
    ]
    assert alerts[3].summary == alerts[0].summary


def test_leak_under_a_garbage_collection_sawtooth_is_forecast():
    values = generate_values(4, lambda t: 20 + 12 * t / DAY + 30 * (t % 600) / 600)
    [alert] = filter_forecasts(run_detection({"memory_used_percent": values}))
    assert alert.summary == "memory_used_percent reaches 100 in about 1d"


@pytest.mark.parametrize(
    "function",
    [
        lambda t: 20 + 75 * (t % 1200) / 1200,
        lambda t: 20 + 72 * (t % (6 * HOUR)) / (6 * HOUR),
        lambda t: 40 + 50 * (t % DAY) / DAY,
        lambda t: 40 + 50 * (t % (7 * DAY)) / (7 * DAY),
        lambda t: 65 - 28 * np.cos(2 * np.pi * t / DAY),
        lambda t: 98 + 0 * t,
        lambda t: 50 + 45 * (t > 3 * DAY),
    ],
    ids=["collection", "6 hours", "daily", "weekly", "daily cycle", "near the bound", "step"],
)
def test_sawtooth_cycle_noise_and_step_stay_quiet(function):
    values = generate_values(15, function, 300, deviation=0.5)
    assert filter_forecasts(run_detection({DISK: values}, 300)) == []


def test_lower_limit_is_a_bound_and_caps_the_severity():
    metrics = {"credit": {"limits": {"min": 500, "severity": "warning"}}}
    alerts = run_detection({"credit": 1500 - 10 * generate_fill(12)}, metrics=metrics)
    [alert] = filter_forecasts(alerts)
    assert (alert.summary, alert.severity) == ("credit reaches 500 in about 6h", "warning")
    assert alert.findings[0].slope == pytest.approx(-610 / (12 * HOUR), rel=0.05)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("mem.used_percent{host=a}", {}, [(1, 100)]),
        ("DiskSpaceUsedPct", {}, [(1, 100)]),
        ("mem_available_percent", {}, [(-1, 0)]),
        ("disk_io_time_percent", {}, []),
        ("cpu_percent{mount=disk}", {}, []),
        ("disk_used_bytes", {}, []),
        (DISK, {"limits": {"max": 90, "min": 1}}, [(1, 90), (-1, 1)]),
        (DISK, {"forecast": False}, []),
        (DISK, {"ignore": True}, []),
    ],
)
def test_bounds_come_from_limits_and_names(name, options, expected):
    bounds = list_bounds(name, DetectSettings(metrics={"*": options}))
    assert [(bound.sign, bound.value) for bound in bounds] == expected


def test_alerts_do_not_depend_on_batches_restarts_or_other_streams():
    fill = np.tile(generate_fill(12, 120), 2)
    batches = [
        create_batch(
            {"load": generate_noise(len(fill)), DISK: np.roll(fill, shift)}, 120, None, labels
        )
        for shift, labels in ((0, (("host", "a"),)), (77, (("host", "b"),)))
    ]
    expected = [
        filter_forecasts(score_batches(create_detection(120), [batch])) for batch in batches
    ]
    backend, alerts = MemoryBackend(), []
    edges = np.sort(np.random.default_rng(0).integers(len(fill), size=12)).tolist()
    for start, stop in zip([0, *edges], [*edges, None], strict=True):
        parts = [slice_batch(batch, slice(start, stop)) for batch in batches]
        alerts += score_batches(create_detection(120, state=backend.restart()), parts)
    for batch, stream_alerts in zip(batches, expected, strict=True):
        labels = dict(batch.labels)
        assert [item for item in filter_forecasts(alerts) if item.labels == labels] == stream_alerts
        assert len(stream_alerts) >= 4


@pytest.mark.parametrize(
    "resolution", ["the new normal", "the metric has gone", "its bound was removed"]
)
def test_open_forecast_resolves_on_request(resolution):
    backend, batch = MemoryBackend(), create_batch({DISK: generate_fill(12)[: 56 * 60]})
    [opened] = filter_forecasts(score_batches(create_detection(state=backend.state), [batch]))
    metrics = {DISK: {"forecast": resolution != "its bound was removed"}}
    detection = create_detection(state=backend.restart(), metrics=metrics)
    assert filter_forecasts(detection.list_open_incidents()) == [opened]
    if resolution == "the new normal":
        alerts = detection.accept_incident(opened)
    elif resolution == "the metric has gone":
        alerts = detection.remove_stream(())
    else:
        alerts = score_batches(detection, [], batch.starts[-1] + 60)
    assert [(item.id, item.resolution) for item in filter_forecasts(alerts)] == [
        (opened.id, resolution)
    ]
    assert filter_forecasts(create_detection(state=backend.restart()).list_open_incidents()) == []
