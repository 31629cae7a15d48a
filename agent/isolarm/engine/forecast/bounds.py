"""The bounds that a metric must not reach: the user's limits, or those that its name implies."""

import math
import re
from typing import NamedTuple

from isolarm.api import Series
from isolarm.api.alerts import Severity
from isolarm.engine.detection.settings import DetectSettings

_RESOURCE_WORDS = {"disk", "filesystem", "fs", "inode", "inodes", "mem", "memory", "ram", "swap"}
_PERCENT_WORDS = {"percent", "percentage", "pct", "%"}
_FREE_WORDS = {"free", "avail", "available"}
_ACTIVITY_WORDS = {"io", "busy", "idle", "time", "read", "write", "cache", "cached", "pressure"}
"""A percentage named with one of these measures activity, not capacity."""


class Bound(NamedTuple):
    sign: int
    """1 for an upper bound, -1 for a lower one."""
    value: float
    severity: Severity
    """The severity of an incident shortly before the bound is reached."""


def list_bounds(metric: str, settings: DetectSettings) -> list[Bound]:
    """Return at most one upper and one lower bound. A limit replaces a known bound on its side."""
    rule = settings.get_rule(Series(metric))
    if rule.ignore or not rule.forecast:
        return []
    bounds = {bound.sign: bound for bound in _list_known_bounds(metric)}
    for sign, limit in ((1, rule.high), (-1, rule.low)):
        if math.isfinite(limit):
            bounds[sign] = Bound(sign, limit, rule.limit_severity)
    return list(bounds.values())


def _list_known_bounds(metric: str) -> list[Bound]:
    name = metric.partition("{")[0]
    words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|%", name)}
    if not (words & _RESOURCE_WORDS and words & _PERCENT_WORDS) or words & _ACTIVITY_WORDS:
        return []
    return [Bound(-1, 0.0, "critical") if words & _FREE_WORDS else Bound(1, 100.0, "critical")]
