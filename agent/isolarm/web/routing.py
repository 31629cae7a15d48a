"""Dispatches API requests, whether they arrive over HTTP or through a cluster's servers."""

import sqlite3
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import msgspec
from yarl import URL

from isolarm.api import InputError
from isolarm.store.incidents import UnknownIncidentError

NOT_FOUND_MESSAGE = "there is nothing at this address"
REQUEST_ERRORS = (InputError, sqlite3.Error, OSError)


class ApiCall(NamedTuple):
    id: str
    """The path segment that matched `{id}`."""
    query: dict[str, str]
    body: bytes


class Endpoint(NamedTuple):
    handle: Callable[[ApiCall], Awaitable[object]]
    status: int = 200


class ApiRouter:
    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        """Each key of `endpoints` is like `GET /api/incidents/{id}`."""
        self._endpoints = endpoints

    async def dispatch(self, method: str, target: str, body: bytes) -> tuple[int, bytes]:
        """Return the status and JSON body of the response. `target` is a path with its query."""
        url = URL(target, encoded=True)
        matches = {
            route.split()[0]: (endpoint, item_id)
            for route, endpoint in self._endpoints.items()
            if (item_id := _match_path(route.split()[1], url.parts[1:])) is not None
        }
        method = "GET" if method == "HEAD" else method
        if method not in matches:
            status, message = (
                (405, "405: Method Not Allowed") if matches else (404, NOT_FOUND_MESSAGE)
            )
        else:
            endpoint, item_id = matches[method]
            try:
                result = await endpoint.handle(ApiCall(item_id, dict(url.query), body or b"{}"))
                return endpoint.status, msgspec.json.encode(result)
            except REQUEST_ERRORS as error:
                status, message = describe_request_error(error)
        return status, msgspec.json.encode({"error": message})


def describe_request_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for one of `REQUEST_ERRORS`."""
    if isinstance(error, InputError):
        return 404 if isinstance(error, UnknownIncidentError) else 400, str(error)
    return 500, f"cannot access the state: {error}"


def _match_path(pattern: str, segments: tuple[str, ...]) -> str | None:
    """Return the segment that matches `{id}`, "" if `pattern` has none, or None for a mismatch."""
    expected = pattern.split("/")[1:]
    if len(expected) != len(segments) or not all(segments):
        return None
    pairs = list(zip(expected, segments, strict=True))
    is_match = all(name in ("{id}", segment) for name, segment in pairs)
    return dict(pairs).get("{id}", "") if is_match else None
