"""Runs one source: passes its batches to the engine, and restarts it when it fails."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import partial
from typing import Any, cast

import structlog

from isolarm.api import Batch, InputError, Source
from isolarm.daemon.batch_ingester import BatchIngester
from isolarm.daemon.executor import EngineExecutor
from isolarm.daemon.read_clock import ReadClock
from isolarm.daemon.state import DaemonState
from isolarm.daemon.validation import ContractError, as_batch, describe_error, validate_batch
from isolarm.engine.settings import SourceSpec
from isolarm.registry import is_built_in
from isolarm.util.backoff import compute_backoff
from isolarm.util.durations import format_duration
from isolarm.util.threads import PluginThread

MAX_RESTART_DELAY = 60.0
MAX_OPEN_TIMEOUT = 20.0
DRAIN_TIMEOUT = 2.0
BUSY_DRAIN_TIMEOUT = 30.0
"""How long `stop` waits for a built-in source that is blocked on the engine."""
MIN_STALL_SECONDS = 3.0
"""A batch that waits this long for the engine is reported to the pipeline as a stall."""

_END_OF_INPUT = object()


class SourceRunner:
    def __init__(
        self, name: str, spec: SourceSpec, state: DaemonState, executor: EngineExecutor
    ) -> None:
        self.name, self.spec = name, spec
        self._state, self._executor = state, executor
        self._is_trusted = is_built_in(spec.plugin)
        self._source: Source | None = None
        """The plugin instance, once it has been opened."""
        self._thread = PluginThread(f"source {name}")
        self._task: asyncio.Task[None] | None = None
        self._is_stopping = False
        self._clock = ReadClock()
        self._log = structlog.get_logger().bind(source=name, type=spec.name)
        self._ingester = BatchIngester(name, state, executor)
        self._read_error: str | None = None
        """The error that stopped the source, until it works again."""
        self._batch_error: str | None = None

    @property
    def error(self) -> str | None:
        """The error that stands until the source's next batch, however long that takes."""
        return self._read_error or self._ingester.error or self._batch_error

    async def open(self) -> None:
        """Open the source, or raise `InputError` for a cause such as a port in use.

        Any other exception is a bug in the plugin: it is recorded, and retried after `start`.
        """
        try:
            await self._ensure_open()
        except (InputError, OSError) as error:
            message = f"the source {self.name} cannot start: {describe_error(error)}"
            raise InputError(message) from None
        except (Exception, SystemExit) as error:
            self._record_error(error)

    def start(self) -> None:
        self._task = asyncio.create_task(self._run_with_restarts())

    async def stop(self) -> None:
        self._is_stopping = True
        if self._source:
            await self._close(self._source)
        if self._task:
            # A source that does not override `close` cannot know that it should return.
            has_failed = self._read_error or self._ingester.error
            if self.spec.plugin.close is not Source.close and not has_failed:
                await self._drain(self._task)
            self._task.cancel()
            await asyncio.wait([self._task], timeout=DRAIN_TIMEOUT)
        self._thread.close()

    def get_delivered_until(self) -> float | None:
        """Return the time up to which the engine has received all the source's data."""
        return self._clock.update(time.time())

    async def _drain(self, task: asyncio.Task[None]) -> None:
        deadline = time.monotonic() + (BUSY_DRAIN_TIMEOUT if self._is_trusted else 0.0)
        await asyncio.wait([task], timeout=DRAIN_TIMEOUT)
        while not task.done() and not self._clock.is_waiting and time.monotonic() < deadline:
            await asyncio.wait([task], timeout=DRAIN_TIMEOUT)

    async def _ensure_open(self) -> Source:
        if self._source is None:
            source = self.spec.create()
            try:
                async with _limit_time("open", min(self.spec.options.hang_after, MAX_OPEN_TIMEOUT)):
                    await source.open()
            except BaseException:
                await self._close(source)
                raise
            self._source = source
        return self._source

    async def _close(self, source: Source) -> None:
        try:
            async with _limit_time("close", 2 * DRAIN_TIMEOUT):
                await source.close()
        except (Exception, SystemExit) as error:
            self._log.warning("close failed", error=describe_error(error))

    async def _run_with_restarts(self) -> None:
        retry_index = 0
        while not self._is_stopping:
            started_at = time.monotonic()
            try:
                await self._forward_batches()
                return
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if self._task and self._task.cancelling():
                    raise
                self._record_error(error)
            failed_at, self._clock = time.time(), ReadClock()
            if time.monotonic() - started_at > MAX_RESTART_DELAY:
                retry_index = 0
            report_error = partial(
                self._state.record_source_error, self.name, self.error or "", failed_at
            )
            await self._executor.call(report_error)
            await asyncio.sleep(compute_backoff(retry_index, maximum=MAX_RESTART_DELAY))
            retry_index += 1
            record_gap = partial(self._state.record_downtime, failed_at, time.time(), self.name)
            await self._executor.call(record_gap)

    def _record_error(self, error: BaseException) -> None:
        prefix = "" if self._is_trusted else f"the plugin {self.spec.name}: "
        self._read_error = prefix + describe_error(error)
        if not isinstance(error, InputError | OSError | ContractError):
            self._log.error("source crashed", exc_info=error)

    async def _forward_batches(self) -> None:
        source = await self._ensure_open()
        position = await self._executor.call(
            lambda: self._state.pipelines[self.name].position.value
        )
        is_async = inspect.isasyncgenfunction(source.read)
        if is_async and self._is_trusted:  # A healthy listener may have nothing to yield.
            self._read_error = None
        self._clock.start_wait(time.time())
        read_items = self._read_on_loop if is_async else self._read_on_thread
        async with contextlib.aclosing(read_items(source, position)) as items:
            async for item in items:
                batch = as_batch(item) if self._is_trusted else validate_batch(item)
                self._read_error, self._batch_error = None, batch.error
                self._clock.end_wait(time.time(), has_data=bool(batch.data))
                await self._ingest_batch(batch)
                self._clock.start_wait(time.time())
        if not self._is_stopping:
            raise ContractError("`read` returned, but must yield until the source is closed")

    async def _ingest_batch(self, batch: Batch) -> None:
        received_at, started = time.time(), time.monotonic()
        event_time = await self._ingester.ingest(batch, received_at)
        self._clock.record_event_time(event_time, received_at)
        if (seconds := time.monotonic() - started) >= MIN_STALL_SECONDS:
            end = received_at + seconds
            self._executor.post(partial(self._state.record_stall, self.name, received_at, end))

    async def _read_on_loop(self, source: Source, position: Any) -> AsyncGenerator[object]:
        timeout = None if self._is_trusted else self.spec.options.hang_after
        async with contextlib.aclosing(cast(AsyncGenerator[Batch], source.read(position))) as items:
            while True:
                async with _limit_time("read", timeout):
                    item = await anext(items, _END_OF_INPUT)
                if item is _END_OF_INPUT:
                    return
                yield item

    async def _read_on_thread(self, source: Source, position: Any) -> AsyncGenerator[object]:
        timeout = self.spec.options.hang_after
        async with _limit_time("read", timeout):
            items = await self._thread.call(lambda: source.read(position))
        read_next = partial(next, iter(cast(Iterator[Batch], items)), _END_OF_INPUT)
        while not self._is_stopping:
            async with _limit_time("read", timeout):
                item = await self._thread.call(read_next)
            if item is _END_OF_INPUT:
                return
            yield item


@contextlib.asynccontextmanager
async def _limit_time(method: str, seconds: float | None) -> AsyncIterator[None]:
    """Raise a `ContractError` that names `method` if the block takes longer than `seconds`."""
    try:
        async with asyncio.timeout(seconds) as timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
        raise ContractError(f"`{method}` timed out after {format_duration(seconds or 0)}") from None
