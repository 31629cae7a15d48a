"""Runs the `prometheus` source against a mock server."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from pydantic import ValidationError

from isolarm.api import InputError, Samples, Series
from support.daemon import wait_for
from support.network import list_sample_rows, make_source


@pytest.fixture
def mock_server():
    """A mock HTTP server. Set `respond` to a function from query parameters to (status, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.request_headers.append(self.headers)
            status, body = http_server.respond(dict(parse_qsl(urlsplit(self.path).query)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.request_headers, http_server.name = [], f"127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


def test_outage_keeps_windows_open_and_is_backfilled(start_source, mock_server):
    def handle_query(query):
        if len(mock_server.request_headers) == 1:
            return 503, "busy"
        values = [[float(query["start"]), "+Inf"], [float(query["end"]), "1"]]
        results = [{"metric": {"__name__": "x_total"}, "values": values}, {"metric": {}}]
        return 200, json.dumps({"status": "success", "data": {"result": results}})

    mock_server.respond = handle_query
    section = {
        "url": mock_server.name,
        "queries": {"x": "x_total"},
        "backfill": "1m",
        "token": "s3cret",
    }
    harness = start_source(type="prometheus", **section)
    failed, filled = wait_for(lambda: len(harness.batches) > 1 and harness.batches[:2])
    assert failed.backlog
    assert failed.error == f"{mock_server.name} returned HTTP 503"
    assert (filled.error, filled.data.catalog) == (None, [Series("x", (), "counter")])
    assert mock_server.request_headers[0]["Authorization"] == "Bearer s3cret"


def test_failed_target_does_not_affect_others(start_source, mock_server, port):
    mock_server.respond = lambda _: (200, 'depth{instance="db"} 3 1700000000000')
    targets = [f"http://user:s3cret@127.0.0.1:{port}/s3cret?k=s3cret", mock_server.name]
    harness = start_source(type="prometheus", targets=targets, step=0.2)
    wait_for(lambda: harness.samples)
    batch = harness.batches[1]
    assert [(s.name, dict(s.labels), value) for s, _, value in list_sample_rows(batch.data)] == [
        ("up", {"instance": f"127.0.0.1:{port}"}, 0),
        ("depth", {"instance": mock_server.name, "exported_instance": "db"}, 3),
        ("up", {"instance": mock_server.name}, 1),
    ]
    assert len(set(batch.data.times)) == 1
    assert batch.error == f"127.0.0.1:{port} cannot be reached: Connection refused"


@pytest.mark.parametrize(
    ("status", "body", "expected_error"),
    [(200, "a 1\n" * 500, "max_body"), (200, "<html>", "text format"), (302, "", "redirects")],
    ids=["large", "html", "redirect"],
)
def test_invalid_responses_are_reported(start_source, mock_server, status, body, expected_error):
    mock_server.respond = lambda _: (status, body)
    harness = start_source(type="prometheus", targets=mock_server.name, step=0.1, max_body=1000)
    assert expected_error in wait_for(lambda: harness.batches[1:])[0].error


@pytest.mark.parametrize(
    "section",
    [
        {},
        {"url": "localhost:9090"},
        {"targets": "a:1", "url": "a:1", "queries": {"a": "b"}},
        {"targets": "ftp://user:s3cret@a"},
        {"targets": "http://user:s3cret@a", "token": "x"},
        {"targets": "a:1", "token": "s3cret\nmore"},
    ],
)
def test_invalid_configs_are_rejected_without_leaking_secrets(section):
    with pytest.raises(ValidationError) as caught:
        make_source(type="prometheus", **section)
    assert "s3cret" not in str(caught.value)


def read_history(mock_server, backfill):
    """Return the sample count and the skip counts of a replay of one query."""
    section = {"url": mock_server.name, "queries": {"x": "x"}, "step": 60, "backfill": backfill}
    batches = list(make_source(type="prometheus", **section).history())
    skipped = sum((Counter(batch.data.skipped) for batch in batches), Counter())
    return sum(len(batch.data) for batch in batches), skipped


def list_step_times(query):
    return range(int(float(query["start"])), int(float(query["end"])) + 1, 60)


def build_matrix(query, key="values", value="1"):
    result = [{"metric": {}, key: [[timestamp, value] for timestamp in list_step_times(query)]}]
    return 200, json.dumps({"status": "success", "data": {"result": result}})


@pytest.mark.parametrize("status", [500, 502, 504])
def test_gateway_errors_shrink_pages_and_skip_only_failing_step(mock_server, status):
    failing_time = int(time.time()) // 60 * 60 - 1800

    def handle_query(query):
        times = list_step_times(query)
        is_failing = query["query"] == "x" and (len(times) > 20 or failing_time in times)
        return (status, "<html>") if is_failing else build_matrix(query)

    mock_server.respond = handle_query
    sample_count, skipped = read_history(mock_server, "2h")
    assert (sample_count in (120, 121), skipped) == (True, {"failed_steps": 1})


def test_outage_behind_gateway_skips_no_step(start_source, mock_server):
    mock_server.respond = lambda _: (504, "<html>")
    section = {"url": mock_server.name, "queries": {"x": "x"}, "step": 60, "backfill": "1h"}
    harness = start_source(type="prometheus", **section)
    assert "504" in wait_for(lambda: harness.batches)[0].error
    mock_server.respond = build_matrix
    wait_for(lambda: len(harness.samples) >= 61)
    assert not any(samples.skipped for samples in harness.list_data(Samples))


def test_query_that_always_fails_takes_few_requests(mock_server):
    failure = 422, json.dumps({"status": "error", "error": "many-to-many matching"})
    mock_server.respond = lambda query: failure if query["query"] == "x" else build_matrix(query)
    with pytest.raises(InputError, match=r"query x failed: .*many-to-many"):
        read_history(mock_server, "15d")
    assert len(mock_server.request_headers) < 1500


def test_native_histograms_are_counted(mock_server):
    mock_server.respond = lambda query: build_matrix(query, "histograms", {"count": "1"})
    assert read_history(mock_server, "9m") == (0, {"native_histogram": 10})
