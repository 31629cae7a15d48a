"""Finds the lines that a parser needs from the start of a file that is followed from its end."""

from isolarm.toolkit.tables import extract_header_lines
from isolarm_plugins.parsers.report import extract_report_header
from isolarm_plugins.parsers.w3c import extract_fields_directive


def extract_header(head: bytes) -> bytes:
    """Return the column names in `head`, a file's first lines, or nothing if it has none."""
    return (
        extract_fields_directive(head) or extract_report_header(head) or extract_header_lines(head)
    )
