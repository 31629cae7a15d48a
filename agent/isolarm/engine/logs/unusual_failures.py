"""Decide which failure records raise an alert, across all streams of a source.

A record is unusual if its template bursts, or if its window's score for rare failures exceeds the
source's baseline score. Unusual records enter neither baseline, so they hide no later failure.
"""

import math

import msgspec
import numpy as np

from isolarm.api import Floats, Ints, Level
from isolarm.engine.logs import lexicon
from isolarm.engine.logs.record_groups import BURST, FAILURE, NEW_FAILURE, UNUSUAL, Bools
from isolarm.engine.logs.templates import MiningResult
from isolarm.engine.logs.tokenizer import OVERFLOW_ROW
from isolarm.state import Record, State
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Floats2D
from isolarm.util.jit import kernel_with

# The columns of `_History.templates`. Times are window starts, in Unix seconds.
_SERIAL, _LAST_SEEN, _LINES = range(3)
_OCCURRENCES = 3  # earlier windows with lines; a whole episode counts as one
_IS_UNREPORTED = 4  # 1 from a template's discovery until its second occurrence or first report
_EPISODE_START, _EPISODE_END = 5, 6  # an episode is a run of bursting or high-scoring records
_IS_RARE_EPISODE = 7
_IS_ROUTINE_EPISODE = 8
_EPISODE_COUNT = 9  # since the last day without any
_EPISODE_DAYS = 10  # bit n is set if an episode started n days before the latest
# The columns of `_History.scores`, which has one row for errors and exceptions, and one for others.
_TIME, _SCORE, _IS_ABNORMAL, _BASELINE_SUM = range(4)

_HOUR, _DAY, _WEEK = 3600.0, 86400.0, 604800.0
_ERROR = int(Level.ERROR)

_RARE_OCCURRENCES = 12
"""A template with this many occurrences scores 0. Also the most lines that it scores per window."""
_FORGET_SECONDS = 2 * _WEEK
"""A template that is absent for this long is rare again."""
_EXCEPTION_SCORE = 2.0
"""The score of a new template's line that has a stack trace; one without scores 1."""
_PRIOR_WINDOWS = 120
"""The age at which the baseline score of a source without failures falls to 1."""
_BASELINE_WEIGHT = 2.0
"""An unreported score of 1 keeps the baseline above 1 until the source is this many times older."""
_REPORTED_SCORE = 0.03
"""What a reported episode adds instead, so that an endless supply of new failures is routine."""
_ROUTINE_EPISODES = 12
_ROUTINE_CONSECUTIVE_DAYS = 3
_ROUTINE_HISTORY_DAYS = 14

_inline_kernel = kernel_with(_nrt=False, forceinline=True)


class _History(msgspec.Struct):
    started_at: float | None
    scores: Floats
    templates: Floats


class FailureClassifier:
    def __init__(self, step: float, state: State) -> None:
        self._step = step
        initial = _History(None, np.zeros((2, _BASELINE_SUM + 1)), _make_rows({}))
        self._saved = Record(state, "failures", _History, initial)
        self._history = self._saved.value
        self._set_table(self._history.templates)

    def flag_records(
        self, mined: MiningResult, windows: Ints, levels: Bytes, weights: Ints, flags: Bytes
    ) -> None:
        """Add UNUSUAL and NEW_FAILURE to `flags`, in which FAILURE and BURST are already set."""
        history = self._history
        if history.started_at is None:
            history.started_at = float(windows[0] * self._step)
            self._saved.mark_changed()
        if not len(indices := np.flatnonzero(flags & FAILURE)):
            return
        rows = self._find_rows(mined, indices)
        times = windows[indices].astype(np.float64) * self._step
        columns = times, levels[indices], weights[indices]
        selected_flags, has_exception = flags[indices], mined.has_exception[indices]
        tables = history.templates, history.scores, history.started_at, self._step
        _set_flags(*tables, rows, *columns, has_exception, selected_flags)
        flags[indices] = selected_flags
        if len(history.templates) > 2 * len(mined.by_serial):
            exists = np.isin(history.templates[:, _SERIAL], list(mined.by_serial))
            self._set_table(history.templates[exists])
        self._saved.mark_changed()

    def _find_rows(self, mined: MiningResult, indices: Ints) -> Ints:
        """Return the table row of each record of `indices`, adding rows for new templates."""
        miner_rows = mined.rows[indices]
        present = np.flatnonzero(np.bincount(miner_rows))
        # Failed requests whose template is not a failure share a row that no failure uses.
        serials = [
            template.serial if template.failure else OVERFLOW_ROW
            for template in map(mined.templates.__getitem__, present.tolist())
        ]
        # A single failed login is routine, so logins are reported only as bursts.
        discovered = {
            template.serial
            for template in mined.discoveries
            if template.failure and not lexicon.is_login_message(template.text)
        }
        if new := {serial: serial in discovered for serial in serials if serial not in self._rows}:
            self._set_table(np.concatenate([self._history.templates, _make_rows(new)]))
        row_map = np.empty(len(mined.templates), np.int64)
        row_map[present] = [self._rows[serial] for serial in serials]
        return row_map[miner_rows]

    def _set_table(self, table: Floats) -> None:
        self._history.templates = table
        self._rows = {int(serial): row for row, serial in enumerate(table[:, _SERIAL])}


def _make_rows(is_new_by_serial: dict[int, bool]) -> Floats:
    rows = np.zeros((len(is_new_by_serial), _EPISODE_DAYS + 1))
    is_new = np.array(list(is_new_by_serial.values()), np.bool_)
    rows[:, _SERIAL], rows[:, _IS_UNREPORTED] = list(is_new_by_serial), is_new
    rows[:, _OCCURRENCES] = np.where(is_new, 0, math.inf)
    rows[:, _LAST_SEEN] = rows[:, _EPISODE_END] = -math.inf
    return rows


@_inline_kernel
def _is_new_window(time: float, previous: float, step: float) -> bool:
    """Return False for the same window, or for a slightly earlier one from another input."""
    return not -2.5 * step < time - previous < step / 2


@_inline_kernel
def _advance_scores(scores: Floats, row: int, time: float, horizon: float, step: float) -> None:
    """Add the finished window's score to the baseline, which decays over about a week."""
    score = scores[row, _SCORE]
    # Squaring a fraction discounts the repeats of known templates.
    learned = _REPORTED_SCORE if scores[row, _IS_ABNORMAL] else min(score, score * score)
    decay = math.exp(-abs(time - scores[row, _TIME]) / max(_WEEK, _PRIOR_WINDOWS * step))
    total = scores[row, _BASELINE_SUM] + _BASELINE_WEIGHT * learned * horizon
    scores[row, _BASELINE_SUM], scores[row, _TIME] = total * decay, time
    scores[row, _SCORE] = scores[row, _IS_ABNORMAL] = 0


@_inline_kernel
def _compute_horizon(age: float, step: float) -> float:
    """Return the seconds of history that the baseline score covers at a source's `age`."""
    return min(max(age, step), max(_WEEK, _PRIOR_WINDOWS * step))


@_inline_kernel
def _start_episode(templates: Floats, row: int, time: float) -> None:
    """Record an episode, which is routine if such episodes are frequent or occur on most days."""
    elapsed_days = int(abs(time // _DAY - templates[row, _EPISODE_START] // _DAY))
    days = int(templates[row, _EPISODE_DAYS]) << min(elapsed_days, _ROUTINE_HISTORY_DAYS + 1)
    day_count = 0
    for day in range(1, _ROUTINE_HISTORY_DAYS + 1):
        day_count += days >> day & 1
    consecutive = (1 << _ROUTINE_CONSECUTIVE_DAYS) - 1 << 1
    if abs(time - templates[row, _EPISODE_END]) > _DAY:
        templates[row, _EPISODE_COUNT] = 0
    templates[row, _IS_ROUTINE_EPISODE] = (
        days & consecutive == consecutive
        or 2 * day_count >= _ROUTINE_HISTORY_DAYS
        or templates[row, _EPISODE_COUNT] >= _ROUTINE_EPISODES
    )
    templates[row, _EPISODE_DAYS] = (days | 1) % (2 << _ROUTINE_HISTORY_DAYS)
    templates[row, _EPISODE_COUNT] += 1
    templates[row, _EPISODE_START], templates[row, _IS_RARE_EPISODE] = time, 0


@kernel_with(_nrt=False)
def _set_flags(
    templates: Floats2D,
    scores: Floats2D,
    started_at: float,
    step: float,
    rows: Ints,
    times: Floats,
    levels: Bytes,
    weights: Ints,
    has_exception: Bools,
    flags: Bytes,
) -> None:
    """Set UNUSUAL and NEW_FAILURE in `flags`. `rows` has each record's row in `templates`."""
    # The incident tracker opens a new incident after the same gap.
    max_gap = min(max(180.0, 3 * step), 36 * step)
    for index, row in enumerate(rows):
        time, age = times[index], max(times[index] - started_at, step)
        in_episode = abs(time - templates[row, _EPISODE_END]) <= max_gap
        is_rare = in_episode and templates[row, _IS_RARE_EPISODE] > 0
        duration = time - templates[row, _EPISODE_START]
        if is_rare and duration > min(max(age - duration, _HOUR), _DAY):
            # A failure that has lasted as long as the history before it is the new normal.
            is_rare, templates[row, _IS_RARE_EPISODE] = False, 0
            templates[row, _OCCURRENCES] = _RARE_OCCURRENCES
        if _is_new_window(time, templates[row, _LAST_SEEN], step):
            gap = time - templates[row, _LAST_SEEN]
            if math.isfinite(gap) and not in_episode:
                templates[row, _OCCURRENCES] += 1
                templates[row, _IS_UNREPORTED] = 0
                if gap > _FORGET_SECONDS and math.isfinite(templates[row, _OCCURRENCES]):
                    templates[row, _OCCURRENCES] = 0
            templates[row, _LAST_SEEN], templates[row, _LINES] = time, 0

        occurrences = templates[row, _OCCURRENCES]
        scored_lines = min(weights[index], _RARE_OCCURRENCES - templates[row, _LINES])
        templates[row, _LINES] += scored_lines
        if occurrences < _RARE_OCCURRENCES and scored_lines and not in_episode:
            level = int(levels[index] >= _ERROR or has_exception[index])
            if _is_new_window(time, scores[level, _TIME], step):
                horizon = _compute_horizon(scores[level, _TIME] - started_at, step)
                _advance_scores(scores, level, time, horizon, step)
            line_score = _EXCEPTION_SCORE if has_exception[index] and not occurrences else 1.0
            scores[level, _SCORE] += scored_lines * line_score / (occurrences + 1)
            baseline = (_PRIOR_WINDOWS * step / age) ** 2
            baseline += scores[level, _BASELINE_SUM] / _compute_horizon(age, step)
            is_rare = scores[level, _SCORE] >= max(baseline, 1.0)
            if is_rare or flags[index] & BURST:
                scores[level, _IS_ABNORMAL] = 1

        if is_rare or flags[index] & BURST:
            if not in_episode:
                _start_episode(templates, row, time)
            templates[row, _EPISODE_END], templates[row, _IS_RARE_EPISODE] = time, is_rare
            if not templates[row, _IS_ROUTINE_EPISODE]:
                is_new = is_rare and templates[row, _IS_UNREPORTED] > 0
                flags[index] |= UNUSUAL | NEW_FAILURE if is_new else UNUSUAL
            templates[row, _IS_UNREPORTED] = 0
