"""The notifier's buttons and heartbeat, and a worker's crash notice, with a real NATS server."""

import contextlib

from support.click_services import APP_TOKEN, SlackMock, SwitchMock
from support.cluster import Cluster, NatsServer
from support.daemon import wait_for
from support.fleet import HIGH, Fleet
from support.services import build_sink_config


def test_used_and_unused_buttons_survive_the_notifiers_crash(tmp_path):
    fleet = Fleet(tmp_path, 1)
    with contextlib.ExitStack() as stack:
        slack, switch = stack.enter_context(SlackMock()), stack.enter_context(SwitchMock())
        sink = build_sink_config("slack_api", slack.api.url) | {"app_token": APP_TOKEN, "pace": 0}
        config = {"sinks": {"ops": sink}, "heartbeat": {"url": f"http://{switch.address}/"}}
        servers = [NatsServer(tmp_path / "server")]
        cluster = stack.enter_context(Cluster(tmp_path, servers, config, partitions=1, lease="4s"))
        worker = cluster.add_worker()
        agent = cluster.add_agent("edge", {"app": fleet.source})
        agent.wait_for(lambda: agent.read_events("ready"))
        worker.wait_for(lambda: slack.connections and switch.pings)
        fleet.write(HIGH, windows=3)
        buttons = worker.wait_for(lambda: slack.buttons)
        slack.send_click(buttons["Acknowledge"])
        wait_for(lambda: slack.outcomes)

        connection_count = len(slack.connections)
        worker.kill()
        worker.start(wait=False).wait_for(lambda: len(slack.connections) > connection_count)
        slack.send_click(buttons["Acknowledge"])
        slack.send_click(buttons["Silence for an hour"])
        worker.wait_for(lambda: slack.outcomes[2:])
        worker.wait_for(lambda: any("restarted after a crash" in post for post in slack.posts))
        worker.stop()

    assert [outcome.split(" by ")[0] for outcome in slack.outcomes] == [
        "Acknowledged",
        "Refused: this link or button has already been used.",
        "Silenced for an hour",
    ]
    assert slack.api.violations == []
    assert list(worker.directory.glob("state/worker-*")) == []
