import random

import pytest

from support.fuzz_logs import SEEDS, check_parser_invariants, mutate_seed_line


@pytest.mark.parametrize("name", SEEDS)
def test_mutated_lines_keep_parser_invariants(name):
    rng = random.Random(name)
    for count in [1] * 50 + [100] * 5:
        check_parser_invariants(name, b"\n".join(mutate_seed_line(name, rng) for _ in range(count)))
