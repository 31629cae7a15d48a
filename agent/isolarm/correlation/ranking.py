"""Ranks the streams of a group by how likely each is to be the root cause."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from isolarm.api import ChangeEvent, Suspect, findings
from isolarm.api.groups import SuspectReason
from isolarm.correlation.events import count_matches
from isolarm.correlation.metric_roles import Role
from isolarm.correlation.observations import Observation
from isolarm.correlation.topology import DependencyGraph
from isolarm.engine.explanation import render_summary
from isolarm.util.durations import format_duration
from isolarm.util.formatting import format_stream_name

MAX_SUSPECTS = 5
OTHER_ROLE_WEIGHT = 0.3
"""The weight of a stream's second strongest role: two kinds of harm corroborate each other."""
CONTENDER_FRACTION = 0.5
"""Streams below this fraction of the top score do not count as first."""
LAG_FACTOR, MAX_LAG_WINDOWS = 0.85, 4
"""The score is multiplied by this for each window by which a stream follows the first."""
DEPENDENCY_FRACTION = 0.4
"""A dependency explains a stream if it has at least this fraction of that stream's score."""
DEPENDENT_FACTOR, INHERITED_FRACTION = 0.4, 1.0
CHANGE_FACTOR, NO_INCIDENT_FACTOR = 1.3, 0.9
LIKELY_MARGIN, MIN_LIKELY_SCORE = 1.3, 2.0


@dataclass(slots=True)
class Candidate:
    lead: Observation
    """The stream's strongest observation."""
    incident: Observation | None
    """The strongest of the stream's incidents."""
    score: float
    start: float
    reasons: list[SuspectReason] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.lead.labels.get("service") or format_stream_name(
            self.lead.source, self.lead.labels
        )


def rank_candidates(
    observations: Iterable[Observation], graph: DependencyGraph, events: Sequence[ChangeEvent]
) -> list[Candidate]:
    """Return a candidate for each stream, likeliest first."""
    by_stream = defaultdict(list)
    for observation in observations:
        by_stream[observation.stream].append(observation)
    candidates = [_create_candidate(items) for _, items in sorted(by_stream.items())]
    min_score = CONTENDER_FRACTION * max(candidate.score for candidate in candidates)
    contenders = [candidate for candidate in candidates if candidate.score >= min_score]
    if graph:
        _apply_dependencies(candidates, graph)
    _apply_order(candidates, contenders)
    for candidate in candidates if events else ():
        _apply_events(candidate, events)
    return sorted(candidates, key=lambda candidate: -candidate.score)


def is_cause_likely(candidates: Sequence[Candidate]) -> bool:
    """Return whether the first candidate has a reason besides its size, and a clear margin."""
    first, runner_up = candidates[0], max((item.score for item in candidates[1:]), default=0.0)
    kinds = {reason.kind for reason in first.reasons} - {"no_incident", "no_data"}
    is_explained = bool(kinds - {"failure"}) or (bool(kinds) and first.lead.is_log_finding)
    is_clear = first.score >= max(MIN_LIKELY_SCORE, LIKELY_MARGIN * runner_up)
    return len(candidates) > 1 and is_explained and is_clear


def create_suspects(candidates: Sequence[Candidate]) -> list[Suspect]:
    suspects = []
    for rank, candidate in enumerate(candidates[:MAX_SUSPECTS]):
        lead, incident, reasons = candidate.lead, candidate.incident, candidate.reasons
        if not reasons or (len(reasons) == 1 and incident is None):
            reasons = [SuspectReason("largest" if rank == 0 else "coincident"), *reasons]
        # An incident's summary has the details from the log, such as the route.
        shown = incident if incident and incident.role is lead.role else lead
        suspect = Suspect(
            source=lead.source,
            labels=lead.labels,
            metric=shown.metric,
            reason="; ".join(map(render_reason, reasons)),
            reasons=reasons,
            summary=_render_observation(shown),
            incident_id=incident.incident_id if incident else None,
        )
        suspects.append(suspect)
    return suspects


def render_reason(reason: SuspectReason) -> str:
    duration = format_duration(reason.seconds or 0)
    when = f"{duration} earlier" if reason.seconds else "at that time"
    return {
        "first": f"began {duration} before {reason.subject}",
        "largest": "has the largest harmful change",
        "coincident": "moved at the same time",
        "resource": "is short of a resource",
        "failure": "reports failures",
        "no_data": "has stopped reporting",
        "dependency": f"{reason.subject} depends on it",
        "change": f"{reason.subject} ({when})",
        "no_incident": "opened no incident",
    }[reason.kind]


def _render_observation(observation: Observation) -> str:
    if (cause := observation.cause) is None:
        return observation.summary
    finding = findings.OutOfRange(metric=cause.metric, value=cause.value, expected=cause.expected)
    return render_summary([finding])


def _create_candidate(observations: list[Observation]) -> Candidate:
    observations.sort(key=lambda item: (-item.strength, item.key))
    incident = next((item for item in observations if item.incident_id), None)
    # The counts of a log only repeat what its finding says, in units that are not comparable.
    observations = [item for item in observations if item.is_log_finding] or observations
    lead = observations[0]
    other = next((item.strength for item in observations if item.role is not lead.role), 0.0)
    min_strength = CONTENDER_FRACTION * lead.strength
    start = min(item.start for item in observations if item.strength >= min_strength)
    candidate = Candidate(lead, incident, lead.strength + OTHER_ROLE_WEIGHT * other, start)
    if lead.metric is None:
        candidate.reasons.append(SuspectReason("no_data"))
    elif lead.is_harmful and lead.role is Role.RESOURCE:
        candidate.reasons.append(SuspectReason("resource"))
    elif lead.is_harmful and lead.role is Role.FAILURE:
        candidate.reasons.append(SuspectReason("failure"))
    if incident is None:
        candidate.reasons.append(SuspectReason("no_incident"))
        candidate.score *= NO_INCIDENT_FACTOR
    return candidate


def _apply_order(candidates: list[Candidate], contenders: list[Candidate]) -> None:
    first = min(contenders, key=lambda candidate: (candidate.start, -candidate.score))

    def count_lag_windows(candidate: Candidate) -> float:
        # An onset is known only to within the longer of the two windows.
        step = max(candidate.lead.step, first.lead.step, 1.0)
        return min(max(candidate.start - first.start, 0.0) // step, MAX_LAG_WINDOWS)

    others = [item for item in candidates if item is not first]
    rivals = [item for item in contenders if item is not first] or [
        item for item in others if item.incident
    ]
    second = min(rivals, key=lambda candidate: candidate.start, default=None)
    if second and count_lag_windows(second):
        first.reasons.insert(0, SuspectReason("first", second.name, second.start - first.start))
    for candidate in others:
        candidate.score *= LAG_FACTOR ** count_lag_windows(candidate)


def _apply_dependencies(candidates: list[Candidate], graph: DependencyGraph) -> None:
    """Demote each stream that depends on a harmed one, so that the deepest is first."""
    nodes = [(item, graph.find_node(item.lead.source, item.lead.labels)) for item in candidates]
    known = sorted(((item, node) for item, node in nodes if node), key=lambda pair: -pair[0].score)
    scores = {id(item): item.score for item in candidates}
    for dependent, dependent_node in known:
        upstream = [
            item
            for item, node in known
            if item.lead.is_harmful
            and item.lead.role is not Role.TRAFFIC
            and scores[id(item)] >= DEPENDENCY_FRACTION * scores[id(dependent)]
            and graph.is_upstream(node, dependent_node)
        ]
        if upstream:
            dependent.score *= DEPENDENT_FACTOR
        for item in upstream:
            if not any(reason.kind == "dependency" for reason in item.reasons):
                item.reasons.insert(0, SuspectReason("dependency", dependent.name))
                item.score += INHERITED_FRACTION * max(scores[id(dependent)] - item.score, 0.0)


def _apply_events(candidate: Candidate, events: Sequence[ChangeEvent]) -> None:
    for event in events:
        if count_matches(event, candidate.lead.source, candidate.lead.labels):
            seconds = max(round(candidate.start - event.time.timestamp()), 0)
            candidate.reasons.append(SuspectReason("change", event.text, float(seconds)))
            candidate.score *= CHANGE_FACTOR
            return
