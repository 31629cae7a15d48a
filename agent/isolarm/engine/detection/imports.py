"""Starts streams from a summary of their history, which is how older state formats migrate."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from isolarm.api import Floats, Ints, Labels, Series
from isolarm.engine.detection.kernel import layout
from isolarm.engine.detection.kernel.layout import HIGH, LOW, MEAN
from isolarm.engine.detection.model import Model, ModelInput
from isolarm.engine.detection.streams import StreamIndex
from isolarm.state import State, Table


class ImportedSeries(Struct):
    """All values are offsets from `origin`."""

    origin: float
    is_fractional: bool
    learned_count: int
    slots: Ints
    slot_statistics: NDArray[np.float32]
    """The low, high and mean of each of `slots`."""
    block_length: int
    blocks: NDArray[np.float32]
    """As `layout.SERIES.blocks`, with NaN for a view that has no counterpart."""


class ImportedStream(Struct):
    metrics: list[Series]
    series: list[ImportedSeries | None]
    """None for a metric of which nothing had been learned."""
    first_start: float
    window_count: int
    learned_count: int
    pinned_count: int
    last_end: float
    active_end: float
    pauses: list[tuple[float, float]]
    windows: Floats
    """The start, local time and learnability of the latest windows, with a row for each."""
    values: Floats


def import_streams(model: Model, streams: StreamIndex, state: State) -> None:
    """Add the streams that a migration has left in `state`, and delete their summaries."""
    table = Table(state.get_child("imports"), Labels, ImportedStream)
    for labels, imported in table.load().items():
        _import_stream(model, streams, labels, imported)
        table.save(labels, None)


def _import_stream(
    model: Model, streams: StreamIndex, labels: Labels, imported: ImportedStream
) -> None:
    order = sorted(range(len(imported.metrics)), key=lambda index: imported.metrics[index].name)
    stream = streams.add(labels, imported.first_start)
    streams.set_metrics(stream, tuple(imported.metrics[index] for index in order))
    pairs = [
        (model.series.rows[index], series)
        for index, column in zip(stream.series_indices, order, strict=True)
        if (series := imported.series[column])
    ]
    parameters, row = model.parameters[0], model.streams.rows[stream.index]
    for series_row, series in pairs:
        _import_profile(series_row, series, parameters["slots_per_day"])

    # The latest windows fill the rings, the reference rows and the views without a counterpart.
    window_count = len(imported.windows)
    row["window_count"] = imported.window_count - window_count
    windows = np.vstack([imported.windows.T, np.full(window_count, np.inf)])
    counts = np.array([[stream.index], [len(order)], [window_count]])
    values = imported.values[:, order].ravel()
    model_input = ModelInput(
        counts[0], counts[1], stream.series_indices, counts[2], np.array(windows, order="C"), values
    )
    model.learn(model_input, np.empty((0, 2)))

    for series_row, series in pairs:
        if series.learned_count > series_row["learned_count"] and series.blocks.shape[1]:
            _import_blocks(series_row, series, parameters["windows_per_day"])
    row["learned_count"] = max(row["learned_count"], imported.learned_count)
    row["pinned_count"], row["pauses"] = imported.pinned_count, 0
    row["last_end"], row["active_end"] = imported.last_end, imported.active_end
    if imported.pauses:
        row["pauses"][: len(imported.pauses)] = imported.pauses
        # The timeout follows from the pauses at the next window; until then it is not shorter.
        row["timeout"] = max(row["timeout"], 3 * (row["pauses"][1, 0] + parameters["step"]))


def _import_profile(row: Any, series: ImportedSeries, slots_per_day: int) -> None:
    row["origin"], row["first_value_count"] = series.origin, 3
    row["is_fractional"] = series.is_fractional
    if not len(series.slots):
        return
    row["newest_slot"] = newest_slot = series.slots.max()
    for name, days, statistics in [
        ("slot_means", layout.MEAN_DAYS, series.slot_statistics[:, MEAN]),
        ("slot_extremes", layout.EXTREME_DAYS, series.slot_statistics[:, :MEAN]),
    ]:
        is_kept = newest_slot - series.slots < days * slots_per_day
        row[name][series.slots[is_kept] % (days * slots_per_day)] = statistics[is_kept]


def _import_blocks(row: Any, series: ImportedSeries, windows_per_day: int) -> None:
    learned = row["blocks"][:, : row["block_count"]]
    # `fmin` and `fmax` ignore NaN, and the last statistic is overestimated, to be safe.
    fallback = np.fmax.reduce(learned, axis=1, initial=np.nan)
    fallback[LOW] = np.fmin.reduce(learned[LOW], axis=0, initial=np.nan)
    fallback[MEAN] = row["centers"]
    blocks = np.where(np.isnan(series.blocks), fallback[:, None], series.blocks)
    row["block_count"] = block_count = blocks.shape[1]
    row["blocks"][:, :block_count] = blocks
    row["block_length"] = min(series.block_length, windows_per_day)
    row["learned_count"], row["needs_baseline"] = series.learned_count, True
    centers = np.median(blocks[MEAN], axis=0)
    records = [centers - blocks[LOW].min(axis=0), blocks[HIGH].max(axis=0) - centers]
    row["records"] = np.fmax(row["records"], records)
