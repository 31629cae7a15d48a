import re
from collections import Counter

import numpy as np

from isolarm.api import Floats, Ints, Labels, Lines, Samples
from isolarm.toolkit.spans import Bytes, as_array, find_line_spans, parse_numbers
from isolarm.util.arrays import Ints2D, Ints3D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers import _metrics

_FIELD = rb'(?:[^\s,=\\]|\\.)++=(?:[-+\d.eE]++[iu]?|"(?:[^"\\]|\\.)*+"|(?i:true|false|t|f))'
_LINE = re.compile(rb"[A-Za-z_][\w./-]*+(,(?:[^\s\\]|\\.)++)? %s(?:,%s)*+" % (_FIELD, _FIELD))
# Without tags or a time, `retry attempt=3` is more likely a log line.
_UNAMBIGUOUS_LINE = re.compile(_LINE.pattern + rb"(?(1)(?: \d{10,19})?| \d{10,19})")
_PART = re.compile(r"(?:^|,)((?:\\.|[^,])*)")
_TAG = re.compile(r"((?:\\.|[^=\\])+)=(.+)")
_ESCAPE = re.compile(r"\\([, =\\])")
_BOOLEANS = {
    **dict.fromkeys(b"t T true True TRUE".split(), 1.0),
    **dict.fromkeys(b"f F false False FALSE".split(), 0.0),
}
_SPACE, _COMMA, _EQUALS, _QUOTE, _BACKSLASH, _HASH, _SIGNED, _UNSIGNED = b' ,="\\#iu'
_HEAD, _KEY, _VALUE, _TIME = range(4)


class Influx(_metrics.UntypedParser):
    """InfluxDB's line protocol: `measurement,tag=value field=1.5 1700000000000000000`."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.97 * _metrics.measure_match_rate(_UNAMBIGUOUS_LINE, lines)

    def parse(self, lines: Lines) -> Samples:
        data, text = lines.data, as_array(lines.data)
        spans = np.empty((4, np.count_nonzero(text == _EQUALS), 2), np.int64)
        count, malformed, textual = _split_fields(text, find_line_spans(data), spans)
        heads, keys, value_spans, time_spans = spans[:, :count]
        skipped = Counter(malformed=malformed, no_number=textual)
        series, catalog = self.cache.lookup(data, skipped, heads, keys)
        values = _read_fields(data, value_spans)
        valid = ~np.isnan(values)
        return _metrics.build_samples(lines, catalog, series, time_spans, values, valid, skipped)

    def describe(self, *texts: str) -> tuple[str, Labels]:
        head, key = texts
        measurement, *tags = _PART.findall(head)
        pairs = [match.groups() for match in map(_TAG.fullmatch, tags) if match]
        if not measurement or len(pairs) < len(tags):
            raise ValueError("the measurement or a tag value is empty")
        name = measurement if key == "value" else f"{measurement}.{key}"
        labels = _metrics.build_labels((_unescape_name(k), _unescape_name(v)) for k, v in pairs)
        return _unescape_name(name), labels


def _read_fields(data: bytes, spans: Ints) -> Floats:
    values = parse_numbers(data, spans)
    others = np.isnan(values)
    values[others] = [_BOOLEANS.get(data[a:b], np.nan) for a, b in spans[others].tolist()]
    return values


def _unescape_name(text: str) -> str:
    return _ESCAPE.sub(r"\1", text)


@kernel_with(_nrt=False)
def _find_either(data: Bytes, pos: int, end: int, one: int, other: int) -> int:
    """Return the offset of the first unescaped `one` or `other`, or `end`."""
    while pos < end and data[pos] != one and data[pos] != other:
        pos += 2 if data[pos] == _BACKSLASH else 1
    return min(pos, end)


@kernel_with(_nrt=False)
def _split_fields(data: Bytes, lines: Ints2D, spans: Ints3D) -> tuple[int, int, int]:
    """Write a row for each non-string field. Return (rows, malformed, string-only lines)."""
    # With literal arguments, numba would compile `_find_either` once for each pair.
    space, comma, equals, quote = int(_SPACE), int(_COMMA), int(_EQUALS), int(_QUOTE)
    count = malformed = textual = 0
    for line in range(len(lines)):
        start, end = lines[line, 0], lines[line, 1]
        while start < end and data[start] <= _SPACE:
            start += 1
        while start < end and data[end - 1] <= _SPACE:
            end -= 1
        if start == end or data[start] == _HASH:
            continue
        first_row, complete = count, False
        pos = head_end = _find_either(data, start, end, space, space)
        while pos + 1 < end and data[pos + 1] == _SPACE:
            pos += 1
        while pos < end and not complete:
            key = pos + 1
            key_end = _find_either(data, key, end, equals, space)
            if key_end == key or data[key_end] != _EQUALS:
                break
            if data[key_end + 1] == _QUOTE:
                pos = _find_either(data, key_end + 2, end, quote, quote) + 1
                if pos > end or (pos < end and data[pos] != _COMMA and data[pos] != _SPACE):
                    break
            else:
                pos = _find_either(data, key_end + 1, end, comma, space)
                integer = data[pos - 1] == _SIGNED or data[pos - 1] == _UNSIGNED
                spans[_HEAD, count, 0], spans[_HEAD, count, 1] = start, head_end
                spans[_KEY, count, 0], spans[_KEY, count, 1] = key, key_end
                spans[_VALUE, count, 0], spans[_VALUE, count, 1] = key_end + 1, pos - integer
                count += 1
            complete = pos == end or data[pos] == _SPACE
        if not complete:
            malformed += 1
            count = first_row
            continue
        textual += count == first_row
        while pos < end and data[pos] == _SPACE:
            pos += 1
        for row in range(first_row, count):
            spans[_TIME, row, 0], spans[_TIME, row, 1] = pos, end
    return count, malformed, textual
