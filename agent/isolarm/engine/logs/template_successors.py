"""Detect that a deploy has reworded a regular message, so that it is not reported as stopped.

A new template is the successor of a regular one if their texts are similar, or if it starts at
the same rate just as the other stops. While the successor has lines, its predecessor's count is
hidden from detection, unless that count bursts. If both keep occurring, they are unrelated.
"""

import itertools

import msgspec
import numpy as np

from isolarm.api import Floats, Labels
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.engine.logs import lexicon, template_rates
from isolarm.engine.logs.record_groups import RecordGroups
from isolarm.engine.logs.template_rates import BaselineRate, FirstOccurrence
from isolarm.engine.logs.templates import ESTABLISHED_COUNT
from isolarm.state import SavedDict, State

_MAX_RATE_RATIO = 3
_MAX_SUCCESSORS = 500


class _Successor(msgspec.Struct, array_like=True):
    serial: int
    predecessor_metric: str
    predecessor_rate: BaselineRate
    is_similar: bool
    first_window: int
    last_window: int
    """The last closed window in which the successor had lines."""
    window_count: int = 0
    line_count: int = 0
    pending: dict[int, int] = {}
    """The successor's line count in each open window."""

    def mask_counts(self, windows: list[int], counts: list[float], output: Floats) -> bool:
        """Set `output` to NaN where this explains the predecessor's `counts`; False if refuted."""
        rate = self.predecessor_rate
        max_overlap = template_rates.ROLLOUT_WINDOWS if self.is_similar else 0
        for row, (window, count) in enumerate(zip(windows, counts, strict=True)):
            if window < self.first_window:
                continue
            if lines := self.pending.pop(window, 0):
                self.last_window = window
                self.window_count += 1
                self.line_count += lines
            is_confirmed = self.window_count > ESTABLISHED_COUNT
            if count > 0 and window > self.first_window + max_overlap:
                return False
            if not (is_confirmed or self._is_plausible(window)):
                return False
            is_active = is_confirmed or window - self.last_window <= 3 * rate.interval
            if is_active and count <= 2 * rate.lines + template_rates.BURST_ALLOWANCE:
                output[row] = np.nan
        return True

    def _is_plausible(self, window: int) -> bool:
        if self.is_similar or window == self.first_window:
            return window - self.last_window <= template_rates.MAX_GAP_WINDOWS
        rate = self.predecessor_rate
        expected = (window - self.first_window + 1) * rate.lines / rate.interval
        return 1 / _MAX_RATE_RATIO <= (self.line_count + 1) / (expected + 1) <= _MAX_RATE_RATIO


class _StreamState(msgspec.Struct):
    last_candidate_window: int
    successors: list[_Successor]


class SuccessorTracker:
    def __init__(self, step: float, state: State) -> None:
        self._step = step
        self._streams: SavedDict[Labels, _StreamState] = SavedDict(state, Labels, _StreamState)

    def add_candidate(self, stream: Labels, occurrence: FirstOccurrence) -> None:
        """Register a new template as a successor of each regular template that it may replace."""
        window, new, is_second_window, regular_templates = occurrence
        last_window, successors = msgspec.structs.astuple(
            self._streams.get(stream) or _StreamState(0, [])
        )
        # A deploy logs many one-off messages. Only the first of a run may succeed a dissimilar
        # template at once; the others must occur in a second window.
        starts_run = abs(window - last_window) > 1
        for old, rate in regular_templates:
            is_similar = lexicon.are_similar(old.text, new.text)
            eligible = not is_second_window if is_similar else is_second_window or starts_run
            if eligible and not lexicon.adds_negative_word(old.text, new.text):
                successor = _Successor(new.serial, old.metric, rate, is_similar, window, window)
                successors.append(successor)
        self._streams[stream] = _StreamState(window, successors[:_MAX_SUCCESSORS])

    def count_lines(self, streams: list[Labels], groups: RecordGroups) -> None:
        """Add the records of `groups` to the pending counts of unconfirmed successors."""
        for code, stream in enumerate(streams):
            if (state := self._streams.get(stream)) and state.successors:
                in_stream = groups.streams == code
                window_sizes = np.column_stack([groups.windows, groups.sizes])
                for successor in state.successors:
                    if successor.window_count <= ESTABLISHED_COUNT:
                        selected = in_stream & (groups.attributes.template == successor.serial)
                        selected &= groups.windows >= successor.first_window
                        for window, size in window_sizes[selected].tolist():
                            successor.pending[window] = successor.pending.get(window, 0) + size
                self._streams.mark_changed(stream)

    def mask_replaced_counts(self, table: WindowTable) -> None:
        """Set the counts of templates that have an active successor to NaN."""
        if active := {labels for labels, state in self._streams.items() if state.successors}:
            for index in itertools.compress(
                itertools.count(), map(active.__contains__, table.labels)
            ):
                self._mask_stream(table.get_batch(index))

    def remove_stream(self, stream: Labels) -> None:
        self._streams.pop(stream, None)

    def _mask_stream(self, batch: WindowBatch) -> None:
        state = self._streams[batch.labels]
        columns = {series.name: column for column, series in enumerate(batch.metrics)}
        windows = np.round(batch.starts / self._step).astype(np.int64).tolist()
        counts = batch.values.copy()
        state.successors = [
            successor
            for successor in state.successors
            if (column := columns.get(successor.predecessor_metric)) is not None
            and successor.mask_counts(windows, counts[:, column].tolist(), batch.values[:, column])
        ]
        self._streams.mark_changed(batch.labels)
