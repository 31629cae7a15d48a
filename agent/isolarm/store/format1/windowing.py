"""Ingestion and windowing."""

from typing import Any

from isolarm.store.row_editor import RowEditor


def convert_rows(rows: RowEditor) -> None:
    rows.rename("sources/*/intake/twins", "overlaps")
    rows.convert("sources/*/intake/twins/*", lambda extent: [*extent, 0])  # adds `ordinal`
    rows.rename("sources/*/intake/held", "buffered rows")
    rows.convert("sources/*/intake/parsers/*", _convert_origin)
    rows.rename("sources/*/timeline/windows/seen", "last seen")
    rows.convert("sources/*/timeline/clock/clock", _convert_clock)


def _convert_clock(value: list[Any]) -> list[Any]:
    """Keep the out-of-order delay as a single occurrence, because a stall may have caused it."""
    max_event_time, is_realtime, max_disorder, period = value
    return [max_event_time, is_realtime, [0.0, max(max_disorder)], period]


def _convert_origin(value: list[Any]) -> Any:
    """Convert the entry of an origin without a parser, which was `[None, fields]`, to a struct."""
    name, fields = value
    return value if name else dict(zip(("data", "labels", "written"), fields, strict=True))
