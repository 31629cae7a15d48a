"""Compares a replay's alerts with labelled incidents."""

from collections.abc import Iterable
from typing import NamedTuple

from isolarm.api import Alert, Labels
from isolarm.engine.detection.source import Detection
from isolarm.engine.events import WindowTable
from isolarm.engine.protocols import ScorerContext
from isolarm.state import State
from isolarm.util.durations import UNIT_SECONDS

GRACE_SECONDS = 600.0
"""Labelled times are approximate, so an alert this near an incident still belongs to it."""
BUDGETS = {
    "10/day": 10 / UNIT_SECONDS["d"],
    "1/day": 1 / UNIT_SECONDS["d"],
    "1/week": 1 / UNIT_SECONDS["w"],
    "1/month": 1 / (30 * UNIT_SECONDS["d"]),
    "1/year": 1 / (365 * UNIT_SECONDS["d"]),
}

Period = tuple[float, float]
"""A start and an end, in Unix seconds."""


class EvaluationResult(NamedTuple):
    caught: list[Period]
    delays: list[float]
    """For each caught incident, the seconds from its start to its first alert."""
    missed: list[Period]
    false: list[Alert]


def evaluate_alerts(periods: Iterable[Period], alerts: Iterable[Alert]) -> EvaluationResult:
    """A period is caught if an alert opens in it. An alert that opens in no period is false."""
    opened = [alert for alert in alerts if alert.event == "opened" and not alert.muted]
    result = EvaluationResult([], [], [], [])
    true_ids: set[str] = set()
    for start, end in sorted(periods):
        matches = [
            alert
            for alert in opened
            if alert.detected_at.timestamp() >= start - GRACE_SECONDS
            and alert.started_at.timestamp() <= end + GRACE_SECONDS
        ]
        true_ids.update(alert.id for alert in matches)
        if matches:
            detected_at = min(alert.detected_at for alert in matches).timestamp()
            result.caught.append((start, end))
            result.delays.append(max(detected_at - start, 0.0))
        else:
            result.missed.append((start, end))
    result.false.extend(alert for alert in opened if alert.id not in true_ids)
    return result


class BudgetTrials(Detection):
    """A `Detection` that also scores the same windows under each of `BUDGETS`.

    Incidents change the baseline, so each budget needs a separate run to give the exact result
    of that setting.
    """

    def __init__(self, context: ScorerContext) -> None:
        source, settings, step, state, _ = context
        super().__init__(source, step, settings.zone, settings.detect, state)
        self.alerts: dict[str, list[Alert]] = {budget: [] for budget in BUDGETS}
        self._trials = {}
        for budget, rate in BUDGETS.items():
            changes = {"false_alerts": rate, "score": None, "contamination": None}
            detect = settings.detect.model_copy(update=changes)
            self._trials[budget] = Detection(source, step, settings.zone, detect, State(keep=False))

    def score_windows(self, table: WindowTable, until: float) -> list[Alert]:
        for budget, trial in self._trials.items():
            self.alerts[budget] += trial.score_windows(table, until)
        return super().score_windows(table, until)

    def record_downtime(self, start: float, end: float) -> None:
        for trial in self._trials.values():
            trial.record_downtime(start, end)
        super().record_downtime(start, end)

    def remove_stream(self, labels: Labels) -> list[Alert]:
        for trial in self._trials.values():
            trial.remove_stream(labels)
        return super().remove_stream(labels)

    def remove_metric(self, labels: Labels, name: str) -> list[Alert]:
        for trial in self._trials.values():
            trial.remove_metric(labels, name)
        return super().remove_metric(labels, name)
