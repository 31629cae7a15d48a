import numpy as np
import pytest

import isolarm
from isolarm.api import Detector
from isolarm.api.detectors import ScaledDetector
from isolarm.registry import get_default_registry
from isolarm.testing.detectors import DetectorContract

VARIANTS = {name: (name, {}) for name in get_default_registry().list_plugins("detector")} | {
    "standard iforest": ("iforest", {"range_aware": False}),
    "l2 zscore": ("zscore", {"norm": "l2"}),
    "mean knn": ("knn", {"distance": "mean", "max_rows": 100}),
    "median ensemble": ("ensemble", {"combine": "median", "members": ["iforest", "zscore", "lof"]}),
}


class TestBuiltIn(DetectorContract):
    @pytest.fixture(autouse=True, params=VARIANTS)
    def _select_variant(self, request):
        self.name, self.options = VARIANTS[request.param]
        # Third-party matrix products round differently for different batch sizes.
        self.tolerance = 1e-12 if self.name == "estimator" else 0.0

    def make(self, seed):
        return isolarm.detector(self.name, seed=seed, **self.options)


class Manhattan(ScaledDetector):
    """The example in docs/detectors.md."""

    def _score(self, rows):
        return np.abs(self.scale(rows)).sum(axis=1)


class TestThirdParty(DetectorContract):
    def make(self, seed):
        return Manhattan(Manhattan.Options(seed=seed))


class MinimalDetector(Detector):
    def fit(self, rows):
        self.center = np.mean(rows, axis=0)
        return self

    def score(self, rows):
        return np.abs(rows - self.center).max(axis=1)


def test_default_explain_finds_two_anomalous_columns():
    detector = MinimalDetector(MinimalDetector.Options()).fit(np.zeros((5, 3)))
    assert detector.explain([9, 0, 9], usual=[0, 0, 0]).tolist() == [0.5, 0, 0.5]
    with pytest.raises(ValueError, match="baseline row"):
        detector.explain([9, 0, 9])


@pytest.mark.parametrize("name", sorted(get_default_registry().list_plugins("detector")))
def test_score_before_fit_raises(name):
    with pytest.raises(ValueError, match="fitted first"):
        isolarm.detector(name).score([[1.0]])


@pytest.mark.parametrize("name", sorted(get_default_registry().list_plugins("detector")))
def test_change_in_constant_column_ranks_first(name):
    rows = np.random.default_rng(0).normal(size=(300, 3)) * [1, 1, 0] + [0, 0, 5]
    detector = isolarm.detector(name).fit(rows)
    assert detector.score([[0, 0, 50]])[0] > np.quantile(detector.score(rows), 0.99)
    assert detector.explain([0, 0, 50]).argmax() == 2
