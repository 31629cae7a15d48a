"""Each kind of anomaly opens one incident, on default settings."""

import numpy as np
import pytest

from isolarm.api import Series
from support.scenarios import (
    DAY,
    HOUR,
    MONDAY,
    WEEK,
    filter_opened,
    filter_resolved,
    generate_noise,
    list_start_rows,
    run_detection,
)

pytestmark = pytest.mark.parametrize("seed", range(2))


def generate_office_hours(days, step, seed, weekends=False):
    times = step * np.arange(days * DAY // step)
    hours = times % DAY / HOUR
    busy = np.clip(np.minimum(hours - 7, 20 - hours) / 2, 0, 1)
    if weekends:
        busy *= times % WEEK < 5 * DAY
    return times, generate_noise(len(times), seed, 20, 2) + 60 * busy


def list_start_rows_after(day, alerts, step):
    return [row for row in list_start_rows(alerts, step) if row * step >= day * DAY]


def test_spike_opens_immediately_and_resolves(seed):
    values = generate_noise(3000, seed)
    values[2500] = 160
    alerts = run_detection({"latency_ms": values})
    assert list_start_rows(alerts) == [2500]
    [end] = filter_resolved(alerts)
    assert end.resolution == "back to normal"
    assert end.ended_at.timestamp() <= MONDAY + 2520 * 60


@pytest.mark.parametrize("width", [10, 100])
def test_one_metric_among_many_is_found_and_named(seed, width):
    columns = {f"m{index}": generate_noise(1500, [seed, index]) for index in range(width)}
    columns["m7"][1400:1403] += 60
    alerts = run_detection(columns)
    assert list_start_rows(alerts) in ([1400], [1401])
    assert alerts[0].causes[0].metric == "m7"


@pytest.mark.parametrize("step", [10, 300, 3600])
def test_daytime_level_at_night_is_detected(seed, step):
    times, values = generate_office_hours(9, step, seed)
    night = (times >= 8 * DAY + 2 * HOUR) & (times < 8 * DAY + 4 * HOUR)
    values[night] += 55
    alerts = run_detection({"requests": values}, step)
    [row] = list_start_rows_after(3, alerts, step)
    assert night[row]
    assert "at this hour" in filter_opened(alerts)[-1].summary


@pytest.mark.parametrize("step", [60, 3600])
def test_weekday_level_on_sunday_is_detected(seed, step):
    times, values = generate_office_hours(28, step, seed, weekends=True)
    sunday = times >= 27 * DAY
    values[sunday] = generate_office_hours(28, step, seed)[1][sunday]
    [row] = list_start_rows_after(16, run_detection({"requests": values}, step), step)
    assert sunday[row]


def test_seasonality_follows_local_time_across_daylight_saving(seed):
    step = 300
    starts = MONDAY + 77 * DAY + step * np.arange(18 * DAY // step)
    clocks_go_forward = MONDAY + 90 * DAY + HOUR
    hours = (starts + HOUR * (starts >= clocks_go_forward)) % DAY / HOUR
    values = generate_noise(len(starts), seed, 20, 1) + 60 * np.clip(
        np.minimum(hours - 7, 20 - hours), 0, 1
    )
    assert not list_start_rows_after(
        85, run_detection({"requests": values}, step, starts, zone="Europe/Lisbon"), step
    )
    assert list_start_rows_after(
        90, run_detection({"requests": values}, step, starts, zone="UTC"), step
    )


@pytest.mark.parametrize(("step", "first_night"), [(10, 0), (60, 0), (300, 0), (300, 10)])
def test_nightly_job_raises_no_alert_from_fourth_night(seed, step, first_night):
    times = step * np.arange((first_night + 7) * DAY // step)
    late = np.random.default_rng(seed).uniform(0, 300, 20)[times // DAY]
    job = (np.abs(times % DAY - 2.2 * HOUR - late) < 1200) & (times >= first_night * DAY)
    irregular = np.abs(times - (first_night + 6.6) * DAY) < 1200
    columns = {
        name: generate_noise(len(times), [seed, index], 20, 2) + 70 * (job | irregular)
        for index, name in enumerate(["cpu", "disk", "network"])
    }
    [row] = list_start_rows_after(first_night + 3, run_detection(columns, step), step)
    assert irregular[row]


def test_slow_leak_is_one_incident(seed):
    values = generate_noise(8000, seed, 500, 5)
    values[5000:] += 0.03 * np.arange(3000)
    [row] = list_start_rows(
        run_detection({"memory": values, "cpu": generate_noise(8000, seed + 99)})
    )
    assert 5000 < row < 5800


def test_constant_value_is_detected(seed):
    values = generate_noise(4000, seed)
    values[3500:3700] = 101.5
    alerts = run_detection({"temperature": values, "load": generate_noise(4000, seed + 99)})
    [row] = list_start_rows(alerts)
    assert 3500 < row < 3560
    assert alerts[0].summary.startswith("temperature has been stuck at 102 for ")


def test_correlation_break_is_detected(seed):
    shared = generate_noise(4000, seed, 0, 10)
    requests, cpu = 100 + shared, 50 + shared / 2 + generate_noise(4000, seed + 99, 0, 0.7)
    cpu[3500:3600] = generate_noise(100, seed + 98, 50, 4)
    alerts = run_detection(
        {"requests": requests, "cpu": cpu, "other": generate_noise(4000, seed + 97)}
    )
    [row] = list_start_rows(alerts)
    assert 3500 <= row < 3600
    assert {cause.metric for cause in alerts[0].causes[:2]} == {"requests", "cpu"}


def test_flat_metric_alerts_only_when_it_jumps(seed):
    values = np.full(2000, 4.0 + seed)
    values[1500:1510] *= 1.5
    assert list_start_rows(run_detection({"workers": values})) == [1500]


def test_small_change_on_large_offset_is_detected(seed):
    values = 1e12 + generate_noise(2000, seed, 0, 1)
    values[1500] += 30
    assert list_start_rows(run_detection({"position": values})) == [1500]


def test_rare_count_alerts_on_burst_but_not_on_scattered_events(seed):
    failures = np.zeros(3000)
    failures[[500, 1500, 1507, 1520, 1522, 1540]] = 1
    failures[2500:2505] = 10
    lines = np.random.default_rng(seed).poisson(30, 3000) + failures
    columns = {Series("lines", kind="count"): lines, Series("failures", kind="count"): failures}
    assert list_start_rows(run_detection(columns)) == [2500]


@pytest.mark.parametrize(("rate", "within"), [(4, 40), (14, 5), (50, 2)])
def test_count_dropping_to_zero_is_detected(seed, rate, within):
    counts = np.random.default_rng(seed).poisson(rate, 2000)
    counts[1500:1600] = 0
    [row] = list_start_rows(run_detection({Series("lines", kind="count"): counts}))
    assert 1500 <= row < 1500 + within


def test_gross_anomaly_is_detected_with_any_plugin(seed):
    values = generate_noise(3000, seed)
    values[2500] = 500
    [alert] = filter_opened(run_detection({"x": values}, detectors=["iqr"]))
    assert list_start_rows([alert]) == [2500]
    assert alert.score >= alert.threshold


@pytest.mark.parametrize("step", [10, 60, 300])
def test_gross_anomaly_is_caught_from_the_hundredth_window(seed, step):
    values = generate_noise(150, seed)
    values[99] = 200
    assert list_start_rows(run_detection({"latency_ms": values}, step), step) == [99]


@pytest.mark.parametrize("shift", [25, 300])
def test_lasting_level_is_one_incident_and_then_the_new_normal(seed, shift):
    values = generate_noise(8000, seed)
    values[4000:] += shift
    alerts = run_detection({"latency_ms": values})
    alerts = [alert for alert in alerts if alert.detected_at.timestamp() > MONDAY + 4000 * 60]
    [row] = list_start_rows(alerts)
    assert row < 4010
    assert [alert.resolution for alert in filter_resolved(alerts)] == ["the new normal"]


@pytest.mark.parametrize("length", [1, 20, 200])
def test_past_incident_does_not_mask_its_repeat(seed, length):
    values = generate_noise(7000, seed)
    for start in (3000, 4700, 6000):
        values[start : start + length] += 80
    assert list_start_rows(run_detection({"latency_ms": values})) == pytest.approx(
        [3000, 4700, 6000], abs=1
    )


@pytest.mark.parametrize("second", [3030, 3065])
def test_other_metric_opens_separate_incident(seed, second):
    latency, errors = generate_noise(3500, seed), generate_noise(3500, seed + 99)
    latency[3000:3060] += 200
    errors[second : second + 10] += 80
    alerts = run_detection({"latency_ms": latency, "errors": errors})
    assert list_start_rows(alerts) == [3000, second]
    assert [alert.causes[0].metric for alert in filter_opened(alerts)] == ["latency_ms", "errors"]
    assert len(filter_resolved(alerts)) == 2


def test_flapping_is_one_incident(seed):
    values = generate_noise(4000, seed)
    for start in range(3000, 3400, 25):
        values[start : start + 4] += 80
    alerts = run_detection({"latency_ms": values})
    assert list_start_rows(alerts) == [3000]
    assert len(filter_resolved(alerts)) == 1


def test_missing_values_and_intermittent_metrics_raise_no_alert(seed):
    rng = np.random.default_rng(seed)
    steady, late, intermittent = (generate_noise(6000, [seed, index]) for index in range(3))
    steady[rng.random(6000) < 0.2] = np.nan
    steady[[1000, 1001]] = np.inf, -np.inf
    late[:3000] = np.nan
    intermittent[np.arange(6000) // 500 % 2 == 1] = np.nan
    steady[3010], late[5000] = 200, 200
    assert list_start_rows(
        run_detection({"steady": steady, "late": late, "fitful": intermittent})
    ) == [3010, 5000]
