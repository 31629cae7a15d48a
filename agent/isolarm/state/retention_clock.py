"""The time by which stored data expires. It follows a jump of the wall clock only after a day."""

import math

from isolarm.state.records import Record
from isolarm.state.scopes import State

MAX_GAP_SECONDS = 3 * 3600.0
"""A longer gap between two updates is either downtime, or a wrong clock that may be set back."""
CONFIRMATION_SECONDS = 86400.0
_SAVE_INTERVAL_SECONDS = 600.0


class RetentionClock:
    def __init__(self, state: State) -> None:
        self._saved_time = Record(state, "time", float, -math.inf)
        self._jumped_to: Record[float | None] = Record(state, "jumped to", float, None)
        self.time = self._saved_time.value

    def update(self, now: float) -> float:
        """Advance `time` given the wall time `now`, and return it."""
        jumped_to = self._jumped_to.value
        if jumped_to is not None and now - jumped_to >= CONFIRMATION_SECONDS:
            is_steady = now - jumped_to < CONFIRMATION_SECONDS + MAX_GAP_SECONDS
            self.time, jumped_to = now if is_steady else jumped_to, None
        if math.isinf(self.time) or now - self.time <= MAX_GAP_SECONDS:
            self.time, jumped_to = now, None
        elif jumped_to is None or now < jumped_to:
            jumped_to = now
        if jumped_to != self._jumped_to.value:
            self._jumped_to.save(jumped_to)
        if abs(self.time - self._saved_time.value) >= _SAVE_INTERVAL_SECONDS:
            self._saved_time.save(self.time)
        return self.time
