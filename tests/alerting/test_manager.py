"""Which sink is sent which alert, and when, in simulated time."""

import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from structlog.testing import capture_logs

from isolarm.api import DeliveryError, InputError
from isolarm.api.message import Message
from isolarm.delivery import outbox
from isolarm.delivery.settings import AlertSettings
from support.alert_harness import DOWN, HOUR, REFUSED, SECTIONS, Harness
from support.alerts import (
    NOON,
    make_escalated_alert,
    make_firing_alert,
    make_resolved_alert,
    make_sink_spec,
)


def test_incident_sends_open_escalation_reminder_and_resolution():
    harness = Harness("{remind_every: 1h, public_url: 'https://isolarm.test/ops/'}")
    harness.submit(make_firing_alert(), make_firing_alert())
    harness.submit(make_escalated_alert(), make_escalated_alert())
    harness.restart()
    harness.wait(HOUR + 100)
    harness.submit(make_resolved_alert(), make_resolved_alert())
    assert harness.list_events() == ["a opened", "a escalated", "a reminder", "a resolved"]
    assert harness.list_alerts()[0].link == "https://isolarm.test/ops/incidents/a"
    assert harness.list_alerts()[2].remarks[0].startswith("Open for 1h")
    rows = [scope for scope, _ in harness.rows if not scope.startswith("correlation")]
    assert len(rows) == 3, "only the sink's counts, the retention clock and the token key remain"


def test_alerts_are_sent_only_after_commit_attempt():
    harness = Harness()
    harness.submit(make_firing_alert(), wait_seconds=0)
    assert harness.dispatcher.pop_batch("hook", NOON + 10) is None
    assert harness.dispatcher.release(False, NOON) == ["hook"]
    assert "cannot save" in Message.of(harness.dispatcher.pop_batch("hook", NOON).alerts).body(1000)


def test_simultaneous_incidents_share_message_and_thread():
    harness = Harness(sinks=["batch", "hook"])
    hosts = [f"web-{number}" for number in range(200)]
    harness.submit(*map(make_firing_alert, hosts[:100]), wait_seconds=1)
    harness.submit(*map(make_firing_alert, hosts[100:]), wait_seconds=1)
    harness.submit(make_firing_alert("lone"), wait_seconds=2)
    harness.restart()
    harness.submit(*map(make_resolved_alert, hosts), make_resolved_alert("lone"))
    sent = [(len(batch.alerts), batch.receipt) for batch in harness.batches["batch"]]
    assert sent == [(200, None), (1, None), (200, "web-0"), (1, "lone")]
    assert len(harness.batches["hook"]) == 402


def test_simultaneous_resolutions_share_message():
    harness = Harness(sinks=["batch"])
    for key in "abcdefgh":
        harness.submit(make_firing_alert(key))
    harness.submit(*map(make_resolved_alert, "abcdefgh"))
    assert [(len(item.alerts), item.receipt) for item in harness.batches["batch"][8:]] == [
        (8, None)
    ]


def test_routes_select_sinks_and_unrouted_sink_gets_rest():
    config = """
    routes:
      - {labels: {host: test-*}, sinks: [], final: true}
      - {severity: critical, sinks: pager}
      - {source: db, sinks: [chat]}
    """
    harness = Harness(config, ["hook", "chat", "pager"])
    harness.submit(
        make_firing_alert("a"),
        make_firing_alert("b", source="db"),
        make_firing_alert("test-1", severity="critical"),
    )
    harness.submit(make_escalated_alert("a"))
    harness.submit(make_resolved_alert("a"))
    assert harness.list_events("pager") == ["a opened", "a resolved"]
    assert harness.list_events("chat") == ["b opened"]
    assert harness.list_events("hook") == ["a opened", "b opened", "a escalated", "a resolved"]


def test_unknown_names_in_rules_are_errors():
    config = "{routes: [{source: ap, sinks: opps}], inhibit: [{when: {source: 'x*'}, hold: {}}]}"
    assert dict(Harness(config).settings.find_unknown_names(["app"], ["ops"])) == {
        ("routes", 0, "sinks"): "unknown sink 'opps'; did you mean ops?",
        ("routes", 0, "source"): "unknown source 'ap'; did you mean app?",
        ("inhibit", 0, "when", "source"): "unknown source 'x*'; expected app, isolarm",
    }


def test_reload_sends_no_duplicate_or_unmatched_resolution():
    harness = Harness()
    harness.submit(make_firing_alert())
    harness.settings = AlertSettings(routes=[{"source": "other", "sinks": "hook"}])
    harness.sinks["chat"] = make_sink_spec(SECTIONS["chat"])
    harness.manager.reconfigure(harness.settings, harness.sinks, UTC)
    harness.wait(10)
    harness.submit(make_resolved_alert())
    assert harness.list_events("hook") == ["a opened", "a resolved"]
    assert harness.list_events("chat") == []


def test_incident_is_inhibited_while_cause_is_open():
    harness = Harness("inhibit: [{when: {source: db}, hold: {source: app}, same: dc}]")
    east, west = {"labels": {"dc": "east"}}, {"labels": {"dc": "west"}}
    harness.submit(
        make_firing_alert("a", **east),
        make_firing_alert("b", **east),
        make_firing_alert("c", **west),
        wait_seconds=1,
    )
    harness.submit(make_firing_alert("db", source="db", **east))
    assert harness.describe_suppression("a") == "inhibited by incident db"
    harness.submit(make_resolved_alert("b", **east), make_resolved_alert("db", source="db", **east))
    assert harness.list_events() == ["db opened", "c opened", "db resolved", "a opened"]
    assert harness.manager.unannounced.value == {"inhibited": 1}


def test_mutually_inhibiting_incidents_are_both_sent():
    rules = "[{when: {source: db}, hold: {source: app}}, {when: {source: app}, hold: {source: db}}]"
    harness = Harness(f"inhibit: {rules}")
    harness.submit(make_firing_alert("a"), make_firing_alert("b", source="db"))
    assert harness.list_events() == ["a opened", "b opened"]


def test_feedback_mutes_until_escalation_and_note_is_quoted():
    harness = Harness("inhibit: [{when: {labels: {host: a}}, hold: {}}]")
    harness.submit(
        make_firing_alert("a", muted="like 7f3a"), make_firing_alert("b", note="disk full")
    )
    assert (harness.list_events(), harness.describe_suppression("a")) == (["b opened"], "feedback")
    assert '"disk full"' in Message.of(harness.list_alerts()).body(1000)
    harness.submit(make_escalated_alert("a"))
    assert harness.list_events() == ["b opened", "a opened"]


def test_silence_survives_restart_and_open_incident_is_sent_at_expiry():
    harness = Harness()
    harness.submit(make_firing_alert("web-0"))
    silence = harness.add_silence(HOUR, labels={"host": "web-*"})
    harness.submit(make_firing_alert("web-1"), make_firing_alert("web-2"), make_firing_alert("db"))
    harness.restart()
    harness.submit(make_resolved_alert("web-0"), make_resolved_alert("web-1"))
    assert harness.describe_suppression("web-2") == f"silence {silence.id}"
    assert harness.list_events() == ["web-0 opened", "db opened", "web-0 resolved"]
    harness.wait(HOUR)
    assert harness.list_events()[3:] == ["web-2 opened"]


def test_silenced_windows_are_not_learnable_when_closed_late():
    harness = Harness()
    silence = harness.add_silence(HOUR, source="app")
    harness.wait(100)
    harness.manager.silencer.end_silence(silence.id, harness.now)
    starts = NOON + np.array([-60.0, 0, 60, 120])
    assert harness.manager.silencer.get_learnable_mask("app", {}, starts).tolist() == [
        True,
        False,
        False,
        True,
    ]
    assert harness.manager.silencer.get_learnable_mask("db", {}, starts).all()
    with pytest.raises(InputError, match="no silence"):
        harness.manager.silencer.end_silence(silence.id, harness.now)


def test_maintenance_follows_local_time_across_midnight_and_dst():
    zone = ZoneInfo("Europe/Lisbon")
    harness = Harness("maintenance: [{days: Friday, start: '23:30', duration: 1h}]", zone=zone)
    starts = np.arange(NOON + 77 * 86400, NOON + 93 * 86400, 1800)
    masked = starts[~harness.manager.silencer.get_learnable_mask("app", {}, starts)]
    assert [f"{datetime.fromtimestamp(item, zone):%b %d %H:%M}" for item in masked] == [
        *("Mar 28 23:30", "Mar 29 00:00", "Apr 04 23:30", "Apr 05 00:00")
    ]


def test_maintenance_suppresses_alerts():
    harness = Harness("maintenance: [{source: app, start: '11:30', duration: 1h}]")
    harness.submit(make_firing_alert("a"), make_firing_alert("b"))
    harness.submit(make_resolved_alert("a"))
    assert (harness.list_events(), harness.describe_suppression("b")) == ([], "maintenance")
    harness.wait(HOUR)
    assert harness.list_events() == ["b opened"]


def test_incident_within_maintenance_is_suppressed_when_detected_late():
    harness = Harness("maintenance: [{source: app, start: '11:30', duration: 1h}]")
    harness.wait(HOUR)
    harness.submit(
        make_firing_alert("a"),
        make_resolved_alert("a"),
        make_firing_alert("b", source="db"),
        make_resolved_alert("b", source="db"),
    )
    assert harness.list_events() == ["b opened", "b resolved"]


def test_retry_after_survives_restart():
    harness = Harness(sinks=["chat"])
    harness.errors["chat"] = DeliveryError("HTTP 429", after=90)
    harness.submit(make_firing_alert())
    harness.errors.clear()
    harness.submit(make_resolved_alert())
    harness.restart()
    harness.wait(80)
    assert harness.list_events("chat") == []
    harness.wait(10)
    assert [len(batch.alerts) for batch in harness.batches["chat"]] == [1, 1]
    assert harness.list_events("chat") == ["a opened", "a resolved"]


def test_backward_clock_jump_does_not_stall_delivery():
    harness = Harness()
    harness.errors["hook"] = DOWN
    harness.submit(make_firing_alert())
    harness.errors.clear()
    harness.now -= 86400
    harness.wait(2)
    assert harness.list_events() == ["a opened"]


def test_long_sink_outage_sends_digest_and_health_alerts():
    harness = Harness(sinks=["chat", "pager", "hook"])
    harness.errors = {"chat": DOWN, "pager": DOWN}
    for key in range(30):
        harness.submit(make_firing_alert(f"i{key}"), wait_seconds=20)
        harness.submit(make_resolved_alert(f"i{key}"))
    harness.submit(make_firing_alert("open"), wait_seconds=600)
    health = [alert.summary for alert in harness.list_alerts("hook") if alert.source == "isolarm"]
    assert sorted(health) == [f"alerts to {name} are delayed: HTTP 503" for name in harness.errors]

    harness.errors.clear()
    harness.wait(200)
    digest = Message.of(harness.batches["chat"][0].alerts)
    assert all(f"app i{key}" in digest.body(3000) for key in range(30))
    assert "Delivered late" in digest.body(1000)
    assert len(harness.batches["chat"]) <= 2, "a second may say that the pager is back"
    pages = [alert for alert in harness.list_alerts("pager") if alert.status == "firing"]
    assert [alert.id for alert in pages if alert.source == "app"] == ["open"]
    assert any(alert.summary.startswith("30 incidents began and ended") for alert in pages)
    assert [alert.resolution for alert in harness.list_alerts("hook")[-2:]] == ["recovered"] * 2


def test_rejected_alert_can_be_resent_with_resolution():
    harness = Harness(sinks=["hook", "chat"])
    harness.errors["hook"] = REFUSED
    harness.submit(make_firing_alert())
    harness.errors.clear()
    harness.submit(make_resolved_alert())
    harness.restart()
    [failure] = harness.dispatcher.list_failures()
    assert (harness.list_events(), failure.error, harness.status.failed) == ([], "HTTP 404", 1)
    assert any("isolarm resend" in alert.summary for alert in harness.list_alerts("chat"))
    harness.dispatcher.resend([failure], harness.now)
    harness.wait(1)
    assert (harness.list_events(), harness.status.failed) == (["a opened", "a resolved"], 0)


def test_rejected_alert_is_superseded_by_later_alert():
    harness = Harness()
    harness.submit(make_firing_alert())
    harness.errors["hook"] = REFUSED
    harness.submit(make_escalated_alert())
    harness.errors.clear()
    harness.submit(make_resolved_alert())
    assert (harness.list_events(), harness.dispatcher.list_failures()) == (
        ["a opened", "a resolved"],
        [],
    )


def test_repeatedly_failing_alert_does_not_block_queue():
    harness = Harness()
    harness.submit(make_firing_alert("poison"), make_firing_alert("b"), wait_seconds=0)
    harness.commit()
    attempts = []
    for minute in range(4):
        batch = harness.dispatcher.pop_batch("hook", NOON + 60 * minute)
        attempts.append(batch.alerts[0].id)
        harness.dispatcher.record_failure("hook", batch, DOWN, NOON + 60 * minute)
    assert attempts == ["poison"] * 3 + ["b"]


def test_full_queue_drops_oldest_and_counts_it(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 2)
    harness = Harness()
    harness.submit(*map(make_firing_alert, "abc"))
    harness.submit(make_resolved_alert("a"))
    assert harness.list_events() == ["b opened", "c opened"]
    assert harness.status.dropped == {
        "more than 2 incidents queued": 1,
        "its firing alert was dropped": 1,
    }


def test_resend_every_repeats_until_resolution():
    harness = Harness(sinks=["manager"])
    harness.submit(make_firing_alert())
    harness.restart()
    harness.wait(100)
    harness.submit(make_resolved_alert())
    harness.wait(300)
    assert harness.list_events("manager") == ["a opened", "a reminder", "a reminder", "a resolved"]


def test_health_alert_is_sent_once_regardless_of_routes():
    harness = Harness("routes: [{source: app, sinks: hook}]")
    for problem in ("the disk is full", "the disk is full", None, None):
        harness.manager.report_health({"part": "store"}, problem, harness.now)
        harness.wait(1)
        harness.restart()
        summaries = [alert.summary for alert in harness.manager.list_health_alerts()]
        assert summaries == ([problem] if problem else [])
    assert [alert.event for alert in harness.list_alerts()] == ["opened", "resolved"]


@pytest.mark.parametrize("seed", range(8))
def test_random_failures_and_restarts_preserve_alert_order(seed):
    rng = random.Random(seed)
    harness = Harness(sinks=["hook", "batch"])
    scripts = {
        f"i{n}": [
            make_firing_alert(f"i{n}"),
            make_escalated_alert(f"i{n}"),
            make_resolved_alert(f"i{n}"),
        ]
        for n in range(20)
    }
    while unfinished := [script for script in scripts.values() if script]:
        harness.errors = {
            name: rng.choice([DOWN, REFUSED]) for name in harness.sinks if rng.random() < 0.4
        }
        harness.submit(rng.choice(unfinished).pop(0), wait_seconds=rng.choice([1, 1, 5, 20]))
        if rng.random() < 0.2:
            harness.restart()
        if rng.random() < 0.2:
            harness.dispatcher.resend(harness.dispatcher.list_failures(), harness.now)
    harness.errors.clear()
    harness.dispatcher.resend(harness.dispatcher.list_failures(), harness.now)
    harness.wait(200)
    for name in harness.sinks:
        for key in scripts:
            events = [alert.event for alert in harness.list_alerts(name) if alert.id == key]
            assert events in (["opened", "escalated", "resolved"], ["opened", "resolved"])


@pytest.mark.parametrize("restart", [False, True])
def test_replacing_sink_reroutes_open_incidents_and_counts_rest(restart):
    harness = Harness()
    harness.submit(make_firing_alert("notified"))
    harness.errors["hook"] = DOWN
    harness.submit(make_firing_alert("open"), make_firing_alert("over"))
    harness.submit(make_resolved_alert("over"))
    harness.sinks = {"chat": make_sink_spec(SECTIONS["chat"])}
    with capture_logs() as logs:
        harness.restart() if restart else harness.manager.reconfigure(
            harness.settings, harness.sinks, UTC
        )
    harness.wait(5)
    assert harness.list_events("chat") == ["open opened"]
    assert harness.manager.unannounced.value == {"sink removed": 1}
    [entry] = logs
    assert (entry["sink"], entry["discarded_alerts"], entry["left_unresolved"]) == ("hook", 2, 1)


def test_pager_digest_resolves_after_one_hour():
    harness = Harness(sinks=["pager"])
    harness.errors["pager"] = DOWN
    harness.submit(
        make_firing_alert("a"),
        make_firing_alert("b"),
        make_resolved_alert("a"),
        make_resolved_alert("b"),
        wait_seconds=600,
    )
    harness.errors.clear()
    harness.wait(HOUR - 100)
    [digest] = harness.list_alerts("pager")
    harness.restart()
    harness.wait(2 * HOUR)
    assert harness.list_events("pager") == [f"{digest.id} opened", f"{digest.id} resolved"]


def test_discarding_rejected_alert_resolves_health_alerts():
    harness = Harness(sinks=["hook", "chat"])
    harness.errors["hook"] = DOWN
    harness.submit(make_firing_alert(), wait_seconds=200)
    harness.errors["hook"] = REFUSED
    harness.wait(100)
    assert "were refused" in harness.list_alerts("chat")[-1].summary
    harness.dispatcher.discard(harness.dispatcher.list_failures())
    harness.wait(100)
    assert (harness.manager.list_health_alerts(), harness.status.healthy) == ([], True)
