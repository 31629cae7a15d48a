"""Assigns each row of a space-aligned report to its banner, its header and its time."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.spans import decode_spans
from isolarm.util.masking import mask_secrets
from isolarm_plugins.parsers._exports.report_columns import (
    Columns,
    Header,
    match_header,
    name_columns,
)
from isolarm_plugins.parsers._exports.report_shapes import Report, Shape

_MAX_CANDIDATES = 4
_BANNER_DATE = re.compile(r"(?<!\S)\d+[-/.]\d+[-/.]\d+(?!\S)")
_BANNER_HOST = re.compile(r"\S+ +\S+ +\((\S+)\)")


class Banner(NamedTuple):
    date: str = ""
    host: str = ""
    serial: int = 0
    """Counts the banners, since each starts its day anew."""


class Context(msgspec.Struct, forbid_unknown_fields=True):
    """What earlier lines say about the rows that follow. The `report` parser saves it."""

    banner: Banner = Banner()
    header: Header = Header()
    candidates: list[Header] = []
    """The lines of text since the last row. One becomes `header` if the next row fits it."""
    groups: str = ""
    title: str = ""
    """The last line of text above rows that have no header."""
    time: str = ""
    """The last time that stood on a line of its own, for rows that have none."""
    header_time: str = ""
    """The time in the first of `candidates`, which precedes that of the rows below."""


class Block(NamedTuple):
    """Consecutive rows with the same context."""

    lines: Ints
    banner: Banner
    header: Header
    title: str
    time: str
    header_time: str


def iter_blocks(report: Report, context: Context, skipped: Counter[str]) -> Iterator[Block]:
    """Yield the rows of `report`, and update `context` from its other lines."""
    kinds = np.array([shape.kind for shape in report.shapes])
    lines = np.flatnonzero((kinds != "ignored")[report.shape_indices])
    is_row = (kinds == "row")[report.shape_indices[lines]]
    starts = np.flatnonzero(~is_row | np.diff(is_row, prepend=False)).tolist()
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        line = int(lines[start])
        shape = report.get_shape(line)
        if shape.kind == "row":
            header_time = _select_header(context, shape)
            block_context = context.banner, context.header, context.title, context.time
            yield Block(lines[start:end], *block_context, header_time)
        elif shape.kind == "summary":
            skipped["summary rows"] += 1
        else:
            _update_context(context, report, line)


def find_columns(block: Block, shape: Shape, by: tuple[str, ...] = ()) -> Columns | None:
    if block.header.text:
        return match_header(block.header, shape, by)
    return name_columns(block.title, shape, by)


def _update_context(context: Context, report: Report, line: int) -> None:
    shape, text, time = report.get_shape(line), report.get_line(line), ""
    if shape.time_words:
        spans = report.get_spans(np.array([line]), shape.time_words)
        [time] = decode_spans(report.data, spans)
        text = text.replace(time, " " * len(time), 1)
    if shape.kind == "time":
        context.time = time.strip("-=#*")
    elif shape.kind == "groups":
        context.groups = text
    elif shape.kind == "banner":
        dates, host = _BANNER_DATE.findall(text), _BANNER_HOST.match(text)
        serial = context.banner.serial + 1
        context.banner = Banner(dates[-1] if dates else "", host[1] if host else "", serial)
    else:
        if not context.candidates or not context.header_time:
            context.header_time = time
        header = Header(mask_secrets(text.rstrip()), context.groups, bool(time))
        context.candidates = [*context.candidates[1 - _MAX_CANDIDATES :], header]


def _select_header(context: Context, shape: Shape) -> str:
    """Make the best candidate that a row of `shape` fits the header. Return the header's time."""

    def rank_header(header: Header) -> tuple[bool, bool, int]:
        """Prefer names to a title such as `name: cpu`, and to units, which repeat."""
        words, columns = header.text.split(), match_header(header, shape)
        has_time = header.is_timed or bool(columns and columns.time_title)
        return has_time, not words[0].endswith(":"), len(set(words))

    candidates, context.candidates = context.candidates, []
    if fitting := [header for header in candidates if match_header(header, shape)]:
        context.header = max(fitting, key=rank_header)
        return context.header_time if context.header.is_timed else ""
    if candidates and not (context.header.text and match_header(context.header, shape)):
        if name_columns("", shape):
            context.header, context.title = Header(), " ".join(candidates[-1].text.split())
        else:
            context.header = candidates[-1]
    return ""
