"""Runs a parser over text, and returns its output as tuples."""

from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from isolarm.api import Level, Lines, ParserContext, Samples
from isolarm.registry import get_default_registry
from isolarm.state import decode, encode
from isolarm.toolkit.spans import decode_spans

UTC = ZoneInfo("UTC")


def to_unix(text):
    """Convert ISO 8601 `text` to Unix seconds. The default zone is UTC."""
    parsed = datetime.fromisoformat(text)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


MTIME = to_unix("2027-01-02 12:00")


class ParsedRecord(NamedTuple):
    time: float | None
    level: Level
    message: str
    fields: dict
    parsed: bool
    line: str


def create_parser(section, zone=UTC, by=()):
    return get_default_registry().create_spec("parser", section).create(ParserContext(zone, by))


def as_lines(text):
    data = text.encode() if isinstance(text, str) else text
    return Lines(data.removesuffix(b"\n") + b"\n", written=MTIME)


def to_tuples(parsed):
    """Convert records to `ParsedRecord`s, and samples to (time, name, labels, value)."""
    if parsed is None:
        return []
    times = [None if np.isnan(time) else round(time, 6) for time in parsed.times.tolist()]
    if isinstance(parsed, Samples):
        series = [parsed.catalog[index] for index in parsed.series]
        columns = zip(times, series, parsed.values.tolist(), strict=True)
        return [(time, entry.name, dict(entry.labels), value) for time, entry, value in columns]
    for spans in (parsed.lines, parsed.messages, parsed.fields[:, 2:]):
        assert (np.diff(spans, prepend=0, append=len(parsed.data)) >= 0).all(), "span out of bounds"
    assert (np.diff(parsed.fields[:, 0]) >= 0).all(), "fields out of order"
    fields = [{} for _ in times]
    values = decode_spans(parsed.data, parsed.fields[:, 2:])
    for (record, key), value in zip(parsed.fields[:, :2], values, strict=True):
        fields[record][parsed.field_names[key]] = value
    messages, lines = (
        decode_spans(parsed.data, parsed.messages),
        decode_spans(parsed.data, parsed.lines),
    )
    levels = map(Level, parsed.levels)
    return list(map(ParsedRecord, times, levels, messages, fields, parsed.parsed.tolist(), lines))


def parse_text(section, text, **context):
    parser = create_parser(section, **context)
    return to_tuples(parser.parse(as_lines(text))) + to_tuples(parser.flush())


def parse_in_batches(section, text, rng):
    """Like `parse_text`, but in small batches, with a save and restore between them."""
    lines, results = as_lines(text).data.split(b"\n")[:-1], []
    parser = create_parser(section)
    while lines:
        count = rng.randint(1, 4)
        results += to_tuples(parser.parse(as_lines(b"\n".join(lines[:count]) + b"\n")))
        lines, saved, parser = lines[count:], encode(parser.save()), create_parser(section)
        parser.restore(decode(saved))
    return results + to_tuples(parser.flush())
