"""Receives datagrams in compiled code, on a thread that rarely needs the GIL."""

import asyncio
import select
import socket
import struct
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Array3D
from isolarm.util.jit import kernel
from isolarm_plugins.sources._network import receive_buffer
from isolarm_plugins.sources._network.addresses import Network
from isolarm_plugins.sources._network.libc import clock_gettime, poll, recvfrom, usleep
from isolarm_plugins.sources._network.receive_buffer import BATCH_BYTES, ReceiveBuffer

SOCKET_BUFFER_BYTES = 8 << 20
"""The requested `SO_RCVBUF`. The operating system grants at most `net.core.rmem_max`."""

_SO_MEMINFO = 55
_MEMINFO = struct.Struct("9I")
_NUL, _NEWLINE, _RETURN, _SPACE = b"\0\n\r "
_TICK_NANOSECONDS = 10**9 // receive_buffer.TICKS_PER_SECOND
_CLOCK = time.CLOCK_REALTIME
_SOCKADDR_WORDS = 4


class DatagramReceiver:
    """Moves the datagrams of one socket to a receive buffer, until it is stopped."""

    def __init__(
        self,
        sock: socket.socket,
        buffer: ReceiveBuffer,
        is_syslog: bool,
        max_frame: int,
        allow: Sequence[Network],
    ) -> None:
        self._socket, self._buffer = sock, buffer
        self._is_syslog, self._max_frame = is_syslog, int(max_frame)
        self._allow_rules = _build_allow_rules(sock.family, allow)
        self._output = np.empty(BATCH_BYTES + max_frame + 1, np.uint8)
        self._socket_drop_total = self._sleep_microseconds = 0
        self._is_stopping = False
        self._executor = ThreadPoolExecutor(1, "datagrams")
        # A Unix socket queues few datagrams and then blocks its senders, so it is never slept on.
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
            # A sender would need 2 GB/s to fill the socket buffer during one sleep.
            self._sleep_microseconds = sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2000

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        # Compile the kernel before the daemon reports readiness; `max_bytes=0` reads nothing.
        await loop.run_in_executor(self._executor, self._receive, 0)
        self._task = loop.run_in_executor(self._executor, self._run, loop)

    async def stop(self) -> None:
        self._is_stopping = True
        await self._task
        self._executor.shutdown()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        handoff: Future[bool] | None = None
        # Enough rounds after `stop` to empty the socket buffer, which is twice the requested size.
        drain_rounds = 2 * SOCKET_BUFFER_BYTES // BATCH_BYTES
        while drain_rounds:
            was_stopping = self._is_stopping
            lines, dropped = self._receive(BATCH_BYTES)
            # Wait only for the previous batch, so the socket is read while the event loop is busy.
            was_blocked = handoff is not None and handoff.result()
            dropped["max_buffer" if was_blocked else "max_socket_buffer"] = self._count_new_drops()
            handoff = None
            if lines or dropped.total():
                handoff = asyncio.run_coroutine_threadsafe(self._enqueue(lines, dropped), loop)
            if was_stopping:
                drain_rounds = drain_rounds - 1 if len(lines) >= BATCH_BYTES else 0
        if handoff:
            handoff.result()

    async def _enqueue(self, lines: bytes, dropped: Counter[str]) -> bool:
        """Add `lines` and `dropped` to the receive buffer. Return whether it was full."""
        was_full = self._buffer.is_full
        while self._buffer.is_full and not self._is_stopping:
            await asyncio.sleep(0.01)
        for reason, count in dropped.items():
            self._buffer.record_drop(reason, count)
        if lines:
            self._buffer.put_lines(receive_buffer.SHARED_ORIGIN, lines)
            self._buffer.flush()
        return was_full

    def _receive(self, max_bytes: int) -> tuple[bytes, Counter[str]]:
        packed = bytearray(struct.pack("ihh", self._socket.fileno(), select.POLLIN, 0))
        pollfd = np.frombuffer(packed, np.int32)
        options = self._max_frame, self._is_syslog, self._allow_rules, self._sleep_microseconds
        size, oversized, denied = _receive_until_tick(pollfd, self._output, max_bytes, *options)
        return self._output[:size].tobytes(), Counter(max_frame=oversized, not_allowed=denied)

    def _count_new_drops(self) -> int:
        """Count the datagrams that the socket has dropped since the last call. Linux only."""
        if sys.platform != "linux":
            return 0
        meminfo = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
        previous = self._socket_drop_total
        self._socket_drop_total = int(_MEMINFO.unpack(meminfo)[-1])
        return (self._socket_drop_total - previous) % 2**32


def _build_allow_rules(family: int, allow: Sequence[Network]) -> NDArray[np.uint64]:
    """Return a mask and the expected masked `sockaddr` for each network: [rule, 2, word]."""
    if family == socket.AF_UNIX or not allow:
        return np.zeros((1, 2, _SOCKADDR_WORDS), np.uint64)
    version, address_offset = (4, 4) if family == socket.AF_INET else (6, 8)
    rules = b"".join(
        (bytes(address_offset) + address.packed).ljust(8 * _SOCKADDR_WORDS, b"\0")
        for network in allow
        if network.version == version
        for address in (network.netmask, network.network_address)
    )
    return np.frombuffer(bytearray(rules), np.uint64).reshape(-1, 2, _SOCKADDR_WORDS)


@kernel
def _receive_until_tick(
    pollfd: NDArray[np.int32],
    output: Bytes,
    max_bytes: int,
    max_frame: int,
    is_syslog: bool,
    allow_rules: Array3D[np.uint64],
    sleep_microseconds: int,
) -> tuple[int, int, int]:
    """Write datagrams to `output` as lines, until the next tick or until it holds `max_bytes`.

    Return the bytes written, and the counts of oversized and denied datagrams.
    """
    now, peer, peer_size = np.empty(2, np.int64), np.zeros(16, np.uint64), np.empty(1, np.int32)
    clock_gettime(_CLOCK, now.ctypes.data)
    start_second, start_tick = now[0], now[1] // _TICK_NANOSECONDS
    offset = oversized_count = denied_count = burst_length = 0
    while offset < max_bytes:
        peer_size[0] = peer.nbytes
        tail = output.ctypes.data + np.uint64(offset)
        size = recvfrom(pollfd[0], tail, max_frame + 1, 0, peer.ctypes.data, peer_size.ctypes.data)
        if size < 0 or burst_length % 256 == 255:
            clock_gettime(_CLOCK, now.ctypes.data)
            if now[0] != start_second or now[1] // _TICK_NANOSECONDS != start_tick:
                max_bytes = 0
        if size < 0:
            # After a datagram more are likely, and a wakeup for each would be the main cost.
            if max_bytes and burst_length and sleep_microseconds:
                usleep(sleep_microseconds)
            elif max_bytes:
                nanoseconds_to_tick = _TICK_NANOSECONDS - now[1] % _TICK_NANOSECONDS
                poll(pollfd.ctypes.data, 1, nanoseconds_to_tick // 1_000_000 + 1)
            burst_length = 0
            continue
        burst_length += 1

        is_allowed = False
        for rule in range(len(allow_rules)):
            is_match = True
            for word in range(_SOCKADDR_WORDS):
                is_match &= peer[word] & allow_rules[rule, 0, word] == allow_rules[rule, 1, word]
            is_allowed |= is_match
        if not is_allowed or size > max_frame:
            denied_count += not is_allowed
            oversized_count += is_allowed
            continue
        end = offset + size
        while end > offset and (output[end - 1] == _NEWLINE or output[end - 1] == _NUL):
            end -= 1
        if is_syslog:
            message = output[offset:end]
            for index in range(len(message)):
                is_break = (message[index] == _NEWLINE) | (message[index] == _RETURN)
                message[index] = _SPACE if is_break else message[index]
        if end > offset:
            output[end], offset = _NEWLINE, end + 1
    return offset, oversized_count, denied_count
