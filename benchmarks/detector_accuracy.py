"""Measures the detectors' AUROC on labelled tables and on generated shapes.

    python benchmarks/detector_accuracy.py --data DIR [--quick] [paper] [rpca] [tables] [shapes]

DIR/tables holds ADBench tables as NUMBER_NAME.npz, with the arrays X and y. `shapes` needs no data.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import isolarm
from _markdown import print_header, print_row

PAPER = {
    "http": 1.00,
    "cover": 0.88,
    "smtp": 0.88,
    "shuttle": 1.00,
    "mammography": 0.86,
    "annthyroid": 0.82,
    "satellite": 0.71,
    "Pima": 0.67,
    "breastw": 0.99,
    "Ionosphere": 0.85,
}
RPCA_AUTHORS = {"Ionosphere": 0.892, "Stamps": 0.844, "Pima": 0.685}
DETECTORS = ["ensemble", "iforest", "knn", "lof", "rpca", "zscore", "iqr", "ocsvm", "autoencoder"]
MAX_ROWS = 5000
MIN_ANOMALIES = 5


def create_scorer(name, **options):
    return lambda train, rows, seed: (
        isolarm.detector(name, seed=seed, **options).fit(train).score(rows)
    )


def score_with_sklearn_forest(train, rows, seed):
    return -IsolationForest(random_state=seed).fit(train).score_samples(rows)


def score_with_sklearn_knn(train, rows, _seed):
    scaler = StandardScaler().fit(train)
    search = NearestNeighbors(n_neighbors=5).fit(scaler.transform(train))
    return search.kneighbors(None if rows is train else scaler.transform(rows))[0][:, -1]


def load_table(path):
    with np.load(path) as table:
        return table["X"].astype(float), table["y"].astype(bool)


def compare_with_published(directory, seeds, published, title, scorer):
    print_header(title, "published", "isolarm")
    aurocs = []
    for name, published_auroc in published.items():
        rows, labels = load_table(next(directory.glob(f"*_{name}.npz")))
        aurocs.append(np.mean([roc_auc_score(labels, scorer(rows, rows, seed)) for seed in seeds]))
        print_row(name, f"{published_auroc:.3f}", f"{aurocs[-1]:.3f}")
    print_row("mean", f"{np.mean(list(published.values())):.3f}", f"{np.mean(aurocs):.3f}")


def run_paper(directory, seeds):
    compare_with_published(
        directory, seeds, PAPER, "Plain iforest", create_scorer("iforest", range_aware=False)
    )


def run_rpca(directory, seeds):
    compare_with_published(directory, seeds, RPCA_AUTHORS, "rpca", create_scorer("rpca"))


def compute_aurocs(scorer, rows, labels, seed):
    """Return the AUROC when fitted on all rows, and when fitted on half of the normal ones."""
    clean = np.flatnonzero(~labels)[::2]
    unseen = scorer(rows[clean], np.delete(rows, clean, axis=0), seed)
    return (
        roc_auc_score(labels, scorer(rows, rows, seed)),
        roc_auc_score(np.delete(labels, clean), unseen),
    )


def sample_rows(rows, labels, seed):
    order = np.random.default_rng(seed).permutation(len(rows))
    is_selected = np.arange(len(rows)) < MAX_ROWS
    is_selected[np.flatnonzero(labels[order])[:MIN_ANOMALIES]] = True
    return rows[order[is_selected]], labels[order[is_selected]]


def run_tables(directory, seeds):
    paths = sorted(directory.glob("*.npz"))
    # Not the seeds on which the default ensemble was chosen.
    cases = [
        (*sample_rows(*load_table(path), seed + 10), seed) for path in paths for seed in seeds[:3]
    ]
    scorers = {name: create_scorer(name) for name in DETECTORS} | {
        "iforest, plain": create_scorer("iforest", range_aware=False),
        "scikit-learn forest": score_with_sklearn_forest,
        "scikit-learn 5-NN": score_with_sklearn_knn,
    }
    print_header(f"{len(paths)} tables", "fitted on all rows", "fitted on clean rows", "mean")
    for name, scorer in scorers.items():
        means = np.mean([compute_aurocs(scorer, *case) for case in cases], axis=0)
        print_row(name, *(f"{mean:.3f}" for mean in (*means, means.mean())))


def sample_shell(rng, count, width, near, far):
    """Return points in random directions, between `near` and `far` from the origin."""
    points = rng.normal(size=(count, width))
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return points / lengths * rng.uniform(near, far, (count, 1))


def make_one_cluster(rng):
    return rng.normal(size=(2000, 5)), sample_shell(rng, 40, 5, 3.5, 5)


def make_two_densities(rng):
    loose, tight = rng.normal(size=(1000, 5)), 5 + 0.1 * rng.normal(size=(1000, 5))
    outliers = sample_shell(rng, 20, 5, 3.5, 5), 5 + 0.1 * sample_shell(rng, 20, 5, 3.5, 5)
    return np.vstack([loose, tight]), np.vstack(outliers)


def make_five_of_fifty(rng):
    return [np.hstack([rows, rng.normal(size=(len(rows), 45))]) for rows in make_one_cluster(rng)]


def make_broken_relation(rng):
    related = rng.normal(size=(2000, 1)) + 0.2 * rng.normal(size=(2000, 5))
    return related, 0.7 * rng.normal(size=(40, 5))


def run_shapes(_directory, seeds):
    makers = make_one_cluster, make_two_densities, make_five_of_fifty, make_broken_relation
    scorers = {name: create_scorer(name) for name in DETECTORS}
    scorers["iforest, kurtosis_columns=5"] = create_scorer("iforest", kurtosis_columns=5)
    print_header(
        "Fitted on all rows",
        *(maker.__name__.removeprefix("make_").replace("_", " ") for maker in makers),
    )

    def compute_auroc(scorer, maker, seed):
        normal, anomalies = maker(np.random.default_rng(seed))
        rows = np.vstack([normal, anomalies])
        return roc_auc_score(np.arange(len(rows)) >= len(normal), scorer(rows, rows, seed))

    for name, scorer in scorers.items():
        means = (
            np.mean([compute_auroc(scorer, maker, seed) for seed in seeds]) for maker in makers
        )
        print_row(name, *(f"{mean:.3f}" for mean in means))


def main():
    parts = {"paper": run_paper, "rpca": run_rpca, "tables": run_tables, "shapes": run_shapes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--data", type=Path, help="holds tables/")
    parser.add_argument("--quick", action="store_true", help="one seed")
    arguments = parser.parse_args()
    selected = arguments.parts or (list(parts) if arguments.data else ["shapes"])
    if not arguments.data and selected != ["shapes"]:
        parser.error("all parts but shapes need --data")
    directory = arguments.data and arguments.data / "tables"
    for name in selected:
        parts[name](directory, range(1 if arguments.quick else 5))


if __name__ == "__main__":
    main()
