"""A failed call of a pipeline leaves no trace, and a removed source's state is kept."""

import random
import sqlite3

import pytest
import yaml

from isolarm.api import Batch, Lines, Record, Records, Sample, Samples
from isolarm.config.loading import load_config
from isolarm.daemon.bad_records import BadRecordSearch
from isolarm.daemon.state import DaemonState
from isolarm.delivery.settings import StreamMatch
from isolarm.engine.pipeline import Pipeline
from support.engine import LATER, make_spike_table

HOUR, DAY = 3600, 86400


class StateHarness:
    def __init__(self, directory):
        directory.mkdir(exist_ok=True)
        self.path, self.windows_path = directory / "isolarm.yaml", directory / "windows.csv"
        self.now = LATER
        self.state = DaemonState(self.write_config(app={}), self.windows_path, self.now)

    def write_config(self, **sources):
        sources = {name: {"type": "host", "step": 60, **item} for name, item in sources.items()}
        self.path.write_text(yaml.safe_dump({"sources": sources}))
        return load_config(self.path)

    def reload(self, **sources):
        self.state.reconfigure(self.write_config(**sources))

    def restart(self, **sources):
        self.state.close(self.now)
        self.state = DaemonState(self.write_config(**sources), self.windows_path, self.now)

    def feed(self, lines):
        batch = Batch(Lines("".join(lines).encode()), backlog=[""])
        return self.state.ingest("app", batch, self.now) is not None

    def advance(self, seconds, interval=HOUR):
        for _ in range(seconds // interval):
            self.now += interval
            self.state.tick(self.now, {})

    def list_open_ids(self):
        return [alert.id for alert in self.state.alerts.list_open_alerts()]


@pytest.fixture
def harness(tmp_path):
    instance = StateHarness(tmp_path)
    yield instance
    instance.state.close(instance.now)


def raise_disk_full(changes):
    raise sqlite3.OperationalError("database or disk is full")


@pytest.mark.parametrize("seed", range(2))
def test_failures_and_retries_give_results_of_undisturbed_run(harness, tmp_path, monkeypatch, seed):
    """Each failure comes after the whole call, and some last for the repeated calls too."""
    lines, rng = make_spike_table(rows=800, spikes=[700]), random.Random(seed)
    chunks = [lines[start : start + 50] for start in range(0, len(lines), 50)]
    expected = StateHarness(tmp_path / "expected")
    assert all(map(expected.feed, chunks))
    expected.state.commit()
    original_ingest, failures = Pipeline.ingest, []

    def ingest_then_fail(*arguments):
        original_ingest(*arguments)
        if failures:
            raise failures.pop()

    monkeypatch.setattr(Pipeline, "ingest", ingest_then_fail)
    monkeypatch.setattr("isolarm.daemon.state.MAX_RETRY_FRACTION", float("inf"))
    for chunk in chunks:
        failures += [KeyError()] * rng.randrange(3)
        while True:
            is_ingested = harness.feed(chunk)
            with monkeypatch.context() as patch:
                if rng.random() < 0.5:
                    patch.setattr(harness.state.database, "commit", raise_disk_full)
                if rng.random() < 0.5:
                    harness.state.commit()
            if is_ingested:
                break
    assert harness.state.commit()
    assert harness.windows_path.read_text() == expected.windows_path.read_text()
    actual_incidents, expected_incidents = (
        item.state.database.incidents.search("", None, None, 9, 0) for item in (harness, expected)
    )
    assert actual_incidents == expected_incidents
    assert actual_incidents[1] == 1
    assert harness.state.pipelines["app"].ingestor.received["rows"] == 800
    expected.state.close(LATER)


@pytest.mark.parametrize(("failure_count", "lost_count"), [(2, 0), (99, 1)])
def test_window_is_skipped_only_if_scoring_keeps_failing(
    harness, monkeypatch, failure_count, lost_count
):
    state, failures = harness.state, [KeyError()] * failure_count
    state.ingest("app", Batch([Sample("x", 1)]), LATER)
    scorer_type = type(state.pipelines["app"].scorer)
    original_score = scorer_type.score_windows

    def score_or_fail(*arguments):
        if failures:
            raise failures.pop()
        return original_score(*arguments)

    monkeypatch.setattr(scorer_type, "score_windows", score_or_fail)
    for now in range(LATER + 65, LATER + 90):
        state.tick(now, {"app": now})
    assert state.pipelines["app"].ingestor.skipped["failed_windows"] == lost_count
    assert len(state.pipelines["app"].list_streams()) == 1 - lost_count
    assert len(state.alerts.list_health_alerts()) == lost_count


@pytest.mark.parametrize(
    ("convert", "list_numbers"),
    [
        (
            lambda numbers: Lines(b"".join(b"%d\n" % number for number in numbers)),
            lambda data: list(map(int, data.data.split())),
        ),
        (
            lambda numbers: Samples.of(Sample("x", number) for number in numbers),
            lambda data: data.values.tolist(),
        ),
        (
            lambda numbers: Records.of(Record("x", fields={"n": number}) for number in numbers),
            lambda data: [int(data.data[slice(*data.fields[i, 2:])]) for i in data.fields[:, 0]],
        ),
        (list, list),
    ],
)
def test_search_removes_exactly_the_bad_records(convert, list_numbers):
    bad_numbers = {0, 40, 41, 99}
    search = BadRecordSearch(Batch(convert(range(100)), "position"))
    while not search.is_done:
        numbers = list_numbers(search.build_probe().data)
        search.record_result(has_passed=bad_numbers.isdisjoint(numbers))
    result = search.build_result()
    assert list_numbers(result.data) == sorted(set(range(100)) - bad_numbers)
    assert (result.position, result.dropped["bad_records"]) == ("position", 4)


@pytest.mark.parametrize("method", ["reload", "restart"])
@pytest.mark.parametrize("sources", [{}, {"ap": {}}, {"app": {"step": 30}}])
def test_reverted_change_restores_learning_and_open_incident(harness, method, sources):
    harness.feed(make_spike_table(rows=720, spikes=range(700, 720, 4)))
    streams, open_ids = harness.state.pipelines["app"].list_streams(), harness.list_open_ids()
    assert len(open_ids) == 1
    getattr(harness, method)(**sources)
    assert harness.list_open_ids() == []
    harness.advance(14 * DAY)
    getattr(harness, method)(app={})
    assert harness.list_open_ids() == open_ids
    harness.restart(app={})
    assert harness.state.pipelines["app"].list_streams() == streams


def test_removed_state_is_deleted_after_fifteen_days(harness):
    harness.feed(make_spike_table(rows=100, spikes=[]))
    harness.reload()
    harness.advance(15 * DAY + HOUR)
    assert harness.state.commit()
    assert not list(harness.state.database.read_rows("retired sources"))


def test_clock_jump_ahead_and_back_deletes_nothing(harness):
    harness.feed(make_spike_table(rows=800, spikes=[700]))
    harness.advance(HOUR)
    silence = harness.state.alerts.silencer.add(StreamMatch(source=["db"]), DAY, "", harness.now)
    harness.reload()
    harness.now += 400 * DAY
    harness.advance(5 * HOUR)
    harness.restart(app={"step": 30})
    harness.feed(make_spike_table(rows=800, spikes=[600], step=30))
    harness.advance(HOUR)
    assert harness.state.commit()
    harness.now = LATER + 8 * HOUR
    harness.advance(HOUR)
    harness.reload(app={})
    assert harness.state.alerts.silencer.list_silences(harness.now) == [silence]
    assert harness.state.pipelines["app"].list_streams()
    assert harness.state.database.incidents.search("", None, None, 9, 0)[1] == 2


def test_expiry_resumes_a_day_after_long_downtime(harness):
    harness.feed(make_spike_table(rows=100, spikes=[]))
    harness.advance(HOUR)
    harness.reload()
    harness.now += 20 * DAY
    harness.advance(DAY + HOUR)
    harness.reload(app={})
    assert harness.state.pipelines["app"].list_streams() == []
