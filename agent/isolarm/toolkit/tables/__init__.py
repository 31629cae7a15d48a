"""Parsing of delimited tables, as programs, dashboards and spreadsheets export them."""

from pathlib import Path

import numpy as np

from isolarm.api.plugins import InputError
from isolarm.toolkit.tables.cells import split_cells
from isolarm.toolkit.tables.layout import find_layout
from isolarm.toolkit.tables.number_parsing import AmbiguousNumbersError, NumberReader
from isolarm.toolkit.textio import TextFile
from isolarm.util.arrays import Floats


def read_table(path: Path | str, encoding: str | None = None) -> dict[str, Floats | list[str]]:
    """Read a file's columns by name: floats, with NaN for missing values, or else strings."""
    file = TextFile(path, encoding)
    data = b"".join(file)
    data = data.rstrip().removesuffix(b"\n```") + b"\n"
    if not data.strip():
        raise InputError(f"{file.name} is empty")
    layout = find_layout(data)
    if layout is None:
        raise InputError(f"{file.name} is not a table")
    cells = split_cells(data[layout.start :], layout, final=True)
    if cells.overfull.any():
        line = data.count(b"\n", 0, layout.start + cells.starts[cells.overfull.argmax()]) + 1
        raise InputError(f"{file.name}: line {line} has more cells than the header")
    cells = cells.drop_rows(cells.match_header_rows(layout.header))
    if not len(cells):
        raise InputError(f"{file.name} has no rows below its header")
    reader = NumberReader(layout)
    try:
        values, _ = reader.read(cells)
    except AmbiguousNumbersError as error:
        hint = "save it without thousands marks and with decimal points"
        raise InputError(f"{file.name}: {error.reason}; {hint}") from None
    has_values = reader.is_text | reader.is_numeric
    return {
        name: cells.get_texts(column) if reader.is_text[column] else np.array(values[:, column])
        for column, name in enumerate(layout.names)
        if has_values[column] or (layout.header and layout.header[column])
    }


def extract_header_lines(data: bytes) -> bytes:
    """Return the lines before the first row, if `data` starts a table that has a header."""
    layout = find_layout(data)
    return data[: layout.start] if layout and layout.header and layout.confidence >= 0.5 else b""
