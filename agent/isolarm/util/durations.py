"""Parsing, formatting and waiting for durations in seconds."""

import re
import time

UNIT_SECONDS = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_DURATION_PART = re.compile(
    r"(\d+(?:\.\d+)?)\s*(ms|w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?"
    r"|s(?:ec(?:ond)?s?)?)\s*",
    re.IGNORECASE,
)


def parse_duration(value: object) -> float:
    """Convert a number, or text such as `90s` or `1h30m`, to seconds."""
    text = str(value).strip()
    if text and not _DURATION_PART.sub("", text):
        return sum(
            float(number) * UNIT_SECONDS["ms" if unit == "ms" else unit[0]]
            for number, unit in _DURATION_PART.findall(text.lower())
        )
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a duration such as 10s, 5m or 1h30m") from None


def format_duration(seconds: float) -> str:
    """Format `seconds` with its two largest units: `1h30m`, `45s`."""
    if seconds < 60:
        return f"{seconds:.3g}s"
    parts: list[str] = []
    remainder = round(seconds)
    for unit in "dhms":
        count, remainder = divmod(remainder, int(UNIT_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def sleep_until_next_period(period: float, min_delay: float = 0.0) -> float:
    """Sleep until the next multiple of `period` after `min_delay`, and return that Unix time."""
    deadline = ((time.time() + min_delay) // period + 1) * period
    time.sleep(max(0.0, deadline - time.time()))
    # A clock step or a suspend during the sleep can skip periods.
    return deadline + int((time.time() - deadline) / period) * period
