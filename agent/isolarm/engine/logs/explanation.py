"""Add log findings and sample lines to an alert about a log metric."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from isolarm.api import Alert, Cause, Labels, findings
from isolarm.api.findings import Finding
from isolarm.engine.events import sort_charts
from isolarm.engine.explanation import render_summary
from isolarm.engine.logs import metrics
from isolarm.engine.logs.cause_ranking import rank_causes
from isolarm.engine.logs.dominant_values import find_dominant_values
from isolarm.engine.logs.evidence import RETAINED_WINDOWS, EvidenceStore, Query, SampledRecord
from isolarm.engine.logs.record_groups import (
    BURST,
    FAILURE,
    NEW_FAILURE,
    UNUSUAL,
    Bools,
    RecordAttributes,
)
from isolarm.engine.logs.templates import Template, TemplateMiner

_Predicate = Callable[[RecordAttributes], Bools]

_MAX_EVIDENCE_LINES = 3
_POOLED_METRICS = {
    metrics.NEW_FAILURES.name: UNUSUAL,
    metrics.UNUSUAL_FAILURES.name: UNUSUAL,
    metrics.FAILURE_BURSTS.name: BURST | FAILURE,
    metrics.BURSTS.name: BURST,
}
"""The metrics that count the lines of many templates, with the flags of the records they count."""
_LEVELS = {series.name: level for level, series in metrics.LEVELS.items()}
_STATUSES = {series.name: status for status, series in metrics.STATUSES.items()}


class LogExplainer:
    def __init__(
        self, patterns: list[str], step: float, miner: TemplateMiner, evidence: EvidenceStore
    ) -> None:
        """`patterns` lists the names in `measure.counts`, in order."""
        self._patterns, self._step, self._miner, self._evidence = patterns, step, miner, evidence

    def explain_alert(self, alert: Alert, stream: Labels, units: Mapping[str, str | None]) -> Alert:
        """Explain `alert` from the records of `stream`. `units` has each numeric field's unit.

        An alert about a metric that is not derived from log records is returned unchanged.
        """
        templates = {template.metric: template for template in self._miner}
        causes, headline = rank_causes(alert, templates, units)
        cause = causes[0]
        template = templates.get(cause.metric)
        field, _, statistic = cause.metric.rpartition(".")
        predicate = _match_template(template) if template else self._get_predicate(cause.metric)
        end = round((alert.measured_at or alert.detected_at).timestamp() / self._step)
        query = Query(stream, range(end - 1, end), _match_all)
        headline = _attach_templates(headline, templates)
        results: list[Finding] = [headline]
        if field in units and statistic in ("p50", "p99"):
            low, high = cause.expected or (-math.inf, 0.0)
            bounds = (low, math.inf) if _is_decrease(cause) else (-math.inf, high)
            records = self._evidence.find_extremes(query, field, *bounds)
            lines = [record.line for record in records]
            results += find_dominant_values(records, self._sample_baseline(query, None))
        elif predicate is None:
            return alert
        elif cause.metric in _POOLED_METRICS or not _is_decrease(cause):
            query = query._replace(predicate=predicate)
            results, lines = self._explain_increase(cause, headline, query)
        else:
            lines = [template.example] if template else []
            if cause.value == 0:
                if self._evidence.is_complete(query) and not self._count_lines(query):
                    results.insert(0, findings.Stopped(None))
                elif template:
                    results.insert(0, findings.Stopped(template.text))
        evidence = list(dict.fromkeys(lines))[:_MAX_EVIDENCE_LINES]
        summary = render_summary(results)
        alert = replace(alert, charts=sort_charts(alert.charts, causes))
        return replace(alert, causes=causes, findings=results, summary=summary, evidence=evidence)

    def _explain_increase(
        self, cause: Cause, headline: Finding, query: Query
    ) -> tuple[list[Finding], list[str]]:
        """Return the findings and sample lines for an increase in the records of `query`."""
        counts = self._evidence.count_by_template(query)
        records = self._evidence.sample_records(query)
        template = self._select_template(counts, records)
        serial, results = template.serial if template else -1, [headline]
        has_only_requests = not (template and template.failure)
        if has_only_requests and self._are_server_errors(query):
            query = self._extend_to_onset(query._replace(predicate=_match_server_errors))
            records = self._evidence.sample_records(query)
            results = [self._describe_server_errors(query, records)]
        elif template and cause.metric in _POOLED_METRICS:
            query, results[0] = self._describe_burst(cause, query, template, counts)
            records = self._evidence.sample_records(query)
        elif template and cause.metric != template.metric:
            fraction = counts[serial] / sum(counts.values())
            if fraction >= 0.6 and sum(token.isalpha() for token in template.tokens) > 1:
                results.append(findings.DominantTemplate(fraction, template.text))
        exceptions = (record.exception for record in records if record.template == serial)
        if exception := next(filter(None, exceptions), None):
            results.append(exception)
        results += find_dominant_values(records, self._sample_baseline(query, serial))
        # The first, middle and last lines of the most frequent template come first.
        lines = [record.line for record in records if record.template == serial]
        preferred = [lines[0], lines[len(lines) // 2], lines[-1]] if lines else []
        return results, preferred + [record.line for record in records]

    def _select_template(
        self, counts: dict[int, float], records: list[SampledRecord]
    ) -> Template | None:
        """Return the most frequent template, preferring failures, and those with an exception."""
        traced = {record.template for record in records if record.exception}
        return max(
            filter(None, map(self._miner.by_serial.get, counts)),
            key=lambda item: (item.failure, item.serial in traced, counts[item.serial]),
            default=None,
        )

    def _are_server_errors(self, query: Query) -> bool:
        """Return whether `query` has records, and all of them are 5xx responses."""
        errors = query._replace(
            predicate=lambda record: query.predicate(record) & _match_server_errors(record)
        )
        return 0 < self._count_lines(errors) == self._count_lines(query)

    def _describe_server_errors(self, query: Query, records: list[SampledRecord]) -> Finding:
        statuses = Counter(record.status for record in records)
        status, count = statuses.most_common(1)[0]
        return findings.ServerErrors(
            self._count_lines(query),
            self._count_lines(query._replace(predicate=lambda record: record.status > 0)),
            len(query.windows) * self._step,
            status if status and count >= 0.9 * len(records) else None,
        )

    def _get_predicate(self, metric: str) -> _Predicate | None:
        """Return the filter for the records behind `metric`, or None if it counts no records."""
        if metric in self._patterns:
            return lambda record: record.patterns >> self._patterns.index(metric) & 1 == 1
        if flags := _POOLED_METRICS.get(metric):
            # `repeated_lines` excludes failures, so it tests their flag too.
            tested_flags = BURST | FAILURE if flags == BURST else flags
            return lambda record: record.flags & tested_flags == flags
        if metric == metrics.FAILURES.name:
            return lambda record: record.has_flag(FAILURE) & (record.status == 0)
        if metric in _LEVELS:
            return lambda record: record.level == _LEVELS[metric]
        if metric in _STATUSES:
            return lambda record: record.status == _STATUSES[metric]
        if metric == metrics.ERROR_SHARE.name:
            return RecordAttributes.is_error
        # A `template.` metric arrives here only if its template has been evicted.
        if metric == "lines" or metric.startswith("template.") or metric.endswith(".distinct"):
            return _match_all
        return None

    def _describe_burst(
        self, cause: Cause, query: Query, template: Template, counts: dict[int, float]
    ) -> tuple[Query, Finding]:
        """Return the query for a pooled metric's sample lines, and its headline finding."""
        is_verdict = _POOLED_METRICS[cause.metric] == UNUSUAL
        # One failure often logs several lines, so a smaller fraction identifies it.
        min_fraction = 1 / 4 if template.failure else 1 / 2
        if not is_verdict and counts[template.serial] < min_fraction * sum(counts.values()):
            line_count = self._count_lines(query._replace(predicate=_match_all))
            return query, findings.Flood(line_count, len(query.windows) * self._step)

        def has_flag(flag: int) -> bool:
            flagged = query._replace(predicate=lambda record: record.has_flag(flag))
            return template.serial in self._evidence.count_by_template(flagged)

        finding_type = findings.Burst if has_flag(BURST) else findings.RareFailure
        finding_type = findings.NewFailure if has_flag(NEW_FAILURE) else finding_type
        query = self._extend_to_onset(query._replace(predicate=_match_template(template)))
        line_count, duration = self._count_lines(query), len(query.windows) * self._step
        return query, finding_type(template.text, line_count, duration, len(counts) - 1)

    def _extend_to_onset(self, query: Query) -> Query:
        """Include the preceding windows that have over two thirds of the query's line rate."""
        start, rate = query.windows.start, self._count_lines(query) / len(query.windows)
        while (
            query.windows.stop - start < RETAINED_WINDOWS // 2
            and self._count_lines(query._replace(windows=range(start - 1, start))) > rate * 2 / 3
        ):
            start -= 1
        return query._replace(windows=range(start, query.windows.stop))

    def _count_lines(self, query: Query) -> int:
        return round(sum(self._evidence.count_by_template(query).values()))

    def _sample_baseline(self, query: Query, serial: int | None) -> list[SampledRecord]:
        """Sample the windows before `query`, without bursts or failures of template `serial`."""

        def is_clean(record: RecordAttributes) -> Bools:
            is_lead_up: Bools = record.has_flag(FAILURE) & (record.template == serial)
            return ~(is_lead_up | record.has_flag(BURST))

        windows = range(query.windows.start - RETAINED_WINDOWS, query.windows.start)
        return self._evidence.sample_records(Query(query.stream, windows, is_clean))


def _attach_templates(finding: Finding, templates: Mapping[str, Template]) -> Finding:
    """Add the text of the templates that the metrics of `finding` count."""
    if isinstance(finding, findings.CorrelationBreak) and finding.other_metric in templates:
        finding = replace(finding, other_template=templates[finding.other_metric].text)
    if isinstance(finding, findings.MetricFinding) and finding.metric in templates:
        finding = replace(finding, template=templates[finding.metric].text)
    return finding


def _is_decrease(cause: Cause) -> bool:
    if cause.value is None:
        return True
    return cause.expected is not None and cause.value < sum(cause.expected) / 2


def _match_all(attributes: RecordAttributes) -> Bools:
    return np.ones(len(attributes.template), np.bool_)


def _match_server_errors(attributes: RecordAttributes) -> Bools:
    return attributes.status >= 5


def _match_template(template: Template) -> _Predicate:
    return lambda attributes: attributes.template == template.serial
