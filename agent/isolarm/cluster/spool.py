"""Exactly-once messages: stored with the state that caused them, and only then published.

Readers detect duplicates by serial number. JetStream's message ids are not enough: a spool may
outlast their deduplication window, and a rejected duplicate shifts the sequence numbers of a 2.9
server at its next restart.
"""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from isolarm.cluster.broker import Broker
from isolarm.cluster.wire import MessageEnvelope, encode_message
from isolarm.delivery.sink_worker import EngineCall
from isolarm.state import Record, SavedDict, State, Table, encode
from isolarm.store.migrations import FORMAT_VERSION

MAX_BATCH_BYTES, MAX_BATCH_MESSAGES = 8 << 20, 2000
SENDER_RETENTION = 30 * 86400.0


class Spool:
    """Queues messages until the servers have them. Above `limit` bytes, it drops the oldest."""

    def __init__(self, state: State, limit: float = 128e6) -> None:
        self.limit = limit
        sender = Record(state, "sender", str, secrets.token_hex(8))
        sender.mark_changed()
        self.sender = sender.value
        self._last_serials = Record(state, "last serials", dict[str, int], {})
        self._drop_counts = Record(state, "dropped", dict[str, int], {})
        self.dropped = Counter(self._drop_counts.value)
        self.published = 0
        self._table = Table(state.get_child("messages"), int, tuple[str, bytes])
        self._messages = dict(sorted(self._table.load().items()))
        """The subject and the encoded envelope, by serial."""
        self.size = sum(len(data) for _, data in self._messages.values())
        self._serial = self._released_serial = max(self._last_serials.value.values(), default=0)

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, subject: str, message: object) -> None:
        # Serials follow the clock, so they increase even after a restart from an older state.
        self._serial = serial = max(self._serial + 1, time.time_ns())
        previous, body = self._last_serials.value.get(subject, 0), msgspec.Raw(encode(message))
        data = encode_message(MessageEnvelope(self.sender, serial, previous, body, FORMAT_VERSION))
        self._last_serials.value[subject] = serial
        self._last_serials.mark_changed()
        self._messages[serial] = subject, data
        self._table.save(serial, (subject, data))
        self.size += len(data)
        while self.size > self.limit:
            self.remove([next(iter(self._messages))], "spool_full")

    def release(self) -> None:
        """Allow the messages that the last transaction stored to be published."""
        self._released_serial = self._serial

    def get_next_batch(self) -> dict[str, list[tuple[int, bytes]]]:
        """Return the serial and data of the next messages to publish, by subject."""
        batch: dict[str, list[tuple[int, bytes]]] = defaultdict(list)
        size = 0
        for count, (serial, (subject, data)) in enumerate(self._messages.items()):
            is_full = size > MAX_BATCH_BYTES or count == MAX_BATCH_MESSAGES
            if is_full or serial > self._released_serial:
                break
            batch[subject].append((serial, data))
            size += len(data)
        return batch

    def remove(self, serials: Iterable[int], drop_reason: str | None = None) -> None:
        """Remove messages, counting them as published unless there is a `drop_reason`."""
        for serial in serials:
            if message := self._messages.pop(serial, None):
                self.size -= len(message[1])
                self._table.save(serial, None)
                if drop_reason:
                    self.dropped[drop_reason] += 1
                    self._drop_counts.save(dict(self.dropped))
                else:
                    self.published += 1


async def drain_spool(
    spool: Spool, broker: Broker, call: EngineCall, may_publish: Callable[[], bool] = lambda: True
) -> None:
    """Publish all released messages: subjects concurrently, each with one message in flight."""

    async def publish_message(subject: str, data: bytes) -> None:
        if not may_publish():
            raise TimeoutError("the lease has expired")
        await broker.jetstream.publish(subject, data)

    async def publish_subject(subject: str, messages: list[tuple[int, bytes]]) -> None:
        has_stream = subject == broker.subjects.alerts or subject in broker.subjects.partitions
        for serial, data in messages:
            if has_stream and len(data) <= broker.client.max_payload:
                await broker.retry_request(partial(publish_message, subject, data))
            else:
                reason = "too_large" if has_stream else "other_cluster"
                await call(partial(spool.remove, [serial], reason))
        await call(partial(spool.remove, [serial for serial, _ in messages]))

    while batch := await call(spool.get_next_batch):
        await asyncio.gather(*map(publish_subject, batch, batch.values()))


class ConsumerOffsets:
    """A reader's position in a stream, and the serial and time of each sender's last message."""

    def __init__(self, state: State) -> None:
        self._sequence = Record(state, "sequence", int, 0)
        self._senders = SavedDict(state.get_child("senders"), str, tuple[int, float])

    @property
    def sequence(self) -> int:
        return self._sequence.value

    def advance(self, sequence: int) -> None:
        self._sequence.save(sequence)

    def is_duplicate(self, envelope: MessageEnvelope) -> bool:
        return envelope.serial <= self._senders.get(envelope.sender, (0, 0))[0]

    def accept(self, envelope: MessageEnvelope, now: float) -> bool:
        """Record `envelope` as read. Return whether earlier messages of its sender were lost."""
        last_serial, _ = self._senders.get(envelope.sender, (0, 0))
        self._senders[envelope.sender] = envelope.serial, now
        return envelope.previous > last_serial

    def expire(self, now: float) -> None:
        for sender, (_, last_seen) in list(self._senders.items()):
            if now - last_seen > SENDER_RETENTION:
                del self._senders[sender]
