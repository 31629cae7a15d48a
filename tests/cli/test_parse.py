"""Tests of `isolarm parse` and of format detection."""

import gzip
import json

import pytest
from click.testing import CliRunner

from isolarm.cli import main

LINES = {
    "json": '{"ts": 1798884000, "msg": "ready"}',
    "logfmt": 'time=2027-01-02T10:00:00Z msg="all ready"',
    "access": '::1 - - [02/Jan/2027:10:00:00 +0000] "GET / HTTP/1.1" 200 5',
    "syslog": "2027-01-02T10:00:00+00:00 web1 app[7]: ready",
    "docker": '{"log":"ready\\n","stream":"stdout","time":"2027-01-02T10:00:00Z"}',
    "cri": "2027-01-02T10:00:00Z stdout F ready: yes",
    "text": "2027-01-02 11:00:00,000 INFO shop.Cart: ready, 3 items",
}


@pytest.fixture
def parse(tmp_path):
    def run_parse(text, *options, code=0):
        path = tmp_path / "app.log.gz"
        path.write_bytes(gzip.compress(text.encode()))
        result = CliRunner().invoke(main, ["parse", str(path), *options], catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        if "--json" in options:
            result.records = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run_parse


@pytest.mark.parametrize("name", LINES)
def test_detected_format_is_reported(parse, name):
    result = parse(f"{LINES[name]}\r\n" * 40 + "nonsense", "--json", "--timezone", "Europe/Paris")
    assert result.stderr.startswith(f"Read 41 records as {name}; 1 not in that format.\n")
    assert [record["time"] for record in result.records] == ["2027-01-02T10:00:00Z"] * 40 + [None]
    assert (result.records[-1]["message"], result.records[-1]["parsed"]) == ("nonsense", False)


def test_summary_ends_with_the_measurements(parse):
    result = parse('2027-01-02 10:00:00 INFO "GET /a HTTP/1.1" 200 took=1m2.5s rows=3', "--json")
    assert result.records[0]["fields"]["took"] == "62500ms"
    assert result.stderr.splitlines()[1:] == [
        "Will measure: lines, templates, levels (in 1 record), HTTP statuses (in 1 record), "
        "took (ms), rows."
    ]
    table = parse('{"ts": 1798884000, "host": "a", "load": 1.5, "free": 2}')
    assert table.stderr.endswith("Will measure: load, free.\n")


def test_requests_without_a_status_give_a_warning(parse):
    result = parse("2027-01-02 10:00:00 GET /a HTTP/1.1 outcome:E503\n" * 2)
    assert "Warning: no HTTP status was found in 2 records with a request" in result.stderr


def test_early_records_get_final_template(parse):
    users = [f"{first}{second}ra" for first in "abcde" for second in "aeiou"]
    lines = [f"session opened for user {user} by cron" for user in users]
    *sessions, other = parse("\n".join([*lines, "disk is full"]), "--json").records
    assert [record["message"] for record in sessions] == lines
    assert len({(record["template"], record["template_id"]) for record in sessions}) == 1
    assert other["template_id"] != sessions[0]["template_id"]


def test_output_has_fields_traces_and_rows(parse):
    trace = "java.io.IOException: gone\n\tat a.B.c(B.java:1)"
    (record,) = parse(f"2027-01-02 10:00:00 ERROR failed n=3 id=007\n{trace}", "--json").records
    assert record["fields"] == {"level": "error", "n": 3, "id": "007"}
    assert record["message"].count("\n") == 2
    (row,) = parse('{"ts": 1798884000, "host": "a", "load": 1.5, "free": 2}', "--json").records
    assert row["fields"] == {"host": "a", "load": 1.5, "free": 2}


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_output_is_masked_and_safe_for_a_terminal(parse, options):
    entry = {
        "msg": "a\x1b]0;title\x07 b\x9b password=hunter2",
        "token": "hunter2",
        "\x1b[2J": "\u202e",
    }
    output = parse(json.dumps(entry) + "\nbad \x1b[2J line", "--format", "json", *options).stdout
    assert "hunter2" not in output
    assert output.replace("\n", "").isprintable()
    assert options or "UNPARSED  bad  line" in output


def test_format_is_read_from_config(parse, tmp_path):
    source = {"type": "file", "paths": "x", "format": {"type": "regex", "pattern": "#(?P<n>.*)"}}
    (config := tmp_path / "isolarm.yaml").write_text(json.dumps({"sources": {"app": source}}))
    assert parse("#5", "--json", "-c", str(config)).records[0]["fields"] == {"n": 5}


def test_invalid_input_gives_error_message(parse):
    assert "did you mean json" in parse("a", "--format", "jsno", code=2).stderr
    assert "empty" in parse("", code=1).stderr


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("listed", [True, False])
def test_json_documents_are_read_as_lines(parse, indent, listed):
    entries = [{"msg": f"é [{number}]", "n": {"m": number}} for number in range(3)]
    text = "\n".join(
        json.dumps(record, indent=indent) for record in ([entries] if listed else entries)
    )
    output = [(record["message"], record["fields"]) for record in parse(text, "--json").records]
    assert output == [(f"é [{number}]", {"n.m": number}) for number in range(3)]


def test_csv_with_level_and_message_is_a_log(parse):
    text = "time,level,message,took\n" + "2027-01-02 10:00:00,ERROR,payment failed,5\n" * 9
    assert parse(text, "--json").records[-1]["fields"] == {"level": "error"}
