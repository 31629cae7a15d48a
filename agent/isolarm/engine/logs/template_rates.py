"""Track each template's line rate in one stream, to flag bursts and find regular templates.

A stream may have thousands of templates but only tens of metrics. Regular templates get a metric
each; for all others, the lines that overflow a per-template leaky bucket are counted together.
A failure template's baseline is clean: it learns nothing from a burst or from its lead-up.
"""

import math
from typing import NamedTuple

import numpy as np

from isolarm.api import Floats, Ints
from isolarm.engine.logs.record_groups import BURST, BURST_ONSET, FAILURE, HAS_METRIC
from isolarm.engine.logs.templates import ESTABLISHED_COUNT, MiningResult, Template
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Floats2D
from isolarm.util.jit import kernel_with

# The columns of `TemplateRates.table`, which is stored.
_SERIAL, _IS_FAILURE, _FIRST_WINDOW, _LAST_WINDOW = range(4)
_LINES = 4  # in the last window
_BUCKET = 5  # the leaky bucket's level, in lines
_IN_BURST = 6  # 1 from a burst's onset until the bucket is empty
_BASELINE = 7  # the mean line count of nonempty windows
_WINDOW_COUNT = 8  # nonempty windows
_STREAK = 9  # nonempty windows since the last gap of over MAX_GAP_WINDOWS
_HAS_METRIC = 10  # 0 or 1; in the _TOTAL row, the number of templates with a metric
# The remaining columns are used for failures. The recent mean and variance become `_BASELINE` and
# `_VARIANCE` whenever the bucket empties, and are discarded if it overflows first.
_VARIANCE, _RECENT_MEAN, _RECENT_VARIANCE, _BURST_START = range(11, 15)
_OTHER_LINES = 15  # the stream's non-failure lines in the last window

_TOTAL, _SERVER_ERRORS = 0, 1
"""The rows for the whole stream, and for 5xx responses whose template is not a failure."""
_FIXED_ROWS = [(-1, False), (-2, True)]

# Leak rates, as multiples of the baseline of a template and of the whole stream.
_BURST_FACTOR, _FLOOD_FACTOR = 1.5, 3.0
BURST_ALLOWANCE, FAILURE_BURST_ALLOWANCE, _FLOOD_ALLOWANCE = 35, 12, 300
"""Bucket capacity in lines, beyond one window's leak. A burst's onset counts as that many."""
_BUSY_LINES = 5
_CAPACITY_DEVIATIONS = 4.0
_PRIOR_LINES_PER_SECOND = 2.0
_MIN_HOLD_SECONDS, _MAX_HOLD_SECONDS = 3600.0, 86400.0
"""A failure burst is learned once it has lasted as long as the history before it, within these."""

_LEARNING_WINDOWS = 10
ROLLOUT_WINDOWS = 60
_SMOOTHING_WINDOWS = 32
MAX_GAP_WINDOWS = 65
_TRAINED_WINDOWS = 200
_METRIC_EXPIRY_WINDOWS = 1500
_MAX_REORDER_WINDOWS = 2

_inline_kernel = kernel_with(_nrt=False, forceinline=True)


class BaselineRate(NamedTuple):
    lines: float
    """The mean line count of nonempty windows."""
    interval: float
    """The mean distance between nonempty windows, in windows."""


class FirstOccurrence(NamedTuple):
    """A non-failure template's first line in its first or second window in a stream."""

    window: int
    template: Template
    is_second_window: bool
    regular_templates: list[tuple[Template, BaselineRate]]


class RecordColumns(NamedTuple):
    """A batch's records, as the kernel reads them."""

    windows: Ints
    weights: Ints
    """The number of lines that each record stands for."""
    status_classes: Ints


class TemplateRates:
    def __init__(self, table: Floats | None = None) -> None:
        self._set_table(_make_rows(_FIXED_ROWS) if table is None else table)

    def flag_records(
        self,
        mined: MiningResult,
        indices: Ints,
        columns: RecordColumns,
        step: float,
        max_metrics: int,
        flags: Bytes,
    ) -> list[FirstOccurrence]:
        """Set `flags[indices]`, giving at most `max_metrics` templates their own metric."""
        present = np.flatnonzero(np.bincount(mined.rows[indices]))
        templates = [mined.templates[row] for row in present.tolist()]
        if new := [(t.serial, t.failure) for t in templates if t.serial not in self._rows]:
            self._set_table(np.concatenate([self.table, _make_rows(new)]))
        table, row_map = self.table, np.empty(len(mined.templates), np.int64)
        row_map[present] = [self._rows[template.serial] for template in templates]
        occurrences = []
        inputs = table, row_map, mined.rows, *columns, step, max_metrics
        while (stop := _set_flags(*inputs, indices, flags)) >= 0:
            row, window = mined.rows[indices[stop]], int(columns.windows[indices[stop]])
            is_second = bool(table[row_map[row], _WINDOW_COUNT] > 1)
            regular = self._list_regular_templates(mined, window)
            occurrences.append(FirstOccurrence(window, mined.templates[row], is_second, regular))
            indices = indices[stop + 1 :]
        # Drop the rows of evicted templates once they make up half of the table.
        if len(table) > 2 * len(mined.by_serial) + 6:
            exists = np.isin(table[:, _SERIAL], list(mined.by_serial)) | (table[:, _SERIAL] < 0)
            self._set_table(table[exists | (table[:, _HAS_METRIC] > 0)])
        return occurrences

    def _list_regular_templates(
        self, mined: MiningResult, window: int
    ) -> list[tuple[Template, BaselineRate]]:
        """Return the non-failure templates that have a metric and lines shortly before `window`."""
        results = []
        for row in self.table[1:][self.table[1:, _HAS_METRIC] > 0].tolist():
            mean_interval = (row[_LAST_WINDOW] - row[_FIRST_WINDOW] + 1) / row[_WINDOW_COUNT]
            interval = min(max(mean_interval, 1), MAX_GAP_WINDOWS)
            is_recent = window - row[_LAST_WINDOW] <= 3 * interval + _LEARNING_WINDOWS
            template = mined.by_serial.get(int(row[_SERIAL]))
            if template and not template.failure and is_recent:
                results.append((template, BaselineRate(row[_BASELINE], interval)))
        return results

    def _set_table(self, table: Floats) -> None:
        self.table = table
        self._rows = {int(serial): row for row, serial in enumerate(table[:, _SERIAL])}


def _make_rows(templates: list[tuple[int, bool]]) -> Floats:
    rows = np.zeros((len(templates), _OTHER_LINES + 1))
    rows[:, [_SERIAL, _IS_FAILURE]] = templates
    return rows


@_inline_kernel
def _is_learning(table: Floats, row: int) -> bool:
    """Return whether a template is learning its baseline, which a slow rollout prolongs."""
    age = table[row, _LAST_WINDOW] - table[row, _FIRST_WINDOW]
    return bool(
        age < _LEARNING_WINDOWS or age < min(ROLLOUT_WINDOWS, 2 * table[row, _WINDOW_COUNT])
    )


@_inline_kernel
def _drain_routine(table: Floats, row: int, gap: float) -> None:
    """Learn the last window of a non-failure row, and drain its bucket for `gap` windows."""
    baseline, lines = table[row, _BASELINE], table[row, _LINES]
    if _is_learning(table, row):
        table[row, _BUCKET] = 0
        baseline += (lines - baseline) / min(table[row, _WINDOW_COUNT], _SMOOTHING_WINDOWS)
    else:
        baseline += (min(lines, 4 * baseline + BURST_ALLOWANCE) - baseline) / _SMOOTHING_WINDOWS
    table[row, _BASELINE] = baseline
    table[row, _BUCKET] -= gap * (
        (_FLOOD_FACTOR if row == _TOTAL else _BURST_FACTOR) * baseline + 1
    )


@_inline_kernel
def _compute_failure_rate(table: Floats, row: int, step: float, deviations: float) -> float:
    """Return the lines that a failure row may have in its last window, before any allowance.

    The baseline starts at 0. A prior stands in for it, and fades with the stream's age: a failure
    may be as frequent as the stream's other lines, plus `_PRIOR_LINES_PER_SECOND`.
    """
    age = abs(table[row, _LAST_WINDOW] - table[_TOTAL, _FIRST_WINDOW]) + 1
    prior = (table[row, _OTHER_LINES] + _PRIOR_LINES_PER_SECOND * step) / age
    spread = deviations * math.sqrt(table[row, _VARIANCE])
    return float(_BURST_FACTOR * table[row, _BASELINE] + spread + prior)


@_inline_kernel
def _drain_failure(table: Floats, row: int, gap: float, step: float) -> None:
    """Learn the last window of a failure row if it is clean, and drain its bucket."""
    history = abs(table[row, _BURST_START] - table[_TOTAL, _FIRST_WINDOW]) * step
    duration = abs(table[row, _LAST_WINDOW] - table[row, _BURST_START]) * step
    is_accepted = duration > min(max(history, _MIN_HOLD_SECONDS), _MAX_HOLD_SECONDS)
    if is_accepted or not table[row, _IN_BURST]:
        age = abs(table[row, _LAST_WINDOW] - table[_TOTAL, _FIRST_WINDOW]) + 1
        weight = 1 / min(age, _SMOOTHING_WINDOWS)
        error = table[row, _LINES] - table[row, _RECENT_MEAN]
        table[row, _RECENT_MEAN] += weight * error
        variance = table[row, _RECENT_VARIANCE] + weight * error * error
        table[row, _RECENT_VARIANCE] = (1 - weight) * variance
    table[row, _BUCKET] -= gap * (_compute_failure_rate(table, row, step, 1.0) + 1)
    if table[row, _BUCKET] <= 0 or table[row, _IN_BURST]:
        table[row, _BASELINE] = table[row, _RECENT_MEAN]
        table[row, _VARIANCE] = table[row, _RECENT_VARIANCE]


@kernel_with(_nrt=False)
def _start_window(table: Floats, row: int, window: int, step: float) -> None:
    gap = window - table[row, _LAST_WINDOW]
    if table[row, _WINDOW_COUNT] == 0:
        table[row, _FIRST_WINDOW] = window
    elif table[row, _IS_FAILURE]:
        _drain_failure(table, row, abs(gap), step)
    else:
        _drain_routine(table, row, abs(gap))
    if table[row, _BUCKET] <= 0:
        table[row, _BUCKET] = table[row, _IN_BURST] = 0
    table[row, _STREAK] = 1 if gap > MAX_GAP_WINDOWS else table[row, _STREAK] + 1
    table[row, _WINDOW_COUNT] += 1
    table[row, _LAST_WINDOW] = window
    table[row, _LINES] = table[row, _OTHER_LINES] = 0


@_inline_kernel
def _advance_window(table: Floats, row: int, window: int, step: float) -> bool:
    """If `window` is new for `row`, update its baseline, drain its bucket and return True."""
    gap = window - table[row, _LAST_WINDOW]
    if table[row, _WINDOW_COUNT] and -_MAX_REORDER_WINDOWS <= gap <= 0:
        return False
    _start_window(table, row, window, step)
    return True


@_inline_kernel
def _add_lines(table: Floats, row: int, count: int, capacity: float) -> int:
    """Count `count` lines, and return their burst flags for a bucket of `capacity` lines."""
    table[row, _LINES] += count
    if table[row, _BUCKET] + count - 1 < capacity:
        table[row, _BUCKET] += count
        return 0
    table[row, _BUCKET] = max(table[row, _BUCKET], capacity)
    if table[row, _IN_BURST]:
        return BURST
    table[row, _IN_BURST], table[row, _BURST_START] = 1, table[row, _LAST_WINDOW]
    table[row, _RECENT_MEAN] = table[row, _BASELINE]
    table[row, _RECENT_VARIANCE] = table[row, _VARIANCE]
    return BURST | BURST_ONSET


@_inline_kernel
def _is_trained(table: Floats, row: int) -> bool:
    """Return whether detection, which unlike a bucket has seasonality, can model a row's metric."""
    return bool(
        table[row, _WINDOW_COUNT] > _TRAINED_WINDOWS and table[row, _BASELINE] > _BUSY_LINES
    )


@kernel_with(_nrt=False)
def _add_failures(table: Floats, row: int, count: int, step: float) -> int:
    """Count `count` lines of a failure row, and return their flags."""
    table[row, _OTHER_LINES] = table[_TOTAL, _OTHER_LINES]
    rate = _compute_failure_rate(table, row, step, _CAPACITY_DEVIATIONS)
    burst_flags = _add_lines(table, row, count, rate + FAILURE_BURST_ALLOWANCE)
    has_metric = row == _SERVER_ERRORS or table[row, _HAS_METRIC] > 0
    return FAILURE if has_metric and _is_trained(table, row) else FAILURE | burst_flags


@kernel_with(_nrt=False)
def _set_flags(
    table: Floats2D,
    row_map: Ints,
    template_rows: Ints,
    windows: Ints,
    weights: Ints,
    status_classes: Ints,
    step: float,
    max_metrics: int,
    indices: Ints,
    flags: Bytes,
) -> int:
    """Set `flags` up to the next `FirstOccurrence`; return its offset in `indices`, or -1.

    `row_map` maps the miner's `template_rows` to rows of `table`.
    """
    for offset, index in enumerate(indices):
        row, window, count = row_map[template_rows[index]], windows[index], weights[index]
        stream_advanced = _advance_window(table, _TOTAL, window, step)
        if stream_advanced and table[_TOTAL, _WINDOW_COUNT] % _SMOOTHING_WINDOWS == 0:
            for other in range(1, len(table)):
                is_expired = window - table[other, _LAST_WINDOW] > _METRIC_EXPIRY_WINDOWS
                if table[other, _HAS_METRIC] and is_expired:
                    table[other, _HAS_METRIC] = 0
                    table[_TOTAL, _HAS_METRIC] -= 1
        advanced = _advance_window(table, row, window, step)
        is_regular = advanced and table[row, _STREAK] > ESTABLISHED_COUNT
        if is_regular and not table[row, _HAS_METRIC] and table[_TOTAL, _HAS_METRIC] < max_metrics:
            table[row, _HAS_METRIC] = 1
            table[_TOTAL, _HAS_METRIC] += 1
        metric_flag = HAS_METRIC if table[row, _HAS_METRIC] else 0
        stream_baseline = table[_TOTAL, _BASELINE]
        flood_capacity = _FLOOD_FACTOR * stream_baseline + _FLOOD_ALLOWANCE
        flood_flag = _add_lines(table, _TOTAL, count, flood_capacity) & BURST
        if table[row, _IS_FAILURE]:
            flags[index] = metric_flag | _add_failures(table, row, count, step)
            continue

        baseline = table[row, _BASELINE]
        if _is_learning(table, row):
            # A deploy's new message may be as frequent as all existing messages together.
            baseline = max(baseline, stream_baseline)
        burst_flags = _add_lines(table, row, count, _BURST_FACTOR * baseline + BURST_ALLOWANCE)
        may_flag = table[_TOTAL, _WINDOW_COUNT] > 2 and not (
            metric_flag and _is_trained(table, row)
        )
        if status_classes[index] == 5:
            _advance_window(table, _SERVER_ERRORS, window, step)
            flags[index] = metric_flag | _add_failures(table, _SERVER_ERRORS, count, step)
        else:
            table[_TOTAL, _OTHER_LINES] += count
            flags[index] = metric_flag | (burst_flags | flood_flag if may_flag else 0)
        if advanced and table[row, _WINDOW_COUNT] <= 2 and table[_TOTAL, _HAS_METRIC]:
            return offset
    return -1
