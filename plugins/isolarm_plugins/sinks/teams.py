import base64
import json
import time
from collections.abc import Sequence
from typing import Any

from isolarm.api import Alert
from isolarm.api.message import Message
from isolarm_plugins.sinks._chart_image import render_chart
from isolarm_plugins.sinks._chat import ChatSink, sanitize_text
from isolarm_plugins.sinks._http import SecretUrl

# With the title and the card's frame, these stay under the 28 KB that a flow can post.
BODY_BYTES = 8000
IMAGE_BYTES = 8000
# A flow silently drops posts above 25 in 5 minutes. A leaky bucket allows 5 at once and 20 more.
BURST = 5
INTERVAL = 15.0


def _escape_text(text: str) -> str:
    return sanitize_text(text).replace("{", "{\u200b")  # two braces would open a date function


def _measure_json(text: str) -> int:
    return len(json.dumps(_escape_text(text)))


def _build_block(text: str, **style: str) -> dict[str, Any]:
    return {
        "type": "RichTextBlock",
        "spacing": "Small",
        "inlines": [{"type": "TextRun", "text": _escape_text(text), **style}],
    }


class Teams(ChatSink):
    """Posts Adaptive Cards to a Microsoft Teams workflow."""

    class Options(ChatSink.Options):
        url: SecretUrl
        """The URL of a "When a Teams webhook request is received" trigger, open to anyone."""

    options: Options
    _bucket_empty_at = 0.0

    def payload(self, alerts: Sequence[Alert], png: bytes | None = None) -> dict[str, Any]:
        message = Message.of(alerts, self.zone)
        text = message.body(BODY_BYTES, _measure_json, spark=not png)
        body = [_build_block(message.title, weight="Bolder"), *map(_build_block, text.split("\n"))]
        if png:
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            body.append({"type": "Image", "url": source, "altText": "Chart"})
        card: dict[str, Any] = {"type": "AdaptiveCard", "version": "1.2", "body": body}
        if links := message.links:
            card["actions"] = [
                {"type": "Action.OpenUrl", "title": label, "url": url} for label, url in links
            ]
        content_type = "application/vnd.microsoft.card.adaptive"
        return {
            "type": "message",
            "attachments": [{"contentType": content_type, "contentUrl": None, "content": card}],
        }

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        png = await render_chart(Message.of(alerts, self.zone), self.zone)
        if png and len(png) > IMAGE_BYTES:
            png = None
        (await self.request(self.url, self.payload(alerts, png))).raise_for_status()
        now = time.monotonic()
        self._bucket_empty_at = max(self._bucket_empty_at, now) + INTERVAL
        self.pace = max(ChatSink.pace, self._bucket_empty_at - now - (BURST - 1) * INTERVAL)
