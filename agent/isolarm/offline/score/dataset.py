"""Prepares the training and scoring matrices from the tables that `isolarm score` is given."""

from dataclasses import dataclass

import numpy as np

from isolarm.api import Floats, InputError
from isolarm.offline.score.columns import Table, find_label
from isolarm.util.scaling import Scaler


@dataclass(frozen=True)
class ScoreRequest:
    """The arguments of `isolarm score`; its `--help` describes them."""

    table: str
    train: str | None
    detectors: tuple[str, ...]
    detector_options: tuple[str, ...]
    ignore: tuple[str, ...]
    use: tuple[str, ...]
    label: str | None
    anomaly: str | None
    threshold: float | None
    contamination: float | None
    miss_cost: float | None
    fpr: float
    learn_weights: bool
    top: int | None
    encoding: str | None


class ScoringDataset:
    """The training rows (`train`) and the rows to score (`rows`), with missing cells imputed.

    `raw_rows` is `rows` before imputation. `row_indices` maps both to rows of `table`, whose
    empty rows are omitted. `median`, `low` and `high` are each training column's median and
    5th and 95th percentiles.
    """

    def __init__(self, request: ScoreRequest) -> None:
        self.table = table = Table(request.table, request.encoding)
        self.label = request.label or find_label(table.columns)
        if not request.label and self.label in (*request.ignore, *request.use):
            self.label = None
        self.skipped_columns = table.find_skipped_columns(request.ignore, request.use)
        if self.label:
            self.skipped_columns[self.label] = "label"
        self.has_clean_train = bool(request.train)
        train_table = Table(request.train, request.encoding) if request.train else table
        self.columns = self._select_columns(train_table)
        train = self._select_training_rows(train_table, request.anomaly)

        matrix = table.to_matrix(self.columns)
        self.row_indices = np.flatnonzero(~np.isnan(matrix).all(axis=1))
        self.empty_row_count = len(matrix) - len(self.row_indices)
        self.raw_rows = matrix[self.row_indices]
        self.labels: Floats | None = None
        if self.label:
            self.labels = table.read_labels(self.label, request.anomaly)[self.row_indices]
        self.train, self.rows = train, self.raw_rows
        if np.isnan(train).any() or np.isnan(self.raw_rows).any():
            self.train, self.rows = map(Imputer(train).transform, (train, self.raw_rows))
        self.median = np.nanmedian(train, axis=0)
        low = np.nanquantile(train, 0.05, axis=0, method="higher")
        high = np.nanquantile(train, 0.95, axis=0, method="lower")
        self.low, self.high = np.minimum(low, high), np.maximum(low, high)

    def has_both_classes(self) -> bool:
        return self.labels is not None and {0, 1} <= set(self.labels.tolist())

    def _select_columns(self, train_table: Table) -> list[str]:
        if self.has_clean_train:
            # `table` may have too few rows to infer that a column holds times.
            for name, reason in train_table.find_skipped_columns((), ()).items():
                if reason == "time" and name in self.table.columns:
                    self.skipped_columns.setdefault(name, reason)
        columns = [name for name in self.table.columns if name not in self.skipped_columns]
        if not columns:
            raise InputError(f"{self.table.name} has no column of measurements to score")
        return columns

    def _select_training_rows(self, table: Table, anomaly_value: str | None) -> Floats:
        """Return the non-empty rows of `table`, without labeled anomalies if it is `--train`."""
        train = table.to_matrix(self.columns)
        label = self.label or find_label(table.columns)
        if self.has_clean_train and label in table.columns and label not in self.columns:
            train = train[table.read_labels(label, anomaly_value) != 1]
        train = train[~np.isnan(train).all(axis=1)]
        if len(train) < 2:
            raise InputError(f"{table.name} needs at least two normal rows with numbers")
        if (is_empty := np.isnan(train).all(axis=0)).any():
            name = self.columns[is_empty.argmax()]
            raise InputError(f"the column {name!r} has no numbers to learn from in {table.name}")
        return train


class Imputer:
    """Fills missing cells from the other cells of their row, so that they are not anomalies.

    The estimate is the conditional mean of a multivariate normal distribution fitted to the
    training rows, clipped to the training range.
    """

    def __init__(self, train: Floats) -> None:
        filled = np.where(np.isnan(train), np.nanmedian(train, axis=0), train)
        self._scaler = Scaler(filled)
        self._low, self._high = filled.min(axis=0), filled.max(axis=0)
        scaled = self._scaler(filled)
        covariance = scaled.T @ scaled / len(filled)
        self._precision = np.linalg.inv(covariance + 0.01 * np.eye(filled.shape[1]))

    def transform(self, rows: Floats) -> Floats:
        filled, is_missing, scaler = rows.copy(), np.isnan(rows), self._scaler
        indices_by_pattern: dict[bytes, list[int]] = {}
        for index in np.flatnonzero(is_missing.any(axis=1)).tolist():
            indices_by_pattern.setdefault(is_missing[index].tobytes(), []).append(index)
        for indices in indices_by_pattern.values():
            mask = is_missing[indices[0]]
            scaled = scaler(np.where(mask, scaler.mean, rows[indices]))
            precision = self._precision[mask]
            estimate = -np.linalg.solve(precision[:, mask], precision @ scaled.T).T
            estimate = estimate * scaler.spread[mask] + scaler.mean[mask]
            filled[np.array(indices)[:, None], mask] = estimate.clip(
                self._low[mask], self._high[mask]
            )
        return filled
