"""Starts, reloads and stops the daemon's tasks, and drives its ticks and transactions."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog

from isolarm.api import InputError
from isolarm.config.document import ConfigError
from isolarm.config.loading import Config, load_config
from isolarm.daemon.config_watcher import watch_config
from isolarm.daemon.executor import EngineExecutor
from isolarm.daemon.heartbeat import Heartbeat
from isolarm.daemon.kernels import compile_kernels, load_cached_kernels
from isolarm.daemon.source_runner import SourceRunner
from isolarm.daemon.source_view import LocalSourceView
from isolarm.daemon.state import DaemonState
from isolarm.daemon.systemd import notify_reloading, notify_systemd, notify_watchdog
from isolarm.delivery.settings import SinkSpec
from isolarm.delivery.sink_worker import SinkWorker
from isolarm.engine.settings import SourceSpec
from isolarm.query.chat_actions import ChatActions
from isolarm.query.service import QueryService
from isolarm.util.jit import Kernel
from isolarm.web.backend import Backend
from isolarm.web.server import serve_web

TICK_PHASE = 0.3
"""Ticks are this many seconds after each whole second, which is when windows end."""
MIN_CLOCK_JUMP = 2.0
MIN_PAUSE_SECONDS = 3.0
"""A one-second sleep that lasts this long means that the process was paused."""
_ENGINE_KEYS = {"detect", "measure", "labels", "include", "exclude", "lateness", "max_series"}

_State = TypeVar("_State", bound=DaemonState)
_Job = Callable[[], Awaitable[object]]
log = structlog.get_logger()


class Service:
    def __init__(self, config_path: Path, state: DaemonState, executor: EngineExecutor) -> None:
        self._config_path, self._state, self._executor = config_path, state, executor
        self._runners: dict[str, SourceRunner] = {}
        self._sink_workers: dict[str, tuple[SinkSpec, SinkWorker, asyncio.Task[None]]] = {}
        self._reload_lock = asyncio.Lock()
        self._now = time.time()
        """The latest time up to which the clock has been checked for jumps and pauses."""
        self._tick_due = asyncio.Event()
        self._heartbeat = Heartbeat(None, state.alerts, executor.call)
        self._actions: ChatActions | None = None

    async def run(
        self,
        uncached: list[Kernel],
        stop: asyncio.Event,
        reload_requested: asyncio.Event,
        *jobs: _Job,
    ) -> None:
        """Compile `uncached`, then run until `stop` is set or any task, including `jobs`, ends."""
        state, config, call = self._state, self._state.config, self._executor.call
        queries = QueryService(state.alerts, LocalSourceView(state), state.started_at)
        backend = Backend(queries, call, await call(queries.get_status))
        if not config.cluster:  # In a cluster only the notifier receives clicks.
            self._actions = ChatActions(queries, call, has_page=config.web is not None)
        async with contextlib.AsyncExitStack() as stack:
            # The stack unwinds in reverse: input stops first, and transactions last.
            tasks = [_start_task(stack, self._commit_on_request)]
            stack.push_async_callback(self._stop_sink_workers, {})
            stack.push_async_callback(self._stop_runners, {})
            web_settings = None if config.cluster else config.web  # the notifier serves the page
            await stack.enter_async_context(serve_web(config.state_dir, web_settings, backend))
            if uncached:
                compilation = _start_task(stack, partial(compile_kernels, uncached))
                waited = compilation, _start_task(stack, stop.wait)
                await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
                await call(partial(state.record_downtime, state.started_at, time.time()))
                if stop.is_set():
                    return
                compilation.result()
            await self._start_plugins(config)
            await call(partial(state.crash_notice.record_start, time.time()), commit=True)
            jobs += (
                self._heartbeat.run,
                self._watch_clock,
                self._tick_each_second,
                backend.refresh_forever,
                partial(self._reload_on_request, reload_requested),
                partial(watch_config, self._config_path, lambda: state.config, reload_requested),
                stop.wait,
            )
            tasks += [_start_task(stack, job) for job in jobs]
            notify_systemd(ready=1, status=f"Watching {', '.join(config.sources) or 'nothing'}")
            log.info("ready", sources=list(config.sources), sinks=list(config.sinks))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            notify_systemd(stopping=1)
            done.pop().result()
            await call(state.crash_notice.record_shutdown)

    async def _start_plugins(self, config: Config) -> None:
        """Start the sinks and sources of `config` that are not running."""
        dispatcher = self._state.alerts.dispatcher
        # An agent's pings would hide the failure of the notifier, which sends its own.
        self._heartbeat.configure(None if config.cluster else config.heartbeat)
        for name, sink in config.sinks.items():
            if name not in self._sink_workers:
                worker = SinkWorker(
                    name, sink, config.timezone, dispatcher, self._executor.call, self._actions
                )
                self._sink_workers[name] = sink, worker, asyncio.create_task(worker.run())
        for name, source in config.sources.items():
            if name not in self._runners:
                runner = SourceRunner(name, source, self._state, self._executor)
                await runner.open()
                self._start_runner(runner)

    def _start_runner(self, runner: SourceRunner) -> None:
        self._runners[runner.name] = runner
        runner.start()

    async def _stop_runners(self, retained: dict[str, SourceSpec]) -> list[str]:
        """Stop the sources that `retained` lacks or changes, and return their names."""
        names = [
            name
            for name, runner in self._runners.items()
            if name not in retained
            or _get_plugin_settings(runner.spec) != _get_plugin_settings(retained[name])
        ]
        await asyncio.gather(*(self._runners.pop(name).stop() for name in names))
        return names

    async def _stop_sink_workers(self, retained: dict[str, SinkSpec]) -> None:
        workers = self._sink_workers
        names = [name for name, (spec, *_) in workers.items() if retained.get(name) != spec]
        tasks = [workers.pop(name)[2] for name in names]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch_clock(self) -> None:
        """Detect clock jumps and pauses. It never awaits the engine, whose ticks may be long."""
        self._now, monotonic_time = time.time(), time.monotonic()
        while True:
            await asyncio.sleep(1 - (time.time() - TICK_PHASE) % 1)
            previous, elapsed = self._now, time.monotonic() - monotonic_time
            self._now, monotonic_time = time.time(), time.monotonic()
            if abs(self._now - previous - elapsed) > MIN_CLOCK_JUMP or elapsed > MIN_PAUSE_SECONDS:
                log.warning("clock jump or process pause", seconds=round(self._now - previous))
                self._executor.post(partial(self._state.record_downtime, previous, self._now))
                self._tick_due.clear()  # sources must first deliver their buffered input
            else:
                self._tick_due.set()

    async def _tick_each_second(self) -> None:
        while await self._tick_due.wait():
            async with self._reload_lock:
                self._tick_due.clear()
                now, runners = self._now, self._runners.items()
                delivered_until = {
                    name: min(until, now)
                    for name, runner in runners
                    if (until := runner.get_delivered_until()) is not None
                }
                errors = {name: runner.error for name, runner in runners if runner.error}
                problem = await self._executor.call(
                    partial(self._tick_state, now, delivered_until, errors)
                )
            self._executor.commit_requested.set()
            notify_watchdog()
            await self._heartbeat.record_tick(problem)

    def _tick_state(
        self, now: float, delivered_until: dict[str, float], errors: dict[str, str]
    ) -> str | None:
        """Return why the engine is unhealthy after the tick, or None."""
        for name, error in errors.items():
            self._state.record_source_error(name, error, now)
        self._state.tick(now, delivered_until)
        return self._state.get_engine_problem()

    async def _commit_on_request(self) -> None:
        def commit_state() -> tuple[bool, list[str]]:
            durable = self._state.commit()
            return durable, self._state.alerts.dispatcher.release(durable, time.time())

        while await self._executor.commit_requested.wait():
            callbacks = self._executor.pop_commit_callbacks()
            durable, ready_sinks = await self._executor.call(commit_state)
            for callback in callbacks:
                asyncio.get_running_loop().call_soon(callback, durable)
            for name in self._sink_workers.keys() & ready_sinks:
                self._sink_workers[name][1].wake()

    async def _reload_on_request(self, requested: asyncio.Event) -> None:
        while await requested.wait():
            requested.clear()
            notify_reloading()
            problem = None
            try:
                await self._reload_config()
                log.info("config reloaded")
            except (ConfigError, InputError) as error:
                problem = f"the new config was refused, and the old one still runs: {error}"
                log.error("config refused", error=str(error))
            report_health = self._state.alerts.report_health
            report = partial(report_health, {"part": "config"}, problem, is_new_event=True)
            await self._executor.call(partial(report, time.time()), commit=True)
            notify_systemd(ready=1)

    async def _reload_config(self) -> None:
        state, executor = self._state, self._executor
        old, new = state.config, await asyncio.to_thread(load_config, self._config_path)
        for key in ("state_dir", "web", "cluster"):
            if getattr(new, key) != getattr(old, key):
                raise InputError(f"a change to {key} needs a restart")
        await compile_kernels(await asyncio.to_thread(load_cached_kernels, new))
        async with self._reload_lock:
            stopped_at = time.time()
            stopped = await self._stop_runners(new.sources)
            # Open ports before any state is dropped, so that a failed reload can be rolled back.
            runners: list[SourceRunner] = []
            try:
                for name in new.sources.keys() - self._runners.keys():
                    runners.append(SourceRunner(name, new.sources[name], state, executor))
                    await runners[-1].open()
                await executor.call(partial(state.reconfigure, new))
            except InputError:
                await asyncio.gather(*(runner.stop() for runner in runners))
                # These open when they start, and retry if that fails.
                runners = [
                    SourceRunner(name, old.sources[name], state, executor) for name in stopped
                ]
                raise
            finally:
                for name in stopped:
                    executor.post(partial(state.record_downtime, stopped_at, time.time(), name))
                for runner in runners:
                    self._start_runner(runner)
            await self._stop_sink_workers(new.sinks if new.timezone == old.timezone else {})
            await self._start_plugins(new)


def _get_plugin_settings(spec: SourceSpec) -> object:
    """Return the settings whose change restarts a source: all but those of the engine."""
    return spec.plugin, {key: value for key, value in spec.options if key not in _ENGINE_KEYS}


def _start_task(stack: contextlib.AsyncExitStack, job: _Job) -> asyncio.Task[object]:
    task: asyncio.Task[object] = asyncio.ensure_future(job())
    stack.callback(task.cancel)
    return task


async def run_daemon(
    config_path: Path,
    config: Config,
    windows_path: Path | None,
    state_type: type[_State],
    *extra_jobs: Callable[[_State, EngineExecutor], Awaitable[None]],
) -> None:
    """Run the daemon, and `extra_jobs` beside it, until SIGTERM or SIGINT."""
    stop, reload_requested = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGHUP, reload_requested.set)
    uncached = await asyncio.to_thread(load_cached_kernels, config)
    with contextlib.closing(EngineExecutor()) as executor:
        state = await executor.call(lambda: state_type(config, windows_path, time.time()))
        try:
            jobs = [partial(job, state, executor) for job in extra_jobs]
            await Service(config_path, state, executor).run(uncached, stop, reload_requested, *jobs)
        finally:
            await executor.call(lambda: state.close(time.time()))
    log.info("stopped")
