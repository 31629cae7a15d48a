import math
import random
import re

import numpy as np

from isolarm.toolkit.spans import factorize_spans, find_line_spans, parse_numbers

DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def as_lines(texts):
    data = "".join(text + "\n" for text in texts).encode()
    return data, find_line_spans(data)


def test_parse_numbers_matches_float_exactly():
    rng = random.Random(0)
    texts = [
        "".join(rng.choices("0123456789" * 2 + ".-+eE x", k=rng.randrange(8))) for _ in range(9000)
    ]
    texts += [repr(rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)) for _ in range(3000)]
    expected = [float(text) if DECIMAL.fullmatch(text) else math.nan for text in texts]
    np.testing.assert_array_equal(parse_numbers(*as_lines(texts)), expected)


def test_factorize_assigns_codes_in_order_of_appearance():
    rng = random.Random(1)
    texts = ["".join(rng.choices("abé", k=rng.randrange(6))) for _ in range(3000)]
    data, spans = as_lines(texts)
    codes, uniques = factorize_spans(data, spans)
    names = list(dict.fromkeys(texts))
    assert [data[start:end].decode() for start, end in uniques] == names
    assert codes.tolist() == [names.index(text) for text in texts]
