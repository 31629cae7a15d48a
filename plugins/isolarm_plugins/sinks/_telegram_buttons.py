"""Telegram's inline keyboards, and the long polling through which their clicks arrive."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import msgspec

from isolarm.api.actions import Button, Click, ClickHandler
from isolarm.util.formatting import truncate_text
from isolarm_plugins.sinks._http import Response

POLL_SECONDS = 25
REQUEST_TIMEOUT = POLL_SECONDS + 15
UPDATES_PER_POLL = 3
"""Each update quotes its whole message, and the response must fit in `MAX_RESPONSE_BYTES`."""
MAX_ANSWER_LENGTH = 200
BUTTONS_PER_ROW = 2


class Peer(msgspec.Struct):
    """A user or a chat."""

    id: int
    username: str = ""
    first_name: str = ""


class _Message(msgspec.Struct):
    chat: Peer


class _Query(msgspec.Struct):
    id: str
    user: Peer = msgspec.field(name="from")
    data: str = ""
    message: _Message | None = None


class _Update(msgspec.Struct):
    update_id: int
    callback_query: _Query | None = None


class BotSink(Protocol):
    async def call_api(self, method: str, body: Any) -> Response: ...

    def allows_click(self, chat: Peer, user: Peer) -> bool: ...


def build_keyboard(buttons: Sequence[Button]) -> dict[str, Any]:
    """Return the `reply_markup` field, if there are `buttons`. An edit without it removes them."""
    keys = [{"text": button.label, "callback_data": button.token} for button in buttons]
    rows = [keys[index : index + BUTTONS_PER_ROW] for index in range(0, len(keys), BUTTONS_PER_ROW)]
    return {"reply_markup": {"inline_keyboard": rows}} if rows else {}


class Poller:
    """Polls for all the sinks of one bot, because Telegram allows a bot one poller."""

    def __init__(self) -> None:
        self._handlers: dict[BotSink, ClickHandler] = {}
        self._lock = asyncio.Lock()

    async def receive_clicks(self, sink: BotSink, handle_click: ClickHandler) -> None:
        self._handlers[sink] = handle_click
        try:
            async with self._lock:
                await self._poll_updates(sink)
        finally:
            del self._handlers[sink]

    async def _poll_updates(self, sink: BotSink) -> None:
        offset: dict[str, int] = {}
        while True:
            request = {
                "timeout": POLL_SECONDS,
                "limit": UPDATES_PER_POLL,
                "allowed_updates": ["callback_query"],
                **offset,
            }
            async with asyncio.timeout(REQUEST_TIMEOUT):
                response = await sink.call_api("getUpdates", request)
            body = response.json
            if not body.get("ok"):
                # 409 means a second poller, such as the previous notifier, and may pass.
                retry = True if response.status == 409 else None
                after = body.get("parameters", {}).get("retry_after")
                raise response.to_error(retry=retry, after=after)
            # Ids restart at random after a week without updates, so an offset is sent only once.
            offset = {}
            for update in msgspec.convert(body["result"], list[_Update]):
                offset = {"offset": update.update_id + 1}
                if query := update.callback_query:
                    await self._answer_query(sink, query)

    async def _answer_query(self, sink: BotSink, query: _Query) -> None:
        user, message = query.user, query.message
        outcome = "Refused: this user or chat may not act on alerts."
        handlers = [
            handler
            for item, handler in self._handlers.items()
            if message and item.allows_click(message.chat, user)
        ]
        # The id comes first: the name is the user's own text, and may be truncated.
        name = f"{user.id} {user.username or user.first_name}"
        # Each sink verifies only its own tokens, since each has its own `allowed_users`.
        for index, handler in enumerate(handlers, 1):
            click = Click(query.data, name, is_tentative=index < len(handlers))
            if outcome := await handler(click):
                break
        answer = {"callback_query_id": query.id, "text": truncate_text(outcome, MAX_ANSWER_LENGTH)}
        async with asyncio.timeout(REQUEST_TIMEOUT):
            await sink.call_api("answerCallbackQuery", answer)


_pollers: WeakValueDictionary[str, Poller] = WeakValueDictionary()


def get_poller(token: str) -> Poller:
    return _pollers.setdefault(token, Poller())
