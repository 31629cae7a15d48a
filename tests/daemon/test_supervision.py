"""Plugins that raise, hang or return invalid data."""

import time

import numpy as np
import pytest
import structlog
import yaml

from isolarm.api import Batch, Lines, Record, Records, Sample, Samples, Series
from isolarm.config.loading import load_config
from isolarm.daemon.state import DaemonState
from isolarm.daemon.validation import ContractError, validate_batch
from support.engine import LATER, make_spike_table

FAULTS = {
    "raise KeyError('oops')": "KeyError: 'oops'",
    "raise TimeoutError('its own')": "TimeoutError: its own",
    "sys.exit(3)": "SystemExit",
    "time.sleep(600)": "timed out after",
    "return 'invalid'": "failed",
}


@pytest.fixture
def daemon_state(tmp_path):
    states = []

    def create_state(**source):
        path = tmp_path / "isolarm.yaml"
        sources = {"app": {"type": "host", **source}}
        path.write_text(yaml.safe_dump({"plugin_dirs": ["plugins"], "sources": sources}))
        states.append(DaemonState(load_config(path), None, LATER))
        return states[-1]

    with structlog.testing.capture_logs():  # The default traceback renderer takes seconds.
        yield create_state
    states[-1].close(LATER)


def choose_timeout(fault):
    return "0.5s" if "sleep" in fault else "20s"


def feed_lines(state, lines):
    state.ingest("app", Batch(Lines("".join(lines).encode())), LATER)


def feed_table(state, lines):
    state.ingest("app", Batch(Lines("".join(lines).encode()), backlog=[""]), LATER)
    state.ingest("app", Batch(), LATER)
    state.tick(LATER, {"app": LATER})


def list_stored_alerts(state):
    assert state.commit()
    incidents, _ = state.database.incidents.search("", None, None, limit=9, offset=0)
    return [incident.alert for incident in incidents]


def collect_health_summaries(state):
    for second in range(25):
        state.tick(LATER + second, {})
    return [alert.summary for alert in state.alerts.list_health_alerts()]


DETECTOR = """
    class Flaky(Detector):
        def fit(self, rows):
            if "{method}" == "fit" and os.path.exists("{fault_flag}"):
                {fault}
            self.centre = np.mean(rows, axis=0)
            return self

        def score(self, rows):
            if "{method}" == "score" and os.path.exists("{fault_flag}"):
                {fault}
            return np.abs(rows - self.centre).max(axis=1)
"""


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        *(("score", fault) for fault in FAULTS),
        ("score", "return np.full(len(rows), np.nan)"),
        ("fit", "raise KeyError('oops')"),
    ],
)
def test_failing_detector_is_excluded_and_other_members_alert(
    daemon_state, plugin, tmp_path, method, fault
):
    plugin("flaky", DETECTOR.format(method=method, fault=fault, fault_flag=tmp_path))
    members = ["iforest", "zscore", {"type": "flaky", "weight": 100}]
    state = daemon_state(detect={"detectors": members}, hang_after=choose_timeout(fault))
    feed_table(state, make_spike_table(rows=720, spikes=[700]))
    (alert,) = list_stored_alerts(state)
    assert {"iforest", "zscore"} == set(alert.votes) & {"iforest", "zscore", "flaky"}
    assert alert.path_length is not None
    (problem,) = collect_health_summaries(state)
    assert "without a detector: the detector flaky" in problem
    assert FAULTS.get(fault, "finite") in problem


def test_recovered_detector_votes_again_without_false_alert(daemon_state, plugin, tmp_path):
    fault_flag, lines = tmp_path / "broken", make_spike_table(spikes=[600, 1400])
    fault_flag.touch()
    plugin("flaky", DETECTOR.format(method="score", fault="1 / 0", fault_flag=fault_flag))
    state = daemon_state(detect={"detectors": ["iforest", "flaky"]})
    feed_table(state, lines[:700])  # the first spike runs the plugins
    assert collect_health_summaries(state)
    fault_flag.unlink()
    feed_table(state, lines[700:1420])
    alert, first = list_stored_alerts(state)
    assert "flaky" not in first.votes
    assert alert.votes["flaky"] > 2
    state.tick(LATER + 40, {})
    assert state.alerts.list_health_alerts() == []


PARSER = """
    class Numbered(Parser):
        seen = 0

        def parse(self, lines):
            self.seen += 1
            if b"poison" in lines.data:
                {fault}
            return [Sample("value", 1) for _ in lines.data.splitlines()]

        def save(self):
            return self.seen

        def restore(self, saved):
            self.seen = saved

        @classmethod
        def sniff(cls, lines):
            if b"poison" in lines.data:
                {fault}
            return float(lines.data.startswith(b"good"))
"""


@pytest.mark.parametrize("fault", FAULTS)
def test_parser_failure_rejects_batch_and_restores_state(daemon_state, plugin, fault):
    plugin("numbered", PARSER.format(fault=fault))
    state = daemon_state(hang_after=choose_timeout(fault))
    feed_lines(state, ["good\n"] * 3)
    assert state.commit()
    assert state.ingest("app", Batch(Lines(b"good\npoison\n"), "end"), LATER) is None
    assert "the parser numbered" in state.health["app"].last_error
    assert FAULTS[fault] in state.health["app"].last_error
    time.sleep(state.get_parser_backoff("app"))
    feed_lines(state, ["good\n"])
    pipeline = state.pipelines["app"]
    assert (pipeline.ingestor.received["samples"], pipeline.position.value) == (4, None)
    assert pipeline.ingestor.parsers._dump("") == ("numbered", 2)


@pytest.mark.parametrize("fault", FAULTS)
def test_sniff_failure_does_not_affect_other_formats(daemon_state, plugin, fault):
    plugin("numbered", PARSER.format(fault=fault))
    state = daemon_state(hang_after=choose_timeout(fault))
    feed_lines(state, ['{"level": "info", "msg": "poison"}\n'] * 40)
    assert state.pipelines["app"].ingestor.parsers.formats == {"json"}
    assert collect_health_summaries(state) == []


def test_state_of_removed_parser_does_not_prevent_start(daemon_state, plugin):
    directory = plugin("numbered", PARSER.format(fault="pass"))
    first = daemon_state()
    feed_lines(first, ["good\n"])
    first.close(LATER)
    (directory / "numbered.py").unlink()
    second = daemon_state()
    feed_lines(second, ["good\n"] * 40)
    assert second.pipelines["app"].ingestor.received["records"] == 40


def replace_attributes(parsed, **changes):
    for name, value in changes.items():
        setattr(parsed, name, value)
    return parsed, None


@pytest.mark.parametrize(
    "item",
    [
        Sample("a", 1),
        (7, None),
        ("one line", None),
        ([Sample("a", "high")], None),
        ([Sample("a", 1), Record("b")], None),
        ([Sample(None, 1)], None),
        ([Sample("a", 1, kind="rate")], None),
        (Samples.from_values(0, {Series("a", direction="sideways"): 1}), None),
        (Samples.from_values(0, {Series("a", limit="high"): 1}), None),
        (Lines(b"line\n", written="now"), None),
        ([], object()),
        (Lines(b"half a line"), None),
        Batch(backlog="origin"),
        Batch(dropped={"lost": "many"}),
        replace_attributes(Samples.from_values(0, {Series("a"): 1}), series=np.array([5])),
        replace_attributes(Samples.from_values(0, {Series("a"): 1}), times=np.zeros(3)),
        replace_attributes(Records.of([Record("a")]), lines=np.array([[0, 99]])),
        replace_attributes(Records.of([Record("a")]), fields=np.array([[1, 0, 0, 1]])),
    ],
)
def test_invalid_batch_raises_contract_error(item):
    with pytest.raises(ContractError):
        validate_batch(item)
