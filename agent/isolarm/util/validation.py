"""Helpers for validating config values and command arguments."""

import difflib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint with the closest match for `name`, or with all `valid_names` if none is."""
    choices = sorted(valid_names)
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"did you mean {matches[0]}?" if matches else f"expected {', '.join(choices) or 'none'}"


def as_list(value: Any) -> Any:
    """Wrap a scalar `value` in a list. Reject a string that looks like a list without brackets."""
    if isinstance(value, str) and ", " in value:
        raise ValueError('write several values as [a, b], or one that holds a comma as ["a, b"]')
    return value if isinstance(value, list | tuple) else [value]


def check_secret_url(url: SecretStr) -> SecretStr:
    text = url.get_secret_value()
    with suppress(ValueError):
        parts = urlsplit(text)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_http and text.isprintable() and " " not in text:
            return url
    raise ValueError("should be a URL that starts with https:// or http:// and has no spaces")
