"""The CSV file that `--windows` writes."""

import csv
import functools
import io
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Literal

import numpy as np

from isolarm.api import Labels
from isolarm.engine.events import WindowTable
from isolarm.state import Record, State
from isolarm.util.arrays import compute_offsets
from isolarm.util.formatting import format_labeled_name
from isolarm.util.masking import to_printable

MAX_BUFFERED_BYTES = 64 << 20
"""While the file is unwritable, windows that do not fit in this buffer are omitted from it."""
_FLUSH_BYTES = 1 << 20
_MAX_CACHED_NAMES = 1 << 18


class WindowsFile:
    def __init__(self, path: Path, state: State) -> None:
        """Resume at the last transaction's offset, so that a kill loses or repeats no window."""
        self.error: str | None = None
        self._path = str(path.absolute())
        self._offset = Record(state, "offset", tuple[str, int], ("", 0))
        """The file's path, and the end of its last complete line."""
        self._file = path.open("ab", buffering=0)
        self._length = 0
        if self._file.seekable() and path.is_file():
            saved_path, offset = self._offset.value
            # The file is shorter than `offset` after a rotation or a power failure.
            length = min(offset, self._file.tell()) if saved_path == self._path else 0
            self._length = self._file.truncate(length)
        self._buffer = bytearray(b"" if self._length else b"time,stream,metric,value\n")

    def write(self, source: str, table: WindowTable) -> None:
        unit: Literal["ms", "s"] = "ms" if (table.starts % 1).any() else "s"
        milliseconds, time_codes = np.unique(np.round(table.starts * 1000), return_inverse=True)
        times = np.datetime_as_string(milliseconds.astype("datetime64[ms]"), unit, "UTC")
        streams = np.fromiter(map(_format_stream, repeat(source), table.labels), object)
        names = map(attrgetter("name"), chain.from_iterable(table.metrics))
        metrics = np.fromiter(map(_escape_cell, names), object)
        cells = np.flatnonzero(~np.isnan(table.values))
        windows = np.searchsorted(table.value_offsets, cells, "right") - 1
        stream_indices = table.window_streams[windows]
        first_metrics = compute_offsets(table.metric_counts)[stream_indices]
        columns = (
            times.astype(object)[time_codes[windows]],
            streams[stream_indices],
            metrics[first_metrics + cells - table.value_offsets[windows]],
            table.values[cells].tolist(),
        )
        text = "".join(map("%s,%s,%s,%.15g\n".__mod__, zip(*columns, strict=True)))
        if not self.error or len(self._buffer) < MAX_BUFFERED_BYTES:
            self._buffer += text.encode()
        if not self.error and len(self._buffer) > _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the buffer. On failure, set `error` and keep the rest for the next call."""
        try:
            while self._buffer:
                written = self._buffer[: self._file.write(self._buffer)]
                del self._buffer[: len(written)]
                if (newline_index := written.rfind(b"\n")) >= 0:
                    self._offset.save((self._path, self._length + newline_index + 1))
                self._length += len(written)
            self.error = None
        except OSError as error:
            self.error = f"cannot write {self._path} ({error.strerror})"

    def close(self) -> None:
        self.flush()
        self._file.close()


@functools.lru_cache(_MAX_CACHED_NAMES)
def _format_stream(source: str, labels: Labels) -> str:
    return _escape_cell.__wrapped__(format_labeled_name(source, labels))


@functools.lru_cache(_MAX_CACHED_NAMES)
def _escape_cell(text: str) -> str:
    """Quote `text` for CSV, and keep a spreadsheet from evaluating it as a formula."""
    text = to_printable(text)
    if text.startswith(tuple("=+-@")):
        text = f"'{text}"
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([text])
    return line.getvalue()
