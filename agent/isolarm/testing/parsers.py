"""The contract suite for parsers. Subclass it, and define `make` and `sample`."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from isolarm.api import InputError, Level, Lines, Parser, Record, Sample, Samples
from isolarm.daemon.validation import copy_via_codec, validate_columns
from isolarm.testing.plugins import PluginContract

_MTIME = 1_800_000_000.0
_INVALID_LINES = (b"\n", b"\xff\xfe\x00 \x1b[31m\n", b'{"a": [\n', b"%" * 50_000 + b"\n")


def _to_items(result: Any) -> list[Any]:
    parsed = validate_columns(result)
    if parsed is None:
        return []
    times = [None if math.isnan(time) else time for time in parsed.times.tolist()]
    if isinstance(parsed, Samples):
        all_series = [parsed.catalog[index] for index in parsed.series]
        rows = zip(all_series, parsed.values.tolist(), times, strict=True)
        return [
            Sample(series.name, value, dict(series.labels), series.kind, time)
            for series, value, time in rows
            if not math.isnan(value)
        ]
    data = parsed.data
    fields: list[dict[str, str]] = [{} for _ in times]
    for record, name, start, end in parsed.fields.tolist():
        fields[record][parsed.field_names[name]] = data[start:end].decode(errors="replace")
    messages = [data[start:end].decode(errors="replace") for start, end in parsed.messages.tolist()]
    return list(map(Record, messages, times, map(Level, parsed.levels.tolist()), fields))


class ParserContract(PluginContract):
    sample: str
    """A few valid lines, each ending in a newline."""

    def make(self) -> Parser:
        """Return a new parser."""
        raise NotImplementedError

    def read(self, text: str) -> list[Any]:
        """Parse and flush `text` with a new parser, and return a list of `Record` or `Sample`."""
        return self._parse_batches([text.encode()])

    def _parse_batches(self, batches: Iterable[bytes], *, restart: bool = False) -> list[Any]:
        parser, items = self.make(), []
        for data in batches:
            items += _to_items(parser.parse(Lines(data, written=_MTIME)))
            if restart:
                saved, parser = copy_via_codec(parser.save(), "its state"), self.make()
                if saved is not None:
                    parser.restore(saved)
        return items + _to_items(parser.flush())

    def _split_sample(self) -> list[bytes]:
        return self.sample.encode().splitlines(keepends=True)

    def test_parses_sample(self) -> None:
        assert self.read(self.sample)

    def test_batches_do_not_change_the_result(self) -> None:
        lines, expected = self._split_sample(), self.read(self.sample)
        assert self._parse_batches(lines) == expected
        for index in range(1, len(lines)):
            batches = b"".join(lines[:index]), b"".join(lines[index:])
            assert self._parse_batches(batches) == expected

    def test_restarts_do_not_change_the_result(self) -> None:
        assert self._parse_batches(self._split_sample(), restart=True) == self.read(self.sample)

    def test_invalid_line_does_not_affect_other_lines(self) -> None:
        *before, last = self._split_sample()
        expected = self.read(self.sample)
        for invalid_line in _INVALID_LINES:
            items = self._parse_batches([b"".join([*before, invalid_line, last])])
            assert [item for item in expected if item not in items] == [], invalid_line[:20]

    def test_invalid_input_raises_only_input_error(self) -> None:
        with contextlib.suppress(InputError):
            self._parse_batches(_INVALID_LINES)

    def test_second_flush_is_empty(self) -> None:
        parser = self.make()
        assert not _to_items(parser.flush())
        parser.parse(Lines(self.sample.encode(), written=_MTIME))
        parser.flush()
        assert not _to_items(parser.flush())

    def test_sniff_rejects_invalid_input(self) -> None:
        sniff = self.make().sniff
        assert 0 <= sniff(Lines(self.sample.encode())) <= 1
        for data in (b"", *_INVALID_LINES[:2], b"".join(_INVALID_LINES[:2]), _INVALID_LINES[-1]):
            assert 0 <= sniff(Lines(data)) < 0.5
