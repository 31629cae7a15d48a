"""Formatting of numbers, names and bounded text. `status` imports this, so keep it light."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

_MAX_DIGITS = 17
"""Significant digits that distinguish any two float64 values."""


def truncate_text(text: str, limit: int, size: Callable[[str], int] = len) -> str:
    """Truncate `text`, with an ellipsis, until `size(text)` is at most `limit`."""
    if size(text) <= limit:
        return text
    length = min(len(text), limit - 1)
    while length > 0 and (excess := size(text[:length] + "…") - limit) > 0:
        length -= max(1, min(excess, length // 8))
    return text[: max(length, 0)] + "…"


def format_number(value: float, digits: int = 3) -> str:
    """Round `value` to `digits` significant digits: `912`, `0.0042`, `12,400`, `3.2G`."""
    if 1e6 <= abs(value) < 1e15 and digits <= 5:
        thousands = int(math.log10(abs(value))) // 3
        return format_number(value / 1000**thousands, digits) + "MGT"[thousands - 2]
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value + 0.0:,.{digits}g}"


def format_distinct_numbers(numbers: Sequence[float]) -> list[str]:
    """Format `numbers` with the fewest digits, at least 3, that distinguish unequal values."""
    for digits in range(3, _MAX_DIGITS + 1):
        formatted = [format_number(number, digits) for number in numbers]
        if len(set(formatted)) == len(set(numbers)):
            break
    return formatted


def format_stream_name(source: str, labels: Mapping[str, str]) -> str:
    """Return a stream's display name, such as `app host=web-3`."""
    return " ".join([source, *map("=".join, labels.items())])


def format_labeled_name(name: str, labels: Iterable[tuple[str, str]]) -> str:
    """Return `name{a=1,b=2}`, or `name` if there are no `labels`.

    The format must not change: incident ids and model seeds hash it, and metric names contain it.
    """
    pairs = ",".join(map("=".join, labels))
    return f"{name}{{{pairs}}}" if pairs else name


def format_age(seconds: float) -> str:
    """Round `seconds` down to the largest unit that fits twice: `45 s`, `90 min`, `3 d`."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds:,.0f} {unit}"
    return f"{max(seconds, 0) // 1:.0f} s"


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, pluralized if necessary: `1 row`, `1,200 rows`, `3 series`."""
    suffix = "" if count == 1 or noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_counts(counts: Mapping[str, int]) -> str:
    """List the non-zero `counts` in descending order: `1,200 records, 3 unparsed`."""
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{count:,} {name}" for name, count in ranked if count)
