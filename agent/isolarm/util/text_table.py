"""Plain-text tables for terminals."""

import sys
from collections.abc import Callable, Container, Iterable, Sequence


def format_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    max_padding_width: int = sys.maxsize,
    right_aligned: Container[int] = (),
    style_cell: Callable[[int, str], str] = lambda _column_index, cell: cell,
) -> str:
    """Return `header` and `rows` as aligned columns, separated by two spaces.

    A cell longer than `max_padding_width` overflows its column; it is not truncated.
    `right_aligned` holds column indices. `style_cell` receives each cell of `rows` after
    padding, so escape sequences that it adds do not affect the alignment.
    """
    table = [header, *rows]
    widths = [min(max(map(len, column)), max_padding_width) for column in zip(*table, strict=True)]
    lines: list[str] = []
    for row in table:
        cells = [
            cell.rjust(width) if index in right_aligned else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        if lines:
            cells = [style_cell(index, cell) for index, cell in enumerate(cells)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
