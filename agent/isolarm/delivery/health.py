"""Builds the alerts that are about the daemon itself."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from isolarm.api import Alert
from isolarm.api.alerts import Severity
from isolarm.delivery.settings import HEALTH_SOURCE
from isolarm.engine.events import resolve_alert as resolve_alert
from isolarm.util.formatting import format_stream_name

MAX_DIGEST_LINES = 100


def create_health_alert(
    labels: Mapping[str, str], summary: str, now: float, severity: Severity
) -> Alert:
    time = datetime.fromtimestamp(int(now), UTC)
    return Alert(
        id=hashlib.sha256(repr((sorted(labels.items()), now)).encode()).hexdigest()[:12],
        status="firing",
        severity=severity,
        source=HEALTH_SOURCE,
        labels=dict(labels),
        started_at=time,
        detected_at=time,
        summary=summary,
    )


def create_digest(sink: str, missed: Sequence[Alert], since: float) -> Alert:
    """Summarize the `missed` incidents in one alert."""
    summary = f"{len(missed)} incidents began and ended while {sink} could not be reached"
    lines = [
        f"{alert.severity} {format_stream_name(alert.source, alert.labels)}: {alert.summary}"
        for alert in missed[:MAX_DIGEST_LINES]
    ]
    return replace(create_health_alert({"digest": sink}, summary, since, "warning"), evidence=lines)
