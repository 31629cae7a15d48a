"""Runs one partition: reads its stream, scores it, saves, and only then publishes its alerts."""

import asyncio
import contextlib
import time
from collections import deque
from functools import partial

import structlog

from isolarm.cluster.broker import Broker
from isolarm.cluster.checkpoint import Checkpoint
from isolarm.cluster.lease import Lease
from isolarm.cluster.partition import ConfigChangedError, Partition
from isolarm.cluster.reader import StreamMessage, StreamReader
from isolarm.cluster.spool import drain_spool
from isolarm.config.loading import Config
from isolarm.daemon.executor import EngineExecutor

SAVE_INTERVAL = 5.0
"""The next owner of a partition rescores the windows since the last save."""
TIME_SLICE = 0.05
"""The seconds for which one partition may use the thread that a worker's partitions share."""

log = structlog.get_logger()


class PartitionRunner:
    def __init__(
        self,
        index: int,
        config: Config,
        broker: Broker,
        lease: Lease,
        checkpoint: Checkpoint,
        executor: EngineExecutor,
        load_lock: asyncio.Lock,
    ) -> None:
        """`load_lock` serializes loading, which needs memory for several copies of the state."""
        self._index, self._config, self._call = index, config, executor.call
        self._broker, self._lease, self._checkpoint = broker, lease, checkpoint
        self._load_lock = load_lock
        self._unread: deque[StreamMessage] = deque()
        self._reader: StreamReader | None = None
        self._saved_at = time.monotonic()
        self.partition: Partition | None = None
        self.leaving = False
        """Set this to save and release the partition."""

    @property
    def pending_count(self) -> int:
        return len(self._unread) + (self._reader.pending_count if self._reader else 0)

    async def run(self) -> None:
        while not self.leaving:
            async with self._load_lock:
                self.partition = None
                state = await self._checkpoint.restore()
                create = partial(Partition, self._index, self._config, self._broker.subjects, state)
                self.partition = partition = await self._call(create)
            with contextlib.suppress(ConfigChangedError):
                await self._read_stream(partition)
            await self._save_checkpoint(partition)
        await self._checkpoint.release()

    async def _read_stream(self, partition: Partition) -> None:
        broker, unread, sequence = self._broker, self._unread, partition.offsets.sequence
        subject = broker.subjects.partitions[self._index]
        self._reader = StreamReader(broker, broker.windows_stream, subject, sequence)
        unread.clear()
        await self._publish_spool(partition)
        async with contextlib.aclosing(self._reader) as reader:
            log.info("partition taken", partition=self._index, after=sequence)
            while not self.leaving:
                if unread:
                    await self._call(partial(self._consume_messages, partition))
                else:
                    unread += await reader.read()
                    if reader.at_end and not unread:
                        await self._call(partial(partition.expire_feeds, time.time()))
                if partition.pending_events or time.monotonic() - self._saved_at > SAVE_INTERVAL:
                    await self._save_checkpoint(partition)

    def _consume_messages(self, partition: Partition) -> None:
        deadline = time.monotonic() + TIME_SLICE
        while self._unread and time.monotonic() < deadline:
            partition.consume(self._unread.popleft())

    async def _save_checkpoint(self, partition: Partition) -> None:
        await self._call(partial(partition.commit, self._checkpoint))
        await self._checkpoint.flush()
        self._saved_at = time.monotonic()
        partition.spool.release()
        await self._publish_spool(partition)
        await self._checkpoint.compact_layers()

    async def _publish_spool(self, partition: Partition) -> None:
        if len(partition.spool):
            await drain_spool(partition.spool, self._broker, self._call, self._lease.is_valid)
