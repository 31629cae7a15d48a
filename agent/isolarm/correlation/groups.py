"""The stored state of a group, and the rules by which an incident joins one."""

import heapq
from enum import IntEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, findings
from isolarm.correlation.observations import Observation, observe_alert
from isolarm.correlation.topology import DependencyGraph, get_scope, is_scope_compatible
from isolarm.delivery.settings import HEALTH_SOURCE

MIN_JOIN_SECONDS, JOIN_WINDOWS = 60.0, 4
"""Incidents coincide if they begin within this many windows, or seconds, of each other."""
SPAN_FACTOR = 3
"""An outage spreads for this many such periods at most, so that a chain of coincidences ends."""
MAX_DEPENDENCY_DELAY_SECONDS = 3600.0
MIN_COINCIDENCES = 2
"""Two streams are related once this many of their earlier incidents have coincided."""
MIN_INDEPENDENT_ONSETS = 4
"""Two streams are independent once each has had this many incidents, with none coinciding."""
MAX_OBSERVATIONS = 32
MAX_PROFILE_ITEMS = 64
CHRONIC_FACTOR = 0.5

Category = Literal["outage", "forecast", "health"]
_IDENTITY_LABELS = ("host", "hostname", "instance", "node", "pod", "container", "service", "app")


class Link(IntEnum):
    """The strength of the evidence that an incident belongs to a group."""

    NONE = 0
    TIME = 1
    RELATED = 2
    DEPENDENCY = 3


class Onset(Struct):
    """An incident as it opens or escalates, with the attributes by which it is grouped."""

    observation: Observation
    time: float
    category: Category
    scope: dict[str, str]
    node: str | None
    values: list[str]
    """Its stream, the labels that identify a machine or service, and its dominant field values."""
    earlier_times: list[float]
    """When the stream's latest incidents began."""

    @classmethod
    def from_alert(
        cls, alert: Alert, graph: DependencyGraph, earlier_times: list[float]
    ) -> "Onset":
        observation, labels, source = observe_alert(alert), alert.labels, alert.source
        category: Category = "forecast" if alert.trigger == "forecast" else "outage"
        if is_source_failure(alert):
            source = labels["source"]
        elif source == HEALTH_SOURCE:
            category = "health"
        time = observation.start
        if alert.event == "escalated" and alert.measured_at:
            time = alert.measured_at.timestamp() - observation.step
        values = [
            observation.stream,
            *(labels[name] for name in _IDENTITY_LABELS if name in labels),
        ]
        values += [
            item.value for item in alert.findings if isinstance(item, findings.DominantValue)
        ]
        node = graph.find_node(source, labels)
        return cls(observation, time, category, get_scope(labels), node, values, earlier_times)


class GroupState(Struct):
    """A group since it last opened. Only `occurrences` carries over when it reopens."""

    category: Category
    occurrences: list[float]
    """The times at which the group has opened, within a day of the last."""
    started_at: float
    first_onset: float
    last_onset: float
    """These two span the latest burst of onsets, which further incidents can join."""
    updated_at: float
    step: float = 0.0
    ended_at: float = 0.0
    incident_count: int = 0
    open_count: int = 0
    acknowledged_by: str | None = None
    scope: dict[str, str] = {}
    nodes: list[str] = []
    values: list[str] = []
    earlier_times: list[float] = []
    """When the earlier incidents of the first member's stream began."""
    observations: dict[str, Observation] = {}
    announced_stream: str = ""
    """The stream of the first suspect in the group's latest alert."""
    update_count: int = 0
    """How often movements alone have changed the first suspect."""

    def add_onset(self, onset: Onset) -> None:
        observation = onset.observation
        self.step = max(self.step, observation.step)
        if onset.time > self.last_onset + compute_join_period(self.step):
            self.first_onset = onset.time
        self.first_onset = min(self.first_onset, onset.time)
        self.last_onset = max(self.last_onset, onset.time)
        self.started_at = min(self.started_at, observation.start)
        self.scope = onset.scope | self.scope
        _extend_bounded(self.nodes, [onset.node] if onset.node else [])
        _extend_bounded(self.values, onset.values)
        if previous := self.observations.get(observation.key):
            observation.strength = max(observation.strength, previous.strength)
        self.observations[observation.key] = observation

    def add_movement(self, observation: Observation, graph: DependencyGraph) -> bool:
        """Add a run as evidence if it can belong to this group, and return whether it can."""
        period = compute_join_period(max(self.step, observation.step))
        node = graph.find_node(observation.source, observation.labels)
        if (
            self.category != "outage"
            or observation.start > self.last_onset + period
            or not is_scope_compatible(self.scope, observation.labels)
            or self._is_disconnected(node, graph)
        ):
            return False
        observation = replace(observation)
        if observation.start < self.first_onset - period:  # It was there before, and did no harm.
            observation.start = self.first_onset
            observation.strength *= CHRONIC_FACTOR
        previous = self.observations.get(observation.key)
        if previous is None or previous.strength < observation.strength:
            self.observations[observation.key] = observation
        return True

    def is_collecting(self, time: float) -> bool:
        """Return whether movements at `time` are evidence about this group."""
        period = compute_join_period(self.step)
        return self.first_onset - period <= time <= self.last_onset + period + self.step

    def evict_observations(self) -> None:
        """Keep the strongest observations, and in any case the strongest incident."""
        if len(self.observations) > MAX_OBSERVATIONS:
            ranked = [(item.strength, key) for key, item in self.observations.items()]
            incident = max(item for item in ranked if self.observations[item[1]].incident_id)
            kept = [incident, *heapq.nlargest(MAX_OBSERVATIONS - 1, ranked)]
            self.observations = {key: self.observations[key] for _, key in kept}

    def find_link(self, onset: Onset, graph: DependencyGraph) -> Link:
        if onset.category != self.category or onset.category == "health":
            return Link.NONE
        period = compute_join_period(max(self.step, onset.observation.step))
        delay = max(onset.time - self.last_onset, self.first_onset - onset.time)
        if delay > max(SPAN_FACTOR * period, MAX_DEPENDENCY_DELAY_SECONDS):
            return Link.NONE
        coincidence_count = self._count_coincidences(onset, period)
        is_habitual = coincidence_count >= MIN_COINCIDENCES
        if not is_scope_compatible(self.scope, onset.scope) and not is_habitual:
            return Link.NONE
        node, is_near = onset.node, delay <= SPAN_FACTOR * period
        is_dependent = node and any(graph.is_upstream(other, node) for other in self.nodes)
        if is_dependent and (is_near or self.open_count):
            return Link.DEPENDENCY
        is_related = is_habitual or not set(onset.values).isdisjoint(self.values)
        is_coincident = delay <= period and onset.time - self.first_onset <= SPAN_FACTOR * period
        if is_related or (node and any(graph.are_related(other, node) for other in self.nodes)):
            is_spreading = (
                self.open_count and abs(onset.time - self.started_at) <= SPAN_FACTOR * period
            )
            return Link.RELATED if is_coincident or is_spreading else Link.NONE
        onset_count = min(len(self.earlier_times), len(onset.earlier_times))
        is_independent = onset_count >= MIN_INDEPENDENT_ONSETS and not coincidence_count
        if is_independent or self._is_disconnected(node, graph):
            return Link.NONE
        return Link.TIME if is_coincident else Link.NONE

    def _is_disconnected(self, node: str | None, graph: DependencyGraph) -> bool:
        if node is None or not self.nodes:
            return False
        return not any(graph.are_connected(other, node) for other in self.nodes)

    def _count_coincidences(self, onset: Onset, period: float) -> int:
        return sum(
            any(abs(time - other) <= period for other in self.earlier_times)
            for time in onset.earlier_times
        )


def compute_join_period(step: float) -> float:
    return max(MIN_JOIN_SECONDS, JOIN_WINDOWS * step)


def is_source_failure(alert: Alert) -> bool:
    """Return whether `alert` is the health alert of a source that cannot read its input."""
    is_health = alert.source == HEALTH_SOURCE
    return is_health and alert.labels.get("part") == "health" and "source" in alert.labels


def _extend_bounded(items: list[str], added: list[str]) -> None:
    items += [item for item in added if item not in items][: MAX_PROFILE_ITEMS - len(items)]
