"""Find the addresses and field values that most lines of a burst have in common."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from isolarm.api.findings import DominantValue
from isolarm.engine.logs.evidence import SampledRecord
from isolarm.toolkit.log_fields import is_duration
from isolarm.util.masking import MASK

_Key = tuple[Literal["client", "address", "field"], str | None]
"""The `role` and `field` of a `DominantValue`."""

_MIN_LINES = 5
_MIN_FRACTION = 0.6
_MAX_PROBABILITY = 0.02
"""Under _MIN_LINES, the lines must all share a value that is this unlikely in the baseline."""
_MAX_RESULTS = 3
_CLIENT: _Key = ("client", None)
_ADDRESS: _Key = ("address", None)
_CLIENT_FIELDS = {"client", "client_ip", "ip", "remote_addr", "remote_ip", "rhost", "src", "src_ip"}
_IGNORED_FIELDS = {
    *("agent", "bytes", "level", "method", "pid", "program", "protocol", "repeat_count", "stream")
}
_LOOPBACK_PREFIXES = ("127.", "::1")
_ADDRESS_PATTERN = re.compile(
    r"(?P<origin>\b(?:from|client|by|rhost|src|peer)\W{1,3})?(?<![\w.:])"
    r"(?P<address>\d{1,3}(?:\.\d{1,3}){3}|(?=[\da-f:]*::|(?:[\da-f]+:){7})[\da-f:]{3,39})(?!\w)",
    re.IGNORECASE,
)
_PAIR_PATTERN = re.compile(r"\b(?:([A-Za-z_][\w.]{0,30})=|(user) (?!from\b))\"?([^\s,;\"()\[\]]+)")


def find_dominant_values(
    burst: list[SampledRecord], baseline: list[SampledRecord]
) -> list[DominantValue]:
    """Return the values that are frequent in `burst` but not in `baseline`, clients first."""
    total = sum(record.weight for record in burst)
    fractions: Counter[tuple[_Key, str]] = Counter()
    for record in burst:
        fractions.update(dict.fromkeys(_extract_values(record), record.weight / total))
    value_counts = Counter(pair for record in baseline for pair in set(_extract_values(record)))
    key_counts = Counter(key for record in baseline for key in dict(_extract_values(record)))

    distinct_counts = Counter(key for key, _ in value_counts)

    def is_distinctive(key: _Key, value: str) -> bool:
        if key_counts[key] < _MIN_LINES:
            is_identity = key in (_CLIENT, _ADDRESS, ("field", "user"))
            return (
                is_identity
                and len(burst) >= _MIN_LINES
                and not value.startswith(_LOOPBACK_PREFIXES)
            )
        if len(burst) >= _MIN_LINES:
            return value_counts[key, value] / key_counts[key] < fractions[key, value] / 2
        # The more distinct values a field has, the likelier is one that the baseline lacks.
        probability = (value_counts[key, value] or distinct_counts[key]) / key_counts[key]
        return (
            math.isclose(fractions[key, value], 1) and probability ** len(burst) <= _MAX_PROBABILITY
        )

    candidates = [
        (key != _CLIENT, -fraction, key, value)
        for (key, value), fraction in fractions.items()
        if fraction >= _MIN_FRACTION and MASK not in value and is_distinctive(key, value)
    ]
    by_value: dict[str, DominantValue] = {}
    for *_, key, value in sorted(candidates):
        by_value.setdefault(value, DominantValue(min(fractions[key, value], 1.0), *key, value))
    return list(by_value.values())[:_MAX_RESULTS]


def _extract_values(record: SampledRecord) -> Iterator[tuple[_Key, str]]:
    """Yield the record's fields, and the addresses and `name=value` pairs in its message."""
    for match in _ADDRESS_PATTERN.finditer(record.message):
        yield _CLIENT if match["origin"] else _ADDRESS, match["address"]
    pairs = [(name or user, value) for name, user, value in _PAIR_PATTERN.findall(record.message)]
    for name, value in [*record.fields.items(), *pairs]:
        # A server error's status is in the headline.
        is_stated = record.status >= 500 and value == str(record.status)
        if (
            name not in _IGNORED_FIELDS
            and value not in ("", "-")
            and not (is_stated or is_duration(name))
        ):
            yield _CLIENT if name in _CLIENT_FIELDS else ("field", name), value
