"""Signed, expiring tokens, each of which permits actions on one occurrence of one group.

A token is `SCOPE_GROUP_EXPIRY+COUNT+NONCE_SIGNATURE`, within the 64 bytes of a Telegram button.
The signature also covers the sink's name and the group's first incident, which a reopening changes.
"""

import hmac
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from isolarm.api import Group, InputError
from isolarm.api.groups import ActionKind
from isolarm.correlation.correlator import Correlator
from isolarm.state import Record, SavedDict, State

LIFETIME_SECONDS = 24 * 3600
MAX_USED_TOKENS = 10_000
_MAX_INCIDENT_COUNT = 0xFFFF
_LINK_SCOPE = "ln"
_TOKEN = re.compile(
    r"(([a-z]{2})_(\w+)_([0-9a-f]{8})([0-9a-f]{4})[0-9a-f]{3})_([0-9a-f]{32})", re.ASCII
)
_SCOPES: dict[ActionKind, str] = {
    "acknowledge": "ak",
    "unacknowledge": "un",
    "silence": "si",
    "false_alarm": "fa",
    "accept": "ac",
}
_ACTIONS_BY_SCOPE = {scope: action for action, scope in _SCOPES.items()}


class InvalidTokenError(InputError):
    """A token is forged, expired or used."""


class UnknownTokenError(InvalidTokenError):
    """A token's signature matches none of the given sinks."""


class Grant(NamedTuple):
    """A verified token."""

    sink: str
    group_id: str
    action: ActionKind | None
    """None for a link, which permits each action once."""
    expires_at: int
    signature: str
    incident_count: int
    """The number of members that the group had in the token's message."""


class ActionTokens:
    def __init__(self, correlator: Correlator, state: State) -> None:
        self._correlator = correlator
        self._key = Record(state, "key", bytes, b"")
        self._used = SavedDict(state.get_child("used"), str, int)
        """The expiry time of each token, by its signature and the action that it was used for."""
        if not self._key.value:
            self.renew_key()

    def renew_key(self) -> None:
        """Invalidate every token."""
        self._key.save(secrets.token_bytes(32))
        self._used.clear()

    def create_token(self, sink: str, group: Group, action: ActionKind | None, now: float) -> str:
        """Return the token of the button for `action`, or of a link if `action` is None."""
        scope = _SCOPES[action] if action else _LINK_SCOPE
        expiry, count = int(now) + LIFETIME_SECONDS, min(group.incident_count, _MAX_INCIDENT_COUNT)
        claims = f"{scope}_{group.id}_{expiry:08x}{count:04x}{secrets.randbits(12):03x}"
        return f"{claims}_{self._sign_claims(claims, sink, group.id)}"

    def verify_token(self, token: str, sinks: Iterable[str], now: float) -> Grant:
        """Return the grant of an unexpired `token` that was created for one of `sinks`."""
        if match := _TOKEN.fullmatch(token):
            claims, scope, group_id, expiry, count, signature = match.groups()
            for sink in sinks:
                if hmac.compare_digest(signature, self._sign_claims(claims, sink, group_id)):
                    if now >= (expires_at := int(expiry, 16)):
                        raise InvalidTokenError("this link or button has expired")
                    action = _ACTIONS_BY_SCOPE.get(scope)
                    return Grant(sink, group_id, action, expires_at, signature, int(count, 16))
        raise UnknownTokenError(
            "this link or button is not valid, or its group has since reopened or expired"
        )

    def check_unused(self, grant: Grant, action: ActionKind, now: float) -> None:
        for key in [key for key, expires_at in self._used.items() if expires_at <= now]:
            del self._used[key]
        if f"{grant.signature} {action}" in self._used:
            raise InvalidTokenError("this link or button has already been used")
        if len(self._used) >= MAX_USED_TOKENS:
            raise InputError(f"the limit of {MAX_USED_TOKENS} actions from chat a day is reached")

    def mark_used(self, grant: Grant, action: ActionKind) -> None:
        self._used[f"{grant.signature} {action}"] = grant.expires_at

    def _sign_claims(self, claims: str, sink: str, group_id: str) -> str:
        first_incident = next(iter(self._correlator.list_incident_ids(group_id)), "")
        message = f"{claims} {first_incident} {sink}".encode()
        return hmac.digest(self._key.value, message, "sha256").hex()[:32]
