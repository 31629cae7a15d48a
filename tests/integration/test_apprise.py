"""Apprise's partial deliveries, against a mock of ntfy."""

import socket

from support.daemon import find_free_port
from support.services import MockServer


def test_restart_during_retries_sends_no_copy_to_other_targets(daemon):
    failing_topics, accepted, failed = {"bad"}, [], []

    def handle_ntfy(request):
        is_failing = request.json["topic"] in failing_topics
        (failed if is_failing else accepted).append(request.json["topic"])
        return (500, "") if is_failing else (200, {})

    port = find_free_port()
    source = {"type": "socket", "format": "graphite", "listen": f"udp://127.0.0.1:{port}"}
    source |= {"step": 1, "detect": {"metrics": {"depth": {"limits": {"max": 5}}}}}
    with MockServer(handle_ntfy) as server, socket.socket(type=socket.SOCK_DGRAM) as sender:
        url = f"{server.url.replace('http', 'ntfy')}/good/bad?mode=private"
        sinks = {"push": {"type": "apprise", "url": url}}
        monitor = daemon({"sources": {"app": source}, "sinks": sinks})
        sender.sendto(b"depth 9 -1\n", ("127.0.0.1", port))
        monitor.wait_for(lambda: monitor.read_events("delivery failed"))
        monitor.stop()
        failing_topics.clear()
        monitor.start().wait_for(lambda: "bad" in accepted)
        monitor.stop()
    assert accepted == ["good", "bad"]
