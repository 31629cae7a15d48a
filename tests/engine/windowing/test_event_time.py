"""Watermarks, and records with late, missing or invalid timestamps."""

import pytest

from isolarm.api import Batch, Record, Sample
from support.engine import LATER, START, Harness, format_timestamp, make_table_lines

DAY = 86400


def make_records(*seconds):
    return [Record("tick", None if offset is None else START + offset) for offset in seconds]


def make_periodic_records(start, stop, interval=10):
    return make_records(*range(start, stop, interval))


def test_live_window_closes_two_seconds_after_its_end():
    harness = Harness()
    harness.feed(make_records(10, 20), now=START + 20)
    harness.tick(START + 61)
    assert harness.values("lines") == {}
    harness.tick(START + 62.5)
    assert harness.values("lines") == {0: 2}
    harness.tick(START + 123)
    assert harness.values("lines") == {0: 2, 60: 0}


def test_wall_clock_does_not_close_windows_of_growing_old_data():
    harness = Harness()
    for index in range(20):
        harness.feed(make_periodic_records(30 * index, 30 * index + 30), now=LATER + 5 * index)
        harness.tick(LATER + 5 * index + 4)
    assert harness.values("lines") == dict.fromkeys(range(0, 540, 60), 6)
    assert harness.skipped == {}


def test_out_of_order_lines_are_counted_in_their_windows():
    harness = Harness()
    for batch in (make_records(10, 70, 130), make_records(50, 140, 110)):
        harness.feed(batch, backlog=[""])
    assert harness.finish().values("lines") == {0: 2, 60: 2, 120: 2}


def test_late_line_is_counted_and_delays_later_windows():
    harness = Harness()
    for minute in range(3):
        harness.feed(make_records(60 * minute + 5), now=START + 60 * minute + 5)
        harness.tick(START + 60 * minute + 20)
        if minute:
            harness.feed(make_records(60 * minute - 10), now=START + 60 * minute + 20)
    harness.tick(START + 240)
    assert harness.skipped == {"late": 1}
    assert harness.values("lines") == {0: 1, 60: 2, 120: 1}


def test_rows_of_slow_exporter_are_not_late():
    harness = Harness(step=60)
    for minute in range(5):
        harness.tick(START + 60 * minute + 100)
        harness.feed([Sample("x", minute, time=START + 60 * minute)], now=START + 60 * minute + 100)
    assert harness.finish().values("x") == {60 * minute: minute for minute in range(5)}


def test_backlog_of_one_origin_holds_watermark():
    harness = Harness(format="text")
    text = "".join(f"{format_timestamp(time)} up\n" for time in range(START, START + 3600, 60))
    harness.feed(text, origin="a", backlog=["b"])
    harness.tick(LATER + 600)
    assert harness.rows == []
    harness.feed(text, origin="b")
    assert set(harness.finish().values("lines").values()) == {2}


@pytest.mark.parametrize("outlier", [30 * DAY, 80 * 365 * DAY, -START])
@pytest.mark.parametrize("batch", [1, 1000])
def test_single_outlier_timestamp_is_dropped(outlier, batch):
    data = make_periodic_records(0, 600) + make_records(outlier) + make_periodic_records(600, 1200)
    harness = Harness()
    for start in range(0, len(data), batch):
        harness.feed(data[start : start + batch], backlog=[""])
    assert harness.finish().values("lines") == dict.fromkeys(range(0, 1200, 60), 6)
    assert harness.skipped == {"bad_time": 1}


@pytest.mark.parametrize(
    "data",
    [
        make_records(-START) + make_periodic_records(0, 120),
        make_periodic_records(0, 120) + make_records(9e9),
    ],
)
def test_outlier_first_or_last_timestamp_is_dropped(data):
    harness = Harness()
    harness.feed(data)
    assert harness.finish().values("lines") == {0: 6, 60: 6}
    assert harness.skipped == {"bad_time": 1}


def test_sparse_log_keeps_all_lines_and_long_gaps_stay_empty():
    harness = Harness()
    for day in (0, 3, 40, 41):
        harness.feed(make_records(day * DAY), backlog=[""])
    lines = harness.finish().values("lines")
    assert (sum(lines.values()), harness.skipped) == (4, {})
    assert len(lines) < 3 * 1440 + 10


def test_missing_timestamp_uses_predecessor_or_arrival_time():
    harness = Harness()
    harness.feed(make_records(None, 10, None, 70, None))
    assert harness.finish().values("lines") == {0: 3, 60: 2}
    untimed = Harness()
    for minute in range(3):
        untimed.feed(make_records(None), now=START + 60 * minute + 1)
    assert untimed.finish(START + 200).values("lines") == {0: 1, 60: 1, 120: 1}


def test_writer_clock_set_back_rewinds_event_time():
    harness = Harness()
    harness.feed(make_periodic_records(3600, 7200), backlog=[""])
    harness.feed(make_periodic_records(0, 5400), backlog=[""])
    counts = [value for _, _, name, value in harness.finish().rows if name == "lines"]
    assert (counts, harness.skipped) == ([6] * 150, {})


def test_descending_log_keeps_all_lines():
    harness = Harness()
    data = make_periodic_records(0, 3 * DAY, 600)[::-1]
    for start in range(0, len(data), 100):
        harness.feed(data[start : start + 100], backlog=[""])
    assert (sum(harness.finish().values("lines").values()), harness.skipped) == (len(data), {})


@pytest.mark.parametrize("jump", [7200, -7200])
def test_downtime_or_clock_step_gives_missing_values_and_no_alert(jump):
    harness = Harness(step=10)

    def feed_samples(start, stop):
        for second in range(start, stop, 5):
            harness.feed([Sample("hits", 50 + second % 3, kind="count")], START + second)
            harness.tick(START + second + 1)

    feed_samples(0, 4005)
    harness.pipeline.record_downtime(START + 4004, START + 4004 + jump)
    feed_samples(4005 + jump, 4600 + jump)
    assert min(value for *_, value in harness.rows) >= 50
    assert len(harness.rows) >= 455
    assert (harness.alerts, harness.skipped) == ([], {})


@pytest.mark.parametrize(("position", "expected"), [(None, None), ("line 1", 0)])
def test_brief_downtime_is_missing_unless_source_resumes_from_position(position, expected):
    """One plugin may have both modes: `prometheus` has a position only when it queries."""
    harness = Harness(step=10, rereadable=True)
    batch = Batch([Sample("hits", 50, kind="count")], position)
    harness.pipeline.ingest(batch, START + 5)
    harness.pipeline.record_downtime(START + 13, START + 18)
    harness.pipeline.ingest(batch, START + 25)
    assert harness.finish().values("hits").get(10) == expected


def test_initially_empty_source_has_no_windows_before_first_record():
    harness = Harness(step=10, rereadable=True)
    harness.feed([], now=START)
    harness.tick(START + 100)
    harness.feed(make_records(101), now=START + 101)
    harness.tick(START + 113)
    assert harness.values("lines") == {100: 1}


@pytest.mark.parametrize("ahead", [20, 200, 3600])
@pytest.mark.parametrize("origins", ["ab", "aa"])
def test_fast_writer_clock_does_not_make_other_writers_late(ahead, origins):
    harness = Harness(format="text", step=10)
    for second in range(600):
        for origin, shift in zip(origins, (0, ahead), strict=True):
            if not shift or second >= 100:
                time = START + second + shift
                text = f"{format_timestamp(time)} up\n{format_timestamp(time + 0.5)} up\n"
                harness.feed(text, START + second + 0.6, origin)
        harness.tick(START + second + 0.8)
    assert harness.skipped == {}
    assert 200 < max(harness.values("lines")) < 600


def test_wall_clock_set_back_does_not_affect_old_data():
    harness = Harness()
    harness.feed(make_periodic_records(0, 90))
    harness.pipeline.record_downtime(LATER, LATER - 3600)
    harness.feed(make_periodic_records(90, 180), LATER - 3600)
    assert harness.finish().values("lines") == {0: 6, 60: 6, 120: 6}


def feed_live_seconds(harness, seconds, origin=""):
    for second in seconds:
        harness.feed(f"{format_timestamp(START + second)} up\n", START + second + 0.1, origin)
        harness.tick(START + second + 0.3)


@pytest.mark.parametrize("pause", [15, 900])
@pytest.mark.parametrize("restarts", [False, True])
def test_future_lines_after_pause_affect_no_other_line(tmp_path, pause, restarts):
    harness = Harness(tmp_path, format="text", step=10)
    feed_live_seconds(harness, range(30))
    now = START + 30 + pause
    harness.tick(now)
    harness.feed(f"{format_timestamp(now + 3600)} up\n{format_timestamp(now + 3601)} up\n", now)
    for second in range(20):
        harness.tick(now + second)
    if restarts:
        harness.restart()
    harness.feed(
        "".join(f"{format_timestamp(now + 20 + i / 1000)} up\n" for i in range(300)), now + 21
    )
    for second in range(21, 60):
        harness.tick(now + second)
    lines = harness.values("lines")
    assert (sum(lines.values()), harness.skipped) == (330, {})
    assert max(lines) < 30 + pause + 60
    harness.tick(now + 3700)
    assert max(harness.values("lines")) < 30 + pause + 3700


def test_watermark_in_future_is_rewound_by_first_on_time_line(tmp_path):
    harness = Harness(tmp_path, format="text", step=10)
    harness.feed("".join(f"{format_timestamp(START + 3600 + i)} up\n" for i in range(60)), START)
    harness.tick(START + 5)
    assert min(harness.values("lines")) == 3600
    harness.restart()
    feed_live_seconds(harness, range(10, 60))
    assert harness.skipped == {}
    assert [harness.values("lines")[start] for start in (10, 20, 30, 40)] == [10] * 4


def test_lines_buffered_for_format_detection_hold_watermark():
    harness = Harness(step=1)
    feed_live_seconds(harness, range(40), "busy")
    harness.feed(f"{format_timestamp(START + 40)} quiet\n" * 2, START + 40, "quiet")
    feed_live_seconds(harness, range(40, 60), "busy")
    assert (harness.values("lines")[40], harness.skipped) == (3, {})
    assert max(harness.values("lines")) == 56


@pytest.mark.parametrize(("late_seconds", "expected_delay"), [([100], 3), ([100, 700], 28)])
def test_out_of_order_delay_is_kept_only_if_it_recurs(late_seconds, expected_delay):
    """A record 20 s behind its predecessor adds 25 s to the step and the 2 s margin."""
    harness = Harness(step=1)
    for second in range(0, 2401, 20):
        delays = [40, 0] if second in late_seconds else [0]
        harness.feed(make_records(*(second - delay for delay in delays)), START + second)
        harness.tick(START + second)
    assert max(harness.values("lines")) == 2400 - expected_delay


def test_tick_that_trails_old_data_does_not_close_windows_up_to_wall_clock():
    """A batch may be ingested between the estimate of a tick's time and the tick itself."""
    harness, times = Harness(step=60), range(START, START + 6000, 60)
    harness.feed("".join(make_table_lines(times, load=[1] * len(times))), now=LATER)
    harness.tick(START + 3000)
    harness.tick(LATER + 5)
    assert harness.alerts == []
    assert len(harness.values("load")) == len(times) - 1
