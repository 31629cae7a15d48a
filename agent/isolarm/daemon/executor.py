"""The event loop's handle on the engine's thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class EngineExecutor:
    """Runs calls one at a time, in order. Each caller waits, so the queue is bounded."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "engine")
        self._commit_callbacks: list[Callable[[bool], None]] = []
        self.commit_requested = asyncio.Event()

    async def call(self, function: Callable[[], Result], /, commit: bool = False) -> Result:
        """Run `function`. With `commit`, return only after the next transaction was attempted."""
        result = await asyncio.get_running_loop().run_in_executor(self._thread, function)
        if commit:
            attempted = asyncio.Event()
            self.after_commit(lambda _durable: attempted.set())
            await attempted.wait()
        return result

    def post(self, function: Callable[[], None]) -> None:
        """Queue `function` ahead of all later calls, without waiting for it."""
        asyncio.get_running_loop().run_in_executor(self._thread, function)

    def after_commit(self, callback: Callable[[bool], None]) -> None:
        """Request a transaction, and call `callback` with whether it succeeded."""
        self._commit_callbacks.append(callback)
        self.commit_requested.set()

    def pop_commit_callbacks(self) -> list[Callable[[bool], None]]:
        callbacks, self._commit_callbacks = self._commit_callbacks, []
        self.commit_requested.clear()
        return callbacks

    def close(self) -> None:
        self._thread.shutdown()
