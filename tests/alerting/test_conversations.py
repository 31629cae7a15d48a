"""One group is one conversation: schedules in simulated time, and requests to service mocks."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from isolarm.alerting.notifications import OpenIncident
from isolarm.api import ChangeEvent, DeliveryError, Group, Suspect
from isolarm.api.groups import GroupAction
from isolarm.api.message import Message, alert_text
from isolarm.api.sinks import GroupUpdate
from isolarm.delivery.sender import Sender
from isolarm.delivery.settings import AlertSettings
from isolarm.query.actions import ActionRequest
from isolarm.query.service import QueryService
from isolarm.state import SavedDict
from support import services
from support.alert_harness import DOWN, HOUR, REFUSED, Harness, create_spec
from support.alerts import (
    NOON,
    deliver_alerts,
    make_escalated_alert,
    make_firing_alert,
    make_resolved_alert,
    make_sink_spec,
)
from support.services import MENTION, RUNBOOK


class MockHarness(Harness):
    """Sends each batch through the real sink to the mock `name`."""

    def __init__(self, name, server, config):
        super().__init__(config, sinks=())
        self.sinks = {"ops": make_sink_spec(services.build_sink_config(name, server.url))}
        self.restart()

    def send_batches(self, name):
        async def send(batch):
            sender = Sender(name, self.sinks[name], UTC)
            try:
                return sender.validate_receipt(await sender.send(batch.alerts, batch.receipt))
            finally:
                await sender.close(10)

        while batch := self.dispatcher.pop_batch(name, self.now):
            try:
                self.dispatcher.record_success(name, batch, asyncio.run(send(batch)))
            except DeliveryError as error:
                self.dispatcher.record_failure(name, batch, error, self.now)


@pytest.fixture
def apply_action(monkeypatch):
    def apply(harness, action, incident_id="a"):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: harness.now)
            actions = QueryService(harness.manager, None, NOON).actions
            actions.apply(
                get_group_id(harness, incident_id), ActionRequest(action=action, user="@ana")
            )
        harness.wait(3)

    return apply


def get_group_id(harness, incident_id="a"):
    return harness.manager.correlator.get_group_id(incident_id)


def list_group_events(harness, name):
    """Return the event of each update, except those about the daemon's health."""
    batches = [batch for batch in harness.batches[name] if batch.alerts[0].source == "app"]
    return [batch.alerts.event for batch in batches]


def make_recurrence(make_alert, key, hours):
    """Return an alert of a new incident on the stream of `a`, `hours` later."""
    alert, delay = make_alert(key, labels={"host": "a"}), timedelta(hours=hours)
    times = {name: getattr(alert, name) for name in ("started_at", "detected_at", "ended_at")}
    return replace(alert, **{name: time and time + delay for name, time in times.items()})


def describe_request(request):
    """Return what a request does in the chat: post, edit, reply or broadcast."""
    text = request.body.decode(errors="replace")
    if request.method == "PATCH" or request.path.endswith(("chat.update", "Text", "Caption")):
        return "edit"
    if '"reply_broadcast":true' in text:
        return "broadcast"
    return "reply" if "thread_ts" in text or "reply_parameters" in text else "post"


# The steps: opening, member, acknowledgement, escalation, first resolution, end, reopening, end.
EXPECTED_REQUESTS = {
    "slack_api": "post edit edit edit broadcast edit edit reply edit broadcast edit reply",
    "telegram": "post edit edit edit reply edit edit reply edit reply edit reply",
    "discord": "post edit edit edit post edit edit post edit post edit post",
    "google_chat": "post " * 8,
    **dict.fromkeys(["slack_webhook", "teams", "mattermost"], "post " * 6),
    "pagerduty": "post " * 5,
}


@pytest.mark.parametrize("name", EXPECTED_REQUESTS)
def test_outage_is_one_conversation_despite_dropped_connections_and_restarts(name, apply_action):
    config = f"routes: [{{metric: 'latency*', runbook: '{RUNBOOK}', mention: '{MENTION}'}}]"
    with services.MockServer(getattr(services, f"handle_{name}")) as server:
        harness = MockHarness(name, server, config)
        for step in (
            make_firing_alert("a"),
            make_firing_alert("b", summary="<!channel> @all www.evil.test"),
            "acknowledge",
            make_escalated_alert("b"),
            make_resolved_alert("a"),
            make_resolved_alert("b"),
            make_recurrence(make_firing_alert, "c", 2),
            make_recurrence(make_resolved_alert, "c", 2),
        ):
            server.script = [None]
            if step == "acknowledge":
                apply_action(harness, step)
            else:
                harness.now += 400 if step.id == "c" else 0
                harness.submit(step)
            harness.wait(3)
            harness.restart()
    assert server.violations == []
    requests = [r for r in server.accepted if not r.path.startswith(("/files", "/upload"))]
    assert list(map(describe_request, requests)) == EXPECTED_REQUESTS[name].split()
    bodies = [request.body.decode(errors="replace") for request in requests]
    assert RUNBOOK in bodies[0]
    assert (MENTION in bodies[0]) == (name not in ("teams", "pagerduty"))
    assert MENTION not in bodies[-1]
    assert any("Acknowledged by" in body for body in bodies[1:3])
    assert any("2nd time today" in body for body in bodies)
    if name == "google_chat":
        assert {r.json["thread"]["threadKey"] for r in requests} == {get_group_id(harness, "c")}
    if name == "pagerduty":
        assert {r.json["dedup_key"] for r in requests} == {get_group_id(harness, "c")}
        assert [r.json.get("payload", {}).get("severity") for r in requests] == [
            *("warning", "critical", None, "warning", None)
        ]


def test_pagerduty_resolves_incident_without_group_by_its_own_key():
    with services.MockServer(services.handle_pagerduty) as server:
        harness = MockHarness("pagerduty", server, "{}")
        harness.dispatcher.enqueue("ops", make_firing_alert("a"), NOON)
        harness.wait(1)
        harness.restart()
        group = Group(id="g", incident_count=1, started_at=datetime.fromtimestamp(NOON, UTC))
        harness.dispatcher.enqueue("ops", make_resolved_alert("a", group=group), NOON)
        harness.wait(1)
    events = [(r.json["event_action"], r.json["dedup_key"]) for r in server.accepted]
    assert events == [("trigger", "a"), ("resolve", "a")]


def test_throttled_sink_gets_one_update_in_five_minutes_and_webhook_gets_all():
    harness, keys = Harness(sinks=["chat", "hook"]), [f"i{index}" for index in range(22)]
    harness.submit(make_firing_alert("a"), wait_seconds=2)
    assert list_group_events(harness, "chat") == ["opened"]
    for key in keys:
        harness.submit(make_firing_alert(key), wait_seconds=30)
        harness.restart()
    harness.submit(*map(make_resolved_alert, ["a", *keys]), wait_seconds=2)
    assert list_group_events(harness, "chat") == ["opened", "updated", "updated", "resolved"]
    assert [len(batch.alerts) for batch in harness.batches["chat"]] == [1, 11, 21, 23]
    assert not any(alert.remarks for alert in harness.list_alerts("chat"))
    assert len(harness.batches["hook"]) == 46
    harness.wait(25 * HOUR)
    assert not [
        scope for scope, _ in harness.rows if scope.startswith("sinks") and "members" in scope
    ]


def test_critical_member_is_announced_even_if_it_resolves_while_throttled():
    harness = Harness(sinks=["chat", "bot"])
    harness.submit(make_firing_alert("a"))
    harness.submit(make_firing_alert("b", severity="critical"))
    assert list_group_events(harness, "chat") == ["opened", "escalated"]
    harness.submit(make_firing_alert("c", severity="critical"))
    assert harness.batches["bot"][-1].alerts.needs_notification
    harness.submit(make_resolved_alert("c"), wait_seconds=300)
    assert list_group_events(harness, "chat") == ["opened", "escalated", "updated"]
    assert "c: latency_ms: back to normal after 10m (critical)" in Message.of(
        harness.batches["chat"][-1].alerts
    ).body(3000)
    assert Message.of(harness.batches["chat"][-1].alerts).title.endswith(
        "(3 incidents, 1 resolved)"
    )


def test_group_has_one_reminder_per_interval_until_acknowledged(apply_action):
    harness = Harness("remind_every: 1h", ["bot", "hook"])
    harness.submit(make_firing_alert("a"), wait_seconds=100)
    harness.submit(make_firing_alert("b"), wait_seconds=HOUR + 200)
    assert list_group_events(harness, "bot") == ["opened", "updated", "reminder"]
    apply_action(harness, "acknowledge")
    harness.restart()
    harness.wait(5 * HOUR)
    assert list_group_events(harness, "bot")[3:] == ["updated"]
    assert harness.list_events() == ["a opened", "b opened", "a reminder", "b reminder"]
    apply_action(harness, "unacknowledge")
    assert harness.list_events()[4:] == ["a reminder", "b reminder"]
    assert len(harness.list_alerts()[-1].group.actions) == 2


def test_group_silence_covers_later_warnings_but_not_critical_incidents(apply_action):
    harness = Harness()
    harness.submit(make_firing_alert("a"), make_firing_alert("b"))
    apply_action(harness, "silence")
    [silence] = harness.manager.silencer.list_silences(harness.now)
    assert silence.labels == {"host": ["a", "b"]}
    harness.submit(make_firing_alert("c"), make_firing_alert("d", severity="critical"))
    assert harness.list_events()[2:] == ["d opened"]
    harness.wait(HOUR)
    assert harness.list_events()[3:] == ["c opened"]


def test_silenced_warning_is_sent_when_it_turns_critical(apply_action):
    harness = Harness()
    harness.submit(make_firing_alert("a"))
    apply_action(harness, "silence")
    harness.submit(make_escalated_alert("a"))
    assert harness.list_events() == ["a opened", "a escalated"]


@pytest.mark.parametrize("is_acknowledged", [False, True])
def test_unacknowledged_group_escalates_once(is_acknowledged, apply_action):
    harness = Harness("routes: [{escalate: {after: 10m, sinks: pager}}]", ["bot", "pager"])
    harness.submit(make_firing_alert("a"), wait_seconds=300)
    harness.submit(make_firing_alert("b"), make_resolved_alert("a"), wait_seconds=290)
    assert harness.list_events("pager") == []
    if is_acknowledged:
        apply_action(harness, "acknowledge")
    for _ in range(2):
        harness.restart()
        harness.wait(20)
    harness.submit(make_resolved_alert("b"))
    assert harness.list_events("pager") == ([] if is_acknowledged else ["b opened", "b resolved"])


def test_route_matches_main_cause_and_mentions_only_in_its_sinks():
    config = """
    routes:
      - {metric: errors, sinks: pager}
      - {metric: 'latency_*', sinks: bot, mention: '<!here>', runbook: 'https://wiki.test/a(b)|c'}
    """
    harness = Harness(config, ["bot", "pager", "hook"])
    harness.submit(make_firing_alert())
    assert harness.list_events("pager") == []
    [in_chat], [in_hook] = harness.list_alerts("bot"), harness.list_alerts("hook")
    assert (in_chat.mention, in_hook.mention) == ("<!here>", None)
    assert in_chat.runbook == in_hook.runbook == "https://wiki.test/a%28b%29%7Cc"
    [entry] = create_spec("manager").create().payload([in_hook])
    assert entry["annotations"]["runbook_url"] == in_hook.runbook


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ({"source": "app"}, "a route needs `sinks`"),
        ({"final": True, "mention": "@x"}, "a `final` route needs"),
        ({"runbook": "javascript:alert(1)"}, "scheme"),
        ({"escalate": {"after": "5m", "sinks": []}}, "at least 1"),
    ],
)
def test_invalid_route_is_rejected(route, message):
    with pytest.raises(ValueError, match=message):
        AlertSettings(routes=[route])


def test_many_simultaneous_groups_share_one_message():
    harness = Harness(sinks=["bot"])
    for index in range(8):
        group = Group(id=f"g{index}", incident_count=1, started_at=make_firing_alert().started_at)
        harness.dispatcher.enqueue("bot", make_firing_alert(f"i{index}", group=group), NOON)
    harness.wait(3)
    assert [len(batch.alerts) for batch in harness.batches["bot"]] == [8]


@pytest.mark.parametrize(("is_likely", "prefix"), [(True, "Likely cause: "), (False, "")])
def test_message_leads_with_first_suspect(is_likely, prefix):
    alert = make_firing_alert()
    suspect = Suspect(
        source="db", labels={}, metric="free", reason="began first", summary="disk full"
    )
    group = Group(
        id="g",
        incident_count=2,
        suspects=[suspect, suspect],
        is_cause_likely=is_likely,
        started_at=alert.started_at,
        occurrence_count=4,
        events=[ChangeEvent(alert.started_at - timedelta(minutes=3), "deploy 1.5.0")],
    )
    message = Message.of(GroupUpdate([alert, make_firing_alert("b")], group, "reopened"))
    assert message.title == f"🟠 WARNING AGAIN {prefix}db: disk full (2 incidents, 4th time today)"
    assert message.lines[:2] == [
        "Ranked first: began first.",
        "Change 3m before it began: deploy 1.5.0.",
    ]
    assert f"{prefix or 'First suspect: '}db: disk full." in alert_text(replace(alert, group=group))


@pytest.mark.parametrize("seed", range(8))
def test_random_failures_and_restarts_leave_no_conversation_open(seed):
    rng, names = random.Random(seed), ["chat", "bot", "pager"]
    harness = Harness(sinks=[*names, "hook"])
    factories = (make_firing_alert, make_escalated_alert, make_resolved_alert)
    scripts = [[make_alert(f"i{index}") for make_alert in factories] for index in range(10)]
    while unfinished := [script for script in scripts if script]:
        harness.errors = {name: rng.choice([DOWN, REFUSED]) for name in names if rng.random() < 0.3}
        harness.submit(rng.choice(unfinished).pop(0), wait_seconds=rng.choice([1, 1, 5, 20]))
        if rng.random() < 0.2:
            harness.restart()
    harness.errors.clear()
    harness.dispatcher.resend(harness.dispatcher.list_failures(), harness.now)
    harness.wait(700)
    for name in names:
        sent = [alert for alert in harness.list_alerts(name) if alert.source == "app"]
        statuses = {alert.id: alert.status for alert in sent}
        assert statuses == {f"i{index}": "resolved" for index in range(10)} or name == "pager"
        assert set(statuses.values()) == {"resolved"}
    assert [status.queued for status in harness.dispatcher.list_sink_statuses()] == [0] * 4


def test_incident_from_format_1_can_be_acknowledged_and_resolves_by_its_own_id(apply_action):
    harness, alert = Harness("remind_every: 1h", ["pager"]), make_firing_alert("a")
    incident = OpenIncident(alert, NOON, NOON, {"pager": "warning"}, False, 0)
    SavedDict(harness.state.get_child("open"), str, OpenIncident)["a"] = incident
    harness.dispatcher.enqueue("pager", alert, NOON)
    harness.wait(1)
    harness.restart()
    apply_action(harness, "acknowledge")
    harness.wait(2 * HOUR)
    harness.submit(make_resolved_alert("a"))
    assert harness.list_events("pager") == ["a opened", "a resolved"]
    assert Message.of(harness.batches["pager"][-1].alerts).group is None


@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_new_first_suspect_is_only_an_edit(severity):
    harness = Harness(sinks=["bot"])
    harness.submit(make_firing_alert("a", severity=severity))
    revised = replace(harness.list_alerts("bot")[0], event="escalated")
    harness.dispatcher.enqueue("bot", revised, harness.now)
    harness.wait(3)
    assert [batch.alerts.needs_notification for batch in harness.batches["bot"]] == [True, False]


def test_action_during_send_of_opening_is_shown():
    harness = Harness(sinks=["bot"])
    harness.submit(make_firing_alert("a"), wait_seconds=1)
    harness.now += 1
    opening = harness.dispatcher.pop_batch("bot", harness.now)
    harness.manager.groups.record_action(get_group_id(harness), "acknowledge", "ana", harness.now)
    harness.dispatcher.record_success("bot", opening, "receipt")
    harness.wait(3)
    [edit] = harness.batches["bot"]
    assert (edit.receipt, edit.alerts.group.acknowledged_by) == ("receipt", "ana")


def test_false_alarm_marks_every_incident_once():
    harness = Harness()
    harness.submit(make_firing_alert("a"), make_firing_alert("b"))
    sources = SimpleNamespace(record_feedback=lambda _: [], refresh_charts=lambda alert: alert)
    actions = QueryService(harness.manager, sources, NOON).actions
    for user in ("ana", "bo"):
        group = actions.apply(get_group_id(harness), ActionRequest(action="false_alarm", user=user))
    assert [harness.manager.store.get(key).verdict for key in "ab"] == ["false", "false"]
    assert [action.user for action in group.actions] == ["ana"]


@pytest.mark.parametrize("name", EXPECTED_REQUESTS)
@pytest.mark.parametrize("fragment", ["😱", "<!here>@a&www.x://`"])
def test_longest_update_stays_inert_and_within_service_limits(name, fragment):
    text, time = fragment * 400, make_firing_alert().started_at
    suspect = Suspect(source=text, labels={}, metric=text, reason=text, summary=text)
    group = Group(
        id="g",
        incident_count=12,
        suspects=[suspect, suspect],
        is_cause_likely=True,
        started_at=time,
        occurrence_count=111,
        events=[ChangeEvent(time, text)],
        actions=[GroupAction("acknowledge", text[:100], time)] * 20,
    )
    alerts = [
        make_firing_alert(
            f"i{n}", summary=text, evidence=[text] * 9, runbook=RUNBOOK + str(n) * 189
        )
        for n in range(10, 22)
    ]
    # The short opening has a chart, so that Telegram's edit has to fit in a caption.
    opening = GroupUpdate(
        [make_firing_alert()], Group(id="g", incident_count=1, started_at=time), "opened"
    )
    with services.MockServer(getattr(services, f"handle_{name}")) as server:
        section = services.build_sink_config(name, server.url)
        deliver_alerts(section, opening, GroupUpdate(alerts, group, "escalated", [MENTION]))
    assert server.violations == []
    assert any(b"111th time today" in request.body for request in server.accepted)
