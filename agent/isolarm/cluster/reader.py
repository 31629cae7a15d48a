"""Reads one subject of a stream in order, after a given sequence number, with a pull consumer.

The sequence number is in the checkpoint, so nothing is acknowledged and the consumer is disposable:
after any error or gap it is replaced by one that starts after the last message that was read.
"""

import contextlib
import secrets
from typing import NamedTuple

from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy
from nats.js.client import JetStreamContext

from isolarm.cluster.broker import BROKER_ERRORS, REQUEST_TIMEOUT, Broker

FETCH_COUNT = 32
FETCH_TIMEOUT = 1.0
CONSUMER_IDLE_TIMEOUT = 60.0


class StreamMessage(NamedTuple):
    sequence: int
    stored_at: float
    data: bytes


class StreamReader:
    def __init__(self, broker: Broker, stream: str, subject: str, after: int) -> None:
        self._broker, self._stream, self._subject, self._last_sequence = (
            broker,
            stream,
            subject,
            after,
        )
        self._subscription: JetStreamContext.PullSubscription | None = None
        self._delivered_count = 0
        self.pending_count = 0
        """The number of messages that have not been read."""
        self.at_end = False

    async def read(self) -> list[StreamMessage]:
        """Return the next messages, or an empty list after `FETCH_TIMEOUT`."""
        self.at_end = False
        subscription = self._subscription or await self._broker.retry_request(self._subscribe)
        messages = []
        try:
            try:
                fetched = await subscription.fetch(FETCH_COUNT, FETCH_TIMEOUT)
            except TimeoutError:
                info = await subscription.consumer_info()
                if info.delivered and info.delivered.consumer_seq != self._delivered_count:
                    await self.aclose()
                else:
                    self.pending_count = info.num_pending or 0
                    self.at_end = not self.pending_count
                return []
        except BROKER_ERRORS:
            await self.aclose()
            return []
        for message in fetched:
            metadata = message.metadata
            self._delivered_count += 1
            if metadata.sequence.consumer != self._delivered_count:
                await self.aclose()
                break
            self.pending_count = metadata.num_pending
            if metadata.sequence.stream > self._last_sequence:
                self._last_sequence = metadata.sequence.stream
                messages.append(
                    StreamMessage(self._last_sequence, metadata.timestamp.timestamp(), message.data)
                )
        return messages

    async def aclose(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            with contextlib.suppress(*BROKER_ERRORS):
                await subscription.unsubscribe()

    async def _subscribe(self) -> JetStreamContext.PullSubscription:
        jetstream = self._broker.jetstream
        if (await jetstream.stream_info(self._stream)).state.last_seq < self._last_sequence:
            self._last_sequence = 0  # the stream was recreated; envelopes identify duplicates
        config = ConsumerConfig(
            name=secrets.token_hex(8),
            filter_subject=self._subject,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=self._last_sequence + 1,
            ack_policy=AckPolicy.NONE,
            inactive_threshold=CONSUMER_IDLE_TIMEOUT,
            num_replicas=1,
            mem_storage=True,
        )
        await jetstream.add_consumer(self._stream, config, timeout=REQUEST_TIMEOUT / 2)
        self._subscription = await jetstream.pull_subscribe_bind(config.name, self._stream)
        self._delivered_count = 0
        return self._subscription
