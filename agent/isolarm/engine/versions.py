"""Reports a change of a `version` field or label as an event."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import numpy as np
from msgspec import Struct

from isolarm.api import ChangeEvent, Ints, Labels, Records
from isolarm.engine.events import WindowTable
from isolarm.state import SavedDict, State
from isolarm.toolkit import spans
from isolarm.toolkit.log_fields import select_field
from isolarm.util.arrays import concatenate_ranges
from isolarm.util.formatting import format_labeled_name

VERSION_NAMES = ("version", "app_version", "app.version", "service_version", "service.version")
OWNER_LABELS = frozenset({"service", "app", "job", "env", "environment", "cluster", "namespace"})
"""Versions are tracked per value of these labels, so a rollout to many hosts is one event."""
ABSENT_WINDOWS = 20
"""A version that returns after this many windows with only other versions is a change."""
MAX_LIVE_VERSIONS = 3
"""With more at once, the field describes clients, and its changes are not events."""
MAX_VERSIONS, MAX_OWNERS, MAX_VERSION_LENGTH = 16, 1000, 64

_VERSION_LABEL = re.compile(rf"[{{,](?:{'|'.join(map(re.escape, VERSION_NAMES))})=([^,}}]*)")

_Sighting = tuple[float, Labels, str, str]
"""A window's start, the owner's labels, the metric with the label (or ""), and the version."""


class VersionHistory(Struct):
    last_start: float
    window_count: int
    """The number of windows in which any version was seen."""
    last_seen: dict[str, int]
    """The value of `window_count` when each version was last seen."""


class VersionTracker:
    def __init__(self, step: float, mask_text: Callable[[str], str], state: State) -> None:
        self._step, self._mask_text = step, functools.lru_cache(256)(mask_text)
        self._histories = SavedDict(state, str, VersionHistory)
        self._changes: list[tuple[float, str, Labels]] = []
        self._indexed: tuple[object, object] = None, None
        self._index: dict[tuple[Labels, str, str], tuple[Ints, Ints]] = {}
        """For each owner, metric and version: its streams in the table, and its column or -1."""

    def add_records(self, records: Records, streams: list[Labels], stream_codes: Ints) -> None:
        """`stream_codes` has the index into `streams` of each record."""
        name = next((name for name in VERSION_NAMES if name in records.field_names), None)
        if name is None:
            return
        indices, bounds = select_field(records, name)
        codes, distinct_bounds = spans.factorize_spans(records.data, bounds)
        rows = np.stack([records.times[indices] // self._step, stream_codes[indices], codes])
        is_first = np.ones(len(indices), np.bool_)
        is_first[1:] = (rows[:, 1:] != rows[:, :-1]).any(axis=0)
        versions = spans.decode_spans(records.data, distinct_bounds[:MAX_OWNERS])
        owners = list(map(_get_owner, streams))
        self._add_sightings(
            (window * self._step, owners[stream], "", self._mask_text(versions[code]))
            for window, stream, code in np.unique(
                rows[:, is_first].astype(np.int64), axis=1
            ).T.tolist()
            if code < len(versions)
        )

    def add_table(self, table: WindowTable) -> None:
        """Track the version labels of the table's streams and metrics."""
        if self._indexed[0] is not table.labels or self._indexed[1] is not table.metrics:
            self._indexed, self._index = (table.labels, table.metrics), _index_versions(table)
        sightings: list[_Sighting] = []
        for key, (streams, columns) in self._index.items():
            counts = table.window_counts[streams]
            windows = concatenate_ranges(table.window_offsets[streams], counts)
            window_columns = np.repeat(columns, counts)
            values = table.values[table.value_offsets[windows] + np.maximum(window_columns, 0)]
            starts = table.starts[windows[(window_columns < 0) | (values > 0)]]
            sightings += [(start, *key) for start in np.unique(starts).tolist()]
        self._add_sightings(sightings)

    def pop_events(self, source: str, static_labels: dict[str, str]) -> list[ChangeEvent]:
        changes, self._changes = self._changes, []
        return [
            ChangeEvent(
                datetime.fromtimestamp(time, UTC), text, source, dict(owner) | static_labels
            )
            for time, text, owner in changes
        ]

    def _add_sightings(self, sightings: Iterable[_Sighting]) -> None:
        for start, owner, metric, full_version in sorted(sightings):
            key, version = format_labeled_name(metric, owner), full_version[:MAX_VERSION_LENGTH]
            if not version or (key not in self._histories and len(self._histories) >= MAX_OWNERS):
                continue
            history = self._histories.setdefault(key, VersionHistory(start, 0, {}))
            history.window_count += start > history.last_start
            history.last_start = max(history.last_start, start)
            if previous := _find_replaced_version(history, version):
                subject = f"the version of {metric}" if metric else "version"
                self._changes.append(
                    (start, f"{subject} changed from {previous} to {version}", owner)
                )
            history.last_seen[version] = history.window_count
            if len(history.last_seen) > MAX_VERSIONS:
                del history.last_seen[min(history.last_seen, key=history.last_seen.__getitem__)]
            self._histories.mark_changed(key)


def _find_replaced_version(history: VersionHistory, version: str) -> str | None:
    """Return the latest other version if `version` is a change. The first window has none."""
    cutoff = history.window_count - ABSENT_WINDOWS
    live = {name: count for name, count in history.last_seen.items() if count >= cutoff}
    if version in live or not history.window_count or not 0 < len(live) <= MAX_LIVE_VERSIONS:
        return None
    return max(live, key=lambda name: (live[name], name))


def _get_owner(labels: Labels) -> Labels:
    return tuple(pair for pair in labels if pair[0] in OWNER_LABELS)


def _index_versions(table: WindowTable) -> dict[tuple[Labels, str, str], tuple[Ints, Ints]]:
    cells = defaultdict(list)
    for metrics, streams in table.group_by_metrics():
        for column, series in enumerate(metrics):
            if "version=" in series.name and (match := _VERSION_LABEL.search(series.name)):
                for stream in streams.tolist():
                    owner = _get_owner(table.labels[stream])
                    cells[owner, series.name.partition("{")[0], match[1]].append((stream, column))
    for stream, labels in enumerate(table.labels):
        for name, value in labels:
            if name in VERSION_NAMES:
                cells[_get_owner(labels), "", value].append((stream, -1))
    arrays = {key: np.array(pairs, np.int64) for key, pairs in cells.items()}
    return {key: (pairs[:, 0], pairs[:, 1]) for key, pairs in arrays.items()}
