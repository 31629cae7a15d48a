"""The `json_series` parser."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import tzinfo
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

from isolarm.api import Floats, InputError, Ints, Lines, Parser, ParserContext, Samples, Series
from isolarm.toolkit.spans import find_line_spans, parse_numbers
from isolarm.toolkit.textio import MAX_DOCUMENT_BYTES, MAX_LINE_BYTES
from isolarm.toolkit.timestamps import TimeOptions, TimeReader, TimeState
from isolarm.toolkit.timestamps.zone_names import find_stated_zone
from isolarm.util.masking import MASK, is_secret_name, mask_secrets
from isolarm_plugins.parsers._exports.json_walker import Column, find_columns
from isolarm_plugins.parsers._exports.times import read_times
from isolarm_plugins.parsers._json_table import truncate_label

_SNIFFED_DOCUMENTS = 6
_START = re.compile(r'[\[{]\s*(?:["\[{]|$)')
_LINE_START = re.compile(rf"^{_START.pattern}", re.MULTILINE)
"""The start of a document. In an indented one, no other line starts with a bracket."""
_COMMENTS = re.compile(rb"(?:\s*(?:#|//|```).*\n)*\s*")
_SEPARATOR = re.compile(r"[\s,]*")
_MAY_BE_COMPLETE = re.compile(rb"^[\[{\]}]", re.MULTILINE)
_STRING = re.compile(r'(?:"([^"\\\n]*)": ?)?"((?:[^"\\\n]|\\.)*+)"')
"""A JSON string, with its key if it has one."""
_ZONE_KEYS = ("timezone", "timeZone", "time_zone", "tz")


class _State(msgspec.Struct, forbid_unknown_fields=True):
    pending: bytes
    """The lines of an incomplete document, with secrets masked."""
    times: TimeState


class JsonSeries(Parser):
    """JSON documents that hold series of points, as the query APIs of monitoring systems return."""

    class Options(Parser.Options, TimeOptions):
        pass

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._times = self._create_reader(context.zone)
        self._pending = bytearray()
        self._mtime: float | None = None

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        start = _COMMENTS.match(lines.data)
        data = lines.data[start.end() if start else 0 :]
        if not _START.match(data[:256].decode(errors="ignore")):
            return 0.0
        text = data.decode(errors="replace")
        documents = _decode_documents(text, _SNIFFED_DOCUMENTS)[0] or _decode_valid_prefix(text)
        match_count = sum(bool(find_columns(document)) for document in documents)
        return 0.96 if 2 * match_count >= max(len(documents), 1) else 0.0

    def parse(self, lines: Lines) -> Samples:
        self._pending += lines.data
        self._mtime = lines.written
        if len(self._pending) > MAX_DOCUMENT_BYTES:
            self._pending.clear()
            raise InputError(f"a JSON document is longer than {MAX_DOCUMENT_BYTES >> 20} MiB")
        return self._read_pending() if _MAY_BE_COMPLETE.search(lines.data) else Samples.of([])

    def flush(self) -> Samples | None:
        if not self._pending:
            return None
        samples = self._read_pending()
        if self._pending and not len(samples):
            self._pending.clear()
            raise InputError("the JSON document ends before its last closing bracket")
        return samples

    def save(self) -> _State:
        masked = _STRING.sub(_mask_string, self._pending.decode(errors="replace"))
        return _State(masked.encode(), self._times.save())

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._pending = bytearray(state.pending)
        self._times.restore(state.times)

    def _read_pending(self) -> Samples:
        text = self._pending.decode(errors="replace")
        documents, remainder, errors = _decode_documents(text)
        self._pending = bytearray(remainder.encode())
        if errors and not documents:
            is_truncated = len(text.encode().partition(b"\n")[0]) >= MAX_LINE_BYTES - 4
            hint = f"; the daemon cuts lines at {MAX_LINE_BYTES >> 10} KiB" if is_truncated else ""
            raise InputError(f"invalid JSON: {errors[0]}{hint}")
        skipped = Counter({"not JSON": len(errors)})
        catalog: dict[Series, int] = {}
        indices, times, values = [], [], []
        row_count = 0
        for document in documents:
            columns = find_columns(document)
            skipped["documents with no series"] += not columns
            ranges: dict[Series, list[tuple[float, float]]] = {}
            reader = self._select_reader(document)
            for column, previous in zip(columns, [None, *columns], strict=False):
                if previous is None or column.times != previous.times:
                    all_times = read_times(reader, *_to_spans(column.times), self._mtime)
                    is_valid = ~np.isnan(all_times)
                    skipped["bad time"] += int((~is_valid).sum())
                    row_count += int(is_valid.sum())
                if is_valid.any():
                    series = _build_series(column, all_times[is_valid], ranges)
                    index = catalog.setdefault(series, len(catalog))
                    times.append(all_times[is_valid])
                    indices.append(np.full(len(times[-1]), index))
                    values.append(parse_numbers(*_to_spans(column.values))[is_valid])
        if not catalog:
            return replace(Samples.of([]), skipped=+skipped)
        arrays = np.concatenate(indices), np.concatenate(times), np.concatenate(values)
        return Samples(list(catalog), *arrays, rows=row_count, skipped=+skipped)

    def _select_reader(self, document: Any) -> TimeReader:
        """Return a reader for the zone that `document` states, or else for the source's zone."""
        stated = [document.get(key) for key in _ZONE_KEYS] if isinstance(document, dict) else []
        zone = find_stated_zone(" ".join(text for text in stated if isinstance(text, str)))
        return self._create_reader(zone) if zone else self._times

    def _create_reader(self, zone: tzinfo) -> TimeReader:
        return TimeReader(zone, self.options.time_format, self.options.day_first)


def _decode_documents(text: str, max_count: float = math.inf) -> tuple[list[Any], str, list[str]]:
    """Return the complete documents, the incomplete remainder, and a message for each error."""
    decoder, pos = json.JSONDecoder(), 0
    documents: list[Any] = []
    errors: list[str] = []
    while len(documents) < max_count and (separator := _SEPARATOR.match(text, pos)):
        if (start := separator.end()) == len(text):
            break
        try:
            document, pos = decoder.raw_decode(text, start)
            documents.append(document)
        except (ValueError, RecursionError) as error:
            following = _LINE_START.search(text, start + 1)
            is_interrupted = following and text[start] == "{"
            if getattr(error, "pos", 0) >= len(text.rstrip()) and not is_interrupted:
                return documents, text[start:], errors
            errors.append(str(error))
            pos = following.start() if following else len(text)
    return documents, "", errors


def _decode_valid_prefix(text: str) -> list[Any]:
    """Return the part of an incomplete or invalid document before its error, as a list of one."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        with contextlib.suppress(ValueError):
            return [from_json(text[: error.pos], allow_partial=True)]
    except (ValueError, RecursionError):
        pass
    return []


def _to_spans(scalars: Sequence[Any]) -> tuple[bytes, Ints]:
    """Return JSON `scalars` as text, and the span of each."""
    lines = msgspec.json.Encoder().encode_lines(scalars).replace(b'"', b"")
    return lines, find_line_spans(lines)


def _build_series(
    column: Column, times: Floats, ranges: dict[Series, list[tuple[float, float]]]
) -> Series:
    """Return the series of `column`. `ranges` has the time ranges of the document's earlier ones.

    A column that would be averaged with an earlier one gets the label `series`.
    """
    labels = [(truncate_label(key), truncate_label(value)) for key, value in column.labels if value]
    series = Series(truncate_label(column.name), tuple(labels))
    start, end = float(times.min()), float(times.max())
    earlier = ranges.setdefault(series, [])
    overlaps = any(start <= high and low <= end for low, high in earlier)
    earlier.append((start, end))
    if overlaps:
        return series._replace(labels=tuple(sorted([*labels, ("series", str(len(earlier)))])))
    return series


def _mask_string(match: re.Match[str]) -> str:
    """Mask the secrets in a `_STRING`, so that the document stays valid."""
    is_secret = match[1] not in (None, "key") and is_secret_name(match[1])  # `key` names a label
    masked = MASK if is_secret else mask_secrets(match[2])
    if masked == match[2]:
        return match[0]
    return match[0][: match.start(2) - match.start() - 1] + json.dumps(masked)
