"""The masking of format 1 cluster state, on fixture data into which a secret is substituted."""

import json
import sqlite3
import zlib
from contextlib import closing

import msgspec

from isolarm.state import decode, encode
from isolarm.state.scopes import SEPARATOR
from isolarm.store.database import FILE_NAME
from isolarm.store.format1_masking import Format1Masker
from support.stored_state import extract_fixture

SECRET, MASKED = "redis://:plumpear17@a", "redis://***@a"


def substitute_secret(value):
    if isinstance(value, list):
        return ["host", SECRET] if value[:1] == ["host"] else list(map(substitute_secret, value))
    return value


def test_renamed_stream_stays_in_its_partition(tmp_path):
    extract_fixture("cluster", tmp_path)
    with closing(sqlite3.connect(next((tmp_path / "agent").rglob(FILE_NAME)))) as database:
        rows = database.execute("SELECT scope, key, value FROM state").fetchall()
    scope, key, _ = next(row for row in rows if "births" in row[0] and '"host"' in row[1])
    source_scope = scope.partition("detection")[0]
    feed = next(decode(v) for s, k, v in rows if s.startswith(source_scope) and k == "feed")
    rows = [
        (s, k, encode(substitute_secret(decode(v))) if f"series{SEPARATOR}" in s else v)
        for s, k, v in rows
    ]
    secret_key = msgspec.json.encode([["host", SECRET]]).decode()
    assert len(json.loads(key)) == 1
    changes = Format1Masker([*rows, (scope, secret_key, encode(0.0))]).get_changes()
    hashes = {k: decode(v) for s, k, v in changes.to_rows() if "partition hashes" in s}
    assert hashes == {f'[["host","{MASKED}"]]': zlib.crc32(f"{feed}{{host={SECRET}}}".encode())}
    assert changes.values[scope, secret_key] is None
    assert "plumpear17" not in repr(changes.to_rows())


def test_partition_rows_and_messages_get_the_same_aliases():
    def build_state(value):
        labels, metrics = [["host", value]], [[f"took{{db={value}}}.p99", []]]
        path = "feeds", "f", "detection", "streams", msgspec.json.encode(labels).decode(), ""
        call = {"type": "Observe", "rows": [[labels, encode(metrics), b"", b"", b""]]}
        return [(SEPARATOR.join(path), "metrics", encode(metrics))], {"call": call}

    (rows, message), (expected_rows, expected_message) = map(build_state, (SECRET, MASKED))
    assert Format1Masker(rows).get_changes().to_rows() == expected_rows
    assert Format1Masker(()).mask_alerts(message) == expected_message
