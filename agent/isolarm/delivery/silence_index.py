"""Finds the silences that match a stream, without testing each silence."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, Protocol, TypeVar

_WILDCARD = re.compile(r"\[.*\]|[*?]", re.DOTALL)
_MAX_LITERAL_LENGTH = 32
_CACHE_SIZE = 1 << 17

_Key = tuple[str | None, str]
"""The name of a label, or None for the source, and text that its value must contain."""


class StreamSelector(Protocol):
    @property
    def source(self) -> list[str]: ...

    @property
    def labels(self) -> dict[str, list[str]]: ...

    @property
    def is_exact(self) -> bool: ...

    def matches_stream(self, source: str, labels: Mapping[str, str]) -> bool: ...


_Silence = TypeVar("_Silence", bound=StreamSelector)


class SilenceIndex(Generic[_Silence]):
    """An immutable inverted index, from the literal text in patterns to silences."""

    def __init__(self, silences: Iterable[_Silence]) -> None:
        groups: dict[str, list[_Silence]] = defaultdict(list)
        for silence in silences:
            groups[repr((silence.source, silence.labels, silence.is_exact))].append(silence)
        self._groups = list(groups.values())
        """The silences of a group have the same patterns, so only the first is tested."""
        conditions = [_list_conditions(group[0]) for group in self._groups]
        counts = Counter(key for group in conditions for keys in group for key in keys)
        counts.update({key: len(conditions) for key in counts if not key[1]})  # matches any value
        self._groups_by_key: dict[_Key, list[int]] = defaultdict(list)
        self._literal_lengths: dict[str | None, set[int]] = defaultdict(set)
        for index, group in enumerate(conditions):
            # Every condition must hold, so it suffices to index the most selective one.
            for name, literal in min(group, key=lambda keys: sum(map(counts.__getitem__, keys))):
                self._groups_by_key[name, literal].append(index)
                self._literal_lengths[name].add(len(literal))
        self._get_candidates = functools.lru_cache(_CACHE_SIZE)(self._find_candidates)

    def find_groups(self, source: str, labels: Mapping[str, str]) -> list[list[_Silence]]:
        """Return the silences that match a stream, grouped by their patterns."""
        indices: set[int] = set()
        for name in self._literal_lengths:
            if (value := source if name is None else labels.get(name)) is not None:
                indices |= self._get_candidates(name, value)
        groups = map(self._groups.__getitem__, sorted(indices))
        return [group for group in groups if group[0].matches_stream(source, labels)]

    def _find_candidates(self, name: str | None, value: str) -> frozenset[int]:
        return frozenset(
            index
            for length in self._literal_lengths[name]
            for start in range(len(value) - length + 1)
            for index in self._groups_by_key.get((name, value[start : start + length]), ())
        )


def _list_conditions(silence: StreamSelector) -> list[list[_Key]]:
    """Return, for each label and for the source, the keys of which a stream must have one."""
    patterns = [*silence.labels.items(), (None, silence.source or ["*"])]
    return [[(name, _get_literal(item)) for item in items] for name, items in patterns]


def _get_literal(pattern: str) -> str:
    """Return text that occurs in every value that the glob `pattern` matches."""
    return max(_WILDCARD.split(pattern), key=len)[-_MAX_LITERAL_LENGTH:]
