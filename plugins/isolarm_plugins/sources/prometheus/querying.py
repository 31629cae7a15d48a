"""Runs PromQL queries through `query_range`: history in pages, and then each new window."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Mapping

import msgspec
import numpy as np
from yarl import URL

from isolarm.api import Batch, InputError, Samples, Series
from isolarm.toolkit.samples import concatenate_samples
from isolarm.util.backoff import compute_backoff
from isolarm.util.masking import mask_secrets
from isolarm_plugins.parsers._metrics import build_labels
from isolarm_plugins.sources.prometheus.client import Client, RequestError, format_host

QUERY_TIMEOUT_SECONDS = 60.0
MAX_PAGE_STEPS = 10_000
"""Prometheus rejects a range of more than 11,000 steps."""
_TARGET_PAGE_SAMPLES = 300_000
_INITIAL_PAGE_STEPS = 200
_MAX_INGEST_DELAY_SECONDS = 5.0
"""How long Prometheus is given to store a scrape before that time is queried."""
_MAX_RETRY_SECONDS = 30.0
_PROBE_QUERY = "vector(1)"
"""Succeeds whenever the server is available, which distinguishes a failing step from an outage."""
_FAILED_RUN_DIVISOR = 16
"""After N consecutive failed steps, up to N / 16 more are skipped if the last of them fails too.

This bounds the requests for a query that fails over its whole history.
"""


class _RangeVector(msgspec.Struct):
    metric: dict[str, str]
    values: msgspec.Raw = msgspec.Raw(b"[]")
    histograms: list[msgspec.Raw] = []


class _Matrix(msgspec.Struct):
    result: list[_RangeVector] = []


class _QueryResponse(msgspec.Struct):
    status: str
    data: _Matrix | None = None
    error: str = ""


class _RejectedQueryError(Exception):
    """The query is invalid for any range, so the other queries continue without it."""


class _FailedStepsError(Exception):
    """The query fails on the data of these steps, which are skipped."""


class Querier:
    """`first` and `last` count steps since 1970, so every result falls on a window's start."""

    def __init__(self, client: Client, url: URL, queries: Mapping[str, str], step: float) -> None:
        self._client, self._queries, self._step = client, queries, step
        self._host = format_host(url)
        self._url = (url / "api/v1/query_range").with_query(url.query)
        self._page_steps = _INITIAL_PAGE_STEPS
        self._failed_run_lengths: Counter[str] = Counter()
        """For each query, the number of consecutive steps on which it has just failed."""
        self._invalid_queries: set[str] = set()
        self._successful_queries: set[str] = set()
        self._ingest_delay = min(step / 2, _MAX_INGEST_DELAY_SECONDS)

    async def read_live(self, position: float | None, backfill: float) -> AsyncGenerator[Batch]:
        """Yield every step after the time `position`, but none older than `backfill` seconds."""
        first, retry_index = self._get_latest_step(backfill), 0
        if position is not None:
            first = max(first, int(position / self._step + 1e-3) + 1)
        while True:
            try:
                async for batch in self._iter_pages(first):
                    first, retry_index = round(batch.position / self._step) + 1, 0
                    yield batch
                delay = min(first * self._step + self._ingest_delay - time.time(), self._step)
            except RequestError as error:
                # A backlog keeps the windows open until the server is available again.
                yield Batch(backlog=[""], error=f"{self._host} {error}")
                delay = compute_backoff(retry_index, maximum=_MAX_RETRY_SECONDS)
                retry_index += 1
            await asyncio.sleep(delay)

    async def read_history(self, backfill: float) -> AsyncGenerator[Batch]:
        """Yield the last `backfill` seconds. Raise InputError if a query cannot be run at all."""
        try:
            async for batch in self._iter_pages(self._get_latest_step(backfill)):
                has_failed = not batch.backlog and self._queries.keys() - self._successful_queries
                if self._invalid_queries or has_failed:
                    raise InputError(batch.error)
                yield batch
        except RequestError as error:
            raise InputError(f"{self._host} {error}") from None

    def _get_latest_step(self, lookback: float = 0.0) -> int:
        """Return the last step that can be queried, minus the full steps in `lookback` seconds."""
        return int((time.time() - self._ingest_delay) // self._step) - int(lookback // self._step)

    async def _iter_pages(self, first: int) -> AsyncGenerator[Batch]:
        """Yield the steps from `first` to the latest, adapting the page size to the responses."""
        initial = first
        while first <= (latest := self._get_latest_step()):
            last = min(first + self._page_steps - 1, latest)
            step_count = last - first + 1
            try:
                samples, query_errors = await self._fetch_page(first, last)
            except RequestError as error:
                if not error.depends_on_range or step_count == 1:
                    raise
                self._page_steps = max(step_count // 4, 1)
                continue
            target_steps = _TARGET_PAGE_SAMPLES * step_count // max(len(samples), 1)
            self._page_steps = max(min(target_steps, 2 * self._page_steps, MAX_PAGE_STEPS), 1)
            backlog = [""] if last < latest else []
            progress = (last - initial + 1) / (latest - initial + 1)
            yield Batch(samples, last * self._step, backlog, error=query_errors, progress=progress)
            if last == latest:
                return
            first = last + 1

    async def _fetch_page(self, first: int, last: int) -> tuple[Samples, str | None]:
        """Return the samples of all queries in time order, and the errors of failed queries."""
        parts, errors, failed_names = [], [], []
        self._invalid_queries.clear()
        for name in self._queries:
            try:
                parts.append(await self._fetch_steps(name, first, last))
                self._successful_queries.add(name)
            except (_RejectedQueryError, _FailedStepsError) as error:
                errors.append(f"the query {name} failed: {error}")
                failed_names.append(name)
                if isinstance(error, _RejectedQueryError):
                    self._invalid_queries.add(name)
        if len(self._invalid_queries) == len(self._queries):
            raise RequestError(f"reports that {errors[0]}")
        step_count, run_lengths = last - first + 1, self._failed_run_lengths
        self._failed_run_lengths = Counter({n: run_lengths[n] + step_count for n in failed_names})
        samples = concatenate_samples(parts)
        order = np.argsort(samples.times, kind="stable")
        columns = samples.series[order], samples.times[order], samples.values[order]
        skipped = Counter(samples.skipped) + Counter(failed_steps=step_count * len(failed_names))
        return Samples(samples.catalog, *columns, skipped=skipped), "; ".join(errors) or None

    async def _fetch_steps(self, name: str, first: int, last: int) -> Samples:
        """Run the query `name`. A RequestError means that the page must be split or retried."""
        query = self._queries[name]
        try:
            return await self._run_query(name, query, first, last)
        except RequestError as error:
            max_skipped = max(self._failed_run_lengths[name] // _FAILED_RUN_DIVISOR, 1)
            if not error.depends_on_range or last - first + 1 > max_skipped:
                raise
            page_error = error
        # Skip nothing during an outage, or after a transient error.
        await self._run_query(name, _PROBE_QUERY, last, last)
        try:
            samples = await self._run_query(name, query, last, last)
        except RequestError as error:
            if not error.depends_on_range:
                raise
            raise _FailedStepsError(f"{self._host} {error}") from None
        if first < last:
            raise page_error
        return samples

    async def _run_query(self, name: str, query: str, first: int, last: int) -> Samples:
        start, end = (f"{index * self._step:.3f}" for index in (first, last))
        url = self._url.update_query(query=query, start=start, end=end, step=f"{self._step:.3f}")
        status, body = await self._client.get(url, QUERY_TIMEOUT_SECONDS)
        try:
            response = msgspec.json.decode(body, type=_QueryResponse)
            if status == 200 and response.data:
                return await asyncio.to_thread(self._convert_matrix, name, query, response.data)
        except ValueError:
            if status != 200:
                raise RequestError.from_status(status) from None
            raise RequestError("did not return a Prometheus query response") from None
        message = mask_secrets(" ".join(response.error.split())[:4096])[:300]  # may quote labels
        is_too_large = "too many samples" in message or "timed out" in message
        if status == 400 and not is_too_large:
            raise _RejectedQueryError(message)
        status_error = RequestError.from_status(status)
        depends_on_range = is_too_large or status_error.depends_on_range
        raise RequestError(f"{status_error}: {message}", depends_on_range=depends_on_range)

    def _convert_matrix(self, name: str, query: str, matrix: _Matrix) -> Samples:
        parts = []
        for vector in matrix.result:
            if not (text := bytes(vector.values).translate(None, b'[]" \n')):
                continue
            times, values = np.array(text.split(b","), np.float64).reshape(-1, 2).T
            # Only a query that selects by `__name__` can return series that differ in nothing else.
            metric_name = vector.metric.pop("__name__", "")
            series = Series(
                f"{name}.{metric_name}" if metric_name and "__name__" in query else name,
                build_labels(vector.metric.items()),
                "counter" if metric_name.endswith("_total") else "gauge",
            )
            # Offset by 1e-4 steps, so that rounding cannot move a time into the previous window.
            times = (np.round(times / self._step) + 1e-4) * self._step
            parts.append(Samples([series], np.zeros(len(times), np.int64), times, values))
        samples = concatenate_samples(parts)
        samples.skipped = +Counter(native_histogram=sum(len(v.histograms) for v in matrix.result))
        return samples
