"""The unsent alerts of one sink, with its receipts and its retry schedule."""

import random
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, DeliveryError
from isolarm.delivery.conversations import Conversations, GroupGetter, PendingUpdate
from isolarm.delivery.health import create_digest
from isolarm.delivery.queues import (
    CLOCK_TOLERANCE_SECONDS,
    LATE_REMARK,
    MAX_THREADS,
    Entry,
    IncidentQueue,
    add_remark,
    load_queues,
)
from isolarm.delivery.settings import SinkSpec
from isolarm.engine.events import resolve_alert
from isolarm.state import Record, State
from isolarm.util.backoff import compute_backoff

MAX_QUEUED = 20_000
"""The number of incidents with pending alerts. Past it, the oldest is dropped."""
MAX_FAILED = 5000
MAX_QUEUED_WITH_CHARTS = 200
"""Past this many pending incidents, new alerts lose their charts, which are most of their size."""
MAX_RETRY_AFTER_SECONDS = 6 * 3600.0
DIGEST_OPEN_SECONDS = 3600.0
"""How long a digest stays open at a paging service."""
MAX_CONSECUTIVE_ATTEMPTS = 3
"""After this many failures an incident moves to the back, in case only its alert is rejected."""

NOT_SAVED_REMARK = "isolarm cannot save its state, so this alert may be repeated."


class SendBatch(NamedTuple):
    """The arguments of one `Sink.send` call, and the entries that it delivers."""

    alerts: list[Alert]
    receipt: Any
    entries_by_incident: dict[str, list[Entry]]
    updates: Sequence[PendingUpdate] = ()
    """The conversations that it continues."""


class FailedAlert(Struct, frozen=True):
    sink: str
    alert: Alert
    error: str


class SinkStatus(Struct, frozen=True):
    name: str
    type: str
    sent: int
    queued: int
    failed: int
    """The number of incidents whose delivery failed permanently, and which can be resent."""
    dropped: dict[str, int]
    last_error: str | None
    last_error_at: datetime | None
    healthy: bool


class SinkState(Struct):
    type: str
    sent_count: int = 0
    dropped_counts: dict[str, int] = {}
    error: str | None = None
    error_at: float = 0.0
    failing_since: float | None = None
    failure_count: int = 0
    retry_at: float = 0.0
    open_digests: list[tuple[float, Alert]] = []
    """Pairs of the time at which to resolve a digest, and that digest."""
    retry_state: dict[str, list[str]] = {}
    """`Sink.retry_state` after the last send."""


class Outbox:
    def __init__(self, name: str, spec: SinkSpec, state: State, get_group: GroupGetter) -> None:
        self.name = name
        self.spec = spec
        self._sink_record = Record(state, "sink state", SinkState, SinkState(spec.name))
        self.sink_state = self._sink_record.value
        self.queues = load_queues(state)
        """By incident id. `_pending` and `_failed` are ordered subsets of it."""
        self.conversations = Conversations(state, self.queues, get_group)
        self._pending: dict[str, IncidentQueue] = {}
        self._failed: dict[str, IncidentQueue] = {}
        self._uncommitted: list[Entry] = []
        self._now = self._resent_at = 0.0
        self._jitter_rng = random.Random(name)
        nonempty = [key for key, queue in self.queues.items() if queue.entries]
        for incident_id in sorted(nonempty, key=lambda key: self.queues[key].entries[0].queued_at):
            queue = self.queues[incident_id]
            (self._failed if queue.error else self._pending)[incident_id] = queue
            for entry in queue.entries:
                entry.awaits_commit = False
        self.reconfigure(spec)

    def reconfigure(self, spec: SinkSpec) -> None:
        if spec.name != self.sink_state.type:
            self.sink_state.type = spec.name
            self.conversations.clear()
            for incident_id, queue in self.queues.items():
                queue.receipt = None
                self.queues.mark_changed(incident_id)
        if spec != self.spec:
            self.sink_state.retry_at = 0.0
        self.spec, self._group_mode = spec, spec.plugin.get_group_mode(spec.options)
        self._sink_record.mark_changed()

    def add(self, alert: Alert, now: float) -> None:
        if len(self._pending) >= MAX_QUEUED_WITH_CHARTS:
            alert = replace(alert, charts=[])
        entry = Entry(alert, now)
        self._uncommitted.append(entry)
        self._enqueue(entry)
        if len(self._pending) > MAX_QUEUED:
            self._drop(next(iter(self._pending)), f"more than {MAX_QUEUED} incidents queued")

    def refresh(self, now: float) -> None:
        """Resolve the digests that are due, and requeue firing alerts every `resend_every`."""
        self._now, digests = now, self.sink_state.open_digests
        while digests and digests[0][0] <= now:
            self.add(resolve_alert(digests.pop(0)[1], "summed up", now), now)
            self._sink_record.mark_changed()
        self.conversations.expire(now)
        interval = self.spec.plugin.resend_every
        if interval and not self._resent_at <= now < self._resent_at + interval:
            self._resent_at = now
            for incident_id, queue in self.queues.items():
                if queue.resend_alert and not queue.entries:
                    queue.entries.append(Entry(queue.resend_alert, now, awaits_commit=False))
                    self._pending[incident_id] = queue

    def release(self, durable: bool) -> None:
        """Allow new entries to be sent. `durable` is whether their transaction succeeded."""
        for entry in self._uncommitted:
            entry.awaits_commit = False
            if not durable:
                entry.alert = add_remark(entry.alert, NOT_SAVED_REMARK)
        self._uncommitted.clear()

    def is_ready(self, now: float, group_wait: float) -> bool:
        # The backoff has a lower bound too, so that a clock set back cannot prolong it.
        if self.sink_state.error_at - CLOCK_TOLERANCE_SECONDS <= now < self.sink_state.retry_at:
            return False
        return bool(self._get_due_queues(now, group_wait) or self._list_updates(now, group_wait))

    def build_batch(self, now: float, group_wait: float) -> SendBatch:
        """Return the next batch. Its entries stay queued until its result is recorded."""
        if self.spec.plugin.pages and (digest := self._build_digest(now)):
            return digest
        if queues := self._get_due_queues(now, group_wait):
            return self._build_incident_batch(queues, now)
        updates = self._list_updates(now, group_wait)
        changed = [update for update in updates if update.entries_by_incident]
        has_backlog = len(changed) > 1 and any(update.is_late for update in changed)
        if self.spec.plugin.grouped and (has_backlog or len(changed) > MAX_THREADS):
            alerts = [alert for update in changed for alert in update.list_alerts()]
            entries = dict(
                item for update in changed for item in update.entries_by_incident.items()
            )
            return SendBatch(alerts, None, entries, changed)
        update = updates[0]
        receipt = self.conversations.get_receipt(update.group_id)
        return SendBatch(
            self.conversations.build_update(update), receipt, update.entries_by_incident, [update]
        )

    def _get_due_queues(self, now: float, group_wait: float) -> dict[str, IncidentQueue]:
        """Return the pending queues that are in no conversation, if the first of them is due."""
        queues = self._pending
        if self._group_mode:
            queues = {key: queue for key, queue in queues.items() if queue.group_id is None}
        wait = group_wait if self.spec.plugin.grouped else 0
        return queues if queues and next(iter(queues.values())).entries[0].is_due(now, wait) else {}

    def _list_updates(self, now: float, group_wait: float) -> list[PendingUpdate]:
        if self._group_mode is None:
            return []
        is_grouped = self.spec.plugin.grouped
        wait = group_wait if is_grouped else 0
        return self.conversations.list_due(
            self._pending, self._group_mode, now, wait, combine_late=is_grouped
        )

    def _build_incident_batch(self, pending: dict[str, IncidentQueue], now: float) -> SendBatch:
        first_id, first = next(iter(pending.items()))
        if not self.spec.plugin.grouped:
            return SendBatch([first.entries[0].alert], first.receipt, {first_id: first.entries[:1]})

        is_late = any(queue.is_late(now) for queue in pending.values())
        queues = {key: q for key, q in pending.items() if not q.entries[0].awaits_commit}
        thread_count = len({repr(queue.receipt) for queue in queues.values()})
        if not is_late and thread_count <= MAX_THREADS:
            queues = {key: queue for key, queue in queues.items() if queue.receipt == first.receipt}
            thread_count = 1
        max_entries = None if is_late else 1
        selected = {
            key: [entry for entry in queue.entries[:max_entries] if not entry.awaits_commit]
            for key, queue in queues.items()
        }
        alerts = [entry.alert for entries in selected.values() for entry in entries]
        if is_late:
            alerts = [add_remark(alert, LATE_REMARK) for alert in alerts]
        return SendBatch(alerts, first.receipt if thread_count == 1 else None, selected)

    def save_retry_state(self, retry_state: dict[str, list[str]]) -> None:
        self.sink_state.retry_state = retry_state
        self._sink_record.mark_changed()

    def record_success(self, batch: SendBatch, receipt: Any) -> None:
        for update in batch.updates:
            self.conversations.record_sent(update, receipt if len(batch.updates) == 1 else None)
        for incident_id, queue, entries in self._find_queues(batch):
            del queue.entries[: len(entries)]
            alert = entries[-1].alert
            queue.is_open_at_sink, queue.attempt_count = alert.status == "firing", 0
            if receipt is not None and queue.receipt == batch.receipt and not batch.updates:
                queue.receipt = receipt
            if self.spec.plugin.resend_every:
                reminder = replace(alert, event="reminder", charts=[])
                queue.resend_alert = reminder if queue.is_open_at_sink else None
            self._store(incident_id, queue)
        if not batch.updates and (digest := batch.alerts[0]).id not in batch.entries_by_incident:
            self._store(digest.id, IncidentQueue(is_open_at_sink=True, receipt=receipt))
            self.sink_state.open_digests.append((self._now + DIGEST_OPEN_SECONDS, digest))
        self.sink_state.sent_count += (
            sum(map(len, batch.entries_by_incident.values()))
            if batch.updates
            else len(batch.alerts)
        )
        self.sink_state.failure_count, self.sink_state.failing_since = 0, None
        self._sink_record.mark_changed()

    def record_failure(self, batch: SendBatch, error: DeliveryError, now: float) -> bool:
        """Schedule a retry of `batch`. Return whether any of its alerts has failed permanently."""
        sink = self.sink_state
        sink.error, sink.error_at, sink.failing_since = str(error), now, sink.failing_since or now
        if error.retry:
            backoff = compute_backoff(sink.failure_count) * self._jitter_rng.uniform(0.5, 1)
            sink.retry_at = now + max(backoff, min(error.after or 0, MAX_RETRY_AFTER_SECONDS))
        sink.failure_count += 1
        for update in () if error.retry else batch.updates:
            self.conversations.dismiss_actions(update)
        is_permanent = False
        for incident_id, queue, entries in self._find_queues(batch):
            queue.attempt_count += 1
            if not error.retry or now - entries[0].queued_at > self.spec.options.retry_for:
                is_permanent = True
                self._mark_failed(incident_id, len(entries), str(error))
            elif queue.attempt_count % MAX_CONSECUTIVE_ATTEMPTS == 0:
                self._pending[incident_id] = self._pending.pop(incident_id)
        self._sink_record.mark_changed()
        return is_permanent

    def list_failures(self) -> list[FailedAlert]:
        failed = self._failed.values()
        return [FailedAlert(self.name, q.entries[-1].alert, q.error or "") for q in failed]

    def resend(self, incident_id: str, now: float) -> None:
        queue = self._failed[incident_id]
        queue.error, queue.attempt_count = None, 0
        for entry in queue.entries:
            entry.queued_at = now
        self._store(incident_id, queue)

    def discard(self, incident_id: str) -> None:
        self._drop(incident_id, "discarded")
        if not (self._pending or self._failed):  # No send remains that could clear the failure.
            self.sink_state.failing_since = None

    def get_status(self) -> SinkStatus:
        sink = self.sink_state
        return SinkStatus(
            name=self.name,
            type=self.spec.name,
            sent=sink.sent_count,
            queued=sum(len(queue.entries) for queue in self._pending.values()),
            failed=len(self._failed),
            dropped=dict(sink.dropped_counts),
            last_error=sink.error,
            last_error_at=datetime.fromtimestamp(sink.error_at, UTC) if sink.error else None,
            healthy=sink.failing_since is None,
        )

    def _enqueue(self, entry: Entry) -> None:
        group_id = entry.alert.group.id if entry.alert.group else None
        queue = self.queues.setdefault(entry.alert.id, IncidentQueue(group_id=group_id))
        if entry.alert.status == "resolved" and not queue.is_open_at_sink:
            # A resolved alert is pending, failed or dropped together with its firing alert.
            if queue.entries:
                queue.entries.append(entry)
            else:
                self._count_dropped("its firing alert was dropped", 1)
        elif queue.error:
            # The new alert replaces the failed ones, so that a resend cannot reorder them.
            self._count_dropped("refused, then overtaken by newer news", len(queue.entries))
            if not queue.is_open_at_sink:
                entry.alert = replace(entry.alert, event="opened")
            queue.entries, queue.error = [entry], None
        elif entry.alert.event != "reminder" or not queue.entries:
            queue.entries.append(entry)
        self._store(entry.alert.id, queue)

    def _mark_failed(self, incident_id: str, count: int, error: str) -> None:
        """Mark the first `count` entries as permanently failed, and enqueue the rest again."""
        queue = self.queues[incident_id]
        queue.entries, remaining, queue.error = queue.entries[:count], queue.entries[count:], error
        self._store(incident_id, queue)
        for entry in remaining:
            self._enqueue(entry)
        if len(self._failed) > MAX_FAILED:
            self._drop(next(iter(self._failed)), f"more than {MAX_FAILED} failures kept")

    def _build_digest(self, now: float) -> SendBatch | None:
        """Return one warning for the incidents that opened and resolved during a sink outage."""
        missed = {
            incident_id: list(queue.entries)
            for incident_id, queue in self._pending.items()
            if not queue.is_open_at_sink and queue.is_late(now)
            if queue.entries[-1].alert.status == "resolved"
        }
        if len(missed) < 2:
            return None
        heads = sorted((entries[0] for entries in missed.values()), key=lambda e: e.queued_at)
        digest = create_digest(self.name, [entry.alert for entry in heads], heads[0].queued_at)
        return SendBatch([digest], None, missed)

    def _find_queues(self, batch: SendBatch) -> list[tuple[str, IncidentQueue, list[Entry]]]:
        """Return the queues of `batch` that were not dropped while it was being sent."""
        return [
            (incident_id, queue, entries)
            for incident_id, entries in batch.entries_by_incident.items()
            if (queue := self._pending.get(incident_id)) and queue.entries[0] is entries[0]
        ]

    def _drop(self, incident_id: str, reason: str) -> None:
        queue = self.queues[incident_id]
        self._count_dropped(reason, len(queue.entries))
        queue.is_open_at_sink &= queue.entries[-1].alert.status == "firing"
        queue.entries, queue.error = [], None
        self._store(incident_id, queue)

    def _store(self, incident_id: str, queue: IncidentQueue) -> None:
        """Update the three indexes for a changed `queue`. Updating `queues` also saves it."""
        for index, is_member in (
            (self._pending, queue.entries and not queue.error),
            (self._failed, queue.error),
            (self.queues, queue.entries or queue.is_open_at_sink),
        ):
            if is_member:
                index[incident_id] = queue
            else:
                index.pop(incident_id, None)

    def _count_dropped(self, reason: str, alert_count: int) -> None:
        counts = self.sink_state.dropped_counts
        counts[reason] = counts.get(reason, 0) + alert_count
        self._sink_record.mark_changed()
