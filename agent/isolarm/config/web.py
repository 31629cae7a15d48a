"""The config's `web` section."""

import re
from typing import Annotated

from pydantic import AfterValidator

from isolarm.api import Options


def _normalize_address(text: str) -> str:
    match = re.fullmatch(r"(?:([\w.-]+|\[[\w:.%]+\]):)?([0-9]{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise ValueError("write a host and a port, such as 127.0.0.1:9717 or [::1]:9717")
    return f"{match[1] or '127.0.0.1'}:{match[2]}"


class WebSettings(Options):
    listen: Annotated[str, AfterValidator(_normalize_address)] = "127.0.0.1:9717"
    """The address and port of the page. A port alone is on loopback."""
    hosts: list[str] = []
    """More names by which the page may be called, besides this machine's and `public_url`'s."""

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)
