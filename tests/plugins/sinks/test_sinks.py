"""Each sink against a strict mock of its service."""

import asyncio
import json
import random
import re
import time
from email.utils import formatdate
from urllib.parse import parse_qs

import pytest
from pydantic import SecretStr

from isolarm.api import Cause, DeliveryError
from isolarm_plugins.sinks._chat import sanitize_text
from isolarm_plugins.sinks.webhook import sign_request
from support import services
from support.alerts import (
    deliver_alerts,
    make_escalated_alert,
    make_firing_alert,
    make_resolved_alert,
    make_sink_spec,
)
from support.services import SECRET

CHATS = ["slack_webhook", "slack_api", "discord", "teams", "mattermost", "google_chat", "telegram"]
ALL = [*CHATS, "pagerduty", "webhook"]
LINK = "https://isolarm.test/incidents/a"
HOSTILE = [
    *("<!channel>", "<@U1>", "@everyone", "<users/all>", "[x](https://evil.test)", "www.evil.test"),
    *("```", "`", "*b*", "&", "{{{DATE(1)}}", "\n", "\x1b[2J", "\u202e", "😱", "é", '"', "\\"),
]


@pytest.fixture
def service(name):
    with services.MockServer(getattr(services, f"handle_{name}")) as server:
        server.section = services.build_sink_config(name, server.url)
        yield server
    assert server.violations == []


def send_with_receipt(section, alert, receipt):
    async def send_alert():
        sink = make_sink_spec(section).create()
        try:
            return await sink.send([alert], receipt)
        finally:
            await sink.close()

    return asyncio.run(send_alert())


def decode_body(request):
    return request.body.decode(errors="replace")


@pytest.mark.parametrize("name", ALL)
def test_delivers_incident_lifecycle(service):
    deliver_alerts(
        service.section,
        [make_firing_alert(link=LINK)],
        [make_escalated_alert(link=LINK)],
        [make_resolved_alert(link=LINK)],
    )
    first = decode_body(service.accepted[0])
    for part in ("latency_ms is 912, usually 80 to 140", "3.1", "8.5", "upstream timed out", LINK):
        assert part in first
    assert "critical" in " ".join(map(decode_body, service.accepted[1:])).lower()
    assert "resolve" in " ".join(map(decode_body, service.accepted[2:])).lower()


@pytest.mark.parametrize("name", CHATS)
def test_lists_200_hosts_in_one_message(service):
    hosts = [f"web-{number:03}" for number in range(200)]
    deliver_alerts(service.section, [make_firing_alert(host) for host in hosts])
    [request] = service.accepted
    assert "200 incidents in latency_ms" in decode_body(request)
    assert all(host in decode_body(request) for host in hosts)


@pytest.mark.parametrize("name", ALL)
def test_hostile_and_oversized_text_is_sanitized_and_truncated(service, name):
    rng = random.Random(1)

    def make_hostile_alert(key, fragment_count):
        def generate_text():
            return "".join(rng.choices(rng.sample(HOSTILE, rng.randint(1, 6)), k=fragment_count))

        causes = [Cause(generate_text(), 1.0, (0, 0), 0.3)] * 3
        fields = {
            "labels": {generate_text(): generate_text()},
            "summary": generate_text(),
            "evidence": [generate_text()] * 9,
        }
        return make_firing_alert(key, source=generate_text(), causes=causes, charts=[], **fields)

    messages = [
        [make_hostile_alert("a", fragment_count)]
        for fragment_count in (1, 3, 10, 50, 400, 2000) * 4
    ]
    if name in CHATS:
        messages += [
            [make_hostile_alert(f"i{n}", 60) for n in range(count)] for count in (5, 12, 12, 400)
        ]
    deliver_alerts(service.section, *messages)
    assert len(service.accepted) >= len(messages)
    assert name not in CHATS or " more" in decode_body(service.accepted[-1])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("response", "retry", "after"),
    [
        ((429, "slow down", {"Retry-After": "7"}), True, 7),
        ((503, "<html>"), True, None),
        (None, True, None),
        ((404, f"no hook /{SECRET}"), False, None),
        ((302, "", {"Location": "/elsewhere"}), False, None),
    ],
)
def test_errors_set_retry_and_redact_secrets(service, response, retry, after):
    service.script = [response]
    with pytest.raises(DeliveryError) as caught:
        deliver_alerts(service.section, [make_firing_alert(charts=[])])
    assert (caught.value.retry, caught.value.after) == (retry, after)
    assert SECRET not in str(caught.value)
    assert len(service.requests) == 1


@pytest.mark.parametrize("name", ["webhook"])
def test_retry_after_may_be_a_date(service):
    service.script = [(503, "", {"Retry-After": formatdate(time.time() + 600, usegmt=True)})]
    with pytest.raises(DeliveryError) as caught:
        deliver_alerts(service.section, [make_firing_alert()])
    assert 500 < caught.value.after <= 600


def test_connection_error_names_host_without_secret():
    with services.MockServer(services.handle_webhook) as server:
        pass
    with pytest.raises(DeliveryError, match=r"^cannot connect to 127\.0\.0\.1") as caught:
        deliver_alerts(services.build_sink_config("webhook", server.url), [make_firing_alert()])
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("name", CHATS)
def test_without_pillow_the_chart_is_a_sparkline(service, monkeypatch):
    monkeypatch.setattr("isolarm_plugins.sinks._chart_image.find_spec", lambda name: None)
    deliver_alerts(service.section, [make_firing_alert()])
    [request] = service.accepted
    assert "▁▁▅█ latency_ms" in decode_body(request)


@pytest.mark.parametrize("name", ["slack_api"])
class TestSlackBot:
    def list_posts(self, service):
        return [
            (request.path, request.json) for request in service.accepted if "chat." in request.path
        ]

    def test_single_incident_is_edited_and_threaded_with_chart(self, service):
        deliver_alerts(service.section, [make_firing_alert()], [make_resolved_alert()])
        _, (edit_path, edit), (_, response) = self.list_posts(service)
        assert edit_path == "/chat.update"
        assert "RESOLVED" in edit["text"]
        assert "upstream timed out" in str(edit["blocks"])
        assert (response["thread_ts"], response["reply_broadcast"]) == ("1700000000.000100", False)
        [shared] = [request for request in service.accepted if "completeUpload" in request.path]
        assert shared.form["thread_ts"] == "1700000000.000100"

    def test_group_message_is_not_edited(self, service):
        deliver_alerts(
            service.section,
            [make_firing_alert("a"), make_firing_alert("b")],
            [make_resolved_alert("a")],
        )
        _, (path, response) = self.list_posts(service)
        assert (path, response["reply_broadcast"]) == ("/chat.postMessage", True)

    def test_resolution_is_broadcast_if_first_message_was_deleted(self, service):
        posted = {"ok": True, "channel": "C123", "ts": "1.2"}
        service.script = [(200, posted), (200, {"ok": False, "error": "message_not_found"})]
        deliver_alerts(service.section, [make_firing_alert(charts=[])], [make_resolved_alert()])
        assert self.list_posts(service)[0][1]["reply_broadcast"]

    def test_rejected_upload_does_not_fail_send(self, service):
        posted = {"ok": True, "channel": "C123", "ts": "1.2"}
        service.script = [(200, posted), (200, {"ok": False, "error": "missing_scope"})]
        deliver_alerts(service.section, [make_firing_alert()])
        assert service.requests[-1].path == "/files.getUploadURLExternal"

    @pytest.mark.parametrize(("error", "retry"), [("ratelimited", True), ("is_archived", False)])
    def test_error_with_status_200_raises(self, service, error, retry):
        service.script = [(200, {"ok": False, "error": error})]
        with pytest.raises(DeliveryError, match=error) as caught:
            deliver_alerts(service.section, [make_firing_alert()])
        assert caught.value.retry == retry


@pytest.mark.parametrize("name", ["discord"])
class TestDiscord:
    def test_resolution_edits_message_and_keeps_attachment(self, service):
        deliver_alerts(service.section, [make_firing_alert()], [make_resolved_alert()])
        post, edit = service.accepted
        assert "files[0]" in post.form
        assert (edit.method, set(edit.json)) == ("PATCH", {"content", "allowed_mentions"})

    def test_format_1_receipt_edits_message(self, service):
        receipt = {"id": "77", "files": [], "lone": True, "followed": False}
        send_with_receipt(service.section, make_resolved_alert(), receipt)
        assert [request.method for request in service.accepted] == ["PATCH"]

    @pytest.mark.parametrize("host", ["monitor:9717", "localhost", "[::1]"])
    def test_link_without_dotted_host_is_footer_text(self, service, host):
        link = f"http://{host}/incidents/a"
        deliver_alerts(service.section, [make_firing_alert(link=link, charts=[])])
        assert service.accepted[0].json["embeds"][0]["footer"] == {"text": link}

    def test_resolution_is_posted_if_message_was_deleted(self, service):
        service.script = [(200, {"id": "77"}), (404, {"code": 10008})]
        deliver_alerts(service.section, [make_firing_alert()], [make_resolved_alert()])
        assert "RESOLVED" in decode_body(service.accepted[0])

    def test_pace_follows_the_headers(self, service):
        headers = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset-After": 4.5}
        service.script = [(200, {"id": "77"}, headers)]
        assert deliver_alerts(service.section, [make_firing_alert(charts=[])]).pace == 4.5


@pytest.mark.parametrize("name", ["telegram"])
class TestTelegram:
    def test_resolution_replies_to_photo(self, service):
        deliver_alerts(service.section, [make_firing_alert()], [make_resolved_alert(charts=[])])
        photo, response = service.accepted
        assert photo.path.endswith("/sendPhoto")
        assert response.json["reply_parameters"]["message_id"] == 55

    def test_falls_back_to_text_if_photos_are_forbidden(self, service):
        service.script = [(400, {"ok": False, "description": "not enough rights to send photos"})]
        deliver_alerts(service.section, [make_firing_alert()])
        assert "912" in service.accepted[0].json["text"]

    def test_follows_chat_migration(self, service):
        service.script = [(400, {"ok": False, "parameters": {"migrate_to_chat_id": -1009}})]
        deliver_alerts(service.section, [make_firing_alert(charts=[])])
        assert service.accepted[0].json["chat_id"] == "-1009"


RELEASED_RECEIPTS = {
    "slack_api": {"posted_to": "#ops", "channel": "C123", "ts": "1700000000.000100", "lone": True},
    "discord": {"id": "77", "lone": True, "followed": False},
    "telegram": {"chat": "-100", "id": 55},
    "google_chat": "a",
}


@pytest.mark.parametrize("name", RELEASED_RECEIPTS)
def test_receipt_keeps_its_stored_shape(service, name):
    assert send_with_receipt(service.section, make_firing_alert(), None) == RELEASED_RECEIPTS[name]


@pytest.mark.parametrize("name", ["google_chat"])
def test_google_chat_posts_resolution_in_group_thread(service):
    deliver_alerts(
        service.section,
        [make_firing_alert("a"), make_firing_alert("b")],
        [make_resolved_alert("b")],
    )
    first, second = service.accepted
    assert first.json["thread"] == second.json["thread"]


@pytest.mark.parametrize("name", ["teams"])
def test_teams_embeds_chart_image(service):
    deliver_alerts(service.section, [make_firing_alert()])
    assert "data:image/png" in decode_body(service.accepted[0])


@pytest.mark.parametrize("name", ["teams"])
def test_teams_stays_under_25_posts_in_5_minutes(service):
    # These are sent without delay; `pace` is the delay that the next post would need.
    assert deliver_alerts(service.section, *[[make_firing_alert(charts=[])]] * 4).pace == 1
    assert deliver_alerts(service.section, *[[make_firing_alert(charts=[])]] * 25).pace > 300


def test_signature_matches_standard_webhooks_library():
    signed = sign_request(SecretStr(services.SIGNING_SECRET), "msg_1", "1700000000", b'{"a":1}')
    assert signed == "v1,rkwp5YuvdrMkcu0ZhuMsXoTg44mHAr1Q0+FFgFpXsjY="


@pytest.mark.parametrize("name", ["webhook"])
def test_webhook_id_is_equal_only_for_retries(service):
    reminders = [[make_firing_alert(event="reminder", reminders=count)] for count in (1, 2)]
    deliver_alerts(
        service.section,
        [make_firing_alert()],
        [make_firing_alert()],
        [make_firing_alert(event="escalated")],
        [make_escalated_alert()],
        *reminders,
        [make_resolved_alert()],
    )
    ids = [request.headers["webhook-id"] for request in service.accepted]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 6


@pytest.mark.parametrize(
    ("form", "body", "parse_body"),
    [
        ("json", '{"x": "{{ summary }}"}', lambda body: json.loads(body)),
        ("json", '{"x": {{ summary | tojson }}}', lambda body: json.loads(body)),
        ("form", "x={{ summary }}", lambda body: {k: v for k, [v] in parse_qs(body).items()}),
        ("text", "{{ summary }}{{ labels.absent }}", lambda body: {"x": body}),
    ],
)
def test_template_escapes_values(form, body, parse_body):
    summary = '", "admin": "yes&y=1\n\\'
    with services.MockServer(lambda request: (200, "")) as server:
        section = {"type": "webhook", "url": server.url, "body": body, "format": form}
        deliver_alerts(section, [make_firing_alert(summary=summary)])
    assert parse_body(decode_body(server.accepted[0])) == {"x": summary}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "slack"}, "either a webhook's url"),
        ({"type": "slack", "token": SECRET}, "and a channel"),
        ({"type": "discord", "url": f"discord.com/{SECRET}"}, "starts with https://"),
        ({"type": "telegram", "token": f"{SECRET}\n", "chat_id": 1}, "one line"),
        ({"type": "webhook", "url": "http://h", "secret": f"{SECRET}!"}, "whsec_"),
        ({"type": "webhook", "url": "http://h", "body": "{{ sumary }}"}, "did you mean summary"),
        ({"type": "webhook", "url": "http://h", "body": "{{ id"}, "line 1 of the template"),
        ({"type": "apprise", "url": f"nonesuch://{SECRET}"}, "does not accept"),
    ],
)
def test_option_errors_omit_secret(section, message):
    with pytest.raises(ValueError, match=message) as caught:
        make_sink_spec(section)
    assert SECRET not in str(caught.value)


def test_apprise_delivers_and_reports_errors():
    with services.MockServer(lambda request: (200, "")) as server:
        section = {"type": "apprise", "url": f"{server.url.replace('http', 'json')}/{SECRET}"}
        deliver_alerts(section, [make_firing_alert(summary="@all 912")])
        server.script = [(500, f"no /{SECRET}")]
        with pytest.raises(DeliveryError, match="500") as caught:
            deliver_alerts(section, [make_firing_alert()])
    post = server.accepted[0].json
    assert "912" in post["title"]
    assert "@" not in post["title"]
    assert "Isolated in 3.1 splits" in post["message"]
    assert SECRET not in str(caught.value)


def test_apprise_retries_only_failed_targets():
    failing_topics, received = {"bad"}, []

    def handle_ntfy(request):
        if request.json["topic"] in failing_topics:
            return 500, ""
        received.append((request.json["topic"], request.json["title"]))
        return 200, {}

    first, second = (
        make_firing_alert("a", summary="first"),
        make_firing_alert("b", summary="second"),
    )
    with services.MockServer(handle_ntfy) as server:
        url = f"{server.url.replace('http', 'ntfy')}/good/bad?mode=private"
        sink = make_sink_spec({"type": "apprise", "url": url}).create()
        for alerts in ([first], [first], [first, second], [first, second]):
            with pytest.raises(DeliveryError):
                sink.send(alerts, None)
        assert [(topic, "first" in title) for topic, title in received] == [
            ("good", True),
            ("good", False),
        ]
        failing_topics.clear()
        sink.send([first, second], None)
    assert [topic for topic, _ in received[2:]] == ["bad"]


@pytest.mark.parametrize("name", ["slack_api"])
@pytest.mark.parametrize("error", ["team_added_to_org", "org_login_required"])
def test_slack_migration_errors_are_retried(service, error):
    service.script = [(200, {"ok": False, "error": error})]
    with pytest.raises(DeliveryError, match=error) as caught:
        deliver_alerts(service.section, [make_firing_alert()])
    assert caught.value.retry


def test_file_sink_terminates_partial_line_and_rotates(tmp_path):
    path = tmp_path / "alerts.jsonl"
    path.write_text('{"id": "half')
    deliver_alerts(
        {"type": "file", "path": path, "max_size": 100},
        [make_firing_alert()],
        [make_resolved_alert()],
    )
    assert json.loads(path.read_text())["status"] == "resolved"
    _, line = (tmp_path / "alerts.jsonl.1").read_text().splitlines()
    assert json.loads(line)["status"] == "firing"


def test_console_strips_control_characters(capfd):
    deliver_alerts(
        "console", [make_firing_alert(labels={"host": "\x1b[2Jweb"}, evidence=["a\nb\x07\u202e"])]
    )
    assert capfd.readouterr().out.splitlines()[:5] == [
        "2025-01-04 12:00:00 WARNING app host=web",
        "  latency_ms is 912, usually 80 to 140. Isolated in 3.1 splits; normal windows take 8.5.",
        "  Also errors is 14, usually 0 to 2.",
        "  Began Jan 04 12:00 UTC, incident a.",
        "  │ a b",
    ]


@pytest.mark.parametrize("text", ["www.(//evil.test)", "WWW.evil.test", "[x](HTTP://evil.test)"])
def test_sanitizing_a_link_creates_no_new_link(text):
    assert not re.search(r"\]\(|://|www\.", sanitize_text(text), re.IGNORECASE)
