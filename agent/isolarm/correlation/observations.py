"""Observations: the evidence, from incidents and movements, by which suspects are ranked."""

import math
import re

import numpy as np
from msgspec import Struct

from isolarm.api import Alert, Cause, findings
from isolarm.correlation.metric_roles import Role, classify_metric, compute_weight, is_harmful
from isolarm.correlation.topology import format_stream_key
from isolarm.engine.signals import MIN_DEVIATION, ZERO_RANGE_DEVIATION, compute_deviations

# The strengths of log findings, which have no expected range. For comparison, a latency of 30
# times its expected value has a strength of about 3.
RESOURCE_ERROR_STRENGTH, EXCEPTION_STRENGTH, FAILURE_STRENGTH = 7.0, 6.0, 5.0
NO_DATA_STRENGTH, SERVER_ERROR_STRENGTH, STOPPED_STRENGTH = 4.0, 3.5, 1.5
MUTED_FACTOR = 0.2
MAX_RATIO = 1000.0
RATIO_WEIGHT = 0.5
SINGLE_WINDOW_FACTOR = 0.6
"""A movement that has lasted one window is often noise."""

_RESOURCE_ERROR = re.compile(
    r"no space left|disk (?:is )?full|quota exceeded|out of ?memory|oom.?kill|cannot allocate"
    r"|too many (?:open files|connections|clients)"
    r"|read-only file system|i(?:nput)?/o(?:utput)? error",
    re.IGNORECASE,
)


class Observation(Struct):
    """One metric of one stream, during one incident or one run of movements."""

    stream: str
    source: str
    labels: dict[str, str]
    metric: str | None
    role: Role
    start: float
    step: float
    strength: float
    cause: Cause | None
    """The peak of a run of movements. None for an incident, which has a `summary`."""
    summary: str = ""
    incident_id: str | None = None
    signature: str = ""
    """Identifies the problem of an incident, to recognise its recurrence."""
    is_log_finding: bool = False
    is_harmful: bool = True

    @property
    def key(self) -> str:
        return self.incident_id or f"{self.stream} {self.metric}"


def compute_magnitude(metric: str, value: float, low: float, high: float, size: float) -> float:
    """Return the size of a change on a logarithmic scale. `size` is its deviation.

    Along a chain of calls, a delay is largest relative to the expected latency where it arises,
    so the ratio counts for a latency as well as the deviation.
    """
    magnitude, middle = math.log(max(size, 1.0)), (low + high) / 2
    if classify_metric(metric)[0] is Role.LATENCY and value > middle > 0:
        return magnitude + RATIO_WEIGHT * (math.log(min(value / middle, MAX_RATIO)) - magnitude)
    return magnitude


def get_step(alert: Alert) -> float:
    """Return the length of the incident's windows, or 0 if `alert` does not show it."""
    is_window = alert.trigger != "silence" and alert.measured_at is not None
    return (alert.detected_at - alert.started_at).total_seconds() if is_window else 0.0


def observe_alert(alert: Alert) -> Observation:
    metric = alert.causes[0].metric if alert.causes else None
    log_finding = _classify_findings(alert)
    role, strength, subject = log_finding or _classify_cause(alert)
    stream = format_stream_key(alert.source, alert.labels)
    return Observation(
        stream,
        alert.source,
        alert.labels,
        metric,
        role,
        alert.started_at.timestamp(),
        get_step(alert),
        strength * (MUTED_FACTOR if alert.muted else 1.0),
        None,
        alert.summary,
        alert.id,
        f"{stream} {subject}",
        is_log_finding=log_finding is not None,
        is_harmful=bool(log_finding) or not alert.causes or _is_cause_harmful(alert.causes[0]),
    )


def _is_increase(cause: Cause) -> bool:
    if cause.value is None or cause.expected is None:
        return classify_metric(cause.metric)[1] != "down"
    return cause.value > sum(cause.expected) / 2


def _is_cause_harmful(cause: Cause) -> bool:
    return is_harmful(cause.metric, is_increase=_is_increase(cause))


def _classify_findings(alert: Alert) -> tuple[Role, float, str] | None:
    """Return the role, strength and subject of a log finding, or None if there is none."""
    by_type = {type(finding): finding for finding in reversed(alert.findings)}
    first = alert.findings[0] if alert.findings else None
    text = first.template if isinstance(first, findings.Burst) else ""
    strength = FAILURE_STRENGTH
    if isinstance(exception := by_type.get(findings.RaisedException), findings.RaisedException):
        text, strength = f"{exception.type} {exception.frame} {text}", EXCEPTION_STRENGTH
    elif isinstance(first, findings.ServerErrors):
        return Role.FAILURE, SERVER_ERROR_STRENGTH, f"status {first.status}"
    elif isinstance(first, findings.Stopped):
        return Role.TRAFFIC, STOPPED_STRENGTH, f"stopped {first.template}"
    elif not text:
        return None
    elif type(first) is findings.Burst and not any(
        classify_metric(cause.metric)[0] is Role.FAILURE for cause in alert.causes
    ):
        return Role.TRAFFIC, STOPPED_STRENGTH, text
    if _RESOURCE_ERROR.search(alert.summary):
        return Role.RESOURCE, RESOURCE_ERROR_STRENGTH, text
    return Role.FAILURE, strength, text


def _classify_cause(alert: Alert) -> tuple[Role, float, str]:
    if not alert.causes:
        return Role.FAILURE, NO_DATA_STRENGTH, "no data"
    cause = alert.causes[0]
    metric, value, expected = cause.metric, cause.value, cause.expected
    magnitude, is_increase = math.log(ZERO_RANGE_DEVIATION), _is_increase(cause)
    if value is not None and expected is not None:
        deviation = float(compute_deviations(*np.array([[value], [expected[0]], [expected[1]]]))[0])
        deviation = deviation if deviation > MIN_DEVIATION else MIN_DEVIATION
        magnitude = compute_magnitude(metric, value, *expected, deviation)
    strength = (
        magnitude
        * compute_weight(metric, alert.labels, is_increase=is_increase)
        * SINGLE_WINDOW_FACTOR
    )
    role = classify_metric(metric)[0]
    # The percentiles of one latency take turns to lead, so a recurrence is matched by role.
    subject = role.value if role in (Role.LATENCY, Role.TRAFFIC) else metric
    return role, strength, f"{subject} {'up' if is_increase else 'down'}"
