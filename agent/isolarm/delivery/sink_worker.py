"""Sends the alerts in one sink's outbox, one batch at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from typing import Protocol, TypeVar

import structlog

from isolarm.api import DeliveryError
from isolarm.api.sinks import GroupUpdate
from isolarm.delivery.click_receiver import ActionBackend, receive_clicks
from isolarm.delivery.dispatcher import Dispatcher
from isolarm.delivery.outbox import SendBatch
from isolarm.delivery.sender import Sender
from isolarm.delivery.settings import SinkSpec

SHUTDOWN_TIMEOUT = 2.0
"""How long a send in progress may continue after the worker is cancelled."""

_Result = TypeVar("_Result")


class EngineCall(Protocol):
    """Runs `function` on the engine thread. With `commit`, also waits for the next transaction."""

    def __call__(
        self, function: Callable[[], _Result], /, commit: bool = False
    ) -> Awaitable[_Result]: ...


class SinkWorker:
    def __init__(
        self,
        name: str,
        spec: SinkSpec,
        zone: tzinfo,
        dispatcher: Dispatcher,
        call: EngineCall,
        actions: ActionBackend | None = None,
    ) -> None:
        self.name = name
        self._dispatcher = dispatcher
        self._call = call
        self._actions = actions
        self._receives_clicks = spec.plugin.get_action_mode(spec.options) == "listener"
        self._sender = Sender(name, spec, zone)
        self._wakeup = asyncio.Event()
        self._log = structlog.get_logger().bind(sink=name)

    def wake(self) -> None:
        self._wakeup.set()

    async def run(self) -> None:
        """Deliver batches until cancelled, and meanwhile receive the clicks on their buttons."""
        receivers = []
        if self._actions and self._receives_clicks:
            receiver = receive_clicks(self.name, self._sender, self._actions)
            receivers.append(asyncio.create_task(receiver))
        try:
            get_retry_state = partial(self._dispatcher.get_retry_state, self.name)
            self._sender.retry_state |= await self._call(get_retry_state)
            while True:
                self._wakeup.clear()
                batch = await self._call(self._pop_batch)
                if batch is None:
                    await self._wakeup.wait()
                    continue
                delivery = asyncio.create_task(self._deliver(batch))
                try:
                    await asyncio.shield(delivery)
                except asyncio.CancelledError:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(delivery, SHUTDOWN_TIMEOUT)
                    raise
                await asyncio.sleep(self._sender.pace)
        finally:
            for task in receivers:
                task.cancel()
                await asyncio.wait([task], timeout=SHUTDOWN_TIMEOUT)
            await self._sender.close()

    def _pop_batch(self) -> SendBatch | None:
        batch = self._dispatcher.pop_batch(self.name, time.time())
        if batch and self._actions and isinstance(batch.alerts, GroupUpdate):
            batch.alerts.offer = self._actions.create_offer(self.name, batch.alerts.group)
        return batch

    async def _deliver(self, batch: SendBatch) -> None:
        try:
            receipt = await self._sender.send(batch.alerts, batch.receipt)
        except DeliveryError as error:
            self._log.warning("delivery failed", error=str(error), will_retry=error.retry)
            record = partial(self._dispatcher.record_failure, self.name, batch, error, time.time())
        else:
            try:
                receipt = self._sender.validate_receipt(receipt)
            except ValueError as error:
                # The message was sent, so a retry would only duplicate it.
                self._log.warning("invalid receipt discarded", reason=str(error))
                receipt = None
            record = partial(self._dispatcher.record_success, self.name, batch, receipt)
        retry_state = self._sender.retry_state.copy()

        def record_result() -> None:
            self._dispatcher.save_retry_state(self.name, retry_state)
            record()

        await self._call(record_result, commit=True)
