"""The base class of HTTP sinks: session handling, and mapping responses to DeliveryError."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import msgspec
from pydantic import AfterValidator, SecretStr

from isolarm.api import Alert, ConfigPath, DeliveryError, Secret, Sink
from isolarm.util.tls import create_tls_context
from isolarm.util.validation import check_secret_url

if TYPE_CHECKING:
    import aiohttp

MAX_RESPONSE_BYTES = 1 << 18


def _check_header(value: SecretStr) -> SecretStr:
    if not value.get_secret_value().isprintable() or not value.get_secret_value():
        raise ValueError("must be one line of text, and not empty")
    return value


SecretUrl = Annotated[Secret, AfterValidator(check_secret_url)]
Token = Annotated[Secret, AfterValidator(_check_header)]


def reject_url_credentials(url: SecretStr, other_option: str) -> None:
    """Reject credentials in `url`: they would set the same header as `other_option`."""
    if "@" in urlsplit(url.get_secret_value()).netloc:
        raise ValueError(f"set either credentials in the url or {other_option}, not both")


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    text: str

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def json(self) -> dict[str, Any]:
        """The body if it is a JSON object, or else an empty dict."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any])
        except msgspec.DecodeError:
            return {}

    def to_error(self, *, retry: bool | None = None, after: float | None = None) -> DeliveryError:
        if retry is None:
            retry = self.status in (408, 425, 429) or self.status >= 500
        detail = "a redirect, which is not followed" if self.status // 100 == 3 else self.text
        after = after or _parse_retry_after(self.headers.get("Retry-After", ""))
        return DeliveryError(f"HTTP {self.status} {detail}".strip(), retry=retry, after=after)

    def raise_for_status(self) -> "Response":
        if not self.ok:
            raise self.to_error()
        return self


class HttpSink(Sink):
    """By default, posts `payload` as JSON to the option `url`."""

    class Options(Sink.Options):
        proxy: SecretUrl | None = None
        """The URL of an HTTP proxy."""
        ca_file: ConfigPath | None = None
        """The CA certificates to trust instead of the system's."""

    options: Any
    user_agent = "isolarm/{version}"
    _session: "aiohttp.ClientSession | None" = None

    @property
    def url(self) -> str:
        return str(self.options.url.get_secret_value())

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> Any:
        (await self.request(self.url, self.payload(alerts))).raise_for_status()

    async def request(
        self, url: str, body: Any, *, method: str = "POST", headers: Mapping[str, str] | None = None
    ) -> Response:
        """Send `body` unchanged if it is bytes or a form, and as JSON otherwise."""
        import aiohttp
        import yarl

        if not isinstance(body, bytes | aiohttp.FormData):
            body = msgspec.json.encode(body)
            headers = {"Content-Type": "application/json; charset=utf-8", **(headers or {})}
        proxy = self.options.proxy and self.options.proxy.get_secret_value()
        # Re-encoding would invalidate a signed URL.
        target = yarl.URL(url, encoded=url.isascii())
        try:
            async with self._get_session().request(
                method, target, data=body, headers=headers, proxy=proxy, allow_redirects=False
            ) as response:
                content = b""
                while chunk := await response.content.read(MAX_RESPONSE_BYTES - len(content)):
                    content += chunk
        except aiohttp.ClientConnectorError as error:
            peer = "the proxy " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
            raise DeliveryError(f"cannot connect to {peer}{error.host}: {error.os_error}") from None
        except aiohttp.ClientHttpProxyError as error:
            raise DeliveryError(f"the proxy returned HTTP {error.status} {error.message}") from None
        except aiohttp.ClientError as error:
            reason = getattr(error, "message", None) or type(error).__name__
            raise DeliveryError(f"invalid HTTP response from {target.host}: {reason}") from None
        text = content.decode(errors="replace")
        self.last_response = f"HTTP {response.status} {text}".strip()
        return Response(response.status, response.headers, text)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _get_session(self) -> "aiohttp.ClientSession":
        import aiohttp

        if self._session is None:
            ca_file = self.options.ca_file
            tls = create_tls_context(ca_file, error_type=DeliveryError) if ca_file else True
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": self.user_agent.format(version=version("isolarm"))},
            )
        return self._session


def join_url(url: str, path: str = "", **query: str) -> str:
    """Append `path` and `query` to `url`, without re-encoding the rest of it."""
    parts = urlsplit(url)
    return parts._replace(
        path=parts.path.rstrip("/") + path if path else parts.path,
        query="&".join(filter(None, [parts.query, urlencode(query)])),
    ).geturl()


def build_image_form(fields: Mapping[str, Any], name: str, png: bytes) -> "aiohttp.FormData":
    """Build a multipart form with `png` in the field `name`. Non-string `fields` become JSON."""
    import aiohttp

    form = aiohttp.FormData(quote_fields=False)
    for key, value in fields.items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        form.add_field(key, text)
    form.add_field(name, png, filename="chart.png", content_type="image/png")
    return form


def _parse_retry_after(retry_after: str) -> float | None:
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return None
