"""Describes the streams of a source: as totals, or as columns from which rows are built."""

import math
from collections.abc import Iterator, Mapping
from operator import attrgetter

import numpy as np
from msgspec import Struct

from isolarm.api import Labels
from isolarm.engine.detection.kernel.scoring import WARM_WINDOWS
from isolarm.engine.detection.model import Model
from isolarm.engine.detection.streams import StreamIndex
from isolarm.util.arrays import Flags


class StreamStatus(Struct, frozen=True):
    labels: dict[str, str]
    metrics: int
    windows: int
    last_window: float
    """The start of the latest window, in Unix seconds."""
    warm_up: float
    """From 0 to 1; at 1 the stream can detect subtle changes."""
    warm_up_seconds: float
    """The time until `warm_up` is 1, if every window has data."""
    drift: float
    """From 0, while deviations are as large as they have been, to 1."""
    score: float | None
    threshold: float | None
    incident: str | None


class StreamCounts(Struct):
    """Totals over streams. Workers send it in heartbeats, so a new field needs a default."""

    streams: int = 0
    learning: int = 0
    series: int = 0
    last_window: float = 0.0
    warm_up_seconds: float = 0.0
    """The longest of any stream."""

    def __add__(self, other: "StreamCounts") -> "StreamCounts":
        return StreamCounts(
            self.streams + other.streams,
            self.learning + other.learning,
            self.series + other.series,
            max(self.last_window, other.last_window),
            max(self.warm_up_seconds, other.warm_up_seconds),
        )


def count_streams(model: Model, streams: StreamIndex, step: float) -> StreamCounts:
    indices, rows = streams.list_indices(), model.streams.rows
    if not len(indices):
        return StreamCounts()
    missing_counts = np.maximum(WARM_WINDOWS - rows["learned_count"][indices], 0)
    return StreamCounts(
        streams=len(indices),
        learning=int(np.count_nonzero(missing_counts)),
        series=len(model.series),
        last_window=float(rows["last_end"][indices].max() - step),
        warm_up_seconds=float(missing_counts.max() * step),
    )


class StreamStatuses:
    """A view of all streams, sorted by labels. It is valid until the next call to the scorer."""

    def __init__(
        self, model: Model, streams: StreamIndex, step: float, incidents: Mapping[Labels, str]
    ) -> None:
        """`incidents` has the id of one open incident for each stream that has any."""
        self._rows, self._streams, self._step = model.streams.rows, streams.by_labels, step
        self.labels, self.incidents = sorted(streams.by_labels), incidents
        indices = map(attrgetter("index"), map(self._streams.__getitem__, self.labels))
        learned_counts = self._rows["learned_count"][np.fromiter(indices, np.int64)]
        self.is_learning: Flags = learned_counts < WARM_WINDOWS

    def __iter__(self) -> Iterator[StreamStatus]:
        return map(self.get_status, self.labels)

    def get_status(self, labels: Labels) -> StreamStatus:
        stream = self._streams[labels]
        fields = "window_count", "learned_count", "last_end", "drift", "score", "threshold"
        row = self._rows[stream.index]
        window_count, learned_count, last_end, drift, score, threshold = (
            row[name].item() for name in fields
        )
        return StreamStatus(
            labels=dict(labels),
            metrics=len(stream.series_indices),
            windows=window_count,
            last_window=last_end - self._step,
            warm_up=min(learned_count / WARM_WINDOWS, 1.0),
            warm_up_seconds=float(max(WARM_WINDOWS - learned_count, 0) * self._step),
            drift=round(abs(drift), 3),
            score=max(score, 0.0) if math.isfinite(score) else None,
            threshold=threshold if math.isfinite(threshold) else None,
            incident=self.incidents.get(labels),
        )
