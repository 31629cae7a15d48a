"""The log of deploys and other changes."""

import bisect
import hashlib
from collections.abc import Mapping

from isolarm.api import ChangeEvent
from isolarm.state import SavedDict, State

MAX_EVENTS = 1000
LOOKBACK_SECONDS = 900.0
"""An event is named if it precedes a group by at most this long, or by two windows."""


class EventLog:
    def __init__(self, state: State) -> None:
        self._saved = SavedDict(state, str, ChangeEvent)
        self._events = sorted(self._saved.values(), key=_get_sort_key)

    def add(self, event: ChangeEvent) -> None:
        """Record `event`, unless it is a duplicate. Beyond `MAX_EVENTS`, the oldest is evicted."""
        if (key := _compute_key(event)) not in self._saved:
            self._saved[key] = event
            bisect.insort(self._events, event, key=_get_sort_key)
        if len(self._events) > MAX_EVENTS:
            del self._saved[_compute_key(self._events.pop(0))]

    def list_all(self) -> list[ChangeEvent]:
        """Return the events, latest first."""
        return self._events[::-1]

    def list_preceding(self, start: float, step: float) -> list[ChangeEvent]:
        """Return the events shortly before, or inside, the window at `start`, latest first."""
        first, end = (
            bisect.bisect_right(self._events, time, key=lambda event: event.time.timestamp())
            for time in (start - max(LOOKBACK_SECONDS, 2 * step), start + step)
        )
        return self._events[first:end][::-1]


def count_matches(event: ChangeEvent, source: str, labels: Mapping[str, str]) -> int | None:
    """Return how many of the event's source and labels a stream has, or None if one differs."""
    if event.source not in (None, source):
        return None
    shared = [name for name in event.labels if name in labels]
    if any(event.labels[name] != labels[name] for name in shared):
        return None
    return len(shared) + (source in (event.source, event.labels.get("service")))


def _get_sort_key(event: ChangeEvent) -> tuple[float, str]:
    return event.time.timestamp(), event.text


def _compute_key(event: ChangeEvent) -> str:
    identity = *_get_sort_key(event), event.source, sorted(event.labels.items())
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
