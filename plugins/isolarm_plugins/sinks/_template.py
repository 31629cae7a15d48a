"""Renders request bodies from a user's Jinja template, escaping values for the body format."""

import functools
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote_plus

import msgspec

from isolarm.api import Alert, DeliveryError
from isolarm.api.message import Message
from isolarm.util.validation import suggest_name
from isolarm_plugins.sinks._chat import sanitize_text

if TYPE_CHECKING:
    import jinja2

BodyFormat = Literal["json", "form", "text"]
CONTENT_TYPES: dict[BodyFormat, str] = {
    "json": "application/json",
    "form": "application/x-www-form-urlencoded",
    "text": "text/plain; charset=utf-8",
}
VARIABLES = (*Alert.__struct_fields__, "title", "text")
TEXT_LIMIT = 3000


def check_template(source: str) -> str:
    import jinja2.meta

    environment = _get_environment("json")
    try:
        environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the template: {error.message}") from None
    used = jinja2.meta.find_undeclared_variables(environment.parse(source))
    if unknown := sorted(used.difference(VARIABLES)):
        raise ValueError(f"unknown variable {unknown[0]}; {suggest_name(unknown[0], VARIABLES)}")
    return source


def render_template(source: str, body_format: BodyFormat, alert: Alert, zone: tzinfo) -> str:
    message = Message.of([alert], zone)
    title, text = sanitize_text(message.title), sanitize_text(message.body(TEXT_LIMIT))
    try:
        template = _get_environment(body_format).from_string(source)
        body = template.render(msgspec.to_builtins(alert), title=title, text=text)
        if body_format == "json":
            msgspec.json.decode(body)
    except Exception as error:
        raise DeliveryError(f"cannot render body as {body_format}: {error}", retry=False) from None
    return body


@functools.cache
def _get_environment(body_format: BodyFormat) -> "jinja2.Environment":
    from jinja2 import ChainableUndefined, sandbox

    def escape_value(value: Any) -> str:
        if body_format == "form":
            return quote_plus(str(value))
        if body_format == "text" or hasattr(type(value), "__html__"):  # Markup, from `tojson`
            return str(value)
        if value is None or isinstance(value, int | float):
            return msgspec.json.encode(value).decode()
        return msgspec.json.encode(str(value)).decode()[1:-1]

    return sandbox.SandboxedEnvironment(finalize=escape_value, undefined=ChainableUndefined)
