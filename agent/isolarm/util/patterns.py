"""Runs users' regular expressions in bounded time."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, TypeAlias

import regex

MAX_SECONDS = 0.1
"""The CPU time after which one search is abandoned."""
THROTTLED_SECONDS = 0.0005
"""The limit for one search while the pattern's budget is exhausted."""
_BUDGET_SECONDS = 1.0
_BUDGET_REFILL_RATE = 0.05
"""The fraction of elapsed time that a pattern may spend in searches over `THROTTLED_SECONDS`."""

# `regex` would read some of the braces that are literal in `re` as fuzzy matching.
_LITERAL_BRACE = re.compile(r"\\N\{|\\.|(\{)(?!\d*,?\d*\})", re.DOTALL)

Match: TypeAlias = "regex.Match[str]"


class BoundedPattern:
    """A pattern in the syntax of `re`. A slow text fails, without affecting the other texts."""

    def __init__(self, pattern: str, option: str) -> None:
        """`option` names the pattern in counts of timeouts; the pattern itself may be secret."""
        escaped = _LITERAL_BRACE.sub(lambda match: r"\{" if match[1] else match[0], pattern)
        self.compiled = regex.compile(escaped, regex.VERSION0)
        self._reason = f"max_pattern_time ({option})"
        self._timeout_count = 0
        self._budget, self._budget_time = _BUDGET_SECONDS, monotonic()

    def search(self, text: str, end: int | None = None) -> "Match | None":
        """Search `text[:end]`. A timeout counts as no match."""
        result: Match | None = self._run(self.compiled.search, text, 0, end)
        return result

    def match(self, text: str, start: int, end: int) -> "Match | None":
        """Match at the start of `text[start:end]`. A timeout counts as no match."""
        result: Match | None = self._run(self.compiled.match, text, start, end)
        return result

    def sub(self, replacement: str, text: str) -> str:
        """Replace each match. After a timeout, replace the entire `text`."""
        result: str | None = self._run(self.compiled.sub, replacement, text)
        return replacement if result is None else result

    def _run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        start_time = monotonic()
        if self._budget < _BUDGET_SECONDS:
            refill = (start_time - self._budget_time) * _BUDGET_REFILL_RATE
            self._budget, self._budget_time = self._budget + refill, start_time
        timeout = MAX_SECONDS if self._budget > 0 else THROTTLED_SECONDS
        try:
            # Releasing the GIL for each line would cost more than the search.
            return method(*arguments, concurrent=False, timeout=timeout)
        except (TimeoutError, MemoryError):
            self._timeout_count += 1
            return None
        finally:
            end_time = monotonic()
            if timeout == MAX_SECONDS and end_time - start_time > THROTTLED_SECONDS:
                spent = min(end_time - start_time, MAX_SECONDS)
                self._budget = min(self._budget, _BUDGET_SECONDS) - spent
                self._budget_time = end_time


def pop_timeouts(patterns: Iterable[BoundedPattern]) -> Counter[str]:
    """Return and reset the timeout counts of `patterns`, by a skip reason that names each."""
    counts: Counter[str] = Counter()
    for pattern in patterns:
        if pattern._timeout_count:
            counts[pattern._reason], pattern._timeout_count = pattern._timeout_count, 0
    return counts
