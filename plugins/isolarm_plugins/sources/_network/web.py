"""The listener for HTTP. It responds with success only after a request's data is committed."""

import asyncio
import base64
import contextlib
import gzip
import hashlib
import hmac
import io
import logging
import socket
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import ByteSize, model_validator

from isolarm.api import Secret
from isolarm.toolkit.textio import GZIP_MAGIC
from isolarm_plugins.sources._network.listener import Connection, Listener, Size

BODY_TIMEOUT_SECONDS = 60.0
MIN_CLIENT_TIMEOUT_SECONDS = 0.1
"""A client that disconnects sooner is assumed to be fire-and-forget, and not to retry."""
_MAX_PENDING_REQUESTS = 4096
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "POST, PUT"},
    503: {"Retry-After": "1"},
}

IngestResult = tuple[asyncio.Future[bool] | None, web.Response]
"""The commit future of a request's data, if it had any, and the response to send afterwards."""


class RejectedError(Exception):
    def __init__(self, status: int, reason: str, message: str) -> None:
        """The request is counted as dropped for `reason`, and the client receives `message`."""
        super().__init__(message)
        self.status, self.reason = status, reason


@dataclass(slots=True)
class _PendingRequest:
    """A request whose data has been buffered, but whose client has not received success."""

    transport: asyncio.Transport | None
    """None once the client has been told to retry."""
    response: web.Response
    is_discarded: bool = False
    """Whether the daemon has rejected the data, so that a retry must be ingested again."""

    @property
    def is_abandoned(self) -> bool:
        return self.transport is None or self.transport.is_closing()


class WebListener(Listener):
    class Options(Listener.Options):
        token: Secret | None = None
        """The secret that senders give as a bearer token or as a basic authentication password."""
        max_body: Size = ByteSize(16 << 20)
        """The maximum size of a body, both before and after decompression."""

        @model_validator(mode="after")
        def _validate_access(self) -> Self:
            if self.token is not None and not self.token.get_secret_value().strip():
                raise ValueError("`token` is empty")
            for address in self.listen:
                if not address.is_local and not self.token:
                    raise ValueError(f"anyone could send to {address}: set a `token`")
                if address.text.startswith("https:") and not self.tls:
                    raise ValueError(f"{address} needs `tls`, with a `cert` and a `key`")
            return self

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._in_flight_bytes = 0
        """The received bytes of the bodies that are not yet in `buffer`."""
        self._active_request_count = 0
        self._is_closing = self._last_commit_failed = False
        self._decode_lock = asyncio.Lock()
        self._pending_requests: dict[bytes, _PendingRequest] = {}
        """By the SHA-256 digest of the body, to deduplicate retries."""

    @abstractmethod
    async def ingest_body(self, request: web.BaseRequest, body: bytes) -> IngestResult:
        """Put the decompressed `body` in `buffer`, or raise RejectedError."""

    def respond_to_probe(self, request: web.BaseRequest) -> web.Response | None:
        """Return the response to a GET or HEAD request, or None if its path is not served.

        The request is not authenticated, so the response must be constant.
        """
        return None

    def create_error_response(self, request: web.BaseRequest, message: str) -> web.Response:
        """Encode `message` as a response body. The caller sets the status."""
        return web.Response(text=f"{message}\n")

    def create_connection(self) -> Connection:
        return _WebConnection(self._server())

    async def prepare(self, sockets: list[socket.socket], stack: contextlib.AsyncExitStack) -> None:
        self._is_closing = False
        logger = logging.Logger(__name__)
        logger.parent = logging.getLogger()
        logger.addFilter(self._filter_log_record)
        self._server = web.Server(
            self._handle_request,
            logger=logger,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=self.options.max_idle,
        )

    async def drain(self) -> None:
        self._is_closing = True
        while self._active_request_count:
            await asyncio.sleep(0.02)

    def _filter_log_record(self, record: logging.LogRecord) -> bool:
        """Count a malformed request instead of logging it: aiohttp could quote its token."""
        if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
            self.buffer.record_drop("malformed")
            return False
        return True

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self._active_request_count += 1
        try:
            is_probe = request.method in ("GET", "HEAD")
            if is_probe and (probe_response := self.respond_to_probe(request)) is not None:
                return probe_response
            self._authenticate_request(request)
            self._validate_request(request)
            # Buffered data is processed even if its commit fails, so admit none until one succeeds.
            if self._last_commit_failed:
                await self._wait_for_commit(self._request_empty_commit())
            digest, (commit, response) = await self._receive_body(request)
            if commit is not None:
                pending = _PendingRequest(request.transport, response)
                await self._track_request(digest, commit, pending)
        except RejectedError as error:
            self.buffer.record_drop(error.reason)
            response = self.create_error_response(request, str(error))
            response.set_status(error.status)
            response.headers.update(_HEADERS_BY_STATUS.get(error.status, {}))
        finally:
            self._active_request_count -= 1
        return response

    def _request_empty_commit(self) -> asyncio.Future[bool]:
        self.buffer.put_lines("", b"")
        return self.buffer.create_commit_future("")

    async def _track_request(
        self, digest: bytes, commit: asyncio.Future[bool], request: _PendingRequest
    ) -> None:
        """Wait for `commit`, and keep `request` under `digest` if its client is likely to retry."""
        await asyncio.wait([commit], timeout=MIN_CLIENT_TIMEOUT_SECONDS)
        if request.is_abandoned:
            return
        self._pending_requests[digest] = request
        if len(self._pending_requests) > _MAX_PENDING_REQUESTS:
            del self._pending_requests[next(iter(self._pending_requests))]
        await asyncio.wait([commit])
        # A retry of this request may be waiting already, and has no data of its own.
        if commit.cancelled() and (latest := self._pending_requests.pop(digest, None)):
            latest.is_discarded = True
        if commit.cancelled() or request.is_discarded:
            raise RejectedError(503, "not_stored", "the daemon failed to process the body; retry")
        try:
            await self._wait_for_commit(commit)
        except RejectedError:
            request.transport = None
            raise
        if not request.is_abandoned and self._pending_requests.get(digest) is request:
            del self._pending_requests[digest]

    async def _wait_for_commit(self, commit: asyncio.Future[bool]) -> None:
        self._last_commit_failed = not await commit
        if self._last_commit_failed:
            raise RejectedError(503, "not_stored", "the daemon cannot write its state; retry")

    def _authenticate_request(self, request: web.BaseRequest) -> None:
        if token := self.options.token:
            credential = _parse_credential(request.headers.get("Authorization", ""))
            if not hmac.compare_digest(credential, token.get_secret_value().encode()):
                raise RejectedError(401, "unauthorized", "the token is missing or wrong")
        elif "Origin" in request.headers:  # any site that the user visits can post to loopback
            raise RejectedError(403, "unauthorized", "web pages may send only with a token")

    def _validate_request(self, request: web.BaseRequest) -> None:
        if request.method not in ("POST", "PUT"):
            raise RejectedError(405, "wrong_method", "the method must be POST or PUT")
        if self._is_closing:
            raise RejectedError(503, "closing", "the daemon is stopping; retry")
        self._check_body_size(request.content_length or 0)
        self._check_capacity(self._in_flight_bytes)

    def _check_body_size(self, size: int) -> None:
        if size > self.options.max_body:
            limit = self.options.max_body.human_readable()
            raise RejectedError(413, "max_body", f"the body is larger than max_body, {limit}")

    def _check_capacity(self, other_requests_bytes: int = 0) -> None:
        if self.buffer.is_full or other_requests_bytes >= self.options.max_buffer:
            raise RejectedError(503, "max_buffer", "the receive buffer is full (max_buffer); retry")

    async def _receive_body(self, request: web.BaseRequest) -> tuple[bytes, IngestResult]:
        """Read the body and ingest it, unless it is a retry. Return its digest with the result."""
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size = [], 0
        try:
            with _reject_on_body_error():
                async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                    async for chunk in request.content.iter_any():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._in_flight_bytes += len(chunk)
                        self._check_body_size(size)
                        self._check_capacity(self._in_flight_bytes - size)
            # One body at a time, because a small one may decompress to `max_body` bytes.
            async with self._decode_lock:
                self._check_capacity()
                encoding = request.headers.get("Content-Encoding", "identity").lower()
                body = await self._decompress(b"".join(chunks), encoding)
                digest = hashlib.sha256(body).digest()
                if (earlier := self._pending_requests.get(digest)) and earlier.is_abandoned:
                    del self._pending_requests[digest]
                    return digest, (self._request_empty_commit(), _copy_response(earlier.response))
                return digest, await self.ingest_body(request, body)
        finally:
            self._in_flight_bytes -= size

    async def _decompress(self, body: bytes, encoding: str) -> bytes:
        limit = self.options.max_body + 1
        with _reject_on_body_error():
            if encoding in ("gzip", "x-gzip") or body.startswith(GZIP_MAGIC):
                body = await asyncio.to_thread(gzip.GzipFile(fileobj=io.BytesIO(body)).read, limit)
            elif encoding == "deflate":
                inflater = zlib.decompressobj()
                body = await asyncio.to_thread(inflater.decompress, body, limit)
                if not inflater.eof and len(body) < limit:
                    raise EOFError
            elif encoding not in ("identity", ""):
                raise RejectedError(415, "wrong_encoding", "Content-Encoding: use gzip or deflate")
        self._check_body_size(len(body))
        return body


@contextlib.contextmanager
def _reject_on_body_error() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        message = f"the body was not received within {BODY_TIMEOUT_SECONDS:g} s"
        raise RejectedError(408, "max_body_time", message) from None
    except (OSError, EOFError, zlib.error, HttpProcessingError, web.RequestPayloadError):
        raise RejectedError(400, "malformed", "the body is truncated or wrongly encoded") from None


def _copy_response(response: web.Response) -> web.Response:
    return web.Response(body=response.body, status=response.status, headers=response.headers)


def _parse_credential(authorization: str) -> bytes:
    """Return the secret in `Bearer X`, InfluxDB's `Token X`, or basic authentication."""
    scheme, _, value = authorization.encode(errors="surrogateescape").partition(b" ")
    if scheme.lower() in (b"bearer", b"token"):
        return value.strip()
    with contextlib.suppress(ValueError):
        if scheme.lower() == b"basic":
            return base64.b64decode(value).partition(b":")[2]
    return b""


class _WebConnection(Connection):
    """Forwards a connection's events to aiohttp's `handler`, and tracks its activity."""

    def __init__(self, handler: asyncio.Protocol) -> None:
        super().__init__()
        self._handler = handler

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._handler.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._handler.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()
