"""A stream that stops is reported; unknown time and usual pauses are not."""

import numpy as np

from support.scenarios import (
    DAY,
    HOUR,
    MONDAY,
    create_batch,
    create_detection,
    generate_noise,
    run_detection,
    score_batches,
    slice_batch,
)

END = MONDAY + 500 * 60


def create_warm_detection():
    detector = create_detection()
    score_batches(detector, [create_batch({"x": generate_noise(500)})], END)
    return detector


def test_no_data_opens_once_and_resolves_at_next_window():
    detector = create_warm_detection()
    assert score_batches(detector, [], END + 14 * 60) == []
    [alert] = score_batches(detector, [], END + HOUR)
    assert (alert.summary, alert.detected_at.timestamp()) == ("no data for 15m", END + 900)
    assert score_batches(detector, [], END + DAY) == []
    [end] = score_batches(
        detector, [create_batch({"x": [100]}, starts=[END + DAY])], END + DAY + 60
    )
    assert (end.id, end.resolution) == (alert.id, "reporting again")


def test_downtime_extends_timeout_even_if_recorded_early():
    detector, stream = create_detection(), create_batch({"x": generate_noise(500)})
    score_batches(detector, [slice_batch(stream, slice(498))], END - 120)
    detector.record_downtime(END, END + DAY)
    assert (
        score_batches(detector, [slice_batch(stream, slice(498, None))], END + DAY + 14 * 60) == []
    )
    assert len(score_batches(detector, [], END + DAY + 15 * 60)) == 1


def test_nightly_pause_is_learnt():
    starts = MONDAY + 300 * np.arange(7 * 288)
    starts = starts[starts % DAY > 6 * HOUR]
    alerts = run_detection({"x": generate_noise(len(starts))}, 300, starts)
    assert alerts
    assert max(alert.started_at.timestamp() for alert in alerts) < MONDAY + 3 * DAY


def test_removing_stream_resolves_its_incident():
    detector = create_warm_detection()
    [alert] = score_batches(detector, [], END + HOUR)
    [end] = detector.remove_stream(())
    assert (end.id, end.status) == (alert.id, "resolved")
    assert detector.list_streams() == detector.list_open_incidents() == []


def test_detection_carries_on_after_the_clock_is_set_back():
    starts = MONDAY + 60 * np.concatenate([np.arange(1000), np.arange(-5000, -4000)])
    values = generate_noise(2000)
    values[1500] = 300
    assert [
        alert.started_at.timestamp() for alert in run_detection({"x": values}, starts=starts)
    ] == [starts[1500]] * 2
