"""Factories of alerts and sink specs for the delivery tests."""

import asyncio
from datetime import UTC, datetime

from msgspec.structs import replace

from isolarm.delivery.sender import Sender
from isolarm.delivery.settings import SinkSettings
from isolarm.delivery.test_alert import create_test_alert
from isolarm.engine.events import resolve_alert
from isolarm.registry import get_default_registry

NOON = datetime(2025, 1, 4, 12, tzinfo=UTC).timestamp()
"""12:00 UTC on a Saturday."""
_TEMPLATE = replace(create_test_alert(NOON), source="app", remarks=[])


def make_firing_alert(key="a", **changes):
    return replace(_TEMPLATE, **{"id": key, "labels": {"host": key}, **changes})


def make_escalated_alert(key="a", **changes):
    return make_firing_alert(key, severity="critical", event="escalated", **changes)


def make_resolved_alert(key="a", **changes):
    return resolve_alert(make_firing_alert(key, **changes), "back to normal", NOON + 600)


def make_sink_spec(section):
    return get_default_registry().create_spec("sink", section, SinkSettings)


def deliver_alerts(section, *messages):
    """Send each list of alerts in turn, with the receipt that the daemon would pass."""

    async def send_all():
        sender, receipt = Sender("test", make_sink_spec(section), UTC), None
        try:
            for alerts in messages:
                receipt = sender.validate_receipt(await sender.send(alerts, receipt)) or receipt
        finally:
            await sender.close(10)
        return sender

    return asyncio.run(send_all())
