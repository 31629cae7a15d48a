"""Keeps a sink's connection for button clicks open, reconnecting with backoff."""

import asyncio
import time
from functools import partial
from typing import Protocol

import structlog

from isolarm.api import DeliveryError, Group
from isolarm.api.actions import ActionOffer, Click, ClickListener
from isolarm.delivery.sender import Sender
from isolarm.util.backoff import compute_backoff

STABLE_SECONDS = 60.0
"""A connection that lasts this long resets the backoff."""
REFUSED_RETRY_SECONDS = 300.0
"""The delay after a permanent error, such as a revoked token."""


class ActionBackend(Protocol):
    def create_offer(self, sink: str, group: Group) -> ActionOffer:
        """Only the engine's thread may call this."""

    async def handle_click(self, sink: str, click: Click) -> str: ...


async def receive_clicks(name: str, sender: Sender, backend: ActionBackend) -> None:
    """Pass the clicks of the sink `name` to `backend`, until cancelled."""
    retry_index = 0
    while True:
        started, min_delay = time.monotonic(), 0.0
        try:
            listener = sender.sink
            if not isinstance(listener, ClickListener):
                raise DeliveryError("the sink has no method receive_clicks", retry=False)
            await listener.receive_clicks(partial(backend.handle_click, name))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if isinstance(error, DeliveryError):
                reason = str(error)
                min_delay = (error.after or 0.0) if error.retry else REFUSED_RETRY_SECONDS
            log = structlog.get_logger()
            log.warning("cannot receive clicks", sink=name, error=sender.sanitize(reason))
        if time.monotonic() - started >= STABLE_SECONDS:
            retry_index = 0
        delay = compute_backoff(retry_index, initial=0.25)
        await asyncio.sleep(max(delay, min(min_delay, REFUSED_RETRY_SECONDS)))
        retry_index += 1
