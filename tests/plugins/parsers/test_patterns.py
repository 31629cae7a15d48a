"""The pattern kernel, compared with the equivalent regular expressions."""

import random
import re

import pytest

from isolarm.toolkit.programs import syntax
from isolarm.toolkit.spans import decode_spans, find_line_spans
from isolarm_plugins.parsers._logs.patterns import PatternSet

PATTERNS = [
    "ab: {x:int}/{y:number}$",
    '{x} "{y:text}" b',
    "...[{x}] ...ab:{y:int}",
    "...{x:int}/{y} {:a|b}",
    "{x:ab|b}{y:text}",
]
TOKENS = ["ab:", " ", " ", "  ", "1", "23", "/", ".", '"', "[", "] ", "b", "a", "4/5", '" b']


def to_regex(steps):
    parts = []
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        delimiter = following and (following.text or " " * (following.operation == syntax.BLANKS))
        escaped = re.escape(delimiter or "")
        is_literal_next = following and following.operation == syntax.LITERAL
        body = {
            syntax.LITERAL: re.escape(step.text),
            syntax.BLANKS: " ++",
            syntax.SKIP: ".*?" if is_literal_next else "(?:.*? )??",
            syntax.END: " *$",
            syntax.WORD: f"[^ {re.escape((delimiter or ' ')[0])}]++",
            syntax.INTEGER: r"\d++",
            syntax.NUMBER: r"[\d.]++",
            syntax.TEXT: f"(?>.*?(?={escaped}))" if delimiter else ".*",
        }[step.operation]
        parts.append(f"(?P<{step.name}>{body})" if step.name else body)
    return re.compile("".join(parts))


def match_reference(line):
    for index, pattern in enumerate(PATTERNS):
        for steps in syntax.parse_pattern(pattern):
            if match := to_regex(steps).match(line):
                return index, match.groupdict()
    return -1, {}


@pytest.mark.parametrize("seed", range(3))
def test_kernel_agrees_with_regular_expressions(seed):
    rng = random.Random(seed)
    seeds = ["ab: 1/2.5", 'a "b c" b', "a [b] 1 ab:2", "a 1/b a", "b"]
    lines = []
    for _ in range(500):
        line = rng.choice(seeds)
        for _ in range(rng.randrange(3)):
            offset = rng.randrange(len(line) + 1)
            line = line[:offset] + rng.choice(TOKENS) + line[offset + rng.randrange(2) :]
        lines.append(line)
    data, patterns = "".join(f"{line}\n" for line in lines).encode(), PatternSet(PATTERNS)
    matches = patterns.match(data, find_line_spans(data))
    actual = [(index, {}) for index in matches.patterns.tolist()]
    values = decode_spans(data, matches.fields[:, 2:])
    for (row, name), value in zip(matches.fields[:, :2].tolist(), values, strict=True):
        actual[row][1][patterns.field_names[name]] = value
    assert actual == list(map(match_reference, lines))
    assert set(matches.patterns.tolist()) == {-1, *range(len(PATTERNS))}
