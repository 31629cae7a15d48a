"""Which incidents an action on a group covers. Detection and Telegram's API are mocks."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from isolarm.api import InputError
from isolarm.api.actions import Click
from isolarm.daemon.source_view import LocalSourceView
from isolarm.query.actions import ActionRequest
from isolarm.query.chat_actions import ChatActions
from isolarm.query.service import QueryService
from isolarm_plugins.sinks import _telegram_buttons
from support.alert_harness import HOUR, Harness
from support.alerts import (
    NOON,
    make_escalated_alert,
    make_firing_alert,
    make_resolved_alert,
    make_sink_spec,
)

TELEGRAM = {"type": "telegram", "token": "1:token", "chat_id": 5, "buttons": True}


@pytest.fixture
def harness(monkeypatch):
    harness = Harness("remind_every: 1h")
    monkeypatch.setattr("time.time", lambda: harness.now)
    sources = SimpleNamespace(
        record_feedback=lambda _: [],
        refresh_charts=lambda alert: alert,
        accept_incident=lambda alert: harness.submit(make_resolved_alert(alert.id)),
    )
    harness.queries = QueryService(harness.manager, sources, NOON)
    return harness


def apply_action(harness, action):
    return harness.queries.actions.apply("a", ActionRequest(action=action))


def create_chat(harness):
    async def call(function, commit):
        return function()

    harness.manager.sinks = harness.sinks | dict.fromkeys(["x", "y"], make_sink_spec(TELEGRAM))
    return ChatActions(harness.queries, call, has_page=False)


def create_token(harness, chat, sink, action):
    offer = chat.create_offer(sink, harness.queries.actions.find_group("a"))
    return next(button.token for button in offer.buttons if button.action == action)


def test_silence_excludes_streams_with_further_labels(harness):
    harness.submit(make_firing_alert("a", labels={}))
    apply_action(harness, "silence")
    harness.commit()
    harness.restart()
    silencer = harness.manager.silencer
    assert silencer.find_suppression("app", {}, harness.now)
    assert not silencer.find_suppression("app", {"host": "b"}, harness.now)
    harness.add_silence(HOUR, source="app")
    assert silencer.find_suppression("app", {"host": "b"}, harness.now)


def test_later_critical_incident_is_sent_until_silenced_too(harness):
    harness.submit(make_firing_alert("a", severity="critical"))
    apply_action(harness, "silence")
    harness.submit(make_firing_alert("b", labels={"host": "a"}, severity="critical"))
    assert harness.list_events() == ["a opened", "b opened"]
    assert harness.manager.find_suppression("a", harness.now)
    apply_action(harness, "silence")
    assert harness.manager.find_suppression("b", harness.now)
    assert len(apply_action(harness, "silence").actions) == 2


@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_acknowledgement_ends_when_the_group_turns_critical(harness, severity):
    harness.submit(make_firing_alert("a", severity=severity), make_firing_alert("b"))
    apply_action(harness, "acknowledge")
    harness.submit(make_escalated_alert("b"))
    assert (harness.list_alerts()[-1].group.acknowledged_by is None) == (severity == "warning")
    harness.wait(HOUR + 100)
    assert ("b reminder" in harness.list_events()) == (severity == "warning")


def test_joint_incident_cannot_be_accepted(harness):
    harness.submit(make_firing_alert("a", trigger="joint"))
    with pytest.raises(InputError, match="no open incident"):
        apply_action(harness, "accept")


def test_accept_is_refused_if_detection_resolves_nothing(harness):
    harness.submit(make_firing_alert("a"))
    view = SimpleNamespace(_pipelines={"app": SimpleNamespace(accept_incident=lambda _: False)})
    harness.queries.sources.accept_incident = lambda item: LocalSourceView.accept_incident(
        view, item
    )
    with pytest.raises(InputError, match="cannot be accepted"):
        apply_action(harness, "accept")
    assert harness.queries.actions.find_group("a").actions == []


@pytest.mark.parametrize("action", ["false_alarm", "accept"])
def test_button_excludes_incidents_that_joined_after_its_message(harness, action):
    def list_changed_ids():
        incidents = map(harness.manager.store.get, "ab")
        return [item.alert.id for item in incidents if item.verdict or item.alert.ended_at]

    harness.submit(make_firing_alert("a"))
    chat = create_chat(harness)
    token = create_token(harness, chat, "x", action)
    harness.submit(make_firing_alert("b"))
    assert "joined after this message" in chat.apply_click("x", Click(token, "ana"))
    assert list_changed_ids() == ["a"]
    chat.apply_click("x", Click(create_token(harness, chat, "x", action), "bo"))
    assert list_changed_ids() == ["a", "b"]
    assert len(harness.queries.actions.find_group("a").actions) == 2


class MockBot:
    def __init__(self, is_allowed):
        self.is_allowed, self.answers = is_allowed, []

    def allows_click(self, chat, user):
        return self.is_allowed

    async def call_api(self, method, body):
        self.answers.append(body["text"])


@pytest.mark.parametrize(("is_allowed", "expected"), [(True, "Acknowledged"), (False, "Refused")])
def test_second_telegram_sink_of_a_chat_verifies_its_own_token(harness, is_allowed, expected):
    harness.submit(make_firing_alert("a"))
    chat, poller, bot = create_chat(harness), _telegram_buttons.Poller(), MockBot(True)
    poller._handlers = {
        bot: lambda click: chat.handle_click("x", click),
        MockBot(is_allowed): lambda click: chat.handle_click("y", click),
    }
    token = create_token(harness, chat, "y", "acknowledge")
    query = {"id": "1", "from": {"id": 7}, "data": token, "message": {"chat": {"id": 5}}}
    asyncio.run(poller._answer_query(bot, msgspec.convert(query, _telegram_buttons._Query)))
    assert bot.answers[0].startswith(expected)
