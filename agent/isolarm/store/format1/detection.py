"""Detection: each stream becomes an `ImportedStream`, from which the new model starts."""

from collections import defaultdict
from typing import Any

import msgspec
import numpy as np

from isolarm.api import Series
from isolarm.engine.detection.feedback import FeedbackRecord
from isolarm.engine.detection.imports import ImportedSeries, ImportedStream
from isolarm.engine.detection.kernel.layout import BLOCK_CAPACITY
from isolarm.engine.incidents.incident import Incident
from isolarm.store.format1.alerts import convert_alert
from isolarm.store.row_editor import RowEditor, RowPath, rename_fields

_KEPT_WINDOWS, _PROFILE_DAYS, _VIEW_COUNT = 320, 22, 9
_VIEW_SOURCES = [
    *[(0, 1.0), (1, 1.0), (2, 1.0), (3, 1.0)],  # the value and its means
    *[(5, 1.0), (5, 0.7), (6, 1.0), (6, 0.7)],  # the residuals, from the departures from rhythm
    *[(4, 1.0), (4, 0.7), (4, 1.35), (6, 1.15)],  # the jumps
    *[(0, np.nan), (0, np.nan), (8, 1.0), (0, np.nan)],  # roughness, constancy and correlation
]
"""For each view, the most similar format 1 view, and their ratio on white noise."""


def convert_rows(rows: RowEditor) -> None:
    for root in ("sources/*/detection", "feeds/*/detection"):
        rows.convert(f"{root}/verdicts/*", _convert_verdict)
        streams: dict[RowPath, dict[str, Any]] = defaultdict(dict)
        for pattern in (f"{root}/streams/*/*", f"{root}/streams/*/*/*"):
            for path, value in rows.select(pattern).items():
                streams[path[:5]]["/".join(path[5:])] = value
            rows.convert(pattern, lambda _: None)
        for path, values in streams.items():
            for (scope, key), value in _convert_stream(path[4], values).items():
                rows.add((*path[:3], scope, key), value)


def _convert_verdict(value: list[Any]) -> FeedbackRecord:
    serial, fields = value
    fields = rename_fields(fields, silence="is_no_data", reach="max_distances", seconds="duration")
    return msgspec.convert(fields | {"serial": serial}, FeedbackRecord)


def _convert_stream(key: str, values: dict[str, Any]) -> dict[tuple[str, str], Any]:
    """Return the new rows of the stream whose labels, as JSON, are `key`."""
    converted: dict[tuple[str, str], Any] = {
        ("imports", key): _summarize_stream(values),
        ("event times", key): values.get("events"),
        ("recent starts", key): values.get("starts"),
        ("no data", key): values.get("silence") and convert_alert(values["silence"]),
    }
    for sequence, incident_id in enumerate(values.get("incidents", [])):
        course = values[f"course {incident_id}"]
        converted["alerts", incident_id] = convert_alert(values[f"alert {incident_id}"])
        converted["incidents", incident_id] = Incident(
            sequence,
            course["metrics"],
            course["lead"],
            is_limit=course["by_limit"],
            is_event=course["by_limit"] and course["lead"].endswith("_failures"),
            began_outside=course["plain"],
            resolve_after_windows=course["patience"],
            adoption_count=0,
            traces=course["traces"],
            breached_metrics=course["breached"],
            max_offsets=(float(course["furthest"][0]), float(course["furthest"][1])),
            trace_stride=course["stride"],
            window_count=course["age"],
            quiet_count=course["calm"],
            end=float(course["end"]),
        )
    return {address: value for address, value in converted.items() if value}


def _summarize_stream(values: dict[str, Any]) -> ImportedStream:
    metrics = [
        msgspec.convert(fields, Series)._replace(labels=()) for fields in values.get("metrics", [])
    ]
    window_count, refit_count, *_, pinned_count = values.get("head", [0, 0, 0])
    first_value = 3 + values["voters"][0]
    numbers = range(max(window_count - _KEPT_WINDOWS, 0), window_count)
    table = np.full((len(numbers), first_value + len(metrics)), np.nan)
    for row, number in zip(table, numbers, strict=True):
        stored = np.frombuffer(values[f"rows/{number % _KEPT_WINDOWS}"])
        row[: len(stored)] = stored
    pending_count = np.count_nonzero(table[len(table) - (window_count - refit_count) :, 2])
    first_start = float(values["birth"])
    last_end, active_end = map(float, values.get("heard", (first_start, first_start)))
    series = [_summarize_series(values, column) for column in range(len(metrics))]
    _exclude_error_lines([metric.name for metric in metrics], table[:, first_value:], series)
    return ImportedStream(
        metrics,
        series,
        first_start,
        window_count,
        learned_count=values.get("memory/size", (0, 0))[1] + int(pending_count),
        pinned_count=pinned_count,
        last_end=last_end,
        active_end=active_end,
        pauses=[(float(duration), float(end)) for duration, end in values.get("pauses", [])],
        windows=table[:, :3],
        values=table[:, first_value:],
    )


def _exclude_error_lines(names: list[str], values: Any, series: list[Any]) -> None:
    """Subtract errors from a log's `lines`, and relearn it from `values` if they are many."""
    columns = [names.index(name) for name in ("lines.error", "lines.critical") if name in names]
    if "lines" in names:
        column, errors = names.index("lines"), np.nansum(values[:, columns], axis=1)
        if errors.sum() > 0.05 * np.nansum(values[:, column]):
            values[:, column] -= errors
            series[column] = None


def _summarize_series(values: dict[str, Any], column: int) -> ImportedSeries | None:
    def get_array(name: str) -> Any:
        array = values.get(f"memory/{name}")
        return None if array is None or column >= len(array) else array[column]

    traits, counters = get_array("traits0"), get_array("tally0")
    if traits is None or counters is None or np.isnan(traits[0]):
        return None
    slots, statistics = [np.empty(0, np.int64)], [np.empty((0, 3), np.float32)]
    for index in range(_PROFILE_DAYS):
        if (day := get_array(f"day{index}")) is not None:
            known = np.flatnonzero(~np.isnan(day[:, 0]))
            slots.append(values["memory/dates"][index] * len(day) + known)
            statistics.append(day[known][:, [1, 2, 0]])  # was mean, low, high

    closed_count, doubling_count, _, learned_count = counters[0].tolist()
    group_size = 1 if closed_count < BLOCK_CAPACITY else 2
    block_count = min(closed_count // group_size, BLOCK_CAPACITY - 1)
    old_blocks = np.full((_VIEW_COUNT, 4, block_count * group_size), np.nan, np.float32)
    for view, (view_count, *_) in enumerate(counters.tolist()):
        count = min(view_count, old_blocks.shape[2])
        if count and (stored := get_array(f"blocks{view}")) is not None:
            old_blocks[view, :, -count:] = stored[:, view_count - count : view_count]
    high, low, mean, deviation = old_blocks.reshape(
        _VIEW_COUNT, 4, block_count, group_size
    ).swapaxes(0, 1)
    # The mean absolute deviation of normal noise is 0.8 standard deviations.
    merged = np.array(
        [low.min(axis=2), high.max(axis=2), mean.mean(axis=2), 0.8 * deviation.mean(axis=2)]
    )
    blocks = np.stack([merged[:, view] * factor for view, factor in _VIEW_SOURCES], axis=2)
    return ImportedSeries(
        origin=float(traits[0]),
        is_fractional=not np.isnan(traits[1]),
        learned_count=learned_count,
        slots=np.concatenate(slots),
        slot_statistics=np.concatenate(statistics),
        block_length=(2 << doubling_count) * group_size,
        blocks=blocks.astype(np.float32),
    )
