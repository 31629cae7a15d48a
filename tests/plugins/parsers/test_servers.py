"""Tests of the access, syslog, docker and cri parsers."""

import json
import random

import pytest

from isolarm.api import Level
from isolarm.state import encode
from isolarm.toolkit.textio import MAX_LINE_BYTES
from support.parsing import as_lines, create_parser, parse_in_batches, parse_text, to_unix

TEN = to_unix("2027-01-02 10:00")
REQUEST = '203.0.113.7 - - [02/Jan/2027:11:00:00 +0100] "GET /a?key=1 HTTP/1.1" 502 12'
COMMON = {"client": "203.0.113.7", "method": "GET", "path": "/a", "status": "502", "bytes": "12"}


@pytest.mark.parametrize(
    ("line", "extra_fields"),
    [
        (REQUEST, {}),
        (REQUEST + ' "/b" "A \\"B\\""', {"referrer": "/b", "agent": 'A \\"B\\"'}),
        (REQUEST + ' "-" "-" 0.250 0.240', {"latency": "0.250", "upstream_latency": "0.240"}),
        (REQUEST + ' "-" "-" 2500', {"latency": "2500"}),
        (REQUEST + ' "-" "-" 01234567-89ab-cdef-0123-456789abcdef 2500', {"latency": "2500"}),
        (REQUEST + ' "-" "-" 431 9000', {}),
        (REQUEST + ' "-" "-" "10.0.0.1" "0.5"', {"forwarded_for": "10.0.0.1", "latency": "0.5"}),
        (REQUEST + ' "-" "-" rt=0.5 cache="MISS"', {"rt": "0.5", "cache": "MISS"}),
        ("example.com:443 " + REQUEST, {"host": "example.com:443"}),
        (REQUEST.replace(" - -", ", 10.0.0.1 - bob"), {"user": "bob"}),
    ],
)
def test_access(line, extra_fields):
    assert parse_text("access", line)[0][:5] == (TEN, 0, "GET /a", COMMON | extra_fields, True)


def test_access_keeps_bad_requests_and_other_lines():
    bad, other = parse_text(
        "access",
        '::1 - - [02/Jan/2027:10:00:00 +0000] "\\x16\\x03" 400 - "-" "-"\n'
        "2027/01/02 10:00:00 [error] 7#7: upstream timed out",
    )
    assert bad[:5] == (TEN, 0, "\\x16\\x03", {"client": "::1", "status": "400"}, True)
    assert (other.time, other.level, other.parsed) == (TEN, Level.ERROR, False)


SENDER = {"host": "web1", "program": "app", "pid": "7"}


@pytest.mark.parametrize(
    ("header", "time", "level", "fields"),
    [
        ("Jan  2 10:00:00 web1 app[7]: ", TEN, "UNKNOWN", SENDER),
        ("2027-01-02T11:00:00.000000+01:00 web1 app[7]: ", TEN, "UNKNOWN", SENDER),
        ("<11>Jan  2 10:00:00 web1 app[7] ", TEN, "ERROR", SENDER),
        ("<12>Jan  2 10:00:00 app: ", TEN, "WARNING", {"program": "app"}),
        ("<14>Jan 2 10:00:00 web1 ", TEN, "INFO", {"host": "web1"}),
        ("<14>app[7]: ", None, "INFO", {"program": "app", "pid": "7"}),
        ("<191>", None, "DEBUG", {}),
        ("<10>1 2027-01-02T10:00:00Z web1 app 7 - - \ufeff", TEN, "CRITICAL", SENDER),
        ("1 2027-01-02T10:00:00Z web1 app 7 M1 - ", TEN, "UNKNOWN", SENDER | {"msgid": "M1"}),
        ('<14>1 - - - - - [a@1 b="] \\"c\\""][d e="1"] ', None, "INFO", {"b": '] "c"', "e": "1"}),
    ],
)
def test_syslog(header, time, level, fields):
    (record,) = parse_text("syslog", header + "disk is full: sda")
    assert record[:5] == (time, Level[level], "disk is full: sda", fields, True)


def test_syslog_keeps_lines_without_header():
    assert [record.parsed for record in parse_text("syslog", "<192>x\n<\nwords")] == [False] * 3


def wrap_docker(text, stream="stdout", complete=True):
    log = f"{text}\n" if complete else text
    return json.dumps({"log": log, "stream": stream, "time": "2027-01-02T10:00:00.000000000Z"})


def wrap_cri(text, stream="stdout", complete=True):
    return f"2027-01-02T10:00:00.000000000Z {stream} {'F' if complete else 'P'} {text}"


def wrap_syslog(text):
    return "Jan  2 10:00:00 web1 app[7]: " + text


FORMATS = {wrap_docker: "docker", wrap_cri: "cri", wrap_syslog: "syslog"}
runtimes = pytest.mark.parametrize("wrap", [wrap_docker, wrap_cri])


@pytest.mark.parametrize("wrap", [wrap_docker, wrap_cri, wrap_syslog])
def test_embedded_format_is_detected_per_line(wrap):
    inner = ['{"level":"warn","msg":"a","n":1}', REQUEST, "level=info msg=b n=2", "ERROR: c n=3"]
    records = parse_text(FORMATS[wrap], "\n".join(map(wrap, inner)))
    assert [(record.level, record.message, record.fields.get("n")) for record in records] == [
        (Level.WARNING, "a", "1"),
        (Level.UNKNOWN, "GET /a", None),
        (Level.INFO, "b", "2"),
        (Level.ERROR, "ERROR: c n=3", "3"),
    ]
    assert {record.time for record in records} == {TEN}


@runtimes
def test_fragments_and_traces_are_joined_per_stream(wrap):
    lines = [
        wrap("hel", complete=False),
        wrap("Traceback (most recent call last):", "stderr"),
        wrap("lo\r"),
        wrap('  File "a.py"', "stderr"),
        "not from the runtime",
        wrap("KeyError: 1", "stderr"),
        wrap("never finished", complete=False),
    ]
    records = parse_text(FORMATS[wrap], "\n".join(lines))
    assert [(record.line, record.fields.get("stream"), record.parsed) for record in records] == [
        ('Traceback (most recent call last):\n  File "a.py"\nKeyError: 1', "stderr", True),
        ("hello", "stdout", True),
        ("not from the runtime", None, False),
        ("never finished", "stdout", True),
    ]
    for seed in range(5):
        batched = parse_in_batches(FORMATS[wrap], "\n".join(lines), random.Random(seed))
        assert [record[:5] for record in batched] == [record[:5] for record in records]


@runtimes
def test_fragments_are_joined_before_decoding(wrap):
    text = f"{wrap('5 <', complete=False)}\n{wrap('> due')}".encode()
    text = text.replace(b"<", b"\xe2\x82").replace(b">", b"\xac")
    assert parse_text(FORMATS[wrap], text)[0].message == "5 € due"


@runtimes
def test_overlong_fragmented_line_is_truncated_and_counted(wrap):
    parser = create_parser(FORMATS[wrap])
    for _ in range(4):
        parser.parse(as_lines("\n".join([wrap("x " * 8000, complete=False)] * 10)))
    assert len(encode(parser.save())) < MAX_LINE_BYTES + 200
    records = parser.parse(as_lines(wrap("end")))
    assert (len(records), records.skipped) == (1, {"max_line_bytes": 1})


@runtimes
def test_partial_line_is_saved_masked(wrap):
    parser = create_parser(FORMATS[wrap])
    parser.parse(as_lines(wrap("login with password=hunter2 and", complete=False)))
    assert b"hunter2" not in encode(parser.save())
