"""The form in which a `WindowTable` travels from an agent to a partition."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, msgpack

from isolarm.api import Labels, Series
from isolarm.cluster.wire import MAX_CHUNK_BYTES
from isolarm.engine.events import WindowTable


class EncodedWindows(Struct):
    """Arrays are little-endian, with the element types of `WindowTable`."""

    labels: bytes
    """A MessagePack list of each stream's labels."""
    layouts: list[bytes]
    """The distinct tuples of metrics, each in MessagePack."""
    layout_indices: bytes
    """Each stream's index into `layouts`."""
    window_counts: bytes
    starts: bytes
    learn: bytes
    values: bytes


def encode_windows(table: WindowTable) -> Iterator[EncodedWindows]:
    """Encode `table` in one or more chunks that each fit in a message."""
    layouts: list[bytes] = []
    layout_indices = np.empty(len(table.labels), "<i8")
    for metrics, streams in table.group_by_metrics():
        layout_indices[streams] = len(layouts)
        layouts.append(msgpack.encode(metrics))
    encoded = EncodedWindows(
        msgpack.encode(table.labels),
        layouts,
        layout_indices.tobytes(),
        table.window_counts.astype("<i8").tobytes(),
        table.starts.astype("<f8").tobytes(),
        table.learn.tobytes(),
        table.values.astype("<f8").tobytes(),
    )
    chunk_count = min(len(msgpack.encode(encoded)) // MAX_CHUNK_BYTES + 1, len(table.starts))
    if chunk_count <= 1:
        yield encoded
        return
    for windows in np.array_split(np.arange(len(table.starts)), chunk_count):
        yield from encode_windows(table.select_windows(windows))


class WindowDecoder:
    """Decodes one feed's messages, reusing the table's lists while the streams are the same."""

    def __init__(self) -> None:
        self._key: tuple[bytes, list[bytes], bytes] | None = None
        self._labels: list[Labels] = []
        self._metrics: list[tuple[Series, ...]] = []

    def decode_windows(self, encoded: EncodedWindows) -> WindowTable:
        """Raise ValueError if the arrays' lengths are inconsistent, as kernels rely on them."""
        if (key := (encoded.labels, encoded.layouts, encoded.layout_indices)) != self._key:
            layouts = list(map(_decode_metrics, encoded.layouts))
            indices = np.frombuffer(encoded.layout_indices, "<i8").tolist()
            metrics = list(map(layouts.__getitem__, indices))
            self._labels = msgpack.decode(encoded.labels, type=list[Labels])
            self._key, self._metrics = key, metrics
        table = WindowTable(
            self._labels,
            self._metrics,
            np.frombuffer(encoded.window_counts, "<i8").copy(),
            np.frombuffer(encoded.starts, "<f8").copy(),
            np.frombuffer(encoded.learn, np.bool_).copy(),
            np.frombuffer(encoded.values, "<f8").copy(),
            np.fromiter(map(len, self._metrics), np.int64),
        )
        if not (
            len(table.labels) == len(table.metrics) == len(table.window_counts)
            and table.window_offsets[-1] == len(table.starts) == len(table.learn)
            and table.value_offsets[-1] == len(table.values)
        ):
            raise ValueError("the arrays of a windows message have inconsistent lengths")
        return table


@functools.lru_cache(maxsize=4096)
def _decode_metrics(encoded: bytes) -> tuple[Series, ...]:
    return msgpack.decode(encoded, type=tuple[Series, ...])
