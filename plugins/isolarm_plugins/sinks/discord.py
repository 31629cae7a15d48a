from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from isolarm.api import Alert, DeliveryError
from isolarm.api.message import ACTION_LINK_TEXT, LINK_TEXT, Message
from isolarm.api.sinks import GroupUpdate
from isolarm_plugins.sinks import _chat
from isolarm_plugins.sinks._chart_image import render_chart
from isolarm_plugins.sinks._chat import ChatSink, ThreadedChatSink
from isolarm_plugins.sinks._http import Response, SecretUrl, build_image_form, join_url

BODY_LIMIT = 4096 - len(_chat.CODE_BLOCK.format(""))
"""An embed's description holds 4,096 UTF-16 units, including the code fences."""
NO_MENTIONS: dict[str, Any] = {"allowed_mentions": {"parse": []}}
ALL_MENTIONS: dict[str, Any] = {"allowed_mentions": {"parse": ["users", "roles", "everyone"]}}
"""For a message with a route's mention. Text from the data never contains `@`."""


def _to_error(response: Response) -> DeliveryError:
    return response.to_error(after=response.json.get("retry_after"))


def _needs_new_message(message: Message, alerts: Sequence[Alert], is_followed: bool) -> bool:
    """Return whether an edit, which notifies nobody, is insufficient. Webhooks have no threads."""
    if not isinstance(alerts, GroupUpdate):
        return is_followed or message.tone != "resolved"
    if alerts.event == "resolved":
        return is_followed  # An edit above the follow-ups would go unnoticed.
    is_critical_again = alerts.event == "reopened" and message.tone == "critical"
    return alerts.event in ("escalated", "reminder") or is_critical_again or bool(message.mention)


class Discord(ThreadedChatSink):
    """Posts to a Discord webhook, and edits the message as its group changes."""

    class Options(ChatSink.Options):
        url: SecretUrl
        """The webhook. Add `?thread_id=ID` to post in a thread."""

    options: Options
    user_agent = "DiscordBot (isolarm, {version})"

    def payload(
        self, alerts: Sequence[Alert], *, has_image: bool = False, is_edit: bool = False
    ) -> dict[str, Any]:
        message = Message.of(alerts, self.zone, is_edit=is_edit)
        body = _chat.format_body(message, BODY_LIMIT, _chat.count_utf16_units, spark=not has_image)
        embed: dict[str, Any] = {"description": _chat.CODE_BLOCK.format(body)}
        if message.link and "." in (urlsplit(message.link).hostname or "").strip("."):
            embed |= {"title": LINK_TEXT, "url": message.link}
        elif message.link:  # Discord rejects an embed `url` whose host has no dot.
            embed["footer"] = {"text": message.link}
        if has_image:
            embed["image"] = {"url": "attachment://chart.png"}
        if message.runbooks:
            embed["fields"] = [{"name": "Runbook", "value": url} for url in message.runbooks]
        if message.offer.link:
            link_field = {"name": ACTION_LINK_TEXT, "value": message.offer.link}
            embed.setdefault("fields", []).append(link_field)
        mentions = ALL_MENTIONS if message.mention else NO_MENTIONS
        return {"content": _chat.format_title(message), "embeds": [embed], **mentions}

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> Any:
        """Post or edit a message.

        The receipt is stored state, so its keys are fixed. `lone` is whether the message covers one
        incident or one group, and `followed` whether a follow-up to it has been posted. A group's
        receipt also has `has_image`.
        """
        message, is_group = Message.of(alerts, self.zone), isinstance(alerts, GroupUpdate)
        if receipt and receipt["lone"] and (is_group or message.tone == "resolved"):
            # An edit with `attachments` removes unlisted files, and the chart's id is unknown.
            edit = {"content": _chat.format_title(message), **NO_MENTIONS}
            if is_group:
                edit = self.payload(alerts, has_image=receipt["has_image"], is_edit=True)
            url = join_url(self.url, f"/messages/{receipt['id']}")
            response = await self._call_api(url, edit, "PATCH")
            if not response.ok and (error := _to_error(response)).retry:
                raise error
            if not response.ok:
                receipt = None  # The message is gone, so the next one replaces it.
            elif not _needs_new_message(message, alerts, receipt["followed"]):
                return None
        png = await render_chart(message, self.zone)
        body: Any = self.payload(alerts, has_image=bool(png))
        if png:
            body = build_image_form({"payload_json": body}, "files[0]", png)
        response = await self._call_api(join_url(self.url, wait="true"), body)
        if not response.ok:
            raise _to_error(response)
        if receipt:
            return receipt | {"followed": receipt["lone"] and message.tone != "resolved"}
        created = response.json
        return {
            "id": created.get("id"),
            "lone": _chat.is_editable(alerts) and "id" in created,
            "followed": False,
        } | ({"has_image": bool(png)} if is_group else {})

    async def _call_api(self, url: str, body: Any, method: str = "POST") -> Response:
        response = await self.request(url, body, method=method)
        self.pace = ChatSink.pace
        if response.headers.get("X-RateLimit-Remaining") == "0":
            with suppress(ValueError):
                self.pace = min(float(response.headers.get("X-RateLimit-Reset-After", "")), 60)
        return response
