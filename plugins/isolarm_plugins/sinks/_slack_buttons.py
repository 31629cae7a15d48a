"""Slack's buttons, and the Socket Mode connection on which their clicks arrive."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from isolarm.api import DeliveryError
from isolarm.api.actions import Button, Click, ClickHandler

if TYPE_CHECKING:
    import aiohttp

PING_INTERVAL = 30.0
MAX_QUEUED_CLICKS = 100
_ACTION_PREFIX = "isolarm_"


class _User(msgspec.Struct):
    id: str
    username: str = ""


class _Action(msgspec.Struct):
    action_id: str
    value: str = ""


class _BlockActions(msgspec.Struct):
    user: _User
    actions: list[_Action]
    response_url: str | None = None


class _Envelope(msgspec.Struct):
    type: str
    envelope_id: str | None = None
    payload: Any = None


def build_button_blocks(buttons: Sequence[Button]) -> list[dict[str, Any]]:
    elements = [
        {
            "type": "button",
            "text": {"type": "plain_text", "text": button.label, "emoji": False},
            "action_id": _ACTION_PREFIX + button.action,
            "value": button.token,
        }
        for button in buttons
    ]
    return [{"type": "actions", "elements": elements}] if elements else []


async def read_socket(
    session: "aiohttp.ClientSession",
    url: str,
    proxy: str | None,
    handle_click: ClickHandler,
    send_outcome: Callable[[str, str], Awaitable[None]],
) -> None:
    """Handle clicks until Slack asks for a reconnection. `send_outcome` takes a URL and a text."""
    import aiohttp

    # Slack needs an acknowledgement within 3 s, so the reader never waits for a busy engine.
    queue: asyncio.Queue[_BlockActions | None] = asyncio.Queue(MAX_QUEUED_CLICKS)

    async def apply_clicks() -> None:
        while payload := await queue.get():
            user = payload.user
            name = f"{user.username} ({user.id})" if user.username else user.id
            for action in payload.actions:
                if action.action_id.startswith(_ACTION_PREFIX):
                    # Slack sends each click to any one of an app's connections.
                    outcome = await handle_click(Click(action.value, name, is_shared=True))
                    if payload.response_url:
                        await send_outcome(payload.response_url, outcome)

    async def read_envelopes() -> str | None:
        """Return the error that ended the connection. It must not quote `url`, a credential."""
        try:
            async with session.ws_connect(url, proxy=proxy, heartbeat=PING_INTERVAL) as socket:
                async for frame in socket:
                    if frame.type != aiohttp.WSMsgType.TEXT:
                        continue
                    envelope = msgspec.json.decode(frame.data, type=_Envelope)
                    if envelope.type == "disconnect":
                        return None
                    if envelope.envelope_id:
                        await socket.send_json({"envelope_id": envelope.envelope_id})
                    if payload := _parse_block_actions(envelope):
                        await queue.put(payload)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            return type(error).__name__
        return "the connection was closed"

    async def read_until_closed() -> str | None:
        error = await read_envelopes()
        await queue.put(None)  # Acknowledged clicks are not sent again, so they are still applied.
        return error

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(apply_clicks())
        reader = tasks.create_task(read_until_closed())
    if error := reader.result():
        raise DeliveryError(f"Socket Mode failed: {error}")


def _parse_block_actions(envelope: _Envelope) -> _BlockActions | None:
    """Return None for any other event of the app."""
    try:
        is_interactive = envelope.type == "interactive"
        return msgspec.convert(envelope.payload, _BlockActions) if is_interactive else None
    except msgspec.ValidationError:
        return None
