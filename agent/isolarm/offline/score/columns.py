"""Reads a table's columns as labels and as measurements."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from isolarm.api import Floats, InputError, Ints
from isolarm.offline import UsageError
from isolarm.toolkit.tables import read_table
from isolarm.toolkit.tables.roles import find_skip_reason
from isolarm.util.masking import to_printable
from isolarm.util.validation import suggest_name

Column = Floats | list[str]

LABEL_NAME = re.compile(r"(is[_ ]?)?(anomaly|anomalous|outlier)|label|y", re.IGNORECASE)
LABEL_VALUES = {
    **dict.fromkeys(["1", "true", "yes", "y", "anomaly", "anomalous", "outlier"], 1.0),
    **dict.fromkeys(["0", "false", "no", "n", "normal", "inlier"], 0.0),
    "": np.nan,
}


class Table:
    def __init__(self, path: str, encoding: str | None) -> None:
        self.name = "standard input" if path == "-" else to_printable(path)
        self.columns = read_table(path, encoding)
        self.had_totals = _has_totals_row(self.columns)
        if self.had_totals:
            self.columns = {name: column[:-1] for name, column in self.columns.items()}

    def get_column(self, name: str) -> Column:
        if name not in self.columns:
            hint = suggest_name(name, self.columns)
            raise InputError(to_printable(f"{self.name} has no column {name!r}; {hint}"))
        return self.columns[name]

    def read_labels(self, name: str, anomaly_value: str | None) -> Floats:
        """Return column `name`: 1 for an anomaly, 0 for a normal row and NaN for an empty cell."""
        column = self.get_column(name)
        values, codes = _factorize_cells(column)
        if anomaly_value is not None:
            labels = [value == anomaly_value.lower() if value else np.nan for value in values]
            return np.array(labels, np.float64)[codes]
        if unknown := set(values) - set(LABEL_VALUES):
            hint = "name the value that marks an anomaly with --anomaly"
            raise UsageError(f"the label column {name!r} holds {min(unknown)!r}; {hint}")
        return parse_labels(column)

    def find_skipped_columns(self, ignore: Collection[str], use: Collection[str]) -> dict[str, str]:
        """Return the reason for skipping each column that is not a measurement, by name."""
        for name in (*ignore, *use):
            self.get_column(name)
        reasons = {}
        for name, column in self.columns.items():
            if name in ignore or (use and name not in use):
                reasons[name] = "ignored"
            elif not use and (reason := find_skip_reason(name, column)):
                reasons[name] = reason
        return reasons

    def to_matrix(self, names: Sequence[str]) -> Floats:
        for name in names:
            if isinstance(self.get_column(name), list):
                raise InputError(f"the column {name!r} of {self.name} holds text, not numbers")
        matrix = np.column_stack([self.columns[name] for name in names])
        return np.where(np.isfinite(matrix), matrix, np.nan)


def format_cell(cell: float | str) -> str:
    if isinstance(cell, str):
        return cell.strip()
    return "" if np.isnan(cell) else f"{cell:.16g}"


def find_label(columns: dict[str, Column]) -> str | None:
    """Return the first column with a label's name and values. Scoring it would leak the labels."""
    for name in filter(LABEL_NAME.fullmatch, columns):
        if set(_factorize_cells(columns[name])[0]) <= set(LABEL_VALUES):
            return name
    return None


def parse_labels(column: Column) -> Floats:
    values, codes = _factorize_cells(column)
    return np.array([LABEL_VALUES[value] for value in values], np.float64)[codes]


def _factorize_cells(column: Column) -> tuple[list[str], Ints]:
    """Return the distinct cells of `column` in lower case, and each row's index into them."""
    cells, codes = np.unique(column, return_inverse=True)
    return [format_cell(cell).lower() for cell in cells.tolist()], codes


def _has_totals_row(columns: dict[str, Column]) -> bool:
    """Return whether the last row holds the sums of the others, as in a spreadsheet.

    This requires two matching sums, or one and a text cell that contains "total".
    """
    sum_count, has_caption = 0, False
    for column in columns.values():
        if isinstance(column, list):
            has_caption |= "total" in column[-1].lower()
        elif np.count_nonzero(np.nan_to_num(column[:-1])) > 2 and column[-1]:
            sum_count += bool(np.isclose(np.nansum(column[:-1]), column[-1], rtol=1e-4, atol=0))
    return sum_count + has_caption >= 2
