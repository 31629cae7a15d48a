"""The config sections for routes, inhibition, maintenance and sinks."""

import re
from collections.abc import Collection, Mapping
from datetime import time
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import quote

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, HttpUrl, UrlConstraints, model_validator

from isolarm.api import Alert, Duration, Options, Sink, Zone
from isolarm.api.alerts import Severity
from isolarm.registry import PluginSpec
from isolarm.util.masking import MASK
from isolarm.util.validation import as_list, suggest_name

HEALTH_SOURCE = "isolarm"
"""The source of alerts about the daemon's own health."""

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_Problem = tuple[tuple[str | int, ...], str]
"""The path of a config key, and an error message."""


def _parse_time_of_day(value: Any) -> time:
    if parts := re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", str(value)):
        return time(int(parts[1]), int(parts[2]), int(parts[3] or 0))
    raise ValueError("write a time of day as hours and minutes, such as 02:30 or 22:00")


def _normalize_weekday(value: Any) -> Any:
    return value.lower()[:3] if isinstance(value, str) else value


_Item = TypeVar("_Item")
OneOrMore = Annotated[list[_Item], BeforeValidator(as_list)]


def _match_any(text: str, patterns: list[str]) -> bool:
    """A pattern that contains `***` is a masked label, and matches only itself."""
    return any(
        text == pattern or (MASK not in pattern and fnmatchcase(text, pattern))
        for pattern in patterns
    )


def match_stream(
    sources: list[str], patterns: dict[str, list[str]], source: str, labels: Mapping[str, str]
) -> bool:
    """Return whether `source` matches `sources`, if any, and `labels` match all `patterns`."""
    return (not sources or _match_any(source, sources)) and all(
        name in labels and _match_any(labels[name], values) for name, values in patterns.items()
    )


class StreamMatch(Options):
    source: OneOrMore[str] = []
    """Names of sources, with `*` for any text. Default: all."""
    labels: dict[str, OneOrMore[str]] = {}
    """Required labels, each with one of these values, with `*` for any text."""

    def matches_stream(self, source: str, labels: Mapping[str, str]) -> bool:
        return match_stream(self.source, self.labels, source, labels)


class AlertMatch(StreamMatch):
    severity: OneOrMore[Severity] = []
    """`warning` or `critical`. Default: both."""

    def matches(self, alert: Alert) -> bool:
        has_severity = not self.severity or alert.severity in self.severity
        return has_severity and self.matches_stream(alert.source, alert.labels)


class Escalation(Options):
    after: Annotated[Duration, Field(gt=0)]
    """How long a group may stay unacknowledged."""
    sinks: Annotated[OneOrMore[str], Field(min_length=1)]
    """The sinks that then get its matching incidents."""


class Route(AlertMatch):
    metric: OneOrMore[str] = []
    """Names of metrics, with `*` for any text. One must be the incident's main cause."""
    sinks: OneOrMore[str] | None = None
    """The sinks that get the matching alerts. Default: leave that to the other routes."""
    final: bool = False
    """Skip later routes, and the sinks that no route names, for the matching alerts."""
    runbook: Annotated[HttpUrl, UrlConstraints(max_length=400)] | None = None
    """A URL to which the matching alerts link."""
    mention: Annotated[str, Field(max_length=100, pattern=r"^[^\x00-\x1f`]+$")] | None = None
    """Whom to notify, in the syntax of the chat service, such as `@oncall` or `<!here>`."""
    escalate: Escalation | None = None
    """Further sinks for a group that stays unacknowledged."""

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        if self.sinks is None and self.final:
            raise ValueError("a `final` route needs `sinks`; write `sinks: []` to send nowhere")
        if self.sinks is None and not (self.runbook or self.mention or self.escalate):
            raise ValueError("a route needs `sinks`, `runbook`, `mention` or `escalate`")
        return self

    def matches(self, alert: Alert) -> bool:
        has_metric = any(_match_any(cause.metric, self.metric) for cause in alert.causes[:1])
        return (has_metric or not self.metric) and super().matches(alert)

    def list_sinks(self) -> list[str]:
        """Return every sink that the route names, including those of its escalation."""
        return [*(self.sinks or ()), *(self.escalate.sinks if self.escalate else ())]


class Inhibition(Options):
    when: AlertMatch
    """Matches the open incidents that inhibit others."""
    hold: AlertMatch
    """Matches the incidents whose alerts are suppressed meanwhile."""
    same: OneOrMore[str] = []
    """Labels that must be equal in both incidents."""


class Maintenance(StreamMatch):
    days: OneOrMore[Annotated[Weekday, BeforeValidator(_normalize_weekday)]] = []
    """The days of the week on which it starts. Default: every day."""
    dates: OneOrMore[Annotated[int, Field(ge=1, le=31)]] = []
    """The days of the month on which it starts. With `days`, both must match."""
    start: Annotated[time, BeforeValidator(_parse_time_of_day)]
    """The time of day, such as 02:30."""
    duration: Annotated[Duration, Field(gt=0, le=7 * 86400)]
    """How long it lasts, up to a week."""
    timezone: Zone | None = None
    """Default: the config's."""


class SinkSettings(Options):
    """The options that every sink has, whatever its type."""

    timeout: Annotated[Duration, Field(gt=0)] = 20.0
    """The time limit for one send."""
    pace: Duration | None = None
    """The delay after each send. Default: the one that the service's rate limit requires."""
    retry_for: Duration = 3 * 86400.0
    """How long an alert is retried before it is kept as a failure."""


class CorrelationSettings(Options):
    """How incidents are grouped by outage."""

    depends_on: dict[str, OneOrMore[str]] = {}
    """What each service needs, by source names or by values of the label `service`."""
    joint: bool = False
    """Open an incident when several streams move together, though none opens one alone."""


class AlertSettings(Options):
    correlation: CorrelationSettings = CorrelationSettings()
    """How incidents are grouped by outage."""
    routes: list[Route] = []
    """Routing rules. A sink that no route names gets every alert that no `final` route matches."""
    inhibit: list[Inhibition] = []
    """Rules by which an open incident suppresses the alerts of others."""
    maintenance: list[Maintenance] = []
    """Recurring periods that raise no alerts, and whose data is not used for training."""
    remind_every: Duration = 4 * 3600.0
    """The interval between reminders about an open incident; 0 for none."""
    group_wait: Duration = 1.5
    """How long a chat message waits for other incidents to join it."""
    public_url: HttpUrl | None = None
    """The address at which readers can reach the daemon's page, for links in alerts."""

    def find_unknown_names(
        self, sources: Collection[str], sinks: Collection[str]
    ) -> list[_Problem]:
        """Return a problem for each source or sink that a rule names and that does not exist."""
        problems: list[_Problem] = [
            (("routes", index, "sinks"), f"unknown sink {name!r}; {suggest_name(name, sinks)}")
            for index, route in enumerate(self.routes)
            for name in route.list_sinks()
            if name not in sinks
        ]
        matches: dict[tuple[str | int, ...], StreamMatch] = {}
        for key in ("routes", "maintenance"):
            matches |= {(key, index): match for index, match in enumerate(getattr(self, key))}
        for index, rule in enumerate(self.inhibit):
            matches |= {("inhibit", index, key): getattr(rule, key) for key in ("when", "hold")}
        for location, match in matches.items():
            messages = check_source_patterns(match, sources)
            problems += [((*location, "source"), message) for message in messages]
        return problems

    def list_matching_routes(self, alert: Alert) -> list[Route]:
        """Return the routes that match `alert`, up to the first that is `final`."""
        routes = []
        for route in self.routes:
            if route.matches(alert):
                routes.append(route)
                if route.final:
                    break
        return routes

    def select_sinks(self, alert: Alert, sinks: Collection[str]) -> list[str]:
        """Return the names in `sinks` to which the routes send `alert`."""
        routes = self.list_matching_routes(alert)
        selected = {name for route in routes for name in route.sinks or ()}
        if not any(route.final for route in routes):
            selected |= set(sinks).difference(*(route.list_sinks() for route in self.routes))
        return [name for name in sinks if name in selected]

    def annotate_alert(self, alert: Alert, sink: str) -> Alert:
        """Return `alert` with the first matching runbook, and the first mention for `sink`."""
        routes = self.list_matching_routes(alert)
        # Percent-encode the characters that would end a link in a chat's markup.
        runbooks = (quote(str(r.runbook), safe=":/?#[]@!$&+,;=%") for r in routes if r.runbook)
        mentions = (
            route.mention
            for route in routes
            if route.mention and (route.sinks is None or sink in route.sinks)
        )
        return replace(alert, runbook=next(runbooks, None), mention=next(mentions, None))

    def build_link(self, incident_id: str) -> str | None:
        if self.public_url is None:
            return None
        return f"{str(self.public_url).rstrip('/')}/incidents/{incident_id}"


def check_source_patterns(match: StreamMatch, sources: Collection[str]) -> list[str]:
    """Return an error message for each pattern in `match.source` that matches no source."""
    names = [*sources, HEALTH_SOURCE]
    return [
        f"unknown source {pattern!r}; {suggest_name(pattern, names)}"
        for pattern in match.source
        if not any(_match_any(name, [pattern]) for name in names)
    ]


SinkSpec = PluginSpec[Sink, SinkSettings]
