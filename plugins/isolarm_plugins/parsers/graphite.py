import re
from collections import Counter

import numpy as np

from isolarm.api import Labels, Lines, Samples
from isolarm.toolkit.spans import Bytes, as_array, find_line_spans
from isolarm.util.arrays import Ints2D, Ints3D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers import _metrics

_LINE = re.compile(
    rb"[A-Za-z_][\w.:/-]*(?:;\S+)?\s+[-+]?[\d.]+(?:[eE][-+]?\d+)?\s+(?:-1|\d{10}\S*)"
)
_SPACE = ord(" ")
_WORDS = 3


class Graphite(_metrics.UntypedParser):
    """Graphite's plaintext protocol: `path;tag=value 1.5 1700000000`."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.95 * _metrics.measure_match_rate(_LINE, lines)

    def parse(self, lines: Lines) -> Samples:
        data, spans = lines.data, find_line_spans(lines.data)
        words = np.empty((_WORDS, len(spans), 2), np.int64)
        count, malformed = _split_words(as_array(data), spans, words)
        skipped = Counter(malformed=malformed)
        series, catalog = self.cache.lookup(data, skipped, words[0, :count])
        values, valid = _metrics.read_values(data, words[1, :count])
        time_spans = words[2, :count]
        return _metrics.build_samples(lines, catalog, series, time_spans, values, valid, skipped)

    def describe(self, *texts: str) -> tuple[str, Labels]:
        path, *tags = texts[0].split(";")
        if not path:
            raise ValueError("the metric path is empty")
        return path, _metrics.build_labels(map(_metrics.split_tag, tags))


@kernel_with(_nrt=False)
def _split_words(data: Bytes, lines: Ints2D, words: Ints3D) -> tuple[int, int]:
    """Split the lines of two or three words. Return their count, and the malformed count."""
    count = malformed = 0
    for line in range(len(lines)):
        pos, end = lines[line, 0], lines[line, 1]
        word_count = 0
        for word in range(_WORDS):
            while pos < end and data[pos] <= _SPACE:
                pos += 1
            word_count += pos < end
            words[word, count, 0] = pos
            while pos < end and data[pos] > _SPACE:
                pos += 1
            words[word, count, 1] = pos
        while pos < end and data[pos] <= _SPACE:
            pos += 1
        if word_count >= 2 and pos == end:
            count += 1
        elif word_count:
            malformed += 1
    return count, malformed
