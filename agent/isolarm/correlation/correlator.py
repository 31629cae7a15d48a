"""Owns the membership and the status of groups. Its decisions depend on event time only."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, ChangeEvent, Group
from isolarm.correlation import ranking
from isolarm.correlation.events import EventLog, count_matches
from isolarm.correlation.groups import GroupState, Link, Onset, compute_join_period
from isolarm.correlation.joint import JointDetector
from isolarm.correlation.runs import Run, RunTracker
from isolarm.correlation.topology import DependencyGraph, format_stream_key
from isolarm.delivery.settings import CorrelationSettings
from isolarm.engine.signals import MovementWindow, Signals
from isolarm.state import SavedDict, State

DAY = 86400.0
REOPEN_SECONDS = 6 * 3600.0
"""A recurrence within this long of a group's end reopens it."""
MAX_RESOLVED_GROUPS = 2000
"""Resolved groups are kept for a day, up to this count."""
MAX_CANDIDATE_GROUPS = 32
"""An incident is compared with this many of the latest groups, and with those of its scope."""
MAX_STREAM_HISTORIES, MAX_STREAM_ONSETS = 10_000, 8
MAX_GROUP_EVENTS = 3
MAX_SUSPECT_UPDATES, SUSPECT_UPDATE_MARGIN = 2, 1.1
"""A new first suspect is announced if its score exceeds the previous one's by this factor."""
EXPIRY_INTERVAL = 600.0


class Member(Struct, array_like=True):
    group_id: str
    index: int
    is_open: bool


class StreamHistory(Struct, array_like=True):
    group_id: str
    """The group of the stream's latest incident."""
    onset_times: list[float]


class Correlator:
    def __init__(self, state: State) -> None:
        self._groups = SavedDict(state.get_child("groups"), str, GroupState)
        self._members = SavedDict(state.get_child("members"), str, Member)
        self._histories = SavedDict(state.get_child("streams"), str, StreamHistory)
        self._runs = RunTracker(state.get_child("runs"))
        self._joint = JointDetector(self._runs, state.get_child("joint"))
        self.events = EventLog(state.get_child("events"))
        self._incident_ids: dict[str, list[str]] = defaultdict(list)
        for key, member in sorted(self._members.items(), key=lambda item: item[1].index):
            self._incident_ids[member.group_id].append(key)
        self._latest_ids: dict[str, None] = {}
        """The ids of all groups, the one with the latest onset last."""
        self._scope_groups: dict[str, str] = {}
        """The id of the latest group of each scope."""
        for key in sorted(self._groups, key=lambda key: (self._groups[key].last_onset, key)):
            self._mark_latest(key)
        self._revised_ids: dict[str, None] = {}
        self._expired_at = -math.inf
        self.configure(CorrelationSettings())

    def configure(self, settings: CorrelationSettings) -> None:
        self._settings, self._graph = settings, DependencyGraph(settings.depends_on)

    def add_alerts(
        self, alerts: Sequence[Alert], now: float, signals: Signals | None = None
    ) -> list[Alert]:
        """Return `alerts` with their groups, and the joint incidents that `signals` open."""
        signals = signals or Signals()
        for event in signals.events:
            self.events.add(event)
        grouped = []
        for time, simultaneous, windows in _merge_by_time(alerts, signals.windows):
            runs = [run for window in windows for run in self._runs.add_window(window, now)]
            self._add_simultaneous(simultaneous, time, now)
            if runs and (joint := self._add_runs(runs, time)):
                self._add_simultaneous([joint], time, now)
                simultaneous.append(joint)
            grouped += self._attach_groups(simultaneous)
        if abs(now - self._expired_at) >= EXPIRY_INTERVAL and alerts:
            self._expire_groups(now)
        return grouped

    def learn_signals(self, signals: Signals, now: float) -> None:
        """Record the `signals` of a source's history, which open no incident."""
        for event in signals.events:
            self.events.add(event)
        for window in signals.windows:
            self._runs.add_window(window, now)

    def pop_joint_resolutions(
        self, now: float, is_target_down: Callable[[Alert], bool]
    ) -> list[Alert]:
        """Return the resolutions of joint incidents that are due, to pass to `add_alerts`."""
        return self._joint.pop_resolutions(now, is_target_down)

    def pop_revised_ids(self) -> list[str]:
        """Return the groups whose first suspect has changed since their latest alert."""
        revised_ids, self._revised_ids = list(self._revised_ids), {}
        return revised_ids

    def get_group(self, group_id: str) -> Group | None:
        """Return the current snapshot of a group that is open, or that resolved within a day."""
        group = self._groups.get(group_id)
        if group is None:
            return None
        candidates, events = self._rank_group(group)
        return Group(
            id=group_id,
            incident_count=group.incident_count,
            acknowledged_by=group.acknowledged_by,
            suspects=ranking.create_suspects(candidates),
            is_cause_likely=ranking.is_cause_likely(candidates),
            status="firing" if group.open_count else "resolved",
            open_count=group.open_count,
            started_at=datetime.fromtimestamp(group.started_at, UTC),
            occurrence_count=len(group.occurrences),
            events=events[:MAX_GROUP_EVENTS],
        )

    def get_group_id(self, incident_id: str) -> str | None:
        member = self._members.get(incident_id)
        return member.group_id if member else None

    def list_group_ids(self) -> list[str]:
        return list(self._groups)

    def list_incident_ids(self, group_id: str) -> list[str]:
        """Return the incidents since the group last opened, in the order in which they joined."""
        return list(self._incident_ids.get(group_id, ()))

    def set_acknowledged_by(self, group_id: str, user: str | None) -> None:
        """Record or, with None, undo an acknowledgement. Reopening the group clears it."""
        self._groups[group_id].acknowledged_by = user
        self._groups.mark_changed(group_id)

    def _add_simultaneous(self, alerts: list[Alert], time: float, now: float) -> None:
        onsets = [self._create_onset(alert) for alert in alerts if alert.status == "firing"]
        # The strongest decides whether the incidents are a recurrence, whatever their order.
        onsets.sort(key=lambda onset: (-onset.observation.strength, onset.observation.key))
        group_ids = dict.fromkeys([self._add_onset(onset, now) for onset in onsets])
        runs = list(self._runs.iter_recent(time)) if onsets else []
        for group_id in group_ids:
            group = self._groups[group_id]
            for run in runs:
                group.add_movement(run.observation, self._graph)
            self._save_group(group_id)
        for alert in alerts:
            if alert.status == "resolved":
                self._resolve_member(alert, now)

    def _create_onset(self, alert: Alert) -> Onset:
        history = self._histories.get(format_stream_key(alert.source, alert.labels))
        start = alert.started_at.timestamp()
        cutoff = start - compute_join_period(0)
        earlier_times = [time for time in history.onset_times if time < cutoff] if history else []
        return Onset.from_alert(alert, self._graph, earlier_times)

    def _add_onset(self, onset: Onset, now: float) -> str:
        observation = onset.observation
        member = self._members.get(observation.key)
        group_id = member.group_id if member else self._select_group(onset, now)
        group = self._groups[group_id]
        if member is None or not member.is_open:
            group.open_count += 1
        if member is None:
            self._incident_ids[group_id].append(observation.key)
            group.incident_count += 1
            self._record_history(onset, group_id)
        index = member.index if member else group.incident_count
        self._members[observation.key] = Member(group_id, index, True)
        group.add_onset(onset)
        group.updated_at = now
        self._mark_latest(group_id)
        return group_id

    def _select_group(self, onset: Onset, now: float) -> str:
        """Return the id of the group that `onset` joins, reopens or starts."""
        history = self._histories.get(onset.observation.stream)
        own_id = history.group_id if history else ""
        candidate_ids = [
            *self._list_latest_ids(),
            self._scope_groups.get(repr(onset.scope), ""),
            own_id,
        ]
        links = {
            key: self._groups[key].find_link(onset, self._graph)
            for key in dict.fromkeys(candidate_ids)
            if key in self._groups
        }
        best_id = max(links, key=links.__getitem__, default=None)
        if best_id and links[best_id] is not Link.NONE:
            return best_id
        previous, occurrences = self._groups.get(own_id), [onset.time]
        if previous and _is_recurrence(onset, previous):
            if previous.open_count:
                return own_id
            group_id = own_id
            occurrences[:0] = [time for time in previous.occurrences if onset.time - time < DAY]
        else:
            key = f"group {onset.observation.key}"
            group_id = hashlib.sha256(key.encode()).hexdigest()[:12]
        self._remove_members(group_id)
        start = onset.observation.start
        group = GroupState(onset.category, occurrences, start, onset.time, onset.time, now)
        group.earlier_times = onset.earlier_times
        self._groups[group_id] = group
        return group_id

    def _record_history(self, onset: Onset, group_id: str) -> None:
        histories, stream = self._histories, onset.observation.stream
        histories.pop(stream, None)
        times = [*onset.earlier_times, onset.time][-MAX_STREAM_ONSETS:]
        histories[stream] = StreamHistory(group_id, times)
        if len(histories) > MAX_STREAM_HISTORIES:
            del histories[next(iter(histories))]

    def _resolve_member(self, alert: Alert, now: float) -> None:
        self._joint.remove_incident(alert.id)
        member = self._members.get(alert.id)
        if member and member.is_open:
            self._members[alert.id] = replace(member, is_open=False)
            group = self._groups[member.group_id]
            group.open_count -= 1
            group.ended_at = max(group.ended_at, (alert.ended_at or alert.detected_at).timestamp())
            group.updated_at = now
            self._groups.mark_changed(member.group_id)

    def _add_runs(self, runs: list[Run], time: float) -> Alert | None:
        """Add `runs` to the groups that they coincide with; return a joint incident, if any."""
        groups = {key: self._groups[key] for key in self._list_latest_ids()}
        groups = {key: item for key, item in groups.items() if item.is_collecting(time)}
        groups = {key: item for key, item in groups.items() if item.open_count}
        is_checked = self._settings.joint and any(run.window_count > 1 for run in runs)
        unexplained = []
        for run in self._runs.iter_recent(time) if is_checked else runs:
            added = [group.add_movement(run.observation, self._graph) for group in groups.values()]
            if is_checked and not any(added) and not self._has_incident(run):
                unexplained.append(run)
        for group_id in groups:
            self._save_group(group_id)
            self._check_first_suspect(group_id)
        return self._joint.check_runs(unexplained, time)

    def _check_first_suspect(self, group_id: str) -> None:
        group = self._groups[group_id]
        if group.announced_stream and group.update_count < MAX_SUSPECT_UPDATES:
            candidates = self._rank_group(group)[0]
            scores = {candidate.lead.stream: candidate.score for candidate in candidates}
            if candidates[0].score > SUSPECT_UPDATE_MARGIN * scores.get(group.announced_stream, 0):
                group.announced_stream = candidates[0].lead.stream
                group.update_count += 1
                self._revised_ids[group_id] = None

    def _has_incident(self, run: Run) -> bool:
        """Return whether the group of the stream's latest incident was open during `run`.

        In a backlog, an incident's resolution arrives before its last movements are checked.
        """
        history = self._histories.get(run.observation.stream)
        group = self._groups.get(history.group_id) if history else None
        if group is None:
            return False
        return group.open_count > 0 or group.ended_at > run.observation.start

    def _save_group(self, group_id: str) -> None:
        group = self._groups[group_id]
        group.evict_observations()
        self._groups.mark_changed(group_id)

    def _rank_group(self, group: GroupState) -> tuple[list[ranking.Candidate], list[ChangeEvent]]:
        observations = group.observations.values()
        events = [
            event
            for event in self.events.list_preceding(group.started_at, group.step)
            if group.category != "health"
            and any(
                item.incident_id and count_matches(event, item.source, item.labels) is not None
                for item in observations
            )
        ]
        return ranking.rank_candidates(observations, self._graph, events), events

    def _attach_groups(self, alerts: list[Alert]) -> list[Alert]:
        group_ids = [self.get_group_id(alert.id) or "" for alert in alerts]
        groups = {key: self.get_group(key) for key in set(group_ids)}
        for key, group in groups.items():
            if group:
                first = group.suspects[0]
                self._groups[key].announced_stream = format_stream_key(first.source, first.labels)
                self._groups.mark_changed(key)
                self._revised_ids.pop(key, None)
        return [
            replace(alert, group=groups[key]) for alert, key in zip(alerts, group_ids, strict=True)
        ]

    def _list_latest_ids(self) -> list[str]:
        return list(itertools.islice(reversed(self._latest_ids), MAX_CANDIDATE_GROUPS))

    def _mark_latest(self, group_id: str) -> None:
        self._latest_ids.pop(group_id, None)
        self._latest_ids[group_id] = None
        self._scope_groups[repr(self._groups[group_id].scope)] = group_id

    def _remove_members(self, group_id: str) -> None:
        for incident_id in self._incident_ids.pop(group_id, ()):
            del self._members[incident_id]

    def _expire_groups(self, now: float) -> None:
        self._expired_at = now
        resolved = [key for key in self._latest_ids if not self._groups[key].open_count]
        for index, key in enumerate(reversed(resolved)):
            if index >= MAX_RESOLVED_GROUPS or now - self._groups[key].updated_at > DAY:
                self._remove_members(key)
                del self._groups[key], self._latest_ids[key]
        scope_groups = self._scope_groups.items()
        self._scope_groups = {scope: key for scope, key in scope_groups if key in self._groups}


def _is_recurrence(onset: Onset, group: GroupState) -> bool:
    """Return whether `onset` repeats the group's strongest incident, or the one that led it."""
    if not group.open_count and onset.time - group.ended_at > REOPEN_SECONDS:
        return False
    incidents = [item for item in group.observations.values() if item.incident_id]
    strongest = max(incidents, key=lambda item: (item.strength, item.key))
    first = min(incidents, key=lambda item: (item.start, -item.strength))
    return onset.observation.signature in (strongest.signature, first.signature)


def get_event_time(alert: Alert) -> float:
    """Return the time in the data at which `alert` arose."""
    return (alert.ended_at or alert.measured_at or alert.detected_at).timestamp()


def _merge_by_time(
    alerts: Sequence[Alert], windows: Sequence[MovementWindow]
) -> Iterator[tuple[float, list[Alert], list[MovementWindow]]]:
    """Yield the alerts and windows of each event time. A source's alerts keep their order."""
    items: dict[float, tuple[list[Alert], list[MovementWindow]]] = defaultdict(lambda: ([], []))
    source_times: dict[str, float] = {}
    for alert in alerts:
        time = max(get_event_time(alert), source_times.get(alert.source, -math.inf))
        source_times[alert.source] = time
        items[time][0].append(alert)
    for window in windows:
        items[window.end][1].append(window)
    return ((time, *items[time]) for time in sorted(items))
