"""Secrets in the labels and names of metrics reach no output and no stored state."""

import json
import lzma
import math
import random
import socket
from pathlib import Path

import pytest

from support.daemon import find_free_port
from support.engine import Harness

PASSWORDS = "plumpear17", "kiwifig42"
SERVERS = [f"postgresql://app:{password}@db" for password in PASSWORDS]
START, SPIKE_START, UPGRADE_AT = 1_700_000_040, 690, 700
FORMAT1_STATE = Path(__file__).parents[1] / "store/fixtures/format1-secret-labels.db.xz"
SOURCE = {"type": "file", "paths": ["/proc/self/cwd/data.txt"], "format": "influx", "step": 60}
CONFIG = {"state_dir": "state", "sources": {"app": SOURCE, "merged": SOURCE | {"by": []}}}


def append_minutes(directory, minutes):
    """Write two series that differ only in a password. The first one spikes for 20 minutes."""
    with (directory / "data.txt").open("a") as file:
        for minute in minutes:
            noise = random.Random(minute).gauss(0, 1)
            spike = 500 if SPIKE_START <= minute < SPIKE_START + 20 else 0
            for server, value in zip(SERVERS, (100 + noise + spike, 10 - noise), strict=True):
                file.write(f"load,server={server} value={value:.2f} {START + 60 * minute}\n")


def assert_no_secret(directory, *texts):
    outputs = [*directory.glob("state/*"), *(directory / name for name in ("out", "err"))]
    contents = [path.read_bytes() for path in outputs if path.is_file()]
    for content in [*contents, *(text.encode() for text in texts)]:
        assert not [password for password in PASSWORDS if password.encode() in content]


def read_magnitudes(monitor):
    """Return the rounded order of magnitude of each series' last window."""
    rows = monitor.read_windows()
    return {(row["stream"], row["metric"]): round(math.log10(row["value"])) for row in rows}


def test_series_are_masked_and_stay_distinct_across_restart(daemon, receiver, tmp_path):
    append_minutes(tmp_path, range(600))
    monitor = daemon(CONFIG | {"sinks": receiver.sinks})
    monitor.wait_for(lambda: len(monitor.read_windows()) >= 4 * 598)
    monitor.stop()
    with (tmp_path / "data.txt").open("a") as file:  # This time the second series comes first.
        file.write(f"load,server={SERVERS[1]} value=10 {START + 60 * 600}\n")
    append_minutes(tmp_path, range(600, 800))
    monitor.start().wait_for(lambda: "resolved" in receiver.get_statuses())
    monitor.wait_for(lambda: len(monitor.read_windows()) >= 4 * 798)
    status, incidents = (monitor.run_cli(name, "--json").stdout for name in ("status", "incidents"))
    monitor.stop()
    assert receiver.get_alerts("app")[0]["labels"] == {"server": "postgresql://***@db"}
    assert read_magnitudes(monitor) == {
        ("app{server=postgresql://***@db}", "load"): 2,
        ("app{server=postgresql://***@db #2}", "load"): 1,
        ("merged", "load{server=postgresql://***@db}"): 2,
        ("merged", "load{server=postgresql://***@db #2}"): 1,
    }
    texts = json.dumps(receiver.alerts), monitor.windows_path.read_text(), status, incidents
    assert_no_secret(tmp_path, *texts)


def test_format1_series_keep_their_state(daemon, tmp_path):
    """The released version wrote the fixture from `CONFIG`, with a file sink, during the spike."""
    (tmp_path / "state").mkdir()
    (tmp_path / "state/isolarm.db").write_bytes(lzma.decompress(FORMAT1_STATE.read_bytes()))
    append_minutes(tmp_path, range(UPGRADE_AT))
    monitor = daemon(CONFIG | {"sinks": {"log": {"type": "file", "path": "log"}}}, start=False)
    log = tmp_path / "log"
    before = monitor.run_cli("incidents", "--json").stdout
    append_minutes(tmp_path, range(UPGRADE_AT, 800))
    monitor.start().wait_for(lambda: len(monitor.read_windows()) >= 4 * 99)
    monitor.wait_for(lambda: log.exists() and log.read_text().count("\n") >= 2)
    status = monitor.run_cli("status", "--json").stdout
    monitor.stop()
    alerts = [json.loads(line) for line in log.read_text().splitlines()]
    open_ids = {json.loads(line)["alert"]["id"] for line in before.splitlines()}
    assert {(alert["id"], alert["resolution"]) for alert in alerts} == {
        (incident_id, "back to normal") for incident_id in open_ids
    }
    assert len(read_magnitudes(monitor)) == 4
    sources = json.loads(status)["sources"]
    assert [(source["streams"], source["learning"]) for source in sources] == [(2, 0), (1, 0)]
    assert_no_secret(tmp_path, before, status, json.dumps(alerts))


def test_statsd_gauge_level_survives_restart_without_its_secret(daemon, tmp_path):
    port = find_free_port()
    source = {"type": "statsd", "listen": f"udp://127.0.0.1:{port}", "step": 1}
    monitor = daemon({"state_dir": "state", "sources": {"app": source}}, start=False)
    for expected in (5, 10):
        monitor.start()
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(f"depth:+5|g|#password:{PASSWORDS[0]}".encode(), ("127.0.0.1", port))
        monitor.wait_for(lambda n=expected: len(monitor.read_windows("depth")) == n // 5)
        monitor.stop()
        assert monitor.read_windows("depth")[-1]["value"] == expected
    assert_no_secret(tmp_path, monitor.windows_path.read_text())


@pytest.mark.parametrize(("mask_secrets", "expected"), [(True, "***"), (False, PASSWORDS[0])])
def test_plugin_series_are_masked_in_replay(cli, plugin, tmp_path, mask_secrets, expected):
    code = f"""
        class Leaky(Source):
            def read(self, position):
                return self.history()

            def history(self):
                name, labels = "up.token={PASSWORDS[0]}", {{"tenant": "acme-7"}}
                yield Batch([Sample(name, 1, labels, time={START} + 60 * i) for i in range(5)])
    """
    measure = {"mask_secrets": mask_secrets, "masks": [r"acme-\d"]}
    sources = {"app": {"type": "leaky", "step": 60, "measure": measure}}
    config = {"plugin_dirs": [str(plugin("leaky", code))], "sources": sources}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    cli("replay", "-c", tmp_path / "config.yaml", "--windows", tmp_path / "windows.csv")
    assert f",app{{tenant=***}},up.token={expected}," in (tmp_path / "windows.csv").read_text()


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_secret_column_names_are_not_stored_and_stay_distinct(tmp_path, file_format):
    def format_rows(minutes):
        rows = [
            {"time": START + 60 * n} | dict(zip(SERVERS, (1.5, 2.5), strict=True)) for n in minutes
        ]
        if file_format == "json":
            return "".join(json.dumps(row) + "\n" for row in rows)
        return "".join(",".join(map(str, row.values())) + "\n" for row in rows)

    harness = Harness(tmp_path / "state", format=file_format, step=60)
    header = f"time,{','.join(SERVERS)}\n" if file_format == "csv" else ""
    harness.feed(header + format_rows(range(50)))
    harness.restart()
    harness.feed(format_rows(range(50, 60)))
    harness.restart()
    harness.finish()
    assert list(harness.values("postgresql://***@db").values()) == [1.5] * 60
    assert list(harness.values("postgresql://***@db #2").values()) == [2.5] * 60
    assert_no_secret(tmp_path)


def test_log_streams_with_equal_masks_stay_distinct_across_restart(tmp_path):
    harness = Harness(tmp_path / "state", format="logfmt", by="server")
    for minute, servers in enumerate([SERVERS, SERVERS[::-1]]):
        for server in servers:
            line = f"time={START + 60 * minute} server={server} msg=served\n"
            harness.feed(line * (1 + SERVERS.index(server)))
        harness.restart()
    harness.finish()
    for suffix, count in (("", 1), (" #2", 2)):
        labels = (("server", f"postgresql://***@db{suffix}"),)
        assert list(harness.values("lines", labels).values()) == [count] * 2
    assert_no_secret(tmp_path)


def test_stored_digests_depend_on_key_and_series_survive_its_loss(daemon, tmp_path):
    monitor, digests = daemon(CONFIG | {"sources": {"app": SOURCE}}, start=False), []
    for end in (20, 40):
        append_minutes(tmp_path, range(end - 20, end))
        monitor.start().wait_for(
            lambda n=end: monitor.read_closed_until("app") > START + 60 * (n - 9)
        )
        monitor.stop()
        rows = monitor.query("SELECT key FROM state WHERE scope LIKE '%aliases%'")
        digests.append({key[-16:] for (key,) in rows})
        assert (tmp_path / "state/digest.key").stat().st_mode & 0o777 == 0o600
        (tmp_path / "state/digest.key").unlink()
    assert len(digests[0]) == len(digests[1] - digests[0]) == 2
    assert len(read_magnitudes(monitor)) == 2


def test_json_rows_whose_labels_have_equal_masks_are_not_averaged():
    harness = Harness(format="json", step=60)
    rows = [
        {"time": START + 60 * minute, "server": server, "load": value}
        for minute in range(50)
        for server, value in zip(SERVERS, (1.5, 2.5), strict=True)
    ]
    harness.feed("".join(json.dumps(row) + "\n" for row in rows))
    harness.finish()
    for suffix, value in (("", 1.5), (" #2", 2.5)):
        labels = (("server", f"postgresql://***@db{suffix}"),)
        assert list(harness.values("load", labels).values()) == [value] * 50
