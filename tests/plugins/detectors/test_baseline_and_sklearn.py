import subprocess
import sys

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.preprocessing import scale
from sklearn.svm import OneClassSVM

import isolarm

ROWS = np.random.default_rng(0).normal(size=(300, 3)) * [1, 10, 100] + 50


def test_zscore_matches_max_and_l2_norms():
    z = scale(ROWS)
    np.testing.assert_allclose(isolarm.detector("zscore").fit(ROWS).score(ROWS), abs(z).max(axis=1))
    l2 = isolarm.detector("zscore", norm="l2").fit(ROWS)
    np.testing.assert_allclose(l2.score(ROWS), np.linalg.norm(z, axis=1))


def test_streaming_updates_equal_one_fit():
    streamed = isolarm.detector("zscore")
    for part in np.split(ROWS, [1, 2, 2, 90]):
        streamed.update(part)
    batch_fitted = isolarm.detector("zscore").fit(ROWS)
    np.testing.assert_array_equal(streamed.score(ROWS), batch_fitted.score(ROWS))


def test_iqr_is_zero_at_the_fences():
    quartiles_at_2_and_6 = np.arange(9.0)[:, None]
    rows = [[-4], [12], [16], [4]]
    assert isolarm.detector("iqr").fit(quartiles_at_2_and_6).score(rows).tolist() == [0, 0, 1, -2]
    assert isolarm.detector("iqr", factor=3).fit(quartiles_at_2_and_6).score([[18]]) == 0


def test_ocsvm_matches_scikit_learn_and_does_not_saturate():
    svm = OneClassSVM().fit(scale(ROWS))
    actual = isolarm.detector("ocsvm").fit(ROWS)
    expected = -np.log(svm.score_samples(scale(ROWS)) / svm.offset_)
    np.testing.assert_allclose(actual.score(ROWS), expected, atol=1e-3)
    assert np.diff(actual.score([[1e3, 0, 0], [1e4, 0, 0]])) > 0


def test_autoencoder_detects_broken_correlation():
    rng = np.random.default_rng(0)
    train = rng.normal(size=(1000, 1)) + 0.05 * rng.normal(size=(1000, 3))
    model = isolarm.detector("autoencoder").fit(train)
    assert model.score([[1, -1, 1]])[0] > np.quantile(model.score(train), 0.99)
    assert model.explain([1, -1, 1]).argmax() == 1


def test_estimator_passes_params_and_seed():
    options = {"model": "sklearn.ensemble.IsolationForest", "params": {"n_estimators": 5}}
    actual = isolarm.detector("estimator", seed=3, **options).fit(ROWS).score(ROWS)
    direct = IsolationForest(n_estimators=5, random_state=3).fit(scale(ROWS))
    np.testing.assert_allclose(actual, -direct.score_samples(scale(ROWS)))


@pytest.mark.parametrize(
    "model",
    [
        "sklearn.neighbors.LocalOutlierFactor",
        "sklearn.covariance.EllipticEnvelope",
        "pyod.models.knn.KNN",
        "pyod.models.ecod.ECOD",
    ],
)
def test_estimator_ranks_outlier_first_in_any_batch(model):
    pytest.importorskip(model.split(".")[0])
    detector = isolarm.detector("estimator", model=model).fit(ROWS)
    rows = np.vstack([ROWS[:9], [[60, 150, 1000]]])
    scores = detector.score(rows)
    assert scores.argmax() == 9
    np.testing.assert_allclose(scores, [detector.score(row[None])[0] for row in rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "no.such.Model"}, "cannot load the model no.such.Model"),
        ({"model": "collections.OrderedDict"}, "is not a class with fit"),
        ({"model": "sklearn.cluster.KMeans"}, "is not a class with fit"),
        ({"params": {"colour": 1}}, "invalid params for"),
    ],
)
def test_estimator_rejects_invalid_model_before_fit(options, message):
    with pytest.raises(ValueError, match=message):
        isolarm.detector("estimator", **options)


def test_missing_sklearn_error_names_install_command():
    script = "import sys, isolarm; sys.modules['sklearn'] = None; isolarm.detector('ocsvm')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'isolarm[sklearn]'" in result.stderr


def test_estimator_warns_once_across_refits():
    rows = np.random.default_rng(0).normal(size=(50, 3)) * [1, 1, 0]
    detector = isolarm.detector("estimator", model="sklearn.covariance.EllipticEnvelope")
    with pytest.warns(UserWarning, match="EllipticEnvelope: .* not full rank") as caught:
        detector.fit(rows).fit(rows)
    assert len(caught) == 1
