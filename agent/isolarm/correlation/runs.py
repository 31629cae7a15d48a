"""Joins the movements of each series into runs, and learns which sizes of run are routine."""

from collections.abc import Iterator

from msgspec import Struct

from isolarm.api import Cause
from isolarm.correlation.metric_roles import classify_metric, compute_weight, is_harmful
from isolarm.correlation.observations import SINGLE_WINDOW_FACTOR, Observation, compute_magnitude
from isolarm.engine.signals import Movement, MovementWindow
from isolarm.state import SavedDict, State
from isolarm.util.formatting import format_labeled_name

MAX_RUNS = 8192
"""Beyond this count, the series that has not moved for longest is evicted."""
RUN_RETENTION_SECONDS = 7 * 86400.0
MAX_RECENT_RUNS = 512
MAX_GAP_WINDOWS = 1
ROUTINE_HALF_LIFE_WINDOWS = 500.0
ROUTINE_WEIGHT = 0.7
"""The fraction of a series' routine magnitude that is subtracted from a run's magnitude."""
MIN_MAGNITUDE_FRACTION = 0.1


class Run(Struct):
    """The latest run of one series."""

    observation: Observation
    end: float
    received_at: float
    window_count: int
    magnitude: float
    """That of the run's largest movement."""
    weight: float
    earlier_magnitudes: tuple[float, float]
    """The two largest of the earlier runs, decayed. The second is routine: one may be an outage."""


class RunTracker:
    def __init__(self, state: State) -> None:
        self._runs = SavedDict(state, str, Run)
        ordered = sorted(self._runs, key=lambda key: (self._runs[key].end, key))
        self._order = dict.fromkeys(ordered)
        """The keys of `_runs`, the most recently extended last."""

    def add_window(self, window: MovementWindow, now: float) -> list[Run]:
        """Return the runs that the movements of `window` have started or extended."""
        runs = [self._add_movement(window, movement, now) for movement in window.movements]
        while self._order:
            key = next(iter(self._order))
            is_expired = window.end - self._runs[key].end > RUN_RETENTION_SECONDS
            if len(self._order) <= MAX_RUNS and not is_expired:
                break
            del self._order[key], self._runs[key]
        return runs

    def get_run(self, key: str) -> Run | None:
        return self._runs.get(key)

    def iter_recent(self, time: float) -> Iterator[Run]:
        """Yield the runs that are in progress at `time`, or that have just ended."""
        for _, key in zip(range(MAX_RECENT_RUNS), reversed(self._order), strict=False):
            run = self._runs[key]
            if run.observation.start <= time <= run.end + MAX_GAP_WINDOWS * run.observation.step:
                yield run

    def _add_movement(self, window: MovementWindow, movement: Movement, now: float) -> Run:
        labels, metric, value, low, high, deviation = movement
        stream, step = format_labeled_name(window.source, labels), window.end - window.start
        key = f"{stream} {metric}"
        run = self._runs.get(key)
        if run is None or not 0 <= window.start - run.end <= MAX_GAP_WINDOWS * step:
            role = classify_metric(metric)[0]
            observation = Observation(
                stream, window.source, dict(labels), metric, role, window.start, step, 0.0, None
            )
            earlier = _decay_magnitudes(run, window.start) if run else (0.0, 0.0)
            run = Run(observation, window.end, now, 0, -1.0, 0.0, earlier)
        run.end, run.received_at = window.end, now
        run.window_count += 1
        observation = run.observation
        magnitude = compute_magnitude(metric, value, low, high, deviation)
        if magnitude > run.magnitude:
            run.magnitude, observation.cause = magnitude, Cause(metric, value, (low, high), 1.0)
            run.weight = compute_weight(metric, observation.labels, is_increase=value > high)
            observation.is_harmful = is_harmful(metric, is_increase=value > high)
        excess = run.magnitude - ROUTINE_WEIGHT * run.earlier_magnitudes[1]
        observation.strength = (
            max(excess, MIN_MAGNITUDE_FRACTION * run.magnitude)
            * run.weight
            * (SINGLE_WINDOW_FACTOR if run.window_count == 1 else 1.0)
        )
        self._runs[key] = run
        self._order.pop(key, None)
        self._order[key] = None
        return run


def _decay_magnitudes(run: Run, time: float) -> tuple[float, float]:
    elapsed_windows = abs(time - run.observation.start) / run.observation.step
    factor = 0.5 ** (elapsed_windows / ROUTINE_HALF_LIFE_WINDOWS)
    largest, second, _ = sorted([*run.earlier_magnitudes, run.magnitude], reverse=True)
    return largest * factor, second * factor
