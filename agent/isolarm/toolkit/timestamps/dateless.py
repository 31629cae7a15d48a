"""Resolves timestamps that have no date: a time of day, or seconds since boot."""

import msgspec
import numpy as np

from isolarm.toolkit.timestamps.kernels import DAY_SECONDS
from isolarm.util.arrays import Floats

_MAX_DISORDER_SECONDS = 3700.0
"""Slightly more than the hour that DST repeats. A longer step back starts a new day."""


class DatelessResolver(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """Anchors the first batch so that it ends at the input's mtime; later batches continue it.

    An input that is still growing is anchored again whenever its mtime changes. The fields are
    saved as a part of `TimeState`.
    """

    mtime: float | None
    last_value: float | None
    """The last time of day or uptime, in seconds."""
    last_shift: float
    """The seconds that were added to `last_value`."""

    @classmethod
    def from_midnight(cls, midnight: float) -> "DatelessResolver":
        """Create a resolver whose first time of day is on the day of the local time `midnight`."""
        # No time of day is far enough from this `last_value` to count as another day.
        return cls(None, _MAX_DISORDER_SECONDS, midnight)

    def resolve_clocks(self, clocks: Floats, mtime: float | None, local_now: float) -> Floats:
        """Convert seconds since midnight to local times."""
        steps = self._compute_steps(clocks)
        next_day = steps < -_MAX_DISORDER_SECONDS
        previous_day = steps > DAY_SECONDS - _MAX_DISORDER_SECONDS
        shifts = np.cumsum(next_day.astype(np.float64) - previous_day) * DAY_SECONDS
        today = (local_now + _MAX_DISORDER_SECONDS - clocks[-1]) // DAY_SECONDS * DAY_SECONDS
        return self._apply_shifts(clocks, shifts, mtime, today)

    def resolve_uptimes(self, uptimes: Floats, mtime: float | None, now: float) -> Floats:
        """Convert seconds since boot to Unix times."""
        previous = uptimes - self._compute_steps(uptimes)
        rebooted = uptimes < np.minimum(previous / 2, previous - 60)
        shifts = np.cumsum(np.where(rebooted, np.ceil(previous), 0.0))
        # Round to a minute, so that lines share a window regardless of when they are read.
        boot_time = (now - uptimes[-1]) // 60 * 60 if mtime is None else now - uptimes[-1]
        return self._apply_shifts(uptimes, shifts, mtime, boot_time)

    def _compute_steps(self, values: Floats) -> Floats:
        return np.diff(values, prepend=values[0] if self.last_value is None else self.last_value)

    def _apply_shifts(
        self, values: Floats, shifts: Floats, mtime: float | None, anchor: float
    ) -> Floats:
        """Add `shifts`, continuing the previous batch or else making the last shift `anchor`."""
        is_continued = self.last_value is not None and mtime == self.mtime
        shifts += self.last_shift if is_continued else anchor - shifts[-1]
        self.mtime, self.last_value, self.last_shift = mtime, float(values[-1]), float(shifts[-1])
        return values + shifts
