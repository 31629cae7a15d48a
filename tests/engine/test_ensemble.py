import numpy as np
import pytest

import isolarm
from isolarm.api import Detector, hookimpl
from isolarm.engine.ensemble import TailCalibrator, combine_votes, learn_weights
from isolarm.registry import Registry

VOTES = np.array([[1.0, 4.0, 2.0, 9.0]])


@pytest.mark.parametrize(
    ("rule", "weights", "expected"),
    [
        ("mean", None, 4),
        ("mean", [3, 1, 0, 0], 1.75),
        ("median", None, 3),
        ("median", [1, 1, 1, 0], 2),
        ("median", [1, 1, 1, 5], 9),
        ("max", None, 9),
        ("max", [1, 1, 1, 0], 4),
        ("vote", None, 4),
    ],
)
def test_combine_rules(rule, weights, expected):
    assert combine_votes(VOTES, rule, weights, k=2) == pytest.approx([expected])


def test_vote_is_negative_log_tail_probability():
    tail = TailCalibrator(np.random.default_rng(0).exponential(size=5000), top=100)
    votes = np.array([0.5, 1, 2, 3, 6])
    np.testing.assert_allclose(tail(votes * np.log(10)), votes, rtol=0.15)


@pytest.mark.parametrize("reference", [[3.0], [0.0] * 50, [1, 1, 2, 2, 2, 7], [-5, -4, -1.0]])
def test_votes_are_monotonic_in_score(reference):
    votes = TailCalibrator(np.array(reference, float))(np.linspace(-10, 10, 401))
    assert votes[0] == 0
    assert np.isfinite(votes).all()
    assert (np.diff(votes) >= 0).all()


@pytest.mark.parametrize("member", ["iforest", "knn", "rpca"])
def test_one_percent_of_normal_rows_reach_vote_two(member):
    train, rows = np.random.default_rng(0).normal(size=(2, 2500, 6))
    votes = isolarm.detector("ensemble", members=[member]).fit(train).score(rows)
    assert 0.004 < (votes >= 2).mean() < 0.02


def test_learn_weights_favours_accurate_member():
    rng = np.random.default_rng(0)
    anomalous = np.arange(2000) < 200
    votes = rng.exponential(0.43, (2000, 3))
    votes[anomalous, 1] += 1.5
    weights = learn_weights(votes, anomalous)
    assert weights[1] > 0.8
    assert sum(weights) == pytest.approx(1)
    with pytest.raises(ValueError, match="some normal and some not"):
        learn_weights(votes, np.zeros(2000))


def test_score_uses_learned_weights():
    rng = np.random.default_rng(0)
    train, rows = rng.normal(size=(2, 600, 1)) + 0.05 * rng.normal(size=(2, 600, 2))
    rows[:60, 0] *= -1  # in range, but off the diagonal, which only knn detects
    ensemble = isolarm.detector("ensemble", members=["zscore", "knn"]).fit(train)
    ensemble.learn_weights(rows, np.arange(600) < 60)
    assert ensemble.weights[1] > 0.8
    np.testing.assert_allclose(ensemble.score(rows), ensemble.votes(rows) @ ensemble.weights)


def test_member_needs_only_fit_and_score():
    class MinimalDetector(Detector):
        def fit(self, rows):
            self.center = rows.mean(axis=0)
            return self

        def score(self, rows):
            return np.abs(rows - self.center).sum(axis=1)

    class Package:
        @hookimpl
        def isolarm_detectors(self):
            return {"bare": MinimalDetector}

    registry = Registry()
    registry.manager.register(Package())
    ensemble = registry.create_spec("detector", {"type": "ensemble", "members": ["bare"]}).create()
    ensemble.fit(np.random.default_rng(0).normal(size=(200, 3)))
    assert ensemble.score([[0, 20, 0]]) > 4
    assert ensemble.explain([0, 20, 0])[1] > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "weights must be 3 numbers"),
        ({"weights": [0, 0, 0]}, "not all zero"),
        ({"combine": "vote", "k": 4}, "there are 3 members"),
        ({"members": ["iforst"]}, "did you mean iforest"),
        ({"members": [{"type": "knn", "k": 0}]}, "members.0.k"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        isolarm.detector("ensemble", **options)


@pytest.mark.filterwarnings("error")
def test_options_round_trip():
    options = isolarm.detector("ensemble", members=["iqr", {"type": "knn", "k": 3}]).options
    assert isolarm.detector("ensemble", **options.model_dump()).options == options
