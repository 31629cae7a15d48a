"""One partition: it turns its stream of messages into alert events. It does no I/O."""

import math
import time
from collections import Counter
from zoneinfo import ZoneInfo

import structlog

from isolarm.cluster.broker import Subjects
from isolarm.cluster.feed import Feed, FeedState
from isolarm.cluster.messages import (
    AcceptIncident,
    AlertEvent,
    FeedbackMessage,
    FeedUpdate,
    PartitionMessage,
    RemoveFeed,
    ScoreWindows,
    SignalMessage,
    SilenceUpdate,
    WorkerHeartbeat,
)
from isolarm.cluster.reader import StreamMessage
from isolarm.cluster.spool import ConsumerOffsets, Spool
from isolarm.cluster.wire import MessageEnvelope, decode_message, split_into_chunks
from isolarm.config.loading import Config
from isolarm.daemon.health import LIMIT_EXPIRY_SECONDS
from isolarm.delivery.silencer import Silencer
from isolarm.engine.detection.status import StreamCounts
from isolarm.engine.pipeline import compute_retention
from isolarm.state import Record, State, StateBackend
from isolarm.state.retention_clock import RetentionClock

EXPIRY_INTERVAL = 3600.0
AGENT_TIMEOUT = 2 * EXPIRY_INTERVAL
"""The incidents of an agent that sends nothing for this long are resolved until it returns."""

log = structlog.get_logger()


class ConfigChangedError(Exception):
    """An agent's settings have changed: save, restore, and consume the same message again."""


class Partition:
    def __init__(self, index: int, config: Config, subjects: Subjects, state: State) -> None:
        self._index, self._config, self._subjects, self._state = index, config, subjects, state
        self.offsets = ConsumerOffsets(state.get_child("receipts"))
        self.spool = Spool(state.get_child("spool"))
        self.scored_count = Record(state, "scored", int, 0)
        self._dropped = Record(state, "dropped", dict[str, int], {})
        self._dropped_at = Record(state, "dropped at", float, -math.inf)
        self._expired_at = Record(state, "swept at", float, 0.0)
        self._retention_clock = RetentionClock(state.get_child("retention clock"))
        self._silencer = Silencer(config.maintenance, config.timezone, state.get_child("silences"))
        self.pending_events: list[AlertEvent] = []
        self._pending_signals: list[SignalMessage] = []
        self._feeds: dict[str, Feed] = {}
        for feed_id in state.get_child("feeds").list_children():
            self._add_feed(feed_id, None)
        state.check_all_loaded()

    @property
    def dropped(self) -> Counter[str]:
        return Counter(self._dropped.value)

    def consume(self, message: StreamMessage) -> None:
        try:
            self._apply_message(decode_message(message.data, MessageEnvelope), message.stored_at)
        except ConfigChangedError:
            raise
        except Exception as error:  # one bad message must not block the rest
            self._count_drop("failed_messages")
            log.error("processing failed", partition=self._index, exc_info=error)
        self.offsets.advance(message.sequence)
        self.expire_feeds(message.stored_at)

    def expire_feeds(self, now: float) -> None:
        """Hourly, expire the feeds of absent agents. The stream has been read up to `now`."""
        elapsed = now - self._expired_at.value
        if elapsed < EXPIRY_INTERVAL:
            return
        self._expired_at.save(now)
        retention_time = self._retention_clock.update(now)
        if elapsed >= AGENT_TIMEOUT:
            return  # the servers were unavailable, and agents need time to reconnect
        self._silencer.expire(retention_time)
        self.offsets.expire(retention_time)
        for feed in list(self._feeds.values()):
            idle_seconds, step = now - feed.state.last_seen_at, feed.state.config.step
            if retention_time - feed.state.last_seen_at > compute_retention(step):
                self._remove_feed(feed, "its agent has gone", now)
            elif idle_seconds > AGENT_TIMEOUT + step and not feed.state.in_history:
                feed.resolve_incidents("its agent has gone", now)

    def commit(self, backend: StateBackend) -> None:
        """Spool the pending events, and pass all changes to `backend`."""
        for message in self._pending_signals:
            self.spool.add(self._subjects.alerts, message)
        self._pending_signals.clear()
        if self.pending_events:
            for events in split_into_chunks(self.pending_events):
                self.spool.add(self._subjects.alerts, events)
            self.pending_events.clear()
        self._state.commit(backend)

    def update_heartbeat(self, heartbeat: WorkerHeartbeat, now: float) -> None:
        """Add this partition's stream counts and problems to `heartbeat`."""
        counts, problems = heartbeat.stream_counts, heartbeat.problems
        if now - self._dropped_at.value < LIMIT_EXPIRY_SECONDS:
            problems["windows"] = "some windows never reached the workers, or were not scored"
        for feed in self._feeds.values():
            if feed.state.is_removed:
                continue
            source = feed.state.config.source
            counts[source] = counts.get(source, StreamCounts()) + feed.count_streams()
            if problem := feed.check_detectors(now):
                problems["detectors"] = problem

    def _apply_message(self, envelope: MessageEnvelope, now: float) -> None:
        if self.offsets.is_duplicate(envelope):
            return
        body = envelope.decode_body(PartitionMessage)
        if isinstance(body, FeedUpdate):
            self._configure_feed(body, envelope.sender, now)
        if self.offsets.accept(envelope, now):
            self._count_drop("gaps")
            log.warning("some windows never arrived", partition=self._index)
            for sender_feed in self._feeds.values():
                if sender_feed.state.sender == envelope.sender:
                    sender_feed.state.has_gap = True
                    sender_feed.mark_changed()
        match body:
            case FeedUpdate():
                self._feeds[body.feed].apply_update(body, now)
                if isinstance(body.call, ScoreWindows):
                    window_count = len(body.call.windows.learn)
                    self.scored_count.save(self.scored_count.value + window_count)
            case RemoveFeed() if feed := self._feeds.get(body.feed):
                feed.state.is_removed, feed.state.last_seen_at = True, now
                feed.resolve_incidents("its source was removed or reconfigured", now)
            case FeedbackMessage() if feed := self._feeds.get(body.feed):
                feed.record_feedback(body)
            case AcceptIncident() if feed := self._feeds.get(body.feed):
                feed.accept_incident(body.alert)
            case SilenceUpdate():
                for silence in body.changed:
                    self._silencer.save(silence)

    def _configure_feed(self, update: FeedUpdate, sender: str, now: float) -> None:
        feed = self._feeds.get(update.feed)
        if feed and feed.state.config == update.config:
            return
        update.config.parse_settings()  # reject invalid settings before any state changes
        ZoneInfo(update.config.zone)
        if feed:
            feed.state.config = update.config
            feed.mark_changed()
            raise ConfigChangedError
        initial = FeedState(sender, update.config, update.in_history, now, -math.inf, False, False)
        self._add_feed(update.feed, initial)

    def _add_feed(self, feed_id: str, initial: FeedState | None) -> None:
        state = self._state.get_child("feeds", feed_id)
        self._feeds[feed_id] = Feed(
            feed_id,
            state,
            initial,
            self._config,
            self._silencer,
            self.pending_events,
            self._pending_signals,
        )

    def _remove_feed(self, feed: Feed, resolution: str, now: float) -> None:
        feed.resolve_incidents(resolution, now)
        del self._feeds[feed.id]
        self._state.get_child("feeds").delete_child(feed.id)

    def _count_drop(self, reason: str) -> None:
        self._dropped.save(dict(self.dropped + Counter([reason])))
        self._dropped_at.save(time.time())
