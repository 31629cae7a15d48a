"""Convert one source's log records to samples, and explain the alerts about them."""

from collections import Counter
from dataclasses import replace

import numpy as np

from isolarm.api import Alert, Ints, Labels, Level, Records, Samples, Series
from isolarm.engine.logs import fields, metrics, record_groups, template_rates, tokenizer
from isolarm.engine.logs.evidence import EvidenceStore, RetainedBatch
from isolarm.engine.logs.explanation import LogExplainer
from isolarm.engine.logs.record_groups import BURST, FAILURE, NEW_FAILURE, UNUSUAL, RecordAttributes
from isolarm.engine.logs.sample_builder import SampleBuilder
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.engine.logs.streams import LogStreams
from isolarm.engine.logs.template_successors import SuccessorTracker
from isolarm.engine.logs.templates import TemplateMiner
from isolarm.engine.logs.unusual_failures import FailureClassifier
from isolarm.engine.versions import VersionTracker
from isolarm.state import Record, SavedDict, State
from isolarm.toolkit import spans
from isolarm.util.aliases import AliasTable, StoredAlias

_MIN_LINES_FOR_ERROR_SHARE = 30
_MAX_ERROR_COUNT_ENTRIES = 100_000
_MAX_REPEAT_COUNT = 10**9

_ErrorCounts = dict[tuple[Labels, int], tuple[int, int]]
"""The line count and error count of each open window, by stream and window number."""


class MetricExtractor:
    def __init__(
        self, settings: MeasureSettings, by: tuple[str, ...], step: float, state: State
    ) -> None:
        self._settings, self._by, self._step = settings, by, step
        self._miner = TemplateMiner(settings, state.get_child("miner"))
        self.successors = SuccessorTracker(step, state.get_child("successors"))
        aliases = AliasTable(SavedDict(state.get_child("aliases"), str, StoredAlias))
        stream_state = state.get_child("streams")
        self._streams = LogStreams(settings, by, self.successors, step, stream_state, aliases)
        self._fields = fields.NumericFields(settings, by, state)
        self._failures = FailureClassifier(step, state)
        self.versions = VersionTracker(step, settings.mask_text, state.get_child("versions"))
        self._evidence = EvidenceStore(settings, state)
        self._explainer = LogExplainer(list(settings.counts), step, self._miner, self._evidence)
        self._error_counts: Record[_ErrorCounts] = Record(state, "error counts", _ErrorCounts, {})

    def extract_samples(self, records: Records, labels: Labels) -> Samples:
        """Measure `records`, ignoring those without a timestamp. `labels` describe their input."""
        records = _drop_undated(records)
        if not len(records):
            return Samples.of(())
        skipped: Counter[str] = Counter()
        windows = np.floor(records.times / self._step).astype(np.int64)
        streams, stream_codes = self._streams.assign_streams(records, labels, skipped)
        self.versions.add_records(records, streams, stream_codes)
        mined = self._miner.mine_templates(records)
        statuses, patterns = fields.read_status_classes(records), self._match_patterns(records)
        weights = _read_repeat_counts(records)
        rate_columns = template_rates.RecordColumns(windows, weights, statuses)
        flags = self._streams.compute_flags(streams, stream_codes, rate_columns, mined)
        self._failures.flag_records(mined, windows, records.levels, weights, flags)
        columns = mined.serials[mined.rows], flags, records.levels, statuses, patterns
        groups = record_groups.group_records(
            stream_codes, windows, RecordAttributes(*columns), weights
        )
        self.successors.count_lines(streams, groups)
        attributes, rows = groups.attributes, mined.rows[groups.first_indices]
        skipped["max_templates"] += int(groups.sizes[rows <= tokenizer.FAILURE_OVERFLOW_ROW].sum())

        builder = SampleBuilder(streams, groups, self._step)
        builder.add_counts(metrics.LINES, builder.count_records())
        builder.add_class_counts(metrics.LEVELS, attributes.level, zero_fill_from=Level.WARNING)
        builder.add_class_counts(metrics.STATUSES, attributes.status, zero_fill_from=4)
        for bit, name in enumerate(self._settings.counts):
            counts = builder.count_records(attributes.patterns >> bit & 1 > 0)
            builder.add_counts(Series(name, kind="count"), counts)
        self._add_error_share(builder, attributes)
        _add_burst_counts(builder, attributes)
        _add_failure_counts(builder, attributes)
        has_metric = attributes.has_flag(record_groups.HAS_METRIC)
        builder.add_counts_by_key(
            has_metric, rows, lambda row: metrics.make_template_series(mined.templates[row])
        )
        indices, codes, values = self._fields.read_values(records, skipped)
        field_series = [metrics.make_field_series(name) for name in self._fields.names]
        builder.add_metrics(field_series, codes, builder.get_record_cells(indices), values)
        for name in self._settings.distinct:
            indices, hashes = fields.hash_field(records, name)
            series = Series(f"{name}.distinct", kind="set")
            builder.add_values(series, builder.get_record_cells(indices), hashes)

        self._evidence.retain_batch(RetainedBatch(records, streams, groups))
        return builder.build_samples(+skipped)

    def explain_alert(self, alert: Alert) -> Alert:
        """Add log findings and evidence to `alert`, whose windows must not have been released."""
        stream = tuple(sorted(pair for pair in alert.labels.items() if pair[0] in self._by))
        if alert.causes and alert.findings and stream in self._streams:
            units = {name: self._fields.get_unit(name) for name in self._fields.names}
            return self._explainer.explain_alert(alert, stream, units)
        return alert

    def release_windows(self, until: float) -> None:
        """Free the state of the windows before `until`, which have been scored."""
        first_open, counts = until // self._step, self._error_counts.value
        self._evidence.release_windows(first_open)
        if any(window < first_open for _, window in counts):
            self._error_counts.save({key: counts[key] for key in counts if key[1] >= first_open})

    def remove_stream(self, labels: Labels) -> None:
        self._streams.remove_stream(labels)

    def _match_patterns(self, records: Records) -> Ints:
        """Return, for each record, a bit mask of the matching patterns of `measure.counts`."""
        bits = np.zeros(len(records), np.int64)
        if self._settings.counts:
            lines = spans.decode_spans(records.data, records.lines)
            for bit, pattern in enumerate(self._settings.count_patterns):
                matches = np.fromiter(map(bool, map(pattern.search, lines)), np.bool_, len(lines))
                bits[matches] |= 1 << bit
        return bits

    def _add_error_share(self, builder: SampleBuilder, attributes: RecordAttributes) -> None:
        """Add `error_share`, deferring a window's lines until it has enough to be meaningful."""
        lines = builder.count_records((attributes.level | attributes.status) > 0)
        cells = np.flatnonzero(lines)
        if not len(cells):
            return
        lines, errors = lines[cells], builder.count_records(attributes.is_error())[cells]
        keys, totals = builder.get_cell_keys(cells), self._error_counts.value
        previous = np.array([totals.get(key, (0, 0)) for key in keys])
        updated = previous + np.column_stack([lines, errors])
        for key, (line_count, error_count) in zip(keys, updated.tolist(), strict=True):
            if key in totals or len(totals) < _MAX_ERROR_COUNT_ENTRIES:
                totals[key] = line_count, error_count
        self._error_counts.mark_changed()
        already_added = np.where(previous[:, :1] >= _MIN_LINES_FOR_ERROR_SHARE, previous, 0)
        ready = updated[:, 0] >= _MIN_LINES_FOR_ERROR_SHARE
        lines, errors = (updated - already_added)[ready].T
        builder.add_values(metrics.ERROR_SHARE, cells[ready], errors / lines, lines)


def _add_burst_counts(builder: SampleBuilder, attributes: RecordAttributes) -> None:
    for metric, is_failure, allowance in (
        (metrics.BURSTS, False, template_rates.BURST_ALLOWANCE),
        (metrics.FAILURE_BURSTS, True, template_rates.FAILURE_BURST_ALLOWANCE),
    ):
        bursting = attributes.has_flag(BURST) & (attributes.has_flag(FAILURE) == is_failure)
        onsets = builder.count_records(bursting & attributes.has_flag(record_groups.BURST_ONSET))
        builder.add_counts(metric, builder.count_records(bursting) + allowance * onsets)


def _add_failure_counts(builder: SampleBuilder, attributes: RecordAttributes) -> None:
    is_new = attributes.has_flag(NEW_FAILURE)
    for metric, selected in (
        # A failed request is still traffic, so it must not be subtracted from `lines`.
        (metrics.FAILURES, attributes.has_flag(FAILURE) & (attributes.status == 0)),
        (metrics.NEW_FAILURES, is_new),
        (metrics.UNUSUAL_FAILURES, attributes.has_flag(UNUSUAL) & ~is_new),
    ):
        builder.add_counts(metric, builder.count_records(selected))


def _read_repeat_counts(records: Records) -> Ints:
    """Return the number of lines that each record stands for: 40 for `repeated 40 times`."""
    weights = np.ones(len(records), np.int64)
    if "repeat_count" in records.field_names:
        indices, counts = fields.read_numeric_field(records, "repeat_count")
        weights[indices] = np.clip(counts, 1, _MAX_REPEAT_COUNT)
    return weights


def _drop_undated(records: Records) -> Records:
    dated = np.isfinite(records.times)
    if dated.all():
        return records
    field_rows = records.fields[dated[records.fields[:, 0]]]
    field_rows[:, 0] = (np.cumsum(dated) - 1)[field_rows[:, 0]]
    columns = ("times", "lines", "messages", "levels", "parsed")
    return replace(records, fields=field_rows, **{c: getattr(records, c)[dated] for c in columns})
