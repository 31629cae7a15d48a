"""The contract suite for sinks. Subclass it, and point `make` at a mock of the service."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC
from typing import Any, cast

import pytest
from msgspec.structs import replace

from isolarm.api import Alert, DeliveryError, Sink
from isolarm.delivery.health import create_health_alert
from isolarm.delivery.sender import Sender
from isolarm.delivery.settings import SinkSettings
from isolarm.delivery.test_alert import create_test_alert
from isolarm.engine.events import resolve_alert
from isolarm.registry import PluginSpec
from isolarm.testing.plugins import PluginContract


def alert(**changes: Any) -> Alert:
    """Return a firing alert with sample values, and with `changes` applied."""
    return replace(create_test_alert(time.time()), **changes)


class SinkContract(PluginContract):
    def make(self) -> Sink:
        """Return a new sink."""
        raise NotImplementedError

    def received(self) -> str:
        """Return everything that the destination has received, as text."""
        raise NotImplementedError

    def break_destination(self) -> None:
        """Make the next send fail, as in an outage."""
        pytest.skip("the suite has no way to break the destination")

    def send(self, *messages: Sequence[Alert]) -> None:
        """Send each list of alerts through one new sink, with receipts, as the daemon does."""
        sink = self.make()
        options = sink.options if isinstance(sink.options, SinkSettings) else SinkSettings()
        sender = Sender("test", PluginSpec("test", cast(type[Sink], lambda _: sink), options), UTC)

        async def send_all() -> None:
            receipt = None
            try:
                for alerts in messages:
                    receipt = sender.validate_receipt(await sender.send(alerts, receipt)) or receipt
            finally:
                await sender.close(options.timeout)

        asyncio.run(send_all())

    def test_delivers_alert(self) -> None:
        self.send([alert(source="checkout")])
        assert "checkout" in self.received()

    def test_delivers_incident_lifecycle(self) -> None:
        opened = alert()
        self.send([opened])
        first_length = len(self.received())
        escalated = replace(opened, event="escalated", severity="critical")
        reminder = replace(escalated, event="reminder", reminders=1)
        resolved = resolve_alert(escalated, "back to normal", time.time())
        self.send([opened], [escalated], [reminder], [resolved])
        assert len(self.received()) > 2 * first_length

    def test_accepts_resolution_without_receipt(self) -> None:
        self.send([resolve_alert(alert(), "back to normal", time.time())])
        assert self.received()

    def test_accepts_health_alert(self) -> None:
        """Health alerts have no causes, charts or score."""
        self.send([create_health_alert({}, "something is failing", time.time(), "warning")])
        assert "something is failing" in self.received()

    def test_accepts_arbitrary_text(self) -> None:
        text = "Grüße 😀 <b>&\"'\\ {x} %s ``` \x1b[2J\r\n" * 400
        self.send([alert(summary=text, labels={"host": text}, evidence=[text] * 5)])
        assert self.received()

    def test_delivers_every_alert_of_a_group(self) -> None:
        alerts = [alert(id=source, source=source) for source in ("checkout", "search")]
        self.send(*([alerts] if self.make().grouped else [[item] for item in alerts]))
        assert "checkout" in self.received()
        assert "search" in self.received()

    def test_payload_sends_nothing(self) -> None:
        assert self.make().payload([alert()])
        assert not self.received()

    def test_outage_raises_retryable_error(self) -> None:
        self.break_destination()
        with pytest.raises(DeliveryError) as failure:
            self.send([alert()])
        assert failure.value.retry
