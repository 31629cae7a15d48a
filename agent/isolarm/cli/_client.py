"""Calls the running daemon's API over its Unix socket, or a cluster's API over NATS."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from isolarm.control import open_control_address

if TYPE_CHECKING:
    from isolarm.config.document import Document

TIMEOUT_SECONDS = 120


class NotRunningError(click.ClickException):
    """No daemon listens on the control socket."""


def call_api(config_path: Path, method: str, path: str, body: object = None) -> Any:
    """Send `body` as JSON and return the decoded response. An error status raises."""
    from isolarm.config.document import Document

    document = Document(config_path)
    payload = None if body is None else json.dumps(body)
    if document.data.get("cluster"):
        status, content = _call_cluster(document, method, path, payload)
    else:
        status, content = _call_daemon(document.state_dir, method, path, payload)
    response = json.loads(content or "null")
    if status >= 400:
        raise click.ClickException(response["error"])
    return response


def _call_cluster(
    document: "Document", method: str, path: str, payload: str | None
) -> tuple[int, bytes]:
    import asyncio

    from isolarm.config.cluster import load_cluster_settings

    settings = load_cluster_settings(document)
    from isolarm.cluster.client import ApiRequest, UnreachableError, send_request

    try:
        response = asyncio.run(send_request(settings, ApiRequest(method, path, payload)))
    except UnreachableError as error:
        if path == "/api/status":
            with contextlib.suppress(NotRunningError):
                local_response = _call_daemon(document.state_dir, method, path, payload)
                click.echo(f"This is the local agent alone: {error}.", err=True)
                return local_response
        raise
    return response.status, response.body


def _call_daemon(state_dir: Path, method: str, path: str, payload: str | None) -> tuple[int, bytes]:
    import http.client  # imported here to keep `--help` fast
    import socket

    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(TIMEOUT_SECONDS)
    try:
        with open_control_address(state_dir) as address:
            connection.sock.connect(address)
        connection.request(method, path, payload, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotRunningError(f"no daemon is running on {state_dir}") from None
    except PermissionError:
        message = f"you may not open {state_dir}: use sudo, or join the daemon's group"
        raise click.ClickException(message) from None
    finally:
        connection.close()
