"""Noise stays within the budget, and the other ways of setting sensitivity do what they say."""

import numpy as np
import pytest

from support.scenarios import (
    DAY,
    MONDAY,
    WEEK,
    create_batch,
    create_detection,
    filter_opened,
    generate_noise,
    list_start_rows,
    run_detection,
    score_batches,
)

NOISES = {
    "gaussian": lambda rng, size: rng.normal(50, 3, size),
    "heavy-tailed": lambda rng, size: 50 + rng.standard_t(3, size),
    "count": lambda rng, size: rng.poisson(3, size),
    "sparse": lambda rng, size: rng.poisson(0.02, size),
}


def sample_noise(kind, days, step, seed):
    return NOISES[kind](np.random.default_rng([seed, step]), days * DAY // step)


@pytest.mark.parametrize("kind", NOISES)
def test_budget_is_a_ceiling_and_warm_up_is_quiet(kind):
    late = weeks = early = streams = 0
    for step, days, count in [(10, 5, 1), (60, 9, 2), (300, 16, 4)]:
        for seed in range(count):
            times = step * np.array(
                list_start_rows(
                    run_detection({"x": sample_noise(kind, days, step, seed)}, step), step
                )
            )
            late += (times >= 2 * DAY).sum()
            early += (times < 2 * DAY).any()
            weeks += (days - 2) * DAY / WEEK
            streams += 1
    assert late <= weeks
    assert early <= np.ceil(streams / 5)


def test_fleet_shares_one_budget_and_still_sees_a_gross_anomaly():
    step, hosts = 300, 40
    streams = [
        create_batch(
            {"x": sample_noise("heavy-tailed", 5, step, host)}, step, labels=(("host", str(host)),)
        )
        for host in range(hosts)
    ]
    streams[7].values[1300:1305] += 200
    fleet = create_detection(step)
    alerts = filter_opened(score_batches(fleet, streams, MONDAY + 5 * DAY))
    late = [alert for alert in alerts if alert.started_at.timestamp() >= MONDAY + 2 * DAY]
    assert {"host": "7"} in [alert.labels for alert in late]
    assert len(late) <= 2
    lone = create_detection(step)
    score_batches(lone, streams[:1], MONDAY + 5 * DAY)
    extra = fleet.list_streams()[0].threshold - lone.list_streams()[0].threshold
    assert extra == pytest.approx(np.log10(hosts))


def test_larger_budget_gives_more_alerts():
    values = sample_noise("heavy-tailed", 14, 300, 0)
    rare, usual, often = (
        len(list_start_rows(run_detection({"x": values}, 300, false_alerts=budget)))
        for budget in ("1/year", "1/week", "5/day")
    )
    assert rare <= usual < often <= 5 * 14


def test_fixed_score_is_the_threshold():
    values = generate_noise(3000)
    values[2000], values[2500] = 150, 1000
    lower, higher = filter_opened(run_detection({"x": values}, score=3))
    assert lower.threshold == 3 <= lower.score < higher.score
    assert list_start_rows(run_detection({"x": values}, score=lower.score + 0.1)) == [2500]


@pytest.mark.parametrize("share", [0.01, 0.05])
def test_contamination_share_of_windows_is_anomalous(share):
    stream, detector, flagged = (
        create_batch({"x": generate_noise(3000)}),
        create_detection(contamination=share),
        [],
    )
    for start in range(3000):
        rows_ = slice(start, start + 1)
        score_batches(
            detector, [create_batch({"x": stream.values[rows_]}, starts=stream.starts[rows_])], 0
        )
        [status] = detector.list_streams()
        flagged.append(start >= 1000 and status.score >= status.threshold)
    assert share / 2 < sum(flagged) / 2000 < share * 2


@pytest.mark.parametrize("seed", range(3))
def test_new_seasonal_profile_raises_no_alert(seed):
    """The daily rhythm arrives on day two, and the weekly one on day eight."""
    times = 300 * np.arange(10 * DAY // 300)
    wave = 30 * np.sin(2 * np.pi * times / DAY)
    columns = {
        "a": generate_noise(len(times), seed) + wave,
        "b": generate_noise(len(times), seed + 9) + 2 * wave,
    }
    assert [
        row for row in list_start_rows(run_detection(columns, 300), 300) if row >= DAY // 300
    ] == []
