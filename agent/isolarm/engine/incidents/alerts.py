"""Creates the alerts that open and resolve incidents."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from isolarm.api import Alert, Labels
from isolarm.engine.explanation import render_summary
from isolarm.util.formatting import format_labeled_name


def to_datetime(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def create_alert(
    source: str, labels: Labels, subject: str, start: float, detected: float, **fields: Any
) -> Alert:
    """`subject` distinguishes the incidents that open in one window. `fields` has `findings`."""
    key = f"{format_labeled_name(source, labels)}\n{start!r}\n{subject}"
    return Alert(
        id=hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12],
        status="firing",
        source=source,
        labels=dict(labels),
        started_at=to_datetime(start),
        detected_at=to_datetime(detected),
        summary=render_summary(fields["findings"]),
        **fields,
    )


def create_resolution(alert: Alert, end: float, resolution: str, **changes: Any) -> Alert:
    changes |= {"ended_at": max(to_datetime(end), alert.detected_at), "resolution": resolution}
    return replace(alert, status="resolved", event="resolved", **changes)


def get_labels(alert: Alert) -> Labels:
    return tuple(sorted(alert.labels.items()))
