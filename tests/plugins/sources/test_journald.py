"""Runs the real journalctl on journal files that systemd-journal-remote writes."""

import pytest

from isolarm.api import InputError, Level
from isolarm.state.scopes import decode, encode
from isolarm.toolkit.spans import decode_spans
from isolarm_plugins.sources import journald
from isolarm_plugins.sources.journald import Journald
from support.journal import START, Journal
from support.parsing import to_tuples
from support.sync_source import SyncSourceHarness


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.fixture
def follow_journal(journal, monkeypatch):
    monkeypatch.setattr(journald, "_READ_TIMEOUT_SECONDS", 0.03)
    harnesses = []

    def start_harness(**options):
        harnesses.append(SyncSourceHarness(journal.create_source(**options)))
        return harnesses[-1]

    yield start_harness
    for harness in harnesses:
        harness.stop()


def test_entries_become_records(journal):
    journal.add("disk full", extra=["PRIORITY=3", "SYSLOG_IDENTIFIER=app", "_HOSTNAME=web-1"])
    journal.add(b"\x1b[31mred\xff", "two\nlines", "x" * 9000)
    journal.add("second", extra=["MESSAGE=first"])
    journal.add("our own alert", extra=["SYSLOG_IDENTIFIER=isolarm"])
    (records,) = [batch.data for batch in journal.create_source().history() if batch.data]
    assert decode_spans(records.data, records.lines) == [
        "disk full",
        "red\ufffd",
        "two\nlines",
        "x" * 9000,
        "first second",
    ]
    assert records.times.tolist() == [START + second for second in range(1, 6)]
    assert records.levels[:2].tolist() == [Level.ERROR, Level.UNKNOWN]
    first = records.fields[records.fields[:, 0] == 0]
    names = [records.field_names[index] for index in first[:, 1]]
    assert dict(zip(names, decode_spans(records.data, first[:, 2:]), strict=True)) == {
        "unit": "app.service",
        "program": "app",
        "host": "web-1",
    }


def test_messages_are_parsed_in_their_own_format(journal):
    trace = ["Traceback (most recent call last):", '  File "a.py", line 3', "KeyError: 'card'"]
    stdout_fields = {"extra": ["PRIORITY=6"]}
    journal.add(
        "2027-01-02 10:00:00 ERROR shop.Cart: payment failed n=3", trace[0], **stdout_fields
    )
    journal.add('{"level": "warn", "msg": "slow", "took": 9}', unit="web.service", **stdout_fields)
    journal.add(*trace[1:], "all is well", **stdout_fields)
    (records,) = [
        to_tuples(batch.data) for batch in journal.create_source().history() if batch.data
    ]
    assert [record[:4] for record in records] == [
        (START + 1, Level.ERROR, "payment failed n=3", {"unit": "app.service", "n": "3"}),
        (START + 3, Level.WARNING, "slow", {"unit": "web.service", "took": "9"}),
        (START + 6, Level.INFO, "all is well", {"unit": "app.service"}),
    ]
    assert records[0].line.split("\n")[1:] == trace


def test_follows_and_resumes_by_cursor(journal, follow_journal):
    journal.add("one", "two")
    harness = follow_journal()
    assert harness.read_batch().backlog
    harness.assert_next_lines("one", "two")
    assert not harness.last_batch.backlog
    journal.add("three")
    harness.assert_next_lines("three")
    harness.stop()
    journal.add("four")
    harness.assert_next_lines("four")


def test_units_filter_and_start_end_lose_no_new_entry(journal, follow_journal):
    journal.add("old")
    journal.add("old too", unit="other.service")
    harness = follow_journal(units=["app"], start="end")
    harness.assert_next_lines()
    harness.stop()
    journal.add("new")
    journal.add("excluded", unit="other.service")
    harness.assert_next_lines("new")


def test_resumes_after_deleted_entry_or_rejected_cursor(journal, follow_journal, tmp_path):
    journal.add("one")
    harness = follow_journal()
    harness.assert_next_lines("one")
    harness.stop()
    (tmp_path / "a.journal").unlink()
    journal.add("two", file="b")
    harness.assert_next_lines("two")
    harness.stop()
    harness.position = encode(decode(harness.position) | {"cursor": "invalid"})
    journal.add("three", file="b")
    harness.assert_next_lines("three")


def test_failures_name_their_cause(journal, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="there are no journal files"):
        list(journal.create_source().history())
    with pytest.raises(InputError, match=r"journalctl failed: .*No such file"):
        list(Journald(Journald.Options(directory=tmp_path / "missing")).history())
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="cannot run journalctl"):
        list(journal.create_source().history())


def test_start_end_on_empty_journal_does_not_skip_after_restart(journal, follow_journal):
    harness = follow_journal(start="end")
    harness.read_batch()
    harness.stop()
    assert decode(harness.position) == {}
    journal.add("one", "two")
    harness.assert_next_lines("one", "two")


def test_format_1_position_is_read_and_written(journal, follow_journal):
    journal.add("one", "two")
    harness = follow_journal()
    harness.position = encode({"cursor": "rejected", "time": (START + 1) * 10**6})
    harness.assert_next_lines("two")
    position = decode(harness.position)
    assert position == {"cursor": position["cursor"], "time": (START + 2) * 10**6}


def test_directory_is_followed_across_hosts_and_boots(journal, follow_journal):
    harness = follow_journal()
    journal.add("one", extra=["_MACHINE_ID=" + "1" * 32])
    harness.assert_next_lines("one")
    journal.add("after a reboot", boot="cd", extra=["_MACHINE_ID=" + "1" * 32])
    harness.assert_next_lines("after a reboot")
    journal.add("another host", file="b", boot="ef", extra=["_MACHINE_ID=" + "2" * 32])
    harness.assert_next_lines("another host")


def test_units_glob_matches_units_that_first_log_later(journal, follow_journal):
    journal.add("excluded", unit="other.service", extra=["_SYSTEMD_SLICE=app-x.slice"])
    journal.add("by name", unit="db.service")
    harness = follow_journal(units=["app-*", "db"])
    harness.assert_next_lines("by name")
    journal.add("excluded", unit="db.socket")
    journal.add("by glob", unit="app-2.service")
    journal.add("about it", unit="init.scope", extra=["UNIT=app-3.service"])
    harness.assert_next_lines("by glob", "about it")
