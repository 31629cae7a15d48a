import re

import pytest

from isolarm.util.patterns import BoundedPattern, pop_timeouts

TEXTS = ["GET /users/{id} {d} 200", "café 12 12 Declined", "a{e<=1} ab\n", "", "aab x"]
EXPONENTIAL = r"^(?:a|aa)+(?:a|aa)+$"


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+(?= \d)", r"(\d+) \1", r"(?i)declined$", r"(?<!/)\b[a-z]{2,}", r"/users/{id}"),
        *(r" {d}", r"a{e<=1}", r"a{,2}b", r"[{]d}", r"caf\N{LATIN SMALL LETTER E WITH ACUTE}"),
        *(r"(?x) a+ b  # comment", r"(?P<word>\w++)\Z"),
    ],
)
def test_results_equal_those_of_re(pattern):
    bounded = BoundedPattern(pattern, "masks.0")
    for text in TEXTS:
        assert bounded.sub("***", text) == re.sub(pattern, "***", text)
        match, expected = bounded.search(text), re.search(pattern, text)
        assert (match and match.regs) == (expected and expected.regs)


def test_slow_text_fails_alone_and_names_pattern():
    pattern, slow_text = BoundedPattern(EXPONENTIAL, "counts.x"), "a" * 200 + "!"
    # Without throttling, these searches would take 50 s.
    assert not any(pattern.search(slow_text) for _ in range(500))
    assert pattern.search("aaaa")
    assert pattern.sub("***", slow_text) == "***"
    assert pop_timeouts([pattern]) == {"max_pattern_time (counts.x)": 501}
    assert not pop_timeouts([pattern])
