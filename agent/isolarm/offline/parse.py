"""Writes the records of a source as its parser reads them, for `isolarm parse`."""

import functools
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np

from isolarm.api import (
    Floats,
    InputError,
    Ints,
    Level,
    Lines,
    ParserContext,
    Records,
    Samples,
    Source,
)
from isolarm.engine.ingest.label_masker import LabelMasker
from isolarm.engine.ingest.parser_pool import Parsed, ParserPool
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.engine.logs.templates import Template, TemplateMiner
from isolarm.engine.settings import SourceSettings
from isolarm.offline.drop_counts import describe_drops
from isolarm.offline.measurement_summary import MeasurementSummary
from isolarm.registry import Registry
from isolarm.state.scopes import State
from isolarm.toolkit.duration_parsing import fill_durations
from isolarm.toolkit.log_fields import is_duration
from isolarm.toolkit.spans import decode_spans, factorize_spans, parse_numbers
from isolarm.util.formatting import format_count
from isolarm.util.masking import MASK, to_printable

_MAX_CACHED_SERIES = 20_000
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(\.\d{1,20}(?:[eE][-+]\d\d?)?)?", re.ASCII)


class OutputRecord(msgspec.Struct, gc=False):
    """One line of `parse --json`. `message` is None for a row of samples."""

    time: str | None
    message: str | None
    fields: dict[str, Any]
    template: str | None = None
    template_id: str | None = None
    parsed: bool = True


class RecordConverter:
    """Converts parser output to masked `OutputRecord`s, and mines their templates."""

    def __init__(self, settings: MeasureSettings) -> None:
        self._settings, self._miner = settings, TemplateMiner(settings)
        self._label_masker = LabelMasker(settings, _MAX_CACHED_SERIES, State(keep=False))
        self._templates: dict[str, Template] = {}
        self._mask = functools.lru_cache(10_000)(settings.mask_text)
        self._convert_value = functools.lru_cache(100_000)(
            lambda text: _coerce_number(settings.mask_text(text))
        )
        self._is_secret = functools.lru_cache(10_000)(lambda n: bool(settings.mask_field(n, "")))

    def resolve_templates(self, records: Iterable[OutputRecord]) -> Iterator[OutputRecord]:
        """Set each record's template to its most general form among the records seen so far."""

        @functools.lru_cache(10_000)
        def resolve_template(template_id: str) -> tuple[str, str]:
            template = self._miner.find_most_general(self._templates[template_id])
            return template.text, template.id

        for record in records:
            if record.template_id:
                record.template, record.template_id = resolve_template(record.template_id)
            yield record

    def convert(self, parsed: Parsed) -> list[OutputRecord]:
        if isinstance(parsed, Records):
            return self._convert_records(parsed)
        return self._convert_samples(parsed)

    def _convert_records(self, records: Records) -> list[OutputRecord]:
        mined, data, template_ids = self._miner.mine_templates(records), records.data, {}
        for row in np.unique(mined.rows).tolist():
            template_ids[row] = mined.templates[row].id
            self._templates[template_ids[row]] = mined.templates[row]
        output = []
        for time, message, lines, row, is_parsed in zip(
            _format_times(records.times),
            decode_spans(data, records.messages),
            decode_spans(data, records.lines),
            mined.rows.tolist(),
            records.parsed.tolist(),
            strict=True,
        ):
            message = "\n".join(map(self._mask, [message, *lines.split("\n")[1:]]))
            output.append(OutputRecord(time, message, {}, None, template_ids[row], is_parsed))
        level_names = [level.name.lower() for level in Level]
        for record, level in zip(output, records.levels.tolist(), strict=True):
            if level:
                record.fields["level"] = level_names[level]
        names = [(self._mask(name), self._is_secret(name)) for name in records.field_names]
        codes, unique_spans = factorize_spans(data, records.fields[:, 2:])
        values = list(map(self._convert_value, decode_spans(data, unique_spans)))
        rows, milliseconds = _convert_durations(records)
        codes[rows] = np.arange(len(rows)) + len(values)
        values += [f"{value:.6f}".rstrip("0").rstrip(".") + "ms" for value in milliseconds.tolist()]
        fields = np.column_stack([records.fields[:, :2], codes])
        for record_index, name_index, code in zip(*fields.T.tolist(), strict=True):
            name, is_secret = names[name_index]
            output[record_index].fields.setdefault(name, MASK if is_secret else values[code])
        for record, line in zip(output, decode_spans(data, records.lines), strict=True):
            record.fields = self._settings.mask_fields_in_line(line, record.fields)
        return output

    def _convert_samples(self, samples: Samples) -> list[OutputRecord]:
        """Group `samples` by time and labels. A series that repeats at one time starts a row."""
        rows: dict[Any, OutputRecord] = {}
        occurrences: dict[tuple[str | None, int], int] = {}
        samples = self._label_masker.mask_samples(samples)
        names = [to_printable(series.name) for series in samples.catalog]
        columns = samples.series.tolist(), _format_times(samples.times), samples.values.tolist()
        for index, time, value in zip(*columns, strict=True):
            labels = samples.catalog[index].labels
            occurrence = occurrences[time, index] = occurrences.get((time, index), 0) + 1
            if (record := rows.get((time, labels, occurrence))) is None:
                fields = {to_printable(name): to_printable(text) for name, text in labels}
                record = rows[time, labels, occurrence] = OutputRecord(time, None, fields)
            record.fields[names[index]] = value
        return list(rows.values())


def write_records(
    source: Source, settings: SourceSettings, registry: Registry, output: BinaryIO, *, as_json: bool
) -> tuple[str | None, InputError | None]:
    """Write the records of `source` to `output`, and return a summary and the read error, if any.

    The records that precede an error are still written. If there are none, the summary is None.
    """
    context = ParserContext(settings.zone, settings.by or (), settings.programs)
    parsers = ParserPool(settings.format, context, registry, State(keep=False))
    converter = RecordConverter(settings.measure)
    measurements = MeasurementSummary(settings)
    drop_counts: Counter[str] = Counter()
    counts_by_parsed: Counter[bool] = Counter()
    read_error = None

    def write_batch(records: Iterable[OutputRecord]) -> None:
        for record in converter.resolve_templates(records):
            counts_by_parsed[record.parsed] += 1
            line = msgspec.json.encode(record) if as_json else _format_record(record).encode()
            output.write(line + b"\n")

    # JSON is spooled until the templates are final, so that each has one id. Text is streamed.
    with tempfile.TemporaryFile() as spool:
        try:
            for parsed in _parse_history(source, parsers, drop_counts):
                drop_counts.update(parsed.skipped)
                measurements.add_batch(parsed)
                if as_json:
                    spool.write(msgspec.json.Encoder().encode_lines(converter.convert(parsed)))
                else:
                    write_batch(converter.convert(parsed))
        except InputError as error:
            read_error = InputError(to_printable(str(error)))
        spool.seek(0)
        write_batch(map(msgspec.json.Decoder(OutputRecord).decode, spool))
    output.flush()
    if read_error and not counts_by_parsed:
        return None, read_error
    record_count = format_count(counts_by_parsed.total(), "record")
    summary = [f"Read {record_count} as {', '.join(parsers.formats)}"]
    if unparsed_count := counts_by_parsed[False]:
        summary.append(f"{unparsed_count:,} not in that format")
    lines = ["; ".join(summary + describe_drops(drop_counts)) + ".", *measurements.format_lines()]
    return "\n".join(map(to_printable, lines)), read_error


def _parse_history(
    source: Source, parsers: ParserPool, drop_counts: Counter[str]
) -> Iterator[Parsed]:
    """Yield the parsed batches of `source`, and add its drops to `drop_counts`."""
    try:
        for batch in source.history():
            drop_counts.update(batch.dropped)
            if isinstance(batch.data, Lines) and (parsed := parsers.parse(batch.data)) is not None:
                yield parsed
    except InputError:
        yield from _flush_parsers(parsers)
        raise
    yield from _flush_parsers(parsers)


def _flush_parsers(parsers: ParserPool) -> list[Parsed]:
    return [parsed for lines in parsers.list_unflushed() for parsed in parsers.flush(lines.origin)]


def _convert_durations(records: Records) -> tuple[Ints, Floats]:
    """Return the rows of `records.fields` that state a time unit, and their milliseconds."""
    spans = records.fields[:, 2:]
    values = parse_numbers(records.data, spans)
    is_text = np.isnan(values)
    is_named = np.array(list(map(is_duration, records.field_names)), np.bool_)
    fill_durations(records.data, spans, is_named[records.fields[:, 1]], values)
    rows = np.flatnonzero(is_text & np.isfinite(values))
    return rows, values[rows]


def _format_times(times: Floats) -> list[str | None]:
    """Convert Unix `times` to RFC 3339. A missing or out-of-range time becomes None."""
    unique_times, codes = np.unique(np.where(abs(times) < 1e10, times, np.nan), return_inverse=True)
    texts = np.datetime_as_string(np.round(unique_times * 1e6).astype("datetime64[us]")).tolist()
    formatted = [None if text == "NaT" else text.removesuffix(".000000") + "Z" for text in texts]
    return [formatted[code] for code in codes.tolist()]


def _coerce_number(text: str) -> str | float:
    """Return `text` as an int or a float if it matches `_NUMBER`, and otherwise unchanged."""
    if match := _NUMBER.fullmatch(text):
        return float(text) if match[1] else int(text)
    return text


def _format_record(record: OutputRecord) -> str:
    fields = " ".join(
        f"{name}={msgspec.json.encode(value).decode()}" for name, value in record.fields.items()
    )
    time = record.time or "(no time)"
    if record.message is None:
        return f"{time}  {fields}"
    message = record.message.replace("\n", "\n    | ")
    lines = [f"{time}  {'' if record.parsed else 'UNPARSED  '}{message}"]
    if fields:
        lines.append(f"    fields    {fields}")
    return "\n".join([*lines, f"    template  {record.template}"])
