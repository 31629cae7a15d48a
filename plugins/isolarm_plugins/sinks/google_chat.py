from collections.abc import Sequence
from typing import Any

from isolarm.api import Alert
from isolarm.api.message import Message
from isolarm_plugins.sinks._chat import ChatSink, ThreadedChatSink, format_markdown
from isolarm_plugins.sinks._http import SecretUrl, join_url

BODY_LIMIT = 3200
"""In characters. At up to four bytes each, a message stays within the 32,000-byte limit."""


class GoogleChat(ThreadedChatSink):
    """Posts to a Google Chat space, with one thread for each group."""

    class Options(ChatSink.Options):
        url: SecretUrl
        """The space's webhook, with its key and token."""

    options: Options

    def payload(self, alerts: Sequence[Alert], thread: str | None = None) -> dict[str, Any]:
        message = Message.of(alerts, self.zone)
        text = format_markdown(message, BODY_LIMIT, bold="*")
        text += "".join(f"\n<{url}|{label}>" for label, url in message.links)
        # A follow-up that covers several threads has no receipt, and starts a new thread.
        key = alerts[0].id if alerts[0].event == "opened" else f"{alerts[0].id}-{alerts[0].event}"
        key = message.group.id if message.group else key
        return {"text": text, "thread": {"threadKey": thread or key}}

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> Any:
        body = self.payload(alerts, receipt)
        url = join_url(self.url, messageReplyOption="REPLY_MESSAGE_FALLBACK_TO_NEW_THREAD")
        (await self.request(url, body)).raise_for_status()
        return body["thread"]["threadKey"]
