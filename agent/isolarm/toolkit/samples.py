"""Operations on batches of samples."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from isolarm.api import Samples, Series


def concatenate_samples(parts: Sequence[Samples]) -> Samples:
    """Join `parts` in order, with one catalog entry for each distinct series.

    `rows` and `skipped` are summed, and `implied` is that of the first part. A single part is
    returned without a copy.
    """
    if len(parts) < 2:
        return parts[0] if parts else Samples.of([])
    catalog: dict[Series, int] = {}
    series = []
    for part in parts:
        new_indices = [catalog.setdefault(entry, len(catalog)) for entry in part.catalog]
        series.append(np.array(new_indices, np.int64)[part.series])
    weights = [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
    return Samples(
        list(catalog),
        np.concatenate(series),
        np.concatenate([part.times for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate(weights) if any(part.weights is not None for part in parts) else None,
        rows=sum(part.rows for part in parts),
        skipped=sum((Counter(part.skipped) for part in parts), Counter()),
        implied=parts[0].implied,
    )
