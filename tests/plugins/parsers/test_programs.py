"""Common programs' logs, read with no configuration; and the user's additions to the table."""

import json
import random
from collections import Counter

import pytest
from pydantic import ValidationError

from isolarm.api import Level, ParserContext
from isolarm.engine.ingest.parser_pool import ParserPool
from isolarm.engine.logs.fields import NumericFields
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.engine.settings import SourceSettings
from isolarm.registry import get_default_registry
from isolarm.state import State, encode
from isolarm.toolkit.log_fields import read_statuses
from isolarm.util.masking import mask_secrets
from isolarm_plugins.sources.file.headers import extract_header
from support import program_logs as logs
from support.parsing import (
    UTC,
    as_lines,
    create_parser,
    parse_in_batches,
    parse_text,
    to_tuples,
    to_unix,
)

TEN = to_unix("2027-01-02 10:00")
INFO_LINE = "2027-01-02 10:00:00 INFO all is well"
MILLISECONDS = {"s": 1e3, "ms": 1, "us": 1e-3, "ns": 1e-6}
TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "a.py", line 1',
    "    f()",
    "KeyError: 1",
]


def detect_and_parse(text, programs=None):
    """Return the first batch of records of `text`, in the format that is detected."""
    context = ParserContext(UTC, (), SourceSettings(programs=programs or {}).programs)
    pool = ParserPool(None, context, get_default_registry(), State(keep=False))
    return next(filter(None, [pool.parse(as_lines(text)), *pool.flush("")]))


def measure_fields(records):
    """Return the last value and the unit of each measured field."""
    fields = NumericFields(MeasureSettings(), (), State(keep=False))
    _, codes, values = fields.read_values(records, Counter())
    names = [fields.names[code] for code in codes]
    return {name: (value, fields.get_unit(name)) for name, value in zip(names, values, strict=True)}


def measure_milliseconds(records):
    measured = measure_fields(records).values()
    return [round(value * MILLISECONDS[unit], 6) for value, unit in measured if unit]


@pytest.mark.parametrize("program", logs.TIMED_REQUESTS | logs.REQUESTS)
def test_request_gives_status_and_latency(program):
    records = detect_and_parse((logs.TIMED_REQUESTS | logs.REQUESTS)[program])
    assert read_statuses(records).tolist() == [502]
    assert program in logs.REQUESTS or 1250 in measure_milliseconds(records)
    assert 502 not in [value for value, _ in measure_fields(records).values()]


@pytest.mark.parametrize(
    "text",
    [
        '2027-01-02 10:00:00 404 INFO Started GET "/pay" for 10.0.0.1',
        "2027-01-02 10:00:00 INFO GET /pay sent 500 bytes in 503 ms",
        "2027-01-02 10:00:00 INFO found 404 items for GET /pay",
        "2027-01-02 10:00:00 INFO DELETE FROM carts removed 500 rows",
        '{"level":"info","msg":"command finished","code":500}',
    ],
)
def test_other_numbers_are_not_statuses(text):
    assert read_statuses(detect_and_parse(text)).tolist() == [0]


@pytest.mark.parametrize("program", logs.DURATIONS)
def test_duration_is_measured_with_its_unit(program):
    records = detect_and_parse(logs.DURATIONS[program])
    assert len(records) == 1
    assert 1250 in measure_milliseconds(records)


@pytest.mark.parametrize("program", logs.LEVELS)
def test_level_and_time(program):
    text, level = logs.LEVELS[program]
    [record] = to_tuples(detect_and_parse(text))
    assert (record.time, record.level) == (TEN, Level[level])


@pytest.mark.parametrize("program", logs.FAILURES)
def test_failure_is_one_record(program):
    text = f"{INFO_LINE}\n{logs.FAILURES[program]}\n{INFO_LINE}"
    before, failure, after = parse_text("text", text)
    assert (before.line, failure.line, after.line) == (INFO_LINE, logs.FAILURES[program], INFO_LINE)
    assert failure.level >= Level.ERROR


def test_text_does_not_join_a_trace_in_a_log_without_times():
    text = f"{logs.FAILURES['ruby']}\nlistening\n{logs.FAILURES['rust']}\nlistening"
    assert len(parse_text("text", text)) == 4


@pytest.mark.parametrize("seed", range(5))
def test_programs_are_independent_of_batches_and_restarts(seed):
    rng = random.Random(seed)
    samples = [*logs.FAILURES.values(), logs.DURATIONS["mariadb"], logs.TIMED_REQUESTS["asp.net"]]
    samples = [sample for sample in samples if not sample.startswith(logs.CLOCK)]
    text = "\n".join(f"{sample}\n{INFO_LINE}" for sample in rng.sample(samples, 10))
    unbatched, batched = parse_text("text", text), parse_in_batches("text", text, rng)
    assert [record[:5] for record in batched] == [record[:5] for record in unbatched]


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("json", lambda line: json.dumps({"time": logs.ISO, "log": line})),
        ("syslog", lambda line: f"{logs.SYSLOG} app[7]: {line}"),
        ("prefixed", lambda line: f"web-1  | {line}"),
        ("text", lambda line: f"{logs.ISO} {line}"),
        ("text", lambda line: f"{logs.STAMP}.000 7 ERROR nova.compute [instance: a] {line}"),
        ("text", lambda line: f"{logs.STAMP}.000 7 ERROR oslo_messaging.rpc {line}"),
    ],
)
def test_trace_with_a_header_on_each_line_is_one_record(name, wrap):
    text = "\n".join(map(wrap, [*TRACEBACK, "Error: refused", "Error: refused"]))
    for records in parse_text(name, text), parse_in_batches(name, text, random.Random(1)):
        assert [record.level for record in records] == [Level.ERROR] * 3
        assert records[0].line.split("\n")[1:] == TRACEBACK[1:]


def test_other_senders_do_not_join_a_trace():
    text = f"{logs.SYSLOG} app[7]: {TRACEBACK[0]}\n{logs.SYSLOG} cron[8]: job started"
    assert [record.fields["program"] for record in parse_text("syslog", text)] == ["app", "cron"]


def test_incomplete_record_is_saved_masked_and_flushed():
    parser = create_parser("text")
    assert not len(parser.parse(as_lines(f"{TRACEBACK[0]}\n    connect(password='hunter2')")))
    assert b"hunter2" not in encode(parser.save())
    assert [record.level for record in to_tuples(parser.flush())] == [Level.ERROR]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "type=SYSCALL msg=audit(1798884000.000:7): arch=40000003 syscall=5 a1=4 fsuid=9 ses=1",
            [],
        ),
        (
            f"{logs.SYSLOG} kernel: IN=eth0 OUT= SRC=a DST=b LEN=60 TTL=52 ID=7 SPT=9 URGP=0",
            ["LEN"],
        ),
        (
            '{"instant":{"epochSecond":1798884000,"nanoOfSecond":5},"message":"a","rows":3}',
            ["rows"],
        ),
        ('{"created":1798884000.5,"msecs":500,"levelno":20,"msg":"a","paid":3}', ["paid"]),
        (f'{{"time":"{logs.ISO}","msg":"a","began":1798883999000,"query":812345678901234567}}', []),
    ],
)
def test_ids_and_times_are_not_measured(text, expected):
    assert list(measure_fields(detect_and_parse(text))) == expected


def test_repeated_message_has_its_count():
    text = f"{logs.SYSLOG} sshd[7]: message repeated 40 times: [ Failed password [preauth]]"
    [record] = parse_text("syslog", text)
    assert (record.message, record.fields["repeat_count"]) == ("Failed password [preauth]", "40")


def test_bsd_repeat_notice_has_its_count():
    [record] = parse_text("syslog", f"{logs.SYSLOG} last message repeated 40 times")
    assert record.fields["repeat_count"] == "40"


def test_w3c_columns_may_change_and_survive_a_restart():
    first = f"#Fields: date time sc-status cs-uri-query\n{logs.STAMP} 200 key=1\n"
    text = f"{first * 2}#Fields: date time sc-bytes sc-status\n" + f"{logs.STAMP} 7 502\n" * 6
    records = parse_in_batches("w3c", text, random.Random(0))
    expected = [{"status": "200"}] * 2 + [{"bytes": "7", "status": "502"}] * 6
    assert [(record.time, record.fields) for record in records] == [(TEN, f) for f in expected]


def test_otlp_request_gives_each_record_with_its_attributes():
    def build_attributes(key, **value):
        return [{"key": key, "value": value}]

    record = {
        "timeUnixNano": "1798884000000000000",
        "severityText": "WARN",
        "body": {"stringValue": 'a "b"'},
        "attributes": build_attributes("rows", intValue="3"),
    }
    resource = {"attributes": build_attributes("service.name", stringValue="shop")}
    export = {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": [record] * 2}]}]}
    *records, other = parse_text("otlp", json.dumps(export) + "\nnot JSON")
    expected = (TEN, Level.WARNING, 'a "b"', {"rows": "3", "service.name": "shop"})
    assert [record[:4] for record in records] == [expected] * 2
    assert not other.parsed


def test_configured_programs_extend_the_table():
    programs = {
        "till": {"lines": "...sev{level:int} rc{status:int}/{wait_us:int}", "levels": {9: "error"}},
        "gate": {"keys": ["gate", "outcome"], "rename": {"outcome": "status"}},
        "redis": {},
    }
    text = detect_and_parse(f"{logs.STAMP} sev9 rc502/1250000", programs)
    assert (text.levels[0], read_statuses(text)[0]) == (Level.ERROR, 502)
    assert measure_milliseconds(text) == [1250]
    keyed = '{"msg":"a","gate":"b","outcome":502}\n{"msg":"a","outcome":503}'
    assert read_statuses(detect_and_parse(keyed, programs)).tolist() == [502, 0]
    assert detect_and_parse(logs.LEVELS["redis"][0], programs).levels[0] == Level.UNKNOWN


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a {b", "unmatched brace at character 3"),
        ("{a:float}", "needs one of the types"),
        ("", "needs some text"),
        ("{:a|b}" * 6, "more than 32 combinations"),
    ],
)
def test_invalid_pattern_is_refused(pattern, message):
    with pytest.raises(ValidationError, match=message):
        SourceSettings(programs={"a": {"lines": pattern}})


def test_configured_programs_apply_to_format_detection():
    programs = {
        "runner": {"prefixes": "<{service}> "},
        "gate": {"keys": ["gate", "outcome"], "rename": {"outcome": "status"}},
        "till": {"lines": "{},till,{status:int},"},
    }
    [record] = to_tuples(detect_and_parse('<web> {"level":"error","msg":"a"}', programs))
    assert (record.level, record.fields) == (Level.ERROR, {"service": "web"})
    for line in '{"gate":"b","outcome":502}', f"{logs.ISO},till,502,3":
        assert read_statuses(detect_and_parse(f"{line}\n" * 5, programs)).tolist() == [502] * 5


def test_opentsdb_lines_are_samples():
    text = "put disk 1798884000 -1 host=a  dev=sda\ndisk 1798884000000 0.5"
    expected = [(TEN, "disk", {"dev": "sda", "host": "a"}, -1), (TEN, "disk", {}, 0.5)]
    assert to_tuples(detect_and_parse(text)) == expected


def test_promtool_dump_is_samples():
    text = '{__name__="load", job="a"} 0.5 1798884000000'
    assert to_tuples(detect_and_parse(text)) == [(TEN, "load", {"job": "a"}, 0.5)]


def test_ftp_transfer_has_its_size_and_duration():
    line = "Sat Jan  2 10:00:00 2027 3 10.0.0.1 900 /a b.txt b _ o r ann ftp 0 * c"
    assert measure_fields(detect_and_parse(line)) == {"duration_s": (3, "s"), "bytes": (900, None)}


def test_unresolved_zone_abbreviation_warns_once(caplog):
    parser = create_parser("text")
    parser.parse(as_lines(f"{logs.STAMP} CET INFO ready"))
    assert not caplog.messages
    for _ in range(2):
        parser.parse(as_lines(f"{logs.STAMP} IST INFO ready"))
    [message] = caplog.messages
    assert "IST has several meanings" in message


@pytest.mark.parametrize(
    "text",
    ["[password] => {}", "db.password: {}", "apiKey: {}", "api_token: {}", 'got "PASS {}"'],
)
def test_secret_keeps_its_name_in_the_message(text):
    [record] = parse_text("text", f"{logs.STAMP} INFO {text.format('hunter')}")
    assert "hunter" not in mask_secrets(record.message)


@pytest.mark.parametrize(
    ("head", "row", "expected"),
    [
        (
            "Linux 6.1.0 (h1) 2026-12-24 _x86_64_ (2 CPU)\n\n09:00:00 CPU %user %idle\n"
            "09:01:00 all 1.00 99.00\n",
            "10:00:00 all 7.00 93.00",
            [7, 93],
        ),
        (
            "procs ---memory--- --cpu-- -----timestamp-----\n r    free  buff   us sy     UTC\n"
            " 1     900    50    1  2 2026-12-24 09:00:00\n",
            f" 2     800    60    7  3 {logs.STAMP}",
            [2, 800, 60, 7, 3],
        ),
    ],
)
def test_report_header_suffices_after_an_idle_period(head, row, expected):
    pool = ParserPool(None, ParserContext(UTC), get_default_registry(), State(keep=False))
    pool.parse(as_lines(extract_header(head.encode())))
    pool.flush("")
    samples = to_tuples(pool.parse(as_lines(row)))
    assert [(time, value) for time, *_, value in samples] == [(TEN, value) for value in expected]
