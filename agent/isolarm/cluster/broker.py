"""The connection to NATS, and the cluster's streams and key-value buckets."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

import nats.errors
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import DiscardPolicy, Header, StreamConfig
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from isolarm.api import InputError
from isolarm.cluster.wire import DECODE_ERRORS
from isolarm.config.cluster import ClusterSettings

REQUEST_TIMEOUT = 3.0
RETRY_DELAY = 0.25
ALERT_RETENTION = 7 * 86400.0
LEASE_RETENTION = 300.0
BROKER_ERRORS = (nats.errors.Error, TimeoutError, OSError)

# JetStream's error codes.
_NO_MESSAGE, _NOT_CLUSTERED, _WRONG_REVISION = 10037, 10074, (10071, 10164)

_Result = TypeVar("_Result")
log = structlog.get_logger()


class DisconnectedError(Exception):
    """The server closed the connection permanently, as when it rejects the credentials."""


class Subjects:
    def __init__(self, settings: ClusterSettings) -> None:
        self._name, self._partition_count = settings.name, settings.partitions
        self.partitions = [
            self.get_windows_subject(index) for index in range(self._partition_count)
        ]
        self.alerts = f"{self._name}.alerts"
        self.reports = f"{self._name}.reports"
        self.api = f"{self._name}.api"

    def get_windows_subject(self, partition: int | str) -> str:
        """Include the partition count, so that no stream accepts an agent with another count."""
        return f"{self._name}.windows.{self._partition_count}.{partition}"

    def get_explain_subject(self, sender: str) -> str:
        return f"{self._name}.explain.{sender}"


class Broker:
    def __init__(self, settings: ClusterSettings) -> None:
        self.settings = settings
        self.subjects = Subjects(settings)
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=REQUEST_TIMEOUT)
        self.windows_stream = f"{settings.name}_windows"
        self.alerts_stream = f"{settings.name}_alerts"
        self.leases = Bucket(self, f"{settings.name}_leases")
        self.checkpoints = Bucket(self, f"{settings.name}_checkpoints")
        self.last_error = "no response"
        self._closed = asyncio.Event()

    async def connect(self, role: str, *, retry_forever: bool = True) -> None:
        """Connect as `role`. With `retry_forever`, retry until a server responds."""
        settings = self.settings

        async def record_error(error: Exception) -> None:
            # A server disconnects after rejecting a client, which must not mask the rejection.
            if not isinstance(error, BrokenPipeError | ConnectionResetError):
                self.last_error = describe_error(error)
            if retry_forever:
                log.warning("server connection error", error=describe_error(error))

        async def record_close() -> None:
            if self.client.is_closed:
                self._closed.set()

        await self.client.connect(
            list(settings.servers),
            name=f"isolarm {role}",
            error_cb=record_error,
            closed_cb=record_close,
            max_reconnect_attempts=-1 if retry_forever else 1,
            reconnect_time_wait=1 if retry_forever else 0,
            ping_interval=2,
            user=settings.user,
            password=settings.password.get_secret_value() if settings.password else None,
            token=settings.token.get_secret_value() if settings.token else None,
            user_credentials=settings.credentials_file,
            tls=settings.tls.create_context() if settings.tls else None,
        )
        self._closed.clear()

    async def aclose(self) -> None:
        if self.client.is_connected or self.client.is_reconnecting:
            with contextlib.suppress(*BROKER_ERRORS):
                await asyncio.wait_for(self.client.close(), 1)

    async def handle_messages(self, subject: str, handle: Callable[[Msg], Awaitable[None]]) -> None:
        """Call `handle` with each message on `subject`, one at a time, until cancelled."""
        subscription = await self.client.subscribe(subject)
        try:
            async for message in subscription.messages:
                try:
                    await handle(message)
                except (*BROKER_ERRORS, *DECODE_ERRORS) as error:
                    log.warning("failed to handle a message", error=describe_error(error))
        finally:
            with contextlib.suppress(*BROKER_ERRORS):
                await subscription.unsubscribe()

    async def watch_connection(self) -> None:
        await self._closed.wait()
        raise DisconnectedError(
            describe_error(self.client.last_error or nats.errors.ConnectionClosedError())
        )

    async def retry_request(self, action: Callable[[], Awaitable[_Result]]) -> _Result:
        """Retry `action` until it succeeds. It must be idempotent."""
        while True:
            try:
                if self.client.is_connected:
                    return await action()
            except BROKER_ERRORS as error:
                self.last_error = describe_error(error)
                log.warning("a request to the servers failed", error=self.last_error)
            await asyncio.sleep(RETRY_DELAY)

    async def create_streams(self) -> None:
        """Create the streams and buckets that are missing. Existing ones are not modified."""
        settings, wildcard = self.settings, self.subjects.get_windows_subject("*")
        configs = [
            StreamConfig(self.windows_stream, subjects=[wildcard], max_age=settings.keep),
            StreamConfig(
                self.alerts_stream, subjects=[self.subjects.alerts], max_age=ALERT_RETENTION
            ),
            self.leases.get_stream_config(LEASE_RETENTION),
            self.checkpoints.get_stream_config(None),
        ]
        existing = await asyncio.gather(*map(self._ensure_stream, configs))
        if (subject := "".join(existing[0].subjects or ())) != wildcard:
            partition_count = subject.removesuffix(".*").rpartition(".")[2]
            raise InputError(
                f"cluster.partitions is {settings.partitions}, but the cluster {settings.name} was "
                f"made with {partition_count}: use that number, or another cluster.name"
            )

    async def _ensure_stream(self, config: StreamConfig) -> StreamConfig:
        async def get_or_create_stream() -> StreamConfig:
            with contextlib.suppress(NotFoundError):
                return (await self.jetstream.stream_info(str(config.name))).config
            replicas = self.settings.replicas
            try:
                info = await self.jetstream.add_stream(config.evolve(num_replicas=replicas or 3))
            except APIError as error:
                if error.err_code != _NOT_CLUSTERED:
                    raise
                if replicas:
                    raise InputError(f"a single server cannot keep {replicas} replicas") from None
                info = await self.jetstream.add_stream(config.evolve(num_replicas=1))
            return info.config

        return await self.retry_request(get_or_create_stream)


class Entry(NamedTuple):
    value: bytes
    revision: int


class Bucket:
    """A key-value bucket whose requests are retried during an outage.

    It uses the bucket's stream directly. The client in nats-py reports a briefly unavailable stream
    as a missing key, and leaves a permanent tombstone for each deleted key.

    Every write is conditional. For each write that a stream has rejected, a restarted 2.9 server
    reapplies a recent one; unless it rejects that too, its sequences diverge from its peers'.
    """

    def __init__(self, broker: Broker, name: str) -> None:
        self._jetstream, self._retry_request = broker.jetstream, broker.retry_request
        self._stream, self._prefix = f"KV_{name}", f"$KV.{name}."

    def get_stream_config(self, max_age: float | None) -> StreamConfig:
        return StreamConfig(
            self._stream,
            subjects=[f"{self._prefix}>"],
            max_msgs_per_subject=1,
            max_age=max_age,
            discard=DiscardPolicy.NEW,
        )

    async def get(self, key: str) -> Entry:
        """Return the entry of `key`. A missing key has an empty value and revision 0."""

        async def read_entry() -> Entry:
            try:
                message = await self._jetstream.get_last_msg(self._stream, self._prefix + key)
            except NotFoundError as error:
                if error.err_code != _NO_MESSAGE:
                    raise
                return Entry(b"", 0)
            return Entry(message.data or b"", message.seq or 0)

        return await self._retry_request(read_entry)

    async def compare_and_set(self, key: str, value: bytes, revision: int) -> int | None:
        """Write `key` if it is at `revision`. Return the new revision, or None on a conflict."""

        async def write_entry() -> int | None:
            headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(revision)}
            try:
                ack = await self._jetstream.publish(self._prefix + key, value, headers=headers)
            except APIError as error:
                if error.err_code not in _WRONG_REVISION:
                    raise
                # An earlier attempt may have succeeded, and its response been lost.
                current = await self.get(key)
                if current.revision == revision:
                    raise
                return current.revision if current.value == value else None
            return ack.seq

        return await self._retry_request(write_entry)

    async def list_keys(self, pattern: str) -> list[str]:
        info = await self._retry_request(
            lambda: self._jetstream.stream_info(self._stream, self._prefix + pattern)
        )
        return [subject.removeprefix(self._prefix) for subject in info.state.subjects or ()]

    async def remove(self, key: str) -> None:
        # Not a purge of its subject, which a restarted 2.9 server replays on the whole bucket.
        async def delete_entry() -> None:
            if revision := (await self.get(key)).revision:
                await self._jetstream.delete_msg(self._stream, revision)

        await self._retry_request(delete_entry)


def describe_error(error: Exception) -> str:
    if isinstance(error, NoStreamResponseError):
        return "no stream responds: it has no leader, or no worker has this name and partitions"
    if isinstance(error, APIError):
        return error.description or "JetStream does not respond: is it enabled?"
    return str(error).removeprefix("nats: ") or "request timed out"


async def race_tasks(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run `coroutines` until the first returns or raises, and then cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await cancel_tasks(tasks)


async def cancel_tasks(tasks: list[asyncio.Task[Any]]) -> None:
    # Before Python 3.12, `wait_for` can swallow a cancellation, so it may take more than one.
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=REQUEST_TIMEOUT)
    await asyncio.gather(*tasks, return_exceptions=True)
