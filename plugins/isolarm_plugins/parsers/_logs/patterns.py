"""Compiles line patterns to the arrays that `pattern_kernels` runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.programs.syntax import (
    BLANKS,
    INTEGER,
    LITERAL,
    NUMBER,
    SKIP,
    TEXT,
    WORD,
    Step,
    parse_pattern,
)
from isolarm.toolkit.spans import Flags, as_array
from isolarm_plugins.parsers._logs import pattern_kernels as kernels

_COMMON_BYTES = b" etaoinsrlcd0123456789-:./"


class Matches(NamedTuple):
    patterns: Ints
    """The index of the first pattern that matches each line, or -1."""
    last_steps: Ints
    """The offset at which the last step of that pattern matched."""
    fields: Ints
    """Rows of line, index into `PatternSet.field_names`, start and end. `-` and `-1` are null."""


class PatternSet:
    def __init__(self, patterns: Sequence[str]) -> None:
        names: dict[str, int] = {}
        rows, bounds = [], [0]
        sources: list[int] = []
        literals = bytearray()
        required_bits, initials = [], []
        groups: dict[int, list[int]] = {-1: []}
        self._max_fields = 0
        for source, pattern in enumerate(patterns):
            for steps in parse_pattern(pattern):
                steps = steps[:-1] if steps[-1].operation == SKIP else steps
                groups.setdefault(_select_anchor_slot(steps), []).append(len(sources))
                for index, step in enumerate(steps):
                    is_delimited = step.operation in (WORD, TEXT)
                    text = _get_leading_text(steps[index + 1 :]) if is_delimited else step.text
                    field = names.setdefault(step.name, len(names)) if step.name else -1
                    start = len(literals)
                    literals += text.encode()
                    rows.append((step.operation, start, len(literals), field))
                self._max_fields = max(self._max_fields, sum(bool(step.name) for step in steps))
                bounds.append(len(rows))
                required = set("".join(step.text for step in steps).encode())
                required_bits.append(int(kernels.BYTE_BITS[list(required)].sum()))
                initials.append(_get_initials(steps[0]))
                sources.append(source)
        slots = np.zeros(kernels.ANCHOR_SLOTS, np.uint16)
        slots[list(groups)[1:]] = np.arange(1, len(groups))
        self.field_names = list(names)
        self._sources = np.array([*sources, -1])
        self._automaton = kernels.Automaton(
            np.array(rows, np.int64).reshape(-1, 4),
            as_array(bytes(literals)),
            np.array(bounds),
            slots,
            np.cumsum([0, *map(len, groups.values())]),
            np.array([index for group in groups.values() for index in group], np.int64),
            np.array(required_bits, np.int64),
            np.array(initials, np.bool_).reshape(-1, 256).T.copy(),
        )

    def match(self, data: bytes, lines: Ints) -> Matches:
        automaton = self._automaton
        fields = np.empty((len(lines) * self._max_fields, 4), np.int64)
        offsets = np.empty((len(automaton.steps), 2), np.int64)
        found = np.empty(kernels.MAX_SEARCHED_BYTES + 2, np.int64)
        scratch = np.full(len(automaton.group_bounds), -1), found, offsets, fields
        out = np.empty((len(lines), 2), np.int64)
        spans = np.ascontiguousarray(lines)
        count = kernels.match_lines(as_array(data), spans, automaton, scratch, out)
        return Matches(self._sources[out[:, 0]], out[:, 1], fields[:count])


def _get_initials(step: Step) -> Flags:
    """Return a mask of the bytes with which a match of `step` can start."""
    is_numeric = step.operation in (INTEGER, NUMBER)
    allowed = b"+-.0123456789" if is_numeric else step.text.encode()[:1]
    mask = np.full(256, not allowed)
    mask[list(allowed)] = True
    return mask


def _get_leading_text(steps: Sequence[Step]) -> str:
    """Return the fixed text with which `steps` start, with one space for a run of blanks."""
    text = ""
    for step in steps:
        if step.operation not in (LITERAL, BLANKS) or (text and step.operation == BLANKS):
            break
        text += step.text or " "
    return text


def _select_anchor_slot(steps: Sequence[Step]) -> int:
    """Return the slot of the least common three bytes that every match contains, or -1."""
    runs = [b""]
    for step in steps:
        if step.operation == LITERAL:
            runs[-1] += step.text.encode()
        elif step.operation == BLANKS:
            runs[-1] += b" "
            runs.append(b" ")
        else:
            runs.append(b"")
    windows = [run[index : index + 3] for run in runs for index in range(len(run) - 2)]
    if not windows:
        return -1
    anchor = min(windows, key=lambda window: sum(byte in _COMMON_BYTES for byte in window))
    return int(kernels.hash_anchor.py_func(int.from_bytes(anchor)))  # type: ignore[attr-defined]
