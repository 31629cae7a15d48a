"""The `http` source."""

import asyncio
import contextlib
import re

import msgspec
import numpy as np
from aiohttp import web
from pydantic import Field

from isolarm.toolkit.textio import LineSplitter, detect_encoding
from isolarm_plugins.sources._network.addresses import HttpAddresses
from isolarm_plugins.sources._network.receive_buffer import SHARED_ORIGIN
from isolarm_plugins.sources._network.web import IngestResult, RejectedError, WebListener

_INFLUX_HEADERS = {"X-Influxdb-Version": "1.8.10-isolarm"}
"""InfluxDB 1.8 is the release that serves both the v1 and the v2 write API."""
_QUERY_PARAMETER = re.compile(rb"(?:^|&)q=")
_FORM = "application/x-www-form-urlencoded"


class Http(WebListener):
    """Lines in any format, posted over HTTP."""

    class Options(WebListener.Options):
        listen: HttpAddresses = Field("127.0.0.1:9718", validate_default=True)
        """One or more of `HOST:PORT` and `unix://PATH`."""

    def respond_to_probe(self, request: web.BaseRequest) -> web.Response | None:
        """Serve the paths that InfluxDB clients request before they write."""
        match request.path.rpartition("/")[2]:
            case "ping":
                return web.Response(status=204, headers=_INFLUX_HEADERS)
            case "health":
                status = {"name": "isolarm", "status": "pass"}
                return web.json_response(status, headers=_INFLUX_HEADERS)
            case "query":
                return _create_query_response()
        return None

    async def ingest_body(self, request: web.BaseRequest, body: bytes) -> IngestResult:
        if request.path.endswith("/query") and (
            "q" in request.query
            or (request.content_type == _FORM and _QUERY_PARAMETER.search(body))
        ):
            return None, _create_query_response()
        lines, dropped = await asyncio.to_thread(_split_lines, body, request.content_type)
        for reason, count in dropped.items():
            self.buffer.record_drop(reason, count)
        # InfluxDB clients accept only 204 as success, and some other clients only 200.
        response = web.Response(status=204 if request.path.endswith("/write") else 200)
        if not lines:
            return None, response
        origin = self.allocate_origin()
        self.buffer.put_lines(origin, lines, is_last=origin != SHARED_ORIGIN)
        return self.buffer.create_commit_future(origin), response


def _create_query_response() -> web.Response:
    """Return InfluxDB's success with no rows, its response to `CREATE DATABASE`."""
    return web.json_response({"results": [{"statement_id": 0}]}, headers=_INFLUX_HEADERS)


def _split_lines(body: bytes, content_type: str) -> tuple[bytes, dict[str, int]]:
    """Return `body` as UTF-8 lines, and the drop counts by reason."""
    if (encoding := detect_encoding(body)) is None:
        raise RejectedError(415, "malformed", "the body is not text")
    if content_type == "application/json" or body.startswith((b"[{", b"[\n", b"{\n")):
        # Put an indented object on one line, and each element of an array on its own line.
        with contextlib.suppress(ValueError, RecursionError):
            body = msgspec.json.format(body, indent=-1)
            if body.startswith(b"["):
                body = _split_array(body)
    splitter = LineSplitter(encoding)
    return splitter.feed(body) + splitter.finish(), splitter.pop_dropped()


def _split_array(document: bytes) -> bytes:
    """Return the elements of a valid, compact JSON array as lines.

    Decoding would allocate an object for each element, 40 times the size of a short one.
    """
    data = np.frombuffer(document.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    data = np.where(np.logical_xor.accumulate(data == ord('"')), 0, data)  # blank the strings
    depths = ((data == ord("[")) | (data == ord("{"))).astype(np.int16)
    depths -= (data == ord("]")) | (data == ord("}"))
    np.cumsum(depths, out=depths)
    output = np.frombuffer(document, np.uint8).copy()
    output[(data == ord(",")) & (depths == 1)] = ord("\n")
    return output[1:-1].tobytes()
