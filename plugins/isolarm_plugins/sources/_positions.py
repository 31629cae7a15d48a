"""Strict decoding of the positions that the built-in sources store."""

from typing import Any

import msgspec

from isolarm.api import InputError


def decode_position(position: object, schema: Any) -> Any:
    """Convert a stored `position` to the type `schema`. None, for a first start, stays None.

    A mismatch raises InputError, because starting over would duplicate or skip input.
    """
    try:
        return msgspec.convert(position, schema | None, builtin_types=[bytes])
    except msgspec.ValidationError as error:
        raise InputError(f"the stored position is invalid: {error}") from None
