"""The `nmon` parser."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from isolarm.api import Lines, Parser, ParserContext, Samples, Series
from isolarm.toolkit.samples import concatenate_samples
from isolarm.toolkit.spans import parse_numbers
from isolarm.toolkit.tables.cells import encode_spans
from isolarm.toolkit.timestamps import TimeReader, TimeState

MAX_SECTIONS = 4096
_START = re.compile(rb"AAA,\w+,|ZZZZ,T\d+,")
_LINE = re.compile(r"^(?!BBB)([A-Z][\w-]*),([^,\n]*),(.*)", re.MULTILINE)
_SNAPSHOT = re.compile(r"T\d+")
_UNMEASURED_SECTIONS = ("TOP", "UARG")


class _State(msgspec.Struct, forbid_unknown_fields=True):
    times: TimeState
    headers: dict[str, list[str]] = {}
    """The column names of each section."""
    host: str = ""
    snapshot: tuple[str, str] = ("", "")
    """The tag, such as T0001, and the time of the last snapshot."""


class Nmon(Parser):
    """nmon's recordings. A metric is named after its section and column, as `CPU_ALL.User%` is."""

    def __init__(self, options: Parser.Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._state = _State(TimeReader(context.zone).save())

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.99 if _START.match(lines.data) else 0.0

    def parse(self, lines: Lines) -> Samples:
        state, skipped = self._state, Counter[str]()
        time_texts: list[str] = []
        tables: dict[tuple[str, ...], tuple[list[int], list[str]]] = {}
        for section, tag, rest in _LINE.findall(lines.data.decode(errors="replace")):
            if section == "AAA":
                state.host = rest.strip(",") if tag == "host" else state.host
            elif section == "ZZZZ":
                state.snapshot = tag, rest.strip(",")
            elif section in _UNMEASURED_SECTIONS:
                skipped["process rows"] += 1
            elif not _SNAPSHOT.fullmatch(tag):
                if section in state.headers or len(state.headers) < MAX_SECTIONS:
                    state.headers[section] = list(map(self.context.mask_name, rest.split(",")))
            elif tag == state.snapshot[0] and (header := state.headers.get(section)):
                if time_texts[-1:] != [state.snapshot[1]]:
                    time_texts.append(state.snapshot[1])
                rows, cells = tables.setdefault((state.host, section, *header), ([], []))
                rows.append(len(time_texts) - 1)
                cells += (rest.split(",") + [""] * len(header))[: len(header)]
            else:
                skipped["rows with no header or time"] += 1
        reader = TimeReader(self.context.zone)
        reader.restore(state.times)
        times = reader.read(*encode_spans(time_texts))
        state.times = reader.save()
        parts = []
        for (host, section, *header), (rows, cells) in tables.items():
            labels = (("host", host),) if host else ()
            catalog = [Series(f"{section}.{name}", labels) for name in header]
            series, cell_times = (
                np.tile(range(len(header)), len(rows)),
                times[rows].repeat(len(header)),
            )
            values = parse_numbers(*encode_spans(cells))
            is_valid = np.isfinite(values + cell_times)
            skipped["rows with no readable time"] += int(np.isnan(times[rows]).sum())
            arrays = series[is_valid], cell_times[is_valid], values[is_valid]
            parts.append(Samples(catalog, *arrays, rows=len(rows)))
        return replace(concatenate_samples(parts), skipped=+skipped)

    def save(self) -> _State:
        return self._state

    def restore(self, saved: Any) -> None:
        self._state = msgspec.convert(saved, _State)
