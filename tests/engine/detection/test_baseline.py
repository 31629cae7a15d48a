"""Incidents stay out of the baseline, routines and accepted levels enter it."""

import numpy as np
import pytest

from isolarm.engine.events import WindowTable
from support.scenarios import (
    DAY,
    MemoryBackend,
    create_batch,
    create_detection,
    filter_opened,
    filter_resolved,
    generate_noise,
    list_start_rows,
    run_detection,
    score_batches,
    slice_batch,
)

pytestmark = pytest.mark.parametrize("seed", range(2))


@pytest.mark.parametrize(("step", "width"), [(60, 1), (300, 1), (60, 5)])
def test_ten_outages_are_all_caught_with_a_clean_range(seed, step, width):
    rng, day = np.random.default_rng(seed), DAY // step
    columns = {
        f"m{index}": generate_noise(35 * day, [seed, index], 100, 4) for index in range(width)
    }
    days = np.sort(rng.choice(np.arange(2, 35), 10, replace=False))
    starts = days * day + rng.integers(day // 8, day - day // 8, 10)
    for start in starts:
        columns["m0"][start : start + 1800 // step] = rng.uniform(220, 340)
    alerts = run_detection(columns, step)
    by_row = dict(zip(list_start_rows(alerts, step), filter_opened(alerts), strict=True))
    assert len(by_row) <= 12
    for start in starts:
        [alert] = [alert for row, alert in by_row.items() if start <= row < start + 1800 // step]
        assert alert.causes[0].expected == pytest.approx((89, 111), abs=5)


@pytest.mark.parametrize("later", [60, -60])
def test_large_outages_do_not_mask_a_smaller_or_opposite_one(seed, later):
    values = generate_noise(14000, seed, 100, 4)
    for start, size in [(3000, 5000), (6100, 900), (9700, 2000), (12900, later)]:
        values[start : start + 30] += size
    assert list_start_rows(run_detection({"x": values})) == pytest.approx(
        [3000, 6100, 9700, 12900], abs=10
    )


def test_spikes_on_most_days_become_routine_but_a_larger_one_does_not(seed):
    rng, values = np.random.default_rng(seed), generate_noise(21 * 1440, seed)
    values[rng.integers(0, len(values), 60)] += rng.uniform(70, 90, 60)
    values[20 * 1440] += 600
    rows = list_start_rows(run_detection({"x": values}))
    assert [row for row in rows if row > 7 * 1440] == [20 * 1440]


@pytest.mark.parametrize("width", [1, 5, 30])
@pytest.mark.parametrize("minutes", [3, 40])
def test_nightly_job_is_routine_from_fourth_night_in_any_number_of_metrics(seed, width, minutes):
    rows = np.arange(9 * 1440)
    job = 100 * ((rows - 130) % 1440 < minutes)
    columns = {
        f"m{index}": generate_noise(len(rows), [seed, index]) + job for index in range(width)
    }
    assert max(list_start_rows(run_detection(columns))) < 3 * 1440


@pytest.mark.parametrize("deviation", [0, 10])
def test_step_from_zero_is_one_incident(seed, deviation):
    values = np.zeros(16 * 1440)
    values[8000 + 300 * seed :] = generate_noise(
        len(values) - 8000 - 300 * seed, seed, 500, deviation
    )
    alerts = run_detection({"x": values})
    assert list_start_rows(alerts) == [8000 + 300 * seed]
    assert [alert.resolution for alert in filter_resolved(alerts)] == ["the new normal"]


def test_recovery_from_an_adopted_outage_raises_no_alert(seed):
    values = generate_noise(9000, seed)
    values[5000:6000] += 200
    values[8000:8030] += 200
    assert list_start_rows(run_detection({"x": values})) == [5000, 8000]


@pytest.mark.parametrize("window_count", [1, 30])
def test_accepted_level_is_normal_at_once_and_across_a_restart(seed, window_count):
    values, backend = generate_noise(9000, seed), MemoryBackend()
    values[4000:] += 200
    values[8000:8010] += 100
    batch, detection = create_batch({"x": values}), create_detection(state=backend.state)
    [alert] = score_batches(detection, [slice_batch(batch, slice(4000 + window_count))])

    [resolution] = detection.accept_incident(alert)
    assert (resolution.id, resolution.resolution) == (alert.id, "the new normal")
    assert detection.accept_incident(alert) == []
    detection = create_detection(state=backend.restart())
    alerts = score_batches(detection, [slice_batch(batch, slice(4000 + window_count, None))])
    assert list_start_rows(alerts) == [8000]
    assert alerts[0].causes[0].expected == pytest.approx((283, 317), abs=12)


@pytest.mark.parametrize("step", [10, 60, 3600])
def test_gross_change_is_caught_after_ten_windows(seed, step):
    values = generate_noise(20, seed)
    values[10:] = 1000
    assert list_start_rows(run_detection({"x": values}, step), step) == [10]


def test_every_window_gets_an_expected_range(seed):
    columns = {"b": generate_noise(2000, seed), "a": generate_noise(2000, seed + 9, 7000, 50)}
    detection = create_detection(ratios={"ratio": {"of": "a", "to": "b"}})
    table = WindowTable.from_batches([create_batch(columns)])
    detection.score_windows(table, 0)
    low, high = detection.expected_ranges[:, 2 * 10 :]
    is_inside = (low <= table.values[2 * 10 :]) & (table.values[2 * 10 :] <= high)
    assert np.isfinite([low, high]).all()
    assert is_inside.mean() > 0.97
    np.testing.assert_allclose([low[-2:], high[-2:]], [[85, 6850], [115, 7150]], rtol=0.05)
