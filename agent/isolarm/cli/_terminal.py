"""Tables and colors for commands that must start quickly, and so cannot import `isolarm.api`."""

import json
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click

from isolarm.util.formatting import format_age, format_stream_name
from isolarm.util.text_table import format_table

_STATUS_COLORS = {
    **dict.fromkeys(("critical", "failing"), "red"),
    "warning": "yellow",
    **dict.fromkeys(("resolved", "watching", "ready"), "green"),
}


def sanitize_text(text: str) -> str:
    """Replace unprintable characters with spaces, so that data cannot control the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def style_status(text: str, status: str) -> str:
    return click.style(text, fg=_STATUS_COLORS.get(status), bold=True)


def print_json_lines(items: Iterable[object]) -> None:
    for item in items:
        click.echo(json.dumps(item))


def format_status_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table with a dimmed header, coloring the second column by the status in it."""

    def style_cell(column_index: int, cell: str) -> str:
        return click.style(cell, fg=_STATUS_COLORS.get(cell.strip())) if column_index == 1 else cell

    sanitized_rows = (list(map(sanitize_text, row)) for row in rows)
    table = format_table(header, sanitized_rows, max_padding_width=48, style_cell=style_cell)
    header_line, *lines = table.split("\n")
    return "\n".join([click.style(header_line, dim=True), *lines])


def compute_age(iso_time: str) -> float:
    """Return the seconds since `iso_time`."""
    return time.time() - datetime.fromisoformat(iso_time).timestamp()


def format_time_ago(iso_time: str | None) -> str:
    return f"{format_age(compute_age(iso_time))} ago" if iso_time else "never"


def format_incident_table(incidents: Iterable[dict[str, Any]]) -> str:
    header = ("ID", "STATE", "BEGAN", "LASTED", "STREAM", "WHAT")
    return format_status_table(header, map(_format_incident_row, incidents))


def _format_incident_row(incident: dict[str, Any]) -> list[str]:
    alert, verdict = incident["alert"], incident["verdict"]
    started_at = datetime.fromisoformat(alert["started_at"])
    duration = "open"
    if ended_at := alert["ended_at"]:
        duration = format_age((datetime.fromisoformat(ended_at) - started_at).total_seconds())
    annotations = [
        verdict and f"marked {verdict}",
        incident["note"] and f'"{incident["note"]}"',
        incident["stopped"] and f"stopped {incident['stopped']:,}",
        incident["not_sent"] and f"not sent: {incident['not_sent']}",
    ]
    suffix = "; ".join(filter(None, annotations))
    return [
        alert["id"],
        alert["severity"] if alert["status"] == "firing" else "resolved",
        f"{started_at.astimezone():%Y-%m-%d %H:%M}",
        duration,
        format_stream_name(alert["source"], alert["labels"]),
        alert["summary"] + (f"  [{suffix}]" if suffix else ""),
    ]
