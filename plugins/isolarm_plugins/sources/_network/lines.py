"""The listener for line-based protocols that have no responses."""

import asyncio
import contextlib
import socket
import time
from typing import ClassVar, Self

from pydantic import ByteSize, model_validator

from isolarm_plugins.sources._network.datagrams import DatagramReceiver
from isolarm_plugins.sources._network.frames import FrameDecoder
from isolarm_plugins.sources._network.listener import Connection, Listener, Size
from isolarm_plugins.sources._network.receive_buffer import SHARED_ORIGIN

_LARGE_READ_BYTES = 16 << 10
_PAUSE_SECONDS = 0.01
_DRAIN_IDLE_SECONDS = 0.05


class LineListener(Listener):
    is_syslog: ClassVar[bool] = False
    """Whether each datagram is one message, and streams may use octet counting."""
    allows_length_prefix: ClassVar[bool] = False
    """Whether streams may use DogStatsD's framing, a 32-bit length before each packet."""

    class Options(Listener.Options):
        max_frame: Size = ByteSize(128 << 10)
        """The maximum size of a line, frame or datagram."""

        @model_validator(mode="after")
        def _validate_access(self) -> Self:
            for address in self.listen:
                if not address.is_local and not self.allow:
                    hint = "list the peers in `allow`, such as [10.0.0.0/8]"
                    raise ValueError(f"anyone could send to {address}: {hint}")
            ip_addresses = [address for address in self.listen if address.family != socket.AF_UNIX]
            if self.tls and not any(socket.SOCK_STREAM in a.types for a in ip_addresses):
                raise ValueError("`tls` needs a TCP address in `listen`")
            return self

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.last_receive_time = 0.0
        self._paused: list[asyncio.Transport] = []
        self._resume_task: asyncio.Task[None] | None = None

    def create_decoder(self) -> FrameDecoder:
        max_frame, record_drop = self.options.max_frame, self.buffer.record_drop
        return FrameDecoder(self.is_syslog, max_frame, record_drop, self.allows_length_prefix)

    def create_connection(self) -> Connection:
        return _LineConnection(self)

    async def prepare(self, sockets: list[socket.socket], stack: contextlib.AsyncExitStack) -> None:
        max_frame, allow = self.options.max_frame, self.options.allow
        if any(socket.SOCK_STREAM in address.types for address in self.options.listen):
            await asyncio.to_thread(self.create_decoder().feed, b"")  # compile off the event loop
        for sock in sockets:
            receiver = DatagramReceiver(sock, self.buffer, self.is_syslog, max_frame, allow)
            await receiver.start()
            stack.push_async_callback(receiver.stop)

    async def drain(self) -> None:
        """Read until all connections are idle: senders do not resend what TCP has acknowledged."""
        self.last_receive_time = time.monotonic()
        while self._paused or time.monotonic() - self.last_receive_time < _DRAIN_IDLE_SECONDS:
            await asyncio.sleep(_DRAIN_IDLE_SECONDS)

    def pause_reading(self, transport: asyncio.Transport) -> None:
        """Pause `transport` for `_PAUSE_SECONDS`, and then for as long as the buffer is full."""
        transport.pause_reading()
        if not self._paused:
            self._resume_task = asyncio.create_task(self._resume_reading())
        self._paused.append(transport)

    async def _resume_reading(self) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        await self.buffer.wait_for_space()
        transports, self._paused = self._paused, []
        for transport in transports:
            if not transport.is_closing():
                transport.resume_reading()


class _LineConnection(Connection):
    def __init__(self, listener: LineListener) -> None:
        super().__init__()
        self._listener = listener
        self._decoder = listener.create_decoder()
        self._origin: str | None = None
        self._received_eof = False

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._listener.last_receive_time = self.last_receive_time
        self._put_lines(self._decoder.feed(data))
        # A read costs about the same at any size, so let small writes accumulate in the socket.
        if len(data) < _LARGE_READ_BYTES or self._listener.buffer.is_full:
            self._listener.pause_reading(self.transport)

    def eof_received(self) -> None:
        self._received_eof = True

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._put_lines(self._decoder.finish(self._received_eof))
        if self._origin and self._origin != SHARED_ORIGIN:
            self._listener.buffer.put_lines(self._origin, b"", is_last=True)

    def _put_lines(self, lines: bytes | memoryview) -> None:
        if lines:
            self._origin = self._origin or self._listener.allocate_origin()
            self._listener.buffer.put_lines(self._origin, lines)
