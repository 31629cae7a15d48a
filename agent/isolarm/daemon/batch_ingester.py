"""Passes one source's batches to the engine. A batch that fails is retried, and then narrowed."""

import asyncio
import itertools
import time
from functools import partial

from isolarm.api import Batch
from isolarm.daemon.bad_records import BadRecordSearch
from isolarm.daemon.executor import EngineExecutor
from isolarm.daemon.state import RETRIES_BEFORE_SKIPPING, DaemonState
from isolarm.util.backoff import compute_backoff

INITIAL_RETRY_SECONDS = 0.5
MAX_FAILED_PROBES = 64
"""The probes per retry while no record has passed, which suggests that none is the cause."""


class BatchIngester:
    def __init__(self, source: str, state: DaemonState, executor: EngineExecutor) -> None:
        self._source, self._state, self._executor = source, state, executor
        self._retry_count = 0
        """The retries since the engine last accepted any record."""
        self.error: str | None = None
        """Why the current batch has not been ingested yet."""

    async def ingest(self, batch: Batch, now: float) -> float:
        """Return the source's latest event time, once `batch` or its good records are ingested."""
        event_time = await self._attempt(batch, now, skip_failures=False)
        if event_time is None:
            event_time = await self._retry(batch)
        self.error = None
        return event_time

    async def _retry(self, batch: Batch) -> float:
        state, search = self._state, BadRecordSearch(batch)
        for retry_index in itertools.count():
            backoff = compute_backoff(self._retry_count, initial=INITIAL_RETRY_SECONDS)
            await asyncio.sleep(max(backoff, state.get_parser_backoff(self._source)))
            self._retry_count, now = self._retry_count + 1, time.time()
            is_last_resort = retry_index >= RETRIES_BEFORE_SKIPPING
            attempt = partial(self._attempt, now=now, skip_failures=is_last_resort)
            if (event_time := await attempt(batch)) is not None:
                break
            if has_hung := state.get_parser_backoff(self._source) > 0:
                search.reject_untested()  # Each probe would block the engine until its timeout.
            await self._run_probes(search, now)
            if search.bad_count and not search.good_count and batch.on_reject:
                batch.on_reject()
                batch = batch._replace(data=(), position=None, on_commit=None, on_reject=None)
                batch = batch._replace(dropped={**batch.dropped, "failed_batches": 1})
                search = BadRecordSearch(batch)
            elif search.is_done and (search.good_count or has_hung or is_last_resort):
                event_time = await attempt(search.build_result()) if search.bad_count else None
                if event_time is not None:
                    break
                search = BadRecordSearch(batch)
        assert event_time is not None
        return event_time

    async def _run_probes(self, search: BadRecordSearch, now: float) -> None:
        """Probe in separate calls of the engine, so that other sources are served in between."""
        for probe_count in itertools.count():
            if search.is_done or (probe_count >= MAX_FAILED_PROBES and not search.good_count):
                return
            probe = partial(self._state.probe_batch, self._source, search.build_probe(), now)
            search.record_result(has_passed=await self._executor.call(probe))

    async def _attempt(self, batch: Batch, now: float, *, skip_failures: bool) -> float | None:
        state, name = self._state, self._source
        ingest = partial(state.ingest, name, batch, now, skip_failures=skip_failures)
        event_time = await asyncio.shield(self._executor.call(ingest))
        if event_time is None:
            self.error = state.health[name].last_error
            return None
        if batch.data and not skip_failures:
            self._retry_count = 0
        if on_commit := batch.on_commit:
            self._executor.after_commit(lambda saved: on_commit(saved and state.is_saved(name)))
        return event_time
