"""The `report` parser."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC
from typing import Any

import msgspec
import numpy as np

from isolarm.api import Floats, InputError, Ints, Lines, Parser, ParserContext, Samples, Series
from isolarm.toolkit.samples import concatenate_samples
from isolarm.toolkit.spans import decode_spans, factorize_spans, parse_numbers
from isolarm.toolkit.tables.cells import encode_spans
from isolarm.toolkit.tables.layout import MISSING_VALUES
from isolarm.toolkit.tables.names import has_date_fields
from isolarm.toolkit.timestamps import TimeOptions, TimeReader, TimeState
from isolarm.toolkit.timestamps.zone_names import find_stated_zone
from isolarm.util.masking import to_printable
from isolarm_plugins.parsers._exports.report_columns import Columns
from isolarm_plugins.parsers._exports.report_sections import (
    Block,
    Context,
    find_columns,
    iter_blocks,
)
from isolarm_plugins.parsers._exports.report_shapes import (
    Report,
    Shape,
    split_report,
    tabulate_summaries,
)
from isolarm_plugins.parsers._exports.times import read_times
from isolarm_plugins.parsers._json_table import truncate_label
from isolarm_plugins.parsers._logs.base import normalize_text

MAX_TABLES = 256
"""The number of distinct headers whose time state is kept."""
_MIN_UNTIMED_METRICS = 3
_MAX_SNIFFED_BYTES = 256 * 1024
_MIN_FIT_RATE = 0.8
_MAX_TITLE_LINES = 3
_GROUP_SEPARATOR = re.compile(rb"[a-z] *\| *[a-z]")
_UNMISTAKABLE_HEADER = re.compile(
    rb"\A\S* *-++[a-z/-]+-- +-++[a-z/-]+--|\A.{0,200}?(?: +(?:%[a-z]++|\w++/s)){2}"
)
"""A first line with groups of columns, as vmstat's has, or with percentages and rates."""
_MAX_HEAD_LINES = 60
_MIN_HEADED_CONFIDENCE = 0.9
_NOT_A_REPORT = re.compile(
    rb"(?m)^\s*[\[{]\"|^#Fields:|\b\d{1,3}(?:\.\d{1,3}){3}\b|[\d\"][\t;]+[-\d\"]"
)
"""JSON, a request log, or numbers with a delimiter between them."""
_QUANTITY = re.compile(r"\*?([-+]?\d+)(?:(?:\.|,(?!\d{3}(?!\d)))(\d+))?(?:%|B|([kmgt])i?B?)?", re.I)


class _TableState(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    banner_serial: int
    times: TimeState


class _State(msgspec.Struct, forbid_unknown_fields=True):
    context: Context
    tables: dict[str, _TableState]
    """By header, since each table of a `sar` file starts again at the first time."""
    has_group_separators: bool
    """Whether `|` divides groups of columns, as in dstat's output."""


class SpaceAlignedReport(Parser):
    """Space-aligned columns below banners and repeated headers, as sar, vmstat and iostat print."""

    class Options(Parser.Options, TimeOptions):
        pass

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._state = _State(Context(), {}, False)

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        data = lines.data
        if len(data) > _MAX_SNIFFED_BYTES or _NOT_A_REPORT.search(data.partition(b"\n")[2] or data):
            return 0.0
        data = tabulate_summaries(normalize_text(data))
        has_separators = bool(_GROUP_SEPARATOR.search(data))
        report = split_report(data.replace(b"|", b" ") if has_separators else data)
        kinds = Counter(report.get_shape(line).kind for line in range(len(report.lines)))
        if kinds["banner"] and re.match(rb"Linux .*\(\d+ CPU\)\n", data):
            return 0.99
        if kinds["header"] and not kinds["row"] and _UNMISTAKABLE_HEADER.search(data):
            return 0.6  # the first row may be minutes away
        if has_separators and not kinds["groups"]:
            return 0.0  # a table that is delimited by pipes
        fit_count, blocks = 0, list(iter_blocks(report, Context(), Counter()))
        if blocks and has_date_fields(blocks[0].header.text.split()):
            return 0.0  # `csv` joins such columns
        for block in blocks:
            for shape in map(report.get_shape, block.lines.tolist()):
                columns = find_columns(block, shape)
                min_count = 1 if shape.time_words or block.time else _MIN_UNTIMED_METRICS
                # A log's messages can have equally many words, but few of those are numbers.
                is_named = bool(columns and columns.time_title)
                is_numeric = is_named or 2 * shape.cells.count("n") > len(shape.cells)
                fit_count += bool(columns and len(columns.metrics) >= min_count and is_numeric)
        # Headers repeat, and each is followed by rows. Any further text suggests a log.
        title_count = max(kinds["header"] - 2 * len(blocks) - _MAX_TITLE_LINES, 0)
        if fit_count and fit_count >= _MIN_FIT_RATE * (kinds["row"] + title_count):
            if kinds["groups"] or kinds["header"] > 1:
                return 0.99  # `csv` would read one header line at most
            return 0.97 if blocks[0].header.text else 0.8
        return 0.0

    def parse(self, lines: Lines) -> Samples:
        state, data = self._state, tabulate_summaries(normalize_text(lines.data))
        state.has_group_separators |= not state.tables and bool(_GROUP_SEPARATOR.search(data))
        report = split_report(data.replace(b"|", b" ") if state.has_group_separators else data)
        skipped: Counter[str] = Counter()
        tables: dict[tuple[object, ...], list[Block]] = defaultdict(list)
        for block in iter_blocks(report, state.context, skipped):
            tables[block.banner, _get_table_key(block)].append(block)
        parts = [
            part
            for blocks in tables.values()
            for part in self._read_table(report, blocks, lines.written, skipped)
        ]
        if skipped["rows with no time"] and not state.tables:
            raise InputError(
                "the rows of this report have no times; run the program with its option for "
                "timestamps, such as vmstat -t or iostat -t"
            )
        return replace(concatenate_samples(parts), skipped=+skipped)

    def save(self) -> _State:
        return self._state

    def restore(self, saved: Any) -> None:
        self._state = msgspec.convert(saved, _State)

    def _read_table(
        self, report: Report, blocks: list[Block], mtime: float | None, skipped: Counter[str]
    ) -> list[Samples]:
        """Read `blocks`, which have the same banner and header."""
        lines = np.concatenate([block.lines for block in blocks])
        shape_indices = report.shape_indices[lines]
        data, time_spans = _append_block_times(report.data, blocks)
        layouts: dict[tuple[object, ...], tuple[Shape, Columns, list[int]]] = {}
        is_fitting = np.zeros(len(report.shapes), np.bool_)
        for index in np.unique(shape_indices).tolist():
            shape = report.shapes[index]
            if columns := find_columns(blocks[0], shape, self.context.by):
                is_fitting[index] = True
                key = shape.time_words, shape.parsed_words, shape.cells
                layouts.setdefault(key, (shape, columns, []))[2].append(index)
        groups = [(s, columns, np.isin(shape_indices, i)) for s, columns, i in layouts.values()]
        for shape, _, rows in groups:
            if shape.time_words:
                time_spans[rows] = report.get_spans(lines[rows], shape.parsed_words)
        fits = is_fitting[shape_indices]
        is_timed = fits & (time_spans[:, 1] > time_spans[:, 0])
        skipped["rows that do not fit the header"] += int((~fits).sum())
        skipped["rows with no time"] += int((fits & ~is_timed).sum())
        if not is_timed.any():
            return []
        time_spans[:, 1] -= np.frombuffer(data, np.uint8)[time_spans[:, 1] - 1] == ord(":")
        times = np.full(len(lines), np.nan)
        time_title = groups[0][1].time_title
        times[is_timed] = self._read_times(data, time_spans[is_timed], blocks[0], time_title, mtime)
        skipped["rows with no readable time"] += int(np.isnan(times[is_timed]).sum())
        selections = [(s, columns, rows & ~np.isnan(times)) for s, columns, rows in groups]
        return [
            _to_samples(report, lines[rows], times[rows], shape, columns, blocks[0], skipped)
            for shape, columns, rows in selections
            if rows.any() and columns.metrics
        ]

    def _read_times(
        self, data: bytes, spans: Ints, block: Block, time_title: str, mtime: float | None
    ) -> Floats:
        """Parse the times of a table's rows, of which `block` is the first."""
        options, tables, key = self.options, self._state.tables, _get_table_key(block)
        zone = find_stated_zone(time_title) or self.context.zone
        is_dateless = re.match(rb"\[?\d\d?:", data[spans[0, 0] : spans[0, 1]])
        time_format = options.time_format or ("clock" if is_dateless else None)
        reader = TimeReader(zone, time_format, options.day_first)
        saved = tables.pop(key, None)
        if saved:
            reader.restore(saved.times)
        if is_dateless and block.banner.date:
            if not saved or saved.banner_serial != block.banner.serial:
                date_reader = TimeReader(UTC, day_first=options.day_first)
                date_spans = encode_spans([block.banner.date])
                [midnight] = read_times(date_reader, *date_spans, mtime).tolist()
                if np.isnan(midnight):
                    raise InputError(f"the banner's date {block.banner.date} is invalid")
                reader.set_date(midnight)
                reader.read(*encode_spans([block.header_time]))  # midnight may follow the header
            times = reader.read(data, spans)
        else:
            times = read_times(reader, data, spans, mtime)
        tables[key] = _TableState(block.banner.serial, reader.save())
        if len(tables) > MAX_TABLES:
            del tables[next(iter(tables))]
        return times


def extract_report_header(data: bytes) -> bytes:
    """Return the header of the first rows, if `data` is the start of a report.

    The banner is omitted, because its date applies only to a reader that sees every midnight.
    """
    head = b"".join(line + b"\n" for line in data.split(b"\n", _MAX_HEAD_LINES)[:-1])
    if SpaceAlignedReport.sniff(Lines(head)) <= _MIN_HEADED_CONFIDENCE:
        return b""
    report, lines = split_report(normalize_text(head)), []
    for index in range(len(report.lines)):
        if (kind := report.get_shape(index).kind) == "row":
            break
        if kind in ("groups", "header"):
            lines.append(report.get_line(index) + "\n")
    return "".join(lines).encode()


def _get_table_key(block: Block) -> str:
    return " ".join(block.header.text.split()) or block.title


def _append_block_times(data: bytes, blocks: list[Block]) -> tuple[bytes, Ints]:
    """Return `data` extended by the time of each block, and the span of that time for each row."""
    suffix, spans = encode_spans(["" if block.header.is_timed else block.time for block in blocks])
    return data + suffix, np.repeat(spans + len(data), [len(b.lines) for b in blocks], axis=0)


def _to_samples(
    report: Report,
    lines: Ints,
    times: Floats,
    shape: Shape,
    columns: Columns,
    block: Block,
    skipped: Counter[str],
) -> Samples:
    """Convert `lines`, which all have the cells of `shape`."""
    label_sets = [{"host": block.banner.host} if block.banner.host else {}]
    codes = np.zeros(len(lines), np.int64)
    for cell, name in columns.labels.items():
        last = len(shape.cells) - 1 if cell == columns.width - 1 else cell
        words = range(shape.get_word_index(cell), shape.get_word_index(last) + 1)
        text_codes, uniques = factorize_spans(report.data, report.get_spans(lines, words))
        texts = [_clean_label(text) for text in decode_spans(report.data, uniques)]
        combined, codes = np.unique(codes * len(texts) + text_codes, return_inverse=True)
        pairs = (divmod(code, len(texts)) for code in combined.tolist())
        label_sets = [label_sets[previous] | {name: texts[added]} for previous, added in pairs]
    names = [to_printable(name) for name in columns.metrics.values()]
    catalog = [
        Series(name, tuple(sorted(labels.items()))) for labels in label_sets for name in names
    ]
    offsets = np.array([shape.get_word_index(cell) for cell in columns.metrics], np.int64)
    word_indices = np.add.outer(report.first_words[lines], offsets)
    values = _parse_quantities(report.data, report.words[word_indices.ravel()], skipped)
    if any(is_cores := ["cores" in name for name in names]):  # kubectl's 250m is 0.25, not 250 MiB
        last_bytes = np.frombuffer(report.data, np.uint8)[report.words[word_indices, 1] - 1]
        values[((last_bytes == ord("m")) & np.array(is_cores)).ravel()] /= 1000 * 1024**2
    series = (codes[:, None] * len(names) + np.arange(len(names))).ravel()
    return Samples(catalog, series, np.repeat(times, len(names)), values, rows=len(lines))


def _clean_label(text: str) -> str:
    return truncate_label(text).removesuffix(":")


def _parse_quantities(data: bytes, spans: Ints, skipped: Counter[str]) -> Floats:
    """Parse numbers that may have a decimal comma, or a suffix for a power of 1,024."""
    values = parse_numbers(data, spans)
    if len(failed := np.flatnonzero(np.isnan(values))):
        codes, uniques = factorize_spans(data, spans[failed])
        texts = decode_spans(data, uniques)
        values[failed] = np.array([_parse_quantity(text) for text in texts])[codes]
        is_present = np.array([text.lower() not in MISSING_VALUES for text in texts])[codes]
        skipped["cells that are not numbers"] += int(np.isnan(values[failed[is_present]]).sum())
    return values


def _parse_quantity(text: str) -> float:
    if not (match := _QUANTITY.fullmatch(text)):
        return np.nan
    power = " kmgt".index((match[3] or " ").lower())
    return float(f"{match[1]}.{match[2] or 0}") * float(1024**power)
