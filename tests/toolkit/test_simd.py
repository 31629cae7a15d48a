"""Compare the SIMD intrinsics with their Python references, including at the buffer's end."""

import random

import numpy as np

from isolarm.toolkit.simd import find_byte, find_lowest_bit, hash_bytes, match_range
from isolarm.toolkit.spans import find_line_spans
from isolarm.util.jit import kernel


def run_intrinsics(data, start, end):
    digits = match_range(data, start, end, 48, 57)
    return (
        digits,
        find_lowest_bit(digits),
        hash_bytes(data, start, end, digits),
        find_byte(data, start, end, 200),
    )


def test_intrinsics_match_python_reference():
    rng, compiled = random.Random(0), kernel(run_intrinsics)
    for _ in range(2000):
        text = bytes(rng.choices(b"/09:\0\n\xc8a", [9, 9, 9, 9, 9, 3, 1, 9], k=150))
        start, end = sorted(rng.choices(range(len(text) + 1), k=2))
        data = np.frombuffer(text[: rng.choice([end, len(text)])], np.uint8)
        assert compiled(data, start, end) == run_intrinsics(data, start, end)
        assert find_byte(data, start, end, 200) == (text[:end] + b"\xc8").index(200, start)
        assert [text[a:b] for a, b in find_line_spans(text)] == text.split(b"\n")[:-1]
