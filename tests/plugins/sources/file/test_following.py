import gzip
import os
import tracemalloc
from pathlib import Path

import psutil
import pytest

from isolarm.toolkit.textio import CHUNK_BYTES, MAX_LINE_BYTES
from isolarm_plugins.sources.file import cursor_registry, follower


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_lines_are_read_once_across_restart(follow_files, log):
    log.write_bytes(b"one\ntwo\n")
    harness = follow_files()
    harness.assert_next_lines("one", "two")
    append_bytes(log, b"three\n")
    harness.assert_next_lines("three")
    harness.stop()
    append_bytes(log, b"four\n")
    harness.assert_next_lines("four")
    assert list(harness.lines_by_origin) == [str(log)]


def test_lines_have_path_label_and_position_has_no_log_text(follow_files, log):
    log.write_bytes(b"password=hunter2\nhalf a secret")
    harness = follow_files()
    assert harness.read_batch().data.labels == (("path", str(log)),)
    assert b"hunter2" not in harness.position
    assert b"secret" not in harness.position.replace(os.fsencode(log), b"")


def test_partial_line_is_completed_across_restart(follow_files, log):
    log.write_bytes(b"complete\ncaf\xc3")
    harness = follow_files()
    harness.assert_next_lines("complete")
    harness.stop()
    append_bytes(log, b"\xa9 au")
    harness.assert_next_lines()
    append_bytes(log, b" lait\n")
    harness.assert_next_lines("café au lait")


def test_oversized_line_is_truncated_in_bounded_memory(follow_files, log):
    log.write_bytes(b"before\n" + b"x" * 30_000_000 + b"\nafter\n")
    harness = follow_files()
    tracemalloc.start()
    harness.assert_next_lines("before", "x" * MAX_LINE_BYTES, "after")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * CHUNK_BYTES
    assert harness.dropped == {"max_line_bytes": 1}
    harness.stop()
    append_bytes(log, b"later\n")
    harness.assert_next_lines("later")


def test_invalid_byte_bom_and_crlf_lose_no_line(follow_files, log):
    log.write_bytes(b"\xef\xbb\xbfna\xc3\xafve\r\nbad \xff byte\r\nlast\r")
    harness = follow_files()
    harness.assert_next_lines("naïve", "bad \ufffd byte")
    append_bytes(log, b"\n")
    harness.assert_next_lines("last")


def test_utf16_resumes_inside_character(follow_files, log):
    data = "first ਊ line\r\nsecond Ċ line\r\n".encode("utf-16")
    log.write_bytes(data[:-7])
    harness = follow_files()
    harness.assert_next_lines("first ਊ line")
    harness.stop()
    append_bytes(log, data[-7:])
    harness.assert_next_lines("second Ċ line")


def test_start_end_skips_only_existing_lines(follow_files, log, tmp_path):
    log.write_bytes(b"old\nhalf")
    harness = follow_files("*.log", start="end")
    harness.assert_next_lines()
    append_bytes(log, b" done\n")
    harness.assert_next_lines("half done")
    harness.stop()
    (tmp_path / "new.log").write_bytes(b"written while stopped\n")
    harness.assert_next_lines("written while stopped")


def test_start_end_applies_to_added_pattern(follow_files, log, tmp_path):
    log.write_bytes(b"old\n")
    (tmp_path / "other.txt").write_bytes(b"old too\n")
    first = follow_files("app.log", start="end")
    first.assert_next_lines()
    first.stop()
    append_bytes(log, b"new\n")
    second = follow_files("app.log", "other.txt", start="end")
    second.position = first.position
    second.assert_next_lines("new")


def test_removed_pattern_is_no_longer_read(follow_files, log, tmp_path):
    other = tmp_path / "other.txt"
    log.write_bytes(b"a\n")
    other.write_bytes(b"b\n")
    first = follow_files("app.log", "other.txt")
    first.drain()
    append_bytes(other, b"c\n")
    second = follow_files("app.log")
    second.position = first.position
    second.assert_next_lines()
    assert second.ended == [str(other)]


def test_start_end_still_yields_table_header(follow_files, tmp_path):
    table = tmp_path / "load.csv"
    table.write_bytes(b"time,load\n2027-01-02 10:00,1\n2027-01-02 10:01,2\n")
    harness = follow_files("load.csv", start="end")
    harness.assert_next_lines("time,load")
    append_bytes(table, b"2027-01-02 10:02,3\n")
    harness.assert_next_lines("2027-01-02 10:02,3")


def test_start_end_still_yields_w3c_fields(follow_files, tmp_path):
    directive = "#Fields: date time sc-status"
    (tmp_path / "iis.log").write_text(f"#Version: 1.0\n{directive}\n2027-01-02 10:00:00 200\n")
    follow_files("iis.log", start="end").assert_next_lines(directive)


def test_new_files_and_directories_are_discovered(follow_files, tmp_path):
    harness = follow_files("logs/**/*.log")
    assert harness.read_batch().error == f"no file matches {tmp_path}/logs/**/*.log"
    (tmp_path / "logs/a/b").mkdir(parents=True)
    harness.drain()
    (tmp_path / "logs/a/b/deep.log").write_bytes(b"found\n")
    harness.assert_next_lines("found")
    assert harness.last_batch.error is None


def test_unreadable_file_reports_error_until_readable(follow_files, log, monkeypatch):
    log.write_bytes(b"old\n")
    harness = follow_files()
    harness.assert_next_lines("old")
    log.rename(f"{log}.1")
    log.write_bytes(b"new\n")
    original_open = Path.open

    def open_or_deny(path, *arguments):  # a mock, because root ignores permissions
        if path == log:
            raise PermissionError(13, "Permission denied")
        return original_open(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_or_deny)
        harness.assert_next_lines()
        assert harness.last_batch.error == f"cannot read {log}: Permission denied"
    harness.assert_next_lines("new")
    assert harness.last_batch.error is None


def test_file_with_two_paths_is_read_once(follow_files, log, tmp_path):
    log.write_bytes(b"once\n")
    (tmp_path / "link.log").symlink_to(log)
    follow_files("*.log", "app.*").assert_next_lines("once")


def test_binary_and_special_files_are_skipped(follow_files, log, tmp_path):
    log.write_bytes(b"text\n")
    (tmp_path / "wtmp").write_bytes(bytes(range(256)) * 40)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "directory").mkdir()
    harness = follow_files("*")
    harness.assert_next_lines("text")
    assert harness.dropped == {"files that are not text": 1}


def test_truncated_archive_yields_readable_prefix(follow_files, tmp_path):
    lines = [f"line {number}" for number in range(5000)]
    (tmp_path / "app.log.1.gz").write_bytes(gzip.compress("\n".join(lines).encode())[:-900])
    harness = follow_files("app.log*")
    harness.drain()
    assert 4000 < len(harness.lines) < 5000
    assert harness.lines == lines[: len(harness.lines)]
    assert harness.dropped == {"damaged compressed files": 1}


def test_backlogs_are_reported_and_advance_together(follow_files, tmp_path):
    for name, repeats in ("big.log", 40), ("small.log", 4):
        text = "".join(f"{second:05} some words\n" * repeats for second in range(10_000))
        (tmp_path / name).write_text(text)
    harness = follow_files("*.log")
    assert len(harness.read_batch().backlog) == 2
    while len(harness.last_batch.backlog) == 2:
        assert len(harness.read_batch().data.data) <= 2 * CHUNK_BYTES + 100
        last_seconds = [int(lines[-1][:5]) for lines in harness.lines_by_origin.values()]
        assert max(last_seconds) - min(last_seconds) < 3400
    harness.read_until(lambda: not harness.last_batch.backlog)
    assert len(harness.lines) == 440_000


def test_open_descriptors_are_bounded(follow_files, tmp_path):
    for number in range(1000):
        (tmp_path / f"{number}.log").write_text(f"first {number}\n")
    fd_count = psutil.Process().num_fds()
    harness = follow_files("*.log")
    harness.read_until(lambda: len(harness.lines) == 1000)
    assert psutil.Process().num_fds() - fd_count < follower.MAX_OPEN_FILES + 10
    harness.lines.clear()
    append_bytes(tmp_path / "0.log", b"second\n")
    harness.assert_next_lines("second")


@pytest.mark.parametrize("is_expired", [False, True])
def test_missing_file_keeps_offset_until_expiry(follow_files, tmp_path, monkeypatch, is_expired):
    monkeypatch.setattr(follower, "IDLE_SECONDS", 0)
    monkeypatch.setattr(follower, "_SCAN_INTERVAL_SECONDS", 0)
    if is_expired:
        monkeypatch.setattr(cursor_registry, "MISSING_RETENTION_SECONDS", 0)
    disk = tmp_path / "disk"
    disk.mkdir()
    (disk / "app.log").write_bytes(b"one\n")
    harness = follow_files("disk/app.log")
    harness.assert_next_lines("one")
    disk.rename(tmp_path / "unmounted")
    harness.drain()
    assert harness.ended == ([str(disk / "app.log")] if is_expired else [])
    (tmp_path / "unmounted").rename(disk)
    harness.assert_next_lines(*(["one"] if is_expired else []))


def test_non_utf8_file_name_survives_restart(follow_files, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.log")
    path.write_text("one\n")
    harness = follow_files("*.log")
    harness.assert_next_lines("one")
    harness.stop()
    path.write_text("one\ntwo\n")
    harness.assert_next_lines("two")
    assert all(origin.isprintable() for origin in harness.lines_by_origin)
