"""Infers the time, the metric name and the labels from the keys of a JSON object."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from isolarm.toolkit.tables import names
from isolarm.util.masking import is_secret_name

JsonObject = dict[str, Any]

_TIME_TEXT = re.compile(
    r"[1-3]\d{9}(?:\d{3}){0,3}(?:\.\d+)?$|\d{4}-\d\d-\d\d|.{6,20}[ T]\d\d?:\d\d|\d{8}T\d{4}"
)
_TIME_KEYS = (
    "|".join([*names.TIME_NAMES, "clock"]),
    r"from|begin.*",
    r"(?!start).*(?:time|stamp|date|epoch|_at).*|end|to",
    r"start.*|key|key_as_string|x",
)
"""Patterns of the keys that can hold a point's time, in order of preference."""
_NAME_KEYS = ("metric_name", "metric", "metric_id", "label", "target", "name", "alias", "chart")
_LABEL_CONTAINERS = re.compile(
    r"metric|labels|tags?|tag_set|group_tags|dimensions?|dimension_map|attributes|resource|scope"
    r"|metadatavalues|facet|group"
)
_IDENTITY_KEYS = re.compile(r"nodename|key|entity_id|plugin|type_instance|plugin_instance")
_DESCRIPTIVE_KEYS = re.compile(r"units?|type|kind|timezone|interval|flags|ns|statistics?|version")
_LOG_KEYS = frozenset({"message", "msg", "log", "level", "severity", "severitytext", "body"})
_VALUE_WRAPPERS = frozenset({"value", "values", "fields", "aggregation", "data"})
_VALUE_KEYS = re.compile(r"val|[vy]|(?:double_|int64_|metric_)?values?|as_(?:double|int)")


class Scope(NamedTuple):
    """What the enclosing objects say about the series in them."""

    name: str = ""
    labels: tuple[tuple[str, str], ...] = ()

    def add_labels(self, labels: dict[str, str]) -> "Scope":
        return Scope(self.name, tuple(sorted((dict(self.labels) | labels).items())))

    def format_name(self, field: str) -> str:
        """Return the metric name for the numbers at the dotted key `field`."""
        return ".".join(filter(None, [self.name, _shorten_field(field)])) or "value"


@functools.lru_cache(maxsize=4096)
def _shorten_field(field: str) -> str:
    """Remove the components that only mean `value`."""
    parts = field.split(".")
    if _VALUE_KEYS.fullmatch(names.normalize_name(parts[-1])):
        parts.pop()
    return ".".join(part for part in parts if part not in _VALUE_WRAPPERS)


def is_time_value(value: Any) -> bool:
    """Return whether `value` looks like a Unix time, in any unit, or like a timestamp."""
    return isinstance(value, str | int | float) and bool(_TIME_TEXT.match(str(value)))


@functools.lru_cache(maxsize=4096)
def rank_time_key(key: str) -> int | None:
    """Return the preference for the dotted `key` as a time, lowest first; None if it is none."""
    name = names.normalize_name(key.rpartition(".")[2])
    return next((rank for rank, keys in enumerate(_TIME_KEYS) if re.fullmatch(keys, name)), None)


def find_time(fields: JsonObject) -> str | None:
    """Return the timestamp among the flattened `fields`, joining a date and a time of day."""
    candidates = [
        (rank, key)
        for key, value in fields.items()
        if (rank := rank_time_key(key)) is not None and is_time_value(value)
    ]
    if not candidates:
        return None
    _, key = min(candidates, key=lambda candidate: candidate[0])
    text, prefix = str(fields[key]), key.removesuffix("date")
    if prefix != key and ":" not in text and ":" in str(fields.get(f"{prefix}time")):
        return f"{text} {fields[f'{prefix}time']}{' UTC' if fields.get(f'{prefix}utc') else ''}"
    return text


def is_log_record(fields: JsonObject) -> bool:
    """Return whether `fields` has a message or a level, as text."""
    return any(
        value and isinstance(value, str | dict) and key.rpartition(".")[2].lower() in _LOG_KEYS
        for key, value in fields.items()
    )


@functools.lru_cache(maxsize=4096)
def is_label_container(key: str) -> bool:
    return bool(_LABEL_CONTAINERS.fullmatch(names.normalize_name(key)))


@functools.lru_cache(maxsize=4096)
def infer_point_role(key: str) -> str:
    """Return "name", "label", "unused", or "any" if the type of the value decides."""
    last = key.rpartition(".")[2]
    name = names.normalize_name(last)
    if names.is_per_row_name(last) or is_secret_name(last) or _DESCRIPTIVE_KEYS.fullmatch(name):
        return "unused"
    if name in ("metric", "metric_name", "name") and last == key:
        return "name"
    return "label" if names.is_numeric_label_name(last) or name == "facet" else "any"


def extend_scope(scope: Scope, node: JsonObject) -> Scope:
    """Return `scope` with the metric name and the labels that `node` gives to its descendants."""
    labels: dict[str, str] = {}
    by_name = {names.normalize_name(key): value for key, value in node.items() if key != "__name__"}
    for key, value in node.items():
        name = names.normalize_name(key)
        if is_label_container(key):
            labels.update(iter_labels(key, value))
        elif (
            (names.is_entity_name(name) or _IDENTITY_KEYS.fullmatch(name))
            and isinstance(value, str | int)
            and not is_time_value(value)
        ):
            labels[key] = str(value)
    candidates = [labels.pop("__name__", None), *(_get_text(by_name.get(k)) for k in _NAME_KEYS)]
    if (name := next(filter(None, candidates), scope.name)) == labels.get("name"):
        del labels["name"]
    return Scope(name, scope.labels).add_labels(labels)


def _get_text(value: Any) -> str | None:
    """Return text that may be wrapped, as in `{"value": "CPU"}` or `{"stringValue": "a"}`."""
    if isinstance(value, dict):
        wrapped = (key for key in value if key.lower().endswith("value"))
        value = value.get(next(wrapped, "type" if "/" in str(value.get("type")) else ""))
    return str(value) if isinstance(value, str | int | float) else None


def iter_labels(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield the labels in the container `value`: a map, `name:value` texts or name-value pairs."""
    if isinstance(value, dict):
        has_nested = bool(value.keys() & {"labels", "attributes"})
        for name, child in value.items():
            if has_nested:
                yield from iter_labels(name, child) if is_label_container(name) else ()
            elif (text := _get_text(child)) and not is_secret_name(name) and key != "scope":
                yield name, text
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict) or key != "labels":  # such texts are column names
                yield from _iter_pair(key, item)
    elif isinstance(value, str) and key != "metric":
        for item in value.split(","):
            yield from _iter_pair(key, item)


def _iter_pair(key: str, item: Any) -> Iterator[tuple[str, str]]:
    name = text = None
    if isinstance(item, dict):
        lowered = {field.lower(): value for field, value in item.items()}
        name = _get_text(lowered.get("key", lowered.get("name")))
        text = _get_text(lowered.get("value"))
    elif isinstance(item, str) and item != "*":
        name, text = item.split(":", 1) if ":" in item else (key, item)
    if name and text and not is_secret_name(name):
        yield name, text
