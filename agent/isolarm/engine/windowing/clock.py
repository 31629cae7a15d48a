"""Tracks the event time of a source, and computes the watermark up to which windows may close."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from isolarm.api import Floats
from isolarm.state import Record, SavedDict, State
from isolarm.util.jit import kernel

WATERMARK_MARGIN_SECONDS = 2.0
"""How far the watermark trails the wall clock when no out-of-order record has been seen."""
IDLE_FLUSH_SECONDS = 3.0
"""A source that is idle for this long is assumed to have delivered all its data."""
IDLE_ADVANCE_SECONDS = 60.0
"""After this idle time, the watermark advances even if event time does not track the wall clock."""

_DISORDER_PERIOD_SECONDS = 600.0
_DISORDER_PERIOD_COUNT = 72
_MAX_FORWARD_JUMP_SECONDS = 86400.0
_MAX_BACKWARD_JUMP_SECONDS = 400 * 86400.0
_REWIND_RECORD_COUNT = 10
_MIN_AHEAD_RECORD_COUNT, _MIN_AHEAD_SECONDS = 10, 12.0
"""The watermark passes the wall clock only after a run of future timestamps with this count and
span. The span exceeds the common metric interval of 10 s, to let an on-time writer interrupt it."""
_ON_TIME_SECONDS = 60.0
"""A record is on time if its timestamp is at most this old, and is not in the future."""

_MAX_TIME, _SUSPECT_TIME, _LAST_TIME, _BEHIND_COUNT, _IS_DESCENDING = range(5)
"""The elements of an origin's clock array.

_MAX_TIME:      the greatest trusted timestamp.
_SUSPECT_TIME:  a timestamp far ahead of it, until a second record confirms or refutes it.
_LAST_TIME:     the timestamp of the last record.
_BEHIND_COUNT:  the length of the current run of ascending timestamps far behind _MAX_TIME.
_IS_DESCENDING: whether the origin lists its newest record first.
"""


class ScanResult(NamedTuple):
    stop: int
    """The number of timestamps consumed. After a rewind, the rest must be scanned again."""
    is_rewound: bool
    refuted_time: float
    """A suspect timestamp from an earlier batch that this batch refutes, or NaN."""


class _ClockState(Struct, array_like=True):
    """The stored state of a source's clock, over all its origins."""

    max_event_time: float = -math.inf
    is_realtime: bool = False
    """Whether `max_event_time` was near the wall clock when its record arrived."""
    max_disorder: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The greatest out-of-order delay in each recent period that had data, oldest first."""
    period: int = 0


class EventClock:
    def __init__(self, step: float, lateness: float, state: State) -> None:
        self._lateness = lateness
        self._jump_threshold = lateness + 3 * step
        self._origins = SavedDict(state.get_child("origins"), str, Floats)
        self._record = Record(state, "clock", _ClockState, _ClockState())
        self._summary = self._record.value
        self._last_tick = math.nan
        self._skewed_until = -math.inf
        """Until this time, some writer is assumed to be on time while others may run ahead."""
        self._ahead_count, self._ahead_start, self._ahead_end = 0, 0.0, 0.0
        """The count, first and last of the future timestamps since the last one that was not."""
        self._ahead_seen_at = -math.inf
        self.latest_time = -math.inf
        """The latest timestamp that has been read and that was not in the future."""

    @property
    def max_event_time(self) -> float:
        return self._summary.max_event_time

    def fill_missing(self, origin: str, times: Floats, now: float, closed_until: float) -> Floats:
        """Replace each NaN in `times` with the preceding timestamp, or else the arrival time."""
        is_present = ~np.isnan(times)
        if is_present.all():
            return times
        previous = self._origins[origin][_LAST_TIME] if origin in self._origins else math.nan
        if is_present.any() and not previous >= closed_until:
            previous = times[is_present][0]
        elif self._summary.is_realtime or math.isinf(self.max_event_time):
            previous = previous if is_present.any() else now
        elif not previous >= closed_until:
            previous = max(closed_until, self.max_event_time)
        last_present = np.maximum.accumulate(np.where(is_present, np.arange(len(times)), -1))
        return np.where(last_present < 0, previous, times[last_present])

    def scan(self, origin: str, times: Floats, now: float, closed_until: float) -> ScanResult:
        """Advance the clock of `origin`, and replace the outliers in `times` with NaN."""
        threshold = self._jump_threshold
        if origin not in self._origins:
            is_descending = times[0] - times[-1] > threshold
            self._origins[origin] = np.array([math.nan, math.nan, math.nan, 0.0, is_descending])
        clock = self._origins[origin]
        self._origins.mark_changed(origin)
        # Near the wall clock, a run of old records comes from one faulty sender: do not rewind.
        can_rewind = not (
            abs(now - clock[_MAX_TIME]) <= threshold
            or (closed_until <= now and self._has_on_time_writer(now))
            or now - threshold <= closed_until <= min(now, times.min())
        )
        stop, is_rewound, refuted_time, disorder = _scan_times(
            times, clock, now, threshold, self._lateness, can_rewind
        )
        if self._summary.is_realtime:
            delays = self._last_tick - WATERMARK_MARGIN_SECONDS - times[:stop]
            disorder = np.max(delays, where=delays <= self._lateness, initial=disorder)
        self._track_future_times(times[:stop], now, closed_until)
        self._advance(clock[_MAX_TIME], now)
        self._summary.max_disorder[-1] = max(self._summary.max_disorder[-1], float(disorder))
        self._record.mark_changed()
        return ScanResult(stop, is_rewound, refuted_time)

    def is_watermark_refuted(self, times: Floats, now: float, closed_until: float) -> bool:
        """Return whether `times` are on time, after a writer that has stopped led to the future."""
        if min(closed_until - now, now - self._ahead_seen_at) <= _ON_TIME_SECONDS:
            return False
        first_time = times[0] if len(times) else math.nan
        return bool(now - _ON_TIME_SECONDS <= first_time <= now + WATERMARK_MARGIN_SECONDS)

    def get_last_time(self, origin: str) -> float:
        """Return the timestamp of the last record of `origin`, or -inf if it has none."""
        clock = self._origins.get(origin)
        return -math.inf if clock is None else float(np.fmax(clock[_LAST_TIME], -math.inf))

    def is_leading(self, origin: str) -> bool:
        """Return whether no other origin is far ahead of `origin`."""
        limit = self._origins[origin][_LAST_TIME] + self._jump_threshold
        others = (clock for name, clock in self._origins.items() if name != origin)
        return not any(clock[_MAX_TIME] > limit for clock in others)

    def rewind(self, *, remove_origins: bool = False) -> None:
        if remove_origins:
            self._origins.clear()
        self._summary.max_event_time = self._skewed_until = self.latest_time = -math.inf
        self._last_tick, self._ahead_count = math.nan, 0
        self._record.mark_changed()

    def remove_origin(self, origin: str) -> None:
        self._origins.pop(origin, None)

    def resolve_suspect_times(self, now: float) -> list[float]:
        """Accept the plausible suspect timestamps of an idle source, and return the others."""
        implausible = []
        for origin, clock in self._origins.items():
            suspect, max_time = clock[_SUSPECT_TIME], clock[_MAX_TIME]
            if math.isnan(suspect):
                continue
            is_far_ahead = suspect > max_time + _MAX_FORWARD_JUMP_SECONDS
            if is_far_ahead and suspect > min(now, max_time + _MAX_BACKWARD_JUMP_SECONDS):
                implausible.append(float(suspect))
            elif suspect <= now or math.isnan(max_time):
                clock[_MAX_TIME] = suspect
                self._advance(suspect, now)
            else:
                continue
            clock[_SUSPECT_TIME] = math.nan
            self._origins.mark_changed(origin)
        return implausible

    def compute_backlog_watermark(self, backlog: Collection[str], now: float) -> float:
        """Return the watermark while the origins in `backlog` have unread data."""
        self._last_tick = math.nan
        has_skew = self._has_skew(now)
        watermark = now if has_skew else math.inf
        for clock in map(self._origins.get, backlog):
            if clock is None or clock[_IS_DESCENDING] or math.isnan(clock[_MAX_TIME]):
                return -math.inf
            watermark = min(watermark, float(clock[_LAST_TIME if has_skew else _MAX_TIME]))
        return watermark - self._lateness

    def compute_live_watermark(self, now: float, last_data_at: float, *, is_idle: bool) -> float:
        """Return the watermark of a source that has delivered all its data up to `now`.

        `is_idle` means that the source has had no data for `IDLE_FLUSH_SECONDS`.
        """
        # While a source reads old data, `now` trails the wall clock and may precede that data.
        allowance, has_skew = self._compute_allowance(), self._has_skew(max(now, last_data_at))
        if has_skew and not self._summary.is_realtime:
            # The future timestamp must not count as old data once the wall clock has passed it.
            self._summary.is_realtime = True
            self._record.mark_changed()
        if self._summary.is_realtime:
            self._last_tick = now
            event_time = now if has_skew else max(now, self.max_event_time)
            return event_time - WATERMARK_MARGIN_SECONDS - allowance
        if not is_idle:
            return self.max_event_time - self._lateness
        return self.max_event_time - allowance + max(0.0, now - last_data_at - IDLE_ADVANCE_SECONDS)

    def record_hold(self, seconds: float) -> None:
        """Record that the last watermark was held back by `seconds`, which is no writer's delay."""
        self._last_tick -= seconds

    def _compute_allowance(self) -> float:
        """Return the expected out-of-order delay: a recent one, or one seen in two periods."""
        delays = self._summary.max_disorder
        return min(max(*delays[-2:], sorted(delays)[-2]) * 1.25, self._lateness)

    def _track_future_times(self, times: Floats, now: float, closed_until: float) -> None:
        """Update `latest_time`, the run of future timestamps and `_skewed_until`."""
        limit = now + WATERMARK_MARGIN_SECONDS
        past_indices = np.flatnonzero(times <= limit)
        run = times
        if len(past_indices):
            self.latest_time = max(self.latest_time, float(times[past_indices].max()))
            self._ahead_count, run = 0, times[past_indices[-1] + 1 :]
        if len(run := run[run > limit]):
            self._ahead_start = self._ahead_start if self._ahead_count else float(run[0])
            self._ahead_count += len(run)
            self._ahead_end = float(run[-1])
        if np.any(times > limit):
            self._ahead_seen_at = now
        if self._is_clock_ahead():
            self.latest_time = now
        on_time = past_indices[times[past_indices] >= now - _ON_TIME_SECONDS]
        # An on-time record after a future one implies two writers.
        if len(on_time) and closed_until <= now:
            max_time = np.fmax.reduce(times[: on_time[-1]], initial=self.max_event_time)
            self._skewed_until = now + self._lateness if max_time > limit else self._skewed_until

    def _is_clock_ahead(self) -> bool:
        """Return whether the latest records show a fast clock, and not just a few bad times."""
        span = self._ahead_end - self._ahead_start
        return self._ahead_count >= _MIN_AHEAD_RECORD_COUNT and span >= _MIN_AHEAD_SECONDS

    def _has_on_time_writer(self, now: float) -> bool:
        """Return whether some timestamps are in the future while recent others were on time."""
        if self.max_event_time <= now + WATERMARK_MARGIN_SECONDS:
            return False
        return now < self._skewed_until or any(
            -WATERMARK_MARGIN_SECONDS <= now - clock[_LAST_TIME] <= self._lateness
            for clock in self._origins.values()
        )

    def _has_skew(self, now: float) -> bool:
        """Return whether `max_event_time` is in the future, and must not be followed there."""
        is_future = self.max_event_time > now + WATERMARK_MARGIN_SECONDS
        return is_future and (not self._is_clock_ahead() or self._has_on_time_writer(now))

    def _advance(self, time: float, now: float) -> None:
        summary = self._summary
        if time > summary.max_event_time:
            summary.max_event_time = float(time)
            summary.is_realtime = bool(abs(now - time) <= self._jump_threshold)
            if (period := int(time // _DISORDER_PERIOD_SECONDS)) != summary.period:
                delays = [*summary.max_disorder, 0.0][-_DISORDER_PERIOD_COUNT:]
                summary.period, summary.max_disorder = period, delays
            self._record.mark_changed()


@kernel
def _scan_times(
    times: Floats, clock: Floats, now: float, threshold: float, lateness: float, can_rewind: bool
) -> tuple[int, bool, float, float]:
    """Update `clock` and `times` in place. Return a `ScanResult`'s fields and the max disorder.

    A timestamp more than `threshold` seconds from the greatest trusted one is a jump.
    """
    max_time, suspect, previous = clock[_MAX_TIME], clock[_SUSPECT_TIME], clock[_LAST_TIME]
    behind_count, behind_start, suspect_start = clock[_BEHIND_COUNT], 0, -1
    is_ascending = not clock[_IS_DESCENDING]
    refuted_time, disorder = np.nan, 0.0
    stop, is_rewound = len(times), False
    is_too_old = np.empty(len(times), np.bool_)
    for index in range(len(times)):
        time = times[index]
        is_too_old[index] = time < max_time - _MAX_BACKWARD_JUMP_SECONDS and is_ascending
        if time == previous:
            continue
        if not math.isnan(suspect):
            lead = suspect - time
            is_bad_first = math.isnan(max_time) and -lead > _MAX_BACKWARD_JUMP_SECONDS
            if (lead > _MAX_FORWARD_JUMP_SECONDS and is_ascending) or is_bad_first:
                refuted_time = suspect if suspect_start < 0 else refuted_time
                for earlier_index in range(max(suspect_start, 0), index):
                    if times[earlier_index] == suspect:
                        times[earlier_index] = np.nan
            elif lead < threshold:
                max_time = suspect
            suspect = np.nan
        if time < max_time - threshold:
            if behind_count == 0 or time < previous:
                behind_count, behind_start = 0, index
            behind_count += 1
            if behind_count >= _REWIND_RECORD_COUNT and can_rewind:
                max_time = previous = np.nan
                stop, is_rewound, behind_count = behind_start, True, 0
                break
        else:
            behind_count = 0
            if time <= max_time + threshold or abs(time - now) <= threshold:
                if max_time - time <= lateness:
                    disorder = max(disorder, max_time - time)
                max_time = max_time if max_time > time else time
            else:
                suspect, suspect_start = time, index
        previous = time
    clock[_MAX_TIME], clock[_SUSPECT_TIME], clock[_LAST_TIME] = max_time, suspect, previous
    clock[_BEHIND_COUNT] = behind_count
    for index in range(stop):
        if is_too_old[index]:
            times[index] = np.nan
    return stop, is_rewound, refuted_time, disorder
