"""Order the causes of a log alert by impact: errors, then latency, then traffic, then the rest."""

from collections.abc import Mapping
from enum import IntEnum, auto

from msgspec.structs import replace

from isolarm.api import Alert, Cause, Level, Series, findings
from isolarm.api.findings import Finding
from isolarm.engine.logs import metrics
from isolarm.engine.logs.templates import Template

_VERDICTS = {metrics.NEW_FAILURES.name, metrics.UNUSUAL_FAILURES.name}
_ERRORS = {
    series.name: series
    for series in (
        *(metrics.FAILURE_BURSTS, metrics.FAILURES, metrics.ERROR_SHARE, metrics.STATUSES[5]),
        *(metrics.LEVELS[Level.ERROR], metrics.LEVELS[Level.CRITICAL]),
    )
}
_TRAFFIC = {
    series.name: series
    for series in (
        metrics.LINES,
        metrics.BURSTS,
        *metrics.LEVELS.values(),
        *metrics.STATUSES.values(),
    )
}


class _Impact(IntEnum):
    USER_LIMIT = auto()
    UNUSUAL_FAILURES = auto()
    ERRORS = auto()
    LATENCY = auto()
    TRAFFIC = auto()
    OTHER = auto()
    WITHIN_RANGE = auto()


def rank_causes(
    alert: Alert, templates: Mapping[str, Template], units: Mapping[str, str | None]
) -> tuple[list[Cause], Finding]:
    """Return the causes of `alert` with their units, in order, and a finding about the first.

    `templates` is keyed by metric name, and `units` by numeric field.
    """
    finding, first = alert.findings[0], alert.causes[0]

    def get_impact(cause: Cause) -> _Impact:
        if cause.metric in _VERDICTS:
            return _Impact.UNUSUAL_FAILURES if cause.value else _Impact.WITHIN_RANGE
        if cause is first and isinstance(finding, findings.LimitBreach):
            return _Impact.USER_LIMIT
        impact, series = _classify_metric(cause.metric, templates, units)
        if _is_out_of_range(cause, series):
            return impact
        # Detection can find the first cause abnormal within its range, as when its mean shifts.
        return _Impact.OTHER if cause is first else _Impact.WITHIN_RANGE

    causes = [
        replace(cause, unit=units.get(cause.metric.rpartition(".")[0]))
        for cause in sorted(alert.causes, key=get_impact)
    ]
    lead = causes[0]
    if lead.metric != first.metric:
        finding = findings.OutOfRange(metric=lead.metric, value=lead.value, expected=lead.expected)
    if isinstance(finding, findings.MetricFinding):
        finding = replace(finding, unit=lead.unit)
    return causes, finding


def _classify_metric(
    metric: str, templates: Mapping[str, Template], units: Mapping[str, str | None]
) -> tuple[_Impact, Series]:
    if template := templates.get(metric):
        impact = _Impact.ERRORS if template.failure else _Impact.TRAFFIC
        return impact, metrics.make_template_series(template)
    if metric in _ERRORS:
        return _Impact.ERRORS, _ERRORS[metric]
    if (field := metric.rpartition(".")[0]) in units:
        series = metrics.make_field_series(field)
        return _Impact.LATENCY if units[
            field
        ] or series.direction == "up" else _Impact.OTHER, series
    # The user's own `measure.counts` rank with the built-in counts.
    return _Impact.TRAFFIC, _TRAFFIC.get(metric, Series(metric))


def _is_out_of_range(cause: Cause, series: Series) -> bool:
    """Return whether `cause` has left its range in a direction and by an amount that can alert."""
    if cause.value is None or cause.expected is None:
        return False
    low, high = cause.expected
    is_high = series.direction != "down" and cause.value > high + series.min_change
    return is_high or (series.direction != "up" and cause.value < low - series.min_change)
