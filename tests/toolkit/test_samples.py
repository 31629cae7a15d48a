from dataclasses import replace

import numpy as np
import pytest

from isolarm.api import Sample, Samples
from isolarm.toolkit.samples import concatenate_samples


def list_rows(samples):
    weights = np.ones(len(samples)) if samples.weights is None else samples.weights
    series = [samples.catalog[index] for index in samples.series]
    return list(zip(series, samples.times, samples.values, weights, strict=True))


@pytest.mark.parametrize("part_count", range(6))
def test_concatenation_preserves_rows_and_merges_catalogs(part_count):
    rng = np.random.default_rng(part_count)
    parts = []
    for _ in range(part_count):
        names = rng.choice(list("abcd"), rng.integers(6))
        part = Samples.of(Sample(name, rng.random(), time=rng.random()) for name in names)
        weights = rng.random(len(part)) if rng.random() < 0.3 else None
        parts.append(replace(part, weights=weights, rows=2, skipped={"malformed": 3}))
    result = concatenate_samples(parts)
    assert list_rows(result) == [row for part in parts for row in list_rows(part)]
    assert len(set(result.catalog)) == len(result.catalog)
    assert (result.rows, result.skipped.get("malformed", 0)) == (2 * part_count, 3 * part_count)
