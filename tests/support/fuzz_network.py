"""Fuzzes one reader of network input: `python -m support.fuzz_network NAME -max_total_time=300`.

Run it in tests/; it needs atheris. NAME is a metric format, `frames` or `otlp`.
"""
# ruff: noqa: E402

import inspect
import os
import sys
import tempfile
from pathlib import Path

import atheris

temporary_directory = tempfile.TemporaryDirectory()
# A cached kernel would not check its bounds.
os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=f"{temporary_directory.name}/kernels")

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

from isolarm.api import Lines
from isolarm.toolkit.textio import LineSplitter
from isolarm_plugins.parsers import _metrics
from isolarm_plugins.sources import otlp
from isolarm_plugins.sources._network.frames import FrameDecoder
from isolarm_plugins.sources._network.web import RejectedError
from plugins.parsers.test_metric_formats import EXAMPLES, OPENMETRICS
from support.network import decode_frames_reference, list_sample_rows, make_parser


def instrument_members(owner, module):
    """Instrument the functions of `owner` except kernels, which numba could then not compile."""
    for member in vars(owner).values():
        if getattr(member, "__module__", None) == module.__name__:
            if inspect.isfunction(member):
                atheris.instrument_func(member)
            elif inspect.isclass(member):
                instrument_members(member, module)


def check_format(data):
    lines = Lines(LineSplitter().feed(data + b"\n"))
    parser = type(PARSER)(PARSER.options, PARSER.context)
    assert 0 <= parser.sniff(lines) <= 1
    for samples in filter(None, (parser.parse(lines), parser.flush())):
        assert all(series.name for series, _, _ in list_sample_rows(samples))
        assert samples.series.min() >= 0


def check_frames(data):
    stream, offset = data + b"\n", len(data) // 3
    for is_syslog in (False, True):
        decoder = FrameDecoder(is_syslog, 20, lambda reason, count: None)
        lines = bytes(decoder.feed(stream[:offset])) + decoder.feed(stream[offset:])
        assert lines == decode_frames_reference(stream, is_syslog, 20)[0]


def check_otlp(data):
    translator, metrics, logs = otlp.Translator(()), MetricsData(), LogsData()
    content_type = "application/json" if data.startswith(b"{") else "application/x-protobuf"
    for message in (metrics, logs):
        try:
            otlp.decode_message(data, content_type, message)
        except RejectedError:
            message.Clear()
    for _ in range(2):
        list_sample_rows(translator.to_samples(metrics.resource_metrics))
    translator.to_records(logs.resource_logs)


def generate_otlp_seeds():
    pairs = [{"key": "a", "value": {"kvlistValue": {"values": [{"key": "b"}]}}}]
    points_by_type = {
        "sum": {"asInt": 3},
        "summary": {"quantileValues": [{"quantile": 0.5}]},
        "histogram": {"explicitBounds": [1], "bucketCounts": [1, 2]},
        "exponentialHistogram": {"scale": 3, "positive": {"offset": 5, "bucketCounts": [1, 2]}},
    }
    for metric_type, point in points_by_type.items():
        data = {"dataPoints": [{"attributes": pairs, **point}], "aggregationTemporality": 2}
        body = {
            "resourceMetrics": [{"scopeMetrics": [{"metrics": [{"name": "m", metric_type: data}]}]}]
        }
        yield ParseDict(body, MetricsData(), ignore_unknown_fields=True).SerializeToString()
        yield repr(body).replace("'", '"').encode()
    entry = {"severityNumber": 9, "attributes": pairs, "body": pairs[0]["value"]}
    body = {"resourceLogs": [{"scopeLogs": [{"logRecords": [entry]}]}]}
    yield ParseDict(body, LogsData()).SerializeToString()


name = sys.argv[1]
if name == "frames":
    atheris.instrument_func(decode_frames_reference)
    target, seeds = check_frames, [b"6 <2>a\nb<3>c\n<4>d\x0030 <5>" + b"x" * 40]
elif name == "otlp":
    instrument_members(otlp.translator, otlp.translator)
    target, seeds = check_otlp, list(generate_otlp_seeds())
else:
    PARSER = make_parser(name)
    for module in (_metrics, inspect.getmodule(PARSER)):
        instrument_members(module, module)
    target, seeds = check_format, [EXAMPLES[name].encode(), OPENMETRICS.encode()]
corpus = Path(temporary_directory.name, "corpus")
corpus.mkdir()
for number, seed in enumerate(seeds):
    (corpus / str(number)).write_bytes(seed)
    target(seed)
atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], target)
atheris.Fuzz()
