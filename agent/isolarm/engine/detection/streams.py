"""Maps a source's streams and metrics to rows of the model's arrays."""

import math
import operator
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from isolarm.api import Floats, Ints, Labels, Series
from isolarm.engine.detection.model import Model
from isolarm.engine.detection.settings import DetectSettings, Rule
from isolarm.engine.events import WindowTable
from isolarm.engine.logs.metrics import FAILURES, LINES
from isolarm.util.arrays import concatenate_ranges
from isolarm.util.formatting import format_labeled_name


class Columns(NamedTuple):
    """A stream's metrics, sorted by name so that their order of arrival changes no score."""

    metrics: tuple[Series, ...]
    names: list[str]
    rules: list[Rule]


@dataclass(slots=True)
class Stream:
    labels: Labels
    index: int
    """The row in `Model.streams`."""
    columns: Columns
    series_indices: Ints
    """The row of each column in `Model.series`."""
    input_metrics: tuple[Series, ...] | None = None
    """The metrics of the latest input, for which `input_columns` holds."""
    input_columns: Ints | None = None
    """The input column of each column, or -1."""
    exclusion: tuple[int, int] | None = None
    """An input column, and the one that is subtracted from it before it is scored."""


class InputPlan(NamedTuple):
    """How to pass a `WindowTable` with these `labels` and `metrics` to the model."""

    labels: list[Labels]
    metrics: list[tuple[Series, ...]]
    stream_indices: Ints
    column_counts: Ints
    series_indices: Ints
    input_columns: Ints
    exclusions: Ints
    """A row for each stream with an `exclusion`: its entry in the table, and the two columns."""

    def find_excluded_cells(self, table: WindowTable) -> tuple[Ints, Floats]:
        """Return indices into `table.values`, and the amount to subtract at each."""
        entries, columns, excluded_columns = self.exclusions.T
        counts = table.window_counts[entries]
        offsets = table.value_offsets[concatenate_ranges(table.window_offsets[entries], counts)]
        amounts = table.values[offsets + excluded_columns.repeat(counts)]
        return offsets + columns.repeat(counts), np.nan_to_num(amounts)

    def find_input_cells(self, table: WindowTable) -> Ints:
        """Return the index in `table.values` of each value that the model takes, or -1."""
        first_columns = self.column_counts.cumsum() - self.column_counts
        widths = self.column_counts[table.window_streams]
        columns = self.input_columns[
            concatenate_ranges(first_columns[table.window_streams], widths)
        ]
        return np.where(columns < 0, -1, columns + table.value_offsets[:-1].repeat(widths))


class StreamIndex:
    def __init__(self, model: Model, settings: DetectSettings) -> None:
        self._model = model
        self.by_labels: dict[Labels, Stream] = {}
        self.by_index: dict[int, Stream] = {}
        self.changed: dict[Labels, Stream] = {}
        """The streams that were added or whose columns changed. The caller clears this."""
        self._next_identifier = 0
        self._plan: InputPlan | None = None

        @lru_cache(maxsize=256)
        def get_columns(metrics: tuple[Series, ...]) -> Columns:
            names = [metric.name for metric in metrics]
            return Columns(metrics, names, list(map(settings.get_rule, metrics)))

        self._get_columns = get_columns

    def add(self, labels: Labels, first_start: float) -> Stream:
        index = self._model.streams.allocate()
        row = self._model.streams.rows[index]
        row["seed"] = zlib.crc32(format_labeled_name("", labels).encode(errors="replace"))
        row["identifier"] = self._next_identifier
        row["first_start"] = row["last_end"] = row["active_end"] = first_start
        return self.register(labels, index, (), np.empty(0, np.int64))

    def register(
        self, labels: Labels, index: int, metrics: tuple[Series, ...], series_indices: Ints
    ) -> Stream:
        """Add a stream whose rows have been allocated."""
        stream = Stream(labels, index, self._get_columns(metrics), series_indices)
        self.by_labels[labels] = self.by_index[index] = stream
        identifier = int(self._model.streams.rows["identifier"][index])
        self._next_identifier = max(self._next_identifier, identifier + 1)
        return stream

    def remove(self, stream: Stream) -> None:
        self.set_metrics(stream, ())
        self._model.streams.free(stream.index)
        del self.by_labels[stream.labels], self.by_index[stream.index], self.changed[stream.labels]

    def list_indices(self) -> Ints:
        return np.fromiter(self.by_index, np.int64, len(self.by_index))

    def list_start_times(self) -> Floats:
        start_times: Floats = self._model.streams.rows["first_start"][self.list_indices()]
        return start_times

    def set_metrics(self, stream: Stream, metrics: tuple[Series, ...]) -> None:
        """Make `metrics`, which are sorted by name, the columns. Retained ones keep their state."""
        pool, old_names = self._model.series, stream.columns.names
        old_indices = dict(zip(old_names, stream.series_indices.tolist(), strict=True))
        stream.columns = columns = self._get_columns(metrics)
        # A partner is stored as a column number, starting at 1.
        new_numbers = {name: number for number, name in enumerate(columns.names, 1)}
        partners = np.array([0, *(new_numbers.get(name, 0) for name in old_names)])
        old_partners = pool.rows["partner"][stream.series_indices]
        pool.rows["partner"][stream.series_indices] = partners[old_partners]
        indices = [
            old_indices.pop(name) if name in old_indices else pool.allocate()
            for name in columns.names
        ]
        for index in old_indices.values():
            pool.free(index)
        stream.series_indices, stream.input_metrics = np.array(indices, np.int64), None
        self.apply_rules(stream)
        self.changed[stream.labels], self._plan = stream, None

    def apply_rules(self, stream: Stream) -> None:
        columns, rows = stream.columns, self._model.series.rows
        for index, metric, rule in zip(
            stream.series_indices.tolist(), columns.metrics, columns.rules, strict=True
        ):
            row = rows[index]
            row["direction"], row["min_change"] = rule.sign, rule.min_change
            row["lower_limit"], row["upper_limit"] = rule.low, rule.high
            row["limit_duration"], row["is_ignored"] = rule.limit_duration, rule.ignore
            row["is_count"] = metric.kind != "gauge"
            row["is_zero_idle"] = metric.kind == "count"
            if rule.low == -math.inf and rule.high == math.inf:
                row["breach_start"] = math.nan

    def create_plan(self, table: WindowTable) -> InputPlan:
        """Add the new streams and metrics of `table`, and return its plan."""
        plan = self._plan
        if plan and plan.labels is table.labels and plan.metrics is table.metrics:
            return plan
        streams = []
        for entry, (labels, metrics) in enumerate(zip(table.labels, table.metrics, strict=True)):
            stream = self.by_labels.get(labels)
            if stream is None:
                stream = self.add(labels, table.starts[table.window_offsets[entry]])
            if metrics is not stream.input_metrics:
                self._match_input(stream, metrics)
            streams.append(stream)
        series_indices = list(map(operator.attrgetter("series_indices"), streams))
        input_columns = map(operator.attrgetter("input_columns"), streams)
        exclusions = [(n, *item.exclusion) for n, item in enumerate(streams) if item.exclusion]
        self._plan = InputPlan(
            table.labels,
            table.metrics,
            np.fromiter(map(operator.attrgetter("index"), streams), np.int64, len(streams)),
            np.fromiter(map(len, series_indices), np.int64, len(streams)),
            # Joining bytes is several times as fast as concatenating many small arrays.
            np.frombuffer(bytearray().join(series_indices), np.int64),
            np.frombuffer(bytearray().join(input_columns), np.int64),
            np.array(exclusions, np.int64).reshape(-1, 3),
        )
        return self._plan

    def _match_input(self, stream: Stream, input_metrics: tuple[Series, ...]) -> None:
        if input_metrics != stream.input_metrics:
            by_name = {metric.name: metric for metric in (*stream.columns.metrics, *input_metrics)}
            metrics = tuple(by_name[name] for name in sorted(by_name))
            if metrics != stream.columns.metrics or not metrics:
                self.set_metrics(stream, metrics)
            input_columns = {metric.name: column for column, metric in enumerate(input_metrics)}
            columns = [input_columns.get(name, -1) for name in stream.columns.names]
            stream.input_columns = np.array(columns, np.int64)
            stream.exclusion = _find_exclusion(stream.columns, input_columns)
        stream.input_metrics = input_metrics


def _find_exclusion(columns: Columns, input_columns: dict[str, int]) -> tuple[int, int] | None:
    """Subtract a log's failures from its `lines`, so that errors which stop are not a fall.

    If the config gives `lines` limits or lets it alert on a rise, every line counts.
    """
    if FAILURES.name in input_columns and LINES.name in input_columns:
        rule = columns.rules[columns.names.index(LINES.name)]
        if rule.sign < 0 and not rule.is_user_limit:
            return input_columns[LINES.name], input_columns[FAILURES.name]
    return None
