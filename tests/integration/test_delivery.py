"""Delivery by a daemon process, and the related commands."""

import itertools
import json
import time
from collections import defaultdict

import pytest

from support import services
from support.fleet import HIGH, NORMAL, Fleet
from support.services import SECRET, SIGNING_SECRET, MockServer

KILL_AFTER_COUNTS = (150, 600, 1100, 1700)


def get_app_alerts(server):
    alerts = (request.json["data"] for request in list(server.accepted))
    return [alert for alert in alerts if alert["source"] == "app"]


@pytest.fixture
def hook():
    with MockServer(services.handle_webhook) as server:
        yield server
    assert server.violations == []


@pytest.fixture
def chat():
    with MockServer(services.handle_slack_webhook) as server:
        yield server
    assert server.violations == []


def test_thousand_incidents_survive_timeouts_errors_and_kills(daemon, tmp_path, chat):
    request_counter = itertools.count(1)

    def handle_unreliably(request):
        request_index = next(request_counter) % 700
        if request_index == 100:
            return 429, f"slow down, {request.target}", {"Retry-After": 1}
        if request_index == 300:
            return 500, f"cannot handle {request.target}"
        if request_index == 500:
            time.sleep(2.2)
            return None
        return services.handle_webhook(request)

    fleet = Fleet(tmp_path, 1000)
    chat.script = [(429, "", {"Retry-After": 1}), (500, "rollup_error"), None]
    with MockServer(handle_unreliably) as hook:
        sinks = {
            "hook": services.build_sink_config("webhook", hook.url) | {"timeout": 2},
            "chat": services.build_sink_config("slack_webhook", chat.url),
        }
        # The notice after each kill goes to a sink of its own.
        sinks["health"] = {"type": "file", "path": "health.jsonl"}
        routes = [{"source": "isolarm", "sinks": "health", "final": True}]
        sources = {"app": fleet.source}
        process = daemon(
            {"state_dir": "state", "sources": sources, "sinks": sinks, "routes": routes}
        )
        fleet.write(HIGH, windows=3)
        for delivered in KILL_AFTER_COUNTS:
            process.wait_for(lambda delivered=delivered: len(hook.accepted) >= delivered)
            process.kill()
            if (
                delivered == KILL_AFTER_COUNTS[1]
            ):  # Resolve while some firing alerts are still queued.
                fleet.write(NORMAL, windows=20)
            process.start()
        process.wait_for(lambda: len({r.headers["webhook-id"] for r in hook.accepted[:]}) >= 2000)
        process.wait_for(lambda: b"RESOLVED" in chat.requests[-1].body)
        process.stop()

    assert hook.violations == []
    for fault in ("HTTP 429", "HTTP 500", "timed out after 2s"):
        assert fault in process.log
    statuses_by_incident = defaultdict(list)
    for alert in get_app_alerts(hook):
        statuses_by_incident[alert["labels"]["host"], alert["id"]].append(alert["status"])
    assert sorted(host for host, _ in statuses_by_incident) == fleet.hosts
    for statuses in statuses_by_incident.values():
        assert sorted(statuses) == statuses
        assert set(statuses) == {"firing", "resolved"}
    assert len(get_app_alerts(hook)) <= 2000 + len(KILL_AFTER_COUNTS), (
        "at most one repeat for each kill"
    )
    assert "1000 incidents" in chat.accepted[0].json["text"]
    stored = b"".join(
        path.read_bytes() for path in (tmp_path / "state").iterdir() if path.is_file()
    )
    assert b"web-0999" in stored
    for secret in (SECRET, SIGNING_SECRET):
        assert secret not in process.log + process.output
        assert secret.encode() not in stored


def test_silence_and_resend_commands(daemon, tmp_path, hook, chat):
    fleet = Fleet(tmp_path, 2)
    sinks = {
        "hook": services.build_sink_config("webhook", hook.url),
        "chat": services.build_sink_config("slack_webhook", chat.url),
    }
    process = daemon({"state_dir": "state", "sources": {"app": fleet.source}, "sinks": sinks})
    failed = process.run_cli("silence", "add", "--source", "ap", code=1)
    assert "did you mean app?" in failed.stderr
    assert "name what to silence" in process.run_cli("silence", "add", code=1).stderr
    added = process.run_cli(
        "silence", "add", "host=*1", "--for", "2h", "--comment", "move", "--json"
    )
    key = json.loads(added.stdout)["id"]
    assert "every source host=*1  (move)" in process.run_cli("silence", "list").stdout

    hook.script = [(404, f"no hook at /{SECRET}")]
    fleet.write(HIGH, windows=3)
    process.wait_for(lambda: any(b"were refused" in request.body for request in chat.accepted[:]))
    listing = process.run_cli("resend", "--list").stdout
    assert "host=web-0000" in listing
    assert "HTTP 404 no hook at /***" in listing
    assert "Queued again: 1." in process.run_cli("resend", "hook").stdout
    process.wait_for(lambda: get_app_alerts(hook))
    assert [alert["labels"] for alert in get_app_alerts(hook)] == [{"host": "web-0000"}]

    process.run_cli("silence", "end", key)
    process.wait_for(lambda: len(get_app_alerts(hook)) == 2)
    by_incident = process.run_cli("silence", "add", "--incident", get_app_alerts(hook)[1]["id"])
    assert "app host=web-0001" in by_incident.stdout


def test_alert_command_reports_each_response_and_dry_run_sends_nothing(daemon, hook, chat):
    sinks = {
        "hook": services.build_sink_config("webhook", hook.url),
        "chat": services.build_sink_config("slack_webhook", chat.url) | {"pace": 0},
        "pager": services.build_sink_config("pagerduty", hook.url),
    }
    config = daemon(
        {"state_dir": "state", "sources": {"host": {"type": "host"}}, "sinks": sinks}, start=False
    )
    event = json.loads(config.run_cli("test-alert", "pager", "--dry-run").stdout)
    assert (event["routing_key"], event["event_action"]) == ("***", "trigger")
    assert hook.requests == []

    hook.script = [(204, ""), (204, ""), (400, f"bad key {SECRET}")]
    assert sorted(config.run_cli("test-alert", code=1).stdout.splitlines()) == [
        "chat (slack): delivered; HTTP 200 ok",
        "hook (webhook): delivered; HTTP 204",
        "pager (pagerduty): FAILED; HTTP 400 bad key ***",
    ]
    assert [request.json["data"]["status"] for request in hook.requests[:2]] == [
        "firing",
        "resolved",
    ]
