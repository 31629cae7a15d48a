"""Pins the stored position of the `file` source to what state format 1 wrote."""

import gzip
import os

import pytest

from isolarm.api import InputError
from isolarm.state.scopes import decode, encode


@pytest.fixture
def format_1_position(log):
    """Write a log and its archive, and return the position of having read both."""
    archive = log.with_name("app.log.1.gz")
    archive.write_bytes(gzip.compress(b"old\n"))
    log.write_bytes(b"one\ntwo\n")
    checkpoints = [
        [*get_identity(archive), 4, 4, 3800583600, None, "utf-8", archive.stat().st_size],
        [*get_identity(log), 8, 8, 314182630, 314182630, "utf-8", None],
    ]
    return {"paths": [f"{log}*"], "origins": {str(log): checkpoints}}


def get_identity(path):
    return os.fsencode(path), path.stat().st_dev, path.stat().st_ino


def test_position_is_written_in_format_1(follow_files, format_1_position):
    harness = follow_files("app.log*")
    harness.assert_next_lines("old", "one", "two")
    assert decode(harness.position) == format_1_position


def test_reading_resumes_from_format_1_position(follow_files, format_1_position, log):
    log.write_bytes(b"one\ntwo\nthree\n")
    harness = follow_files("app.log*")
    harness.position = encode(format_1_position)
    harness.assert_next_lines("three")


def test_yielded_position_is_never_modified(follow_files, log):
    """After a source's failure, the daemon passes the yielded object back without encoding it."""
    log.write_bytes(b"one\n")
    harness = follow_files()
    position = harness.read_batch().position
    encoded = encode(position)
    log.write_bytes(b"one\ntwo\n")
    harness.assert_next_lines("one", "two")
    batches = harness.source.read(position)
    assert next(batches).data.data == b"two\n"
    batches.close()
    assert encode(position) == encoded


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda position, _: position.pop("paths"), "missing required field `paths`"),
        (lambda position, _: position.update(extra=1), "unknown field `extra`"),
        (lambda _, checkpoint: checkpoint.pop(), "at least length 9"),
        (lambda _, checkpoint: checkpoint.append(0), "at most length 9"),
        (lambda _, checkpoint: checkpoint.reverse(), "Expected `bytes`"),
    ],
)
def test_invalid_position_is_rejected(follow_files, format_1_position, log, corrupt, message):
    corrupt(format_1_position, format_1_position["origins"][str(log)][0])
    harness = follow_files("app.log*")
    harness.position = encode(format_1_position)
    with pytest.raises(InputError, match=f"stored position is invalid: .*{message}"):
        harness.read_batch()
