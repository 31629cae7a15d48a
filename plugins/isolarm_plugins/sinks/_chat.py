"""Chat sink helpers: sanitising untrusted text against mentions, links and markup."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from isolarm.api import Alert
from isolarm.api.actions import ActionMode
from isolarm.api.message import ACTION_LINK_TEXT, STATUS_ICONS, Message, get_latest_alerts
from isolarm.api.sinks import GroupMode, GroupUpdate
from isolarm_plugins.sinks._http import HttpSink

SizeFunction = Callable[[str], int]

CODE_BLOCK = "```\n{}\n```"
_WWW_DOT = re.compile(r"(?<=www)\.", re.IGNORECASE)
_HOMOGLYPHS = str.maketrans("<>@`", "\u2039\u203a\uff20\u02cb")


class ChatSink(HttpSink):
    class Options(HttpSink.Options):
        action_link: bool = True
        """With `public_url` and no buttons, add a link by which any reader can act on the group."""

    grouped = True
    pace = 1.0

    @classmethod
    def get_group_mode(cls, options: Any) -> GroupMode:
        return "throttled"

    @classmethod
    def get_action_mode(cls, options: Any) -> ActionMode | None:
        return "link" if options.action_link else None


class ThreadedChatSink(ChatSink):
    """A chat whose follow-ups edit the first message or go in its thread."""

    @classmethod
    def get_group_mode(cls, options: Any) -> GroupMode:
        return "immediate"


def neutralize_mentions(text: str) -> str:
    return text.translate(_HOMOGLYPHS)


def neutralize_links(text: str) -> str:
    text = _WWW_DOT.sub("[.]", text.replace("://", "[:]//"))
    return text.replace("](", "] (")  # last: the inserted brackets could start a link too


def sanitize_text(text: str) -> str:
    return neutralize_links(neutralize_mentions(text))


def count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def format_title(message: Message, bold: str = "**") -> str:
    """Format the title as Markdown, with the untrusted text in a code span."""
    subject = sanitize_text(message.subject)
    mention = f" {message.mention}" if message.mention else ""
    return f"{STATUS_ICONS[message.tone]} {bold}{message.state}{bold} `{subject}`{mention}"


def format_body(message: Message, limit: int, size: SizeFunction = len, spark: bool = True) -> str:
    """Return the sanitised body, truncated so that its `size` is at most `limit`."""
    return sanitize_text(message.body(limit, lambda text: size(sanitize_text(text)), spark=spark))


def format_markdown(message: Message, limit: int, bold: str = "**") -> str:
    """Format the title, and the body as a code block of at most `limit` characters."""
    body = format_body(message, limit - len(CODE_BLOCK.format("")))
    return f"{format_title(message, bold)}\n{CODE_BLOCK.format(body)}"


def format_plain_links(message: Message) -> str:
    """Return a line for each link, for a service that detects URLs in plain text."""
    page = f"\n{message.link}" if message.link else ""
    actions = f"\n{ACTION_LINK_TEXT}: {message.offer.link}" if message.offer.link else ""
    return page + actions + "".join(f"\nRunbook: {url}" for url in message.runbooks)


def is_editable(alerts: Sequence[Alert]) -> bool:
    """Return whether `alerts` are one group or one incident, whose message may be edited."""
    return isinstance(alerts, GroupUpdate) or len(get_latest_alerts(alerts)) == 1


def needs_notification(alerts: Sequence[Alert]) -> bool:
    return not isinstance(alerts, GroupUpdate) or alerts.needs_notification
