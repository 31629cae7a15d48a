"""The logs that containerd and CRI-O write for Kubernetes."""

import re

import numpy as np

from isolarm.api import Ints, Lines
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs import containers
from isolarm_plugins.parsers._logs.base import measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block
from isolarm_plugins.parsers._logs.containers import STDERR, STDOUT, ContainerParser, Fragments

_LINE = re.compile(rb"\d{4}-\d\d-\d\dT\S+ std(?:out|err) [FP]\b")
_SPACE, _PARTIAL = b" P"
_STDOUT, _STDERR = (int.from_bytes(name) for name in (b"stdout ", b"stderr "))
_NAME_BYTES = len(b"stdout ")


class Cri(ContainerParser):
    """Kubernetes container logs. Long lines are joined, and read in their own format."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return measure_match_rate(lines, _LINE.match)

    def unwrap(self, block: Block) -> Fragments:
        stamps, texts = block.lines.copy(), block.lines.copy()
        streams = np.full(len(texts), containers.UNWRAPPED)
        ends_line = np.empty(len(texts), np.bool_)
        _split_lines(as_array(block.data), stamps, texts, streams, ends_line)
        return Fragments(block.data, texts, block.read_times(stamps), streams, ends_line)


@kernel_with(_nrt=False)
def _split_lines(
    data: Bytes, stamps: Ints2D, texts: Ints2D, streams: Ints, ends_line: Flags
) -> None:
    """Narrow `stamps` and `texts`, both initially the line spans, to time and text."""
    for row in range(len(texts)):
        pos, end = texts[row, 0], texts[row, 1]
        while pos < end and data[pos] != _SPACE:
            pos += 1
        stamps[row, 1] = pos
        tags, name = pos + 1 + _NAME_BYTES, 0
        if tags >= end:
            continue
        for index in range(pos + 1, tags):
            name = name << 8 | data[index]
        if name in (_STDOUT, _STDERR):
            streams[row] = STDOUT if name == _STDOUT else STDERR
            ends_line[row] = data[tags] != _PARTIAL
            while tags < end and data[tags] != _SPACE:
                tags += 1
            texts[row, 0] = min(tags + 1, end)
