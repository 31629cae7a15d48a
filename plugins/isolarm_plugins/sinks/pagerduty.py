from collections.abc import Sequence
from typing import Any

from pydantic import SecretStr

from isolarm.api import Alert
from isolarm.api.message import Message
from isolarm.api.sinks import GroupMode
from isolarm.util.masking import to_printable
from isolarm_plugins.sinks._chat import needs_notification, sanitize_text
from isolarm_plugins.sinks._http import HttpSink, SecretUrl, Token

DETAILS_LIMIT = 20_000
MAX_EVIDENCE = 100


class PagerDuty(HttpSink):
    """Triggers and resolves one PagerDuty alert for each group, through the Events API v2."""

    class Options(HttpSink.Options):
        routing_key: Token
        """The integration key of a service."""
        url: SecretUrl = SecretStr("https://events.pagerduty.com/v2/enqueue")
        """The Events API's URL."""

    options: Options
    pages = True
    pace = 0.5

    @classmethod
    def get_group_mode(cls, options: Any) -> GroupMode:
        return "immediate"

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        # PagerDuty only logs a repeated trigger, so minor changes to a group are not sent.
        if needs_notification(alerts):
            await super().send(alerts, receipt)

    def payload(self, alerts: Sequence[Alert]) -> dict[str, Any]:
        alert, message = alerts[0], Message.of(alerts, self.zone)
        key = message.group.id if message.group else alert.id
        event = {"routing_key": self.options.routing_key.get_secret_value(), "dedup_key": key}
        if message.tone == "resolved":
            return event | {"event_action": "resolve"}
        details = {"details": sanitize_text(message.body(DETAILS_LIMIT)).split("\n")}
        extra_evidence = alert.evidence[len(message.evidence) : MAX_EVIDENCE]
        if extra_evidence and len(alerts) == 1:
            details["more"] = [sanitize_text(to_printable(line[:1000])) for line in extra_evidence]
        return event | {
            "event_action": "trigger",
            "client": "isolarm",
            "payload": {
                "summary": sanitize_text(message.subject),
                "source": sanitize_text(message.where),
                "severity": message.tone,
                "timestamp": min(member.started_at for member in alerts),
                "group": alert.source,
                "custom_details": details,
            },
            "links": [{"href": url, "text": label} for label, url in message.links],
        }
