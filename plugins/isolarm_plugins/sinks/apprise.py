from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, SecretStr

from isolarm.api import Alert, DeliveryError, Secret, Sink
from isolarm.api.actions import ActionMode
from isolarm.api.message import Message
from isolarm.api.sinks import GroupMode
from isolarm.util.digests import compute_digest
from isolarm_plugins.sinks._chat import format_body, format_plain_links, sanitize_text

BODY_LIMIT = 8000
NOTIFY_TYPES = {"critical": "failure", "warning": "warning", "resolved": "success"}
MAX_PARTIAL_DELIVERIES = 10_000
"""The maximum number of partly delivered alerts whose successful targets are tracked."""


def _create_service(url: SecretStr) -> Any:
    try:
        import apprise
    except ImportError:
        raise ValueError("needs Apprise: pip install 'isolarm[apprise]'") from None
    apprise.logger.propagate = False  # its log contains URLs with credentials
    service = apprise.Apprise.instantiate(url.get_secret_value())
    if service is None:
        raise ValueError("Apprise does not accept this URL; see its documentation of the service")
    return service


def _check_url(url: SecretStr) -> SecretStr:
    _create_service(url)
    return url


def _get_alert_key(alert: Alert) -> str:
    """Identify a notification across retries, which may add `remarks` to it."""
    return f"{alert.id} {alert.event} {alert.severity} {alert.reminders} {alert.measured_at}"


class Apprise(Sink):
    """Sends email, push notifications and more through Apprise."""

    class Options(Sink.Options):
        url: Annotated[Secret, AfterValidator(_check_url)]
        """One Apprise URL, such as `mailtos://user:password@example.com`."""
        action_link: bool = True
        """With `public_url`, add a link by which any reader can act on the group."""

    options: Options
    grouped = True
    pace = 1.0

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.retry_state = {}  # by alert key, the digests of the targets that have accepted it

    @classmethod
    def get_action_mode(cls, options: Any) -> ActionMode | None:
        return "link" if options.action_link else None

    @classmethod
    def get_group_mode(cls, options: Any) -> GroupMode:
        return "throttled"

    def payload(self, alerts: Sequence[Alert]) -> dict[str, Any]:
        message = Message.of(alerts, self.zone)
        link = format_plain_links(message)
        limit = min(_create_service(self.options.url).body_maxlen, BODY_LIMIT) - len(link)
        return {
            "title": sanitize_text(message.title),
            "body": format_body(message, limit) + link,
            "notify_type": NOTIFY_TYPES[message.tone],
            "body_format": "text",
        }

    def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        """Send each alert to those targets of the URL that have not yet accepted it."""
        alerts_by_targets: dict[frozenset[str], list[Alert]] = {}
        for alert in alerts:
            targets = frozenset(self.retry_state.get(_get_alert_key(alert), ()))
            alerts_by_targets.setdefault(targets, []).append(alert)
        results = [
            self._notify(alerts if len(subset) == len(alerts) else subset, targets)
            for targets, subset in alerts_by_targets.items()
        ]
        if failures := [result for result in results if not result]:
            for key in list(self.retry_state)[:-MAX_PARTIAL_DELIVERIES]:
                del self.retry_state[key]
            raise DeliveryError(" ".join(entry.message for entry in failures[0].logs()))
        for alert in alerts:
            self.retry_state.pop(_get_alert_key(alert), None)
        self.last_response = "accepted"

    def _notify(self, alerts: Sequence[Alert], skipped_targets: frozenset[str]) -> Any:
        """Send one message, record the targets that accept it, and return Apprise's result."""
        import apprise

        service, delivered = _create_service(self.options.url), set(skipped_targets)

        def get_target_id(key: Any, per_message: bool) -> str:
            # The slot includes the part of a split message. A target may be a secret.
            return compute_digest(repr(service._slot(key, per_message)))

        def is_delivered(key: Any, per_message: bool = False) -> bool:
            return get_target_id(key, per_message) in delivered

        def mark_delivered(key: Any, per_message: bool = False) -> None:
            delivered.add(get_target_id(key, per_message))
            keys = map(_get_alert_key, alerts)
            self.retry_state |= dict.fromkeys(keys, sorted(delivered))

        # A service calls these for each target. Apprise's own versions last only for one `notify`.
        service.is_delivered, service.mark_delivered = is_delivered, mark_delivered
        return apprise.Apprise(service).notify(**self.payload(alerts))
