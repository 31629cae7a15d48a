import random

import numpy as np
import pytest

from isolarm.toolkit.duration_parsing import fill_durations, find_durations
from isolarm.toolkit.spans import decode_spans

UNITS = {"h": 3.6e6, "m": 6e4, "s": 1e3, "ms": 1, "\u00b5s": 1e-3, "ns": 1e-6}


def parse_milliseconds(text, is_duration=True):
    data, values = text.encode(), np.array([np.nan])
    fill_durations(data, np.array([[0, len(data)]]), np.array([is_duration]), values)
    return None if np.isnan(values[0]) else values[0]


def test_go_durations_equal_the_sum_of_their_parts():
    rng = random.Random(0)
    for _ in range(200):
        units = [*(unit for unit in "hm" if rng.random() < 0.5), rng.choice(list(UNITS)[2:])]
        parts = {unit: round(rng.uniform(0, 60), rng.randrange(4)) for unit in units}
        text = "".join(f"{number}{unit}" for unit, number in parts.items())
        expected = sum(number * UNITS[unit] for unit, number in parts.items())
        assert parse_milliseconds(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(("1min 2.5s", 62500), ("PT1M2.5S", 62500), ("00:01:02.5", 62500), ("1,250 msecs", 1250)),
        *(("1,5 s", 1500), ("5m", 300_000), ("5MB", None), ("1.2.3s", None), ("ms", None)),
    ],
)
def test_other_spellings(text, expected):
    assert parse_milliseconds(text) == expected


def test_ambiguous_forms_need_a_duration_name():
    assert [parse_milliseconds(text, False) for text in ("500m", "10:00", "5s")] == [
        None,
        None,
        5000,
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *(("saved in 2 seconds", "2 seconds"), ("Pause 410M->88M 24.0ms", "24.0ms")),
        *(("took 1m2.5s, then 3ms", "1m2.5s"), ("Load (0.4ms) SELECT", "0.4ms")),
        *(("retrying in 500ms", ""), ("timeout of 100ms exceeded", ""), ("waited 5 s", "")),
        *(("id a12ms", ""), ("wait=3ms", ""), ("ttl=64 time=0.3 ms", "0.3 ms"), ("3 sheep", "")),
    ],
)
def test_measured_duration_is_found_at_any_offset(line, expected):
    for padding in range(70):
        data = f"{'.' * padding} {line}".encode()
        assert decode_spans(data, find_durations(data, np.array([[0, len(data)]]))) == [expected]
