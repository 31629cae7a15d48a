"""Alerts, open incidents, and the cluster's feeds."""

import re
from typing import Any

import msgspec

from isolarm.api import Alert
from isolarm.store.row_editor import RowEditor, rename_fields


def convert_alert(fields: dict[str, Any]) -> Alert:
    """Return a format 1 alert with the defaults of newer fields."""
    muting_id = re.search(r"\b[0-9a-f]{12}\b", fields["muted"] or "")
    return msgspec.convert(fields | {"muted_by": muting_id and muting_id[0]}, Alert)


def convert_incident(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the `alert` field of a record."""
    return fields | {"alert": convert_alert(fields["alert"])}


def convert_rows(rows: RowEditor) -> None:
    rows.convert("delivery/open/*", _convert_open_incident)
    rows.convert("incidents/*", lambda record: (convert_incident(record[0]), record[1]))
    rows.convert("sources/*/open/*", lambda _: None)  # a copy of rows in the `incidents` table
    rows.convert("sources/*/detection/history", lambda _: None)  # a copy of "caught up"
    rows.rename("sources/*/detection/births", "start times")
    rows.rename("sources/*/shape", "signature")
    rows.rename("feeds/*/head", "feed")
    rows.rename_fields(
        "feeds/*/head",
        profile="config",
        heard_at="last_seen_at",
        until="scored_until",
        interrupted="has_gap",
    )


def _convert_open_incident(fields: dict[str, Any]) -> dict[str, Any]:
    return rename_fields(
        convert_incident(fields),
        seen_at="received_at",
        told_at="notified_at",
        told="notified_sinks",
        news="is_pending",
        reminders="reminder_count",
    )
