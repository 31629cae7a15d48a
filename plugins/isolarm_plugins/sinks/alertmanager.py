import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from pydantic import model_validator

from isolarm.api import Alert
from isolarm.api.message import Message, get_latest_alerts
from isolarm.util.masking import to_printable
from isolarm_plugins.sinks._chat import neutralize_mentions, sanitize_text
from isolarm_plugins.sinks._http import HttpSink, SecretUrl, Token, join_url, reject_url_credentials

PATH = "/api/v2/alerts"
RESEND_EVERY = 60.0
VALID_FOR = timedelta(seconds=4 * RESEND_EVERY)
DESCRIPTION_LIMIT = 3000


def _build_labels(alert: Alert) -> dict[str, str]:
    labels = {
        "alertname": "IsolarmIncident",
        "incident": alert.id,
        "source": alert.source,
        "severity": alert.severity,
    }
    for name, value in alert.labels.items():
        name = re.sub(r"^(?![a-zA-Z_])|[^a-zA-Z0-9_]", "_", name)
        while name in labels:
            name = f"exported_{name}"
        labels[name] = neutralize_mentions(to_printable(value))
    return labels


class Alertmanager(HttpSink):
    """Sends alerts to Prometheus Alertmanager, and refreshes them until they resolve."""

    class Options(HttpSink.Options):
        url: SecretUrl
        """Such as `http://localhost:9093`, with `user:password@` for basic authentication."""
        token: Token | None = None
        """A bearer token."""

        @model_validator(mode="after")
        def _check_credentials(self) -> Self:
            if self.token:
                reject_url_credentials(self.url, "a token")
            return self

    options: Options
    grouped = True
    resend_every = RESEND_EVERY

    def payload(self, alerts: Sequence[Alert]) -> list[dict[str, Any]]:
        now = datetime.now(UTC)
        entries = []
        for alert in get_latest_alerts(alerts):
            message = Message.of([alert], self.zone)
            entry: dict[str, Any] = {
                "labels": _build_labels(alert),
                "annotations": {
                    "summary": sanitize_text(message.subject),
                    "description": sanitize_text(message.body(DESCRIPTION_LIMIT)),
                },
                "startsAt": min(alert.started_at, now),
                "endsAt": min(alert.ended_at, now) if alert.ended_at else now + VALID_FOR,
            }
            if alert.runbook:
                entry["annotations"]["runbook_url"] = alert.runbook
            if message.link:
                entry["generatorURL"] = message.link
            entries.append(entry)
            # Severity is a routing label, so an escalation is a new alert: end the warning.
            if alert.event == "escalated" and alert.severity == "critical":
                warning = entry["labels"] | {"severity": "warning"}
                entries.append(entry | {"labels": warning, "endsAt": now})
        return entries

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        token = self.options.token
        headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        url = join_url(self.url.removesuffix(PATH), PATH)
        (await self.request(url, self.payload(alerts), headers=headers)).raise_for_status()
