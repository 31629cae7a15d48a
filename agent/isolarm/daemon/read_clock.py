"""Estimates the wall time up to which a source's input has been read.

The estimate advances only on evidence from the source: the timestamps that it delivers, and the
time spent waiting for it. Time spent waiting for the engine is no evidence, so a stall of the
engine cannot close a window whose data is still unread.
"""

import math

DRAINED_SECONDS = 1.0
"""A source that yields no data during this much waiting had none when the waiting began."""
MAX_ADVANCE_SECONDS = 1.5
"""The limit for one update, as a longer wait may mean that the whole process was paused."""
CATCH_UP_RATE = 2.0
"""The seconds credited for each second of waiting, so that brief engine calls add up to no lag."""


class ReadClock:
    """All arguments named `now` are wall times."""

    def __init__(self) -> None:
        self._read_until = -math.inf
        self._waiting_since: float | None = None
        self._empty_since = math.inf
        self._empty_seconds = 0.0
        """The time spent waiting since `_empty_since`, in which no data has arrived."""

    @property
    def is_waiting(self) -> bool:
        return self._waiting_since is not None

    def start_wait(self, now: float) -> None:
        """Record that the next batch has been requested."""
        self._waiting_since, self._empty_since = now, min(self._empty_since, now)

    def end_wait(self, now: float, *, has_data: bool) -> None:
        self.update(now)
        self._waiting_since = None
        if has_data:
            self._empty_since, self._empty_seconds = math.inf, 0.0

    def record_event_time(self, event_time: float, now: float) -> None:
        """Record the latest timestamp among the data that the engine has ingested."""
        self._read_until = min(max(self._read_until, event_time), now)

    def update(self, now: float) -> float | None:
        """Return the time up to which all input has been read, or None if that is unknown."""
        if self._waiting_since is not None:
            waited, self._waiting_since = max(now - self._waiting_since, 0.0), now
            self._read_until += min(CATCH_UP_RATE * waited, MAX_ADVANCE_SECONDS)
            self._empty_seconds += min(waited, MAX_ADVANCE_SECONDS)
            if self._empty_seconds >= DRAINED_SECONDS:
                self._read_until = max(self._read_until, self._empty_since + self._empty_seconds)
                self._empty_since, self._empty_seconds = now, 0.0
        self._read_until = min(self._read_until, now)
        return None if math.isinf(self._read_until) else self._read_until
