"""The score at which a window is anomalous, and how a source's streams share their budget."""

import math
from collections.abc import Callable

import numpy as np

from isolarm.api import Floats
from isolarm.engine.detection import tuning
from isolarm.engine.detection.settings import DetectSettings

SCORE_PERIOD = 3600.0
"""Noise reaches a score of s in at most about one of 10**s such periods."""
MIN_THRESHOLD = 1.3
CRITICAL_MARGIN = 1.0
"""An alert is critical this far above the threshold, which is a tenth of the budget."""


class Thresholds:
    def __init__(self, settings: DetectSettings, list_start_times: Callable[[], Floats]) -> None:
        """`list_start_times` returns the time of each stream's first window, in any order."""
        self._fixed_score, self._list_start_times = settings.score, list_start_times
        threshold = tuning.BUDGET_MARGIN - math.log10(settings.false_alerts * SCORE_PERIOD)
        self._single_stream_threshold = max(threshold, MIN_THRESHOLD)
        self._start_times: Floats | None = None
        self.shared_start_times: Floats | None = None
        """Replaces the local start times, if a cluster has spread the source's streams."""

    def invalidate(self) -> None:
        """Call when a stream has been added or removed."""
        self._start_times = None

    def compute(self, starts: Floats) -> Floats:
        """Return the threshold of each window, given the streams that had started before it."""
        if self._fixed_score:
            return np.full(len(starts), self._fixed_score)
        if (start_times := self.shared_start_times) is None:
            if self._start_times is None:
                self._start_times = np.sort(self._list_start_times())
            start_times = self._start_times
        stream_counts = np.maximum(start_times.searchsorted(starts), 1)
        thresholds: Floats = self._single_stream_threshold + np.log10(stream_counts)
        return thresholds
