"""Log data types: raw lines, and the records parsed from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolarm.api.samples import Labels
from isolarm.util.arrays import Floats, Ints


@dataclass(slots=True)
class Lines:
    """Complete UTF-8 lines from one input. Each ends in LF, with no CR before it."""

    data: bytes
    origin: str = ""
    """Identifies the input, such as a file. Each origin has its own parser and event clock."""
    labels: Labels = ()
    """Metadata of the input, such as its path, that `by` can split on."""
    written: float | None = None
    """The input's modification time in Unix seconds, used for timestamps that have no year."""


class Level(IntEnum):
    UNKNOWN = 0
    DEBUG = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    CRITICAL = 5


class Record(NamedTuple):
    """One log record. High-volume plugins should use the columnar `Records`."""

    message: str
    time: float | None = None
    level: Level = Level.UNKNOWN
    fields: Mapping[str, object] = {}


@dataclass(slots=True)
class Records:
    """Log records in columnar form. Text is stored as spans: (start, end) offsets into `data`."""

    data: bytes
    times: Floats
    """Unix seconds, or NaN for a record without a time."""
    lines: Ints
    """One span per record: its full text, as quoted in alerts."""
    messages: Ints
    """One span per record: the first line of its message, from which templates are mined."""
    levels: NDArray[np.uint8]
    parsed: NDArray[np.bool_]
    """False for a line that does not match the format; it still counts as a record."""
    field_names: Sequence[str]
    fields: Ints
    """One row per field value: record index, index into `field_names`, start, end."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    """Counts of input that produced no record, by reason."""
    units: Mapping[str, str] = field(default_factory=dict)
    """The unit (`s`, `ms`, `us` or `ns`) of each duration field whose values are bare numbers."""
    id_names: frozenset[str] = frozenset()
    """The numeric fields that are not measurements, though their names do not show it."""

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Records":
        """Convert `records` to columnar form."""
        data = bytearray()
        names: dict[str, int] = {}
        times, levels, lines, messages, fields = [], [], [], [], []

        def append_text(text: str) -> tuple[int, int]:
            start = len(data)
            data.extend(text.encode(errors="replace"))
            return start, len(data)

        for index, record in enumerate(records):
            times.append(np.nan if record.time is None else record.time)
            levels.append(record.level)
            start, end = append_text(record.message)
            newline = data.find(b"\n", start)
            lines.append((start, end))
            messages.append((start, end if newline < 0 else newline))
            for name, value in record.fields.items():
                name_index = names.setdefault(name, len(names))
                fields.append((index, name_index, *append_text(str(value))))
        return cls(
            bytes(data),
            np.array(times, np.float64),
            np.array(lines, np.int64).reshape(-1, 2),
            np.array(messages, np.int64).reshape(-1, 2),
            np.array(levels, np.uint8),
            np.ones(len(times), np.bool_),
            list(names),
            np.array(fields, np.int64).reshape(-1, 4),
        )
