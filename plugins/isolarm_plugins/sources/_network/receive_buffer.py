"""The bounded buffer between a listener's sockets and the daemon."""

import asyncio
import contextlib
import functools
import sys
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from isolarm.api import Batch, Lines, Records, Samples
from isolarm.toolkit.textio import LineSplitter

SHARED_ORIGIN = "senders"
"""The origin of all datagrams, and of connections whose format needs no parser state."""
TICKS_PER_SECOND = 4
"""Batches are flushed on ticks of the wall clock, so that every window covers equal time."""
BATCH_BYTES = 4 << 20
_OVERHEAD_BYTES = 4096
"""Counted for each pending batch and commit future, to bound the number of small ones."""


@dataclass(slots=True)
class _PendingBatch:
    origin: str = ""
    chunks: list[bytes | memoryview] = field(default_factory=list)
    decoded: Records | Samples | None = None
    size: int = 0
    arrival_time: float = field(default_factory=time.time)
    is_last: bool = False
    commit_futures: list[asyncio.Future[bool]] = field(default_factory=list)


class ReceiveBuffer:
    """Coalesces input into a few large batches. Writers must pause while it `is_full`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._queue: deque[_PendingBatch] = deque()
        self._latest_by_origin: dict[str, _PendingBatch] = {}
        self._dropped: Counter[str] = Counter()
        self._sanitizer = LineSplitter(max_line=sys.maxsize)  # writers have checked line lengths
        self._is_closed = False
        self._data_added, self._space_freed = asyncio.Event(), asyncio.Event()
        self._flush_requested = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._size >= self._max_bytes

    async def wait_for_space(self) -> None:
        while self.is_full:
            self._space_freed.clear()
            await self._space_freed.wait()

    def put_lines(self, origin: str, lines: bytes | memoryview, *, is_last: bool = False) -> None:
        """Append complete lines. `is_last` ends `origin`."""
        batch = self._latest_by_origin.get(origin)
        # A batch spans at most one clock second, so its arrival time holds however long it waits.
        if not batch or batch.size >= BATCH_BYTES or int(batch.arrival_time) != int(time.time()):
            batch = self._latest_by_origin[origin] = self._enqueue(_PendingBatch(origin))
        batch.chunks.append(lines)
        batch.is_last = is_last
        self._add_size(batch, len(lines))

    def put_decoded(self, data: Records | Samples, size: int) -> None:
        self._add_size(self._enqueue(_PendingBatch(decoded=data)), size)

    def create_commit_future(self, origin: str | None = None) -> asyncio.Future[bool]:
        """Return a future of whether the latest batch, of `origin` if given, was committed.

        The future is cancelled if the daemon rejects the batch, and so keeps none of its data.
        """
        batch = self._queue[-1] if origin is None else self._latest_by_origin[origin]
        batch.commit_futures.append(asyncio.get_running_loop().create_future())
        self._add_size(batch, _OVERHEAD_BYTES)
        self.flush()
        return batch.commit_futures[-1]

    def record_drop(self, reason: str, count: int = 1) -> None:
        if count:
            self._dropped[reason] += count
            self._data_added.set()

    def flush(self) -> None:
        """Yield the pending batches without waiting for the next tick."""
        self._flush_requested.set()

    def close(self) -> None:
        self._is_closed = True
        self._data_added.set()
        self.flush()

    def count_unread(self) -> int:
        """Count the lines, records and samples that have not been yielded."""
        line_count = sum(b"".join(batch.chunks).count(b"\n") for batch in self._queue)
        return line_count + sum(len(batch.decoded or ()) for batch in self._queue)

    async def iter_batches(self) -> AsyncIterator[Batch]:
        """Yield batches until closed. One that opens or ends an origin lists the open origins."""
        open_origins: set[str] = set()
        while not self._is_closed or self._queue or self._dropped:
            await self._wait_for_flush()
            if not self._queue and self._dropped:
                yield Batch(dropped=self._pop_dropped())
            for _ in range(len(self._queue)):
                pending, open_count = self._queue.popleft(), len(open_origins)
                if self._latest_by_origin.get(pending.origin) is pending:
                    del self._latest_by_origin[pending.origin]
                if pending.is_last:
                    open_origins.discard(pending.origin)
                elif pending.origin:
                    open_origins.add(pending.origin)
                position = None if len(open_origins) == open_count else list(open_origins)
                try:
                    yield self._build_batch(pending, position)
                finally:
                    self._size -= pending.size
                    self._space_freed.set()

    async def _wait_for_flush(self) -> None:
        """Wait for data, and then for the next tick or a call of `flush`."""
        if not (self._queue or self._dropped):
            self._data_added.clear()
            await self._data_added.wait()
        timeout = 0 if self._is_closed else -time.time() % (1 / TICKS_PER_SECOND)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._flush_requested.wait()
        self._flush_requested.clear()

    def _build_batch(self, pending: _PendingBatch, position: list[str] | None) -> Batch:
        text, futures = self._sanitizer.feed(b"".join(pending.chunks)), pending.commit_futures
        lines = Lines(text, pending.origin, written=pending.arrival_time)
        is_behind = self._queue and self._queue[0].arrival_time < time.time() - 1
        return Batch(
            lines if text else pending.decoded or (),
            position,
            backlog=[self._queue[0].origin] if is_behind else (),
            ended=[pending.origin] if pending.is_last else (),
            dropped=self._pop_dropped(),
            on_commit=functools.partial(_resolve_futures, futures) if futures else None,
            on_reject=functools.partial(_cancel_futures, futures) if futures else None,
        )

    def _enqueue(self, batch: _PendingBatch) -> _PendingBatch:
        self._queue.append(batch)
        self._add_size(batch, _OVERHEAD_BYTES)
        self._data_added.set()
        return batch

    def _add_size(self, batch: _PendingBatch, size: int) -> None:
        batch.size += size
        self._size += size
        if batch.size >= BATCH_BYTES or self.is_full:
            self.flush()

    def _pop_dropped(self) -> Counter[str]:
        dropped, self._dropped = self._dropped, Counter()
        return dropped


def _cancel_futures(futures: list[asyncio.Future[bool]]) -> None:
    for future in futures:
        future.cancel()


def _resolve_futures(futures: list[asyncio.Future[bool]], is_committed: bool) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(is_committed)
