"""The optional protocols through which a sink's readers act on a group."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from isolarm.api.groups import ActionKind

ActionMode = Literal["link", "listener", "callback"]
"""A link to a confirmation page, or the buttons of a `ClickListener` or a `CallbackParser`."""


class Button(NamedTuple):
    action: ActionKind
    label: str
    token: str
    """Signed, for one use. At most 64 ASCII letters, digits and underscores."""


class ActionOffer(NamedTuple):
    """The actions to show in one message. It is empty for a resolved group."""

    buttons: Sequence[Button] = ()
    callback_url: str | None = None
    """In `callback` mode, where the service is to post a click."""
    link: str | None = None
    """In `link` mode, the URL of the confirmation page."""


class Click(NamedTuple):
    token: str
    user: str
    """Who clicked, according to the service."""
    is_shared: bool = False
    """Whether the connection also receives the clicks of other sinks of the same type."""
    is_tentative: bool = False
    """Whether the outcome is empty, and no refusal, if the token is not this sink's."""


ClickHandler = Callable[[Click], Awaitable[str]]
"""Verifies and applies a click, and returns the outcome as plain text for the user."""


@runtime_checkable
class ClickListener(Protocol):
    async def receive_clicks(self, handle_click: ClickHandler) -> None:
        """Pass clicks to `handle_click` until the connection ends. The core calls it again."""


@runtime_checkable
class CallbackParser(Protocol):
    """The class methods of a sink whose service posts clicks to the daemon's page."""

    def parse_callback(self, body: bytes) -> Click:
        """Return the click in a request's `body`, or raise `ValueError`."""

    def build_callback_response(self, outcome: str) -> Any:
        """Return the JSON-serialisable response that shows `outcome` to the user."""
