"""Runs a plugin's blocking calls in a thread, so that a hang cannot block the event loop."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

Result = TypeVar("Result")
_Job = tuple[Callable[[], Any], Future[Any]]

MAX_HUNG_THREADS = 5
_LIMIT_MESSAGE = f"{MAX_HUNG_THREADS} earlier calls still hang (max_hung_threads)"


class PluginThread:
    """One plugin's worker thread. Python cannot kill a thread, so a hung one is abandoned."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self._threads: list[Thread] = []

    async def call(self, function: Callable[[], Result], timeout: float | None = None) -> Result:
        """Run `function`. Raise TimeoutError after `timeout`, or at MAX_HUNG_THREADS."""
        future = self._submit(function)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), timeout)
        finally:
            if future.running():
                self.close()

    def call_sync(self, function: Callable[[], Result], timeout: float) -> Result:
        """Run `function` like `call`, blocking the calling thread."""
        future = self._submit(function)
        try:
            return future.result(timeout)
        finally:
            if not future.done():
                self.close()

    def close(self) -> None:
        """Stop the thread after its current call. A later call starts a new thread."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _submit(self, function: Callable[[], Result]) -> Future[Result]:
        """Queue `function`, starting a thread if there is none."""
        if self._jobs is None:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) >= MAX_HUNG_THREADS:
                raise TimeoutError(_LIMIT_MESSAGE)
            self._jobs = queue.SimpleQueue()
            thread = Thread(target=_run_jobs, args=(self._jobs,), name=self._name, daemon=True)
            self._threads.append(thread)
            thread.start()
        future: Future[Result] = Future()
        self._jobs.put((function, future))
        return future


def _run_jobs(jobs: queue.SimpleQueue[_Job | None]) -> None:
    for function, future in iter(jobs.get, None):
        if not future.set_running_or_notify_cancel():
            continue
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # a plugin's sys.exit() must not end the daemon
            future.set_exception(RuntimeError(repr(error)))
