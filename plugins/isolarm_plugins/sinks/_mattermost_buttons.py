"""Mattermost's interactive buttons, whose clicks its server posts to the daemon's page."""

from typing import Any

import msgspec

from isolarm.api.actions import ActionOffer, Click


class _Context(msgspec.Struct):
    token: str


class _Callback(msgspec.Struct):
    user_id: str
    context: _Context
    user_name: str = ""


def build_attachments(offer: ActionOffer) -> dict[str, Any]:
    """Mattermost does not sign callbacks, but hides `context` from users, so it holds the token."""
    actions = [
        {
            "id": button.action.replace("_", ""),  # The id is part of a route: only alphanumerics.
            "name": button.label,
            "integration": {"url": offer.callback_url, "context": {"token": button.token}},
        }
        for button in offer.buttons
    ]
    return {"attachments": [{"actions": actions}]} if actions else {}


def parse_click(body: bytes) -> Click:
    try:
        callback = msgspec.json.decode(body, type=_Callback)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    return Click(callback.context.token, callback.user_name or callback.user_id)
