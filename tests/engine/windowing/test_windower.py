import itertools
import math
from collections import defaultdict

import numpy as np
import pytest

from isolarm.api import Sample, Samples, Series
from support.engine import START, Harness


def make_samples(name, kind, points, **labels):
    return [Sample(name, value, labels, kind, START + time) for time, value in points]


def aggregate_samples(data, **settings):
    harness = Harness(**{"step": 10} | settings)
    harness.feed(data)
    return harness.finish()


def test_gauge_is_mean_of_finite_values():
    points = [(0, 1), (5, 3), (10, math.nan), (21, math.inf), (22, 7)]
    assert aggregate_samples(make_samples("g", "gauge", points)).values("g") == {0: 2, 20: 7}


def test_count_is_zero_between_samples_and_missing_before_first():
    data = make_samples("a", "count", [(0, 1), (1, 2)]) + make_samples(
        "b", "count", [(10, 5), (30, 1)]
    )
    harness = aggregate_samples(data)
    assert harness.values("a") == {0: 3, 10: 0, 20: 0, 30: 0}
    assert harness.values("b") == {10: 5, 20: 0, 30: 1}


def test_counter_decrease_is_a_reset():
    points = [(0, 100), (10, 130), (20, 4), (30, 10)]
    assert aggregate_samples(make_samples("c", "counter", points)).values("c") == {
        10: 30,
        20: 4,
        30: 6,
    }


def test_counter_increase_across_gap_is_missing():
    points = [(0, 0), (10, 10), (20, 20), (200, 200), (210, 210)]
    assert aggregate_samples(make_samples("c", "counter", points)).values("c") == {
        10: 10,
        20: 10,
        210: 10,
    }


def test_histogram_yields_count_and_quantiles():
    bounds = [(-math.inf, 0.1), (0.1, 1.0), (1.0, math.inf)]
    catalog = [Series("took", kind="counter", bucket=bucket) for bucket in bounds]
    totals = np.array([5, 5, 5, 15, 85, 15], float)
    harness = aggregate_samples(
        Samples(catalog, np.arange(6) % 3, START + np.repeat([0.0, 10], 3), totals)
    )
    assert harness.values("took.count") == {10: 100}
    assert harness.values("took.p50")[10] == pytest.approx(0.55, abs=0.06)
    assert harness.values("took.p99") == {10: 1.0}


@pytest.mark.parametrize(
    ("kind", "values"), [("counter", [5, 9, 9, 12]), ("increase", [math.nan, 4, 0, 3])]
)
def test_window_between_reports_is_missing_and_empty_report_is_zero(kind, values):
    catalog = [Series("took", kind=kind, bucket=(0.0, 1.0)), Series("hits", kind=kind)]
    times = START + np.repeat([0.0, 60, 120, 180], 2)
    harness = aggregate_samples(
        Samples(catalog, np.arange(8) % 2, times, np.repeat(values, 2) * 1.0)
    )
    assert harness.values("took.count") == harness.values("hits") == {60: 4, 120: 0, 180: 3}
    assert list(harness.values("took.p50")) == [60, 180]


def test_labels_split_streams_and_labels_outside_by_go_into_metric_name():
    data = [
        Sample("hits", value, {"host": host, "code": code}, time=START)
        for value, (host, code) in enumerate([("a", "200"), ("a", "500"), ("b", "200")])
    ]
    assert len({labels for _, labels, _, _ in aggregate_samples(data).rows}) == 3
    by_host = aggregate_samples(data, by="host")
    assert by_host.values("hits{code=500}", (("host", "a"),)) == {0: 1}
    assert by_host.values("hits{code=200}", (("host", "b"),)) == {0: 2}


def test_include_and_exclude_filter_metrics():
    data = [Sample(name, 1, time=START) for name in ("http_ok", "http_debug", "go_gc")]
    harness = aggregate_samples(data, include="http_*", exclude=["*_debug"])
    assert [name for _, _, name, _ in harness.rows] == ["http_ok"]


def test_same_name_with_two_kinds_gives_two_metrics():
    harness = aggregate_samples(
        make_samples("x", "gauge", [(0, 2)]) + make_samples("x", "count", [(0, 5)])
    )
    assert (harness.values("x"), harness.values("x.count")) == ({0: 2}, {0: 5})


def test_series_over_limit_are_rejected_until_idle_series_are_evicted(tmp_path):
    harness = Harness(tmp_path, step=60, max_series=2)
    for minute in range(240):
        names = ["kept", "old" if minute < 5 else "new"]
        now = START + 60 * minute
        harness.feed([Sample(name, 1, {"pod": name}) for name in names], now)
        harness.tick(now + 30)
        if minute == 200:
            assert harness.skipped["max_series"] > 55
            harness.restart()
    assert len(harness.values("kept", (("pod", "kept"),))) == 239
    assert len(harness.values("new", (("pod", "new"),))) > 100
    assert {s.labels["pod"] for s in harness.pipeline.list_streams()} == {
        "kept",
        "new",
    }


def compute_reference_windows(data):
    """Compute each kind's metrics from the list of values in each window."""
    values_by_window, totals = defaultdict(list), {}
    for name, value, _, kind, time in data:
        if kind == "counter":
            previous, totals[name] = totals.get(name), value
            if previous is None:
                continue
            value -= previous if value >= previous else 0
        values_by_window[name, time // 10 * 10 - START].append(value)
    metrics = defaultdict(dict)
    for (name, start), values in values_by_window.items():
        if name == "timer":
            metrics["timer.count"][start] = len(values)
            for suffix, quantile in (("p50", 0.5), ("p99", 0.99)):
                rank = math.ceil(quantile * len(values))
                metrics[f"timer.{suffix}"][start] = sorted(values)[rank - 1]
        else:
            reduce = {"gauge": np.mean, "set": lambda members: len(set(members))}.get(name, sum)
            metrics[name][start] = reduce(values)
    return metrics


@pytest.mark.parametrize("seed", range(3))
def test_windows_match_reference_for_any_batching_and_restarts(seed, tmp_path):
    rng = np.random.default_rng(seed)
    data = [
        Sample(kind, float(value), {}, kind, START + tick / 4)
        for tick in range(1600)
        for kind, value in {
            "gauge": 1e9 + rng.normal(),
            "count": rng.integers(5),
            "counter": tick * 7 % 1000,
            "timer": rng.lognormal(3, 2) - 5,
            "set": rng.integers(12),
        }.items()
    ]
    harness = Harness(tmp_path, step=10, lateness=5)
    boundaries = [0, *sorted(rng.integers(len(data), size=30)), len(data)]
    for start, stop in itertools.pairwise(boundaries):
        harness.feed(data[start:stop], backlog=[""])
        if rng.random() < 0.4:
            harness.restart()
    assert sorted(harness.finish().rows) == sorted(aggregate_samples(data).rows)
    for name, expected in compute_reference_windows(data).items():
        assert harness.values(name) == pytest.approx(expected, rel=0.01 if ".p" in name else 1e-12)
