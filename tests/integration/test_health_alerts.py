"""Health alerts and the retention of state, through a running daemon."""

import json
import time

from support.daemon import Daemon, repeat_in_background
from support.engine import format_timestamp, make_spike_table

SLOW_RETRIES = """
    class Retrying(Source):
        def read(self, position):
            while True:
                yield Batch(error="connection refused")
                time.sleep(60)
"""


def test_slow_retries_lasting_late_loss_and_each_refused_reload_are_reported(tmp_path, plugin):
    plugin("retrying", SLOW_RETRIES)
    path = tmp_path / "app.log"
    path.touch()
    sources = {
        "remote": {"type": "retrying"},
        "app": {"type": "file", "paths": [path], "format": "text", "step": 1, "lateness": 1},
    }
    config = {"plugin_dirs": ["plugins"], "sources": sources, "sinks": {"out": "console"}}

    def write_lines():
        with path.open("a") as file:
            file.write(
                f"{format_timestamp(time.time() - 6)} delayed\n"
                f"{format_timestamp(time.time())} on time\n"
            )

    with Daemon(tmp_path, config) as daemon, repeat_in_background(write_lines, 0.5):
        daemon.start()
        for key in ("first_typo", "second_typo"):
            assert not daemon.reload(config | {key: 1})
            daemon.wait_for(lambda key=key: key in daemon.output)
        daemon.wait_for(lambda: "remote is failing: connection refused" in daemon.output)
        daemon.wait_for(lambda: "app keeps dropping records" in daemon.output)


def test_mistyped_source_name_loses_no_learning(tmp_path):
    path = tmp_path / "app.csv"
    path.write_text("".join(make_spike_table(rows=200, spikes=[])))
    source = {"type": "file", "paths": [path]}
    with Daemon(tmp_path, {"sources": {"app": source}}) as daemon:
        daemon.start()
        daemon.wait_for(lambda: daemon.read_closed_until("app"))
        assert daemon.reload({"sources": {"ap": source}})
        daemon.stop()
        path.write_text("")
        daemon.start()
        assert daemon.reload({"sources": {"app": source}})
        status = json.loads(daemon.run_cli("status", "--json").stdout)
        assert [(item["name"], item["state"]) for item in status["sources"]] == [
            ("app", "watching")
        ]


def test_zero_length_database_raises_alert(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "isolarm.db").touch()
    with Daemon(tmp_path, {"sources": {"host": "host"}, "sinks": {"out": "console"}}) as daemon:
        daemon.start()
        daemon.wait_for(lambda: "the state was corrupt" in daemon.output)
