"""The state of log metric extraction."""

import ast
from typing import Any

import msgspec
import numpy as np

from isolarm.store.row_editor import RowEditor

_LOGS = "sources/*/timeline/logs"
_MINER_FIELDS = ("last_serial", "next_eviction", "eviction_interval", "usage")
_WEEK = 604800.0


def convert_rows(rows: RowEditor) -> None:
    rows.convert(f"{_LOGS}/miner/usage", lambda row: dict(zip(_MINER_FIELDS, row, strict=True)))
    rows.convert(f"{_LOGS}/novelty", _convert_novelty)
    rows.rename(f"{_LOGS}/novelty", "failures")
    rows.convert(f"{_LOGS}/evidence", _add_record_fields)
    for key in ("evidence", "shares"):
        rows.convert(f"{_LOGS}/{key}", lambda pairs: {_to_tuples(k): v for k, v in pairs})
    rows.rename(f"{_LOGS}/shares", "error counts")
    # These rows were keyed by repr(labels), and repeated the labels as their first item.
    for scope in (f"{_LOGS}/streams/*", f"{_LOGS}/rewordings/*"):
        rows.rename(scope, lambda key: msgspec.json.encode(ast.literal_eval(key)).decode())
    rows.convert(f"{_LOGS}/streams/*", lambda row: _convert_rates(row[1]))
    rows.convert(
        f"{_LOGS}/rewordings/*", lambda row: {"last_candidate_window": row[1], "successors": row[2]}
    )
    rows.rename(f"{_LOGS}/rewordings", "successors")


def _convert_novelty(row: list[Any]) -> dict[str, Any]:
    """Keep the source's age. New failures that were routine become its baseline score."""
    started_at, line_count, _, _, episode_starts, episode_alerts = row
    scores = np.zeros((2, 4))
    if episode_starts and not episode_alerts:
        scores[:, 0] = episode_starts[-1]
        scores[:, 3] = sum(min(abs(start - started_at), _WEEK) for start in episode_starts)
    started_at = float(started_at) if line_count else None
    return {"started_at": started_at, "scores": scores, "templates": np.zeros((0, 11))}


def _convert_rates(table: Any) -> Any:
    """Add the row for 5xx responses, and the columns for clean failure baselines."""
    table = np.insert(np.pad(table, ((0, 0), (0, 5))), 1, 0, axis=0)
    table[1, :2] = -2, 1
    # The recent mean starts at the baseline, and any burst at the last window.
    table[:, 12], table[:, 14] = table[:, 7], table[:, 3]
    return table


def _add_record_fields(pairs: list[Any]) -> list[Any]:
    """Give each sampled record an unknown exception and status."""
    return [
        [key, [count, [[*record, None, 0] for record in records]]]
        for key, (count, records) in pairs
    ]


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
