"""Spools and the length of the `--windows` file."""

from isolarm.store.row_editor import RowEditor


def convert_rows(rows: RowEditor) -> None:
    rows.rename("windows file/written", "offset")
    for spool in ("cluster/spool", "spool"):
        rows.rename(f"{spool}/letters", "messages")
        rows.rename(f"{spool}/latest", "last serials")
