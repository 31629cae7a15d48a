"""The base of every options model, and the value types that configs share."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar
from zoneinfo import ZoneInfo

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from isolarm.util.durations import parse_duration
from isolarm.util.validation import suggest_name

_Model = TypeVar("_Model")

_COLLECTION_ERRORS = ("list_type", "tuple_type", "set_type", "frozen_set_type")
_ERROR_MESSAGES = {
    "missing": "is required",
    **dict.fromkeys(("dict_type", "model_type"), "should hold keys, each written `key: value`"),
    **dict.fromkeys(_COLLECTION_ERRORS, "should be a list: [a, b], or a - before each"),
    **dict.fromkeys(("int_parsing", "int_from_float"), "should be a whole number, such as 10000"),
    "float_parsing": "should be a number with no unit, such as 1500.5",
    "string_type": "should be text: put it in quotes",
    "url_parsing": "should be an address that starts with https:// or http://",
    "zoneinfo_str": "should name a time zone, such as Europe/Lisbon or UTC",
}
"""Replacements, by error type, for pydantic messages that refer to Python types."""


class Options(pydantic.BaseModel):
    """A section of the config. A field's docstring is its documentation."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _rewrite_errors(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return _validate_with_single_values(value, validate)
        except pydantic.ValidationError as error:
            details = []
            for item in error.errors():
                context = {"message": _format_error(item, cls.model_fields)}
                rewritten = PydanticCustomError("rewritten", "{message}", context)
                details.append(InitErrorDetails(type=rewritten, loc=item["loc"], input=None))
            raise error.from_exception_data(error.title, details, hide_input=True) from None


def _validate_with_single_values(section: Any, validate: Callable[[Any], _Model]) -> _Model:
    """Validate `section`, accepting a single value for a key whose type is a collection."""
    try:
        return validate(section)
    except pydantic.ValidationError as error:
        wrapped = {
            item["loc"][0]: [item["input"]]
            for item in error.errors()
            if item["type"] in _COLLECTION_ERRORS
            and len(item["loc"]) == 1
            and isinstance(item["input"], str | int | float)
            and ", " not in str(item["input"])  # probably a list without its brackets
        }
        if not (wrapped and isinstance(section, dict)):
            raise
    return validate(section | wrapped)


def _format_error(error: ErrorDetails, valid_keys: Iterable[str]) -> str:
    if error["type"] == "rewritten":  # by a nested section
        return error["msg"]
    if error["type"] == "extra_forbidden":
        return f"unknown key; {suggest_name(str(error['loc'][-1]), valid_keys)}"
    if error["input"] is None:
        return "has no value"
    message = re.sub(r"^(Value error,|Input) | after validation", "", error["msg"])
    return _ERROR_MESSAGES.get(error["type"], message)


def _resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    return directory / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)


def _read_secret_file(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, dict) and set(value) == {"file"}:
        path = _resolve_config_path(Path(str(value["file"])), info)
        try:
            return path.read_text(encoding="utf-8-sig").strip()
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return value


Duration = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(parse_duration, json_schema_input_type=str | float),
]
"""Seconds, written as `10s`, `5m`, `1h30m` or a number."""

ConfigPath = Annotated[Path, AfterValidator(_resolve_config_path)]
"""A path. A relative path is resolved against the config file's directory."""

Secret = Annotated[
    SecretStr, BeforeValidator(_read_secret_file, json_schema_input_type=str | dict[str, str])
]
"""A string that is redacted in all output, given inline or as `{file: PATH}`."""

Zone = ZoneInfo
"""A time zone, by its IANA name."""
