"""The `demo` source."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from isolarm.api import Batch, Ints, Samples, Series, Source
from isolarm.util.durations import sleep_until_next_period
from isolarm_plugins.sources._positions import decode_position

_LABELS = (("data", "generated"),)
_BASELINES = {"latency_ms": (110, 10), "requests_per_s": (240, 15), "queue_depth": (12, 2)}
"""The mean and standard deviation of each metric."""
_FAULT_FACTORS = 8, 1, 3
_HISTORY_SECONDS = 1800
_FAULT_START_SECONDS, _FAULT_SECONDS, _CYCLE_SECONDS = 5, 15, 600


class Demo(Source):
    """A simulated service, which slows down soon after the start and then every ten minutes."""

    rereadable = True

    def read(self, position: Any) -> Iterator[Batch]:
        """The position is the Unix time up to which samples have been generated."""
        now = int(time.time())
        start = max(decode_position(position, int) or 0, now - _HISTORY_SECONDS)
        yield Batch(_generate_samples(np.arange(start, now), is_faulty=False), now)
        for elapsed in itertools.count():
            start, now = now, int(sleep_until_next_period(1))
            is_faulty = 0 <= elapsed % _CYCLE_SECONDS - _FAULT_START_SECONDS < _FAULT_SECONDS
            yield Batch(_generate_samples(np.arange(start, now), is_faulty=is_faulty), now)


def _generate_samples(times: Ints, *, is_faulty: bool) -> Samples:
    means, deviations = np.array(list(_BASELINES.values())).T
    values = np.random.default_rng(times[:1]).normal(means, deviations, (len(times), len(means)))
    if is_faulty:
        values *= _FAULT_FACTORS
    catalog = [Series(name, _LABELS) for name in _BASELINES]
    series = np.tile(np.arange(len(means)), len(times))
    sample_times = np.repeat(times.astype(float), len(means))
    return Samples(catalog, series, sample_times, values.ravel(), rows=len(times))
