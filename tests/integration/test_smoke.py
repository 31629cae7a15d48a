"""One pass through the daemon's main features. CI also runs it on the minimum library versions."""

import json
import time
from datetime import UTC, datetime

from support.page import WebClient


def test_log_is_read_and_reported_on_page_metrics_and_webhook(daemon, receiver, tmp_path):
    log_path = tmp_path / "app.log"
    log_path.touch()
    instance = daemon(
        {
            "web": {"listen": 0},
            "sources": {
                "app": {"type": "file", "paths": log_path, "step": "1s"},
                "host": {"type": "host", "step": "1s"},
            },
            "sinks": receiver.sinks,
        }
    )

    def append_line_and_read_windows():
        record = {"time": datetime.now(UTC).isoformat(), "level": "info", "msg": "served"}
        with log_path.open("a") as log:
            print(json.dumps(record), file=log)
        time.sleep(0.05)
        return [row for row in instance.read_windows() if row["stream"].startswith("app")]

    instance.wait_for(append_line_and_read_windows)
    client = WebClient(instance)
    assert "app" in client.request("/").text
    assert 'source="app"' in client.request("/metrics").text
    assert "host" in instance.run_cli("status").stdout
    instance.run_cli("test-alert")
    instance.wait_for(lambda: receiver.alerts)
    instance.stop()
