import math

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import isolarm
from isolarm.api.detectors import AxisAlignedForest


def fit_forest(rows, **options):
    return isolarm.detector("iforest", **options).fit(rows)


def make_rows(count, width, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width))


def compute_leaf_length(count):
    return 2 * sum(1 / index for index in range(1, count)) - 2 * (count - 1) / count


def compute_reference_length(model, row):
    """Return the mean path length of `row`, by recursion over the fitted trees."""
    origin, factor, _ = model._affine
    values = (row - origin) * factor

    def compute_subtree_length(offset, child):
        if child < 0:
            return compute_leaf_length(-child)
        column, left, right, _ = model._links[offset + child].tolist()
        threshold, low, high = model._splits[offset + child].tolist()
        excess = max(low - values[column], values[column] - high, 0) * model.options.range_aware
        child_length = compute_subtree_length(offset, left if values[column] < threshold else right)
        return 1 + child_length * (high - low) / (high - low + excess)

    return np.mean([compute_subtree_length(offset, 0) for offset in model._offsets[:-1]])


@pytest.mark.parametrize("range_aware", [False, True])
@pytest.mark.parametrize("count", [5, 40])
def test_path_lengths_match_recursive_reference(range_aware, count):
    model = fit_forest(make_rows(500, 5), range_aware=range_aware, trees=20)
    rows = 2 * make_rows(count, 5, seed=1)
    expected = np.array([compute_reference_length(model, row) for row in rows])
    np.testing.assert_allclose(model.path_lengths(rows), expected, rtol=1e-5)
    np.testing.assert_allclose(
        model.score(rows), 2 ** (-expected / compute_leaf_length(256)), rtol=1e-5
    )


def test_standard_scores_match_scikit_learn_within_seed_variance():
    rows = make_rows(1000, 4) ** 3
    first, second = (
        -IsolationForest(random_state=seed).fit(rows).score_samples(rows) for seed in (0, 1)
    )
    actual = fit_forest(rows, range_aware=False).score(rows)
    assert np.abs(actual - first).mean() < 1.5 * np.abs(second - first).mean()


@pytest.mark.parametrize("seed", range(12))
def test_score_is_independent_of_batch(seed):
    rng = np.random.default_rng(seed)
    count, width = rng.choice([1, 2, 3, 50, 3000]), rng.integers(1, 9)
    train = make_rows(count, width, seed).round() * (rng.random((count, width)) < 0.3 ** (seed % 6))
    model = fit_forest(train, range_aware=bool(seed % 2), sample_size=rng.choice([2, 100, 2000]))
    rows = (2 * make_rows(1100, width, seed + 1)).round(seed % 2)
    scores = model.score(rows)
    assert ((scores > 0) & (scores <= 1)).all()
    assert scores[::7].tolist() == [model.score(row[None])[0] for row in rows[::7]]


def test_threaded_scoring_matches_serial_scoring():
    rows = make_rows(40_000, 3)
    model = fit_forest(rows, trees=10)
    chunked_scores = np.concatenate([model.score(part) for part in np.split(rows, 8)])
    np.testing.assert_array_equal(model.score(rows), chunked_scores)
    rows[39_000, 1] = np.nan
    with pytest.raises(ValueError, match="row 39000, column 1 holds NaN"):
        model.score(rows)


def test_only_range_aware_scores_increase_outside_training_range():
    train = make_rows(500, 1)
    rows = [[train.max()], [train.max() + 1], [1e6]]
    assert len(set(fit_forest(train, range_aware=False).score(rows))) == 1
    assert (np.diff(fit_forest(train).score(rows)) > 0).all()


def test_constant_columns_do_not_shorten_paths():
    rows = make_rows(256, 1)
    padded = np.hstack([rows, np.ones((256, 30))])
    assert fit_forest(padded).typical_path_length() == pytest.approx(
        fit_forest(rows).typical_path_length(), rel=0.03
    )


def test_extreme_value_does_not_reduce_column_precision():
    rows = 1e9 + make_rows(5000, 1) / 100
    rows[0] = 0
    normal, anomalous = fit_forest(rows).score([[1e9], [1e9 + 0.05]])
    assert anomalous > normal + 0.2


def test_typical_path_length_is_training_mean():
    rows = make_rows(200, 3)
    model = fit_forest(rows)
    assert model.typical_path_length() == pytest.approx(model.path_lengths(rows).mean(), rel=1e-5)


@pytest.mark.parametrize("range_aware", [False, True])
def test_cuts_agree_with_row_and_training_rows(range_aware):
    train = make_rows(200, 3) * [1, 100, 0.01] + [0, 1e6, 5]
    model = fit_forest(train, range_aware=range_aware)
    assert isinstance(model, AxisAlignedForest)
    for row in train[:20]:
        subset = train
        for column, threshold, side, remaining in model.cuts(row):
            assert (row[column] < threshold) == (side == "below")
            subset = subset[(subset[:, column] < threshold) == (side == "below")]
            assert len(subset) == remaining
        assert len(subset) < len(train)


def test_out_of_range_row_is_split_at_range_boundary():
    train = make_rows(200, 3)
    [cut] = fit_forest(train).cuts([0, 0, -50])
    assert cut == (2, pytest.approx(train[:, 2].min()), "below", 0)


def make_clustered_anomalies():
    """Return normal rows with two dense clusters of anomalies at their edge, and the labels."""
    clusters = [
        0.12 * make_rows(65, 2, seed) + centre for seed, centre in [(1, (3, 2)), (2, (-3, 2))]
    ]
    return np.vstack([make_rows(4000, 2), *clusters]), np.arange(4130) >= 4000


def test_small_samples_reduce_masking_and_swamping():
    rows, anomalous = make_clustered_anomalies()
    small, full = (
        fit_forest(rows, sample_size=size, range_aware=False).score(rows)
        for size in (64, len(rows))
    )

    def count_masked(scores):
        return (scores[anomalous] < np.quantile(scores, 0.95)).sum()

    def count_swamped(scores):
        return (scores[~anomalous] > np.median(scores[anomalous])).sum()

    assert count_masked(small) < count_masked(full) / 2
    assert count_swamped(small) < count_swamped(full) / 2


def test_kurtosis_columns_ignores_noise_columns():
    rows, anomalous = make_rows(2000, 5), np.arange(2000) < 60
    rows[anomalous] += 4 * np.sign(make_rows(60, 5, seed=1))
    noisy = np.hstack([rows, np.random.default_rng(2).uniform(size=(2000, 500))])

    def compute_auroc(data, **options):
        return roc_auc_score(anomalous, fit_forest(data, range_aware=False, **options).score(data))

    assert compute_auroc(noisy) < 0.9
    assert math.isclose(compute_auroc(noisy, kurtosis_columns=5), compute_auroc(rows), abs_tol=0.01)
