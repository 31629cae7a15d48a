"""Pings a dead man's switch, each time only after a new tick that found the engine healthy."""

import asyncio
import time
from functools import partial

import aiohttp
import structlog
from yarl import URL

from isolarm.alerting.manager import AlertManager
from isolarm.api import DeliveryError
from isolarm.config.heartbeat import HeartbeatSettings
from isolarm.delivery.sink_worker import EngineCall
from isolarm.util.backoff import compute_backoff
from isolarm.util.tls import create_tls_context

PING_TIMEOUT = 10.0
FAILURES_BEFORE_ALERT = 5

log = structlog.get_logger()


class Heartbeat:
    def __init__(
        self, settings: HeartbeatSettings | None, alerts: AlertManager, call: EngineCall
    ) -> None:
        self._settings, self._alerts, self._call = settings, alerts, call
        self._ticked = asyncio.Event()
        self._problem: str | None = None
        self._due_at = 0.0
        self._failure_count = 0

    def configure(self, settings: HeartbeatSettings | None) -> None:
        if settings != self._settings:
            self._settings, self._due_at, self._failure_count = settings, 0.0, 0

    async def record_tick(self, problem: str | None = None) -> None:
        """Record a completed tick. `problem` is why the engine is unhealthy, if it is."""
        if self._settings and time.monotonic() >= self._due_at:
            problem = problem or await self._call(self._check_sinks)
            if problem and problem != self._problem:
                log.warning("heartbeat suspended", reason=problem)
            self._problem = problem
        self._ticked.set()

    async def run(self) -> None:
        while await self._ticked.wait():
            self._ticked.clear()
            settings, started = self._settings, time.monotonic()
            if started < self._due_at or (settings and self._problem):
                continue
            error = await _send_ping(settings) if settings else None
            self._failure_count = self._failure_count + 1 if error else 0
            delay = settings.interval if settings else float("inf")
            if error:
                log.warning("heartbeat failed", error=error)
                delay = compute_backoff(self._failure_count - 1, maximum=min(delay, 60.0))
            if settings == self._settings:
                self._due_at = started + delay
            if not error or self._failure_count >= FAILURES_BEFORE_ALERT:
                problem = error and f"the heartbeat cannot be sent: {error}"
                report = partial(self._alerts.report_health, {"part": "heartbeat url"}, problem)
                await self._call(partial(report, time.time()))

    def _check_sinks(self) -> str | None:
        """If every sink fails, only the dead man's switch can still notify anyone."""
        dispatcher, now = self._alerts.dispatcher, time.time()
        names = list(self._alerts.sinks)
        if names and all(dispatcher.is_failing(name, now) for name in names):
            return "every sink is failing"
        return None


async def _send_ping(settings: HeartbeatSettings) -> str | None:
    """Return the error, if any. It never contains the URL, which is a secret."""
    url, proxy, ca_file = settings.url.get_secret_value(), settings.proxy, settings.ca_file
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PING_TIMEOUT)) as session,
            session.get(
                URL(url, encoded=url.isascii()),
                ssl=create_tls_context(ca_file, error_type=DeliveryError) if ca_file else True,
                proxy=proxy.get_secret_value() if proxy else None,
                allow_redirects=False,
            ) as response,
        ):
            return None if response.status // 100 == 2 else f"HTTP {response.status}"
    except DeliveryError as error:
        return str(error)
    except aiohttp.ClientConnectorError as error:
        return f"cannot connect to {error.host}: {error.os_error}"
    except TimeoutError:
        return f"timed out after {PING_TIMEOUT:g}s"
    except (aiohttp.ClientError, ValueError) as error:
        return type(error).__name__
