from collections.abc import Sequence
from typing import Any

from isolarm.api import Alert
from isolarm.api.actions import ActionMode, Click
from isolarm.api.message import Message
from isolarm_plugins.sinks._chat import ChatSink, format_markdown, sanitize_text
from isolarm_plugins.sinks._http import SecretUrl
from isolarm_plugins.sinks._mattermost_buttons import build_attachments, parse_click

BODY_LIMIT = 8000


class Mattermost(ChatSink):
    """Posts to a Mattermost incoming webhook."""

    class Options(ChatSink.Options):
        url: SecretUrl
        """The webhook."""
        channel: str | None = None
        """A channel that overrides the webhook's default."""
        buttons: bool = False
        """Add buttons. The Mattermost server must be able to reach `public_url`."""

    options: Options

    @classmethod
    def get_action_mode(cls, options: Any) -> ActionMode | None:
        return "callback" if options.buttons else super().get_action_mode(options)

    @classmethod
    def parse_callback(cls, body: bytes) -> Click:
        return parse_click(body)

    @classmethod
    def build_callback_response(cls, outcome: str) -> dict[str, str]:
        return {"ephemeral_text": f"`{sanitize_text(outcome)}`"}

    def payload(self, alerts: Sequence[Alert]) -> dict[str, Any]:
        message = Message.of(alerts, self.zone)
        text = format_markdown(message, BODY_LIMIT)
        text += "".join(f"\n[{label}]({url})" for label, url in message.links)
        post = {"text": text} | build_attachments(message.offer)
        return post | ({"channel": self.options.channel} if self.options.channel else {})
