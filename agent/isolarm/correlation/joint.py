"""Opens an incident when several streams move together, though none opens one of its own."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from msgspec import Struct

from isolarm.api import Alert, findings
from isolarm.correlation.observations import Observation
from isolarm.correlation.runs import Run, RunTracker
from isolarm.correlation.topology import get_scope
from isolarm.engine.events import resolve_alert
from isolarm.engine.explanation import render_summary
from isolarm.state import Record, SavedDict, State

MIN_STREAMS, MAX_STREAMS = 2, 5
"""The joint strength is the sum over this many streams, the strongest first."""
MIN_RUN_WINDOWS, MIN_RUN_SECONDS = 2, 60.0
"""Runs count from this length until twice that, so they are sustained and began together.

The time lets detection open its own incident first, which has the evidence from the log.
"""
MIN_STREAM_STRENGTH = 0.15
MIN_STRENGTH = 2.5
RECORD_MARGIN = 1.2
"""The joint strength must exceed its record by this factor, which adapts to the fleet's size."""
RECORD_HALF_LIFE_SECONDS = 86400.0
WARM_UP_WINDOWS = 96
"""No incident opens before this. The first half sets no record, as its ranges are too narrow."""
RESOLVE_WINDOWS = 12


class StrengthRecord(Struct):
    first_time: float
    time: float
    strength: float


class JointIncident(Struct):
    alert: Alert
    run_key: str
    """The run that led it. The incident lasts while this series moves."""


class JointDetector:
    def __init__(self, runs: RunTracker, state: State) -> None:
        self._runs = runs
        self._record = Record(state, "record", StrengthRecord | None, None)
        self._incidents = SavedDict(state.get_child("incidents"), str, JointIncident)
        self._resumed_at: float | None = None
        """The first time checked since the start. No movement could be seen during downtime."""

    def check_runs(self, runs: Iterable[Run], time: float) -> Alert | None:
        """Return a new incident if `runs`, which no group explains, are strong enough together."""
        if self._record.value is None:
            self._record.save(StrengthRecord(time, time, 0.0))
        record = self._record.value
        assert record is not None
        observations = _select_strongest(runs)
        if not observations:
            return None
        strength, lead = _sum_strengths(observations), observations[0]
        decayed = record.strength * 0.5 ** (abs(time - record.time) / RECORD_HALF_LIFE_SECONDS)
        threshold = max(MIN_STRENGTH, RECORD_MARGIN * decayed)
        warm_up = abs(time - record.first_time) / (WARM_UP_WINDOWS * lead.step)
        if strength > decayed and warm_up >= 0.5:
            # An outage raises the record by one margin only, so it does not mask the next.
            capped = min(strength, threshold) if warm_up >= 1 else strength
            self._record.save(StrengthRecord(record.first_time, time, capped))
        if strength < threshold or warm_up < 1:
            return None
        alert = _create_alert(lead, len(observations), time)
        self._incidents[alert.id] = JointIncident(alert, lead.key)
        return alert

    def pop_resolutions(self, now: float, is_target_down: Callable[[Alert], bool]) -> list[Alert]:
        """Resolve the incidents whose leading series has not moved for `RESOLVE_WINDOWS`.

        Only movements are reported, so their absence does not prove that the value is normal.
        """
        if self._resumed_at is None or now < self._resumed_at:
            self._resumed_at = now
        resolutions = []
        for key, incident in list(self._incidents.items()):
            run = self._runs.get_run(incident.run_key)
            idle_seconds = now - max(run.received_at, self._resumed_at) if run else 0.0
            if run is None or idle_seconds >= RESOLVE_WINDOWS * run.observation.step:
                del self._incidents[key]
                end = run.end if run else now
                is_down = is_target_down(incident.alert)
                resolution = "its data has stopped" if is_down else "no further movement"
                resolutions.append(resolve_alert(incident.alert, resolution, end))
        return resolutions

    def remove_incident(self, incident_id: str) -> None:
        self._incidents.pop(incident_id, None)


def _sum_strengths(observations: list[Observation]) -> float:
    return sum(observation.strength for observation in observations)


def _select_strongest(runs: Iterable[Run]) -> list[Observation]:
    """Return the strongest observation of the strongest streams that share a scope."""
    scopes: dict[str, dict[str, Observation]] = defaultdict(dict)
    for run in runs:
        observation = run.observation
        min_windows = max(MIN_RUN_WINDOWS, MIN_RUN_SECONDS / observation.step)
        is_sustained = min_windows <= run.window_count <= 2 * min_windows
        if is_sustained and observation.strength >= MIN_STREAM_STRENGTH:
            streams = scopes[repr(get_scope(observation.labels))]
            if streams.setdefault(observation.stream, observation).strength < observation.strength:
                streams[observation.stream] = observation
    candidates = [
        heapq.nlargest(MAX_STREAMS, streams.values(), lambda item: (item.strength, item.stream))
        for streams in scopes.values()
        if len(streams) >= MIN_STREAMS
    ]
    return max(candidates, key=_sum_strengths, default=[])


def _create_alert(lead: Observation, stream_count: int, time: float) -> Alert:
    cause = lead.cause
    assert cause is not None
    facts: list[findings.Finding] = [
        findings.OutOfRange(metric=cause.metric, value=cause.value, expected=cause.expected),
        findings.JointMovement(stream_count - 1),
    ]
    detected_at = datetime.fromtimestamp(time, UTC)
    return Alert(
        id=hashlib.sha256(f"{lead.key}\n{time!r}".encode(errors="replace")).hexdigest()[:12],
        status="firing",
        severity="warning",
        source=lead.source,
        labels=lead.labels,
        started_at=datetime.fromtimestamp(time - lead.step, UTC),
        detected_at=detected_at,
        measured_at=detected_at,
        summary=render_summary(facts),
        findings=facts,
        causes=[cause],
        trigger="joint",
    )
