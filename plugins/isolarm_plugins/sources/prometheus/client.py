"""An HTTP client whose errors omit the URL, which may contain a password."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import aiohttp
from pydantic import SecretStr
from yarl import URL

from isolarm.api import InputError
from isolarm.util.tls import create_tls_context

MAX_CONNECTIONS = 100
_RANGE_STATUSES = (408, 413, 422, 500, 502, 504, 524)
"""Responses of a server or a gateway to a query that is too large, too slow or not evaluable."""


class RequestError(Exception):
    """The message continues a sentence whose subject is the server's `host:port`."""

    def __init__(self, message: str, *, depends_on_range: bool = False) -> None:
        """`depends_on_range` means that a query over a shorter or other range might succeed."""
        super().__init__(message)
        self.depends_on_range = depends_on_range

    @classmethod
    def from_status(cls, status: int) -> "RequestError":
        hint = "; redirects are not followed" if 300 <= status < 400 else ""
        return cls(f"returned HTTP {status}{hint}", depends_on_range=status in _RANGE_STATUSES)


def parse_url(secret: SecretStr) -> URL:
    """Parse an HTTP or HTTPS URL, or a bare `host:port`."""
    text = secret.get_secret_value().strip()
    with contextlib.suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    raise ValueError("is not a URL such as http://localhost:9090")


def format_host(url: URL) -> str:
    return f"{url.raw_host}:{url.port}"


class Client:
    def __init__(self, headers: Mapping[str, str], ca: Path | None, max_body: int) -> None:
        tls = create_tls_context(ca, error_type=InputError) if ca else True
        self._max_body = max_body
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=MAX_CONNECTIONS),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def get(self, url: URL, timeout: float, **headers: str) -> tuple[int, bytes]:
        """Return the status and body of the response, or raise RequestError."""
        body = bytearray()
        try:
            request = self._session.get(url, headers=headers, allow_redirects=False)
            async with asyncio.timeout(timeout), request as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > self._max_body:
                        raise RequestError("returned more than max_body", depends_on_range=True)
                return response.status, bytes(body)
        except TimeoutError:
            message = f"did not respond within {timeout:g} s"
            raise RequestError(message, depends_on_range=True) from None
        except aiohttp.ClientConnectorCertificateError:
            raise RequestError("has a certificate that is not trusted; see `ca`") from None
        except aiohttp.ClientSSLError:
            raise RequestError("failed the TLS handshake") from None
        except aiohttp.ClientConnectorError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise RequestError(f"cannot be reached: {reason}") from None
        except aiohttp.ClientError as error:
            raise RequestError(f"sent an invalid HTTP response: {type(error).__name__}") from None
