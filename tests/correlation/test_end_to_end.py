"""Correlation through the commands: replay of files, and a daemon that is killed."""

import json
import socket
import time

from support.daemon import Daemon, find_free_port, run_cli
from support.engine import START, format_timestamp


def test_replay_names_the_change_of_version_before_a_failure(tmp_path):
    records = []
    for second in range(3000):
        record = {"ts": format_timestamp(START + second), "level": "info", "msg": "request done"}
        if second == 2500:
            record |= {"level": "error", "msg": "cannot load the price list"}
        records.append(record | {"version": "1.5.0" if second >= 2440 else "1.4.2"})
    path = tmp_path / "app.log"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    output = run_cli("replay", path, "--step", "10s", "--json").stdout
    group = json.loads(output.splitlines()[0])["group"]
    assert [(event["time"], event["text"]) for event in group["events"]] == [
        (format_timestamp(START + 2440), "version changed from 1.4.2 to 1.5.0")
    ]


def test_group_and_event_survive_a_kill(tmp_path):
    ports, alerts_path = {name: find_free_port() for name in ("db", "api")}, tmp_path / "alerts"
    source = {"type": "socket", "format": "graphite", "step": "1s"}
    config = {
        "web": {"listen": f"127.0.0.1:{find_free_port()}"},
        "detect": {"metrics": {"load": {"limits": {"max": 100}}}},
        "sources": {key: source | {"listen": f"tcp://127.0.0.1:{ports[key]}"} for key in ports},
        "sinks": {"log": {"type": "file", "path": alerts_path}},
    }

    def breach_limit(name):
        with socket.create_connection(("127.0.0.1", ports[name])) as connection:
            connection.sendall(f"load 500 {time.time()}\n".encode())
        lines = alerts_path.read_text().split("\n")[:-1] if alerts_path.exists() else []
        alerts = [json.loads(line) for line in lines]
        return alerts if any(alert["source"] == name for alert in alerts) else None

    with Daemon(tmp_path, config).start() as daemon:
        daemon.run_cli("event", "add", "deploy password=hunter22", "--source", "db", "team=a")
        assert (
            "did you mean" in daemon.run_cli("event", "add", "x", "--source", "dbb", code=1).stderr
        )
        daemon.wait_for(lambda: breach_limit("db"))
        listed = daemon.run_cli("event", "list").stdout
        daemon.kill()
        alerts = daemon.start().wait_for(lambda: breach_limit("api"))
    opened = [alert for alert in alerts if alert["event"] == "opened" and alert["causes"]]
    assert [alert["source"] for alert in opened] == ["db", "api"]
    assert opened[0]["group"]["id"] == opened[1]["group"]["id"]
    assert opened[1]["group"]["events"][0]["text"] == "deploy password=***"
    assert listed.endswith("db team=a  deploy password=***\n")
