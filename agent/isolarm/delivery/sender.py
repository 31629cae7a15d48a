"""Calls a sink plugin, and converts every outcome to a receipt or a `DeliveryError`."""

import asyncio
import base64
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import tzinfo
from typing import Any
from urllib.parse import quote, unquote

from pydantic import BaseModel, SecretStr

from isolarm.api import Alert, DeliveryError, Sink
from isolarm.delivery.settings import SinkSpec
from isolarm.state import decode, encode
from isolarm.util.durations import format_duration
from isolarm.util.formatting import truncate_text
from isolarm.util.masking import to_printable
from isolarm.util.threads import PluginThread

MAX_RECEIPT_BYTES = 4096
_MIN_SECRET_LENGTH = 4
"""A shorter value, such as a header's `1`, is not redacted, because that would garble the text."""
_MIN_SECRET_PART_LENGTH = 8


class Sender:
    def __init__(self, name: str, spec: SinkSpec, zone: tzinfo) -> None:
        self._spec = spec
        self._zone = zone
        self.retry_state: dict[str, list[str]] = {}
        self._sink: Sink | None = None
        self._thread = PluginThread(f"sink {name}")
        self._secrets = list(_iter_secrets(spec.options))
        variants = {variant for secret in self._secrets for variant in _expand_secret(secret)}
        self._secret_variants = sorted(variants, key=len, reverse=True)

    @property
    def sink(self) -> Sink:
        if self._sink is None:
            self._sink = self._spec.create()
            self._sink.zone, self._sink.retry_state = self._zone, self.retry_state
        return self._sink

    @property
    def pace(self) -> float:
        """The delay after each send, in seconds: the configured one, or else the sink's."""
        pace = self._spec.options.pace
        if pace is None:
            pace = (self._sink or self._spec.plugin).pace
        return pace if isinstance(pace, int | float) else 0.0

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> Any:
        timeout = self._spec.options.timeout
        try:
            return await self._call(self.sink.send, timeout, alerts, receipt)
        except DeliveryError as error:
            after = error.after if isinstance(error.after, int | float) else None
            message = self.sanitize(str(error) or "refused")
            raise DeliveryError(message, retry=error.retry, after=after) from None
        except TimeoutError:
            raise DeliveryError(f"timed out after {format_duration(timeout)}") from None
        except Exception as error:
            raise DeliveryError(self.sanitize(f"{type(error).__name__}: {error}")) from None

    async def close(self, timeout: float = 1.0) -> None:
        with suppress(Exception):
            if self._sink and type(self._sink).close is not Sink.close:
                await self._call(self._sink.close, timeout)
        self._thread.close()

    def validate_receipt(self, receipt: Any) -> Any:
        """Return `receipt` as it would be loaded after a restart, or raise `ValueError`."""
        try:
            encoded = encode(receipt)
            copy = decode(encoded)
        except Exception:
            raise ValueError(f"a {type(receipt).__name__} receipt cannot be serialized") from None
        if len(encoded) > MAX_RECEIPT_BYTES:
            raise ValueError(f"the receipt is {len(encoded)} bytes, over {MAX_RECEIPT_BYTES}")
        if any(secret.encode() in encoded for secret in self._secrets):
            raise ValueError("the receipt contains a secret")
        return copy

    def redact(self, text: str) -> str:
        for secret in self._secret_variants:
            text = text.replace(secret, "***")
        return text

    def sanitize(self, text: str) -> str:
        """Return `text` redacted, printable and truncated, for a log or an error message."""
        return truncate_text(to_printable(self.redact(text)), 300)

    async def _call(self, method: Callable[..., Any], timeout: float, *arguments: Any) -> Any:
        async def call_method() -> Any:
            try:
                if inspect.iscoroutinefunction(method):
                    return await method(*arguments)
                result = await self._thread.call(lambda: method(*arguments), timeout)
                return await result if inspect.isawaitable(result) else result
            except SystemExit:
                raise DeliveryError("the sink raised SystemExit") from None

        # In a separate task, a sink that ignores cancellation cannot block the caller.
        task = asyncio.create_task(call_method())
        try:
            await asyncio.wait([task], timeout=timeout + 0.05)
            if not task.done():
                raise TimeoutError
            if task.cancelled():
                raise DeliveryError("the sink raised CancelledError")
            return task.result()
        finally:
            task.cancel()


def _iter_secrets(value: Any) -> Iterator[str]:
    if isinstance(value, SecretStr) and len(value) >= _MIN_SECRET_LENGTH:
        yield value.get_secret_value()
    elif isinstance(value, BaseModel | dict):
        yield from _iter_secrets(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_secrets(item)


def _expand_secret(secret: str) -> set[str]:
    """Return `secret` and its parts as an error may quote them, percent-encoded or not."""
    url = re.fullmatch(r"(https?)://(?:([^/?]*)@)?([^/?]*)(.*)", secret)
    sensitive = f"{url[2] or ''} {url[4]}" if url else secret  # The scheme and host are public.
    tokens = re.split(r"[/?&=:@\s]", sensitive)
    parts = [token for token in tokens if len(token) >= _MIN_SECRET_PART_LENGTH]
    # A password is redacted at any length, as is its HTTP Basic encoding.
    for credentials, password in re.findall(r"://([^/:@]*:([^/]+))@", secret):
        parts += [password, base64.b64encode(unquote(credentials).encode()).decode()]
    return {convert(part) for part in (secret, *parts) for convert in (str, unquote, quote)}
