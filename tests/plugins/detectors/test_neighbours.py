import numpy as np
import pytest
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler

import isolarm

# Large, narrow shapes use the k-d partition; the others use the matrix product.
SHAPES = [(30, 2), (500, 8), (700, 130), (2500, 1), (2049, 3)]


def make_dataset(count, width):
    rng = np.random.default_rng(width)
    rows = rng.standard_t(4, size=(count + 100, width)) * rng.uniform(1, 50, width) + 1e4
    scaled = StandardScaler().fit(rows[:count]).transform(rows)
    return rows[:count], rows[count:], scaled[:count], scaled[count:]


@pytest.mark.parametrize("shape", SHAPES)
def test_knn_matches_scikit_learn(shape):
    train, rows, scaled_train, scaled_rows = make_dataset(*shape)
    distances, _ = NearestNeighbors(n_neighbors=5).fit(scaled_train).kneighbors(scaled_rows)
    for distance, expected in [("kth", distances[:, -1]), ("mean", distances.mean(axis=1))]:
        scores = isolarm.detector("knn", distance=distance).fit(train).score(rows)
        np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_lof_matches_scikit_learn(shape):
    train, rows, scaled_train, scaled_rows = make_dataset(*shape)
    expected = -LocalOutlierFactor(novelty=True).fit(scaled_train).score_samples(scaled_rows)
    np.testing.assert_allclose(isolarm.detector("lof").fit(train).score(rows), expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_search_is_exact_with_ties_and_distant_clusters(seed):
    rng = np.random.default_rng(seed)
    count, width = rng.choice([3, 200, 2050, 4100]), rng.choice([1, 2, 3, 9])
    k = rng.choice([1, 5, 64, 70])
    points = rng.normal(size=(count + 40, width)).round(seed % 3)
    points += rng.choice([0, 3000], (len(points), 1))
    train, rows = points[:count], points[count:]
    rows[0] = 1e9
    knn = isolarm.detector("knn", k=k, distance="mean", scale=False).fit(train)
    stored = knn.index.rows.astype(float)
    distances = np.linalg.norm(knn.scale(rows).astype(np.float32)[:, None] - stored, axis=2)
    np.testing.assert_allclose(knn.score(rows), np.sort(distances)[:, :k].mean(axis=1), rtol=1e-12)


@pytest.mark.parametrize("width", [2, 6])
def test_lof_tie_breaking_is_independent_of_batch(width):
    rows = (3 * np.random.default_rng(0).normal(size=(2200, width))).round()
    lof = isolarm.detector("lof").fit(rows)
    assert lof.score(rows)[:200].tolist() == [lof.score(row[None])[0] for row in rows[:200]]


def test_threaded_scoring_matches_serial_scoring():
    rows = np.random.default_rng(0).normal(size=(6000, 5))
    knn = isolarm.detector("knn").fit(rows)
    chunked_scores = np.concatenate([knn.score(part) for part in np.split(rows, 6)])
    np.testing.assert_array_equal(knn.score(rows), chunked_scores)


def test_lof_detects_local_outlier_that_knn_misses():
    rng = np.random.default_rng(0)
    train = np.vstack([rng.normal(0, 0.05, (300, 2)), rng.normal(10, 2, (300, 2))])
    rows = np.vstack([train, [[0.5, 0.5]]])
    assert isolarm.detector("lof").fit(train).score(rows).argmax() == 600
    assert isolarm.detector("knn").fit(train).score(rows).argmax() != 600


@pytest.mark.parametrize("name", ["knn", "lof", "rpca", "ensemble"])
def test_unique_row_among_duplicates_ranks_first(name):
    rows = np.vstack([np.ones((500, 3)), [[9, 9, 9]]])
    scores = isolarm.detector(name).fit(rows).score(rows)
    assert scores[-1] > scores[:-1].max()
