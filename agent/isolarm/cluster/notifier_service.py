"""The notifier's role: one worker at a time sends alerts, serves the page and runs commands."""

import asyncio
import contextlib
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog
from msgspec.structs import replace
from nats.aio.msg import Msg

from isolarm.api import Alert, InputError
from isolarm.cluster.broker import BROKER_ERRORS, Broker, race_tasks
from isolarm.cluster.checkpoint import Checkpoint
from isolarm.cluster.client import ApiRequest, ApiResponse
from isolarm.cluster.lease import Lease
from isolarm.cluster.messages import AgentReport, AlertEvent, WorkerHeartbeat
from isolarm.cluster.notifier import Notifier
from isolarm.cluster.reader import StreamReader
from isolarm.cluster.spool import drain_spool
from isolarm.cluster.wire import DECODE_ERRORS, decode_message, encode_message, split_into_chunks
from isolarm.config.loading import Config
from isolarm.daemon.executor import EngineExecutor
from isolarm.daemon.heartbeat import Heartbeat
from isolarm.delivery.sink_worker import SinkWorker
from isolarm.engine.events import sort_charts
from isolarm.query.chat_actions import ChatActions
from isolarm.query.service import QueryService
from isolarm.web.backend import Backend
from isolarm.web.routing import ApiRouter
from isolarm.web.server import serve_page

EXPLAIN_TIMEOUT = 2.0
PAGE_RETRY_DELAY = 5.0
_TOO_LARGE = ApiResponse(
    413, b'{"error": "the response exceeds the servers\' max_payload: request fewer items"}'
)

_Result = TypeVar("_Result")
log = structlog.get_logger()


async def run_notifier(
    config: Config,
    broker: Broker,
    lease: Lease,
    checkpoint: Checkpoint,
    list_workers: Callable[[], Collection[str]],
) -> None:
    """Run until cancelled, on a thread of its own so that no alert waits for scoring."""
    state = await checkpoint.restore()
    for stale_directory in config.state_dir.glob("notifier-*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    directory = config.state_dir / f"notifier-{secrets.token_hex(4)}"
    directory.mkdir(0o700, parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        executor = stack.enter_context(contextlib.closing(EngineExecutor()))
        notifier = await executor.call(lambda: Notifier(config, directory, state, time.time()))
        try:
            service = NotifierService(config, notifier, executor, broker, lease, checkpoint)
            await service.run(directory, list_workers)
        finally:
            await executor.call(notifier.database.close)


class NotifierService:
    def __init__(
        self,
        config: Config,
        notifier: Notifier,
        executor: EngineExecutor,
        broker: Broker,
        lease: Lease,
        checkpoint: Checkpoint,
    ) -> None:
        self._config, self._notifier, self._executor = config, notifier, executor
        self._broker, self._lease, self._checkpoint = broker, lease, checkpoint
        self._lock = asyncio.Lock()
        self._queries = QueryService(notifier.alerts, notifier, time.time())
        self._heartbeat = Heartbeat(config.heartbeat, notifier.alerts, self._call)
        actions = ChatActions(self._queries, self._run_command, has_page=config.web is not None)
        self._sink_workers = {
            name: SinkWorker(
                name, spec, config.timezone, notifier.alerts.dispatcher, self._call, actions
            )
            for name, spec in config.sinks.items()
        }

    async def run(self, directory: Path, list_workers: Callable[[], Collection[str]]) -> None:
        async def tick_each_second() -> None:
            while True:
                await self._call(lambda: self._notifier.tick(list_workers(), time.time()), True)
                await self._heartbeat.record_tick()
                await asyncio.sleep(1)

        async def record_heartbeat(message: Msg) -> None:
            heartbeat = decode_message(message.data, AgentReport | WorkerHeartbeat)
            membership = self._notifier.membership
            await self._call(lambda: membership.record_heartbeat(heartbeat, time.time()))

        log.info("now the notifier", sinks=list(self._sink_workers))
        await race_tasks(
            *(worker.run() for worker in self._sink_workers.values()),
            tick_each_second(),
            self._heartbeat.run(),
            self._read_alerts(),
            self._broker.handle_messages(self._broker.subjects.reports, record_heartbeat),
            self._serve_api(directory),
        )

    async def _call(self, function: Callable[[], _Result], /, commit: bool = False) -> _Result:
        """Return only while the lease is valid, since a sink worker sends right afterwards."""
        async with self._lock:
            result = await self._executor.call(function)
            if commit:
                await self._save_checkpoint()
        await self._lease.wait_until_valid()
        return result

    async def _save_checkpoint(self) -> None:
        notifier, call = self._notifier, self._executor.call
        await call(partial(notifier.commit, self._checkpoint))
        await self._checkpoint.flush()
        await call(notifier.spool.release)
        for name in await call(partial(notifier.alerts.dispatcher.release, True, time.time())):
            self._sink_workers[name].wake()
        await self._checkpoint.compact_layers()

    async def _run_command(
        self, function: Callable[[], _Result], /, commit: bool = False
    ) -> _Result:
        """Publish a user's silence or verdict to every partition before confirming it."""
        result = await self._call(function, commit)
        if commit:
            await self._publish_spool()
        return result

    async def _publish_spool(self) -> None:
        await drain_spool(self._notifier.spool, self._broker, self._call, self._lease.is_valid)

    async def _read_alerts(self) -> None:
        broker, notifier = self._broker, self._notifier
        sequence = notifier.offsets.sequence
        reader = StreamReader(broker, broker.alerts_stream, broker.subjects.alerts, sequence)
        async with contextlib.aclosing(reader):
            while True:
                if messages := await reader.read():
                    events = await self._call(partial(notifier.extract_events, messages))
                    await self._explain_events(events)
                    await self._call(partial(notifier.receive, messages, events, time.time()), True)

    async def _explain_events(self, events: list[AlertEvent]) -> None:
        """Add the log evidence that only agents have. An absent agent's alerts go without it."""
        events_by_feed: dict[str, list[AlertEvent]] = defaultdict(list)
        for event in events:
            if event.alert.status == "firing" and not event.is_muting_update:
                events_by_feed[event.origin.feed].append(event)
        chunks = (chunk for group in events_by_feed.values() for chunk in split_into_chunks(group))
        await asyncio.gather(*map(self._request_explanations, chunks))

    async def _request_explanations(self, events: list[AlertEvent]) -> None:
        origin, client = events[0].origin, self._broker.client
        alerts = [replace(event.alert, labels=event.origin.labels, charts=[]) for event in events]
        subject = self._broker.subjects.get_explain_subject(origin.sender)
        with contextlib.suppress(*BROKER_ERRORS, *DECODE_ERRORS):
            reply = await client.request(
                subject, encode_message((origin.feed, alerts)), EXPLAIN_TIMEOUT
            )
            for event, explained in zip(
                events, decode_message(reply.data, list[Alert]), strict=False
            ):
                event.alert = replace(
                    explained,
                    labels=event.alert.labels,
                    charts=sort_charts(event.alert.charts, explained.causes),
                )

    async def _serve_api(self, directory: Path) -> None:
        await self._publish_spool()  # the previous notifier may have saved unpublished messages
        alerts, queries = self._notifier.alerts, self._queries
        backend = Backend(queries, self._run_command, await self._call(queries.get_status))

        async def report_page_error(problem: str | None) -> None:
            await self._call(lambda: alerts.report_health({"part": "page"}, problem, time.time()))

        while True:
            try:
                async with serve_page(directory, self._config.web, backend) as router:
                    await report_page_error(None)
                    await race_tasks(self._handle_commands(router), backend.refresh_forever())
            except InputError as error:
                # A previous notifier on this host may still hold the port; alerts must not wait.
                await report_page_error(str(error))
                async with serve_page(directory, None, backend) as router:
                    await race_tasks(self._handle_commands(router), asyncio.sleep(PAGE_RETRY_DELAY))

    async def _handle_commands(self, router: ApiRouter) -> None:
        async def handle_command(message: Msg) -> None:
            request = decode_message(message.data, ApiRequest)
            body = (request.body or "").encode()
            response = ApiResponse(*await router.dispatch(request.method, request.path, body))
            data = encode_message(response)
            is_too_large = len(data) > self._broker.client.max_payload
            await message.respond(encode_message(_TOO_LARGE) if is_too_large else data)

        await self._broker.handle_messages(self._broker.subjects.api, handle_command)
