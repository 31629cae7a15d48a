"""The notifier's view of agents and workers, from their heartbeats, and their health alerts."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import get_args

from msgspec.structs import replace

from isolarm.alerting.manager import AlertManager
from isolarm.cluster.messages import AgentReport, WorkerHeartbeat, WorkerPart
from isolarm.config.loading import Config
from isolarm.engine.detection.status import StreamCounts
from isolarm.engine.windowing.windower import DAY
from isolarm.query.models import SourceReport, SourceState, WorkerReport, to_datetime
from isolarm.state import SavedDict, State
from isolarm.util.durations import format_duration

AGENT_RETENTION = DAY
PROBLEM_EXPIRY_SECONDS = 30.0
"""A problem is resolved once no worker has reported it for this many seconds."""
STALL_SECONDS = 15.0
"""If the notifier itself pauses for this many seconds, every agent's timeout restarts."""


class Membership:
    def __init__(self, config: Config, alerts: AlertManager, state: State, now: float) -> None:
        assert config.cluster is not None
        self._timeout, self._configured_sources = config.cluster.agent_timeout, set(config.sources)
        self._alerts = alerts
        self._source_names = SavedDict(state, str, list[str])
        """The names of each agent's sources."""
        self._last_seen = dict.fromkeys(self._source_names, now)
        self._sources: dict[str, list[SourceReport]] = {}
        self._workers: dict[str, WorkerHeartbeat] = {}
        self._reported_at: dict[str, float] = dict.fromkeys(get_args(WorkerPart), now)
        self._checked_at = now

    def record_heartbeat(self, heartbeat: AgentReport | WorkerHeartbeat, now: float) -> None:
        if isinstance(heartbeat, WorkerHeartbeat):
            self._workers[heartbeat.report.id] = heartbeat
            for part, message in heartbeat.problems.items():
                self._reported_at[part] = now
                self._alerts.report_health({"part": part}, message, now)
            return
        name, sources = heartbeat.name, [source.name for source in heartbeat.sources]
        self._last_seen[name], self._sources[name] = now, heartbeat.sources
        if self._source_names.get(name) != sources:
            self._source_names[name] = sources
        self._resolve_alerts(
            name, now, except_labels=[problem.labels for problem in heartbeat.problems]
        )
        for problem in heartbeat.problems:
            self._alerts.report_health(problem.labels, problem.summary, now, problem.severity)

    def check_timeouts(self, workers: Collection[str], now: float) -> None:
        """Raise and resolve timeout alerts. `workers` holds the ids with a valid lease."""
        if not 0 <= now - self._checked_at < STALL_SECONDS:
            self._last_seen = dict.fromkeys(self._last_seen, now)
        self._checked_at = now
        for name, last_seen in list(self._last_seen.items()):
            if now - last_seen > AGENT_RETENTION + (self._timeout or 0):
                del self._last_seen[name], self._source_names[name]
                self._sources.pop(name, None)
                self._resolve_alerts(name, now, except_labels=[])
            elif self._timeout and now - last_seen > self._timeout:
                problem = f"the agent {name} has been silent for {format_duration(self._timeout)}"
                self._alerts.report_health({"agent": name, "part": "heartbeat"}, problem, now)
        self._workers = {key: self._workers[key] for key in self._workers if key in workers}
        for part, reported_at in self._reported_at.items():
            if now - reported_at > PROBLEM_EXPIRY_SECONDS:
                self._alerts.report_health({"part": part}, None, now)

    def list_source_names(self) -> list[str]:
        return sorted(self._configured_sources.union(*self._source_names.values()))

    def list_worker_reports(self) -> list[WorkerReport]:
        return [self._workers[key].report for key in sorted(self._workers)]

    def list_source_reports(self) -> list[SourceReport]:
        """Return one report for each source name, summed over all agents."""
        reports: dict[str, list[SourceReport]] = defaultdict(list)
        for sources in self._sources.values():
            for source in sources:
                reports[source.name].append(source)
        counts: dict[str, StreamCounts] = defaultdict(StreamCounts)
        for heartbeat in self._workers.values():
            for name, worker_counts in heartbeat.stream_counts.items():
                counts[name] += worker_counts
        return [_merge_reports(reports[name], counts[name]) for name in sorted(reports)]

    def _resolve_alerts(self, agent: str, now: float, except_labels: list[dict[str, str]]) -> None:
        for problem in self._alerts.list_health_alerts():
            if problem.labels.get("agent") == agent and problem.labels not in except_labels:
                self._alerts.report_health(problem.labels, None, now)


def _merge_reports(reports: list[SourceReport], counts: StreamCounts) -> SourceReport:
    streams, learning = counts.streams, counts.learning
    state: SourceState = "watching" if learning < streams else "learning" if streams else "waiting"
    degraded_states = [
        report.state for report in reports if report.state in ("failing", "catching up")
    ]
    latest = max(reports, key=lambda report: report.last_error_at or to_datetime(0))
    return replace(
        latest,
        state=max(degraded_states, default=state),
        formats=sorted({name for report in reports for name in report.formats}),
        streams=streams,
        learning=learning,
        warm_up_seconds=counts.warm_up_seconds,
        series=counts.series,
        last_window=to_datetime(counts.last_window) if streams else None,
        received=dict(sum((Counter(report.received) for report in reports), Counter())),
        dropped=dict(sum((Counter(report.dropped) for report in reports), Counter())),
    )
