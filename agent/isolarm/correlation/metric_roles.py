"""Infers from a metric's name what it measures, and which direction of change is harmful."""

import functools
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from isolarm.toolkit.log_fields import is_duration

Direction = Literal["both", "up", "down"]


class Role(StrEnum):
    RESOURCE = "resource"
    FAILURE = "failure"
    LATENCY = "latency"
    TRAFFIC = "traffic"
    OTHER = "other"


_WEIGHTS = {
    Role.RESOURCE: 1.4,
    Role.FAILURE: 1.0,
    Role.LATENCY: 0.8,
    Role.OTHER: 0.7,
    Role.TRAFFIC: 0.3,
}
"""A resource is a cause, whereas latency and traffic spread to callers and callees."""
_HARMLESS_WEIGHT = 0.15
_OUTBOUND_FACTOR = 0.5
"""A measurement of calls to another service describes that service, not the caller."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\dxx")
_RESOURCES = (
    r"cpu\w*|mem|memory|rss|heap|gc|swap|disk\w*|fs|filesystem|inodes?|io|iowait|load|loadavg|fds?"
    r"|threads?|goroutines|conns?|connections|sockets?|pool|queued?|backlog|throttl\w+|pressure"
)
_RULES: list[tuple[str, Role, Direction]] = [
    (r"err|errors?|fail\w*|faults?|5xx|exceptions?|critical|panics?", Role.FAILURE, "up"),
    (r"timeouts|refused|rejected|dropped|drops|loss|restarts?|oom\w*", Role.FAILURE, "up"),
    (r"availability|success\w*|healthy|ready|^up$", Role.FAILURE, "down"),
    (rf"(?=.*\b(?:{_RESOURCES})\b).*\b(?:free|avail|available|idle)", Role.RESOURCE, "down"),
    (_RESOURCES, Role.RESOURCE, "up"),
]
_PATTERNS = [(re.compile(rf"\b(?:{words})\b"), role, harmful) for words, role, harmful in _RULES]
_LATENCY = re.compile(r"\b(?:lat|lag|rt|mrt)\b")
_TRAFFIC = re.compile(
    r"\b(?:requests?|reqs?|[qrt]ps|workload|throughput|traffic|count|calls|syscalls?|hits|ops"
    r"|bytes|packets|net|network|lines|template|[1-4]xx)\b"
)
_OUTBOUND = re.compile(r"\b(?:client|upstream|outbound|outgoing|egress|remote)\b")
_SIDE_LABELS = ("service", "span_kind")
"""Metrics derived from traces mark a caller's view of a call in one of these labels."""


def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@functools.lru_cache(4096)
def _is_outbound(name: str) -> bool:
    return bool(_OUTBOUND.search(_split_words(name)))


@functools.lru_cache(4096)
def classify_metric(name: str) -> tuple[Role, Direction, bool]:
    """Return the role of the metric `name`, its harmful direction, and whether it is outbound."""
    base_name = name.partition("{")[0]
    if base_name.startswith("template."):  # The rest of the name is a log message.
        return Role.TRAFFIC, "both", False
    words, is_outbound = _split_words(base_name), _is_outbound(base_name)
    for pattern, role, harmful in _PATTERNS:
        if pattern.search(words):
            return role, harmful, is_outbound
    if not words.endswith(" count") and (is_duration(base_name) or _LATENCY.search(words)):
        return Role.LATENCY, "up", is_outbound
    return Role.TRAFFIC if _TRAFFIC.search(words) else Role.OTHER, "both", is_outbound


def is_harmful(name: str, *, is_increase: bool) -> bool:
    return classify_metric(name)[1] != ("down" if is_increase else "up")


def compute_weight(name: str, labels: Mapping[str, str], *, is_increase: bool) -> float:
    """Return how strongly a change of the metric `name` suggests that its stream is a cause."""
    role, _, is_outbound = classify_metric(name)
    if not is_harmful(name, is_increase=is_increase):
        return _HARMLESS_WEIGHT
    is_outbound = is_outbound or any(_is_outbound(labels.get(key, "")) for key in _SIDE_LABELS)
    return _WEIGHTS[role] * (_OUTBOUND_FACTOR if is_outbound else 1.0)
