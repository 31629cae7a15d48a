"""The syntax of line patterns. A pattern is matched from the start of a line.

Matching never backtracks into a placeholder, so a kernel can do it in bounded time.
"""

import itertools
import re
from typing import NamedTuple

LITERAL, BLANKS, SKIP, END, WORD, INTEGER, NUMBER, TEXT = range(8)
MAX_VARIANTS = 32

_TYPES = {"word": WORD, "int": INTEGER, "number": NUMBER, "text": TEXT}
_TOKEN = re.compile(
    r"(?P<blanks>[ \t]+)|(?P<skip>\.\.\.)|(?P<end>\$\Z)"
    r"|(?P<literal>\{\{|\}\}|[^{}])|\{(?P<name>[\w.@-]*)(?::(?P<type>[^{}]+))?\}"
)


class Step(NamedTuple):
    operation: int
    text: str = ""
    """The text of a `LITERAL`."""
    name: str = ""
    """The field that receives the matched text, if any."""


def parse_pattern(pattern: str) -> list[list[Step]]:
    """Return the steps of `pattern` for each combination of its `{name:a|b}` alternatives."""
    choices: list[list[Step]] = []
    offset, follows_literal = 0, False
    while offset < len(pattern):
        if not (token := _TOKEN.match(pattern, offset)):
            raise ValueError(
                f"has an unmatched brace at character {offset + 1}; write a literal one twice"
            )
        offset, kind = token.end(), token["type"] or "word"
        if token["literal"]:
            previous = choices.pop()[0].text if follows_literal else ""
            choices.append([Step(LITERAL, previous + token["literal"][0])])
        elif token["name"] is None:
            choices.append([Step(BLANKS if token["blanks"] else SKIP if token["skip"] else END)])
        elif kind in _TYPES:
            choices.append([Step(_TYPES[kind], name=token["name"])])
        elif "|" in kind and all(kind.split("|")):
            choices.append([Step(LITERAL, text, token["name"]) for text in kind.split("|")])
        else:
            raise ValueError(f"{token[0]} needs one of the types {', '.join(_TYPES)}, or a|b")
        follows_literal = bool(token["literal"])
    variants = list(itertools.islice(itertools.product(*choices), MAX_VARIANTS + 1))
    if len(variants) > MAX_VARIANTS:
        raise ValueError(f"has more than {MAX_VARIANTS} combinations of alternatives")
    return [list(steps) for steps in variants]


def check_pattern(pattern: str) -> str:
    """Return `pattern`, or raise ValueError if it is invalid."""
    if all(step.operation == SKIP for step in parse_pattern(pattern)[0]):
        raise ValueError("needs some text or a placeholder, such as {status:int}")
    return pattern
