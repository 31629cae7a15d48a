"""Scrapes each target once per window."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from zoneinfo import ZoneInfo

import numpy as np
from yarl import URL

from isolarm.api import Batch, Lines, ParserContext, Samples, Series
from isolarm.toolkit.samples import concatenate_samples
from isolarm.toolkit.textio import LineSplitter
from isolarm_plugins.parsers.prometheus import Prometheus
from isolarm_plugins.sources.prometheus.client import Client, RequestError, format_host

MAX_SCRAPE_LINES = 2_000_000
MAX_SCRAPE_TIMEOUT_SECONDS = 10.0
_ACCEPT = "text/plain;version=0.0.4,application/openmetrics-text;version=1.0.0;q=0.5,*/*;q=0.1"


class _Target:
    def __init__(self, url: URL, instance: str) -> None:
        self.error: str | None = None
        self._instance, labels = instance, (("instance", instance),)
        self._url = url.with_path("/metrics", keep_query=True) if url.path == "/" else url
        self._up_series = Series("up", labels, direction="down")
        self._parser = Prometheus(Prometheus.Options(), ParserContext(ZoneInfo("UTC")), labels)

    async def scrape(self, client: Client, timestamp: float, timeout: float) -> Samples:
        """Return the target's samples and `up`, all at `timestamp`, and update `error`."""
        try:
            status, body = await client.get(self._url, timeout, Accept=_ACCEPT)
            if status != 200:
                raise RequestError.from_status(status)
            samples, self.error = await asyncio.to_thread(self._parse_body, body), None
        except RequestError as error:
            samples, self.error = Samples.of([]), f"{self._instance} {error}"
        # The target's own timestamps are ignored: they could give a window no sample, or two.
        return Samples(
            [*samples.catalog, self._up_series],
            np.append(samples.series, len(samples.catalog)),
            np.full(len(samples) + 1, timestamp),
            np.append(samples.values, not self.error),
            skipped=samples.skipped,
        )

    def _parse_body(self, body: bytes) -> Samples:
        if body.count(b"\n") > MAX_SCRAPE_LINES:
            raise RequestError(f"returned more than {MAX_SCRAPE_LINES:,} lines")
        splitter = LineSplitter()
        samples = self._parser.read(Lines(splitter.feed(body) + splitter.finish()))
        if samples.skipped and not len(samples):
            raise RequestError("did not return the Prometheus text format")
        return samples


def _make_instance_names(urls: Sequence[URL]) -> list[str]:
    """Return `host:port` for each URL. Append the path, and then a number, to duplicate names."""
    names = [format_host(url) for url in urls]
    for suffixes in ([url.path for url in urls], [f"#{i + 1}" for i in range(len(urls))]):
        counts = Counter(names)
        names = [name + suffixes[i] if counts[name] > 1 else name for i, name in enumerate(names)]
    return names


async def scrape_targets(client: Client, urls: Sequence[URL], step: float) -> AsyncGenerator[Batch]:
    targets = list(map(_Target, urls, _make_instance_names(urls)))
    # Scrape as late in each window as still lets a slow response arrive before the window closes.
    lead_time = min(step / 2, MAX_SCRAPE_TIMEOUT_SECONDS)
    timeout = max(lead_time, 1)
    yield Batch()
    while True:
        timestamp = ((time.time() + lead_time + step / 100) // step + 1) * step - lead_time
        await asyncio.sleep(timestamp - time.time())
        if abs(time.time() - timestamp) > lead_time:  # after a suspend or a clock step
            continue
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(t.scrape(client, timestamp, timeout)) for t in targets]
        errors = [target.error for target in targets if target.error]
        suffix = f" (and {len(errors) - 1} more targets failed)" if len(errors) > 1 else ""
        samples = concatenate_samples([task.result() for task in tasks])
        yield Batch(samples, error=errors[0] + suffix if errors else None)
