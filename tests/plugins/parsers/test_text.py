import random

import pytest

from isolarm.api import Level
from support.parsing import (
    as_lines,
    create_parser,
    parse_in_batches,
    parse_text,
    to_tuples,
    to_unix,
)

MESSAGE = "could not reach 10.0.0.7: no route"
HEADERS = [
    ("2027-01-02 09:04:05,250 ERROR [pool-1] org.example.Link: ", "ERROR"),
    ("2027-01-02 09:04:05,250 - WARN  [Peer[id=1]/0:0:0:1:Vote@77] - ", "WARNING"),
    ("2027-01-02 09:04:05,250 - shop - WARNING - ", "WARNING"),
    ("2027-01-02 09:04:05,250 - INFO - shop - ", "INFO"),
    ("2027-01-02 09:04:05.250  INFO 81 --- [       main] c.e.App      : ", "INFO"),
    ("2027-01-02 09:04:05.250 | DEBUG    | shop.link:dial:12 - ", "DEBUG"),
    ("2027-01-02 10:04:05.250 CET [81] app@db FATAL:  ", "CRITICAL"),
    ("2027-01-02 09:04:05.250 UTC [81] LOG:  ", "INFO"),
    ("2027-01-02T09:04:05.250000Z 0 [Warning] [MY-000001] [Server] ", "WARNING"),
    ("2027-01-02T10:04:05.250+0100\tinfo\tlink/dial.go:12\t", "INFO"),
    ("2027-01-02 09:04:05.25, Error                 NET    ", "ERROR"),
    ("2027/01/02 09:04:05.250 [crit] 81#0: ", "CRITICAL"),
    ("2027/01/02 09:04:05.250 dial.go:12: ", "UNKNOWN"),
    ("[2027-01-02T09:04:05,250][WARN ][o.e.Link] [node-1] ", "WARNING"),
    ("[2027-01-02 09:04:05.250] production.ERROR: ", "ERROR"),
    ("[Sat Jan 02 09:04:05.250000 2027] [proxy:error] [pid 81:tid 7] ", "ERROR"),
    ("[ERROR] [Jan 2, 2027 9:04:05.250 AM] ", "ERROR"),
    ("[01.02 09:04:05.250] mail.exe *64 - ", "UNKNOWN"),
    ("E0102 09:04:05.250000      81 dial.go:12] ", "ERROR"),
    ("W, [2027-01-02T09:04:05.250000 #81]  WARN -- : ", "WARNING"),
    ("01-02 09:04:05.250  1702  2395 D LinkManager: ", "DEBUG"),
    ("20270102-9:4:5:250|Net_Link|3000|", "UNKNOWN"),
    ("270102 090405.250 81 INFO net.Link$Dialer: ", "INFO"),
    ("27/01/02 09:04:05.250 WARN net.Link: ", "WARNING"),
    ("81:M 02 Jan 2027 09:04:05.250 - ", "DEBUG"),
    ("09:04:05.250 [main] TRACE com.example.Link - ", "DEBUG"),
    ("Jan  2 09:04:05.250 am-web1 link[81]: ", "UNKNOWN"),
    ("req-8f3a9c1d 10.0.0.1:8080 2027-01-02 09:04:05.250 INFO ", "INFO"),
    ("INFO root 2027-01-02 09:04:05,250 ", "INFO"),
    ("4031 node-7 link down 1798880645.25 ", "UNKNOWN"),
    ("api.log.2026-12-01_13:53:08 2027-01-02 09:04:05.250 81 INFO api.link [req-1 - -] ", "INFO"),
    ("- 1798880645.25 2027.01.02 n7 Jan 2 01:04:05 n7/n7 link(pam)[81]: ", "UNKNOWN"),
    ("[81] 02 Jan 09:04:05.250 - ", "UNKNOWN"),
    ("01-02 09:04:05.250 W/LinkManager( 1702): ", "WARNING"),
    ("2027-01-02T09:04:05.25Z E! [agent] ", "ERROR"),
    ("[W 2027-01-02 09:04:05.250 ServerApp] ", "WARNING"),
    ("[2027-01-02 09:04:05,250: ERROR/ForkPoolWorker-1] ", "ERROR"),
    ("*Jan  2 09:04:05.250: ", "UNKNOWN"),
    ("2027-01-02\xa09:04:05.250\u202fAM\xa0ERROR\xa0net.Link:\xa0", "ERROR"),
    ("\x1b[2m2027-01-02T09:04:05.250Z\x1b[0m \x1b[31mERROR\x1b[0m ", "ERROR"),
]


@pytest.mark.parametrize(("header", "level"), HEADERS)
def test_header_gives_time_and_level(header, level):
    (record,) = parse_text("text", header + MESSAGE)
    assert record[:3] == (to_unix("2027-01-02 09:04:05.25"), Level[level], MESSAGE)


@pytest.mark.parametrize(
    "message",
    [
        *("backup 19 FAILED", "Timeout: retrying", "java.io.IOException: disk gone"),
        *("Done - 5 items", "user 5: logged in", "Connection  lost", "disk ERROR on sda"),
        *("FAILED: no disk", "GET /api/x: 200", "404", "I/O error", '"GET /" 500'),
    ],
)
def test_message_words_are_not_parsed_as_header(message):
    for header in ("2027-01-02 09:04:05 ", "2027-01-02 09:04:05 INFO "):
        assert parse_text("text", header + message)[0].message == message


def test_each_headerless_line_is_one_record():
    messages = [
        "job started at 2027-01-02 10:00:00 by bob",
        "  indented, but no frame",
        "java.io.IOException: disk gone",
        "Caused by: nobody",
        "block 1798880645123456789012 from 10.20.30.40:50010",
        "Error reading the file",
        "1365301360 alignment exceptions",
    ]
    records = parse_text("text", "\n".join(messages))
    assert [(record.time, record.message, record.parsed) for record in records] == [
        (None, message, True) for message in messages
    ]


def test_pairs_and_durations_in_a_message_are_fields():
    (record,) = parse_text(
        "text", '2027-01-02 09:04:05 saved (n=3, who="A B") in 1.5 seconds /x?k=v'
    )
    assert record.fields == {"n": "3", "who": "A B", "duration": "1.5 seconds"}


PYTHON = """\
Traceback (most recent call last):
  File "shop.py", line 3, in pay
    charge(card)
KeyError: 'card'

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "shop.py", line 5, in pay
shop.Declined"""
JAVA = """\
java.lang.IllegalStateException: closed
\tat com.example.Shop.pay(Shop.java:3)
Caused by: java.io.IOException
\tat com.example.Bank.call(Bank.java:9)
\t... 4 more"""
GO = """\
panic: runtime error: index out of range
[signal SIGSEGV: segmentation violation]

goroutine 1 [running]:
main.(*Shop).pay(0x0, {0x1, 0x2})
\t/src/shop.go:3 +0x1d
created by main.main in goroutine 1
\t/src/main.go:9 +0x25
exit status 2"""
ERROR_LINE, INFO_LINE = (
    "2027-01-02 09:04:05 ERROR payment failed",
    "2027-01-02 09:04:06 INFO all is well",
)


@pytest.mark.parametrize("trace", [PYTHON, JAVA])
def test_trace_joins_preceding_error(trace):
    records = parse_text("text", f"{ERROR_LINE}\n{trace}\n{INFO_LINE}\nstray words")
    assert [record.line for record in records] == [
        f"{ERROR_LINE}\n{trace}",
        INFO_LINE,
        "stray words",
    ]
    assert [record.parsed for record in records] == [True, True, False]
    assert records[0].message == "payment failed"


@pytest.mark.parametrize("trace", [PYTHON, JAVA, GO])
@pytest.mark.parametrize(
    ("name", "info_line"), [("text", INFO_LINE), ("json", '{"msg": "all is well"}')]
)
def test_trace_after_info_line_is_a_separate_record(trace, name, info_line):
    text = f"{info_line}\n{trace}\n{info_line}".replace('{"msg"', '{"level": "info", "msg"')
    records = parse_text(name, text)
    assert len(records) == 3
    assert records[1].line == trace
    assert records[1].level >= Level.ERROR


@pytest.mark.parametrize("seed", range(10))
def test_records_are_independent_of_batches_and_restarts(seed):
    rng = random.Random(seed)
    text = "\n".join(
        rng.choices([PYTHON, JAVA, GO, ERROR_LINE, INFO_LINE, "stray words", ""], k=20)
    )
    unbatched, batched = parse_text("text", text), parse_in_batches("text", text, rng)
    assert [record[:5] for record in batched] == [record[:5] for record in unbatched]


def test_trace_ends_at_line_limit_or_flush():
    frame = "\tat com.example.Shop.pay(Shop.java:3)\n"
    assert len(parse_text("text", f"{ERROR_LINE}\n{frame * 2500}")) == 3
    parser = create_parser("text")
    parser.parse(as_lines(ERROR_LINE))
    parser.flush()
    assert len(to_tuples(parser.parse(as_lines(frame)))) == 1
