"""Decodes and validates requests, and encodes JSON responses."""

from typing import Any, TypeVar

import msgspec
from aiohttp import web
from pydantic import ValidationError

from isolarm.api import InputError, Options

_Model = TypeVar("_Model", bound=Options)


def validate_input(data: Any, model: type[_Model]) -> _Model:
    """Convert a mapping or JSON bytes to `model`. Raise `InputError` if `data` is invalid."""
    validate = model.model_validate_json if isinstance(data, bytes) else model.model_validate
    try:
        return validate(data)
    except ValidationError as error:
        messages = (
            ": ".join([*map(str, detail["loc"]), detail["msg"]]) for detail in error.errors()
        )
        raise InputError("; ".join(messages)) from None


async def read_form(request: web.Request) -> dict[str, str]:
    """Return the non-empty text fields of the request's form."""
    try:
        fields = await request.post()
    except (ValueError, LookupError):
        raise InputError("invalid form encoding") from None
    return {key: text.strip() for key, text in fields.items() if isinstance(text, str) and text}


def build_json_response(data: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(data)
    return web.Response(body=body, status=status, content_type="application/json")
