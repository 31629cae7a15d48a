"""The state of the built-in log parsers."""

from typing import Any

from isolarm.store.row_editor import RowEditor

_PARSER_NAMES = ("text", "json", "logfmt", "access", "syslog", "regex")


def convert_rows(rows: RowEditor) -> None:
    rows.convert("sources/*/intake/parsers/*", lambda row: [row[0], convert_parser_state(*row)])


def convert_parser_state(name: str | None, saved: Any) -> Any:
    """Add the fields for multi-line records. A user's plugin may have a built-in parser's name."""
    if name in _PARSER_NAMES and isinstance(saved, dict) and {"times", "trace"} <= saved.keys():
        return saved | {"sender": 0, "incomplete": ""}
    return saved
