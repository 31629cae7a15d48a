"""The notifier's state: an `AlertManager` that the partitions feed, and the cluster's members.

All durable state is in the checkpoint. The local database is a temporary index of incidents.
"""

import sqlite3
from collections.abc import Collection, Iterable
from pathlib import Path

import structlog
from msgspec.structs import replace

from isolarm.alerting.manager import AlertManager
from isolarm.api import Alert, InputError
from isolarm.cluster.broker import Subjects
from isolarm.cluster.membership import Membership
from isolarm.cluster.messages import (
    AcceptIncident,
    AlertEvent,
    AlertOrigin,
    FeedbackMessage,
    NotifierMessage,
    PartitionMessage,
    SignalMessage,
    SilenceUpdate,
)
from isolarm.cluster.partition import EXPIRY_INTERVAL
from isolarm.cluster.reader import StreamMessage
from isolarm.cluster.spool import ConsumerOffsets, Spool
from isolarm.cluster.wire import DECODE_ERRORS, MessageEnvelope, decode_message, split_into_chunks
from isolarm.config.loading import Config
from isolarm.daemon.state import log_alerts
from isolarm.delivery.silencer import ENDED_SILENCE_RETENTION_SECONDS, Silence
from isolarm.query.models import Page, SourceReport, StreamReport, StreamSearch, WorkerReport
from isolarm.state import Changes, Record, SavedDict, State, StateBackend, Table
from isolarm.store.database import Database
from isolarm.store.incidents import Incident
from isolarm.web import token

_RESTORE_BATCH_SIZE = 1000

log = structlog.get_logger()


class Notifier:
    """Also the cluster's `SourceView`."""

    def __init__(self, config: Config, directory: Path, state: State, now: float) -> None:
        assert config.cluster is not None
        self._state, self._partition_subjects = state, Subjects(config.cluster).partitions
        self.database = Database(directory)
        self._incidents = Table(state.get_child("incidents"), str, tuple[Incident, float])
        self._restore_incidents()
        self.alerts = AlertManager(
            config,
            config.sinks,
            config.timezone,
            state.get_child("delivery"),
            self.database.incidents,
        )
        self.offsets = ConsumerOffsets(state.get_child("receipts"))
        self.spool = Spool(state.get_child("spool"))
        self.membership = Membership(config, self.alerts, state.get_child("roster"), now)
        self._origins = SavedDict(state.get_child("origins"), str, AlertOrigin)
        self._now = self._expired_at = now
        self._published_silences = self._list_silences()
        self._token_path = directory / token.FILE_NAME
        self._token = Record(state, "token", bytes, b"")
        if self._token.value:
            self._token_path.write_bytes(self._token.value)
        state.check_all_loaded()

    def extract_events(self, messages: Iterable[StreamMessage]) -> list[AlertEvent]:
        """Return the events of `messages` that are not duplicates, without changing any state."""
        unique = {
            (envelope.sender, envelope.serial): events
            for envelope, events in filter(None, map(_decode_events, messages))
            if isinstance(events, list) and not self.offsets.is_duplicate(envelope)
        }
        return [event for events in unique.values() for event in events]

    def receive(
        self, messages: Iterable[StreamMessage], events: Iterable[AlertEvent], now: float
    ) -> None:
        """Consume `messages`. `events` is their `extract_events`, with the agents' evidence."""
        for message in messages:
            self.offsets.advance(message.sequence)
            if (decoded := _decode_events(message)) is None:
                log.error("a message of alerts cannot be read", sequence=message.sequence)
            elif not self.offsets.is_duplicate(decoded[0]):
                if self.offsets.accept(decoded[0], now):
                    log.error("some alerts expired on the servers before they were read")
                if isinstance(body := decoded[1], SignalMessage):
                    self.alerts.handle_signals(body.signals, announce=body.announce)
        for event in events:
            if event.is_muting_update:
                log_alerts(self.alerts.process_alerts(now))
                self.alerts.update_muting([event.alert], now)
            else:
                self._origins.setdefault(event.alert.id, event.origin)
                self.alerts.handle_alerts([event.alert], announce=event.announce)
        log_alerts(self.alerts.process_alerts(now))

    def tick(self, live_workers: Collection[str], now: float) -> None:
        self._now = now
        self.membership.check_timeouts(live_workers, now)
        log_alerts(self.alerts.process_alerts(now))
        self.alerts.tick(now)
        if abs(now - self._expired_at) > EXPIRY_INTERVAL:
            self._expired_at = now
            self.offsets.expire(self.alerts.retention_clock.time)
            for incident_id in [key for key in self._origins if not self.alerts.store.get(key)]:
                del self._origins[incident_id]
                self._incidents.save(incident_id, None)

    def commit(self, backend: StateBackend) -> None:
        """Spool the changed silences, and pass all changes to `backend`."""
        silences, published = self._list_silences(), self._published_silences
        if changed := [
            silence for key, silence in silences.items() if published.get(key) != silence
        ]:
            for chunk in split_into_chunks(changed):
                self._broadcast(SilenceUpdate(chunk))
        self._published_silences = silences
        if (
            self._token_path.exists()
            and (text := self._token_path.read_bytes()) != self._token.value
        ):
            self._token.save(text)
        for incident_id, record in self.alerts.store.unwritten.items():
            self._incidents.save(incident_id, record)
            # A joint incident opens here, so it belongs to no feed.
            self._origins.setdefault(incident_id, AlertOrigin("", "", record[0].alert.labels))
        if self.alerts.store.unwritten:
            self.alerts.report_health({"part": "disk"}, self._write_index(), self._now, "critical")
        self._state.commit(backend)

    def list_source_names(self) -> list[str]:
        return self.membership.list_source_names()

    def list_source_reports(self, now: float) -> list[SourceReport]:
        return self.membership.list_source_reports()

    def list_worker_reports(self) -> list[WorkerReport]:
        return self.membership.list_worker_reports()

    def search_streams(self, search: StreamSearch, now: float) -> Page[StreamReport]:
        raise InputError("a cluster's streams are spread over its workers, and are not listed")

    def refresh_charts(self, alert: Alert) -> Alert:
        return alert

    def record_feedback(self, incident: Incident) -> list[Alert]:
        """Send a verdict to every partition, since it changes the weights of a whole source."""
        origin = self._origins[incident.alert.id]
        alert = replace(incident.alert, labels=origin.labels)
        self._broadcast(FeedbackMessage(origin.feed, alert, incident.verdict, incident.note))
        return []

    def accept_incident(self, alert: Alert) -> None:
        origin = self._origins[alert.id]
        self._broadcast(
            AcceptIncident(origin.feed, replace(alert, labels=origin.labels, charts=[]))
        )

    def _list_silences(self) -> dict[str, Silence]:
        cutoff = self.alerts.retention_clock.time - ENDED_SILENCE_RETENTION_SECONDS
        silences = self.alerts.silencer.list_silences(cutoff)
        return {silence.id: silence for silence in silences}

    def _broadcast(self, message: PartitionMessage) -> None:
        for subject in self._partition_subjects:
            self.spool.add(subject, message)

    def _write_index(self) -> str | None:
        """Write the unwritten incidents to the local database; return the error, if any."""
        try:
            self.database.commit(Changes([], {}))
        except (sqlite3.Error, OSError) as error:
            return f"cannot write {self.database.path} ({error}); detection goes on in memory"
        return None

    def _restore_incidents(self) -> None:
        records = sorted(self._incidents.load().values(), key=lambda record: record[1])
        for count, (incident, recorded_at) in enumerate(records, 1):
            self.database.incidents.put(incident, recorded_at)
            if count % _RESTORE_BATCH_SIZE == 0 or count == len(records):
                self._write_index()


def _decode_events(message: StreamMessage) -> tuple[MessageEnvelope, NotifierMessage] | None:
    try:
        envelope = decode_message(message.data, MessageEnvelope)
        return envelope, envelope.decode_body(NotifierMessage)
    except DECODE_ERRORS:
        return None
