import json
import math
import time
import uuid

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from isolarm.api import Level, Series
from isolarm.config.loading import load_config
from isolarm.toolkit.spans import decode_spans
from support.network import send_post

JSON = {"Content-Type": "application/json"}
SERVICE = (("service.name", "shop"),)
RESOURCE = {
    "attributes": [
        {"key": "service.name", "value": {"stringValue": "shop"}},
        {"key": "telemetry.sdk.name", "value": {"stringValue": "any"}},
    ]
}
PAST_NANOSECONDS = 1_700_000_000 * 10**9


@pytest.fixture
def harness(start_source, port):
    return start_source(type="otlp", listen=port)


@pytest.fixture
def export_metric(harness, port):
    def send_metric(metric_type, *points, **metric_fields):
        metric = {
            "name": "m",
            metric_type: {"dataPoints": points, **metric_fields},
            "unknownKey": 1,
        }
        scopes = [{"metrics": [metric]}]
        body = json.dumps({"resourceMetrics": [{"resource": RESOURCE, "scopeMetrics": scopes}]})
        response = send_post(port, body, JSON, "/v1/metrics")
        assert response.status == 200
        return json.loads(response.body)

    return send_metric


@pytest.mark.parametrize(
    ("metric_type", "metric_fields", "kind"),
    [
        ("gauge", {}, "gauge"),
        ("sum", {"aggregationTemporality": 1, "isMonotonic": True}, "increase"),
        ("sum", {"aggregationTemporality": 2, "isMonotonic": True}, "counter"),
        ("sum", {"aggregationTemporality": 2}, "gauge"),
    ],
)
def test_number_points_map_to_series_kinds(
    harness, export_metric, metric_type, metric_fields, kind
):
    point = {"timeUnixNano": str(PAST_NANOSECONDS), "asInt": "7"}
    assert export_metric(metric_type, point, {**point, "flags": 1}, **metric_fields) == {}
    assert harness.samples == [(Series("m", SERVICE, kind), 1_700_000_000, 7)]


def test_new_start_time_is_reset_even_if_total_rose(harness, export_metric):
    now = time.time_ns()
    for start, total in [(PAST_NANOSECONDS, 5), (PAST_NANOSECONDS, 6), (now, 9), (now, 10)]:
        point = {"startTimeUnixNano": start, "timeUnixNano": now + 10**9, "asDouble": total}
        export_metric("sum", point, aggregationTemporality=2, isMonotonic=True)
    assert [value for _, _, value in harness.samples] == [5, 6, 0, 9, 10]


def test_totals_of_senders_with_same_attributes_stay_separate(harness, export_metric):
    def send_total(start, second, total):
        timestamp = PAST_NANOSECONDS + second * 10**9
        point = {"startTimeUnixNano": start, "timeUnixNano": timestamp, "asInt": total}
        return export_metric("sum", point, aggregationTemporality=2, isMonotonic=True)

    send_total(start=2, second=0, total=5)
    send_total(start=1, second=1, total=900)
    send_total(start=2, second=10, total=6)
    send_total(start=1, second=11, total=950)
    totals = [(dict(s.labels).get("service.instance.id"), n) for s, _, n in harness.samples]
    assert totals == [(None, 5), ("#2", 900), (None, 6), ("#2", 950)]


def test_invalid_point_drops_only_that_point(harness, export_metric):
    valid = {"explicitBounds": [1], "bucketCounts": ["2", "3"]}
    response = export_metric(
        "histogram", {**valid, "bucketCounts": [1]}, valid, aggregationTemporality=1
    )
    assert response == {"partialSuccess": {"rejectedDataPoints": "1", "errorMessage": "malformed"}}
    buckets = [(series.bucket, value) for series, _, value in harness.samples]
    assert buckets == [((-math.inf, 1), 2), ((1, math.inf), 3)]


def test_exponential_histogram_may_change_scale(harness, export_metric):
    for scale, counts in [(1, [4, 6]), (1, [5, 6]), (0, [11, 2])]:
        point = {"scale": scale, "positive": {"offset": 0, "bucketCounts": counts}}
        export_metric("exponentialHistogram", point, aggregationTemporality=2)
    totals = {series.bucket: value for series, _, value in harness.samples}
    assert {bounds: n for bounds, n in totals.items() if n} == {(1, 2**0.5): 1, (2, 4): 2}


def test_summary_yields_quantiles_and_count(harness, export_metric):
    export_metric("summary", {"count": 4, "quantileValues": [{"quantile": 0.99, "value": 2.5}]})
    assert [(s.name, s.kind, value) for s, _, value in harness.samples] == [
        ("m.p99", "gauge", 2.5),
        ("m.count", "counter", 4),
    ]


def test_logs_become_records(harness, port):
    pairs = [
        {"key": "message", "value": {"stringValue": "paid"}},
        {"key": "took", "value": {"doubleValue": 1.5}},
    ]
    entries = [
        {
            "timeUnixNano": PAST_NANOSECONDS,
            "severityNumber": 17,
            "traceId": "5b8efff798038103d269b633813fc60c",
            "spanId": "eee19b7ec3c1b174",
            "body": {"stringValue": "failed\n  at line 1"},
        },
        {
            "observedTimeUnixNano": PAST_NANOSECONDS + 10**9,
            "severityText": "warn",
            "body": {"kvlistValue": {"values": pairs}},
        },
    ]
    body = {"resourceLogs": [{"resource": RESOURCE, "scopeLogs": [{"logRecords": entries}]}]}
    assert send_post(port, json.dumps(body), JSON, "/v1/logs").status == 200
    (records,) = harness.records
    assert decode_spans(records.data, records.messages) == ["failed", "paid"]
    assert records.times.tolist() == [1_700_000_000, 1_700_000_001]
    assert records.levels.tolist() == [Level.ERROR, Level.WARNING]
    assert records.field_names == ["service.name", "took"]


def test_error_responses_use_request_content_type(harness, port):
    protobuf = {"Content-Type": "application/x-protobuf"}
    assert send_post(port, b"", protobuf, "/v1/metrics").status == 200
    response = send_post(port, b"\xff\xff", protobuf, "/v1/metrics")
    (field,) = UnknownFieldSet(Empty.FromString(response.body))
    assert (response.status, field.field_number, field.data[:11]) == (400, 2, b"not an OTLP")
    for body in ("[", "[]", '{"resourceLogs": 3}', '{"resourceLogs": [3]}'):
        response = send_post(port, body, JSON, "/v1/logs")
        assert (response.status, list(json.loads(response.body))) == (400, ["message"])
    assert send_post(port, "{}", JSON, "/v1/traces").status == 404
    assert send_post(port, "{}", {}, "/v1/logs").status == 415


def export_sums(port, attributes, start, second, temporality=2, **values):
    """Export a sum for each of `values`. `start` and `second` are seconds after the base time."""
    times = {
        "startTimeUnixNano": PAST_NANOSECONDS + start * 10**9,
        "timeUnixNano": PAST_NANOSECONDS + second * 10**9,
    }
    metric_fields = {"aggregationTemporality": temporality, "isMonotonic": True}
    metrics = [
        {"name": name, "sum": {"dataPoints": [{**times, "asInt": value}], **metric_fields}}
        for name, value in values.items()
    ]
    pairs = [{"key": key, "value": {"stringValue": text}} for key, text in attributes.items()]
    sender = {"resource": {"attributes": pairs}, "scopeMetrics": [{"metrics": metrics}]}
    assert (
        send_post(port, json.dumps({"resourceMetrics": [sender]}), JSON, "/v1/metrics").status
        == 200
    )


def list_instances(harness):
    return [(dict(s.labels)["service.instance.id"], value) for s, _, value in harness.samples]


def test_omitted_delta_series_is_zero(harness, port):
    export_sums(port, {"host": "a"}, 0, 60, temporality=1, hits=9, errors=2)
    export_sums(port, {"host": "b"}, 0, 60, temporality=1, hits=7)
    export_sums(port, {"host": "a"}, 60, 120, temporality=1, hits=8)
    errors = [(s.labels, time % 1000, n) for s, time, n in harness.samples if s.name == "errors"]
    assert errors == [((("host", "a"),), 60, 2), ((("host", "a"),), 120, 0)]


@pytest.mark.parametrize("name", ["service.instance.id", "process.pid"])
def test_restarted_sender_continues_its_streams(harness, port, name):
    first, second, successor = ({name: str(uuid.uuid4())} for _ in range(3))
    export_sums(port, first, 0, 60, hits=10)
    export_sums(port, second, 5, 65, hits=20)
    export_sums(port, first, 0, 120, hits=11)
    export_sums(port, successor, 70, 130, hits=3)
    assert list_instances(harness) == [("#1", 10), ("#2", 20), ("#1", 11), ("#2", 0), ("#2", 3)]


@pytest.mark.parametrize(
    ("before", "after", "stable"),
    [
        (
            {"k8s.pod.name": "shop-7d4b9c8f6d-x2vqz", "k8s.node.name": "a"},
            {"k8s.pod.name": "shop-5c6f7b9d48-m8wkp", "k8s.node.name": "b"},
            {"k8s.pod.name": "shop"},
        ),
        (
            {"service.name": "shop", "container.id": "ab" * 32, "host.name": "ab" * 6},
            {"service.name": "shop", "container.id": "cd" * 32, "host.name": "cd" * 6},
            {"service.name": "shop"},
        ),
    ],
)
def test_new_container_continues_streams_of_replaced_one(harness, port, before, after, stable):
    export_sums(port, before, 0, 60, hits=10)
    export_sums(port, after, 70, 130, hits=3)
    labels = [dict(series.labels) for series, _, _ in harness.samples]
    assert labels == [stable | {"service.instance.id": "#1"}] * 3


def test_senders_keep_slots_across_daemon_restart(harness, start_source, port):
    first, second = ({"service.instance.id": str(uuid.uuid4())} for _ in range(2))
    export_sums(port, first, 0, 60, hits=10)
    export_sums(port, second, 5, 65, hits=20)
    harness.stop()
    position = [batch.position for batch in harness.batches if batch.position][-1]
    assert position == {"[]": [first["service.instance.id"], second["service.instance.id"]]}
    restarted = start_source(position, type="otlp", listen=port)
    export_sums(port, second, 5, 125, hits=21)
    export_sums(port, {"service.instance.id": "web-1"}, 0, 125, hits=5)
    assert list_instances(restarted) == [("#2", 21), ("web-1", 5)]


def test_default_step_is_one_minute(tmp_path):
    (tmp_path / "config.yaml").write_text("sources: {apps: {type: otlp}}")
    config = load_config(tmp_path / "config.yaml")
    assert config.resolve_source_settings(config.sources["apps"]).step == 60


def test_histogram_without_bounds_gives_count_and_sum(harness, export_metric):
    export_metric("histogram", {"count": 4, "sum": 10}, aggregationTemporality=1)
    assert [(series.name, series.bucket, value) for series, _, value in harness.samples] == [
        ("m", (-math.inf, math.inf), 4),
        ("m.sum", None, 10),
    ]


def test_large_request_within_item_limits_is_accepted(harness, port):
    request = ExportLogsServiceRequest()
    records = request.resource_logs.add().scope_logs.add().log_records
    for index in range(50):
        records.add(time_unix_nano=index, severity_number=9).body.string_value = "x" * 100_000
    headers = {"Content-Type": "application/x-protobuf"}
    body = request.SerializeToString()
    assert send_post(port, body, headers, "/v1/logs").status == 200
    assert send_post(port, body[:-100], headers, "/v1/logs").status == 400
    assert list(map(len, harness.records)) == [50]
