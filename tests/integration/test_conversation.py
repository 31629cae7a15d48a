"""One outage, from a daemon process to the mocks of Slack and PagerDuty."""

from support import services
from support.fleet import HIGH, NORMAL, Fleet
from support.services import MockServer


def test_group_survives_kill_without_repeat(daemon, tmp_path):
    fleet = Fleet(tmp_path, 3)
    with (
        MockServer(services.handle_slack_api) as slack,
        MockServer(services.handle_pagerduty) as pager,
    ):
        sinks = {
            "slack": services.build_sink_config("slack_api", slack.url),
            "pager": services.build_sink_config("pagerduty", pager.url),
        }
        # The notice after the kill goes to a sink of its own.
        sinks["health"] = {"type": "file", "path": "health.jsonl"}
        routes = [{"source": "isolarm", "sinks": "health", "final": True}]
        config = {"state_dir": "state", "sources": {"app": fleet.source}, "routes": routes}
        process = daemon(config | {"sinks": sinks})

        def list_messages(method):
            return [request.json for request in slack.accepted[:] if request.path == f"/{method}"]

        slack.script = [None]
        fleet.write(HIGH, windows=3)
        process.wait_for(lambda: list_messages("chat.postMessage") and pager.accepted)
        group_id = pager.accepted[0].json["dedup_key"]
        process.run_cli("ack", group_id, "--user", "ana")
        process.wait_for(lambda: "Acknowledged by ana" in str(list_messages("chat.update")))
        process.kill()
        process.start()
        fleet.write(NORMAL, windows=20)
        process.wait_for(lambda: len(list_messages("chat.postMessage")) > 1 and pager.accepted[1:])
        process.stop()

    assert slack.violations == pager.violations == []
    opening, resolution = list_messages("chat.postMessage")
    assert "3 incidents" in opening["text"]
    assert ("RESOLVED" in resolution["text"], resolution["reply_broadcast"]) == (True, False)
    assert "Acknowledged by ana" in str(list_messages("chat.update")[-1])
    events = [
        (request.json["event_action"], request.json["dedup_key"]) for request in pager.accepted
    ]
    assert events == [("trigger", group_id), ("resolve", group_id)]
