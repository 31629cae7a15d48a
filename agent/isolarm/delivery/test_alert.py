"""A synthetic alert for testing a sink."""

import asyncio
import math
import time
from datetime import tzinfo

import msgspec
from msgspec.structs import replace

from isolarm.api import Alert, Cause, Chart, PathLength
from isolarm.api.findings import OutOfRange
from isolarm.delivery.health import create_health_alert, resolve_alert
from isolarm.delivery.sender import Sender
from isolarm.delivery.settings import SinkSpec
from isolarm.engine.explanation import render_summary

_POINT_COUNT = 40


def create_test_alert(now: float, link: str | None = None) -> Alert:
    causes = [Cause("latency_ms", 912, (80, 140), 0.71), Cause("errors", 14, (0, 2), 0.29)]
    finding = OutOfRange(metric="latency_ms", value=912.0, expected=(80.0, 140.0))
    baseline = [110 + 14 * math.sin(n / 3) + 8 * math.sin(n * 2.1) for n in range(_POINT_COUNT - 3)]
    chart = Chart(
        metric="latency_ms",
        times=[now - 60 * age for age in range(_POINT_COUNT, 0, -1)],
        values=[*map(round, baseline), 131, 540, 912],
        low=[80] * _POINT_COUNT,
        high=[140] * _POINT_COUNT,
    )
    return replace(
        create_health_alert({"host": "web-3"}, render_summary([finding]), now, "warning"),
        source="test",
        causes=causes,
        findings=[finding],
        path_length=PathLength(3.1, 8.5),
        votes={"iforest": 3.2, "knn": 2.9, "zscore": 4.0},
        evidence=["ERROR upstream timed out after 900 ms"],
        charts=[chart],
        link=link,
        remarks=["This is a test with made-up figures. Nothing is wrong."],
    )


def render_payload(name: str, spec: SinkSpec, zone: tzinfo, alert: Alert) -> str:
    """Return the payload that the sink would send for `alert`, with its secrets redacted."""
    sender = Sender(name, spec, zone)
    payload = sender.sink.payload([alert])
    if not isinstance(payload, str):
        payload = msgspec.json.format(msgspec.json.encode(payload, enc_hook=repr)).decode()
    return sender.redact(payload)


async def send_test_alert(name: str, spec: SinkSpec, zone: tzinfo, alert: Alert) -> str:
    """Send `alert` and then resolve it. Return the service's response to the first send."""
    sender = Sender(name, spec, zone)
    try:
        receipt = await sender.send([alert], None)
        response = sender.sanitize(sender.sink.last_response)
        await asyncio.sleep(sender.pace)
        await sender.send([resolve_alert(alert, "test ended", time.time())], receipt)
        return response
    finally:
        await sender.close(spec.options.timeout)
