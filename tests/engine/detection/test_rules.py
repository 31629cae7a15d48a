"""What the `detect` section and a metric's own hints change."""

from datetime import UTC, datetime

import numpy as np
import pytest
from pydantic import ValidationError

from isolarm.api import Series
from isolarm.engine.detection.settings import DetectSettings
from support.scenarios import (
    DAY,
    MONDAY,
    create_batch,
    create_detection,
    filter_opened,
    filter_resolved,
    generate_noise,
    list_start_rows,
    run_detection,
    score_batches,
)


def generate_rise_then_fall():
    values = generate_noise(3000)
    values[2000:2005] += 80
    values[2500:2505] -= 150
    return values


@pytest.mark.parametrize(
    ("direction", "expected"), [("both", [2000, 2500]), ("up", [2000]), ("down", [2500])]
)
def test_direction_by_hint_or_by_rule(direction, expected):
    assert (
        list_start_rows(
            run_detection({Series("x", direction=direction): generate_rise_then_fall()})
        )
        == expected
    )
    hinted = {Series("db.x", direction="up"): generate_rise_then_fall()}
    assert (
        list_start_rows(run_detection(hinted, metrics={"db.*": {"direction": direction}}))
        == expected
    )


def test_min_change_is_measured_from_the_usual_range():
    values = generate_noise(3000, deviation=1)
    values[2000:2005], values[2500:2505] = 120, 160
    assert list_start_rows(run_detection({"x": values})) == [2000, 2500]
    assert list_start_rows(run_detection({"x": values}, metrics={"x": {"min_change": 30}})) == [
        2500
    ]


@pytest.mark.parametrize("seed", range(4))
def test_blips_under_min_change_do_not_hide_a_filling_disk(seed):
    rng, disk = np.random.default_rng(seed), np.zeros(300)
    disk[220:] = np.minimum(5.6 * np.arange(80) + 2.8, 57)
    blips = (rng.random((8, 300)) < 0.02) * rng.lognormal(-4, 2, (8, 300))
    columns = {Series(f"m{n}", direction="up", min_change=50): blips[n] for n in range(8)}
    columns[Series("disk", direction="up", min_change=3)] = disk
    [row] = list_start_rows(run_detection(columns, 10), 10)
    assert 220 < row < 225


def test_later_rule_wins_key_by_key():
    rules = {"*": {"ignore": True, "direction": "up"}, "kept{a=[1]}": {"ignore": False}}
    columns = {
        "kept{a=[1]}": generate_rise_then_fall(),
        "other": np.roll(generate_rise_then_fall(), -1000),
    }
    assert list_start_rows(run_detection(columns, metrics=rules)) == [2000]


def test_users_limit_is_critical_from_the_first_window():
    values = generate_noise(100)
    values[:3] = 500
    first, last = run_detection(
        {"x": values}, metrics={"x": {"limits": {"max": 200}, "ignore": True}}
    )
    assert (first.summary, first.severity) == ("x is 500, above its limit of 200", "critical")
    assert (first.path_length, first.trigger) == (None, "limit")
    assert (last.resolution, last.ended_at.timestamp()) == ("back within its limit", MONDAY + 180)


def test_breach_is_never_accepted_as_normal_nor_reported_twice():
    values = generate_noise(5000)
    values[1000:] = 10
    alerts = run_detection({"x": values}, metrics={"x": {"limits": {"min": 50}}})
    assert [alert.summary for alert in alerts] == ["x is 10, below its limit of 50"]


def test_limit_with_duration_ignores_shorter_breaches_and_has_its_severity():
    values = generate_noise(100)
    values[10:14], values[15:19], values[30:40] = 500, 500, 500
    values[32] = np.nan
    limits = {"max": 200, "duration": "5m", "severity": "warning"}
    alerts = run_detection({"x": values}, metrics={"x": {"limits": limits, "ignore": True}})
    assert list_start_rows(alerts) == [34]
    assert [alert.severity for alert in alerts] == ["warning", "warning"]


def test_metrics_own_limit_is_a_warning():
    [alert] = run_detection({Series("failures", kind="count", limit=0): np.array([0, 0, 1])})
    assert (alert.severity, list_start_rows([alert])) == ("warning", [2])


def test_ratio_shows_what_neither_metric_does():
    requests = np.random.default_rng(0).uniform(100, 1000, 3000)
    errors = requests * generate_noise(3000, mean=0.05, deviation=0.002)
    requests[2500], errors[2500], requests[100] = 200, 40, 0
    ratios = {"error_rate": {"of": "errors", "to": "requests"}}
    rules = {name: {"ignore": True} for name in ("errors", "requests")}
    [alert] = filter_opened(
        run_detection({"requests": requests, "errors": errors}, ratios=ratios, metrics=rules)
    )
    assert alert.summary.startswith("error_rate is 0.2, usually 0.04")


def test_time_since_the_last_event_finds_a_job_that_did_not_run():
    backups = np.zeros(6000)
    backups[:4000:200] = 1
    columns = {Series("backups", kind="count"): backups}
    assert not list_start_rows(run_detection(columns))
    first = filter_opened(run_detection(columns, time_since=["back*"]))[0]
    assert first.causes[0].metric == "backups.since"
    assert 4000 < list_start_rows([first])[0] < 4400


def test_nothing_after_a_pinned_baseline_becomes_normal():
    values = generate_noise(12 * DAY // 300)
    values[1000:] += 60
    start, end = (datetime.fromtimestamp(MONDAY + days * DAY, UTC) for days in (0, 3))
    assert filter_resolved(run_detection({"x": values}, 300))
    alerts = run_detection({"x": values}, 300, baseline={"start": start, "end": end})
    assert (list_start_rows(alerts, 300), filter_resolved(alerts)) == ([1000], [])


def test_stream_that_missed_the_baseline_learns_as_usual():
    baseline = {"start": "2020-01-01", "end": "2020-01-08"}
    assert list_start_rows(run_detection({"x": generate_rise_then_fall()}, baseline=baseline)) == [
        2000,
        2500,
    ]


def test_maintenance_is_not_learnt():
    values, learn = generate_noise(4000), np.ones(4000, bool)
    values[1000:2000] += 80
    learn[1000:2000] = False
    values[3500:3510] += 80
    last = filter_opened(run_detection({"x": values}, learn=learn))[-1]
    assert list_start_rows([last]) == [3500]
    assert last.causes[0].expected[1] < 125


def test_brief_nightly_job_on_a_host_is_quiet_from_its_fourth_night():
    minutes = np.arange(9 * 1440)
    job = 100 * (np.abs(minutes % 1440 - 130) <= 1)
    columns = {
        Series(f"m{index}", direction="up", min_change=20): generate_noise(len(minutes), index)
        + job
        for index in range(5)
    }
    assert max(list_start_rows(run_detection(columns))) < 3 * 1440


@pytest.mark.parametrize("combine", ["mean", "median", "max", "vote"])
def test_any_registered_detectors_can_vote(combine):
    detectors = ["lof", {"type": "iqr", "weight": 2}, "rpca", {"type": "lof", "k": 5}]
    values = generate_noise(400)
    values[350:353] = 400
    alert = filter_opened(run_detection({"x": values}, detectors=detectors, combine=combine))[-1]
    assert list_start_rows([alert]) == [350]
    assert list(alert.votes)[:4] == ["lof", "iqr", "rpca", "lof-2"]


def test_warm_up_and_drift_are_shown():
    values, detector = generate_noise(3000), create_detection()
    values[2000:] = generate_noise(1000, deviation=40)
    stream = create_batch({"x": values})

    def score_and_get_status(start, stop):
        score_batches(
            detector, [create_batch({"x": values[start:stop]}, starts=stream.starts[start:stop])], 0
        )
        return detector.list_streams()[0]

    assert score_and_get_status(0, 48).warm_up_seconds == 48 * 60
    assert detector.list_streams()[0].warm_up == 0.5
    steady = score_and_get_status(48, 2000)
    assert (steady.warm_up, steady.windows, steady.incident) == (1, 2000, None)
    assert steady.drift < 0.4
    assert steady.score < steady.threshold
    drifted = score_and_get_status(2000, 2128)
    assert drifted.drift > 0.6
    assert drifted.incident == detector.list_open_incidents()[0].id


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"false_alerts": "often"}, "such as 1/week"),
        ({"false_alerts": "0/day"}, "above zero"),
        ({"false_alerts": "1/day", "score": 3}, "only one of false_alerts and score"),
        ({"metrics": {"x": {"limits": {"min": 2, "max": 1}}}}, "min is above max"),
        ({"baseline": {"start": "2024-02-01", "end": "2024-01-01"}}, "end is not after start"),
        ({"detectors": ["iforrest"]}, "did you mean iforest"),
        ({"detectors": ["knn"], "combine": "vote"}, "votes is more than"),
    ],
)
def test_invalid_settings_give_specific_errors(section, message):
    with pytest.raises(ValidationError, match=message):
        DetectSettings(**section)
