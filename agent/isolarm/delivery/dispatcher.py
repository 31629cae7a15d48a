"""Routes alerts to the sinks' outboxes, and tracks each sink's health. It does no I/O."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from isolarm.api import Alert, DeliveryError, InputError
from isolarm.delivery.conversations import GroupGetter
from isolarm.delivery.outbox import (
    FailedAlert,
    Outbox,
    SendBatch,
    SinkStatus,
)
from isolarm.delivery.queues import IncidentQueue, load_queues
from isolarm.delivery.settings import HEALTH_SOURCE, AlertSettings, SinkSpec
from isolarm.state import State
from isolarm.util.validation import suggest_name

SINK_FAILURE_SECONDS = 60.0
"""A sink's health alert opens after this long of failures, and resolves after this long without."""


class Dispatcher:
    def __init__(
        self,
        state: State,
        report_health: Callable[[Mapping[str, str], str, float], None],
        get_group: GroupGetter = lambda _group_id: None,
    ) -> None:
        self._state, self._report_health, self._get_group = state, report_health, get_group
        self._settings = AlertSettings()
        self._outboxes: dict[str, Outbox] = {}

    def configure(
        self, settings: AlertSettings, sinks: Mapping[str, SinkSpec]
    ) -> dict[str, Mapping[str, IncidentQueue]]:
        """Apply the routes and sinks, and return the queues of each sink that was removed."""
        self._settings, state = settings, self._state
        removed: dict[str, Mapping[str, IncidentQueue]] = {}
        for name in set(state.list_children()) - set(sinks):
            outbox = self._outboxes.get(name)
            removed[name] = outbox.queues if outbox else load_queues(state.get_child(name))
            state.delete_child(name)
        self._outboxes = {
            name: self._outboxes.get(name)
            or Outbox(name, spec, state.get_child(name), self._get_group)
            for name, spec in sinks.items()
        }
        for name, outbox in self._outboxes.items():
            outbox.reconfigure(sinks[name])
        return removed

    def select_sinks(self, alert: Alert) -> list[str]:
        if alert.source != HEALTH_SOURCE:
            return self._settings.select_sinks(alert, self._outboxes)
        # A health alert must reach some sink even if no route matches, but not the failing one.
        other_sinks = [name for name in self._outboxes if name != alert.labels.get("sink")]
        return self._settings.select_sinks(alert, other_sinks) or other_sinks

    def list_escalations(self, alert: Alert) -> list[tuple[float, str]]:
        """Return the delay and the sink of each escalation that the routes define for `alert`."""
        excluded = alert.labels.get("sink") if alert.source == HEALTH_SOURCE else None
        return [
            (route.escalate.after, sink)
            for route in self._settings.list_matching_routes(alert)
            if route.escalate
            for sink in route.escalate.sinks
            if sink in self._outboxes and sink != excluded
        ]

    def enqueue(self, sink: str, alert: Alert, now: float) -> None:
        """Queue `alert`, unless `sink` is no longer configured."""
        settings, outbox = self._settings, self._outboxes.get(sink)
        if outbox and (
            alert.event != "reminder"
            or outbox.conversations.admit_reminder(alert, now, settings.remind_every)
        ):
            link = None if alert.source == HEALTH_SOURCE else settings.build_link(alert.id)
            outbox.add(replace(settings.annotate_alert(alert, sink), link=link), now)

    def show_action(self, group_id: str) -> None:
        """Update the group's message at each sink that has one."""
        for outbox in self._outboxes.values():
            outbox.conversations.record_action(group_id)

    def tick(self, now: float) -> None:
        for outbox in self._outboxes.values():
            outbox.refresh(now)

    def release(self, durable: bool, now: float) -> list[str]:
        """Allow the alerts of the last transaction to be sent; return the sinks that are ready."""
        for outbox in self._outboxes.values():
            outbox.release(durable)
        return [name for name in self._outboxes if self._is_ready(name, now)]

    def pop_batch(self, sink: str, now: float) -> SendBatch | None:
        return (
            self._outboxes[sink].build_batch(now, self._settings.group_wait)
            if self._is_ready(sink, now)
            else None
        )

    def get_retry_state(self, sink: str) -> dict[str, list[str]]:
        return self._outboxes[sink].sink_state.retry_state

    def save_retry_state(self, sink: str, retry_state: dict[str, list[str]]) -> None:
        if outbox := self._outboxes.get(sink):
            outbox.save_retry_state(retry_state)

    def record_success(self, sink: str, batch: SendBatch, receipt: Any) -> None:
        if outbox := self._outboxes.get(sink):
            outbox.record_success(batch, receipt)

    def record_failure(self, sink: str, batch: SendBatch, error: DeliveryError, now: float) -> None:
        outbox = self._outboxes.get(sink)
        if outbox is None:
            return
        if outbox.record_failure(batch, error, now):
            problem = f"alerts to {sink} were refused (isolarm resend tries them again): {error}"
            self._report_health({"sink": sink, "part": "outbox"}, problem, now)
        elif now - (outbox.sink_state.failing_since or now) >= SINK_FAILURE_SECONDS:
            self._report_health({"sink": sink}, f"alerts to {sink} are delayed: {error}", now)

    def is_failing(self, sink: str, now: float) -> bool:
        if sink not in self._outboxes:
            return False
        sink_state = self._outboxes[sink].sink_state
        return bool(sink_state.failing_since) or now - sink_state.error_at < SINK_FAILURE_SECONDS

    def list_sink_statuses(self) -> list[SinkStatus]:
        return [outbox.get_status() for outbox in self._outboxes.values()]

    def list_failures(
        self, sink: str | None = None, incident: str | None = None
    ) -> list[FailedAlert]:
        """Return the latest alert of each incident whose delivery failed permanently."""
        if sink and sink not in self._outboxes:
            raise InputError(f"unknown sink {sink!r}; {suggest_name(sink, self._outboxes)}")
        return [
            failure
            for outbox in self._outboxes.values()
            for failure in outbox.list_failures()
            if sink in (None, failure.sink) and incident in (None, failure.alert.id)
        ]

    def resend(self, failures: Iterable[FailedAlert], now: float) -> None:
        for failure in failures:
            self._outboxes[failure.sink].resend(failure.alert.id, now)

    def discard(self, failures: Iterable[FailedAlert]) -> None:
        for failure in failures:
            self._outboxes[failure.sink].discard(failure.alert.id)

    def _is_ready(self, sink: str, now: float) -> bool:
        outbox = self._outboxes.get(sink)
        return outbox is not None and outbox.is_ready(now, self._settings.group_wait)
