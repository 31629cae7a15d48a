"""Mocks of the services that sinks call, which enforce the services' published limits.

An invalid request gets HTTP 400, and is recorded in `MockServer.violations`.
"""

import base64
import email
import email.policy
import hmac
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

SECRET = "s3cr3tT0ken0123456789abcdefABCDE"
SIGNING_KEY = b"0123456789abcdef0123456789abcdef"
SIGNING_SECRET = "whsec_" + base64.b64encode(SIGNING_KEY).decode()
RUNBOOK = "https://wiki.test/disk"
MENTION = "<!subteam^S1> @oncall"
"""Apart from `RUNBOOK` and links to isolarm.test, the only text that may be live."""
_LINK = r"https://(?:isolarm|wiki)\.test/[\w/]*"
PNG = b"\x89PNG"


@dataclass
class Request:
    method: str
    target: str
    headers: object
    body: bytes
    origin: str
    at: float = field(default_factory=time.time)

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def json(self):
        assert self.headers["Content-Type"].startswith("application/json")
        return json.loads(self.body)

    @property
    def form(self):
        content_type = self.headers["Content-Type"]
        if content_type == "application/x-www-form-urlencoded":
            return dict(parse_qsl(self.body.decode()))
        header = f"Content-Type: {content_type}\r\n\r\n".encode()
        parts = email.message_from_bytes(header + self.body, policy=email.policy.HTTP).iter_parts()
        return {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in parts
        }


class MockServer:
    """Returns the responses queued in `script` first, and then those of `handler`.

    A response is a status, a body and optionally headers; None closes the connection.
    """

    def __init__(self, handler, tls=None):
        self.script, self.requests, self.accepted, self.violations = [], [], [], []
        server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                size = int(self.headers["Content-Length"])
                body = self.rfile.read(size)
                request = Request(self.command, self.path, self.headers, body, server.url)
                response = server._handle_request(handler, request) if len(body) == size else None
                if response is None:
                    self.close_connection = True
                    return
                status, content, headers = (*response, {})[:3]
                data = (content if isinstance(content, str) else json.dumps(content)).encode()
                self.send_response(status)
                for name, value in {"Content-Length": len(data), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            do_PATCH = do_POST

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.handle_error = lambda *_: None  # clients that were killed
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def _handle_request(self, handler, request):
        self.requests.append(request)
        if self.script:
            return self.script.pop(0)
        try:
            response = handler(request)
        except (AssertionError, KeyError, ValueError) as error:
            self.violations.append(repr(error))
            return 400, "invalid_payload"
        if response and response[0] < 300:
            self.accepted.append(request)
        return response

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()


def encode_utf16(text):
    return text.encode("utf-16-le")


def assert_sanitized(text):
    assert not re.search(r"[@<`]|://|\]\(|www\.", text), f"unsanitized text: {text[:200]}"


def assert_code_only(text, link=None):
    """Assert that all untrusted text in the Markdown is inside code, and cannot close it."""
    pattern = r"\S \*+[A-Z ]+\*+ `([^`\n]+)`(?:\n```\n([^`]+)\n```)?"
    text = text.replace(f"` {MENTION}", "`", 1)
    parts = re.fullmatch(pattern + (f"(?:\n{link})*" if link else ""), text)
    assert parts, f"text outside code: {text[:200]}"
    assert_sanitized(parts[1] + (parts[2] or ""))


def _check_slack_content(post):
    assert (post["mrkdwn"], post["parse"], post["unfurl_links"]) == (False, "none", False)
    assert "link_names" not in post
    assert 0 < len(post["text"]) <= 4000
    assert len(post["blocks"]) <= 50
    texts = [post["text"].removesuffix(MENTION)]
    for block in post["blocks"]:
        if block["type"] == "context":
            assert 0 < len(block["elements"]) <= 10
            for link in block["elements"]:
                assert link["verbatim"]
                assert re.fullmatch(rf"<{_LINK}\|[\w ]+>", link["text"])
        elif block["text"]["type"] == "mrkdwn":
            assert (block["text"]["text"], block["text"]["verbatim"]) == (MENTION, True)
        else:
            assert (block["text"]["type"], block["text"]["emoji"]) == ("plain_text", False)
            assert 0 < len(block["text"]["text"]) <= 3000
            texts.append(block["text"]["text"])
    assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)|://", " ".join(texts))


def handle_slack_webhook(request):
    assert request.path == f"/services/T0/B0/{SECRET}"
    _check_slack_content(request.json)
    return 200, "ok"


def handle_slack_api(request):
    if request.path == "/upload":
        assert "Authorization" not in request.headers
        assert request.body.startswith(PNG)
        return 200, "OK"
    if request.headers["Authorization"] != f"Bearer {SECRET}":
        return 200, {"ok": False, "error": "invalid_auth"}
    if request.path == "/files.getUploadURLExternal":
        assert request.form["filename"]
        assert int(request.form["length"]) > 0
        return 200, {"ok": True, "upload_url": f"{request.origin}/upload", "file_id": "F1"}
    if request.path == "/files.completeUploadExternal":
        assert json.loads(request.form["files"])[0]["id"] == "F1"
        assert request.form["channel_id"] == "C123"
        return 200, {"ok": True}
    _check_slack_content(request.json)
    if request.path == "/chat.update":
        assert request.json["channel"] == "C123", "an update needs the channel's id"
        assert isinstance(request.json["ts"], str)
    else:
        assert request.path == "/chat.postMessage"
        assert request.json["channel"]
    return 200, {"ok": True, "channel": "C123", "ts": "1700000000.000100"}


def handle_discord(request):
    assert re.fullmatch(r"DiscordBot \(.+, .+\)", request.headers["User-Agent"])
    multipart = request.headers["Content-Type"].startswith("multipart")
    post = json.loads(request.form["payload_json"]) if multipart else request.json
    assert bool(post["allowed_mentions"]["parse"]) == post["content"].endswith(MENTION)
    assert 0 < len(encode_utf16(post["content"])) <= 2 * 2000
    assert_code_only(post["content"])
    for embed in post.get("embeds", []):
        assert len(encode_utf16(embed["description"])) <= 2 * 4096
        assert_sanitized(re.fullmatch(r"```\n(.*)\n```", embed["description"], re.DOTALL)[1])
        assert ("image" in embed) == multipart or request.method == "PATCH"
        assert "url" not in embed or "." in urlsplit(embed["url"]).hostname, "malformed embed URL"
    if multipart:
        assert request.form["files[0]"].startswith(PNG)
    hook = f"/api/v10/webhooks/1/{SECRET}"
    if request.method == "PATCH":
        assert request.path == f"{hook}/messages/77"
        assert "attachments" not in post, "unlisted files, such as the chart, would be removed"
        return 200, {"id": "77"}
    assert request.path == hook
    if request.query.get("wait") != "true":
        return 204, ""
    return 200, {"id": "77", "attachments": []}  # A file that an embed uses is not listed.


TEAMS_QUERY = f"api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sig={SECRET}"


def handle_teams(request):
    assert request.target == f"/invoke?{TEAMS_QUERY}", "the signed query was rewritten"
    assert "Authorization" not in request.headers
    assert len(json.dumps(request.json)) < 28_000
    [attachment] = request.json["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"]["version"] == "1.2"
    for element in attachment["content"]["body"]:
        if element["type"] == "Image":
            assert base64.b64decode(element["url"].partition(",")[2]).startswith(PNG)
        else:
            assert element["type"] == "RichTextBlock", "other elements render Markdown"
            for run in element["inlines"]:
                assert "{{" not in run["text"]
                assert_sanitized(run["text"])
    return 202, ""


def handle_mattermost(request):
    assert request.path == f"/hooks/{SECRET}"
    assert len(request.json["text"]) <= 16_383
    assert_code_only(request.json["text"], rf"\[[\w ]+\]\({_LINK}\)")
    return 200, "ok"


def handle_google_chat(request):
    assert request.query == {
        "key": "k",
        "token": SECRET,
        "messageReplyOption": "REPLY_MESSAGE_FALLBACK_TO_NEW_THREAD",
    }
    assert len(request.body) <= 32_000
    assert 0 < len(request.json["thread"]["threadKey"]) <= 4000
    assert_code_only(request.json["text"], rf"<{_LINK}\|[\w ]+>")
    return 200, {"name": "spaces/A/messages/1", "thread": {"name": "spaces/A/threads/1"}}


def handle_telegram(request):
    if request.path == f"/bot1:{SECRET}/sendPhoto":
        post, limit = request.form, 1024
        assert post["photo"].startswith(PNG)
        text, entities = post["caption"].decode(), json.loads(post["caption_entities"])
    elif request.path == f"/bot1:{SECRET}/editMessageCaption":
        post, limit = request.json, 1024
        text, entities = post["caption"], post["caption_entities"]
    else:
        assert request.path in (f"/bot1:{SECRET}/sendMessage", f"/bot1:{SECRET}/editMessageText")
        post, limit = request.json, 4096
        assert post["link_preview_options"] == {"is_disabled": True}
        text, entities = post["text"], post["entities"]
    assert post["chat_id"]
    assert "parse_mode" not in post
    assert "/edit" not in request.path or post["message_id"] == 55
    units = encode_utf16(text)
    assert 0 < len(units) <= 2 * limit
    for entity in reversed(entities):
        start, end = 2 * entity["offset"], 2 * (entity["offset"] + entity["length"])
        assert start < end <= len(units)
        if entity["type"] in ("code", "pre"):
            units = units[:start] + units[end:]
    unformatted = units.decode("utf-16-le").replace(MENTION, "")
    assert re.fullmatch(
        rf"\S [A-Z ]+\n+(\n(Runbook: |Acknowledge or silence: )?{_LINK})*", unformatted
    ), unformatted
    return 200, {"ok": True, "result": {"message_id": 55}}


def handle_pagerduty(request):
    event = request.json
    assert len(request.body) <= 512_000
    assert event["routing_key"] == SECRET
    assert 0 < len(event["dedup_key"]) <= 255
    assert event["event_action"] in ("trigger", "resolve")
    if event["event_action"] == "trigger":
        assert 0 < len(event["payload"]["summary"]) <= 1024
        assert event["payload"]["source"]
        assert event["payload"]["severity"] in ("critical", "error", "warning", "info")
        assert_sanitized(event["payload"]["summary"])
    return 202, {"status": "success", "dedup_key": event["dedup_key"]}


def handle_webhook(request):
    message_id, timestamp = request.headers["webhook-id"], request.headers["webhook-timestamp"]
    assert "." not in message_id
    assert abs(int(timestamp) - time.time()) < 300
    digest = hmac.digest(
        SIGNING_KEY, f"{message_id}.{timestamp}.".encode() + request.body, "sha256"
    )
    assert request.headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
    assert set(request.json) == {"type", "timestamp", "data"}
    return 204, ""


def build_sink_config(name, url):
    """Return the config section of the sink that calls the mock `name` at `url`."""
    return {
        "slack_webhook": {"type": "slack", "url": f"{url}/services/T0/B0/{SECRET}"},
        "slack_api": {"type": "slack", "token": SECRET, "channel": "#ops", "api_url": url},
        "discord": {"type": "discord", "url": f"{url}/api/v10/webhooks/1/{SECRET}"},
        "teams": {"type": "teams", "url": f"{url}/invoke?{TEAMS_QUERY}"},
        "mattermost": {"type": "mattermost", "url": f"{url}/hooks/{SECRET}"},
        "google_chat": {"type": "google_chat", "url": f"{url}/messages?key=k&token={SECRET}"},
        "telegram": {"type": "telegram", "token": f"1:{SECRET}", "chat_id": -100, "api_url": url},
        "pagerduty": {"type": "pagerduty", "routing_key": SECRET, "url": f"{url}/v2/enqueue"},
        "webhook": {"type": "webhook", "url": f"{url}/{SECRET}", "secret": SIGNING_SECRET},
    }[name]
