"""The stages that handle the windows of all streams at once, against one stream at a time."""

from datetime import UTC

import numpy as np
import pytest
from msgspec import msgpack

from isolarm.api import Sample, Series
from isolarm.cluster.encoded_windows import WindowDecoder, encode_windows
from isolarm.cluster.messages import ScoreWindows
from isolarm.cluster.wire import MAX_CHUNK_BYTES
from isolarm.delivery.settings import StreamMatch
from isolarm.delivery.silencer import Silencer
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.engine.exclusions import ExclusionMatcher
from isolarm.engine.pipeline import Pipeline
from isolarm.engine.settings import SourceSettings
from isolarm.registry import get_default_registry
from isolarm.state import State
from isolarm.store.migrations import migrate_message
from support.engine import START, Harness


def make_table(seed, stream_count, max_windows=5):
    rng = np.random.default_rng(seed)
    layouts = [tuple(Series(f"m{index}") for index in range(width)) for width in (1, 2, 7)]
    batches = []
    for index in range(stream_count):
        metrics, count = layouts[rng.integers(3)], rng.integers(1, max_windows + 1)
        starts = START + 10.0 * (rng.integers(5) + np.arange(count))
        values = rng.normal(size=(count, len(metrics)))
        batches.append(WindowBatch((("host", f"h{index}"),), metrics, starts, values, starts > 0))
    return WindowTable.from_batches(batches)


def list_rows(*tables):
    return [
        (batch.labels, batch.metrics, *row)
        for table in tables
        for batch in table.iter_batches()
        for row in zip(batch.starts.tolist(), batch.values.tolist(), batch.learn, strict=True)
    ]


class RecordingScorer:
    def __init__(self):
        self.values = {}

    def score_windows(self, table, until):
        for labels, metrics, start, row, _ in list_rows(table):
            for metric, value in zip(metrics, row, strict=True):
                if not np.isnan(value):
                    self.values[labels, metric.name, start - START] = value
        return []

    def record_downtime(self, start, end):
        pass

    def end_history(self):
        return []


def score_samples(samples, downtimes):
    """Return the values that reach the scorer, if windows close every 30 seconds."""
    scorer, harness = RecordingScorer(), Harness()
    settings, registry = SourceSettings(step=10), get_default_registry()
    harness.pipeline = Pipeline(
        "app", settings, registry, State(keep=False), harness, create_scorer=lambda _: scorer
    )
    for now in range(START, START + 900, 30):
        # This stream makes event time advance equally in every run.
        due = [Sample("tick", 1, time=now), *(s for s in samples if now - 30 < s.time <= now)]
        harness.feed(due, now)
        for start, end in downtimes:
            if now - 30 < START + start <= now:
                harness.pipeline.record_downtime(START + start, START + end)
        harness.tick(now)
    return scorer.values


@pytest.mark.parametrize("seed", range(3))
def test_streams_close_together_as_they_do_alone(seed):
    rng = np.random.default_rng(seed)
    kinds = ["gauge", "count", "timer", "counter", "set"]
    streams = [
        [
            Sample(kind, rng.integers(1, 9), {"host": f"h{index}"}, kind, START + time)
            for time in np.sort(rng.uniform(0, 800, rng.integers(5, 200)))
            for kind in [str(rng.choice(kinds[: index + 1]))]
        ]
        for index in range(5)
    ]
    downtimes = [(205, 238), (513, 514)]
    expected = {}
    for samples in streams:
        expected |= score_samples(samples, downtimes)
    merged = sorted((sample for samples in streams for sample in samples), key=lambda s: s.time)
    assert score_samples(merged, downtimes) == expected
    assert expected != score_samples(merged, [])


def test_exclusions_match_each_stream_against_each_silence():
    silencer = Silencer([], UTC, State(keep=False))
    matcher = ExclusionMatcher(silencer, "app", {"zone": "a"}, {"agent": "x", "host": "default"})
    matches = [
        {"labels": {"host": "h1*", "zone": "a"}},
        {"labels": {"host": "*2", "agent": "x"}},
        {"source": "db"},
    ]
    for index, match in enumerate(matches):
        silencer.add(StreamMatch(**match), 25, "", START + 15 * index)
        table = make_table(index, 40)
        matcher.mark_excluded_windows(table)
        assert 0 < table.learn.mean() < 1
        for batch in table.iter_batches():
            labels = {"agent": "x", **dict(batch.labels), "zone": "a"}
            expected = [
                not any(
                    silence.matches_stream("app", labels)
                    and silence.starts_at.timestamp() <= start < silence.ends_at.timestamp()
                    for silence in silencer.list_silences(0)
                )
                for start in batch.starts
            ]
            assert batch.learn.tolist() == expected


@pytest.mark.parametrize(("stream_count", "max_windows"), [(0, 1), (9, 5), (9000, 2), (3, 30000)])
def test_windows_survive_messages_of_bounded_size(stream_count, max_windows):
    table, decoder = make_table(0, stream_count, max_windows), WindowDecoder()
    chunks = list(encode_windows(table))
    assert max(len(msgpack.encode(chunk)) for chunk in chunks) <= MAX_CHUNK_BYTES
    assert list_rows(*map(decoder.decode_windows, chunks)) == list_rows(table)


def test_truncated_message_is_rejected():
    [chunk] = encode_windows(make_table(0, 3))
    chunk.values = chunk.values[:-8]
    with pytest.raises(ValueError, match="inconsistent lengths"):
        WindowDecoder().decode_windows(chunk)


@pytest.mark.parametrize("stream_count", [0, 6])
def test_format1_message_with_a_split_stream_is_converted(stream_count):
    table = make_table(0, stream_count)
    rows = [
        [batch.labels, msgpack.encode(batch.metrics)]
        + [array[part].tobytes() for array in (batch.starts, batch.values, batch.learn)]
        for batch in table.iter_batches()
        for part in (slice(2), slice(2, None))
        if len(batch.starts[part])
    ]
    call = {"type": "Observe", "rows": rows, "until": 1.0, "older": 0, "births": []}
    converted = msgpack.encode(migrate_message({"type": "Update", "call": call})["call"])
    decoded = WindowDecoder().decode_windows(msgpack.decode(converted, type=ScoreWindows).windows)
    assert (decoded.labels, list_rows(decoded)) == (table.labels, list_rows(table))
