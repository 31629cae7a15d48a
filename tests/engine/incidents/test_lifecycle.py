"""Which troubles are one incident, which are two, and which are none."""

import numpy as np
import pytest

from isolarm.api import Series
from support.scenarios import (
    DAY,
    filter_opened,
    filter_resolved,
    generate_noise,
    list_start_rows,
    run_detection,
)

pytestmark = pytest.mark.parametrize("seed", range(2))


def test_slow_flapping_opens_at_most_two_incidents(seed):
    values = generate_noise(5000, seed)
    for start in range(3000, 3600, 50):
        values[start : start + 4] += 80
    assert 1 <= len(list_start_rows(run_detection({"latency_ms": values}))) <= 2


def test_new_regular_job_pages_three_times_at_most(seed):
    values = generate_noise(8000, seed)
    for start in range(3000, 8000, 180):
        values[start : start + 3] += 80
    assert 1 <= len(list_start_rows(run_detection({"cpu": values}))) <= 3


def test_fall_during_a_rise_is_another_incident(seed):
    values = generate_noise(3500, seed, 500)
    values[3000:3030] += 100
    values[3030:3060] = 0
    assert list_start_rows(run_detection({"requests": values})) == [3000, 3030]


def test_far_worse_rise_during_a_critical_one_is_another_incident(seed):
    values = generate_noise(3500, seed)
    values[3000:3100] += 100
    values[3050:3100] += 5000
    assert list_start_rows(run_detection({"latency_ms": values})) == [3000, 3050]


def test_long_outage_does_not_hide_the_next(seed):
    values = generate_noise(12000, seed)
    values[4000:4700] = values[9000:9030] = 0
    alerts = run_detection({"requests": values})
    assert list_start_rows(alerts)[-2:] == [4000, 9000]
    assert filter_resolved(alerts)[-2].resolution == "back to normal"


def test_return_to_expired_level_is_detected(seed):
    day = DAY // 300
    values = generate_noise(20 * day, seed)
    values[: 5 * day] += 200
    values[19 * day : 19 * day + 12] += 200
    assert list_start_rows(run_detection({"latency_ms": values}, 300), 300)[-1] == 19 * day


@pytest.mark.parametrize("first", [50, 90])
def test_gross_spike_in_warm_up_does_not_hide_the_next(seed, first):
    values = generate_noise(250, seed)
    values[[first, 200]] = 300
    assert list_start_rows(run_detection({"latency_ms": values}))[-1] == 200


def test_flag_that_stays_set_is_detected(seed):
    degraded = np.zeros(3000)
    degraded[2500:] = 1
    [row] = list_start_rows(
        run_detection({"degraded": degraded, "load": generate_noise(3000, seed)})
    )
    assert 2500 <= row < 2520


def test_integer_gauge_tolerates_brief_change_of_one(seed):
    threads = np.full(3000, 200.0)
    threads[[1500, 2000]] += 1
    threads[2500:2510] += 40
    assert list_start_rows(
        run_detection({"threads": threads, "load": generate_noise(3000, seed)})
    ) == [2500]


def test_steady_growth_is_quiet_until_it_speeds_up(seed):
    count = 10 * DAY // 60
    disk = 20 + np.cumsum(generate_noise(count, seed, 0.001, 0.0002))
    disk[-200:] += 0.2 * np.arange(1, 201)
    [row] = list_start_rows(run_detection({"disk": disk, "uptime": 60.0 * np.arange(count)}))
    assert count - 200 <= row < count - 180


def test_punctual_job_raises_no_time_since_alert(seed):
    backups = np.zeros(14 * DAY // 300)
    backups[24 + seed :: DAY // 300] = 1
    alerts = run_detection({Series("backups", kind="count"): backups}, 300, time_since=["backups"])
    assert [row for row in list_start_rows(alerts, 300) if row > 3 * DAY // 300] == []


def test_limit_breach_during_critical_incident_is_reported(seed):
    latency, queue = generate_noise(3200, seed), generate_noise(3200, seed + 99)
    latency[3000:] += 200
    queue[3003:] += 500
    alerts = run_detection(
        {"latency_ms": latency, "queue": queue}, metrics={"queue": {"limits": {"max": 300}}}
    )
    assert any("above its limit of 300" in alert.summary for alert in alerts)


def test_seldom_reported_breach_is_one_incident(seed):
    days_left = np.full(2000, np.nan)
    days_left[seed::120] = 3
    columns = {"days_left": days_left, "load": generate_noise(2000, seed)}
    alerts = run_detection(columns, metrics={"days_left": {"limits": {"min": 7}}})
    assert (len(filter_opened(alerts)), filter_resolved(alerts)) == (1, [])
