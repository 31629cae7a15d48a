"""An alert is true of the decision that it reports."""

import numpy as np
import pytest

from isolarm.api import Series
from support.scenarios import (
    MONDAY,
    create_batch,
    create_detection,
    filter_opened,
    filter_resolved,
    generate_noise,
    run_detection,
    score_batches,
)


@pytest.fixture(scope="module")
def columns():
    latency = generate_noise(3000, 0, 110, 8)
    latency[2500:2509] = 912
    return {"cpu": generate_noise(3000, 1, 40, 3), "latency_ms": latency}


@pytest.fixture(scope="module")
def alerts(columns):
    return run_detection(columns)


def test_summary_and_causes_are_in_the_users_names_and_units(alerts):
    alert = alerts[0]
    cause = alert.causes[0]
    assert (cause.metric, cause.value) == ("latency_ms", 912)
    assert cause.share > 0.9
    assert cause.expected == pytest.approx((85, 135), abs=8)
    assert alert.summary.startswith("latency_ms is 912, usually ")
    assert alert.detected_at.timestamp() == MONDAY + 2501 * 60


def test_votes_score_and_severity_agree(alerts):
    alert = alerts[0]
    votes = dict(alert.votes)
    assert np.mean([votes.pop(name) for name in ("iforest", "knn", "zscore")]) > alert.threshold
    assert set(votes) == {"shock", "burst", "record", "range", "drift", "stuck", "correlation"}
    assert alert.score > max(votes.values()) > alert.threshold + 1
    assert alert.severity == "critical"


def test_path_is_shorter_than_any_normal_one(alerts):
    path = alerts[0].path_length
    assert path.normal == sorted(path.normal)
    assert path.rarity >= 1000
    assert path.mean < path.normal[0] < path.typical < path.normal[-1]


def test_splits_are_true_of_the_window(columns):
    checked = 0
    for start in range(500, 1400, 100):
        spiked = {name: values[: start + 1].copy() for name, values in columns.items()}
        spiked["cpu"][start] = 90
        for cut in filter_opened(run_detection(spiked))[-1].cuts:
            values = spiked[cut.metric]
            figures = {
                "value": values[-1],
                "mean of 4 windows": values[-4:].mean(),
                "jump from the last 8 windows": values[-1] - values[-9:-1].mean(),
            }
            if cut.view in figures:
                assert (figures[cut.view] >= cut.threshold) == (cut.side == "above")
                assert abs(cut.threshold - figures[cut.view]) < 65
                checked += 1
    assert checked


def test_charts_end_at_the_window_and_then_cover_the_incident(alerts, columns):
    chart = alerts[0].charts[0]
    assert chart.values == columns["latency_ms"][2441:2501].tolist()
    assert (chart.low[-1], chart.high[-1]) == alerts[0].causes[0].expected
    [end] = filter_resolved(alerts)
    assert end.charts[0].values.count(912) == 9
    assert end.charts[0].times[0] < chart.times[-1] < end.ended_at.timestamp()
    assert end.ended_at.timestamp() == MONDAY + 2509 * 60
    assert (end.id, end.summary, end.causes) == (alerts[0].id, alerts[0].summary, alerts[0].causes)


def test_open_incidents_chart_follows_it_in_bounded_space():
    values, detector = generate_noise(3500), create_detection()
    values[3000:] += 100
    values[3301] = 5000
    alert = score_batches(detector, [create_batch({"x": values[:3400]})], 0)[0]
    [chart] = detector.get_charts(alert)
    assert len(chart.times) < 100
    assert chart.times[-1] > MONDAY + 3380 * 60


def test_escalation_describes_the_window_that_caused_it():
    early, late = generate_noise(3000), generate_noise(3000, 1)
    early[2500:2510] += 200
    late[2503:2510] += 5000
    rules = {"early": {"ignore": True}}
    columns = {Series("early", limit=250): early, "late": late}
    first, worse, end = run_detection(columns, metrics=rules)
    assert [alert.severity for alert in (first, worse, end)] == ["warning", "critical", "critical"]
    assert (worse.id, worse.event, worse.detected_at) == (first.id, "escalated", first.detected_at)
    assert worse.measured_at.timestamp() == MONDAY + 2504 * 60
    assert worse.summary.startswith("late is 5,")
    assert (end.summary, end.causes) == (worse.summary, worse.causes)
    [chart] = end.charts
    assert chart.metric == "late"
    assert chart.times == sorted(set(chart.times))
    assert chart.times[-1] > end.ended_at.timestamp()


def test_range_bound_of_zero_is_exact():
    shares = np.random.default_rng(0).binomial(80, 0.012, 3000) / 81
    shares[2500:2505] = 0.3
    assert filter_opened(run_detection({"error_share": shares}))[-1].causes[0].expected[0] == 0
