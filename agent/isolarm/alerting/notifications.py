"""Decides when each sink is notified of an open incident, and prevents duplicates."""

from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert
from isolarm.api.alerts import Severity
from isolarm.util.durations import format_duration


class AlertRouter(Protocol):
    """The destination of notifications: the `Dispatcher`, or the output of a replay."""

    def select_sinks(self, alert: Alert) -> list[str]: ...

    def enqueue(self, sink: str, alert: Alert, now: float) -> None: ...


class OpenIncident(Struct):
    alert: Alert
    """The latest firing alert."""
    received_at: float
    notified_at: float
    notified_sinks: dict[str, Severity]
    """The severity that each notified sink was last sent."""
    is_pending: bool
    """Whether `alert` has yet to be routed."""
    reminder_count: int

    def notify_sinks(self, router: AlertRouter, now: float) -> None:
        """Send the pending alert to each sink that has not been sent its severity."""
        severity = self.alert.severity
        sinks = router.select_sinks(self.alert)
        if severity == "critical":  # a sink that got the warning gets this too, whatever the routes
            sinks = list(dict.fromkeys([*sinks, *self.notified_sinks]))
        sinks = [
            name for name in sinks if self.notified_sinks.get(name) not in (severity, "critical")
        ]
        self._send(router, replace(self.alert, event="escalated"), sinks, now)

    def send_update(self, router: AlertRouter, now: float) -> None:
        """Send `alert`, which has a new cause, to the sinks that have been notified already."""
        for sink in self.notified_sinks:
            router.enqueue(sink, replace(self.alert, event="escalated"), now)
        self.notified_at = now

    def send_reminder(self, router: AlertRouter, now: float) -> None:
        self.reminder_count += 1
        age = format_duration(now - self.received_at)
        remark = f"Open for {age}. The figures are those of the last alert."
        alert = replace(
            self.alert, event="reminder", reminders=self.reminder_count, remarks=[remark]
        )
        self._send(router, alert, router.select_sinks(alert), now)
        self.notified_at = now

    def send_escalation(self, router: AlertRouter, sink: str, delay: float, now: float) -> None:
        """Send the incident to a further `sink`, because its group is still unacknowledged."""
        remark = f"Escalated: not acknowledged within {format_duration(delay)}."
        router.enqueue(sink, replace(self.alert, event="opened", remarks=[remark]), now)
        self.notified_sinks[sink] = self.alert.severity

    def send_resolution(self, router: AlertRouter, alert: Alert, now: float) -> None:
        for sink, severity in self.notified_sinks.items():
            router.enqueue(sink, replace(alert, severity=severity), now)

    def _send(self, router: AlertRouter, alert: Alert, sinks: list[str], now: float) -> None:
        for sink in sinks:
            event = alert.event if sink in self.notified_sinks else "opened"
            router.enqueue(sink, replace(alert, event=event), now)
            self.notified_sinks[sink], self.notified_at = alert.severity, now
        self.alert, self.is_pending = replace(self.alert, charts=[]), False
