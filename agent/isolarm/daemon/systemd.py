"""Reports the service state to systemd, by the sd_notify protocol."""

import contextlib
import os
import socket
import time


def notify_systemd(**fields: object) -> None:
    """Send `fields` as NAME=VALUE lines to `$NOTIFY_SOCKET`, if it is set."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    message = "\n".join(f"{name.upper()}={value}" for name, value in fields.items())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.setblocking(False)
        sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def notify_reloading() -> None:
    notify_systemd(reloading=1, monotonic_usec=time.monotonic_ns() // 1000)


def notify_watchdog() -> None:
    if "WATCHDOG_USEC" in os.environ:
        notify_systemd(watchdog=1)
