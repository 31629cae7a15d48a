"""A sink implements one service's protocol. The core handles queues, retries and rate limits."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from datetime import UTC, tzinfo
from typing import Any, ClassVar, Literal

from isolarm.api.actions import ActionMode, ActionOffer
from isolarm.api.alerts import Alert
from isolarm.api.groups import Group
from isolarm.api.plugins import Plugin

GroupMode = Literal["immediate", "throttled"]
GroupEvent = Literal["opened", "updated", "escalated", "reminder", "reopened", "resolved"]


class DeliveryError(Exception):
    """A failed send. `retry` is False for a permanent error; `after` is a delay in seconds."""

    def __init__(self, message: str, *, retry: bool = True, after: float | None = None) -> None:
        super().__init__(message)
        self.retry = retry
        self.after = after


class GroupUpdate(list[Alert]):
    """The latest alert of each of a group's incidents that were routed to a sink, changed first."""

    def __init__(
        self,
        alerts: Iterable[Alert],
        group: Group,
        event: GroupEvent,
        mentions: Sequence[str] = (),
        *,
        has_new_critical: bool = False,
    ) -> None:
        super().__init__(alerts)
        self.group = group
        self.event = event
        """What has changed for the group as a whole, since the sink's last update."""
        self.mentions = mentions
        """The mentions that this update should notify."""
        self.has_new_critical = has_new_critical
        """Whether an incident has become critical or has joined as critical."""
        self.offer = ActionOffer()
        """The buttons or the link for the sink's action mode. The core sets it before a send."""

    @property
    def needs_notification(self) -> bool:
        """False if editing the group's first message is sufficient."""
        return self.event != "updated" or self.has_new_critical or bool(self.mentions)


class Sink(Plugin, ABC):
    """Only `send` is required. It and `close` may be synchronous or async."""

    grouped: ClassVar[bool] = False
    """Whether `send` gets all pending alerts in one call, instead of one alert per call."""
    pages: ClassVar[bool] = False
    """Whether alerts page someone, so that a backlog of resolved incidents becomes one digest."""
    resend_every: ClassVar[float | None] = None
    """The interval in seconds for resending firing alerts, for a service that expires them."""
    pace: float = 0.0
    """The delay in seconds after a send. It is read each time, so it can track rate limits."""
    zone: tzinfo = UTC
    """The time zone for displaying times. The core sets it."""
    last_response: str = ""
    """The service's last response, which `isolarm test-alert` prints."""
    retry_state: dict[str, list[str]]
    """What a partly failed send has delivered. The core sets it, and stores it after each send."""

    @classmethod
    def get_group_mode(cls, options: Any) -> GroupMode | None:
        """Return a mode to receive each group as a `GroupUpdate`, with one receipt for the group.

        `immediate` is for a service that can edit, thread or deduplicate messages. `throttled` is
        for one where each update is a new message.
        """
        return None

    @classmethod
    def get_action_mode(cls, options: Any) -> ActionMode | None:
        """Return how readers act on a `GroupUpdate`; see `isolarm.api.actions`."""
        return None

    @abstractmethod
    def send(self, alerts: Sequence[Alert], receipt: Any) -> Any | Awaitable[Any]:
        """Deliver one message, and return serialisable data to receive as `receipt` in follow-ups.

        Every exception except a DeliveryError with `retry=False` causes a retry.
        """

    def payload(self, alerts: Sequence[Alert]) -> Any:
        """Return what `send` would send, as text or JSON-serialisable data. Dry runs print it."""
        return alerts

    def close(self) -> Awaitable[None] | None:
        """Release connections."""
        return None
