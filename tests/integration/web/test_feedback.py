"""Verdicts, from the command to the sink."""

import json
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from isolarm.api import InputError
from isolarm.state.scopes import Changes
from isolarm.store.database import Database
from isolarm.store.incidents import Incident
from support.alerts import NOON, make_escalated_alert, make_firing_alert, make_resolved_alert
from support.page import WebClient, generate_fleet_table

HISTORY_MINUTES = 400


class FeedbackHarness:
    """A daemon that follows one host's table. `spikes` maps a start minute to a magnitude."""

    def __init__(self, daemon, receiver, directory, spikes, **config):
        minutes = 1500
        faults = [("db-1", minutes - start, 3, size) for start, size in spikes.items()]
        self._lines = generate_fleet_table(faults, ["db-1"], minutes, end=time.time() - 86400)
        self._table, self._line_count, self.receiver = directory / "fleet.csv", 0, receiver
        self._append_rows(HISTORY_MINUTES)
        source = {"type": "file", "paths": "fleet.csv", "by": ["host"], "labels": {"team": "ops"}}
        source["lateness"] = "1s"
        config |= {"web": {"listen": 0}, "sources": {"fleet": source}, "sinks": receiver.sinks}
        self.daemon = daemon(config)
        self.site = WebClient(self.daemon)
        self.advance_to(HISTORY_MINUTES)

    def advance_to(self, minute):
        self._append_rows(minute)
        self.daemon.wait_for(lambda: len(self.daemon.read_windows("latency_ms")) >= minute - 2)

    def get_alerts(self, event="opened"):
        return [alert for alert in self.receiver.alerts if alert["event"] == event]

    def wait_for_alert(self, count, event="opened"):
        return self.daemon.wait_for(lambda: self.get_alerts(event)[count - 1 :])[0]

    def run_feedback(self, *arguments, **options):
        return self.daemon.run_cli("feedback", *arguments, **options).stdout

    def _append_rows(self, minute):
        with self._table.open("a") as table:
            table.writelines(self._lines[self._line_count : minute])
        self._line_count = minute


@pytest.fixture
def create_harness(daemon, receiver, tmp_path):
    return lambda spikes, **config: FeedbackHarness(daemon, receiver, tmp_path, spikes, **config)


def test_false_verdict_suppresses_reminders_and_similar_incident_until_undone(create_harness):
    harness = create_harness({410: 3, 900: 3}, remind_every="1s")
    harness.advance_to(416)
    first = harness.wait_for_alert(1, "reminder")["id"]
    assert f"Marked {first} false" in harness.run_feedback(first[:5], "false")
    harness.daemon.wait_for(
        lambda: not harness.site.get_json("/api/deliveries")["sinks"][0]["queued"]
    )
    reminders, since = len(harness.get_alerts("reminder")), time.time()
    harness.daemon.wait_for(lambda: time.time() > since + 2.2)
    assert len(harness.get_alerts("reminder")) == reminders
    harness.advance_to(500)
    assert harness.wait_for_alert(1, "resolved")["id"] == first

    harness.daemon.stop()
    harness.site = WebClient(harness.daemon.start())
    harness.advance_to(906)
    (second,) = harness.daemon.wait_for(lambda: harness.site.list_incidents("show=stopped"))
    assert first in second["not_sent"]
    assert harness.site.get_json("/api/status")["open"] == {"critical": 0, "warning": 0, "held": 1}
    assert "marked false; stopped 1" in harness.run_feedback()
    assert second["alert"]["id"] in harness.run_feedback(first).partition("has stopped")[2]
    assert second["alert"]["id"] in harness.site.request(f"/incidents/{first}").text
    assert len(harness.get_alerts()) == 1

    harness.run_feedback(first, "undo")
    assert harness.wait_for_alert(2)["id"] == second["alert"]["id"]
    assert harness.run_feedback() == "No verdicts.\n"


def test_false_verdict_on_warning_does_not_mute_escalation():
    dismissed = Incident(make_firing_alert(), announced=True, verdict="false", judged_as="warning")
    assert dismissed.outgoing_alert.muted
    assert replace(dismissed, alert=make_escalated_alert()).outgoing_alert.muted is None


def test_verdict_exempts_incident_from_retention(tmp_path):
    with closing(Database(tmp_path)) as database:
        for incident_id, verdict, day in [("a1", "false", 0), ("a2", None, 0), ("b1", None, 100)]:
            database.incidents.put(
                Incident(make_resolved_alert(incident_id), True, verdict), NOON + 86400 * day
            )
            database.commit(Changes([], {}))
        assert database.incidents.get_by_prefix("A").verdict == "false"
        with pytest.raises(InputError, match="several incidents"):
            database.incidents.get_by_prefix("")


def test_real_verdict_note_is_quoted_and_exported_as_label(create_harness, cli, tmp_path):
    harness = create_harness({410: 3, 900: 4.5})
    harness.advance_to(500)
    first = harness.wait_for_alert(1, "resolved")["id"]
    assert json.loads(harness.run_feedback(first, "real", "--note", "disk\nfull", "--json"))["note"]
    harness.advance_to(1000)
    assert harness.wait_for_alert(2)["note"] == "disk full"
    harness.daemon.stop()

    labels = tmp_path / "labels.csv"
    harness.run_feedback("--export", labels)
    header, row = labels.read_text().splitlines()
    assert header == "start,end,source,incident"
    assert row.endswith(f"Z,fleet,{first}")
    replayed = cli("replay", "-c", harness.daemon.config_path, "--labels", labels).stdout
    assert "1 of 1" in replayed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["abc", "--note", "x"], "--note goes with a verdict"),
        (["abc", "wrong"], "'wrong' is not one of"),
        (["../status", "false"], "not an incident's id"),
        (["abc", "--export", "-"], "takes no ID"),
    ],
)
def test_invalid_arguments_are_reported(cli, arguments, message):
    assert message in cli("feedback", *arguments, code=2).stderr
