from collections.abc import Sequence
from typing import Any

from pydantic import SecretStr

from isolarm.api import Alert
from isolarm.api.actions import ActionMode, ClickHandler
from isolarm.api.message import Message
from isolarm.api.sinks import GroupUpdate
from isolarm_plugins.sinks._chart_image import render_chart
from isolarm_plugins.sinks._chat import (
    ChatSink,
    ThreadedChatSink,
    count_utf16_units,
    format_body,
    format_plain_links,
    needs_notification,
    sanitize_text,
)
from isolarm_plugins.sinks._http import Response, SecretUrl, Token, build_image_form, join_url
from isolarm_plugins.sinks._telegram_buttons import Peer, build_keyboard, get_poller

TEXT_LIMIT = 4096
CAPTION_LIMIT = 1024
GROUP_PACE = 3.0


def _format_text(
    message: Message, max_length: int = TEXT_LIMIT, *, spark: bool
) -> tuple[str, list[dict[str, Any]]]:
    """Return the text and its entities. Telegram parses no mentions, commands or links in code."""
    subject = sanitize_text(message.subject)
    link = (f"\n{message.mention}" if message.mention else "") + format_plain_links(message)
    state = message.title.removesuffix(message.subject)
    limit = max_length - count_utf16_units(f"{state}{subject}\n{link}")
    body = format_body(message, limit, count_utf16_units, spark)
    text, entities = "", []
    for part, style in ((state, "bold"), (subject, "code"), ("\n", None), (body, "pre")):
        if style:
            offset, length = count_utf16_units(text), count_utf16_units(part)
            entities.append({"type": style, "offset": offset, "length": length})
        text += part
    return text + link, entities


class Telegram(ThreadedChatSink):
    """Posts as a Telegram bot, and edits or replies to the message as its group changes."""

    class Options(ChatSink.Options):
        token: Token
        """The bot's token."""
        chat_id: str
        """The chat's ID, or `@name` for a public channel."""
        topic: int | None = None
        """The topic's ID, in a forum."""
        buttons: bool = False
        """Add buttons. isolarm then reads the bot's updates, so no other program may."""
        allowed_users: list[int] = []
        """The IDs of the users who may click buttons. Default: everyone in the chat."""
        api_url: SecretUrl = SecretStr("https://api.telegram.org")
        """The Bot API's URL."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._chat_id = options.chat_id
        if not self._chat_id.isdigit():
            self.pace = GROUP_PACE

    @classmethod
    def get_action_mode(cls, options: Any) -> ActionMode | None:
        return "listener" if options.buttons else super().get_action_mode(options)

    async def receive_clicks(self, handle_click: ClickHandler) -> None:
        await get_poller(self.options.token.get_secret_value()).receive_clicks(self, handle_click)

    def allows_click(self, chat: Peer, user: Peer) -> bool:
        is_own_chat = self._chat_id.lower() in (str(chat.id), f"@{chat.username.lower()}")
        allowed_users = self.options.allowed_users
        return is_own_chat and (not allowed_users or user.id in allowed_users)

    def payload(self, alerts: Sequence[Alert], *, is_edit: bool = False) -> dict[str, Any]:
        message = Message.of(alerts, self.zone, is_edit=is_edit)
        text, entities = _format_text(message, spark=True)
        preview = {"link_preview_options": {"is_disabled": True}}
        post = {"chat_id": self._chat_id, "text": text, "entities": entities, **preview}
        return post | build_keyboard(message.offer.buttons)

    async def send(self, alerts: Sequence[Alert], receipt: Any) -> Any:
        target: dict[str, Any] = {"chat_id": self._chat_id}
        if self.options.topic:
            target["message_thread_id"] = self.options.topic
        parent = receipt["id"] if receipt and receipt["chat"] == self._chat_id else None
        if parent:
            is_edited = "is_photo" in receipt and await self._edit_message(alerts, receipt)
            if is_edited and not needs_notification(alerts):
                return None
            target["reply_parameters"] = {"message_id": parent, "allow_sending_without_reply": True}

        response = await self._send_photo(Message.of(alerts, self.zone), target)
        is_photo = True
        if response is None or response.status == 400:  # a chat may forbid photos
            is_photo = False
            response = await self.call_api("sendMessage", self.payload(alerts) | target)
        body = response.json
        parameters = body.get("parameters", {})
        if parameters.get("migrate_to_chat_id") and self._chat_id == self.options.chat_id:
            self._chat_id = str(parameters["migrate_to_chat_id"])
            return await self.send(alerts, receipt)
        if not body.get("ok"):
            raise response.to_error(after=parameters.get("retry_after"))
        if parent:
            return None
        # The receipt is stored state, so its keys are fixed. Only a group's message is edited.
        receipt = {"chat": self._chat_id, "id": body["result"]["message_id"]}
        return receipt | ({"is_photo": is_photo} if isinstance(alerts, GroupUpdate) else {})

    async def _edit_message(self, alerts: Sequence[Alert], receipt: dict[str, Any]) -> bool:
        """Replace the text or caption of the first message. Return whether that succeeded."""
        edit = self.payload(alerts, is_edit=True) | {"message_id": receipt["id"]}
        method = "editMessageText"
        if receipt["is_photo"]:
            message = Message.of(alerts, self.zone, is_edit=True)
            caption, entities = _format_text(message, CAPTION_LIMIT, spark=False)
            if count_utf16_units(caption) > CAPTION_LIMIT:
                return False
            del edit["text"], edit["entities"], edit["link_preview_options"]
            edit |= {"caption": caption, "caption_entities": entities}
            method = "editMessageCaption"
        response = await self.call_api(method, edit)
        body = response.json
        if body.get("ok") or "message is not modified" in body.get("description", ""):
            return True
        error = response.to_error(after=body.get("parameters", {}).get("retry_after"))
        if error.retry:
            raise error
        return False

    async def _send_photo(self, message: Message, target: dict[str, Any]) -> Response | None:
        caption, entities = _format_text(message, spark=False)
        fits_caption = count_utf16_units(caption) <= CAPTION_LIMIT
        if not fits_caption or not (png := await render_chart(message, self.zone)):
            return None
        fields = target | {"caption": caption, "caption_entities": entities}
        fields |= build_keyboard(message.offer.buttons)
        return await self.call_api("sendPhoto", build_image_form(fields, "photo", png))

    async def call_api(self, method: str, body: Any) -> Response:
        path = f"/bot{self.options.token.get_secret_value()}/{method}"
        return await self.request(join_url(self.options.api_url.get_secret_value(), path), body)
