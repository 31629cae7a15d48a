import base64
import hashlib
import hmac
import re
import time
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
from pydantic import AfterValidator, SecretStr, model_validator

from isolarm.api import Alert, Secret
from isolarm_plugins.sinks import _template
from isolarm_plugins.sinks._http import HttpSink, SecretUrl, Token, reject_url_credentials


def _decode_secret(secret: SecretStr) -> bytes:
    text = secret.get_secret_value().removeprefix("whsec_")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < 24:
        raise ValueError("must be whsec_ and then 24 or more random bytes in base64")
    return key


def _check_secret(secret: SecretStr) -> SecretStr:
    _decode_secret(secret)
    return secret


def sign_request(secret: SecretStr, message_id: str, timestamp: str, body: bytes) -> str:
    signed = f"{message_id}.{timestamp}.".encode() + body
    return "v1," + base64.b64encode(hmac.digest(_decode_secret(secret), signed, "sha256")).decode()


def _hash_update(alert: Alert) -> str:
    """Distinguish an incident's `escalated` alerts: a new severity, cause or first suspect."""
    suspects = alert.group.suspects[:1] if alert.group else []
    content = msgspec.json.encode([alert.severity, alert.summary, suspects])
    return hashlib.sha256(content).hexdigest()[:8]


class Webhook(HttpSink):
    """Posts each alert as JSON, in the form of Standard Webhooks."""

    class Options(HttpSink.Options):
        url: SecretUrl
        """The URL to post to."""
        secret: Annotated[Secret, AfterValidator(_check_secret)] | None = None
        """Signs each request: `whsec_` and then 24 or more random bytes in base64."""
        headers: dict[str, Token] = {}
        """Headers to add, such as Authorization."""
        body: Annotated[str, AfterValidator(_template.check_template)] | None = None
        """A Jinja template for the body, given the alert's keys, `title` and `text`."""
        format: _template.BodyFormat = "json"
        """The format of `body`: `json`, `form` or `text`. Values are escaped accordingly."""

        @model_validator(mode="after")
        def _check_headers(self) -> Self:
            for name in self.headers:
                if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                    raise ValueError("a header's name holds only letters, digits and - _ .")
                if name.lower() == "authorization":
                    reject_url_credentials(self.url, "an Authorization header")
            return self

    options: Options

    def payload(self, alerts: Sequence[Alert]) -> Any:
        [alert] = alerts
        if self.options.body:
            return _template.render_template(
                self.options.body, self.options.format, alert, self.zone
            )
        timestamp = alert.ended_at or alert.detected_at
        return {"type": f"alert.{alert.status}", "timestamp": timestamp, "data": alert}

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        [alert] = alerts
        payload = self.payload(alerts)
        is_templated = isinstance(payload, str)
        body = payload.encode() if is_templated else msgspec.json.encode(payload)
        message_id = f"{alert.id}-{alert.event}"
        if alert.event == "reminder":
            message_id += f"-{alert.reminders}"
        elif alert.event == "escalated":
            message_id += f"-{_hash_update(alert)}"
        timestamp = str(int(time.time()))
        headers = {
            "content-type": _template.CONTENT_TYPES[
                self.options.format if is_templated else "json"
            ],
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
        }
        if secret := self.options.secret:
            headers["webhook-signature"] = sign_request(secret, message_id, timestamp, body)
        for name, value in self.options.headers.items():
            headers[name.lower()] = value.get_secret_value()
        (await self.request(self.url, body, headers=headers)).raise_for_status()
