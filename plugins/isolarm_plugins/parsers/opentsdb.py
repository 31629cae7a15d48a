"""The `opentsdb` parser."""

import re
from collections import Counter

import numpy as np

from isolarm.api import Labels, Lines, Samples
from isolarm.toolkit.spans import find_line_spans
from isolarm_plugins.parsers import _metrics
from isolarm_plugins.parsers._logs.patterns import PatternSet

_LINE = re.compile(
    rb"(?:put +)?[A-Za-z_][\w./-]* +\d{10}(?:\.?\d{3})? +[-+]?[\d.]+(?:[eE][-+]?\d+)?(?: +\S+=\S+)*"
)
_POINT = "{name} {time:number} {value:text}"
_PATTERNS = PatternSet(
    [f"{command}{_POINT}{tags}" for command in ("put ", "") for tags in (" {tags:text}", "")]
)


class OpenTsdb(_metrics.UntypedParser):
    """OpenTSDB's lines, with or without the command: `put disk.free 1700000000 0.5 host=a`."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        if b"=" not in lines.data and not lines.data.startswith(b"put "):
            return 0.0  # three columns without a tag may as well be a table
        return 0.96 * _metrics.measure_match_rate(_LINE, lines)

    def parse(self, lines: Lines) -> Samples:
        data, spans = lines.data, find_line_spans(lines.data)
        patterns, _, fields = _PATTERNS.match(data, spans)
        columns = np.zeros((len(_PATTERNS.field_names), len(spans), 2), np.int64)
        columns[fields[:, 1], fields[:, 0]] = fields[:, 2:]
        names, times, values, tags = columns.compress(patterns >= 0, axis=1)
        is_malformed = (patterns < 0) & (spans[:, 1] > spans[:, 0])
        skipped = Counter(malformed=int(np.count_nonzero(is_malformed)))
        series, catalog = self.cache.lookup(data, skipped, names, tags)
        numbers, valid = _metrics.read_values(data, values)
        return _metrics.build_samples(lines, catalog, series, times, numbers, valid, skipped)

    def describe(self, *texts: str) -> tuple[str, Labels]:
        name, tags = texts
        if not name:
            raise ValueError("the metric name is empty")
        return name, _metrics.build_labels(map(_metrics.split_tag, tags.split()))
