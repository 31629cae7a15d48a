"""Times the detectors beside scikit-learn and coniferest, through their public APIs.

    python benchmarks/detector_speed.py [--quick] [forest] [neighbours] [rpca] [cores]

Each library gets one thread, and each result is the minimum CPU time of several runs.
"""

import argparse
import itertools
import time

import numba
import numpy as np
from coniferest.isoforest import IsolationForest as Coniferest
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from threadpoolctl import threadpool_limits

import isolarm
from _markdown import print_header, print_row

WIDTHS = (3, 30, 300)
rng = np.random.default_rng(0)


def measure_seconds(function, *arguments, budget=0.3, clock=time.process_time):
    """Return the minimum time of one call, over as many rounds as fit in `budget` seconds."""
    best, calls, started_at = np.inf, 1, clock()
    while clock() - started_at < budget:
        start = clock()
        for _ in range(calls):
            function(*arguments)
        best = min(best, (clock() - start) / calls)
        calls = max(1, int(0.005 / best))
    return best


def format_number(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def create_forests():
    """Return (model, score method) pairs: isolarm plain and range-aware, then the peers."""
    plain, aware = (isolarm.detector("iforest", range_aware=flag) for flag in (False, True))
    peers = Coniferest(n_jobs=1, random_seed=0), IsolationForest(random_state=0)
    return [(plain, plain.score), (aware, aware.score), *((p, p.score_samples) for p in peers)]


def compare_forests(width, count, times, unit):
    ratios = (f"{min(times[2:]) / own_seconds:.1f}x" for own_seconds in times[:2])
    print_row(
        width, f"{count:,}", *(format_number(time_taken * unit) for time_taken in times), *ratios
    )


def run_forest(quick):
    names = "plain", "range-aware", "coniferest", "scikit-learn", "plain is", "range-aware is"
    print_header("Fit, ms: columns", "rows", *names)
    for width, count in itertools.product(WIDTHS, (2000,) if quick else (2000, 8192, 100_000)):
        rows = rng.normal(size=(count, width))
        compare_forests(
            width, count, [measure_seconds(model.fit, rows) for model, _ in create_forests()], 1e3
        )

    print_header("Score, us a row: columns", "rows", *names)
    for width in WIDTHS:
        train, models = rng.normal(size=(2000, width)), create_forests()
        for model, _ in models:
            model.fit(train)
        for count in (1, 256, 20_000) if quick else (1, 16, 256, 10_000, 1_000_000):
            # Fresh rows for each call, or the branch predictor would memorize a small batch.
            batches = rng.normal(size=(max(4096 // count, 1), count, width))
            batch_cycle = itertools.cycle(list(batches))
            times = [
                measure_seconds(lambda f, t: f(next(t)), score, batch_cycle) for _, score in models
            ]
            compare_forests(width, count, times, 1e6 / count)


def fit_and_score(name, train, rows):
    return isolarm.detector(name).fit(train).score(rows)


def run_neighbours(quick):
    peers = {
        "knn": lambda train, rows: NearestNeighbors(n_neighbors=5).fit(train).kneighbors(rows),
        "lof": lambda train, rows: LocalOutlierFactor(novelty=True).fit(train).score_samples(rows),
    }
    print_header(
        "Fit on 8,192 and score, ms", "columns", "rows", "isolarm", "scikit-learn", "ratio"
    )
    counts = (256,) if quick else (256, 8192)
    for (name, peer), width, count in itertools.product(peers.items(), WIDTHS, counts):
        train, rows = rng.normal(size=(8192, width)), rng.normal(size=(count, width))
        own_seconds = measure_seconds(fit_and_score, name, train, rows, budget=1)
        peer_seconds = measure_seconds(peer, train, rows, budget=1)
        times = format_number(own_seconds * 1e3), format_number(peer_seconds * 1e3)
        print_row(name, width, f"{count:,}", *times, f"{peer_seconds / own_seconds:.1f}x")


def run_rpca(quick):
    print_header(
        "Fit and score, 30 columns: rows", "rpca, s", "ns / (n log2 n)", "scikit-learn LOF, s"
    )
    for count in (3125, 12_500) if quick else (12_500, 50_000, 200_000):
        rows = rng.normal(size=(count, 30))
        own_seconds = measure_seconds(fit_and_score, "rpca", rows, rows)
        peer_seconds = measure_seconds(LocalOutlierFactor().fit, rows)
        growth = own_seconds * 1e9 / (count * np.log2(count))
        print_row(
            f"{count:,}",
            format_number(own_seconds),
            format_number(growth),
            format_number(peer_seconds),
        )


def run_cores(quick):
    rows = rng.normal(size=(100_000 if quick else 1_000_000, 30))
    model = isolarm.detector("iforest").fit(rows)
    print_header("Threads", f"range-aware forest on {len(rows):,} rows, wall ms")
    for threads in sorted({1, numba.config.NUMBA_DEFAULT_NUM_THREADS}):
        numba.config.NUMBA_NUM_THREADS = threads
        print_row(
            threads,
            format_number(
                1e3 * measure_seconds(model.score, rows, budget=4, clock=time.perf_counter)
            ),
        )


def main():
    parts = {
        "forest": run_forest,
        "neighbours": run_neighbours,
        "rpca": run_rpca,
        "cores": run_cores,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--quick", action="store_true", help="smaller sizes")
    arguments = parser.parse_args()
    warm_up_rows = rng.normal(size=(100, 3))
    for name in ("iforest", "lof", "rpca"):
        isolarm.detector(name).fit(warm_up_rows).score(warm_up_rows[:1])
        fit_and_score(name, warm_up_rows, warm_up_rows)
    with threadpool_limits(1):
        for name in arguments.parts:
            numba.config.NUMBA_NUM_THREADS = 1
            parts[name](arguments.quick)


if __name__ == "__main__":
    main()
