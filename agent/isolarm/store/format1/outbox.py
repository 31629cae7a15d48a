"""The outbox of each sink."""

from typing import Any

from isolarm.store.format1.alerts import convert_alert, convert_incident
from isolarm.store.row_editor import RowEditor, rename_fields


def convert_rows(rows: RowEditor) -> None:
    queues, sink_state = "delivery/sinks/*/lanes", "delivery/sinks/*/progress"
    rows.rename(queues, "queues")
    rows.convert(f"{queues}/*", _convert_queue)
    rows.rename(sink_state, "sink state")
    rows.rename_fields(sink_state, sent="sent_count", dropped="dropped_counts")
    rows.convert(sink_state, _convert_digests)
    rows.convert(sink_state, lambda state: state | {"retry_state": {}})
    rows.rename_fields(sink_state, failures="failure_count", digests="open_digests")


def _convert_digests(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"digests": [(time, convert_alert(alert)) for time, alert in state["digests"]]}


def _convert_queue(queue: dict[str, Any]) -> dict[str, Any]:
    queue["entries"] = [
        rename_fields(convert_incident(entry), held="awaits_commit") for entry in queue["entries"]
    ]
    queue["last"] = queue["last"] and convert_alert(queue["last"])
    queue["group_id"] = None
    return rename_fields(queue, heard="is_open_at_sink", last="resend_alert", tries="attempt_count")
