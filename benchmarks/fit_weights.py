"""Fit the weights of the built-in votes, and report their quality out of fold.

An incident is a positive example and each few hours without one a negative example; an example's
score is that of its highest window. The quality printed here is that of the built-in votes with a
simplified incident model. `alert_quality --folds` measures the whole product.
"""

import argparse
import json
import pprint
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from _markdown import print_header, print_row
from _scenarios import generate_scenarios
from _streams import SETS, assign_folds, compute_f1, compute_nab_score, load_streams, sum_counts
from isolarm.engine.detection import weights as weights_module
from isolarm.engine.detection.kernel.layout import FEATURE_CAPACITY
from isolarm.engine.detection.kernel.votes import CONTEXT_FEATURES, FEATURE_NAMES, NOMINAL_THRESHOLD
from isolarm.engine.detection.model import Model, ModelInput

CONTEXT = " ".join(CONTEXT_FEATURES)
VOTES = [
    ("shock", f"routine_jump routine_step rms_jump rms_step rms_level rms_roughness {CONTEXT}"),
    ("burst", f"recent_all routine_all routine_jump recent_jump record_level {CONTEXT}"),
    ("record", f"record_all record_level record_jump {CONTEXT}"),
    (
        "record",
        "largest_record excess_1 excess_2 excess_jump heaviness few_days warm_up bias",
    ),
    ("range", "excess_16 excess_jump excess_step excess_2 metric_count few_days warm_up bias"),
    ("drift", "longest_excursion excess_16 excess_64 metric_count heaviness few_days warm_up bias"),
    ("stuck", "excess_constancy metric_count few_days warm_up bias"),
    ("correlation", "excess_correlation metric_count few_days warm_up bias"),
]
"""The features that each vote may use. Only those of the context may have a negative weight."""
SCORE_PER_LOGIT = 0.3
"""With this scale, one more point of score gives about a tenth of the alerts on heavy noise."""
OPTIONS = {
    "l2": 1e-3,
    "incident_weight": 3.0,  # at an F1 of 0.5, a miss costs three times as much as a false alert
    "nab_weight": 6.0,  # NAB's score penalises a miss more
    "scenario_weight": 0.8,
    "scenario_false_weight": 1.0,
    "scenario_margin": 1.0,
    "young_shock_margin": 0.6,  # heavy noise would otherwise alert in most streams' first two days
}
IS_CONTEXT = np.isin(FEATURE_NAMES, CONTEXT_FEATURES)
IS_PENALTY = np.isin(FEATURE_NAMES, ["short_step", "few_days", "warm_up", "heaviness"])


@dataclass
class Examples:
    """The windows of one stream that can matter, with the example that each belongs to."""

    set_name: str
    step: float
    rows: np.ndarray
    features: np.ndarray
    example_ids: np.ndarray
    """Positive for an incident, negative for a period without one, and 0 if not scored."""
    source: object


def compute_features(times, values, step, is_count=False):
    """Return the features of each window, from the product's kernel."""
    model, (row_count, width) = Model(step), values.shape
    series_indices = np.array([model.series.allocate() for _ in range(width)])
    model.series.rows["is_count"] = is_count
    windows = np.array([times, times + step / 2, np.ones(row_count), np.full(row_count, np.inf)])
    counts = np.array([[model.streams.allocate()], [width], [row_count]])
    flat_values = values.astype(float).ravel()
    model_input = ModelInput(*counts[:2], series_indices, counts[2], windows, flat_values)
    features = np.zeros((row_count, FEATURE_CAPACITY), np.float32)
    list(model.score(model_input, np.empty((0, 2)), np.empty((2, values.size)), features))
    return features[:, : len(FEATURE_NAMES)]


def count_resolve_windows(step):
    return int(np.clip(1800 / step, 12, 60))


def select_examples(set_name, step, features, incident_ids, is_ignored, source):
    rows = np.arange(len(features))
    # An incident is still open for a while after its label ends.
    latest = np.maximum.accumulate(np.where((incident_ids > 0) | is_ignored, rows, -1000))
    is_aftermath = (rows - latest <= count_resolve_windows(step)) & (incident_ids == 0)
    period_ids = -1 - rows // int(np.clip(3 * 3600 / step, 16, 180))
    example_ids = np.where(incident_ids > 0, incident_ids, period_ids) * ~is_aftermath
    # Keep the windows in which some feature is high for this stream.
    evidence = features[:, ~IS_CONTEXT]
    is_kept = (evidence > np.quantile(evidence, 0.99, axis=0)).any(axis=1) | (incident_ids > 0)
    return Examples(set_name, step, rows[is_kept], features[is_kept], example_ids[is_kept], source)


def load_examples(data_directory):
    examples = []
    for set_name in SETS:
        for stream in load_streams(data_directory / set_name):
            features = compute_features(stream.times, stream.read_values(), stream.step)
            is_warm_up = np.arange(len(features)) < stream.scored_from
            ids = stream.incident_ids * ~is_warm_up
            examples.append(
                select_examples(set_name, stream.step, features, ids, is_warm_up, stream)
            )
    return examples


def generate_examples():
    examples = []
    for scenario in generate_scenarios():
        rows, step = np.arange(len(scenario.values)), scenario.step
        features = compute_features(rows * float(step), scenario.values, step, scenario.is_count)
        ids, is_ignored = np.zeros(len(rows), int), rows < scenario.scored_from
        for number, (first, deadline, last) in enumerate(scenario.incidents, 1):
            ids[first : deadline + 1], is_ignored[first : last + 1] = number, True
        examples.append(select_examples("generated", step, features, ids, is_ignored, scenario))
    return examples


def fit_weights(examples, votes=VOTES, **changes):
    """Return a matrix of votes by features, by projected gradient descent with Adam."""
    options = OPTIONS | changes
    features = np.vstack([each.features[each.example_ids != 0] for each in examples])
    keys = [index * 10**6 + e.example_ids[e.example_ids != 0] for index, e in enumerate(examples)]
    keys, groups = np.unique(np.concatenate(keys), return_inverse=True)
    order = np.argsort(groups, kind="stable")
    features, groups = features[order], groups[order]
    first_indices = np.flatnonzero(np.diff(groups, prepend=-1))
    stream_indices = np.rint(keys / 10**6).astype(int)
    is_incident = keys > stream_indices * 10**6
    set_names = np.array([each.set_name for each in examples])[stream_indices]
    is_generated = set_names == "generated"

    # Each set counts about the same, whatever its number of incidents.
    costs = np.where(is_incident, options["incident_weight"], 1.0)
    for set_name in np.unique(set_names):
        costs[set_names == set_name] /= 7 * (is_incident[set_names == set_name].sum() + 25) / 1.3
    costs[is_incident & (set_names == "nab")] *= options["nab_weight"]
    generated_costs = options["scenario_weight"], options["scenario_false_weight"] / 10
    costs[is_generated] = np.where(is_incident, *generated_costs)[is_generated] / 30
    signs = np.where(is_incident, 1.0, -1.0)
    margins = is_generated * is_incident * options["scenario_margin"]

    mask = np.array([np.isin(FEATURE_NAMES, names.split()) for _, names in votes])
    # A vote that rarely leads would get no gradient, so some scenarios name the vote to train.
    required = [getattr(examples[index].source, "feature", None) for index in stream_indices]
    is_allowed = np.array(
        [[feature in (None, names.split()[0]) for feature in required] for _, names in votes]
    )
    penalties = np.where(is_allowed | ~is_incident, 0, -100).astype(np.float32)
    weights = 5.0 * (mask & ~IS_CONTEXT) / (mask & ~IS_CONTEXT).sum(axis=1, keepdims=True)
    weights[:, -1] = np.where(mask[:, FEATURE_NAMES.index("long_step")], -2, -10)
    window_penalties = penalties[:, groups]
    first_moment, second_moment, step_count = 0.0, 0.0, 600
    for step in range(step_count):
        if step % 20 == 0:
            scores = (weights.astype(np.float32) @ features.T + window_penalties).max(axis=0)
            is_highest = scores == np.maximum.reduceat(scores, first_indices)[groups]
            highest = np.flatnonzero(is_highest)
            highest = highest[np.flatnonzero(np.diff(groups[highest], prepend=-1))]
            active = np.flatnonzero(is_incident | (scores[highest] > -7))
            rows = features[highest[active]].astype(float)
        logits = weights @ rows.T + penalties[:, active]
        sharpness = 1 + 2 * step / step_count  # a soft maximum that approaches the product's rule
        shares = np.exp(sharpness * (logits - logits.max(axis=0)))
        scores = logits.max(axis=0) + np.log(shares.sum(axis=0)) / sharpness
        shares /= shares.sum(axis=0)
        correct = 0.5 + 0.5 * np.tanh(signs[active] * (scores - margins[active]) / 2)
        errors = -signs[active] * costs[active] * (1 - correct)
        gradient = (shares * errors) @ rows
        gradient[:, :-1] += options["l2"] * weights[:, :-1]
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.99 * second_moment + 0.01 * gradient**2
        scale = np.sqrt(second_moment / (1 - 0.99 ** (step + 1))) + 1e-8
        weights -= 0.15 * (1 - step / step_count) * first_moment / scale
        weights = np.where(IS_CONTEXT, weights, np.maximum(weights, 0)) * mask
        weights = np.where(IS_PENALTY, np.minimum(weights, 0), weights)
    weights *= SCORE_PER_LOGIT
    weights[:, -1] += NOMINAL_THRESHOLD
    weights[0, FEATURE_NAMES.index("few_days")] -= options["young_shock_margin"]
    return weights


def find_alert_rows(examples, weights):
    """Return the rows at which an incident opens, if only a run of low scores ends one."""
    rows = examples.rows[(examples.features @ weights.T).max(axis=1) >= NOMINAL_THRESHOLD]
    return rows[np.diff(rows, prepend=-1000) > count_resolve_windows(examples.step)]


def evaluate(examples, weights_by_stream):
    """Return the outcome counts of each set."""
    counts = {name: [] for name in SETS}
    for each, weights in zip(examples, weights_by_stream, strict=True):
        alerts = [(row, []) for row in find_alert_rows(each, weights).tolist()]
        counts[each.set_name].append(each.source.count_outcomes(alerts))
    return {name: sum_counts(each) for name, each in counts.items()}


def cross_validate(labelled, generated, folds, **options):
    """Return, for each fold, the weights fitted without it."""
    return {
        fold: fit_weights(
            [each for each, other in zip(labelled, folds, strict=True) if other != fold]
            + generated,
            **options,
        )
        for fold in sorted(set(folds))
    }


def to_named_weights(weights):
    return tuple(
        (name, {f: round(w, 3) for f, w in zip(FEATURE_NAMES, row, strict=True) if abs(w) > 5e-4})
        for (name, _), row in zip(VOTES, weights.tolist(), strict=True)
    )


def print_quality(title, counts):
    f1_scores = [compute_f1(each) for each in counts.values()]
    cells = (f"{f1:.2f}" for f1 in f1_scores)
    print_row(title, *cells, f"{np.mean(f1_scores):.3f}", f"{compute_nab_score(counts['nab']):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds streams/nab and the rest")
    parser.add_argument("--write", action="store_true", help="replace the product's weights")
    parser.add_argument("--folds", type=Path, help="write each fold's weights to this JSON file")
    options = parser.parse_args()
    labelled, generated = load_examples(options.data / "streams"), generate_examples()
    weights = fit_weights(labelled + generated)
    print_header("Fitted on", *SETS, "Mean F1", "NAB score")
    print_quality("All files", evaluate(labelled, [weights] * len(labelled)))
    set_names = [each.set_name for each in labelled]
    for title, folds in [("Other sets", set_names), ("Other folds", assign_folds(set_names))]:
        by_fold = cross_validate(labelled, generated, folds)
        print_quality(title, evaluate(labelled, [by_fold[fold] for fold in folds]))
    for name in dict(VOTES):
        is_kept = [vote != name for vote, _ in VOTES]
        without = [by_fold[fold][is_kept] for fold in folds]
        print_quality(f"Other folds, without `{name}`", evaluate(labelled, without))
    if options.folds:
        options.folds.write_text(json.dumps(list(map(to_named_weights, by_fold.values()))))
    if options.write:
        text = pprint.pformat(to_named_weights(weights), sort_dicts=False)
        docstring = (
            '"""The weights of the built-in votes. benchmarks/fit_weights.py writes this file."""'
        )
        Path(weights_module.__file__).write_text(f"{docstring}\n\nVOTE_WEIGHTS = {text}\n")


if __name__ == "__main__":
    main()
