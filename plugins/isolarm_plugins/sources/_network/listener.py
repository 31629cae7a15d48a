"""The base class of the listening sources: binds sockets, and accepts connections within limits."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import socket
import ssl
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Coroutine
from typing import Annotated, Any, cast

from pydantic import ByteSize, Field

from isolarm.api import Batch, ConfigPath, Duration, InputError, Options, Source
from isolarm.util.tls import create_tls_context
from isolarm_plugins.sources._network.addresses import Address, Networks, UnixAccess, bind_socket
from isolarm_plugins.sources._network.receive_buffer import SHARED_ORIGIN, ReceiveBuffer
from isolarm_plugins.sources._positions import decode_position

DRAIN_TIMEOUT_SECONDS = 1.5
"""How long senders have to finish when the source closes."""
HANDSHAKE_TIMEOUT_SECONDS = 10.0
_STATELESS_FORMATS = {"access", "graphite", "influx", "statsd", "syslog"}
"""Formats in which no line depends on an earlier one, so that senders can share a parser."""

Size = Annotated[ByteSize, Field(gt=0)]


class Tls(Options):
    cert: ConfigPath
    """The server's certificate chain, as PEM."""
    key: ConfigPath | None = None
    """Its private key, unless that is in `cert`."""
    client_ca: ConfigPath | None = None
    """Accept only senders with a certificate signed by one of these authorities."""

    def create_context(self) -> ssl.SSLContext:
        files = self.client_ca, self.cert, self.key
        return create_tls_context(*files, is_server=True, error_type=InputError)


class Connection(asyncio.Protocol):
    """Tracks one sender's activity. Subclasses must call `super()` in each of these methods."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.last_receive_time = time.monotonic()
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.last_receive_time = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class Listener(Source):
    class Options(Source.Options):
        listen: tuple[Address, ...]
        allow: Networks = ()
        """The only addresses and networks that may send."""
        tls: Tls | None = None
        """Require TLS on TCP."""
        unix_access: UnixAccess = "group"
        """Who may write to a Unix socket: the daemon's `user`, its `group` too, or `all`."""
        max_connections: int = Field(512, gt=0)
        """The maximum number of open connections."""
        max_idle: Duration = Field(3600.0, gt=0)
        """How long an idle connection stays open."""
        max_buffer: Size = ByteSize(16 << 20)
        """How much input is buffered for the daemon before back-pressure is applied."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.buffer = ReceiveBuffer(options.max_buffer)
        self._exit_stack = contextlib.AsyncExitStack()
        self._accept_tasks: set[asyncio.Task[None]] = set()
        self._connection_tasks: set[asyncio.Task[None]] = set()
        self._sender_ids = itertools.count(1)
        parser = getattr(options, "format", None)
        self._shares_origin = (parser.name if parser else self.default_format) in _STATELESS_FORMATS

    @abstractmethod
    def create_connection(self) -> Connection:
        """Create the protocol object for one accepted connection."""

    @abstractmethod
    async def prepare(self, sockets: list[socket.socket], stack: contextlib.AsyncExitStack) -> None:
        """Prepare for connections, and read the datagram `sockets` until `stack` is closed."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until the data that has already been sent is in `buffer`."""

    def allocate_origin(self) -> str:
        """Return an origin for one connection or request. End it, unless it is `SHARED_ORIGIN`."""
        return SHARED_ORIGIN if self._shares_origin else f"sender {next(self._sender_ids)}"

    async def open(self) -> None:
        options = self.options
        self.buffer = ReceiveBuffer(options.max_buffer)
        tls = options.tls.create_context() if options.tls else None
        async with contextlib.AsyncExitStack() as stack:
            sockets = [
                bind_socket(address, kind, options.unix_access, stack)
                for address in options.listen
                # With TLS, an address without a scheme must not also open unencrypted UDP.
                for kind in (address.types[-1:] if tls else address.types)
            ]
            await self.prepare([sock for sock in sockets if sock.type == socket.SOCK_DGRAM], stack)
            for sock in sockets:
                if sock.type == socket.SOCK_STREAM:
                    sock_tls = None if sock.family == socket.AF_UNIX else tls
                    _spawn_task(self._accept_tasks, self._accept_connections(sock, sock_tls))
            self._exit_stack = stack.pop_all()

    async def read(self, position: Any) -> AsyncIterator[Batch]:
        """The position lists the open origins, so that they can be ended after a restart."""
        try:
            # The shared origin continues, because its parser holds the levels of StatsD's gauges.
            origins = decode_position(position, list[str]) or ()
            yield Batch(position=[], ended=[name for name in origins if name != SHARED_ORIGIN])
            async for batch in self.buffer.iter_batches():
                yield batch
        finally:
            if unread_count := self.buffer.count_unread():
                addresses = ", ".join(map(str, self.options.listen))
                message = "stopped with %d lines or samples unread from %s"
                logging.getLogger(__name__).warning(message, unread_count, addresses)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                await self.drain()
        tasks = self._accept_tasks | self._connection_tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._exit_stack.aclose()
        self.buffer.close()

    async def _accept_connections(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Replaces asyncio's server, which would do the TLS handshake before checking any limit."""
        while True:
            try:
                client, peer = await asyncio.get_running_loop().sock_accept(sock)
            except OSError:  # such as EMFILE; the connection stays in the kernel's backlog
                await asyncio.sleep(0.1)
                continue
            is_allowed = sock.family == socket.AF_UNIX or self._is_allowed(peer[0])
            if is_allowed and await self._has_capacity():
                _spawn_task(self._connection_tasks, self._serve_connection(client, tls))
            else:
                self.buffer.record_drop("max_connections" if is_allowed else "not_allowed")
                client.close()
            await asyncio.sleep(0)  # a full backlog must not starve the event loop

    def _is_allowed(self, host: str) -> bool:
        networks = self.options.allow
        return not networks or any(ipaddress.ip_address(host) in network for network in networks)

    async def _has_capacity(self) -> bool:
        """At `max_connections`, wait briefly first: short connections may be about to close."""
        tasks, limit = self._connection_tasks, self.options.max_connections
        if len(tasks) >= limit:
            await asyncio.wait(tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
        return sum(not task.done() for task in tasks) < limit

    async def _serve_connection(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        loop, timeout = asyncio.get_running_loop(), HANDSHAKE_TIMEOUT_SECONDS if tls else None
        try:
            transport, connection = await loop.connect_accepted_socket(
                self.create_connection, client, ssl=tls, ssl_handshake_timeout=timeout
            )
        except OSError:
            self.buffer.record_drop("tls_handshake")
            return
        try:
            await self._wait_until_closed_or_idle(connection)
        finally:
            transport.abort()
            await connection.closed.wait()

    async def _wait_until_closed_or_idle(self, connection: Connection) -> None:
        while not connection.closed.is_set():
            timeout = connection.last_receive_time + self.options.max_idle - time.monotonic()
            if timeout > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await connection.closed.wait()
            elif self.buffer.is_full:  # reading is paused, so the sender may not be idle
                connection.last_receive_time = time.monotonic()
            else:
                self.buffer.record_drop("max_idle")
                return


def _spawn_task(tasks: set[asyncio.Task[None]], coroutine: Coroutine[Any, Any, None]) -> None:
    """Run `coroutine` as a task that is a member of `tasks` until it is done."""
    task = asyncio.create_task(coroutine)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
