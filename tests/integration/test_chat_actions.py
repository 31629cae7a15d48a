"""Buttons and signed links, between a real daemon and mocks of the chat services."""

import contextlib
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from isolarm.config.document import ConfigError
from isolarm.config.loading import load_config
from support import services
from support.click_services import APP_TOKEN, MattermostMock, SlackMock, TelegramMock
from support.daemon import Daemon
from support.engine import START
from support.fleet import HIGH, NORMAL, Fleet
from support.page import WebClient
from support.services import MockServer, build_sink_config

PUBLIC_URL = "https://isolarm.test"
ACKNOWLEDGE, UNDO = "Acknowledge", "Undo acknowledgement"
USED = "Refused: this link or button has already been used."


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """A daemon with one open group. Each test leaves it unacknowledged."""
    directory = tmp_path_factory.mktemp("chats")
    fleet = Fleet(directory, 1)
    (directory / "shop.csv").write_text("time,orders\n")
    shop = {"type": "file", "paths": "shop.csv", "step": 60}
    with contextlib.ExitStack() as stack:
        slack, telegram, mattermost, google = map(
            stack.enter_context,
            (
                SlackMock(),
                TelegramMock(),
                MattermostMock(),
                MockServer(services.handle_google_chat),
            ),
        )
        bot = build_sink_config("telegram", telegram.url) | {"buttons": True}
        sinks = {
            "slack": build_sink_config("slack_api", slack.api.url) | {"app_token": APP_TOKEN},
            "bot": bot,
            "leads": bot | {"chat_id": -200, "allowed_users": [8]},
            "team": build_sink_config("mattermost", mattermost.url) | {"buttons": True},
            "space": build_sink_config("google_chat", google.url),
        }
        config = {
            "web": {"listen": 0},
            "public_url": PUBLIC_URL,
            "group_wait": 0,
            "sources": {"app": fleet.source, "shop": shop},
            "sinks": {name: section | {"pace": 0} for name, section in sinks.items()},
        }
        daemon = stack.enter_context(Daemon(directory, config)).start()
        fleet.write(HIGH, windows=3)
        site = WebClient(daemon)
        daemon.wait_for(
            lambda: (
                (slack.buttons and slack.connections and mattermost.integrations)
                and (len(telegram.buttons_by_chat) == 2 and google.accepted)
            )
        )
        yield SimpleNamespace(
            daemon=daemon,
            fleet=fleet,
            site=site,
            slack=slack,
            telegram=telegram,
            mattermost=mattermost,
            google=google,
        )
    for server in (slack.api, telegram, mattermost, google):
        assert server.violations == []
    assert APP_TOKEN not in daemon.log
    assert services.SECRET not in daemon.log


def find_link_path(chats):
    return re.search(r"/act/\w+", chats.google.accepted[-1].json["text"])[0]


def undo_acknowledgement(chats):
    """Return the kind and user of the action that precedes the undo."""
    incident_id = chats.site.list_incidents()[0]["alert"]["id"]
    request = {"action": "unacknowledge"}
    group = json.loads(
        chats.site.request(f"/api/groups/{incident_id}/actions", "POST", request).text
    )
    return group["actions"][-2]["kind"], group["actions"][-2]["user"]


def click_in_slack(chats, token, user="ana"):
    slack, index = chats.slack, len(chats.slack.outcomes)
    envelope_id = slack.send_click(token, user)
    chats.daemon.wait_for(lambda: envelope_id in slack.acknowledged and slack.outcomes[index:])
    return slack.outcomes[index]


def click_in_telegram(chats, token, **sender):
    query_id = chats.telegram.send_click(token, **sender)
    return chats.daemon.wait_for(lambda: chats.telegram.answers.get(query_id))


def click_in_mattermost(chats, integration):
    body = {"user_id": "u1", "user_name": "cy", "post_id": "p1", "context": integration["context"]}
    path = integration["url"].removeprefix(PUBLIC_URL)
    return json.loads(chats.site.request(path, "POST", body, token=False).text)["ephemeral_text"]


def test_mattermost_click_acts_once_and_cannot_be_forged(chats):
    integration = chats.mattermost.integrations[ACKNOWLEDGE]
    token = integration["context"]["token"]
    link_token = find_link_path(chats).removeprefix("/act/")
    for forged in ("", "é", f"si{token[2:]}", chats.slack.buttons[ACKNOWLEDGE], link_token):
        assert "not valid" in click_in_mattermost(
            chats, integration | {"context": {"token": forged}}
        )
    assert chats.site.request("/callbacks/team", "POST", "[", token=False).status == 400
    assert chats.site.request("/callbacks/slack", "POST", {}, token=False).status == 404
    assert "Acknowledged by cy via team" in click_in_mattermost(chats, integration)
    assert undo_acknowledgement(chats) == ("acknowledge", "cy via team")
    assert USED in click_in_mattermost(chats, integration)


def test_slack_click_edits_message_and_duplicate_is_refused(chats):
    token = chats.daemon.wait_for(lambda: chats.slack.buttons.get(ACKNOWLEDGE))
    assert click_in_slack(chats, token, "<!here>").startswith("Acknowledged by &lt;!here&gt; (U1)")
    assert click_in_slack(chats, token, "bo") == USED
    chats.daemon.wait_for(
        lambda: UNDO in chats.slack.buttons and "(U1) via slack" in chats.slack.posts[-1]
    )
    assert click_in_slack(chats, chats.slack.buttons[UNDO]).startswith("Acknowledgement undone")
    assert click_in_slack(chats, token) == USED


def test_slack_reconnects_after_a_drop_or_a_disconnect_frame(chats):
    slack = chats.slack
    for disconnect in (slack.drop_connection, lambda: slack.send_frame({"type": "disconnect"})):
        count = len(slack.connections)
        disconnect()
        chats.daemon.wait_for(lambda count=count: len(slack.connections) > count)
        slack.send_frame({"type": "interactive", "envelope_id": "other", "payload": {}})
        assert "not valid" in click_in_slack(chats, "forged")


def test_telegram_checks_chat_and_user_with_one_poller(chats):
    token = chats.daemon.wait_for(lambda: chats.telegram.buttons_by_chat[-200].get(ACKNOWLEDGE))
    assert "may not act" in click_in_telegram(chats, token, chat_id=-300, user_id=8)
    assert "may not act" in click_in_telegram(chats, token, chat_id=-200, user_id=7)
    assert "not valid" in click_in_telegram(chats, token, chat_id=-100, user_id=7)
    # The click is delivered again after the dropped connection, and must not act twice.
    chats.telegram.drop_next_answer = True
    assert click_in_telegram(chats, token, chat_id=-200, user_id=8) == USED
    assert undo_acknowledgement(chats) == ("acknowledge", "8 Bo via leads")


def test_link_acts_only_on_post_and_opens_nothing_else(chats):
    path, request = find_link_path(chats), chats.site.request
    page = request(f"{path}?action=acknowledge&user=bot", token=False)
    assert (page.status, 'value="acknowledge"' in page.text) == (200, True)
    assert "Set-Cookie" not in page.headers
    assert 'value="acknowledge"' in request(path, token=False).text
    form = {"action": "acknowledge", "user": "<b>di"}
    assert "Acknowledged by &lt;b&gt;di" in request(path, "POST", form=form, token=False).text
    assert undo_acknowledgement(chats) == ("acknowledge", "<b>di via link in space")
    assert request(path, "POST", form=form, token=False).status == 403
    assert request(path, "POST", form={"action": "delete"}, token=False).status == 400
    assert request(f"{path}0", token=False).status == 403
    assert request("/act/../api/status", token=False).status == 404


def test_silence_and_false_alarm_buttons(chats):
    assert "Accept as normal" not in chats.slack.buttons, "the incident is beyond a fixed limit"
    assert click_in_slack(chats, chats.slack.buttons["Silence for an hour"]).startswith("Silenced")
    [silence] = chats.site.get_json("/api/silences")
    chats.site.request(f"/api/silences/{silence['id']}", "DELETE")
    assert click_in_slack(chats, chats.slack.buttons["False alarm"]).startswith("Marked")
    [incident] = chats.site.list_incidents()
    assert incident["verdict"] == "false"
    chats.site.request(f"/api/incidents/{incident['alert']['id']}/verdict", "DELETE")


def test_resolution_removes_buttons_and_renewal_revokes_links(chats):
    path, token = find_link_path(chats), chats.slack.buttons["Silence for an hour"]
    chats.fleet.write(NORMAL, windows=20)
    chats.daemon.wait_for(lambda: not chats.slack.buttons)
    assert click_in_slack(chats, token).startswith("Refused")
    assert "has resolved" in chats.site.request(path, token=False).text
    chats.daemon.run_cli("link", "--renew")
    chats.site.token = (chats.daemon.directory / "state/token").read_text().strip()
    assert chats.site.request(path, token=False).status == 403


def test_accept_button_resolves_the_group(chats):
    daemon, values = chats.daemon, np.random.default_rng(0).normal([100] * 300 + [500] * 12, 2)
    with (daemon.directory / "shop.csv").open("a") as file:
        file.writelines(f"{START + 60 * row},{value:.2f}\n" for row, value in enumerate(values))
    daemon.wait_for(lambda: daemon.read_closed_until("shop") >= START + 60 * 310)
    token = daemon.wait_for(lambda: chats.slack.buttons.get("Accept as normal"))
    assert click_in_slack(chats, token).startswith("Accepted as normal by ana")
    assert click_in_slack(chats, token) == USED
    assert chats.site.list_incidents("show=open&q=shop") == []
    daemon.wait_for(lambda: re.search("RESOLVED.*Accepted as normal by ana", chats.slack.posts[-1]))


def test_callback_buttons_need_a_public_url(tmp_path):
    sink = build_sink_config("mattermost", "http://127.0.0.1:1") | {"buttons": True}
    with pytest.raises(ConfigError, match="need `public_url`"):
        load_config(Daemon(tmp_path, {"sinks": {"team": sink}}).config_path)
