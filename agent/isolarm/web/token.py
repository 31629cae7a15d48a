"""The API token, and the signed tickets that replace it in a browser.

Sign-in links and session cookies contain a ticket that expires, never the token itself.
"""

import hashlib
import hmac
import secrets
from pathlib import Path
from typing import Literal

from isolarm.api import InputError
from isolarm.util.files import write_private_file

FILE_NAME = "token"
MIN_LENGTH = 16
Purpose = Literal["link", "session"]
LIFETIMES: dict[Purpose, int] = {"link": 15 * 60, "session": 30 * 86400}


class Token:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE_NAME
        if not self._path.exists():
            try:
                self.renew()
            except OSError:  # such as a full disk: use an in-memory token until the next start
                self.text = secrets.token_urlsafe(32)
                return
        self.text = self._path.read_text(encoding="utf-8-sig", errors="replace").strip()
        if len(self.text) < MIN_LENGTH:
            raise InputError(f"{self._path} has fewer than {MIN_LENGTH} characters: delete it")

    @property
    def cookie_name(self) -> str:
        """A name unique to this token, because browsers share cookies between ports."""
        return f"isolarm-{self._sign('cookie')[:8]}"

    def renew(self) -> None:
        """Replace the token atomically, which invalidates every link and session."""
        text = secrets.token_urlsafe(32)
        write_private_file(self._path, f"{text}\n")
        self.text = text

    def matches(self, text: str) -> bool:
        return _compare_secrets(text, self.text)

    def create_ticket(self, purpose: Purpose, now: float) -> str:
        expiry = f"{int(now) + LIFETIMES[purpose]:x}"
        return f"{expiry}.{self._sign(f'{purpose} {expiry}')}"

    def verify_ticket(self, ticket: str, purpose: Purpose, now: float) -> bool:
        expiry, _, signature = ticket.partition(".")
        return _compare_secrets(signature, self._sign(f"{purpose} {expiry}")) and now < int(
            expiry, 16
        )

    def _sign(self, text: str) -> str:
        message = text.encode(errors="replace")
        return hmac.new(self.text.encode(), message, hashlib.sha256).hexdigest()[:32]


def _compare_secrets(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode())
