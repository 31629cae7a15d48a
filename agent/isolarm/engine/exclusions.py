"""Marks the windows that silences and maintenance exclude from learning."""

import functools
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from isolarm.api import Labels
from isolarm.engine.events import WindowTable
from isolarm.util.arrays import group_indices

_MAX_CACHED_STREAMS = 2**19


Period = tuple[float, float]
"""A start and an exclusive end, in Unix seconds."""


class ExclusionProvider(Protocol):
    """Knows the silences and maintenance rules that apply at some time from `low` to `high`."""

    def list_exclusions(self, low: float, high: float) -> list[tuple[object, Period]]:
        """Return each occurrence of a rule, whichever streams it matches."""

    def find_excluded_periods(
        self, source: str, labels: Mapping[str, str], low: float, high: float
    ) -> list[Period]:
        """Return at least the periods of the occurrences that match one stream."""


class ExclusionMatcher:
    """Matches each stream of one source once, for as long as the same exclusions apply."""

    def __init__(
        self,
        provider: ExclusionProvider,
        source: str,
        static_labels: Mapping[str, str],
        default_labels: Mapping[str, str] = {},
    ) -> None:
        """`static_labels` override a stream's own labels, which override `default_labels`."""
        self._provider, self._source = provider, source
        self._static_labels, self._default_labels = static_labels, default_labels
        self._exclusions: list[tuple[object, Period]] = []
        self._time_range = 0.0, 0.0
        self._codes: dict[tuple[Period, ...], int] = {}
        """Numbers the distinct combinations of periods."""
        self._get_code = functools.lru_cache(_MAX_CACHED_STREAMS)(self._compute_code)

    def mark_excluded_windows(self, table: WindowTable) -> None:
        """Clear `table.learn` for each window that starts during a silence or maintenance."""
        self._time_range = float(table.starts.min()), float(table.starts.max())
        if (exclusions := self._provider.list_exclusions(*self._time_range)) != self._exclusions:
            self._exclusions, self._codes = exclusions, {}
            self._get_code.cache_clear()
        if exclusions:
            codes = np.fromiter(map(self._get_code, table.labels), np.int64)[table.window_streams]
            periods_by_code = list(self._codes)
            for windows in group_indices(codes):
                starts = table.starts[windows]
                for start, end in periods_by_code[codes[windows[0]]]:
                    table.learn[windows[(starts >= start) & (starts < end)]] = False

    def _compute_code(self, stream_labels: Labels) -> int:
        labels = {**self._default_labels, **dict(stream_labels), **self._static_labels}
        periods = self._provider.find_excluded_periods(self._source, labels, *self._time_range)
        return self._codes.setdefault(tuple(periods), len(self._codes))
