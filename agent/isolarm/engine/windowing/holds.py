"""Holds the watermark for input that a parser may have buffered, until that parser is flushed."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from isolarm.engine.windowing.clock import IDLE_FLUSH_SECONDS

MAX_HOLD_SECONDS = 10.0
"""An origin whose input has produced no output for this long is flushed, even if it is not idle."""


class _Hold(NamedTuple):
    watermark: float
    started_at: float
    last_input_at: float


class WatermarkHolds:
    """One hold per unflushed origin. An origin with a backlog is exempt: its event time applies."""

    def __init__(self, restored_origins: Iterable[str]) -> None:
        self._holds = dict.fromkeys(restored_origins, _Hold(-math.inf, -math.inf, -math.inf))

    def record_input(self, origin: str, watermark: float, now: float, *, has_output: bool) -> None:
        """Hold at `watermark`. Without output, an earlier hold of `origin` stays in force."""
        hold = _Hold(watermark, now, now)
        if not has_output:
            hold = self._holds.get(origin, hold)._replace(last_input_at=now)
        self._holds[origin] = hold

    def release(self, origins: Iterable[str]) -> None:
        for origin in origins:
            self._holds.pop(origin, None)

    def list_due(self, now: float, backlog: Collection[str]) -> list[str]:
        """Return the origins whose parsers should be flushed at `now`."""
        return [
            origin
            for origin, (_, started_at, last_input_at) in self._holds.items()
            if origin not in backlog
            and now >= min(last_input_at + IDLE_FLUSH_SECONDS, started_at + MAX_HOLD_SECONDS)
        ]

    def limit_watermark(self, watermark: float, backlog: Collection[str]) -> float:
        limits = (hold.watermark for origin, hold in self._holds.items() if origin not in backlog)
        return min(watermark, min(limits, default=math.inf))
