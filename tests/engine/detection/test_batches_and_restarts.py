"""The same windows give the same alerts, from state that stays small."""

import msgspec
import numpy as np
import pytest

from isolarm.api import Series
from isolarm.engine.events import WindowBatch
from support.scenarios import (
    MONDAY,
    MemoryBackend,
    create_batch,
    create_detection,
    generate_noise,
    list_start_rows,
    score_batches,
    slice_batch,
)

STEP, ROWS = 1200, 700
SETTINGS = {
    "zone": "Europe/Lisbon",
    "false_alerts": "2/day",
    "time_since": ["events"],
    "ratios": {"ratio": {"of": "a", "to": "b"}},
    "metrics": {"a": {"limits": {"max": 400}}, "late": {"direction": "up", "min_change": 1}},
}


def generate_stream(rng, host):
    shared = rng.normal(0, 10, ROWS) + 20 * np.sin(np.arange(ROWS) * 2 * np.pi / 72)
    columns = {name: 100 + shared + rng.normal(0, 1, ROWS) for name in ("a", "b", "c", "late")}
    columns[Series("events", kind="count")] = rng.poisson(0.1, ROWS).astype(float)
    for values in columns.values():
        for start in rng.integers(100, ROWS, 2):
            values[start : start + rng.integers(1, 40)] += rng.choice([-80, 60, 400])
        values[rng.random(ROWS) < 0.02] = np.nan
    columns["late"][: rng.integers(300)] = np.nan
    starts = MONDAY + 85 * 86400 + STEP * np.arange(ROWS)
    batch = create_batch(columns, STEP, starts, (("host", host),), rng.random(ROWS) > 0.01)
    kept = np.ones(ROWS, bool)
    kept[: rng.integers(200) if host == "b" else 0] = False
    kept[rng.integers(400, 600) :][:30] = False
    return slice_batch(batch, kept)


def select_period(stream, start, end, rng):
    """The windows of a period, with the columns in any order and the empty ones left out."""
    cut = slice_batch(stream, (stream.starts >= start) & (stream.starts < end))
    order = [i for i in rng.permutation(5) if not np.isnan(cut.values[:, i]).all()]
    metrics = tuple(cut.metrics[index] for index in order)
    return WindowBatch(cut.labels, metrics, cut.starts, cut.values[:, order], cut.learn)


@pytest.mark.parametrize("seed", range(4))
def test_batches_restarts_and_later_rows_change_no_alert(seed):
    rng = np.random.default_rng(seed)
    streams = [generate_stream(rng, host) for host in "ab"]
    start = streams[0].starts[0]
    end = start + ROWS * STEP
    single_call = score_batches(create_detection(STEP, **SETTINGS), streams, end)
    assert {alert.trigger for alert in single_call} >= {"ensemble", "silence"}

    backend, incremental = MemoryBackend(), []
    detector = create_detection(STEP, state=backend.state, **SETTINGS)
    while start < end:
        until = min(start + STEP * rng.choice([1, 1, 2, 7, 50]), end)
        incremental += score_batches(
            detector, [select_period(each, start, until, rng) for each in streams], until
        )
        if rng.random() < 0.3:
            detector = create_detection(STEP, state=backend.restart(), **SETTINGS)
        start = until
    assert msgspec.to_builtins(incremental) == msgspec.to_builtins(single_call)


def test_removing_metric_preserves_other_baselines_across_restart():
    shared = generate_noise(1500)
    columns = {
        "gone": shared,
        "kept": shared + generate_noise(1500, 1, 0, 1),
        "other": generate_noise(1500, 2),
    }
    columns["kept"][1010] += 100
    stream = create_batch(columns)
    later = create_batch(
        {name: columns[name][1000:] for name in ("kept", "other")}, 60, stream.starts[1000:]
    )

    def run_after_removal(restart):
        backend = MemoryBackend()
        detector = create_detection(state=backend.state)
        score_batches(detector, [slice_batch(stream, slice(1000))], 0)
        backend.commit()
        detector.remove_metric((), "gone")
        return score_batches(
            (create_detection(state=backend.restart()) if restart else detector), [later], 0
        )

    assert list_start_rows(run_after_removal(restart=False)) == [1010]
    assert run_after_removal(restart=True) == run_after_removal(restart=False)


@pytest.mark.parametrize("changed", [{"detectors": ["zscore"]}, {"contamination": 0.001}])
def test_changing_ensemble_preserves_baselines(changed):
    values, backend = generate_noise(1500), MemoryBackend()
    values[1400] = 300
    stream = create_batch({"x": values})
    score_batches(create_detection(state=backend.state), [slice_batch(stream, slice(1000))], 0)
    create_detection(state=backend.restart(), **changed)
    detector = create_detection(state=backend.restart(), **changed)
    assert 1400 in list_start_rows(
        score_batches(detector, [slice_batch(stream, slice(1000, None))], 0)
    )


def test_state_is_bounded_cheap_to_write_and_dropped_with_its_stream():
    count, backend = 50_000, MemoryBackend()
    stream = create_batch({f"m{index}": generate_noise(count, index) for index in range(10)})
    detector = create_detection(state=backend.state)
    score_batches(detector, [slice_batch(stream, slice(count - 512))], 0)
    backend.commit()
    written = 0
    for row in range(count - 512, count):
        score_batches(detector, [slice_batch(stream, slice(row, row + 1))], 0)
        written += backend.commit()
    assert written / 512 < 600
    assert sum(map(len, backend.rows.values())) < 400_000
    detector.remove_stream(())
    backend.commit()
    assert backend.rows == {}


FIRST_VALUE_MASKS = pytest.mark.xfail(
    reason="a drop to 0 in a metric's first window hides a one-window repeat", strict=False
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "extreme", [1e300, -1e300, pytest.param(1e-300, marks=FIRST_VALUE_MASKS), np.inf, np.nan]
)
def test_extreme_values_give_finite_alerts_and_mask_nothing(extreme):
    values = generate_noise(1500)
    values[[0, 500]] = extreme
    values[1400:1403] = 1000
    stream = create_batch(
        {"x": values, "same": np.full(1500, extreme), "y": generate_noise(1500, 1)}
    )
    alerts = score_batches(create_detection(), [stream], 0)
    assert b"NaN" not in msgspec.json.encode(alerts)
    assert (500 in list_start_rows(alerts)) == np.isfinite(extreme)
    assert 1400 in list_start_rows(alerts)
