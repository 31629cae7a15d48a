"""Makes one incident of a target that is down, whose streams would each open their own.

The first incident leads. The later ones follow it: they are neither recorded nor sent.
"""

from collections.abc import Callable, Collection, Container, Iterable

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, findings
from isolarm.correlation.groups import compute_join_period, is_source_failure
from isolarm.correlation.observations import get_step
from isolarm.engine.explanation import render_summary
from isolarm.engine.incidents.incident import count_resolve_windows
from isolarm.state import SavedDict, State

TARGET_LABELS = ("instance", "host", "hostname", "pod", "container", "node", "service")
"""The first of these that a stream has names its target. Without any, the source is the target."""

SinkSelector = Callable[[Alert, float], Collection[str]]
"""Returns the sinks that would be sent an alert at a time, which is none if it is suppressed."""


class Follower(Struct):
    alert: Alert
    lead_id: str
    release_at: float | None = None
    """Once its lead has resolved: when it is announced after all, unless it resolves too."""


class DownTargets:
    def __init__(self, select_sinks: SinkSelector, open_ids: Container[str], state: State) -> None:
        """`open_ids` holds the announced incidents. These never follow, as they must resolve."""
        self._select_sinks, self._open_ids = select_sinks, open_ids
        self._leads = SavedDict(state.get_child("leads"), str, Alert)
        """The open incident that stands for each target."""
        self._followers = SavedDict(state.get_child("followers"), str, Follower)
        self._covered_sources = SavedDict(state.get_child("covered sources"), str, str)
        """The lead that stands for each source's health alert."""

    def merge_alerts(self, alerts: Iterable[Alert], now: float) -> list[Alert]:
        """Return `alerts` without those of followers, and with the escalations that they cause."""
        merged: list[Alert] = []
        follower_counts: dict[str, int] = {}
        passed_ids: set[str] = set()
        for alert in alerts:
            is_announced = alert.id in self._open_ids or alert.id in passed_ids
            can_follow = alert.status == "firing" and not is_announced
            lead = self._find_lead(alert, now) if can_follow else None
            if lead is None and alert.status == "firing":
                self._followers.pop(alert.id, None)
                self._update_lead(alert)
                passed_ids.add(alert.id)
                merged.append(alert)
            elif lead is not None:
                self._followers[alert.id] = Follower(replace(alert, charts=[]), lead.id)
                follower_counts[lead.id] = follower_counts.get(lead.id, 0) + 1
                if alert.severity == "critical" != lead.severity:
                    merged.append(replace(lead, severity="critical", event="escalated"))
                    self._update_lead(merged[-1])
            elif self._followers.pop(alert.id, None) is None:
                self._remove_lead(alert, now)
                merged.append(alert)
        return [_add_follower_count(alert, follower_counts.get(alert.id, 0)) for alert in merged]

    def is_covered(self, health_alert: Alert, now: float) -> bool:
        """Return whether an open incident already reports the failure in `health_alert`."""
        if not is_source_failure(health_alert):
            return False
        source = health_alert.labels["source"]
        if source not in self._covered_sources:
            leads = (lead for lead in self._leads.values() if lead.source == source)
            if lead := next(
                (lead for lead in leads if self._can_lead(lead, health_alert, now)), None
            ):
                self._covered_sources[source] = lead.id
        return source in self._covered_sources

    def is_target_down(self, alert: Alert) -> bool:
        """Return whether an open incident reports that the target or source of `alert` is down."""
        source_target = _format_source_target(alert.source, alert.labels.get("agent"))
        return _get_target(alert) in self._leads or source_target in self._leads

    def pop_released(self, now: float) -> list[Alert]:
        """Return the followers that are still down, well after their lead has recovered."""
        due = [
            key
            for key, follower in self._followers.items()
            if follower.release_at is not None and follower.release_at <= now
        ]
        return [replace(self._followers.pop(key).alert, event="opened") for key in due]

    def remove_source(self, source: str) -> None:
        for key in [key for key, item in self._followers.items() if item.alert.source == source]:
            del self._followers[key]

    def _find_lead(self, alert: Alert, now: float) -> Alert | None:
        if not _is_down(alert) or is_source_failure(alert):
            return None
        own_lead = self._leads.get(_get_target(alert))
        if own_lead and own_lead.id == alert.id:
            return None
        leads = [self._leads.get(_format_source_target(alert.source, alert.labels.get("agent")))]
        if alert.trigger == "silence":
            leads.append(own_lead)
        return next((lead for lead in leads if lead and self._can_lead(lead, alert, now)), None)

    def _can_lead(self, lead: Alert, alert: Alert, now: float) -> bool:
        """Return whether `alert` began with `lead`, and has no sink that `lead` lacks."""
        delay = abs((alert.started_at - lead.started_at).total_seconds())
        if delay > max(_get_tolerance(alert), _get_tolerance(lead)):
            return False
        if alert.severity == "critical":
            lead = replace(lead, severity="critical")
        return set(self._select_sinks(alert, now)).issubset(self._select_sinks(lead, now))

    def _update_lead(self, alert: Alert) -> None:
        if _is_down(alert):
            self._leads[_get_target(alert)] = replace(alert, charts=[])

    def _remove_lead(self, alert: Alert, now: float) -> None:
        lead = self._leads.get(_get_target(alert))
        if lead and lead.id == alert.id:
            del self._leads[_get_target(alert)]
        if self._covered_sources.get(alert.source) == alert.id:
            del self._covered_sources[alert.source]
        for key, follower in self._followers.items() if _is_down(alert) else ():
            if follower.lead_id == alert.id:
                follower.release_at = now + _get_release_delay(follower.alert)
                self._followers.mark_changed(key)


def _is_down(alert: Alert) -> bool:
    """Return whether `alert` reports missing data, a failed scrape or a failing source."""
    is_failed_scrape = bool(alert.causes) and alert.causes[0].metric.partition("{")[0] == "up"
    return alert.trigger == "silence" or is_failed_scrape or is_source_failure(alert)


def _get_tolerance(alert: Alert) -> float:
    timeouts = (item.duration for item in alert.findings if isinstance(item, findings.NoData))
    return max([compute_join_period(get_step(alert)), *timeouts])


def _get_release_delay(alert: Alert) -> float:
    """Include the windows that an incident on `up` needs to resolve once its target recovers."""
    step = get_step(alert)
    return _get_tolerance(alert) + (step * count_resolve_windows(step) if step > 0 else 0.0)


def _format_source_target(source: str, agent: str | None) -> str:
    return repr((source, agent))


def _get_target(alert: Alert) -> str:
    labels = alert.labels
    if is_source_failure(alert):
        return _format_source_target(labels["source"], labels.get("agent"))
    name = next((name for name in TARGET_LABELS if name in labels), "")
    return repr((alert.source, labels.get("agent"), labels.get(name)))


def _add_follower_count(alert: Alert, count: int) -> Alert:
    if not count or not alert.findings or alert.status != "firing":
        return alert
    facts = [*alert.findings, findings.SharedGap(count)]
    return replace(alert, findings=facts, summary=render_summary(facts))
