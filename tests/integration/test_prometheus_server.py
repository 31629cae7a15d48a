"""Runs the `prometheus` source against a real Prometheus server."""

import itertools
import json
import subprocess
import time

import pytest

from isolarm.api import InputError, Series
from support.daemon import find_free_port, wait_for
from support.network import AsyncSourceHarness, list_sample_rows, make_source
from support.programs import require_program

HOURS = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real Prometheus, with `HOURS` of a metric `load` that equals the minute of the hour."""
    directory, port = tmp_path_factory.mktemp("prometheus"), find_free_port()
    now = int(time.time()) // 60 * 60
    minutes = range(now - HOURS * 3600, now + 1, 60)
    lines = [f'load{{host="{host}"}} {t // 60 % 60} {t}\n' for host in "ab" for t in minutes]
    (directory / "past").write_text("".join(lines) + "# EOF\n")
    (directory / "config").write_text("{}")
    backfill = [
        require_program("promtool"),
        "tsdb",
        "create-blocks-from",
        "openmetrics",
        "past",
        "data",
    ]
    subprocess.run(backfill, cwd=directory, check=True, capture_output=True)
    flags = ["--config.file=config", "--storage.tsdb.path=data", "--query.max-samples=5000"]
    command = [require_program("prometheus"), f"--web.listen-address=127.0.0.1:{port}", *flags]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("ready to receive" in line for line in process.stderr)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def test_history_is_paged_without_gap_or_overlap(server):
    section = {"url": server, "queries": {"busy": "load"}, "step": 1, "backfill": "3h30m"}
    batches = list(make_source(type="prometheus", **section).history())
    rows = [row for batch in batches for row in list_sample_rows(batch.data)]
    host_a = [
        (int(t), value) for series, t, value in rows if series == Series("busy", (("host", "a"),))
    ]
    assert len(rows) == 2 * len(host_a) > 2 * 12_600
    assert host_a == [(t, t // 60 % 60) for t in range(host_a[0][0], host_a[0][0] + len(host_a))]
    assert [bool(batch.backlog) for batch in batches[-2:]] == [True, False]
    assert batches[-1].progress == 1


def test_queries_resume_from_position(server):
    position = int(time.time()) - 600
    queries = {"now": "time()", "bad": "load("}
    source = make_source(type="prometheus", url=server, queries=queries, step=1)
    with AsyncSourceHarness(source, position) as harness:
        start_time = time.time()
        wait_for(lambda: harness.samples and harness.samples[-1][2] > start_time)
    values = [value for _, _, value in harness.samples]
    assert values == list(range(position + 1, position + 1 + len(values)))
    assert "query bad failed" in harness.batches[-1].error


def test_daemon_backfills_and_scrapes(daemon, server):
    past = {"url": server, "queries": {"busy": "load"}, "step": "1m", "backfill": "2h"}
    live = {"targets": server, "include": ["*http_request*"], "by": ["instance"], "step": 1}
    sources = {"past": {"type": "prometheus", **past}, "live": {"type": "prometheus", **live}}
    monitor = daemon({"state_dir": "state", "sources": sources})
    scrapes = "prometheus_http_request_duration_seconds{handler=/metrics}.count"
    monitor.wait_for(
        lambda: len(monitor.read_windows("busy")) >= 240 and monitor.read_windows(scrapes)
    )
    assert all(
        row["value"] == int(row["time"][14:16]) for row in monitor.read_windows("busy")[:200]
    )
    assert monitor.read_windows(scrapes)[0]["value"] == 1


def test_replay_reads_query(cli, server, tmp_path):
    source = {"type": "prometheus", "url": server, "queries": {"busy": "sum(load)"}, "step": "1m"}
    (tmp_path / "config.yaml").write_text(json.dumps({"sources": {"past": source}}))
    cli("replay", "-c", tmp_path / "config.yaml", "--windows", tmp_path / "windows.csv")
    assert (tmp_path / "windows.csv").read_text().count(",past,busy,") > HOURS * 60


def test_replay_names_invalid_query(server):
    source = make_source(type="prometheus", url=server, queries={"bad": "load("})
    with pytest.raises(InputError, match=r"query bad failed: .*parse error"):
        list(source.history())


def test_scraping_prometheus_itself(server):
    with AsyncSourceHarness(make_source(type="prometheus", targets=server, step=0.2)) as harness:
        wait_for(lambda: len(harness.batches) > 3)
    assert not any(batch.data.skipped for batch in harness.batches[1:])
    kinds = {(s.name, s.kind, bool(s.bucket)) for s, _, _ in harness.samples}
    assert kinds >= {
        ("go_goroutines", "gauge", False),
        ("process_cpu_seconds_total", "counter", False),
        ("go_gc_duration_seconds.p50", "gauge", False),
        ("prometheus_http_request_duration_seconds", "counter", True),
    }
    windows = [t // 0.2 for series, t, _ in harness.samples if series.name == "up"]
    assert all(later > earlier for earlier, later in itertools.pairwise(windows))


def test_daemon_skips_only_steps_with_ambiguous_join(daemon, server):
    # Host b joins host a on the right side from minute 20 to minute 24 of each hour.
    query = 'load{host="a"} + on () (load{host="a"} or (load{host="b"} >= 20 < 25))'
    source = {"url": server, "queries": {"sum": query}, "step": "1m", "backfill": "2h"}
    monitor = daemon({"state_dir": "state", "sources": {"past": {"type": "prometheus", **source}}})
    monitor.wait_for(lambda: len(monitor.read_windows("sum")) >= 100)
    minutes = {int(row["time"][14:16]) for row in monitor.read_windows("sum")}
    assert set(range(60)) - minutes == set(range(20, 25))
