"""Offers actions in chat messages, and applies the clicks on their buttons and links."""

import time
from typing import get_args
from urllib.parse import quote

import structlog

from isolarm.alerting.action_tokens import Grant, InvalidTokenError, UnknownTokenError
from isolarm.api import Group, InputError
from isolarm.api.actions import ActionMode, ActionOffer, Button, Click
from isolarm.api.groups import ActionKind
from isolarm.api.message import describe_action
from isolarm.delivery.settings import SinkSpec
from isolarm.delivery.sink_worker import EngineCall
from isolarm.query.actions import MAX_USER_LENGTH, ActionRequest
from isolarm.query.service import QueryService
from isolarm.util.formatting import truncate_text
from isolarm.util.masking import to_printable

LINK_PATH, CALLBACK_PATH = "/act/", "/callbacks/"
_LABELS: dict[ActionKind, str] = {
    "acknowledge": "Acknowledge",
    "unacknowledge": "Undo acknowledgement",
    "silence": "Silence for an hour",
    "false_alarm": "False alarm",
    "accept": "Accept as normal",
}

log = structlog.get_logger()


class ChatActions:
    """The async methods are for the event loop, and the others for the engine's thread."""

    def __init__(self, queries: QueryService, call: EngineCall, *, has_page: bool) -> None:
        self._queries, self._call, self._has_page = queries, call, has_page
        self._alerts, self._tokens = queries.alerts, queries.alerts.action_tokens

    def create_offer(self, sink: str, group: Group) -> ActionOffer:
        mode, public_url = self._get_mode(sink), self._alerts.settings.public_url
        base_url = str(public_url).rstrip("/") if public_url and self._has_page else None
        labels, now = self.list_actions(group), time.time()
        if not (mode and labels) or (mode != "listener" and base_url is None):
            return ActionOffer()
        if mode == "link":
            token = self._tokens.create_token(sink, group, None, now)
            return ActionOffer(link=f"{base_url}{LINK_PATH}{token}")
        buttons = [
            Button(action, label, self._tokens.create_token(sink, group, action, now))
            for action, label in labels.items()
        ]
        callback_url = f"{base_url}{CALLBACK_PATH}{quote(sink, safe='')}"
        return ActionOffer(buttons, callback_url if mode == "callback" else None)

    def list_actions(self, group: Group) -> dict[ActionKind, str]:
        """Return the label of each action that applies to `group` in its current state."""
        if group.status == "resolved" or self._alerts.groups.get_group(group.id) is None:
            return {}
        excluded = {"acknowledge" if group.acknowledged_by else "unacknowledge"}
        if not any(
            map(self._alerts.store.get, self._alerts.correlator.list_incident_ids(group.id))
        ):
            excluded |= {"false_alarm"}  # Health alerts take no feedback.
        if not self._queries.actions.list_acceptable_ids(group):
            excluded |= {"accept"}
        return {action: label for action, label in _LABELS.items() if action not in excluded}

    def find_linked_group(self, token: str) -> Group:
        """Return the group of a link's `token`. Nothing changes."""
        return self._queries.actions.find_group(self._verify_link(token).group_id)

    def apply_link(self, token: str, action: str, user: str) -> str:
        """Apply an action from the confirmation page, where `user` is not authenticated."""
        grant = self._verify_link(token)
        for kind in get_args(ActionKind):
            if kind == action:
                return self._apply_grant(grant, kind, user, f"link in {grant.sink}")
        raise InputError(f"action must be one of {', '.join(_LABELS)}")

    def apply_click(self, sink: str, click: Click) -> str:
        """Apply a click that arrived through `sink`, or raise `InputError`."""
        specs, mode = self._alerts.sinks, self._get_mode(sink)
        peers = [
            name
            for name in (self._list_sinks(mode) if mode else ())
            if name == sink or (click.is_shared and specs[name].plugin is specs[sink].plugin)
        ]
        grant = self._tokens.verify_token(click.token, peers, time.time())
        if grant.action is None:
            raise InvalidTokenError("a link's token is not valid for a button")
        return self._apply_grant(grant, grant.action, click.user, grant.sink)

    async def handle_click(self, sink: str, click: Click) -> str:
        """Apply and commit a click, and return its outcome or the reason for refusing it."""
        try:
            return await self._call(lambda: self.apply_click(sink, click), commit=True)
        except InputError as error:
            if click.is_tentative and isinstance(error, UnknownTokenError):
                return ""
            log.warning("click refused", sink=sink, reason=str(error))
            return f"Refused: {error}."

    def _apply_grant(self, grant: Grant, action: ActionKind, user: str, origin: str) -> str:
        self._tokens.check_unused(grant, action, time.time())
        # The name is truncated separately, so that a long one cannot displace its origin.
        name = truncate_text(to_printable(user).strip() or "anonymous", MAX_USER_LENGTH // 2)
        actor = truncate_text(f"{name} via {origin}", MAX_USER_LENGTH)
        previous_actions = self._queries.actions.find_group(grant.group_id).actions
        request = ActionRequest(action=action, user=actor)
        group = self._queries.actions.apply(grant.group_id, request, grant.incident_count)
        self._tokens.mark_used(grant, action)
        is_partial = (
            action in ("false_alarm", "accept") and group.incident_count > grant.incident_count
        )
        note = " Incidents that joined after this message are unchanged." if is_partial else ""
        if group.actions == previous_actions:
            return f"Nothing changed: that had already been done.{note}"
        log.info("action from chat", group=group.id, action=action, user=actor)
        return describe_action(group.actions[-1], self._alerts.zone) + note

    def _verify_link(self, token: str) -> Grant:
        grant = self._tokens.verify_token(token, self._list_sinks("link"), time.time())
        if grant.action is not None:
            raise InvalidTokenError("a button's token is not valid for a link")
        return grant

    def _list_sinks(self, mode: ActionMode | None) -> list[str]:
        return [name for name in self._alerts.sinks if self._get_mode(name) == mode]

    def _get_mode(self, sink: str) -> ActionMode | None:
        spec: SinkSpec | None = self._alerts.sinks.get(sink)
        return spec.plugin.get_action_mode(spec.options) if spec else None
