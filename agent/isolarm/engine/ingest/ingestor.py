"""Converts the batches of a source to records and samples, and determines its step."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from isolarm.api import Batch, InputError, Labels, Lines, ParserContext, Records, Samples
from isolarm.engine.ingest import step_inference
from isolarm.engine.ingest.label_masker import LabelMasker
from isolarm.engine.ingest.overlap_detector import OverlapDetector
from isolarm.engine.ingest.parser_pool import Parsed, ParserPool, as_columns
from isolarm.engine.settings import SourceSettings
from isolarm.registry import Registry
from isolarm.state import Record, State
from isolarm.toolkit.spans import as_array
from isolarm.toolkit.textio import CHUNK_BYTES, MAX_LINE_BYTES

MAX_SKIP_REASONS = 64
"""Input that is skipped for any further reason is counted as `other`."""
_MAX_PARSED_BYTES = 2 * CHUNK_BYTES + MAX_LINE_BYTES
"""At least one read of a file, since each chunk has a fixed cost of milliseconds."""
_MAX_PARSED_LINES = 1 << 18
"""No less than a file source reads at once, so that its batches are not copied."""
_MIN_INFERENCE_ROWS = 3
"""The distinct timestamps needed to infer the step of a source that has become idle."""


class ParsedBatch(NamedTuple):
    parsed: Parsed
    origin: str = ""
    labels: Labels = ()
    written: float | None = None
    """`Lines.written` of the input."""


def join_strings(batch: Batch) -> Batch:
    """Return `batch` with `Lines` as its data, if that is a list of strings."""
    data = batch.data
    if isinstance(data, list | tuple) and data and isinstance(data[0], str):
        text = "".join(str(line).rstrip("\r\n") + "\n" for line in data)
        return batch._replace(data=Lines(text.encode(errors="replace")))
    return batch


def _split_lines(lines: Lines) -> Iterator[Lines]:
    """Yield `lines` in chunks, because parsing takes up to 80 times the size of short lines."""
    data, start = lines.data, 0
    while start < len(data):
        is_newline = as_array(data)[start : start + _MAX_PARSED_BYTES] == ord("\n")
        has_short_lines = np.count_nonzero(is_newline) > _MAX_PARSED_LINES
        size = CHUNK_BYTES if has_short_lines else _MAX_PARSED_BYTES
        end = data.find(b"\n", start + size) + 1 or len(data)
        yield replace(lines, data=data[start:end])
        start = end


class Ingestor:
    def __init__(
        self, settings: SourceSettings, registry: Registry, state: State, *, sort_tables: bool
    ) -> None:
        """With `sort_tables`, all table rows are buffered until `drain`."""
        self._by = settings.by or ()
        self._sort_tables = sort_tables
        self._measure = settings.measure
        self._masker = LabelMasker(self._measure, settings.max_series, state.get_child("aliases"))
        self._buffer = step_inference.RowBuffer(state)
        self._overlaps = OverlapDetector(state.get_child("overlaps"))
        context = ParserContext(settings.zone, self._by, settings.programs, self._masker.mask_name)
        self.parsers = ParserPool(settings.format, context, registry, state.get_child("parsers"))
        self._default_step: Record[float | None] = Record(state, "step", float, None)
        self.step = settings.step or self._default_step.value
        self.received: Counter[str] = Counter()
        """The counts of log records, table rows and samples."""
        self.has_timestamps = False
        self.skipped: Counter[str] = Counter()
        self.errors: dict[str, str] = {}
        """The error message of each unreadable origin."""

    def ingest(self, batch: Batch) -> Iterator[ParsedBatch]:
        """Parse `batch`, whose data has passed through `join_strings`."""
        self._count_skipped(batch.dropped)
        data = batch.data
        if not isinstance(data, Lines):
            yield from self._accept(as_columns(data))
        else:
            for chunk in _split_lines(data):
                yield from self._parse_lines(chunk)
        yield from self.flush_origins(batch.ended)
        if self.step is not None:  # Another origin may have determined it.
            yield from self._drain_if_ready(0)
        for origin in batch.ended:
            self.parsers.remove_origin(origin)
            if not self._sort_tables:
                self._overlaps.remove_origin(origin)
        self._count_skipped(self._measure.pop_timeouts())

    def flush_origins(self, origins: Collection[str]) -> Iterator[ParsedBatch]:
        """Yield the data that the parsers of `origins` have buffered."""
        for origin in origins:
            if lines := self.parsers.get_unflushed(origin):
                yield from self._flush_origin(lines)

    def flush_rows(self) -> Iterator[ParsedBatch]:
        """Yield the rows buffered for step inference, if there are enough for an idle source."""
        return self._drain_if_ready(_MIN_INFERENCE_ROWS)

    def drain(self, origin: str = "") -> Iterator[tuple[ParsedBatch, float]]:
        """Yield the buffered rows in time order, in chunks, each with the fraction done."""
        if self._buffer:
            if self._sort_tables:
                self._buffer.apply_late_labels(self._mask_path_labels())
            if self.step is None:
                self._set_default_step(self._buffer.infer_step())
            for samples, fraction in self._buffer.drain():
                yield ParsedBatch(samples, origin), fraction

    def _parse_lines(self, lines: Lines) -> Iterator[ParsedBatch]:
        try:
            parsed = self.parsers.parse(lines)
        except InputError as error:
            self._record_error(lines, error)
        else:
            if parsed:
                self.errors.pop(lines.origin, None)
            for result in self._accept(parsed, lines.origin, lines.labels):
                yield result._replace(written=lines.written)

    def _drain_if_ready(self, min_count: int, origin: str = "") -> Iterator[ParsedBatch]:
        if self._buffer and not self._sort_tables and len(self._buffer.get_times()) >= min_count:
            yield from (batch for batch, _ in self.drain(origin))

    def _count_skipped(self, counts: Mapping[str, int]) -> None:
        for reason, count in counts.items():
            is_tracked = reason in self.skipped or len(self.skipped) < MAX_SKIP_REASONS
            self.skipped[reason if is_tracked else "other"] += count

    def _flush_origin(self, lines: Lines) -> Iterator[ParsedBatch]:
        try:
            flushed = self.parsers.flush(lines.origin)
        except InputError as error:
            self._record_error(lines, error)
        else:
            for parsed in flushed:
                yield from self._accept(parsed, lines.origin, lines.labels)

    def _record_error(self, lines: Lines, error: InputError) -> None:
        self.errors[lines.origin] = f"{lines.origin}: {error}" if lines.origin else str(error)
        self.skipped["unreadable"] += lines.data.count(b"\n")

    def _accept(
        self, parsed: Parsed | None, origin: str = "", labels: Labels = ()
    ) -> Iterator[ParsedBatch]:
        """Count `parsed` and yield it, unless it is table rows that must be buffered."""
        if parsed is not None:
            self._count_skipped(parsed.skipped)
        if not parsed:
            return
        self.has_timestamps = self.has_timestamps or not np.isnan(parsed.times).all()
        if isinstance(parsed, Records):
            self.received["records"] += len(parsed)
            self.received["unparsed"] += len(parsed) - int(np.count_nonzero(parsed.parsed))
            self._set_default_step(step_inference.DEFAULT_LOG_STEP)
        else:
            self.received["rows" if parsed.rows else "samples"] += parsed.rows or len(parsed)
            is_timed_table = parsed.rows and not np.isnan(parsed.times[0])
            if is_timed_table:
                self._overlaps.record_rows(origin, labels, parsed)
            parsed = self._masker.mask_samples(self._add_origin_labels(parsed, origin, labels))
            if is_timed_table and (self.step is None or self._sort_tables):
                self._buffer.add(parsed, origin)
                yield from self._drain_if_ready(step_inference.STEP_INFERENCE_ROWS, origin)
                return
            self._set_default_step(step_inference.DEFAULT_METRIC_STEP)
        yield ParsedBatch(parsed, origin, labels)

    def _add_origin_labels(self, samples: Samples, origin: str, labels: Labels) -> Samples:
        """Add the `labels` that `by` names, and `path` if two files would be averaged."""
        selected = {name: value for name, value in labels if name in self._by}
        if not self._sort_tables:
            selected |= self._overlaps.assign_labels(origin)
        return step_inference.add_labels(samples, selected)

    def _mask_path_labels(self) -> dict[str, dict[str, str]]:
        return {
            origin: dict(self._masker.mask_labels(tuple(labels.items())))
            for origin, labels in self._overlaps.get_final_labels().items()
        }

    def _set_default_step(self, step: float) -> None:
        if self.step is None:
            self.step = step
            self._default_step.save(step)
