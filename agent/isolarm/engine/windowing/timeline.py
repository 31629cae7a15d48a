"""Validates the timestamps of a source's data, adds it to windows, and closes those windows."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from isolarm.api import Floats, Records
from isolarm.engine.ingest.ingestor import ParsedBatch
from isolarm.engine.logs.metric_extractor import MetricExtractor
from isolarm.engine.settings import SourceSettings
from isolarm.engine.windowing.clock import WATERMARK_MARGIN_SECONDS, EventClock
from isolarm.engine.windowing.table_builder import ClosedWindows, Interval
from isolarm.engine.windowing.windower import Windower
from isolarm.state import Record, State

MAX_DOWNTIMES = 64
MAX_RECEIVE_DELAY_SECONDS = 60.0
"""`Lines.written` is ignored if it is older than this, and precedes the previous tick too."""


class Timeline:
    def __init__(
        self, settings: SourceSettings, step: float, state: State, skipped: Counter[str]
    ) -> None:
        self.step = step
        self._skipped = skipped
        self.clock = EventClock(step, settings.lateness, state.get_child("clock"))
        by, log_state = settings.by or (), state.get_child("logs")
        self.metric_extractor = MetricExtractor(settings.measure, by, step, log_state)
        self.windower = Windower(settings, step, state.get_child("windows"), skipped)
        self._closed_until = Record(state, "until", float, -math.inf)
        self._downtimes: Record[list[Interval]] = Record(state, "downtimes", list[Interval], [])

    @property
    def closed_until(self) -> float:
        """The end of the last closed window."""
        return self._closed_until.value

    @property
    def downtimes(self) -> list[Interval]:
        return self._downtimes.value

    def add(self, batch: ParsedBatch, now: float, read_until: float) -> Iterator[bool]:
        """Add `batch`, which arrived after `read_until`, and yield wherever event time jumps back.

        At each yield, the caller must close the open windows and pass the value to `rewind`.
        """
        origin = batch.origin
        # A listener records the receive time, which is before `now` if the engine was busy.
        received_at = batch.written or now
        earliest = min(read_until - WATERMARK_MARGIN_SECONDS, now - MAX_RECEIVE_DELAY_SECONDS)
        if not max(self.closed_until, earliest) <= received_at <= now:
            received_at = now
        if self.clock.is_watermark_refuted(batch.parsed.times, now, self.closed_until):
            self.record_downtime(now, now)  # The current window is incomplete.
            yield True
        times = self.clock.fill_missing(origin, batch.parsed.times, received_at, self.closed_until)
        times, start = times.copy(), 0
        while start < len(times):
            scan = self.clock.scan(origin, times[start:], now, self.closed_until)
            if not math.isnan(scan.refuted_time):
                self.discard(scan.refuted_time)
            self._add_range(batch, times, start, start + scan.stop)
            if scan.is_rewound and self.clock.is_leading(origin):
                yield False
            start += scan.stop

    def close(self, watermark: float) -> ClosedWindows | None:
        """Close every window that ends at or before `watermark`."""
        if math.isinf(watermark):
            return None
        end = watermark // self.step * self.step
        if end > self.closed_until:
            self._closed_until.save(end)
        return self.windower.close(watermark, self.downtimes)

    def discard(self, time: float) -> None:
        """Drop the window that contains the invalid timestamp `time`."""
        self.windower.discard(time)
        self._skipped["bad_time"] += 1

    def rewind(self, *, remove_origins: bool = False) -> None:
        self.clock.rewind(remove_origins=remove_origins)
        self.windower.rewind()
        self._closed_until.save(-math.inf)

    def truncate_downtimes(self, now: float) -> None:
        """Remove the downtime after `now`, which a wall clock that was ahead has recorded."""
        self._downtimes.save(
            [(start, min(end, now)) for start, end in self.downtimes if start < now]
        )

    def record_downtime(self, start: float, end: float) -> None:
        self._downtimes.save([*self.downtimes, (start, end)][-MAX_DOWNTIMES:])

    def compute_cutoff(self, seconds: float) -> float:
        """Return `closed_until` minus `seconds`, extended by any downtime in that interval."""
        cutoff = self.closed_until - seconds
        for start, end in reversed(self.downtimes):
            if end > cutoff and start < self.closed_until:
                cutoff -= min(end, self.closed_until) - start
        return cutoff

    def _add_range(self, batch: ParsedBatch, times: Floats, start: int, stop: int) -> None:
        """Add the items `start:stop` of `batch`. The others get NaN times, which excludes them."""
        is_bad = np.isnan(times[start:stop])
        if is_bad.any():
            # The samples of one table row are adjacent, so each run counts once.
            self._skipped["bad_time"] += int(np.count_nonzero(is_bad & ~np.r_[False, is_bad[:-1]]))
        if stop - start < len(times):
            times = np.pad(times[start:stop], (start, len(times) - stop), constant_values=np.nan)
        parsed = replace(batch.parsed, times=times)
        if isinstance(parsed, Records):
            parsed = self.metric_extractor.extract_samples(parsed, batch.labels)
            self._skipped.update(parsed.skipped)
        # A log stream is never split: it has few metrics, and its labels key its explanations.
        self.windower.add(parsed, split_full_streams=not isinstance(batch.parsed, Records))
