"""Docker's json-file logs."""

import re

import numpy as np

from isolarm.api import Ints, Lines, Records
from isolarm.toolkit.spans import as_array
from isolarm_plugins.parsers._logs.base import measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block
from isolarm_plugins.parsers._logs.containers import UNWRAPPED, ContainerParser, Fragments
from isolarm_plugins.parsers._logs.pairs import scan_json

_LINE = re.compile(rb'\{(?=.*"log": ?")(?=.*"stream": ?"std(?:out|err)")')


class Docker(ContainerParser):
    """Docker's json-file logs. Long lines are joined, and read in their own format."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return measure_match_rate(lines, _LINE.match)

    def unwrap(self, block: Block) -> Fragments:
        records = scan_json(block)
        texts, streams = _get_spans(records, "log"), _get_spans(records, "stream")
        on_stderr = as_array(records.data)[streams[:, 1] - 1] == ord("r")
        times = block._replace(data=records.data).read_times(_get_spans(records, "time"))
        streams = np.where(texts[:, 0] > 0, on_stderr, UNWRAPPED)
        return Fragments(records.data, texts, times, streams, np.zeros(len(texts), np.bool_))


def _get_spans(records: Records, name: str) -> Ints:
    """Return each record's span of the field `name`, or (0, 0) where it is absent."""
    spans = np.zeros((len(records), 2), np.int64)
    if name in records.field_names:
        fields = records.fields.compress(records.fields[:, 1] == records.field_names.index(name), 0)
        spans[fields[:, 0]] = fields[:, 2:]
    return spans
