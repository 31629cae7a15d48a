"""The reasons for which an incident sends no alert."""

from enum import StrEnum
from typing import NamedTuple


class SuppressionReason(StrEnum):
    """The values are the keys of `unannounced` in the API and the `reason` label in /metrics."""

    FEEDBACK = "feedback"
    SILENCE = "silence"
    MAINTENANCE = "maintenance"
    INHIBITED = "inhibited"
    UNROUTED = "unrouted"
    HISTORY = "history"
    ENDED_WHILE_SILENCED = "quiet"
    SINK_REMOVED = "sink removed"


_TEMPLATES = {
    SuppressionReason.SILENCE: "silence {}",
    SuppressionReason.INHIBITED: "inhibited by incident {}",
    SuppressionReason.UNROUTED: "no route",
    SuppressionReason.HISTORY: "found in history",
}


class Suppression(NamedTuple):
    reason: SuppressionReason
    cause_id: str | None = None
    """The id of the silence, or of the inhibiting incident."""

    def __str__(self) -> str:
        return _TEMPLATES.get(self.reason, self.reason.value).format(self.cause_id)

    @property
    def is_requested(self) -> bool:
        """Whether a user asked for it. An unrouted incident may still be watched on the page."""
        return self.reason not in (SuppressionReason.UNROUTED, SuppressionReason.HISTORY)
