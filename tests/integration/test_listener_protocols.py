"""Protocol details and memory bounds of the listening sources, through the daemon."""

import contextlib
import gzip
import http.client
import json
import socket
from pathlib import Path

import pytest

from support.daemon import find_free_port, repeat_in_background
from support.network import send_post


def send_get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.getheader("X-Influxdb-Version"), response.read()


def read_peak_memory(monitor):
    status = Path(f"/proc/{monitor.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def list_metrics(monitor):
    return {row["metric"] for row in monitor.read_windows()}


def test_dogstatsd_length_prefix_is_not_part_of_names(daemon, tmp_path):
    source = {"type": "statsd", "listen": "unixstream://s", "step": 1}
    monitor = daemon({"state_dir": "state", "sources": {"app": source}})
    packets = [b"hits:2|c\n", b"hits:30|c\n", b"hits:1|c\nother:1|c"]
    with contextlib.chdir(tmp_path):
        for stream in (b"".join(len(p).to_bytes(4, "little") + p for p in packets), b"hits:7|c"):
            with socket.socket(socket.AF_UNIX) as sender:
                sender.connect("s")
                sender.sendall(stream)
    monitor.wait_for(lambda: monitor.sum_metric("hits") == 40)
    assert list_metrics(monitor) == {"hits", "other"}


def test_influxdb_client_handshake(daemon):
    port = find_free_port()
    source = {"type": "http", "listen": port, "step": 1, "token": "s3cret"}
    monitor = daemon({"state_dir": "state", "sources": {"app": source}})
    headers = {"Authorization": "Token s3cret", "Content-Type": "application/x-www-form-urlencoded"}
    status, version, _ = send_get(port, "/ping")
    assert (status, version[:3]) == (204, "1.8")
    assert json.loads(send_get(port, "/health")[2])["status"] == "pass"
    assert send_get(port, "/other")[0] == 401
    responses = [
        send_get(port, "/query?q=SHOW+DATABASES")[2],
        send_post(port, "q=CREATE+DATABASE+telegraf", headers, "/query").body,
        send_post(port, "", headers, "/query?q=CREATE+DATABASE+telegraf").body,
    ]
    assert list(map(json.loads, responses)) == [{"results": [{"statement_id": 0}]}] * 3
    assert send_post(port, "cpu,host=a idle=9.5", headers, "/write?db=telegraf").status == 204
    monitor.wait_for(lambda: monitor.read_windows("cpu.idle"))
    assert list_metrics(monitor) == {"cpu.idle"}


def test_histogram_without_bounds_has_count_and_sum_but_no_quantiles(daemon):
    port, counts = find_free_port(), iter(range(0, 10**6, 2))
    source = {"type": "http", "listen": port, "step": 1, "format": "prometheus"}
    monitor = daemon({"state_dir": "state", "sources": {"app": source}})

    def push_histogram():
        count = next(counts)
        buckets = f'# TYPE took histogram\ntook_bucket{{le="+Inf"}} {count}\n'
        send_post(port, f"{buckets}took_sum {3 * count}\ntook_count {count}\n")

    with repeat_in_background(push_histogram, 0.2):
        monitor.wait_for(lambda: len(monitor.read_windows("took.sum")) > 1)
    monitor.stop()
    assert list_metrics(monitor) == {"took.count", "took.sum"}
    assert monitor.sum_metric("took.sum") == pytest.approx(3 * monitor.sum_metric("took.count"))


def test_otlp_request_of_tiny_records_is_refused(daemon):
    port = find_free_port()
    monitor = daemon({"state_dir": "state", "sources": {"app": {"type": "otlp", "listen": port}}})
    baseline = read_peak_memory(monitor)
    for record_count in (600_000, 7_500_000):
        body = b"\x12\x00" * record_count
        for tag in (b"\x12", b"\x0a"):
            size = len(body)
            body = tag + bytes([*(size >> n & 0x7F | 0x80 for n in (0, 7, 14)), size >> 21]) + body
        headers = {"Content-Type": "application/x-protobuf"}
        assert send_post(port, gzip.compress(body), headers, "/v1/logs").status == 413
    body = b'{"resourceLogs": [' + b"{}," * 5_000_000 + b"{}]}"
    response = send_post(
        port, gzip.compress(body), {"Content-Type": "application/json"}, "/v1/logs"
    )
    assert (response.status, b"smaller batches" in response.body) == (413, True)
    assert read_peak_memory(monitor) - baseline < 300 << 20


def test_compressed_body_of_short_lines_takes_bounded_memory(daemon):
    port = find_free_port()
    source = {"type": "http", "listen": port, "format": "text", "step": 1}
    monitor = daemon({"state_dir": "state", "sources": {"app": source}})
    assert send_post(port, "a\n" * 10).status == 200
    baseline = read_peak_memory(monitor)
    assert send_post(port, gzip.compress(b"a\n" * 7_500_000)).status == 200
    array = gzip.compress(b"[" + b"1," * 3_999_999 + b"1]")
    assert send_post(port, array, {"Content-Type": "application/json"}).status == 200
    monitor.wait_for(lambda: monitor.sum_metric("lines") == 11_500_010)
    assert read_peak_memory(monitor) - baseline < 300 << 20
