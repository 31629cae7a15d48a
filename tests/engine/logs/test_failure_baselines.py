"""Which failure lines are unusual, from log records to the metrics that open incidents."""

import math
import random

import numpy as np
import pytest

from isolarm.api import Level, Record, Records
from isolarm.engine.logs.metric_extractor import MetricExtractor
from isolarm.engine.logs.settings import MeasureSettings
from support.logs import START, InMemoryStore, generate_arrival_times, generate_words

HOUR, DAY = 60, 1440  # in minutes


def make_errors(message, minute, count=1, minutes=1, **fields):
    level = Level.UNKNOWN if "status" in fields else Level.ERROR
    times = START + 60 * (minute + np.arange(count) * minutes / count)
    return [Record(message, time, level, fields) for time in times.tolist()]


def count_unusual_lines(records, batch_size=math.inf):
    """Return the lines in the metrics with a limit, by minute, restarting after each batch."""
    records = sorted([Record("GET /", START), *records], key=lambda record: record.time)
    store, counts, size = InMemoryStore(), {}, min(batch_size, len(records))
    for offset in range(0, len(records), size):
        extractor = MetricExtractor(MeasureSettings(), (), 60.0, store.restart())
        samples = extractor.extract_samples(Records.of(records[offset : offset + size]), ())
        for index, time, value in zip(samples.series, samples.times, samples.values, strict=True):
            if samples.catalog[index].limit == 0 and value:
                minute = round((time - START) / 60)
                counts[minute] = counts.get(minute, 0) + value
    return dict(sorted(counts.items()))


def find_onsets(records):
    minutes = count_unusual_lines(records)
    return [m for m in minutes if not any(m - gap in minutes for gap in range(1, 6))]


def test_each_of_many_new_failures_is_unusual():
    rng, minutes = random.Random(0), range(3 * HOUR, 15 * HOUR, HOUR)
    records = [error for minute in minutes for error in make_errors(generate_words(rng), minute)]
    assert find_onsets(records) == list(minutes)


@pytest.mark.parametrize("chronic_rate", [0, 0.5])
@pytest.mark.parametrize("fields", [{}, {"status": 502}])
@pytest.mark.parametrize("interval", [HOUR, 3 * DAY])
def test_earlier_outages_do_not_hide_smaller_ones(chronic_rate, fields, interval):
    starts = [3 * HOUR + index * interval for index in range(10)]
    records = []
    for index, start in enumerate(starts):
        records += make_errors("GET /", start, 500 - 50 * index, minutes=3, **fields)
    if chronic_rate:
        for second in generate_arrival_times(random.Random(1), chronic_rate, starts[-1]):
            records += make_errors("GET /", second / 60, **fields)
    if not fields:
        records = [record._replace(message="pool is empty") for record in records]
    onsets = find_onsets(records)
    assert len(onsets) == len(starts)
    assert all(0 <= onset - start <= 1 for onset, start in zip(onsets, starts, strict=True))


def test_log_that_starts_with_an_outage_reports_it():
    assert find_onsets(
        make_errors("no upstream", 0, 1200) + make_errors("no upstream", 20, 600)
    ) == [0, 20]


@pytest.mark.parametrize(("errors_per_minute", "others_per_minute"), [(20, 0), (300, 1000)])
def test_errors_present_from_the_start_are_the_baseline(errors_per_minute, others_per_minute):
    rng = random.Random(2)
    times = generate_arrival_times(rng, errors_per_minute, 30)
    records = [Record("no upstream", START + time, Level.ERROR) for time in times]
    records += [Record("GET /", START + n * 60 / 1000) for n in range(30 * others_per_minute)]
    assert find_onsets(records) == []


@pytest.mark.parametrize("line_count", [8, 200])
def test_nightly_failure_is_routine_from_its_fourth_night(line_count):
    starts = [5 * HOUR + day * DAY for day in range(20)]
    records = [error for start in starts for error in make_errors("no tape", start, line_count)]
    assert find_onsets(records) == starts[:3]


@pytest.mark.parametrize("per_minute", [1, 30])
def test_lasting_failure_is_one_episode_and_then_normal(per_minute):
    minutes = list(count_unusual_lines(make_errors("no disk", 3 * HOUR, per_minute * 600, 600)))
    assert minutes == list(range(3 * HOUR, minutes[-1] + 1))
    assert 6 * HOUR <= minutes[-1] < 7 * HOUR


def test_single_line_is_unusual_again_only_after_weeks():
    minutes = [5 * HOUR, 8 * HOUR, 3 * DAY, 30 * DAY]
    records = [error for minute in minutes for error in make_errors("no disk", minute)]
    assert find_onsets(records) == [5 * HOUR, 30 * DAY]


def generate_chronic_errors(rng, kinds, days):
    messages = [generate_words(rng, 4) for _ in range(kinds)]
    weights = [1 / rank for rank in range(1, kinds + 1)]
    return [
        Record(rng.choices(messages, weights)[0], START + second, Level.ERROR)
        for second in generate_arrival_times(rng, 3 / HOUR, days * DAY)
    ]


@pytest.mark.parametrize("kinds", [5, 300])
def test_chronic_errors_stay_within_budget_and_hide_no_burst(kinds):
    records = generate_chronic_errors(random.Random(3), kinds, days=28)
    *false_alerts, last = find_onsets(records + make_errors(records[0].message, 28 * DAY, 40))
    assert len(false_alerts) <= 4
    assert last == 28 * DAY


def test_repeated_message_counts_as_its_repeats():
    records = make_errors("Failed password for root", 5 * HOUR, repeat_count=40)
    extractor = MetricExtractor(MeasureSettings(), (), 60.0, InMemoryStore().state)
    samples = extractor.extract_samples(Records.of(records), ())
    values = {
        samples.catalog[index].name: v
        for index, v in zip(samples.series, samples.values, strict=True)
    }
    assert values["lines"] == values["lines.error"] == values["lines.failure"] == 40
    assert count_unusual_lines(records) == {5 * HOUR: 40}


@pytest.mark.parametrize("seed", range(3))
def test_batches_and_restarts_change_no_verdict(seed):
    rng = random.Random(seed)
    messages, records = [generate_words(rng, 4) for _ in range(8)], []
    for _ in range(30):
        size, minutes = rng.choice([1, 1, 2, 5, 40]), rng.choice([1, 20])
        records += make_errors(rng.choice(messages), rng.randrange(5 * DAY), size, minutes)
    expected = count_unusual_lines(records)
    assert expected
    assert count_unusual_lines(records, batch_size=7) == expected
