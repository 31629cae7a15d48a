"""The text of alerts, shared by the terminal and every chat service."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from typing import Literal

from isolarm.api.actions import ActionOffer
from isolarm.api.alerts import Alert, Cause, Chart, PathLength
from isolarm.api.findings import MetricFinding
from isolarm.api.groups import Group, GroupAction
from isolarm.api.sinks import GroupUpdate
from isolarm.util.durations import format_duration
from isolarm.util.formatting import format_distinct_numbers, format_stream_name, truncate_text
from isolarm.util.masking import to_printable

DisplayStatus = Literal["critical", "warning", "resolved"]
STATUS_COLORS = {"critical": "#d92d20", "warning": "#e08700", "resolved": "#12925a"}
STATUS_ICONS = {"critical": "🔴", "warning": "🟠", "resolved": "🟢"}
LINK_TEXT = "Open in isolarm"
ACTION_LINK_TEXT = "Acknowledge or silence"

_STATUS_ORDER = ("critical", "warning", "resolved")
_MAX_LISTED = 3
"""The maximum number of causes, metrics, notes or remarks in a message."""
_MAX_MENTIONS = 5
_MAX_EVIDENCE_LINES = 5
_MAX_DETAILED_GROUP_SIZE = 12
_MAX_LINE_LENGTH = 300
_SPARKLINE_WIDTH = 24
_BARS = "▁▂▃▄▅▆▇█"
_STATE_TEMPLATES = {
    "escalated": "NOW {}",
    "reminder": "STILL {}",
    "updated": "STILL {}",
    "reopened": "{} AGAIN",
}
_ACTION_TEXTS = {
    "acknowledge": "Acknowledged",
    "unacknowledge": "Acknowledgement undone",
    "silence": "Silenced for an hour",
    "false_alarm": "Marked as a false alarm",
    "accept": "Accepted as normal",
}


def describe_action(action: GroupAction, zone: tzinfo) -> str:
    return f"{_ACTION_TEXTS[action.kind]} by {action.user}, {_format_time(action.time, zone)}."


def describe_cause(cause: Cause, range_prefix: str = "usually") -> str:
    """Return text such as `latency_ms is 912, usually 80 to 140`."""
    numbers = [number for number in (cause.value, *(cause.expected or ())) if number is not None]
    formatted = format_distinct_numbers(numbers)
    unit = f" {cause.unit}" if cause.unit else ""
    text = f"{cause.metric} is {'missing' if cause.value is None else formatted[0] + unit}"
    if cause.expected is None:
        return text
    low, high = formatted[-2:]
    return f"{text}, {range_prefix} {low if low == high else f'{low} to {high}'}{unit}"


def format_sparkline(values: Sequence[float | None]) -> str:
    """Draw the latest `values` as bars, with a dot for each missing value."""
    latest = values[-_SPARKLINE_WIDTH:]
    finite = [value for value in latest if value is not None and math.isfinite(value)]
    if len(finite) < 2:
        return ""
    # Values are halved so that their range cannot overflow.
    low, span = min(finite) / 2, max(finite) / 2 - min(finite) / 2 or 1.0
    bars = {value: _BARS[round((value / 2 - low) / span * (len(_BARS) - 1))] for value in finite}
    return "".join("·" if value is None else bars.get(value, "·") for value in latest)


def _downsample_values(values: Sequence[float | None]) -> list[float | None]:
    """Fit `values` in a sparkline, keeping from each chunk the value furthest from the last."""
    last = next((value for value in reversed(values) if value is not None), 0.0)
    stride = math.ceil(len(values) / _SPARKLINE_WIDTH) or 1
    chunks = (values[start : start + stride] for start in range(0, len(values), stride))
    return [max(chunk, key=lambda v: -1 if v is None else abs(v - last)) for chunk in chunks]


def get_display_status(alert: Alert) -> DisplayStatus:
    return "resolved" if alert.status == "resolved" else alert.severity


def get_latest_alerts(alerts: Sequence[Alert]) -> list[Alert]:
    """Return the last alert of each incident."""
    return list({alert.id: alert for alert in alerts}.values())


def list_mentions(alerts: Iterable[Alert]) -> list[str]:
    """Return the distinct mentions of the firing `alerts`."""
    firing = (alert for alert in alerts if alert.status == "firing")
    return list(dict.fromkeys(alert.mention for alert in firing if alert.mention))


@dataclass(frozen=True, kw_only=True)
class Message:
    """One alert or a group, as plain lines of bounded length. No field is escaped for markup."""

    tone: DisplayStatus
    state: str
    """Such as CRITICAL or STILL WARNING. The only text that cannot contain log or label data."""
    where: str
    """The stream name, or a group's sources and common labels."""
    summary: str
    lines: list[str]
    """An incident's details, or a group's incidents, the most important first."""
    others: list[str] = field(default_factory=list)
    """A large group's remaining incidents, by name only. Each starts with its separator."""
    evidence: list[str] = field(default_factory=list)
    chart: Chart | None = None
    link: str | None = None
    prefix: str = ""
    """The text before `where` in the subject, such as "Likely cause: "."""
    group: Group | None = None
    """Set if the message is a `GroupUpdate`, and so covers exactly one group."""
    offer: ActionOffer = field(default_factory=ActionOffer)
    runbooks: list[str] = field(default_factory=list)
    mention: str = ""
    """Like `runbooks`, this comes from the config, and is to be sent without escaping."""

    @classmethod
    def of(cls, alerts: Sequence[Alert], zone: tzinfo = UTC, *, is_edit: bool = False) -> "Message":
        """Build the message for the latest alert of each incident, with times in `zone`.

        With `is_edit` it replaces the first message: it retains the evidence, and mentions nobody.
        """
        latest = get_latest_alerts(alerts)
        if isinstance(alerts, GroupUpdate):
            message, mentions = _build_update(alerts, zone, is_edit), alerts.mentions
        else:
            message = _build_incidents(latest, zone, is_edit)
            message, mentions = _add_context(message, latest, zone), list_mentions(latest)
        mention = "" if is_edit else " ".join(mentions[:_MAX_MENTIONS])
        runbooks = dict.fromkeys(alert.runbook for alert in latest if alert.runbook)
        return replace(message, mention=mention, runbooks=list(runbooks)[:_MAX_LISTED])

    @property
    def links(self) -> list[tuple[str, str]]:
        """The label and URL of each link. All are trusted."""
        page = [(LINK_TEXT, self.link)] if self.link else []
        actions = [(ACTION_LINK_TEXT, self.offer.link)] if self.offer.link else []
        return [*page, *actions, *(("Runbook", url) for url in self.runbooks)]

    @property
    def title(self) -> str:
        return f"{STATUS_ICONS[self.tone]} {self.state} {self.subject}"

    @property
    def subject(self) -> str:
        return f"{self.prefix}{self.where}: {self.summary}"

    def body(self, limit: int, size: Callable[[str], int] = len, *, spark: bool = True) -> str:
        """Return the text below the title, with the entries beyond `limit` as "+N more".

        `size` measures text as the service does, after any escaping. `spark` adds a sparkline.
        """
        lines = [*self.lines, *(f"│ {line}" for line in self.evidence)]
        if spark and self.chart:
            values = self.chart.values
            values = _downsample_values(values) if self.tone == "resolved" else values
            if sparkline := format_sparkline(values):
                lines.append(f"{sparkline} {_format_line(self.chart.metric)}")
        entries = [*(f"\n{line}" for line in lines), *self.others]
        remaining = limit - size(f"\n+{len(entries)} more")
        for index, entry in enumerate(entries):
            remaining -= size(entry)
            if remaining < 0:
                entries[index:] = [f"\n+{len(entries) - index} more"]
                break
        return "".join(entries)[1:]


def alert_text(alert: Alert, zone: tzinfo = UTC, *, colour: bool = False) -> str:
    """Format `alert` as a few lines for a terminal, with ANSI colors if `colour` is set."""
    # The path length follows the summary, so it is omitted from the body.
    message = _add_context(_build_single(alert, zone, include_path_length=False), [alert], zone)
    timestamp = (alert.ended_at or alert.measured_at or alert.detected_at).astimezone(zone)
    heading = f"{message.state} {message.where}"
    if colour:
        code = {"critical": 31, "warning": 33, "resolved": 32}[message.tone]
        heading = f"\x1b[1;{code}m{heading}\x1b[0m"
    summary = _add_period(message.summary)
    if alert.path_length and alert.status == "firing":
        summary += f" {describe_path_length(alert.path_length)}"
    links = filter(None, [message.link, alert.runbook and f"Runbook: {alert.runbook}"])
    lines = [summary, *message.body(1 << 16).split("\n"), *links]
    return "\n  ".join([f"{timestamp:%Y-%m-%d %H:%M:%S} {heading}", *lines])


def _format_line(text: str, limit: int = _MAX_LINE_LENGTH) -> str:
    return truncate_text(to_printable(text[: 2 * limit]), limit)


def _add_period(text: str) -> str:
    return text if text.endswith((".", "…")) else f"{text}."


def _format_time(time: datetime, zone: tzinfo) -> str:
    return f"{time.astimezone(zone):%b %d %H:%M %Z}"


def describe_path_length(path: PathLength) -> str:
    text = f"Isolated in {path.mean:.1f} splits; normal windows take {path.typical:.1f}"
    if path.rarity and path.rarity > 1:
        text += f" (rarer than 1 window in {path.rarity:,})"
    return f"{text}."


def _format_state(alert: Alert) -> str:
    return _STATE_TEMPLATES.get(alert.event, "{}").format(get_display_status(alert).upper())


def _format_stream(source: str, labels: dict[str, str]) -> str:
    return _format_line(format_stream_name(source, labels), _MAX_LINE_LENGTH // 2)


def _format_outcome(alert: Alert) -> str:
    """Return the summary of an open incident, or the resolution and duration of an ended one."""
    if alert.ended_at is None:
        return alert.summary
    duration = format_duration((alert.ended_at - alert.started_at).total_seconds())
    outcome = f"{alert.resolution or 'ended'} after {duration}"
    return f"{metric}: {outcome}" if (metric := _get_named_metric(alert)) else outcome


def _get_named_metric(alert: Alert) -> str | None:
    """Return the metric that the summary names, or None if it quotes a log template instead."""
    for finding in alert.findings:
        if isinstance(finding, MetricFinding) and finding.template is None:
            return finding.metric
    return None


def _format_notes(alerts: Sequence[Alert]) -> list[str]:
    notes = dict.fromkeys(alert.note for alert in alerts if alert.note)
    return [f'Noted on a similar incident: "{note}"' for note in notes][:_MAX_LISTED]


def _describe_occurrence(group: Group) -> list[str]:
    """Return `["4th time today"]`, or nothing for a first occurrence."""
    count = group.occurrence_count
    suffix = "th" if count // 10 % 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(count % 10, "th")
    return [f"{count}{suffix} time today"] if count > 1 else []


def _describe_suspect(group: Group) -> list[str]:
    """Return the lines that name the first suspect, if the group has one."""
    label = "Likely cause" if group.is_cause_likely else "First suspect"
    return [
        _add_period(f"{label}: {_format_stream(suspect.source, suspect.labels)}: {suspect.summary}")
        for suspect in group.suspects[:1]
    ]


def _describe_history(group: Group, zone: tzinfo) -> list[str]:
    """Return the lines for the change that preceded `group`, and for the latest actions on it."""
    lines = []
    for event in group.events[:1]:
        seconds = (group.started_at - event.time).total_seconds()
        timing = f"{format_duration(abs(seconds))} {'before' if seconds >= 0 else 'after'} it began"
        lines.append(_add_period(f"Change {timing}: {event.text}"))
    return lines + [describe_action(action, zone) for action in group.actions[-_MAX_LISTED:]]


def _add_context(message: Message, alerts: list[Alert], zone: tzinfo) -> Message:
    """Add to a message about one firing incident what its group knows."""
    alert, group = alerts[0], alerts[0].group
    if len(alerts) > 1 or group is None or alert.status == "resolved":
        return message
    is_own_suspect = any(suspect.incident_id == alert.id for suspect in group.suspects[:1])
    lines = [] if is_own_suspect and not group.is_cause_likely else _describe_suspect(group)
    lines += [*map(_add_period, _describe_occurrence(group)), *_describe_history(group, zone)]
    return replace(message, lines=[*map(_format_line, lines), *message.lines])


def _build_update(update: GroupUpdate, zone: tzinfo, is_edit: bool) -> Message:
    """Build a group's message, whose title is its first suspect until the group resolves."""
    group, message = update.group, _build_incidents(update, zone, is_edit)
    is_firing, suspect = message.tone != "resolved", next(iter(group.suspects), None)
    lead = next((alert for alert in update if suspect and alert.id == suspect.incident_id), None)
    lines, qualifiers = _describe_history(group, zone), _describe_occurrence(group)
    if suspect and is_firing:
        if len(update) > 1:
            resolved_count = sum(alert.status == "resolved" for alert in update)
            resolved = f", {resolved_count} resolved" if resolved_count else ""
            qualifiers.insert(0, f"{len(update)} incidents{resolved}")
        elif lead is None:
            lines.append(_add_period(message.subject))
        if suspect.reason and len(group.suspects) > 1:
            lines.insert(0, _add_period(f"Ranked first: {suspect.reason}"))
        message = replace(
            message,
            prefix="Likely cause: " if group.is_cause_likely else "",
            where=_format_stream(suspect.source, suspect.labels),
            summary=_format_line(lead.summary if lead else suspect.summary),
        )
    elif len(update) > 1 or lead is None:
        lines = _describe_suspect(group) + lines
    if len(update) > 1 and (is_firing or is_edit):
        details = _build_single(lead or update[0], zone, is_edit=True)
        message = replace(message, evidence=details.evidence, chart=details.chart)
    template = _STATE_TEMPLATES.get(update.event, "{}") if is_firing and not is_edit else "{}"
    return replace(
        message,
        state=template.format(message.tone.upper()),
        summary=message.summary + (f" ({', '.join(qualifiers)})" if qualifiers else ""),
        lines=[*map(_format_line, lines), *message.lines],
        group=group,
        offer=update.offer,
    )


def _build_incidents(alerts: list[Alert], zone: tzinfo, is_edit: bool) -> Message:
    if len(alerts) == 1:
        return _build_single(alerts[0], zone, is_edit=is_edit)
    return _build_group(alerts, zone)


def _build_single(
    alert: Alert, zone: tzinfo, *, include_path_length: bool = True, is_edit: bool = False
) -> Message:
    has_details = is_edit or alert.status == "firing"
    lines = list(alert.remarks)
    if alert.status == "resolved":
        lines.append(_add_period(f"Was: {alert.summary}"))
    if has_details:
        lines += [f"Also {describe_cause(cause)}." for cause in alert.causes[1:_MAX_LISTED]]
        if alert.path_length and include_path_length:
            lines.append(describe_path_length(alert.path_length))
    lines += _format_notes([alert])
    lines.append(f"Began {_format_time(alert.started_at, zone)}, incident {alert.id}.")
    return Message(
        tone=get_display_status(alert),
        state=_format_state(alert),
        where=_format_stream(alert.source, alert.labels),
        summary=_format_line(_format_outcome(alert)),
        lines=[_format_line(line) for line in lines],
        evidence=[*map(_format_line, alert.evidence[:_MAX_EVIDENCE_LINES] if has_details else [])],
        chart=alert.charts[0] if alert.charts else None,
        link=alert.link,
    )


def _build_group(alerts: list[Alert], zone: tzinfo) -> Message:
    alerts = sorted(alerts, key=lambda alert: _STATUS_ORDER.index(get_display_status(alert)))
    first = alerts[0]
    statuses = Counter(map(get_display_status, alerts))
    sources = Counter(alert.source for alert in alerts)
    common_labels = set.intersection(*(set(alert.labels.items()) for alert in alerts))
    group_name = format_stream_name(", ".join(sources), dict(sorted(common_labels)))

    def format_short_name(alert: Alert) -> str:
        parts = [alert.source] if len(sources) > 1 else []
        parts += [label[1] for label in alert.labels.items() if label not in common_labels]
        return " ".join(parts) or alert.source

    summary = f"{len(alerts)} incidents"
    if len(statuses) > 1:
        summary += f" ({', '.join(f'{count} {status}' for status, count in statuses.items())})"
    if metrics := Counter(filter(None, map(_get_named_metric, alerts))):
        names = ", ".join(metric for metric, _ in metrics.most_common(_MAX_LISTED))
        summary += f" in {names}{' and more' if len(metrics) > _MAX_LISTED else ''}"
    # Each reminder has a different remark; without a limit they would displace the incidents.
    remarks = dict.fromkeys(remark for alert in alerts for remark in alert.remarks)
    started_at = min(alert.started_at for alert in alerts)
    lines = [*list(remarks)[:_MAX_LISTED], f"The first began {_format_time(started_at, zone)}."]
    detailed_count = len(alerts) if len(alerts) <= _MAX_DETAILED_GROUP_SIZE else _MAX_LISTED
    for alert in alerts[:detailed_count]:
        icon = STATUS_ICONS[get_display_status(alert)] if len(statuses) > 1 else "•"
        suffix = (
            f". Was: {alert.summary}" if alert.ended_at and not _get_named_metric(alert) else ""
        )
        if alert.ended_at and alert.severity == "critical":
            suffix = f" (critical){suffix}"
        lines.append(f"{icon} {format_short_name(alert)}: {_format_outcome(alert)}{suffix}")
    others, previous_status = [], None
    for alert in alerts[detailed_count:]:
        status = get_display_status(alert)
        separator = ", " if status == previous_status else f"\nAlso {status}: "
        others.append(separator + _format_line(format_short_name(alert)))
        previous_status = status
    states = set(map(_format_state, alerts))
    return Message(
        tone=get_display_status(first),
        state=states.pop() if len(states) == 1 else get_display_status(first).upper(),
        where=_format_line(group_name, _MAX_LINE_LENGTH // 2),
        summary=_format_line(summary),
        lines=[_format_line(line) for line in lines + _format_notes(alerts)],
        others=others,
        link=first.link and first.link.removesuffix(f"incidents/{first.id}"),
    )
