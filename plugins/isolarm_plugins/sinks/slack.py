import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlencode

import msgspec
from pydantic import SecretStr, model_validator

from isolarm.api import Alert, DeliveryError
from isolarm.api.actions import ActionMode, ClickHandler
from isolarm.api.message import Message
from isolarm.api.sinks import GroupMode, GroupUpdate
from isolarm_plugins.sinks._chart_image import render_chart
from isolarm_plugins.sinks._chat import ChatSink, is_editable, needs_notification, neutralize_links
from isolarm_plugins.sinks._http import SecretUrl, Token, join_url
from isolarm_plugins.sinks._slack_buttons import build_button_blocks, read_socket

SECTION_LIMIT = 3000
UPLOAD_TIMEOUT = 15.0
SOCKET_REQUEST_TIMEOUT = 10.0
RETRYABLE_ERRORS = (
    "ratelimited",
    "rate_limited",
    "service_unavailable",
    "request_timeout",
    "fatal_error",
    "internal_error",
    # Both occur while a workspace is being migrated to an Enterprise organisation.
    "team_added_to_org",
    "org_login_required",
)


def _escape_text(text: str) -> str:
    return neutralize_links(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _build_content(message: Message) -> dict[str, Any]:
    body = message.body(SECTION_LIMIT, lambda text: len(_escape_text(text)))
    blocks: list[dict[str, Any]] = [
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        for text in map(_escape_text, (message.title, body))
    ]
    if message.mention:
        mention = {"type": "mrkdwn", "text": message.mention, "verbatim": True}
        blocks.append({"type": "section", "text": mention})
    if links := [f"<{url}|{label}>" for label, url in message.links]:
        elements = [{"type": "mrkdwn", "text": link, "verbatim": True} for link in links]
        blocks.append({"type": "context", "elements": elements})
    return {
        "text": f"{_escape_text(message.title)} {message.mention}".rstrip(),
        "blocks": blocks + build_button_blocks(message.offer.buttons),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
    }


class Slack(ChatSink):
    """Posts to Slack through a webhook, or as a bot with threads, edits and chart images."""

    class Options(ChatSink.Options):
        url: SecretUrl | None = None
        """An incoming webhook."""
        token: Token | None = None
        """A bot's token, with the scope chat:write, and files:write for chart images."""
        channel: str | None = None
        """The channel to which the bot posts."""
        app_token: Token | None = None
        """An app-level token with the scope connections:write, for buttons through Socket Mode."""
        api_url: SecretUrl = SecretStr("https://slack.com/api")
        """The Web API's URL."""

        @model_validator(mode="after")
        def _check_mode(self) -> Self:
            if bool(self.url) == bool(self.token) or bool(self.token) != bool(self.channel):
                raise ValueError("needs either a webhook's url, or a bot's token and a channel")
            return self

    options: Options
    _upload: asyncio.Task[None] | None = None

    @classmethod
    def get_group_mode(cls, options: Any) -> GroupMode:
        return "throttled" if options.url else "immediate"

    @classmethod
    def get_action_mode(cls, options: Any) -> ActionMode | None:
        return "listener" if options.app_token else super().get_action_mode(options)

    def payload(self, alerts: Sequence[Alert], *, is_edit: bool = False) -> dict[str, Any]:
        channel = {"channel": self.options.channel} if self.options.channel else {}
        return channel | _build_content(Message.of(alerts, self.zone, is_edit=is_edit))

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> Any:
        """Post a message, or edit the message of `receipt` and reply in its thread.

        The receipt is stored state, so its keys are fixed. `posted_to` is the configured channel,
        `channel` its ID, and `lone` whether the message covers one incident or one group.
        """
        if self.options.url:
            return await super().send(alerts, receipt)
        message, post = Message.of(alerts, self.zone), self.payload(alerts)
        if receipt and receipt["posted_to"] == self.options.channel:
            edited = receipt["lone"] and await self._update_first_message(receipt, alerts)
            if edited and not needs_notification(alerts):
                return None
            # The edit of a message far up the channel is not noticed, so the rest is broadcast.
            is_update = isinstance(alerts, GroupUpdate) and alerts.event == "updated"
            is_thread_only = edited and (is_update or message.tone == "resolved")
            post |= {"thread_ts": receipt["ts"], "reply_broadcast": not is_thread_only}
            await self._call_api("chat.postMessage", post)
            return None
        posted = await self._call_api("chat.postMessage", post)
        receipt = {
            "posted_to": self.options.channel,
            "channel": posted["channel"],
            "ts": posted["ts"],
            "lone": is_editable(alerts),
        }
        # Upload in the background, so that a failed upload cannot cause a duplicate message.
        if self._upload is None or self._upload.done():
            self._upload = asyncio.create_task(self._upload_chart(message, receipt))
        return receipt

    async def receive_clicks(self, handle_click: ClickHandler) -> None:
        async with asyncio.timeout(SOCKET_REQUEST_TIMEOUT):
            connection = await self._call_api(
                "apps.connections.open", {}, as_form=True, token=self.options.app_token
            )
        proxy = self.options.proxy.get_secret_value() if self.options.proxy else None
        session = self._get_session()
        await read_socket(session, connection["url"], proxy, handle_click, self._send_outcome)

    async def _send_outcome(self, response_url: str, outcome: str) -> None:
        """Show `outcome` only to the user who clicked. A failure does not undo the action."""
        response = {"response_type": "ephemeral", "replace_original": False, "mrkdwn": False}
        with suppress(DeliveryError, TimeoutError):
            async with asyncio.timeout(SOCKET_REQUEST_TIMEOUT):
                await self.request(response_url, response | {"text": _escape_text(outcome)})

    async def close(self) -> None:
        try:
            if self._upload:
                await self._upload
        finally:
            await super().close()

    async def _update_first_message(self, receipt: dict[str, Any], alerts: Sequence[Alert]) -> bool:
        """Replace the content of the first message. Return whether that succeeded."""
        content = self.payload(alerts, is_edit=True)
        content |= {"channel": receipt["channel"], "ts": receipt["ts"]}
        try:
            await self._call_api("chat.update", content)
        except DeliveryError as error:
            if error.retry:
                raise
            return False
        return True

    async def _upload_chart(self, message: Message, receipt: dict[str, Any]) -> None:
        with suppress(DeliveryError, TimeoutError):
            async with asyncio.timeout(UPLOAD_TIMEOUT):
                if png := await render_chart(message, self.zone):
                    form = {"filename": "chart.png", "length": len(png)}
                    upload = await self._call_api("files.getUploadURLExternal", form, as_form=True)
                    (await self.request(upload["upload_url"], png)).raise_for_status()
                    form = {
                        "files": msgspec.json.encode([{"id": upload["file_id"], "title": "Chart"}]),
                        "channel_id": receipt["channel"],
                        "thread_ts": receipt["ts"],
                    }
                    await self._call_api("files.completeUploadExternal", form, as_form=True)

    async def _call_api(
        self, method: str, body: Any, *, as_form: bool = False, token: SecretStr | None = None
    ) -> dict[str, Any]:
        token = token or self.options.token
        assert token
        headers = {"Authorization": f"Bearer {token.get_secret_value()}"}
        if as_form:
            body = urlencode(body).encode()
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        url = join_url(self.options.api_url.get_secret_value(), f"/{method}")
        response = (await self.request(url, body, headers=headers)).raise_for_status()
        if not response.json.get("ok"):
            raise response.to_error(retry=response.json.get("error") in (None, *RETRYABLE_ERRORS))
        return response.json
