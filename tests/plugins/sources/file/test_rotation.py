import gzip
import itertools
import os
import random
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

from isolarm_plugins.sources.file import follower
from support.programs import require_program

with_both_patterns = pytest.mark.parametrize("pattern", ["app.log", "app.log*"])


def append_text(path, text):
    with Path(path).open("a") as file:
        file.write(text)


def compress_file(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    Path(path).unlink()


@with_both_patterns
@pytest.mark.parametrize("renamed", ["app.log.1", "app.log-20270102", "app.log_kept", "old/a"])
def test_writer_continues_in_renamed_file(follow_files, log, tmp_path, pattern, renamed):
    (tmp_path / "old").mkdir()
    harness = follow_files(pattern)
    with log.open("a", buffering=1) as writer:
        writer.write("one\n")
        harness.assert_next_lines("one")
        log.rename(tmp_path / renamed)
        writer.write("two\n")
        log.write_text("three\n")
        harness.assert_next_lines("two", "three")
        writer.write("four\n")
        append_text(log, "five\n")
        harness.assert_next_lines("four", "five")
    assert list(harness.lines_by_origin) == [str(log)]


@with_both_patterns
def test_copytruncate_refilled_past_old_offset(follow_files, log, pattern):
    log.write_text("old 1\n")
    harness = follow_files(pattern)
    harness.assert_next_lines("old 1")
    append_text(log, "old 2\n")
    shutil.copy(log, f"{log}.1")
    log.write_text("new 1\nnew 2\nnew 3\n")
    harness.assert_next_lines("old 2", "new 1", "new 2", "new 3")


@with_both_patterns
def test_copy_is_not_read_while_original_exists(follow_files, log, pattern):
    log.write_text("one\ntwo\n")
    harness = follow_files(pattern)
    harness.assert_next_lines("one", "two")
    for chunk in "", "on", "e\ntwo\n":
        append_text(f"{log}.1", chunk)
        harness.assert_next_lines()
    append_text(log, "after the copy\n")
    harness.assert_next_lines("after the copy")
    log.write_text("three\n")
    harness.assert_next_lines("three")


def test_nul_run_after_copytruncate_is_skipped(follow_files, log):
    harness = follow_files()
    with log.open("wb", buffering=0) as writer:
        writer.write(b"before\n")
        harness.assert_next_lines("before")
        os.truncate(log, 0)
        writer.seek(50 * 2**30)
        writer.write(b"after\n" + bytes(3_000_000) + b"last\n")
        harness.assert_next_lines("after", "last")
    assert not harness.dropped
    log.unlink()


def test_reused_inode_is_new_file(follow_files, log):
    banner = "=" * 10_000
    log.write_text(f"{banner}\nfirst file\n")
    harness = follow_files()
    harness.assert_next_lines(banner, "first file")
    harness.stop()
    log.write_text(f"{banner}\nother file\nlonger\n")
    harness.assert_next_lines(banner, "other file", "longer")


def test_files_with_same_first_lines_are_distinct(follow_files, log, tmp_path):
    log.write_text("starting\n")
    harness = follow_files("*.log")
    harness.assert_next_lines("starting")
    (tmp_path / "second.log").write_text("starting\n")
    harness.assert_next_lines("starting")
    log.rename(f"{log}.1")
    log.write_text("starting\n")
    harness.assert_next_lines("starting")


def test_file_replaced_by_longer_copy_resumes_at_offset(follow_files, log, tmp_path):
    lines = [f"line {number}" for number in range(100)]
    log.write_text("\n".join(lines) + "\n")
    harness = follow_files()
    harness.assert_next_lines(*lines)
    (tmp_path / "next").write_text(log.read_text() + "more\n")
    (tmp_path / "next").rename(log)
    harness.assert_next_lines("more")


@with_both_patterns
def test_rotations_while_stopped_are_read_in_order(follow_files, log, pattern):
    log.write_text("a1\n")
    harness = follow_files(pattern)
    harness.assert_next_lines("a1")
    harness.stop()
    append_text(log, "a2\n")
    log.rename(f"{log}.3")
    compress_file(f"{log}.3")
    append_text(f"{log}.2", "b1\nb2 has no end")
    compress_file(f"{log}.2")
    append_text(f"{log}.1", "c1\n")
    append_text(log, "d1\n")
    harness.assert_next_lines("a2", "b1", "b2 has no end", "c1", "d1")
    harness.stop()
    harness.assert_next_lines()


@pytest.mark.parametrize("olddir", ["logs/old", "archive", "archive/logs"])
@pytest.mark.parametrize("options", ["create", "copytruncate", "compress", "zstd"])
def test_logrotate_olddir_while_stopped(follow_files, tmp_path, olddir, options):
    log, config = tmp_path / "logs/app.log", tmp_path / "rotate.conf"
    for directory in "logs", olddir:
        (tmp_path / directory).mkdir(parents=True)
    if options == "zstd":
        options = f"compress\ncompresscmd {require_program('zstd')}\ncompressext .zst"
    config.write_text(f"{log} {{\nrotate 9\nolddir {tmp_path / olddir}\n{options}\n}}\n")
    config.chmod(0o644)

    def write_and_rotate(*lines):
        for line in lines:
            append_text(log, f"{line}\n")
            command = [
                require_program("logrotate"),
                "--force",
                "--state",
                tmp_path / "state",
                config,
            ]
            subprocess.run(command, check=True)

    write_and_rotate("before the first start")
    append_text(log, "a1\n")
    harness = follow_files("logs/app.log")
    harness.assert_next_lines("a1")
    for lines in ("a2", "b1", "c1"), ("c2", "d1", "e1"):
        harness.stop()
        write_and_rotate(*lines[:-1])
        append_text(log, f"{lines[-1]}\n")
        harness.assert_next_lines(*lines)
    assert not harness.dropped


def test_unreachable_rotated_file_is_counted(follow_files, log):
    log.write_text("read\n")
    harness = follow_files()
    harness.assert_next_lines("read")
    harness.stop()
    log.write_text("the next file\n")
    harness.assert_next_lines("the next file")
    log.write_text("emptied while watched\n")
    harness.assert_next_lines("emptied while watched")
    assert harness.dropped == {"files rotated out of reach while stopped": 1}


def test_older_generations_are_read_only_if_matched(follow_files, log):
    append_text(f"{log}.10", "oldest\n")
    compress_file(f"{log}.10")
    append_text(f"{log}.2", "older\n")
    append_text(log, "live\n")
    follow_files("app.log*").assert_next_lines("oldest", "older", "live")
    harness = follow_files("app.log")
    harness.assert_next_lines("live")
    Path(f"{log}.10.gz").rename(f"{log}.11.gz")
    compress_file(f"{log}.2")
    harness.assert_next_lines()


def test_last_line_of_rotated_file_needs_no_newline(follow_files, log, monkeypatch):
    log.write_text("complete\npartial")
    harness = follow_files()
    harness.assert_next_lines("complete")
    log.rename(f"{log}.1")
    log.write_text("new\nhalf")
    harness.assert_next_lines("new")
    monkeypatch.setattr(follower, "IDLE_SECONDS", 0)
    harness.assert_next_lines("partial")
    harness.stop()
    harness.assert_next_lines()


def test_dated_files_and_symlink_to_current_file(follow_files, tmp_path):
    link, days = tmp_path / "current", [tmp_path / f"app-2027-01-0{day}.log" for day in (1, 2)]
    days[0].write_text("header\nmonday\n")
    link.symlink_to(days[0])
    harnesses = follow_files("current"), follow_files("app-*.log")
    for harness in harnesses:
        harness.assert_next_lines("header", "monday")
    append_text(days[0], "midnight\n")
    days[1].write_text("header\ntuesday\n")
    link.unlink()
    link.symlink_to(days[1])
    for harness in harnesses:
        harness.assert_next_lines("midnight", "header", "tuesday")
        assert len(harness.lines_by_origin) == 1


@with_both_patterns
@pytest.mark.parametrize("seed", range(12))
def test_random_writes_rotations_and_restarts_lose_no_line(
    follow_files, log, pattern, seed, monkeypatch
):
    """The source polls or restarts at random points within each rotation."""
    rng = random.Random(seed)
    monkeypatch.setattr(follower, "IDLE_SECONDS", rng.choice([0, 30]))
    log.touch()
    harness, expected, generations = follow_files(pattern), [], []
    harness.read_batch()

    def poll_or_restart_randomly():
        for _ in range(rng.choice([0, 0, 1, 3])):
            harness.read_batch()
        if rng.random() < 0.1:
            harness.stop()

    def write_lines(path):
        for _ in range(rng.choice([0, 1, 2, 300])):
            expected.append(f"line {len(expected)} " + "x" * rng.randrange(60))
            append_text(path, expected[-1] + "\n")
        poll_or_restart_randomly()

    for _ in range(8):
        write_lines(log)
        for number, suffix in reversed(list(enumerate(generations, 1))):
            Path(f"{log}.{number}{suffix}").rename(f"{log}.{number + 1}{suffix}")
        poll_or_restart_randomly()
        if rng.random() < 0.5:
            log.rename(f"{log}.1")
            write_lines(f"{log}.1")
            log.touch()
            write_lines(log)
            write_lines(f"{log}.1")
        else:
            text = log.read_text()
            for chunk in text[: len(text) // 2], text[len(text) // 2 :]:
                append_text(f"{log}.1", chunk)
                poll_or_restart_randomly()
            os.truncate(log, 0)
            write_lines(log)
        generations.insert(0, rng.choice(["", ".gz"]))
        if generations[0]:
            compressed = gzip.compress(Path(f"{log}.1").read_bytes())
            for size in 0, len(compressed) // 2, len(compressed):
                Path(f"{log}.1.gz").write_bytes(compressed[:size])
                poll_or_restart_randomly()
            Path(f"{log}.1").unlink()
    harness.read_until(lambda: len(harness.lines) >= len(expected))
    harness.drain()
    assert sorted(harness.lines) == sorted(expected)
    assert not harness.dropped


@with_both_patterns
@pytest.mark.parametrize("mode", ["create", "copytruncate"])
def test_logrotate_with_busy_writer(follow_files, log, tmp_path, pattern, mode):
    config = tmp_path / "rotate.conf"
    delay = "delaycompress" if mode == "create" else ""
    config.write_text(f"{log} {{\nrotate 20\n{mode}\ncompress\n{delay}\n}}\n")
    config.chmod(0o644)
    command = [
        require_program("logrotate"),
        "--force",
        "--state",
        tmp_path / "rotate.state",
        config,
    ]
    log.touch()
    reopen, reopened, done, expected = threading.Event(), threading.Event(), threading.Event(), []

    def write_continuously():
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            expected.append(f"request {number} served")
            os.write(descriptor, f"{expected[-1]}\n".encode())
            if reopen.is_set():
                reopen.clear()
                os.close(descriptor)
                descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
                reopened.set()
            if number % 50 == 0:
                time.sleep(0.001)
        os.close(descriptor)

    def rotate_repeatedly():
        try:
            for _ in range(8):
                time.sleep(0.05)
                subprocess.run(command, check=True)
                reopened.clear()
                reopen.set()
                reopened.wait(10)
        finally:
            done.set()

    harness = follow_files(pattern)
    harness.read_batch()
    threads = [
        threading.Thread(target=write_continuously),
        threading.Thread(target=rotate_repeatedly),
    ]
    for thread in threads:
        thread.start()
    for batch_count in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
        harness.read_batch()
        if batch_count % 40 == 0:
            harness.stop()
    for thread in threads:
        thread.join()

    files = list(tmp_path.glob("app.log*"))
    assert len(files) == 9
    contents = [(gzip.decompress if f.suffix == ".gz" else bytes)(f.read_bytes()) for f in files]
    # Lines written between copytruncate's copy and its truncation are in no file.
    retained = {line for data in contents for line in data.decode().split("\n")[:-1]} & set(
        expected
    )
    assert mode == "copytruncate" or retained == set(expected)
    harness.read_until(lambda: retained <= set(harness.lines))
    harness.drain()
    complete = [line for line in harness.lines if line.endswith(" served")]
    assert len(complete) == len(set(complete))
    assert set(complete) <= set(expected)
