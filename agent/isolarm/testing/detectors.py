"""The contract suite for detectors.

To run it, subclass the suite in a test file:

    class TestMine(DetectorContract):
        def make(self, seed):
            return isolarm.detector("mine", seed=seed)
"""

import numpy as np
import pytest

from isolarm.api import Detector, Floats


def _make_rows(count: int = 300, width: int = 4, seed: int = 0) -> Floats:
    return np.random.default_rng(seed).normal(size=(count, width))


class DetectorContract:
    tolerance = 0.0
    """The relative tolerance for a row's score between batches. The daemon expects 0."""

    def make(self, seed: int) -> Detector:
        """Return a new, unfitted detector."""
        raise NotImplementedError

    def fit_detector(self, rows: Floats) -> Detector:
        detector = self.make(0)
        detector.fit(rows)
        return detector

    def assert_ranks_first(self, train: Floats, inliers: Floats, outlier: Floats) -> None:
        scores = self.fit_detector(train).score(np.vstack([inliers, outlier]))
        assert scores.shape == (len(inliers) + 1,)
        assert np.isfinite(scores).all()
        assert scores[-1] > scores[:-1].max()

    def test_fit_returns_self(self) -> None:
        detector = self.make(0)
        assert detector.fit(_make_rows()) is detector

    def test_outlier_ranks_first(self) -> None:
        self.assert_ranks_first(_make_rows(), _make_rows(50, seed=1), np.full(4, 8.0))

    def test_same_seed_gives_same_scores(self) -> None:
        first, second = (self.make(7).fit(_make_rows()).score(_make_rows(seed=1)) for _ in range(2))
        np.testing.assert_array_equal(first, second)

    def test_fit_resets_previous_state(self) -> None:
        train, rows = _make_rows(), _make_rows(seed=1)
        refitted = self.fit_detector(_make_rows(100, 2) + 5).fit(train)
        np.testing.assert_array_equal(refitted.score(rows), self.fit_detector(train).score(rows))

    @pytest.mark.parametrize("width", [1, 3, 37])
    def test_score_is_independent_of_batch(self, width: int) -> None:
        detector = self.fit_detector(_make_rows(width=width))
        rows = 2 * _make_rows(70, width, seed=1)
        expected = np.concatenate([detector.score(row[None]) for row in rows])
        np.testing.assert_allclose(detector.score(rows), expected, rtol=self.tolerance)
        np.testing.assert_allclose(detector.score(rows[3:10]), expected[3:10], rtol=self.tolerance)

    def test_input_is_not_mutated_or_aliased(self) -> None:
        train, rows = _make_rows(), _make_rows(seed=1)
        detector = self.fit_detector(train)
        before = detector.score(rows)
        np.testing.assert_array_equal(train, _make_rows())
        np.testing.assert_array_equal(rows, _make_rows(seed=1))
        train[:] = 0
        np.testing.assert_array_equal(detector.score(rows), before)

    def test_accepts_lists_integers_and_any_memory_layout(self) -> None:
        rows = (_make_rows() * 100).round()
        expected = self.fit_detector(rows).score(rows)
        for variant in (rows.tolist(), rows.astype(np.int32), np.asfortranarray(rows)):
            scores = self.make(0).fit(variant).score(variant)
            np.testing.assert_allclose(scores, expected, rtol=self.tolerance)

    def test_outlier_ranks_first_with_constant_column(self) -> None:
        train, inliers = (np.insert(_make_rows(seed=seed), 1, 3.0, axis=1) for seed in (0, 1))
        self.assert_ranks_first(train, inliers[:50], np.array([8.0, 3, 8, 8, 8]))

    def test_duplicate_rows(self) -> None:
        train = np.vstack([np.zeros((200, 4)), _make_rows(200)])
        self.assert_ranks_first(train, np.zeros((3, 4)), np.full(4, 8.0))

    def test_identical_rows(self) -> None:
        same, far = self.fit_detector(np.full((100, 3), 0.1)).score([[0.1] * 3, [50.0] * 3])
        assert np.isfinite([same, far]).all()
        assert far >= same

    def test_two_rows(self) -> None:
        near, far = self.fit_detector(np.array([[0.0, 1], [1, 3]])).score([[0, 1], [90, -90]])
        assert np.isfinite([near, far]).all()
        assert far >= near

    def test_a_thousand_columns(self) -> None:
        train, inliers = _make_rows(60, 1000), _make_rows(10, 1000, seed=1)
        self.assert_ranks_first(train, inliers, np.full(1000, 8.0))

    def test_small_changes_on_a_huge_offset(self) -> None:
        train, inliers = _make_rows() + 1e12, _make_rows(50, seed=1) + 1e12
        self.assert_ranks_first(train, inliers, np.full(4, 1e12 + 8))

    def test_huge_values(self) -> None:
        outlier = np.array([1e300, -1e300, 1e300, 1e40])
        self.assert_ranks_first(_make_rows(), _make_rows(50, seed=1), outlier)
        train = np.vstack([_make_rows(), np.full(4, 1.7e308), np.full(4, -1.7e308)])
        assert np.isfinite(self.fit_detector(train).score(train)).all()

    def test_empty_input_gives_empty_scores(self) -> None:
        assert self.fit_detector(_make_rows()).score(np.empty((0, 4))).shape == (0,)

    def test_explain_ranks_anomalous_column_first(self) -> None:
        fractions = self.fit_detector(_make_rows()).explain([0.0, 0, 9, 0], usual=np.zeros(4))
        assert fractions.shape == (4,)
        assert fractions.min() >= 0
        assert fractions.sum() == pytest.approx(1)
        assert fractions.argmax() == 2

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_rejects_non_finite_values(self, value: float) -> None:
        rows = _make_rows()
        rows[17, 2] = value
        pattern = r"(?i)nan|inf|finite"
        with pytest.raises(ValueError, match=pattern):
            self.make(0).fit(rows)
        detector = self.fit_detector(_make_rows())
        for batch in (rows, rows[17:18]):
            with pytest.raises(ValueError, match=pattern):
                detector.score(batch)

    def test_rejects_invalid_shape(self) -> None:
        for shape in [(5,), (0, 4), (5, 0), (2, 3, 4)]:
            with pytest.raises(ValueError, match=r"\w"):
                self.make(0).fit(np.ones(shape))
        detector = self.fit_detector(_make_rows())
        for shape in [(4,), (5, 3), (5, 5), (2, 3, 4)]:
            with pytest.raises(ValueError, match=r"\w"):
                detector.score(np.ones(shape))
