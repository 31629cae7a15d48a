"""The daemon's control socket: a Unix socket in its state directory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

SOCKET_NAME = "control.sock"
_MAX_ADDRESS_BYTES = 100


@contextlib.contextmanager
def open_control_address(state_dir: Path) -> Iterator[str]:
    """Yield the socket's address, through /proc if its path exceeds the length limit."""
    path = state_dir / SOCKET_NAME
    if len(bytes(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    descriptor = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)
