"""Sends to the real daemon from real client programs and libraries."""

import logging
import logging.handlers
import socket
import subprocess

import pytest
import statsd
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource

from support.daemon import Daemon, find_free_port, wait_for
from support.network import send_post
from support.programs import require_program

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("senders")
    ports = {name: find_free_port() for name in ("statsd", "logger", "relay", "socket", "otlp")}
    sources = {
        "statsd": {"type": "statsd", "listen": ports["statsd"]},
        "logger": {"type": "syslog", "listen": [ports["logger"], "unix://log"]},
        "relay": {"type": "syslog", "listen": ports["relay"]},
        "socket": {"type": "socket", "listen": ports["socket"]},
        "otlp": {"type": "otlp", "listen": ports["otlp"], "token": "s3cret"},
    }
    config = {"state_dir": "state", "sources": {n: s | {"step": 1} for n, s in sources.items()}}
    daemon = Daemon(directory, config)
    daemon.ports = ports
    try:
        yield daemon.start()
        daemon.stop()
        assert not daemon.read_events("processing failed", "source crashed")
    finally:
        daemon.kill()


def read_values(daemon, stream, metric):
    return [row["value"] for row in daemon.read_windows(metric) if row["stream"] == stream]


def assert_total(daemon, stream, metric, total):
    daemon.wait_for(lambda: sum(read_values(daemon, stream, metric)) >= total, metric)
    assert sum(read_values(daemon, stream, metric)) == total


def test_statsd_client(shared_daemon):
    client = statsd.StatsClient(HOST, shared_daemon.ports["statsd"], maxudpsize=8000)
    with client.pipeline() as pipeline:
        for number in range(1, 101):
            pipeline.timing("took", number)
            pipeline.set("users", f"user {number % 7}")
        pipeline.gauge("depth", -4)
        pipeline.incr("hits", 2)
    client.close()
    client = statsd.TCPStatsClient(HOST, shared_daemon.ports["statsd"])
    client.incr("hits", 3)
    client.close()
    assert_total(shared_daemon, "statsd", "hits", 5)
    assert_total(shared_daemon, "statsd", "took.count", 100)
    assert_total(shared_daemon, "statsd", "users", 7)
    assert read_values(shared_daemon, "statsd", "took.p50") == [50]
    assert read_values(shared_daemon, "statsd", "took.p99") == [99]
    assert read_values(shared_daemon, "statsd", "depth") == [-4]


def test_logger_command_and_python_syslog_handler(shared_daemon):
    port = shared_daemon.ports["logger"]
    remote = f"--server {HOST} --port {port}"
    for flags in [
        f"{remote} --udp --rfc3164",
        f"{remote} --udp --rfc5424",
        f"{remote} --tcp --rfc3164",
        f"{remote} --tcp --rfc5424 --octet-count",
        f"--socket {shared_daemon.directory / 'log'}",
    ]:
        text = "one line" if "--tcp --rfc3164" in flags else "two\nlines"
        subprocess.run(
            [require_program("logger"), *flags.split(), text], check=True, env={"TZ": "UTC"}
        )
    handler = logging.handlers.SysLogHandler((HOST, port), socktype=socket.SOCK_STREAM)
    for _ in range(2):
        handler.emit(logging.makeLogRecord({"msg": "ended by NUL"}))
    handler.close()
    assert_total(shared_daemon, "logger", "lines", 7)


def test_rsyslog_forwarding(shared_daemon, tmp_path):
    forward = f'action(type="omfwd" target="{HOST}" port="{shared_daemon.ports["relay"]}"'
    (tmp_path / "config").write_text(f"""
        module(load="imuxsock" SysSock.Use="off")
        input(type="imuxsock" Socket="{tmp_path}/in")
        if $programname == "shop" then {{
            {forward} protocol="udp")
            {forward} protocol="tcp")
            {forward} protocol="tcp" TCP_Framing="octet-counted"
                template="RSYSLOG_SyslogProtocol23Format")
        }}""")
    command = [require_program("rsyslogd"), "-n", "-f", tmp_path / "config", "-i", tmp_path / "pid"]
    with subprocess.Popen(command, env={"TZ": "UTC"}) as rsyslog:
        try:
            wait_for((tmp_path / "in").exists)
            text = "".join(f"order {number} paid\n" for number in range(50)).encode()
            logger = [require_program("logger"), "--socket", tmp_path / "in", "--tag", "shop"]
            subprocess.run(logger, input=text, check=True)
            assert_total(shared_daemon, "relay", "lines", 150)
        finally:
            rsyslog.kill()


def test_socket_detects_format_per_connection(shared_daemon):
    for line in (b"disk;host=a 3 -1\n", b"mem,host=a free=4i\n", b"queue:5|g|#host:a"):
        with socket.create_connection((HOST, shared_daemon.ports["socket"])) as sender:
            sender.sendall(line)
    for metric, total in [("disk", 3), ("mem.free", 4), ("queue", 5)]:
        assert_total(shared_daemon, "socket{host=a}", metric, total)


def test_opentelemetry_sdk(shared_daemon):
    base = f"http://{HOST}:{shared_daemon.ports['otlp']}/v1"
    exporter_options = {
        "headers": {"Authorization": "Bearer s3cret"},
        "compression": Compression.Gzip,
    }
    resource = Resource({"service.name": "shop"})
    reader = PeriodicExportingMetricReader(
        OTLPMetricExporter(f"{base}/metrics", **exporter_options, timeout=99)
    )
    view = View(instrument_name="size", aggregation=ExponentialBucketHistogramAggregation())
    metrics = MeterProvider([reader], resource, views=[view])
    meter = metrics.get_meter("test")
    orders, histograms = meter.create_counter("orders"), ["took", "size"]
    for value in (30, 30_000):
        orders.add(4)
        for name in histograms * 5:
            meter.create_histogram(name).record(value)
        metrics.force_flush(100_000)
    metrics.shutdown()
    logs = LoggerProvider(resource)
    logs.add_log_record_processor(
        SimpleLogRecordProcessor(OTLPLogExporter(f"{base}/logs", **exporter_options))
    )
    logs.get_logger("test").emit(body="payment failed")
    logs.shutdown()

    stream = "otlp{service.name=shop}"
    assert_total(shared_daemon, stream, "orders", 8)
    assert_total(shared_daemon, stream, "took.count", 10)
    assert_total(shared_daemon, stream, "size.count", 10)
    assert max(read_values(shared_daemon, stream, "size.p99")) == pytest.approx(30_000, rel=0.1)
    assert_total(shared_daemon, "otlp", "lines", 1)
    assert "s3cret" not in shared_daemon.log


def test_acknowledged_http_data_survives_sigkill(daemon):
    port = find_free_port()
    source = {"type": "http", "listen": port, "format": "statsd", "step": 1}
    web_daemon = daemon({"state_dir": "state", "sources": {"web": source}})
    for _ in range(3):
        assert send_post(port, "hits:2|c").status == 200
    web_daemon.kill()
    assert_total(web_daemon.start(), "web", "hits", 6)
