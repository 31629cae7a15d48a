"""Migration of stored state to the current format: rows, incidents and cluster messages."""

import importlib
import itertools
import pkgutil
import sqlite3
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import numpy as np
import structlog

from isolarm.state import Changes
from isolarm.state.scopes import Row, merge_changes
from isolarm.store import format1
from isolarm.store.format1.alerts import convert_incident
from isolarm.store.format1_masking import Format1Masker
from isolarm.store.incidents import INCIDENT_COLUMNS, Incident, build_row
from isolarm.store.row_editor import RowEditor

FORMAT_VERSION = 2


def migrate_rows(rows: Iterable[Row]) -> Changes:
    """Return the transaction that converts the format 1 `rows` to the current format."""
    rows = list(rows)
    masking = Format1Masker(rows).get_changes()
    unchanged_rows = [row for row in rows if row[:2] not in masking.values]
    editor = RowEditor(unchanged_rows + masking.to_rows())
    for module in pkgutil.iter_modules(format1.__path__, f"{format1.__name__}."):
        importlib.import_module(module.name).convert_rows(editor)
    return merge_changes([masking, editor.get_changes()])


def migrate_incidents(connection: sqlite3.Connection, schema: Literal["main", "temp"]) -> None:
    """Rebuild a format 1 `incidents` table in `schema`, inside the caller's transaction.

    A table in `temp` shadows the original, so a read-only connection can use it.
    """
    rows = []
    masker = Format1Masker(
        connection.execute("SELECT scope, key, value FROM main.state WHERE instr(scope, 'series')")
    )
    query = "SELECT id, recorded, body FROM main.incidents ORDER BY rowid"
    for incident_id, recorded_at, body in connection.execute(query):
        try:
            incident = Incident(**convert_incident(masker.mask_alerts(msgspec.json.decode(body))))
            rows.append(build_row(incident, recorded_at))
        except (ValueError, LookupError, TypeError) as error:  # format 1 could not read it either
            structlog.get_logger().warning("corrupt incident", id=incident_id, error=str(error))
    connection.execute(f"DROP TABLE IF EXISTS {schema}.incidents")
    connection.execute(f"CREATE TABLE {schema}.incidents ({INCIDENT_COLUMNS})")
    for row in rows:
        connection.execute(f"INSERT INTO incidents VALUES ({', '.join('?' * len(row))})", row)


def migrate_message(body: Any) -> Any:
    """Convert the body of a format 1 cluster message, decoded without a schema."""
    body = Format1Masker(()).mask_alerts(body)
    if isinstance(body, list):  # alert events
        return [convert_incident(event) for event in body]
    if (call := body.get("call")) and "rows" in call:
        call["windows"] = _join_windows(call.pop("rows"))
    return convert_incident(body) if "alert" in body else body


def _join_windows(rows: list[list[Any]]) -> dict[str, Any]:
    """Convert a list of one stream's windows each to the fields of `EncodedWindows`."""
    labels, layouts, starts, values, learn = zip(*rows, strict=True) if rows else [()] * 5
    # A long run of one stream's windows was split into adjacent entries.
    streams = [list(group) for _, group in itertools.groupby(range(len(rows)), labels.__getitem__)]
    window_counts = [sum(len(learn[index]) for index in indices) for indices in streams]
    return {
        "labels": msgspec.msgpack.encode([labels[indices[0]] for indices in streams]),
        "layouts": [layouts[indices[0]] for indices in streams],
        "layout_indices": np.arange(len(streams), dtype="<i8").tobytes(),
        "window_counts": np.array(window_counts, "<i8").tobytes(),
        "starts": b"".join(starts),
        "learn": b"".join(learn),
        "values": b"".join(values),
    }
