import base64
import gzip
import http.client
import json
import socket
import ssl
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import wait_for
from support.network import make_certificate, send_post


@pytest.mark.parametrize(
    ("body", "encoding"),
    [
        (b"one\r\ntwo", "identity"),
        ("one\r\ntwo\r\n".encode("utf-16"), "identity"),
        (gzip.compress(b"one\n") + gzip.compress(b"two\n"), "gzip"),
        (gzip.compress(b"one\ntwo\n"), "identity"),
        (zlib.compress(b"one\ntwo\n"), "deflate"),
        ([b"on", b"e\ntwo"], "identity"),
    ],
    ids=["crlf", "utf-16", "gzip", "undeclared gzip", "deflate", "chunked"],
)
def test_body_encodings(start_source, port, body, encoding):
    harness = start_source(type="http", listen=port)
    assert send_post(port, body, {"Content-Encoding": encoding}).status == 200
    assert harness.lines == ["one", "two"]
    assert harness.batches[-1].ended == [harness.batches[-1].data.origin]


def test_json_documents_become_lines(start_source, port):
    harness = start_source(type="http", listen=port)
    for body in (json.dumps([{"a": 1}, {"a": 2}], indent=2), '{\n"a": 3\n}', '{"a":4}\n{"a":5}'):
        send_post(port, body, {"Content-Type": "application/json"})
    assert list(map(json.loads, harness.lines)) == [{"a": number} for number in range(1, 6)]


def test_influx_write_path_returns_204(start_source, port):
    start_source(type="http", listen=port, format="influx")
    assert send_post(port, "m v=1", path="/api/v2/write?precision=s").status == 204


@pytest.mark.parametrize(
    "elements",
    [[], [1, [2, 3], {"a": {"b": [4, 5]}}], ['x",[', "\\", '\\",{', "é,]"], [{"a": "}\\"}, None]],
)
def test_json_array_is_split_at_top_level_only(start_source, port, elements):
    harness = start_source(type="http", listen=port)
    assert send_post(port, json.dumps(elements), {"Content-Type": "application/json"}).status == 200
    assert list(map(json.loads, harness.lines)) == elements


@pytest.mark.parametrize(("committed", "status"), [(True, 200), (False, 503)])
def test_response_waits_for_commit(start_source, port, committed, status):
    harness = start_source(type="http", listen=port)
    harness.commit_result = None
    with ThreadPoolExecutor() as pool:
        response = pool.submit(send_post, port, "line")
        harness.wait_for_lines(1)
        with pytest.raises(TimeoutError):
            response.result(0.1)
        harness.loop.call_soon_threadsafe(harness.batches[-1].on_commit, committed)
        assert response.result().status == status


def test_retries_are_not_buffered_while_commits_fail(start_source, port):
    harness = start_source(type="http", listen=port)
    harness.commit_result = False
    assert [send_post(port, "line").status for _ in range(3)] == [503] * 3
    assert harness.lines == ["line"]
    harness.commit_result = True
    assert send_post(port, "line").status == 200
    assert harness.lines == ["line"]
    assert send_post(port, "line").status == 200
    assert harness.lines == ["line", "line"]


def test_retry_after_client_timeout_is_deduplicated(start_source, port, monkeypatch):
    monkeypatch.setattr("isolarm_plugins.sources._network.web.MIN_CLIENT_TIMEOUT_SECONDS", 0)
    harness = start_source(type="http", listen=port)
    harness.commit_result = None
    with socket.create_connection(("127.0.0.1", port)) as sender:
        sender.sendall(b"POST /write HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\nline")
        harness.wait_for_lines(1)
        wait_for(lambda: harness.source._pending_requests)
        sender.shutdown(socket.SHUT_WR)
        assert sender.recv(1) == b""
    harness.commit_result = True
    harness.loop.call_soon_threadsafe(harness.batches[-1].on_commit, True)
    assert send_post(port, "line", path="/write").status == 204
    assert harness.lines == ["line"]


def test_retry_after_one_second_timeout_is_deduplicated(start_source, port):
    harness = start_source(type="http", listen=port)
    harness.commit_result = None
    with socket.create_connection(("127.0.0.1", port), timeout=1) as sender:
        sender.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\nline")
        harness.wait_for_lines(1)
        with pytest.raises(TimeoutError):
            sender.recv(1)
    wait_for(lambda: not harness.source._connection_tasks)
    harness.commit_result = True
    harness.loop.call_soon_threadsafe(harness.batches[-1].on_commit, True)
    assert send_post(port, "line").status == 200
    assert harness.lines == ["line"]


def test_full_buffer_returns_503_with_retry_after(start_source, port):
    harness = start_source(type="http", listen=port, max_buffer=1000)
    harness.consuming.clear()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(send_post, port, "x" * 2000)
        wait_for(lambda: harness.source.buffer.is_full)
        rejected = send_post(port, "second")
        assert (rejected.status, rejected.getheader("Retry-After")) == (503, "1")
        harness.consuming.set()
        assert first.result().status == 200
    assert send_post(port, "second").status == 200
    assert (harness.lines[1:], harness.dropped) == (["second"], {"max_buffer": 1})


@pytest.mark.parametrize(
    ("body", "headers", "status", "reason"),
    [
        (b"x" * 2001, {}, 413, "max_body"),
        ([b"x" * 1500] * 2, {}, 413, "max_body"),
        (gzip.compress(b"x" * 1_000_000), {"Content-Encoding": "gzip"}, 413, "max_body"),
        (zlib.compress(b"x" * 1_000_000), {"Content-Encoding": "deflate"}, 413, "max_body"),
        (gzip.compress(b"line\n")[:-5], {"Content-Encoding": "gzip"}, 400, "malformed"),
        (zlib.compress(b"line\n")[:-5], {"Content-Encoding": "deflate"}, 400, "malformed"),
        (b"line", {"Content-Encoding": "snappy"}, 415, "wrong_encoding"),
        (b"line", {"Origin": "https://example.com"}, 403, "unauthorized"),
    ],
    ids=range(8),
)
def test_rejected_requests_are_counted(start_source, port, body, headers, status, reason):
    harness = start_source(type="http", listen=port, max_body=2000)
    assert send_post(port, body, headers).status == status
    assert send_post(port, "next").status == 200
    assert (harness.lines, harness.dropped) == (["next"], {reason: 1})


def test_token_is_required(start_source, port):
    harness = start_source(type="http", listen=port, token="s3cret")
    basic = "Basic " + base64.b64encode(b"anyone:s3cret").decode()
    for header in ("Bearer s3cret", "Token s3cret", basic):
        assert send_post(port, "yes", {"Authorization": header}).status == 200
    for header in ("", "Bearer", "Bearer s3cre", "s3cret", "Basic ?", "Bearer \xff"):
        assert send_post(port, "no", {"Authorization": header}).status == 401
    assert harness.lines == ["yes"] * 3


def test_malformed_request_is_not_logged(start_source, port, caplog):
    harness = start_source(type="http", listen=port, token="s3cret")
    send_post(port, "")
    with socket.create_connection(("127.0.0.1", port)) as sender:
        sender.sendall(b"POST / HTTP/1.1\r\nAuthorization : Bearer s3cret\r\n\r\n")
        assert b" 400 " in sender.recv(100)
    wait_for(lambda: harness.dropped["malformed"])
    assert "s3cret" not in caplog.text


def test_https_with_expect_100_continue(start_source, port, tmp_path):
    files = make_certificate(tmp_path)
    harness = start_source(type="http", listen=f"https://127.0.0.1:{port}", tls=files)
    context = ssl.create_default_context(cafile=files["cert"])
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)
    connection.request("POST", "/", headers={"Expect": "100-continue", "Content-Length": "4"})
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.send(b"line")
    assert connection.getresponse().status == 200
    connection.close()
    assert harness.lines == ["line"]
