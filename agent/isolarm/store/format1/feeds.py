"""The feeds of a cluster's partitions."""

from isolarm.store.row_editor import RowEditor


def convert_rows(rows: RowEditor) -> None:
    rows.convert("feeds/*/head", lambda feed: feed | {"is_removed": False})
