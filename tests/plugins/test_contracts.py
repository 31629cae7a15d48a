"""Runs the public contract suites on the built-in plugins and the examples."""

import itertools
import json
import socket
import subprocess
from pathlib import Path

import pytest
from prometheus_client import start_http_server

from isolarm.api import Record
from isolarm.registry import get_default_registry
from isolarm.testing import create
from isolarm.testing.parsers import ParserContract
from isolarm.testing.sinks import SinkContract
from isolarm.testing.sources import SourceContract
from support import services
from support.daemon import find_free_port
from support.network import send_post
from support.programs import require_program

EXAMPLES = Path(__file__).parents[2] / "examples"


def expand_lines(template):
    return "".join(template.replace("#", str(digit)) + "\n" for digit in range(1, 5))


SAMPLES = {
    "access": expand_lines('10.0.0.# - - [02/Jan/2027:10:00:0# +0000] "GET /a HTTP/1.1" 200 5#'),
    "cri": expand_lines("2027-01-02T10:00:0#Z stdout F job # is done"),
    "csv": "time,load\n" + expand_lines("2027-01-02 10:00:0#,#.5"),
    "docker": expand_lines(
        '{"log":"job # is done\\n","stream":"stdout","time":"2027-01-02T10:00:0#Z"}'
    ),
    "graphite": expand_lines("web.load #.5 170000000#"),
    "influx": expand_lines("cpu,host=a load=#.5 170000000#000000000"),
    "json": expand_lines(
        '{"time": "2027-01-02T10:00:0#Z", "level": "info", "msg": "job #", "ms": #}'
    ),
    "json_series": expand_lines('{"target": "load", "datapoints": [[#.5, 170000000#]]}'),
    "nmon": "MEM,Memory,free\n" + expand_lines("ZZZZ,T#,10:00:0#,02-JAN-2027\nMEM,T#,#.5"),
    "report": "time free load\n" + expand_lines("2027-01-02 10:00:0# 81# #.5"),
    "logfmt": expand_lines('time=2027-01-02T10:00:0#Z level=info msg="job #" ms=#'),
    "ltsv": expand_lines("time:2027-01-02T10:00:0#Z\tlevel:info\tmsg:job #"),
    "opentsdb": expand_lines("put web.load 170000000# #.5 host=a"),
    "otlp": expand_lines(
        '{"resourceLogs":[{"scopeLogs":[{"logRecords":[{"timeUnixNano":"170000000#000000000",'
        '"severityText":"INFO","body":{"stringValue":"job # is done"}}]}]}]}'
    ),
    "prefixed": expand_lines("web-1  | 2027-01-02 10:00:0# INFO job # is done"),
    "w3c": "#Fields: date time cs-method cs-uri-stem sc-status time-taken\n"
    + expand_lines("2027-01-02 10:00:0# GET /a 200 1#"),
    "prometheus": "# TYPE hits counter\n" + expand_lines('hits{code="20#"} #'),
    "regex": expand_lines("2027-01-02T10:00:0#Z job #"),
    "statsd": expand_lines("hits:#|c"),
    "syslog": expand_lines("<14>Jan  2 10:00:0# web app[7]: job # is done"),
    "text": expand_lines("2027-01-02 10:00:0# INFO job # is done"),
}


class TestParsers(ParserContract):
    @pytest.fixture(autouse=True, params=sorted(get_default_registry().list_plugins("parser")))
    def _select_plugin(self, request):
        self.section, self.sample = {"type": request.param}, SAMPLES[request.param]
        if request.param == "regex":
            self.section["pattern"] = r"^(?P<time>\S+) (?P<message>.*)"

    def make(self):
        return create("parser", self.section)


def test_suite_detects_batch_dependent_parser():
    class BatchDependentContract(ParserContract):
        sample = SAMPLES["text"]

        def make(self):
            parser = create("parser", "text")
            parser.parse = lambda batch: [Record(str(n)) for n in range(batch.data.count(b"\n"))]
            return parser

    with pytest.raises(AssertionError):
        BatchDependentContract().test_batches_do_not_change_the_result()


class TestSources(SourceContract):
    @pytest.fixture(
        autouse=True, params=[*sorted(get_default_registry().list_plugins("source")), "spool"]
    )
    def _select_plugin(self, request, tmp_path):
        self.name, self.directory, self.port = request.param, tmp_path, find_free_port()
        self.numbers = itertools.count(1)
        address = f"127.0.0.1:{self.port}"
        self.options = {
            "demo": {},
            "file": {"paths": tmp_path / "*.log"},
            "host": {"step": "0.1s"},
            "journald": {"directory": tmp_path},
            "prometheus": {"step": "0.1s"},
            "socket": {"listen": f"tcp://{address}"},
            "spool": {"folder": tmp_path, "every": "10ms"},
        }.get(self.name, {"listen": address})
        if self.name == "prometheus":
            target, _ = start_http_server(self.port, "127.0.0.1")
            self.options["targets"] = address
            yield
            target.shutdown()
            target.server_close()
        else:
            self.write_input()
            yield

    def make(self):
        return create("source", {"type": self.name, **self.options}, EXAMPLES)

    def write_input(self):
        number = next(self.numbers)
        with (self.directory / "app.log").open("a") as log:
            log.write(f"job {number} is done\n")
        if self.name == "journald":
            entry = (
                f"__REALTIME_TIMESTAMP={1_798_884_000 * 10**6 + number}\n"
                f"__MONOTONIC_TIMESTAMP={number}\n_BOOT_ID={'ab' * 16}\nMESSAGE=job {number}\n\n"
            )
            writer = require_program("/lib/systemd/systemd-journal-remote")
            command = [writer, f"--output={self.directory}/a.journal", "-"]
            subprocess.run(command, input=entry.encode(), check=True, capture_output=True)

    def feed(self):
        if self.name == "http":
            send_post(self.port, b"hello\n")
        elif self.name == "otlp":
            record = {"logRecords": [{"body": {"stringValue": "hello"}}]}
            body = json.dumps({"resourceLogs": [{"scopeLogs": [record]}]}).encode()
            send_post(self.port, body, {"Content-Type": "application/json"}, "/v1/logs")
        elif "listen" in self.options:
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(b"hits:1|c\n")
        else:
            self.write_input()


class TestSinks(SinkContract):
    @pytest.fixture(
        autouse=True,
        params=[*sorted(get_default_registry().list_plugins("sink")), "slack_api", "ticket"],
    )
    def _select_plugin(self, request, tmp_path, capfd):
        name = "slack_webhook" if request.param == "slack" else request.param
        self.name, self.directory, self.capture, self.printed = name, tmp_path / "out", capfd, ""
        with services.MockServer(
            getattr(services, f"handle_{name}", lambda _: (200, ""))
        ) as self.server:
            url = self.server.url
            self.section = {
                "alertmanager": {"type": name, "url": url},
                "apprise": {"type": name, "url": url.replace("http", "json")},
                "console": name,
                "file": {"type": name, "path": self.directory / "alerts"},
                "ticket": {"type": name, "folder": self.directory},
            }.get(name) or services.build_sink_config(name, url)
            yield
        assert self.server.violations == []

    def make(self):
        return create("sink", self.section, EXAMPLES)

    def received(self):
        self.printed += self.capture.readouterr().out
        bodies = [request.body for request in self.server.accepted]
        bodies += [path.read_bytes() for path in self.directory.glob("*")]
        return self.printed + b"".join(bodies).decode(errors="replace")

    def break_destination(self):
        if self.name == "console":
            pytest.skip("standard output has no outages")
        self.directory.touch()
        self.server.script = [(503, "")]
