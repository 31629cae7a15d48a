"""Splits the rows of a table into cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from isolarm.toolkit.spans import (
    Bytes,
    Flags,
    decode_spans,
    factorize_spans,
    find_line_spans,
    parse_numbers,
)
from isolarm.toolkit.tables.layout import Layout
from isolarm.util.arrays import Ints, Ints3D
from isolarm.util.jit import kernel_with

MAX_QUOTED_BYTES = 16 * 1024
"""An opening quote that is not closed within this many bytes is an ordinary character."""
_MAX_SPARSITY = 8
"""A row with under 1/8 of the header's cells is dropped, which bounds memory."""
_NEWLINE, _SPACE, _TAB, _QUOTE = b'\n \t"'
_UNCLOSED, _UNFINISHED = -1, -2


@dataclass(frozen=True, slots=True)
class Cells:
    data: bytes
    spans: Ints
    """Indexed by row and column, without quotes or padding. Short rows end in empty cells."""
    starts: Ints
    """The offset of each row."""
    overfull: Flags
    """The rows with more cells than the table has columns."""
    end: int
    """The offset just after the last complete row."""
    short_row_count: int

    def __len__(self) -> int:
        return len(self.starts)

    def get_texts(self, column: int, rows: slice | Ints = slice(None)) -> list[str]:
        texts = decode_spans(self.data, self.spans[rows, column])
        return [text.replace('""', '"').strip() for text in texts]

    def get_row(self, row: int) -> list[str]:
        return decode_spans(self.data, self.spans[row])

    def match_header_rows(self, header: Sequence[str]) -> Flags:
        """Return a mask of the rows that repeat `header`, ignoring a comment mark before it."""
        matches = np.zeros(len(self), np.bool_)
        if header:
            lengths = np.diff(self.spans[:, -1]).ravel()
            compared = slice(len(header) > 1, None)
            for row in np.flatnonzero(lengths == len(header[-1].encode())).tolist():
                start, end = self.spans[row, -1]
                if self.data[start:end] == header[-1].encode():
                    matches[row] = self.get_row(row)[compared] == list(header[compared])
        return matches

    def group_rows(self, columns: Sequence[int], codes: Ints | None = None) -> tuple[Ints, Ints]:
        """Return a code for each row by its texts in `columns`, and the first row of each code.

        Given `codes`, subdivide those groups.
        """
        codes = np.zeros(len(self), np.int64) if codes is None else codes
        rows = np.zeros(1, np.int64)
        for column in columns:
            column_codes, uniques = factorize_spans(self.data, self.spans[:, column])
            combined = codes * len(uniques) + column_codes
            _, rows, codes = np.unique(combined, return_index=True, return_inverse=True)
        return codes, rows

    def drop_rows(self, rows: Flags) -> "Cells":
        return self.select_rows(~rows) if rows.any() else self

    def select_rows(self, rows: slice | Flags) -> "Cells":
        spans, starts, overfull = self.spans[rows], self.starts[rows], self.overfull[rows]
        return replace(self, spans=spans, starts=starts, overfull=overfull)


def encode_spans(texts: Iterable[str]) -> tuple[bytes, Ints]:
    """Return `texts`, which have no line breaks, as lines, and the span of each."""
    data = "".join(f"{text}\n" for text in texts).encode()
    return data, find_line_spans(data)


def split_cells(data: bytes, layout: Layout, final: bool) -> Cells:
    """Split complete lines. Unless `final`, stop before a row with an unclosed quote."""
    text, width = np.frombuffer(data, np.uint8)[: data.rfind(b"\n") + 1], len(layout.names)
    max_rows = min(int(np.count_nonzero(text == _NEWLINE)), len(data) * _MAX_SPARSITY // width)
    spans = np.empty((max_rows + 1, width, 2), np.int64)
    starts, overfull = np.empty(max_rows + 1, np.int64), np.empty(max_rows + 1, np.bool_)
    rows, end, short_rows = _split_rows(text, ord(layout.delimiter), final, spans, starts, overfull)
    spans, starts, overfull = spans[:rows], starts[:rows], overfull[:rows]
    if layout.ends_in_text and overfull.any():  # delimiters in a last text cell shift no number
        last = spans[:, -1]
        overfull &= ~np.isnan(parse_numbers(data, last)) | (last[:, 0] == last[:, 1])
    return Cells(data, spans, starts, overfull, end, short_rows)


@kernel_with(_nrt=False)
def _split_rows(
    data: Bytes, delimiter: int, final: bool, spans: Ints3D, starts: Ints, overfull: Flags
) -> tuple[int, int, int]:
    """Return the row count, the end offset, and the number of rows dropped as too short."""
    width = spans.shape[1]
    row_count = pos = short_row_count = 0
    while pos < len(data):
        starts[row_count], overfull[row_count] = pos, False
        column = content_bytes = 0
        while True:
            while data[np.uint64(pos)] == _SPACE or data[np.uint64(pos)] == _TAB != delimiter:
                pos += 1
            start, end = pos, _UNCLOSED
            if data[np.uint64(pos)] == _QUOTE:
                end = _find_closing_quote(data, pos + 1, delimiter)
                if end == _UNFINISHED and not final:
                    return row_count, starts[row_count], short_row_count
                if end >= 0:
                    start, pos = pos + 1, end
            while data[np.uint64(pos)] != delimiter and data[np.uint64(pos)] != _NEWLINE:
                pos += 1
            if end < 0:
                end = pos
                while end > start and data[np.uint64(end - 1)] <= _SPACE:
                    end -= 1
            if column < width:
                spans[row_count, column, 0], spans[row_count, column, 1] = start, end
            elif end > start:
                overfull[row_count] = True
            content_bytes += end - start
            column += 1
            pos += 1
            if data[np.uint64(pos - 1)] == _NEWLINE:
                break
        if content_bytes and column * _MAX_SPARSITY < width:
            short_row_count += 1
        elif content_bytes:
            for missing_column in range(column, width):
                spans[row_count, missing_column, 0] = spans[row_count, missing_column, 1] = pos - 1
            row_count += 1
    return row_count, pos, short_row_count


@kernel_with(_nrt=False)
def _find_closing_quote(data: Bytes, start: int, delimiter: int) -> int:
    pos = start
    while pos < start + MAX_QUOTED_BYTES:
        if pos == len(data):
            return _UNFINISHED
        if data[pos] == _QUOTE:
            if data[pos + 1] != _QUOTE:
                after = pos + 1
                while data[after] == _SPACE != delimiter:
                    after += 1
                return pos if data[after] == delimiter or data[after] == _NEWLINE else _UNCLOSED
            pos += 1
        pos += 1
    return _UNCLOSED
