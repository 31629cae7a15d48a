"""An agent's `WindowScorer`: it spools each call for the partitions of the streams involved."""

import math
import secrets
import zlib
from collections import Counter
from collections.abc import Iterable
from itertools import repeat

import numpy as np

from isolarm.api import Alert, ChangeEvent, Labels
from isolarm.cluster.broker import Subjects
from isolarm.cluster.encoded_windows import encode_windows
from isolarm.cluster.messages import (
    FeedConfig,
    FeedUpdate,
    RecordDowntime,
    RecordEvents,
    RemoveStream,
    ScorerCall,
    ScoreWindows,
    dump_detect_settings,
    list_detector_names,
)
from isolarm.cluster.spool import Spool
from isolarm.cluster.wire import split_into_chunks
from isolarm.config.cluster import ClusterSettings
from isolarm.engine.events import WindowTable
from isolarm.engine.protocols import ScorerContext
from isolarm.state import Record, SavedDict
from isolarm.util.formatting import format_labeled_name


class Publisher:
    def __init__(self, context: ScorerContext, cluster: ClusterSettings, spool: Spool) -> None:
        source, settings, step, state, self._in_history = context
        self._config = FeedConfig(
            cluster.agent,
            source,
            step,
            settings.zone.key,
            settings.labels,
            dump_detect_settings(settings.detect),
            list_detector_names(settings.detect),
        )
        self._spool, self._subjects = spool, Subjects(cluster).partitions
        feed = Record(state, "feed", str, secrets.token_hex(8))
        feed.mark_changed()
        self.feed = feed.value
        """Identifies this source of this agent, as other agents may use the same source name."""
        self._start_times: SavedDict[Labels, float]
        self._start_times = SavedDict(state.get_child("start times"), Labels, float)
        self._stored_hashes: SavedDict[Labels, int]
        self._stored_hashes = SavedDict(state.get_child("partition hashes"), Labels, int)
        """The hashes of streams that a migration renamed, which keep them in their partitions."""
        self._partitions = {labels: self._select_partition(labels) for labels in self._start_times}
        self._stream_counts = Counter(self._partitions.values())

    def score_windows(self, table: WindowTable, until: float) -> list[Alert]:
        partitions = np.fromiter(map(self._partitions.get, table.labels, repeat(-1)), np.int64)
        for stream in np.flatnonzero(partitions < 0).tolist():
            labels = table.labels[stream]
            self._start_times[labels] = float(table.starts[table.window_offsets[stream]])
            self._partitions[labels] = partitions[stream] = self._select_partition(labels)
            self._stream_counts[self._partitions[labels]] += 1
        start_times = np.fromiter(self._start_times.values() if table.labels else (), float)
        recent = np.sort(start_times[start_times >= table.starts.min(initial=math.inf)]).tolist()
        window_partitions = partitions[table.window_streams]
        for partition in +self._stream_counts:
            windows = np.flatnonzero(window_partitions == partition)
            chunks = list(encode_windows(table.select_windows(windows)))
            for chunk in chunks:
                # Missing data can be detected only after the last chunk.
                end = until if chunk is chunks[-1] else -math.inf
                call = ScoreWindows(chunk, end, len(start_times) - len(recent), recent)
                self._send([partition], call)
        return []

    def record_downtime(self, start: float, end: float) -> None:
        self._send(+self._stream_counts, RecordDowntime(start, end))

    def record_events(self, events: list[ChangeEvent]) -> None:
        """Send `events` to one partition, which passes them to the notifier."""
        for chunk in split_into_chunks(events):
            self._send([min(+self._stream_counts, default=0)], RecordEvents(chunk))

    def remove_stream(self, labels: Labels) -> list[Alert]:
        if (partition := self._partitions.pop(labels, None)) is not None:
            del self._start_times[labels]
            self._stored_hashes.pop(labels, None)
            self._stream_counts[partition] -= 1
            self._send([partition], RemoveStream(labels, None))
        return []

    def remove_metric(self, labels: Labels, name: str) -> list[Alert]:
        if labels in self._partitions:
            self._send([self._partitions[labels]], RemoveStream(labels, name))
        return []

    def end_history(self) -> list[Alert]:
        self._in_history = False
        self._send(+self._stream_counts, None)
        return []

    def _send(self, partitions: Iterable[int], call: ScorerCall) -> None:
        update = FeedUpdate(self.feed, self._config, self._in_history, call)
        for partition in partitions:
            self._spool.add(self._subjects[partition], update)

    def _select_partition(self, labels: Labels) -> int:
        key = format_labeled_name(self.feed, labels)
        checksum = self._stored_hashes.get(labels, zlib.crc32(key.encode(errors="replace")))
        return checksum % len(self._subjects)
