"""Render typed findings as an alert's summary. No code parses the resulting text."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from isolarm.api import Alert, Cause, findings
from isolarm.api.findings import Finding, MetricFinding
from isolarm.api.message import describe_cause
from isolarm.util.durations import format_duration
from isolarm.util.formatting import format_count, format_distinct_numbers, truncate_text

_MAX_TEMPLATE_LENGTH = 120


def render_summary(alert_findings: Sequence[Finding]) -> str:
    """Return one sentence, without a final period, with a clause for each finding."""
    match alert_findings:
        case [findings.Stopped(template=str(template)), MetricFinding() as count]:
            return f"{_quote_template(template)} has stopped: {_render_metric(count, 'its count')}"
        case [findings.Stopped(), count]:
            return f"the log has gone quiet: {_render_clause(count)}"
        case [findings.Burst() as burst, findings.RaisedException() as exception, *others]:
            headline = _render_burst(burst, format_exception(exception))
            return "; ".join([headline, *map(_render_clause, others)])
    return "; ".join(map(_render_clause, alert_findings))


def format_exception(exception: findings.RaisedException) -> str:
    """Return text such as `KeyError: 'id' at app.js:9`."""
    description = ": ".join(filter(None, [exception.type, exception.message]))
    return f"{description} at {exception.frame}"


def copy_explanation(alert: Alert, original: Alert) -> Alert:
    """Return `alert` with the findings, summary and evidence of `original`."""
    return replace(
        alert, findings=original.findings, summary=original.summary, evidence=original.evidence
    )


def _render_clause(finding: Finding) -> str:
    match finding:
        case MetricFinding():
            return _render_metric(finding, _format_subject(finding.metric, finding.template))
        case findings.NoData():
            return f"no data for {format_duration(finding.duration)}"
        case findings.JointMovement():
            return f"{format_count(finding.other_stream_count, 'other stream')} moved with it"
        case findings.SharedGap():
            return f"{format_count(finding.other_stream_count, 'other stream')} stopped with it"
        case findings.Flood():
            return f"a flood of varied messages: {_format_volume(finding)}"
        case findings.Burst():
            return _render_burst(finding, _quote_template(finding.template))
        case findings.ServerErrors():
            counts = f"{finding.error_count:,} of {finding.request_count:,} requests"
            status = finding.status or "5xx"
            return f"{counts} failed with {status} in {format_duration(finding.duration)}"
        case findings.RaisedException():
            return format_exception(finding)
        case findings.DominantTemplate():
            return f"{finding.fraction:.0%} like {_quote_template(finding.template)}"
        case findings.DominantValue():
            prefixes = {"client": "from", "address": "about", "field": f"with {finding.field}"}
            return f"{finding.fraction:.0%} {prefixes[finding.role]} {finding.value}"
    raise ValueError(f"{finding!r} must be followed by exactly one metric finding")


def _render_metric(finding: MetricFinding, subject: str) -> str:
    def format_value_with(*others: float) -> list[str]:
        value = math.nan if finding.value is None else finding.value
        return [number + unit for number in format_distinct_numbers([value, *others])]

    def make_cause(expected: tuple[float, float] | None) -> Cause:
        return Cause(subject, finding.value, expected, 1.0, finding.unit)

    unit = f" {finding.unit}" if finding.unit else ""
    statement = describe_cause(make_cause(None))
    match finding:
        case findings.OutOfRange():
            statement = describe_cause(make_cause(finding.expected))
            return f"{statement} at this hour" if finding.seasonal else statement
        case findings.NearBound():
            cause = make_cause(finding.expected)
            return describe_cause(cause, f"near the {finding.side} of its usual")
        case findings.LimitBreach():
            value, limit = format_value_with(finding.limit)
            return f"{subject} is {value}, {finding.side} its limit of {limit}"
        case findings.Forecast():
            _, bound = format_value_with(finding.bound)
            return f"{subject} reaches {bound} in about {_format_estimate(finding.time_left)}"
        case findings.ConstantValue():
            [value] = format_value_with()
            return f"{subject} has been stuck at {value} for {format_duration(finding.duration)}"
        case findings.CorrelationBreak():
            other_subject = _format_subject(finding.other_metric, finding.other_template)
            other = describe_cause(Cause(other_subject, finding.other_value, None, 0.0))
            return f"{statement} while {other}: they usually move together"
        case findings.SuddenChange():
            value, previous = format_value_with(finding.previous)
            verb = "risen" if finding.direction == "up" else "fallen"
            return f"{subject} has suddenly {verb} from {previous} to {value}"
        case findings.MissingChange():
            change = "rise" if finding.direction == "up" else "fall"
            return f"{statement}, without its usual {change} at this hour"
        case findings.SeasonalShift():
            value, baseline = format_value_with(finding.baseline)
            shift = f"for {format_duration(finding.duration)} has been {finding.side}"
            return f"{subject} is {value}, and {shift} its usual {baseline} at this hour"
        case findings.MeanShift():
            mean, low, high = format_distinct_numbers([finding.mean, *finding.expected])
            expected = low if low == high else f"{low} to {high}"
            duration = format_duration(finding.duration)
            return f"{subject} has averaged {mean}{unit} for {duration}, usually {expected}{unit}"
    raise TypeError(f"no summary text is defined for {type(finding).__name__}")


def _render_burst(burst: findings.Burst, subject: str) -> str:
    other_count = burst.other_template_count
    if isinstance(burst, findings.NewFailure | findings.RareFailure):
        is_new = isinstance(burst, findings.NewFailure)
        text = f"a failure not seen before: {subject}" if is_new else f"a rare failure: {subject}"
        text += f", {_format_volume(burst)}" if burst.line_count > 1 else ""
    else:
        text = f"a burst of {subject}: {_format_volume(burst)}"
    if other_count:
        text += f" (and {other_count} other {'template' if other_count == 1 else 'templates'})"
    return text


def _format_estimate(seconds: float) -> str:
    """Round to hours, or to 5 minutes if `seconds` is under 90 minutes."""
    resolution = 300 if seconds < 5400 else 3600
    return format_duration(max(round(seconds / resolution), 1) * resolution)


def _format_subject(metric: str, template: str | None) -> str:
    return metric if template is None else f"the count of {_quote_template(template)}"


def _format_volume(finding: findings.Flood | findings.Burst) -> str:
    return f"{finding.line_count:,} lines in {format_duration(finding.duration)}"


def _quote_template(template: str) -> str:
    return f'"{truncate_text(template, _MAX_TEMPLATE_LENGTH)}"'
