"""Scores the rows of a table, flags the anomalous ones and attributes their scores to columns."""

import math

import numpy as np
import yaml
from msgspec import Struct
from pydantic import ValidationError

from isolarm.api import Cause, Detector, Floats, InputError, Ints, Options, PathLength
from isolarm.api.detectors import Forest
from isolarm.api.message import describe_cause
from isolarm.engine.ensemble import Ensemble
from isolarm.offline import UsageError
from isolarm.offline.score.columns import format_cell
from isolarm.offline.score.dataset import ScoreRequest, ScoringDataset
from isolarm.offline.score.metrics import EvaluationMetrics, ThresholdCurve
from isolarm.registry import PluginSpec, get_default_registry
from isolarm.util.masking import to_printable

BASELINE_DETECTORS = ("iforest", "knn", "lof", "rpca", "zscore", "iqr")
TABLES_PER_FALSE_POSITIVE = 10
"""The default threshold flags one row in this many tables of normal rows."""
DEFAULT_ROW_LIMIT = 20
MAX_CAUSES = 3
MIN_CONTRIBUTION = 0.15


# The fields of these three structs are the keys of `score --json`.
class RankedRow(Struct):
    row: int
    """The 1-based row number, not counting the header."""
    names: dict[str, str]
    """The cells of the identifier, time and text columns."""
    score: float
    flagged: bool | None
    anomaly: bool | None
    """The row's label."""
    reason: str
    causes: list[Cause]
    path_length: PathLength | None


class ThresholdResult(Struct):
    threshold: float | None
    """None if the optimal threshold flags no row."""
    flagged: int
    caught: int | None = None
    missed: int | None = None
    false: int | None = None


class Ranking(Struct, kw_only=True):
    detector: str
    scored_rows: int
    empty_rows: int
    had_totals: bool
    missing_cells: int
    columns: list[str]
    skipped_columns: dict[str, str]
    label: str | None
    weights: list[float] | None
    flagging: ThresholdResult | None
    fpr: float
    comparison: list[EvaluationMetrics]
    rows: list[RankedRow]


def rank_rows(request: ScoreRequest) -> Ranking:
    """Rank by the first of `request.detectors`. With labels, compare it with the others."""
    first_name, *other_names = request.detectors or ["ensemble"]
    spec = _create_detector_spec(first_name, request.detector_options)
    other_specs = list(map(_create_detector_spec, other_names))
    if request.learn_weights and not issubclass(spec.plugin, Ensemble):
        raise UsageError("--learn-weights is for the ensemble")
    dataset = ScoringDataset(request)
    labels = dataset.labels if dataset.has_both_classes() else None
    supervised_options = {
        "--miss-cost": request.miss_cost,
        "--learn-weights": request.learn_weights,
        "--anomaly": request.anomaly,
        "comparing detectors": other_specs,
    }
    for option, value in supervised_options.items():
        if value and labels is None:
            raise UsageError(f"{option} needs a --label column with both normal and anomalous rows")

    detector, scores = _fit_and_score(spec, dataset)
    weights, comparison = None, []
    if labels is not None:
        if request.learn_weights and isinstance(detector, Ensemble):
            is_labeled = ~np.isnan(labels)
            weights = detector.learn_weights(dataset.rows[is_labeled], labels[is_labeled]).weights
            scores = detector.score(dataset.rows)
        comparison.append(ThresholdCurve(scores, labels).compute_metrics(spec.name, request.fpr))
        if not request.detectors:
            other_specs = list(map(_create_detector_spec, BASELINE_DETECTORS))
        for other_spec in other_specs:
            curve = ThresholdCurve(_fit_and_score(other_spec, dataset)[1], labels)
            comparison.append(curve.compute_metrics(other_spec.name, request.fpr))

    threshold = _choose_threshold(request, scores, labels)
    if threshold is None and isinstance(detector, Ensemble):
        row_count = max(len(scores), len(dataset.train))
        threshold = round(math.log10(TABLES_PER_FALSE_POSITIVE * row_count), 1)
    flagging = None if threshold is None else _apply_threshold(threshold, scores, labels)
    row_limit = request.top
    if row_limit is None:
        row_limit = max(DEFAULT_ROW_LIMIT, flagging.flagged if flagging else 0)
    order = np.argsort(-scores, kind="stable")[: row_limit or None]
    return Ranking(
        detector=spec.name,
        scored_rows=len(scores),
        empty_rows=dataset.empty_row_count,
        had_totals=dataset.table.had_totals,
        missing_cells=int(np.isnan(dataset.raw_rows).sum()),
        columns=dataset.columns,
        skipped_columns=dataset.skipped_columns,
        label=dataset.label,
        weights=weights,
        flagging=flagging,
        fpr=request.fpr,
        comparison=comparison,
        rows=_build_rows(detector, dataset, scores, order, threshold),
    )


def _create_detector_spec(
    name: str, assignments: tuple[str, ...] = ()
) -> PluginSpec[Detector, Options]:
    """Return the spec of detector `name`, with options from KEY=VALUE `assignments`."""
    options = {}
    for assignment in assignments:
        try:
            key, value = assignment.split("=", 1)
            options[key] = yaml.safe_load(value)
        except (ValueError, yaml.YAMLError):
            raise UsageError(f"--option takes KEY=VALUE in YAML, not {assignment!r}") from None
    try:
        return get_default_registry().create_spec("detector", {**options, "type": name}, Options)
    except ValidationError as error:
        messages = (": ".join([name, *map(str, e["loc"]), e["msg"]]) for e in error.errors())
        raise UsageError("\n".join(messages)) from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _fit_and_score(
    spec: PluginSpec[Detector, Options], dataset: ScoringDataset
) -> tuple[Detector, Floats]:
    detector: Detector = spec.create()
    try:
        detector.fit(dataset.train)
        if isinstance(detector, Ensemble) and not dataset.has_clean_train:
            detector.calibrate(dataset.train)
        return detector, np.asarray(detector.score(dataset.rows), np.float64)
    except ValueError as error:
        raise InputError(to_printable(f"{spec.name}: {error}")) from None


def _choose_threshold(request: ScoreRequest, scores: Floats, labels: Floats | None) -> float | None:
    if request.miss_cost and labels is not None:
        return ThresholdCurve(scores, labels).find_min_cost_threshold(request.miss_cost)
    if request.contamination:
        descending = np.sort(scores)[::-1]
        count = min(max(round(request.contamination * len(scores)), 1), len(scores) - 1)
        # If flagging all rows with a tied score would exceed `count`, flag none of them.
        return float(descending[descending > descending[count]].min(initial=math.inf))
    return request.threshold


def _apply_threshold(threshold: float, scores: Floats, labels: Floats | None) -> ThresholdResult:
    is_flagged = scores >= threshold
    result = ThresholdResult(threshold if math.isfinite(threshold) else None, int(is_flagged.sum()))
    if labels is not None:
        result.caught = int((labels[is_flagged] == 1).sum())
        result.missed = int((labels[~is_flagged] == 1).sum())
        result.false = int((labels[is_flagged] == 0).sum())
    return result


def _build_rows(
    detector: Detector, data: ScoringDataset, scores: Floats, order: Ints, threshold: float | None
) -> list[RankedRow]:
    """Return a `RankedRow` for each index of `data.rows` in `order`."""
    members = detector.members if isinstance(detector, Ensemble) else [detector]
    paths: list[PathLength | None] = [None] * len(order)
    if forest := next((member for member in members if isinstance(member, Forest)), None):
        typical = forest.typical_path_length()
        means = forest.path_lengths(data.rows[order]).tolist()
        paths = [PathLength(mean, typical) for mean in means]
    name_columns = {
        name: data.table.columns[name]
        for role in ("identifier", "time", "text")
        for name, reason in data.skipped_columns.items()
        if reason == role
    }
    rows = []
    for index, path in zip(order.tolist(), paths, strict=True):
        table_index = int(data.row_indices[index])
        label = math.nan if data.labels is None else data.labels[index]
        causes = _find_causes(detector, data, index)
        row = RankedRow(
            row=table_index + 1,
            names={name: format_cell(cells[table_index]) for name, cells in name_columns.items()},
            score=float(scores[index]),
            flagged=None if threshold is None else bool(scores[index] >= threshold),
            anomaly=None if math.isnan(label) else bool(label),
            reason=_format_reason(causes),
            causes=causes,
            path_length=path,
        )
        rows.append(row)
    return rows


def _find_causes(detector: Detector, dataset: ScoringDataset, index: int) -> list[Cause]:
    """Return the columns that contribute most to the score of row `index`, except imputed ones."""
    values = dataset.raw_rows[index]
    contributions = detector.explain(dataset.rows[index], dataset.median)
    order = np.argsort(-contributions, kind="stable")
    return [
        Cause(
            dataset.columns[column],
            float(values[column]),
            (float(dataset.low[column]), float(dataset.high[column])),
            float(contributions[column]),
        )
        for rank, column in enumerate(order[~np.isnan(values[order])][:MAX_CAUSES])
        if rank == 0 or contributions[column] >= MIN_CONTRIBUTION
    ]


def _format_reason(causes: list[Cause]) -> str:
    out_of_range = [
        cause
        for cause in causes
        if cause.expected and not cause.expected[0] <= (cause.value or 0) <= cause.expected[1]
    ]
    reason = "; ".join(map(describe_cause, out_of_range or causes))
    return reason if out_of_range else f"nothing is out of range alone: {reason}"
