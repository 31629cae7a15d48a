"""The detection kernel against plain numpy references."""

import numpy as np
import pytest

from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import layout
from isolarm.engine.detection.kernel.votes import FEATURE_NAMES, NOMINAL_THRESHOLD
from isolarm.engine.detection.model import Model, ModelInput
from isolarm.engine.detection.weights import VOTE_WEIGHTS

SKIPPED = 2
"""The first values of a series only choose its origin."""


def learn_values(values, step):
    """Return the model after one stream with a column for each of `values`, and its features."""
    values = np.column_stack(values)
    model, (count, width) = Model(step), values.shape
    series_indices = np.array([model.series.allocate() for _ in range(width)])
    starts = step * np.arange(-SKIPPED, count - SKIPPED, dtype=float)
    windows = np.array([starts, starts + step / 2, np.ones(count), np.full(count, np.inf)])
    counts = np.array([[model.streams.allocate()], [width], [count]])
    model_input = ModelInput(*counts[:2], series_indices, counts[2], windows, values.ravel())
    features = np.zeros((count, layout.FEATURE_CAPACITY), np.float32)
    list(model.score(model_input, np.empty((0, 2)), np.empty((2, values.size)), features))
    return model, features


def test_views_match_reference():
    values = np.random.default_rng(0).uniform(10, 11, 203)
    values[-3:] = 10.75
    series = learn_values([values], 60)[0].series.rows[0]

    views, origin = series["views"], np.median(values[:3])
    means = [values[-span:].mean() - origin for span in (1, 4, 16, 64)]
    np.testing.assert_allclose(views[: layout.MEAN_64 + 1], means, atol=1e-6)
    jumps = values[-2:] - values[-9:-2].mean()
    expected = {
        layout.RESIDUAL: values[-1] - origin - series["level"],
        layout.JUMP: values[-1] - values[-9:-1].mean(),
        layout.JUMP_2: np.median([*jumps, 0]),
        layout.DIFFERENCE: 0,
        layout.ROUGHNESS_16: np.sqrt(np.abs(np.diff(values))[-16:].mean()),
        layout.ROUGHNESS_64: np.sqrt(np.abs(np.diff(values))[-64:].mean()),
        layout.CONSTANCY: 2,
    }
    np.testing.assert_allclose(views[list(expected)], list(expected.values()), atol=1e-6)


@pytest.mark.parametrize(
    ("count", "length", "block_count", "rank"),
    [(40, 2, 20, 4), (288, 16, 18, 4), (1152, 64, 18, 4)],
)
def test_routine_deviation_is_an_order_statistic_of_blocks(count, length, block_count, rank):
    # A cycle of two windows keeps every view inside its routine, so no block is extended.
    values = np.resize([-1.0, 1.0], count + SKIPPED) * np.random.default_rng(1).uniform(
        1, 1.1, count + SKIPPED
    )
    series = learn_values([values], 10)[0].series.rows[0]

    blocks = values[SKIPPED:].reshape(-1, length) - series["origin"]
    assert (series["block_length"], series["block_count"]) == (length, block_count)
    center = np.median(blocks.mean(axis=1))
    routine = (
        center - np.sort(blocks.min(axis=1))[rank - 1],
        np.sort(blocks.max(axis=1))[-rank] - center,
    )
    assert series["centers"][layout.VALUE] == pytest.approx(center, abs=1e-6)
    np.testing.assert_allclose(series["routine"][:, layout.VALUE], routine, atol=1e-6)


def test_seasonal_band_matches_reference():
    days = np.random.default_rng(2).uniform(0, 1, (8, 48, 6))
    count = 7 * 288 + 10 * 6 + 5  # the window is in the second half of slot 10
    series = learn_values([np.append([0.5] * SKIPPED, days.ravel()[:count])], 300)[0].series.rows[0]

    slots = days[:7, 10:12] - series["origin"]
    lows, highs = slots.min(axis=2), slots.max(axis=2)
    level = np.median(slots.mean(axis=2), axis=0) @ [0.75, 0.25]
    low = np.minimum(np.median(lows, axis=0), lows[-3:].max(axis=0)).min()
    high = np.maximum(np.median(highs, axis=0), highs[-3:].min(axis=0)).max()
    actual = [series[name] for name in ("level", "band_low", "band_high")]
    np.testing.assert_allclose(actual, [level, low, high], atol=1e-6)


def test_partner_line_matches_least_squares():
    rng = np.random.default_rng(3)
    shared = rng.normal(0, 10, 1500)
    model, _ = learn_values(
        [shared, 3 * shared + rng.normal(0, 1, 1500), rng.normal(0, 1, 1500)], 60
    )
    series = model.series.rows[:3]
    assert series["partner"].tolist() == [2, 1, 0]
    np.testing.assert_allclose(series["partner_slope"][:2], [1 / 3, 3], rtol=0.02)


def test_features_and_votes_match_reference():
    rng = np.random.default_rng(4)
    values = rng.normal(0, 1, (3, 1003))  # the last window updates no scale
    values[0, -1] = 9
    model, features = learn_values(list(values), 60)
    series, features = model.series.rows[:3], dict(zip(FEATURE_NAMES, features[-1], strict=False))

    ratios = np.minimum(np.abs(series["ratios"][:, [layout.JUMP, layout.DIFFERENCE]]), 4)
    assert features["routine_jump"] == pytest.approx(np.log(np.sqrt((ratios**2).mean()) + 0.05))
    gain = series["tail_gains"][0, layout.HIGH, layout.RESIDUAL]
    excess = (series["ratios"][0, layout.RESIDUAL] - 1) * gain
    assert features["excess_1"] == pytest.approx(np.log1p(excess))
    assert features["metric_count"] == pytest.approx(np.log(3))
    votes = [sum(features[name] * w for name, w in weights.items()) for _, weights in VOTE_WEIGHTS]
    actual = model.streams.rows[0]["votes"][: len(votes)]
    np.testing.assert_allclose(*np.minimum([actual, votes], NOMINAL_THRESHOLD), atol=1e-4)


def test_there_are_at_most_20_tuned_constants():
    assert len([name for name in vars(tuning) if name.isupper()]) <= 20
