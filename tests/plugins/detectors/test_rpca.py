import numpy as np
import pytest

import isolarm
from isolarm.api.detectors import Forest


def make_rows(count, width, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width))


def compute_reference_score(model, row):
    """Return the paper's score and path length for a new row, by traversing the fitted trees."""
    scaled = model.scale(row)
    depths, shallowness, distances = [], [], []
    for members, nodes, axes, thresholds in model._trees:
        start, end, depth, left, split, count = nodes[0]
        while left:
            votes = axes[split, :count] @ scaled < thresholds[split, :count]
            start, end, depth, left, split, count = nodes[left + (votes.mean() <= 0.5)]
        assert end - start <= 10
        depths.append(depth)
        shallowness.append(1 - depth / (nodes[:, 2].max() + 1))
        distances.append(np.linalg.norm(model._rows[members[start:end]] - scaled, axis=1).mean())
    return np.mean(shallowness) * np.mean(distances), np.mean(depths)


@pytest.mark.parametrize("width", [1, 4, 20])
def test_scores_and_path_lengths_match_reference(width):
    model, rows = isolarm.detector("rpca").fit(make_rows(400, width)), make_rows(10, width, seed=1)
    scores, lengths = np.transpose([compute_reference_score(model, row) for row in rows])
    np.testing.assert_allclose(model.score(rows), scores, rtol=1e-4)
    np.testing.assert_allclose(model.path_lengths(rows), lengths)


def test_typical_path_length_is_training_mean():
    rows = make_rows(400, 8)
    model = isolarm.detector("rpca").fit(rows)
    assert isinstance(model, Forest)
    assert model.path_lengths(rows).mean() == pytest.approx(model.typical_path_length(), rel=1e-3)


def test_first_axis_is_principal_component():
    direction = np.array([3, -2, 1, 0, 4]) / 30**0.5
    rows = 10 * make_rows(500, 1) * direction + make_rows(500, 5, seed=1)
    for _, _, axes, _ in isolarm.detector("rpca", scale=False).fit(rows)._trees:
        axis = axes[0, 0].astype(float)
        assert abs(axis @ direction) > 0.99 * np.linalg.norm(axis)


def test_scores_are_positive_with_leaf_size_one():
    train = make_rows(50, 3)
    model = isolarm.detector("rpca", leaf_size=1, trees=1).fit(train)
    assert model.score(np.vstack([train, train + 0.01])).min() > 0
