"""The event loop's access to the queries that run on the engine's thread."""

import asyncio
import contextlib
import time

from isolarm.delivery.sink_worker import EngineCall
from isolarm.query.models import Status
from isolarm.query.service import QueryService

STATUS_TIMEOUT = 0.05
"""How long a request waits for a busy engine before it gets the cached status."""
REFRESH_INTERVAL = 15.0
UNRESPONSIVE_SECONDS = 120.0


class Backend:
    def __init__(self, queries: QueryService, call: EngineCall, status: Status) -> None:
        self.queries, self.call = queries, call
        self._status, self._refreshed_at = status, time.monotonic()
        self._refresh_task: asyncio.Task[None] | None = None

    @property
    def is_unresponsive(self) -> bool:
        return time.monotonic() - self._refreshed_at > UNRESPONSIVE_SECONDS

    async def get_status(self) -> Status:
        """Return at once even while the engine is busy; `as_of` gives the status's age."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._refresh_status(), STATUS_TIMEOUT)
        return self._status

    async def refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_INTERVAL)
            await self._refresh_status()

    async def _refresh_status(self) -> None:
        if self._refresh_task is None or self._refresh_task.done():
            self._refresh_task = asyncio.create_task(self._fetch_status())
        await asyncio.shield(self._refresh_task)

    async def _fetch_status(self) -> None:
        self._status = await self.call(self.queries.get_status)
        self._refreshed_at = time.monotonic()
