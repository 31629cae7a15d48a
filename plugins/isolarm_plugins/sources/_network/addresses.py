"""Parses and binds listen addresses, and parses the networks that are allowed to send."""

import contextlib
import errno
import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, PlainValidator, TypeAdapter, ValidationInfo

from isolarm.api import ConfigPath, InputError
from isolarm.util.validation import as_list

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
UnixAccess = Literal["user", "group", "all"]
_Schemes = dict[str, tuple[socket.SocketKind, ...]]

_UNIX_MODES = {"user": 0o600, "group": 0o660, "all": 0o666}
_STREAM, _DATAGRAM = socket.SOCK_STREAM, socket.SOCK_DGRAM
_LINE_SCHEMES: _Schemes = {
    "": (_DATAGRAM, _STREAM),
    "udp": (_DATAGRAM,),
    "tcp": (_STREAM,),
    "unix": (_STREAM,),
    "unixstream": (_STREAM,),
    "unixgram": (_DATAGRAM,),
}
_MESSAGE_SCHEMES = _LINE_SCHEMES | {"unix": (_DATAGRAM,)}
"""For syslog and StatsD, whose Unix sockets are datagram sockets by convention."""
_HTTP_SCHEMES: _Schemes = dict.fromkeys(["", "http", "https", "tcp", "unix"], (_STREAM,))
_BIND_ERRORS: dict[int | None, str] = {
    errno.EADDRINUSE: "the address is already in use",
    errno.EADDRNOTAVAIL: "this machine has no such address",
    errno.ENOENT: "its directory does not exist",
}


@dataclass(frozen=True)
class Address:
    text: str
    """As written in the config."""
    family: socket.AddressFamily
    types: tuple[socket.SocketKind, ...]
    endpoint: tuple[str, int] | str
    """An IP address and a port, or a Unix socket's path."""

    def __str__(self) -> str:
        return self.text

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        return isinstance(self.endpoint, str) or ipaddress.ip_address(self.endpoint[0]).is_loopback


def _create_validator(schemes: _Schemes) -> PlainValidator:
    """Create the validator of a `listen` option, which takes one address or a list."""

    def parse_addresses(value: Any, info: ValidationInfo) -> tuple[Address, ...]:
        if not (texts := as_list(value)):
            raise ValueError("needs at least one address")
        return tuple(_parse_address(str(text).strip(), schemes, info) for text in texts)

    return PlainValidator(parse_addresses, json_schema_input_type=str | list[str])


def _parse_address(text: str, schemes: _Schemes, info: ValidationInfo) -> Address:
    """Parse `text`. The path of a Unix socket is relative to the config file."""
    scheme, _, location = text.rpartition("://")
    if scheme not in schemes:
        expected = ", ".join(f"{name}://" for name in schemes if name)
        raise ValueError(f"cannot listen on {scheme}://; expected {expected}")
    if scheme.startswith("unix"):
        if not location:
            raise ValueError(f"{text} has no path")
        path = TypeAdapter(ConfigPath).validate_python(location, context=info.context)
        return Address(text, socket.AF_UNIX, schemes[scheme], str(path))
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//:{location}" if location.isdigit() else f"//{location}")
        host = "127.0.0.1" if parts.hostname in (None, "localhost") else str(parts.hostname)
        family = socket.AF_INET if ipaddress.ip_address(host).version == 4 else socket.AF_INET6
        if parts.port and not parts.path.strip("/") and not parts.username:
            return Address(text, family, schemes[scheme], (host, parts.port))
    examples = "127.0.0.1:9000 or [::1]:9000"
    raise ValueError(f"{text!r} is not an IP address and a port, such as {examples}")


def _parse_network(value: Any) -> Network:
    try:
        return ipaddress.ip_network(str(value), strict=False)
    except ValueError:
        raise ValueError(f"{value!r} is not an IP address or a network like 10.0.0.0/8") from None


LineAddresses = Annotated[tuple[Address, ...], _create_validator(_LINE_SCHEMES)]
MessageAddresses = Annotated[tuple[Address, ...], _create_validator(_MESSAGE_SCHEMES)]
HttpAddresses = Annotated[tuple[Address, ...], _create_validator(_HTTP_SCHEMES)]
Networks = Annotated[
    tuple[Annotated[Network, PlainValidator(_parse_network, json_schema_input_type=str)], ...],
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]


def bind_socket(
    address: Address, kind: socket.SocketKind, access: UnixAccess, stack: contextlib.AsyncExitStack
) -> socket.socket:
    """Return a bound, non-blocking socket of type `kind`, which `stack` closes."""
    try:
        sock = stack.enter_context(socket.socket(address.family, kind))
        sock.setblocking(False)
        if isinstance(address.endpoint, str):
            path = Path(address.endpoint)
            _remove_stale_socket(path, kind)
            # Linux creates the file with the socket's mode, so it is never accessible to others.
            with contextlib.suppress(OSError):
                os.fchmod(sock.fileno(), _UNIX_MODES[access])
            sock.bind(address.endpoint)
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(_UNIX_MODES[access])
        else:
            # On UDP, SO_REUSEADDR would let two daemons bind the same port without an error.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == _STREAM)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            if address.family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
            sock.bind(address.endpoint)
        if kind == _STREAM:
            sock.listen(1024)
    except OSError as error:
        reason = _BIND_ERRORS.get(error.errno, (error.strerror or str(error)).lower())
        raise InputError(f"cannot listen on {address}: {reason}") from None
    return sock


def _remove_stale_socket(path: Path, kind: socket.SocketKind) -> None:
    """Remove the socket file at `path` if no process is bound to it, as after a SIGKILL."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX, kind) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
