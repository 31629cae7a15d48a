"""Describes why a window is anomalous, in the user's own metric names and units."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from isolarm.api import Cause, Chart, Floats, PathLength, findings
from isolarm.api.alerts import Split
from isolarm.api.detectors import AxisAlignedForest
from isolarm.api.findings import Finding
from isolarm.engine.detection.ensemble import to_ratio
from isolarm.engine.detection.kernel import layout
from isolarm.engine.detection.kernel.layout import HIGH, LOW, Row
from isolarm.engine.detection.window import ScoredWindow

MAX_CAUSES, MAX_CHARTS, CHART_WINDOWS = 8, 5, 60
MIN_SHARE = 0.02
"""A metric inside its expected range is a cause only with at least this share."""
MAX_RARITY = 1e9
_QUANTILES = np.linspace(0, 1, 21)
VIEW_DESCRIPTIONS = (
    "value",
    "mean of 4 windows",
    "mean of 16 windows",
    "mean of 64 windows",
    "departure from its rhythm",
    "departure from its rhythm in 2 windows running",
    "departure from its rhythm over 4 windows",
    "departure from its rhythm over 16 windows",
    "jump from the last 8 windows",
    "jump that has lasted 2 windows",
    "change from the previous window",
    "mean of 4 windows, less that of the 12 before",
    "mean change between windows, over 16",
    "mean change between windows, over 64",
    "stillness",
    "departure from its partner over 4 windows",
)


def explain_anomaly(window: ScoredWindow, blame: Floats) -> dict[str, Any]:
    """Return the fields of an `Alert` for an anomalous window, with causes ranked by `blame`."""
    causes = _list_causes(window, blame)
    finding = _describe_cause(window, causes[0])
    return _describe_window(window, causes) | {"findings": [finding], "trigger": "ensemble"}


def explain_breach(window: ScoredWindow, column: int) -> dict[str, Any]:
    """Return the fields of an `Alert` for a value beyond its fixed limit."""
    causes = _list_causes(window, 1.0 * (np.arange(len(window.values)) == column))
    rule, is_above = (
        window.columns.rules[column],
        window.values[column] > window.columns.rules[column].high,
    )
    finding = findings.LimitBreach(
        metric=causes[0].metric,
        value=causes[0].value,
        side="above" if is_above else "below",
        limit=float(rule.high if is_above else rule.low),
    )
    return _describe_window(window, causes) | {"findings": [finding], "trigger": "limit"}


def create_chart(metric: str, points: Sequence[Sequence[float]]) -> Chart:
    """Return the chart of `points`, each a time, a value and the two bounds."""
    times, *columns = zip(*points, strict=True)
    values, low, high = (list(map(_to_optional, column)) for column in columns)
    return Chart(metric, list(times), values, low, high)


def _list_causes(window: ScoredWindow, blame: Floats) -> list[Cause]:
    shares = blame / (blame.sum() or 1.0)
    is_cause = (shares >= MIN_SHARE) | (window.is_outside & (window.ratios.max(axis=1) > 1))
    ranking = np.lexsort((-window.blame, -shares)).tolist()
    columns = [ranking[0], *(column for column in ranking[1:] if is_cause[column])]
    return [_create_cause(window, column, shares[column]) for column in columns[:MAX_CAUSES]]


def _create_cause(window: ScoredWindow, column: int, share: float) -> Cause:
    low, high = window.ranges[column].tolist()
    expected = (low, high) if math.isfinite(low + high) else None
    value = _to_optional(window.values[column])
    return Cause(window.columns.names[column], value, expected, round(float(share), 3))


def _describe_window(window: ScoredWindow, causes: list[Cause]) -> dict[str, Any]:
    names = window.columns.names
    charts = [
        create_chart(name, window.get_points(names.index(name), CHART_WINDOWS).tolist())
        for name in [cause.metric for cause in causes[:MAX_CHARTS]]
    ]
    fields: dict[str, Any] = {"causes": causes, "charts": charts}
    if result := window.plugin_result:
        fields["votes"] = {name: round(vote, 2) for name, vote in window.votes.items()}
        fields["score"] = round(max(window.score, 0.0), 2)
        fields["threshold"] = round(window.threshold, 2)
        if forest := result.forest:
            normal = np.quantile(forest.path_lengths(result.sample), _QUANTILES)
            rarity = None
            if result.forest_rarity is not None:
                rarity = round(float(f"{min(result.forest_rarity, MAX_RARITY):.0e}"))
            fields["path_length"] = PathLength(
                round(float(forest.path_lengths(result.row)[0]), 2),
                round(forest.typical_path_length(), 2),
                normal.round(2).tolist(),
                rarity,
            )
        if isinstance(forest, AxisAlignedForest):
            fields["cuts"] = []
            for cut in forest.cuts(result.row):
                position, view = divmod(cut.column, layout.VIEW_COUNT)
                column = result.columns[position]
                threshold = _to_metric_units(
                    window.get_series(column), view, to_ratio(cut.threshold)
                )
                if math.isfinite(threshold):
                    split = names[column], VIEW_DESCRIPTIONS[view], cut.side, threshold
                    fields["cuts"].append(Split(*split, cut.remaining))
    return fields


def _to_metric_units(series: Row, view: int, ratio: float) -> float:
    """Return the value of `view` that has the deviation ratio `ratio` in the latest window."""
    center, unit = float(series["centers"][view]), float(series["units"][int(ratio > 0), view])
    if view <= layout.MEAN_64:
        reach = series["band_high"] - center if ratio > 0 else center - series["band_low"]
        return float(series["origin"] + center + ratio * max(unit, reach))
    figure = center + ratio * unit
    if layout.ROUGHNESS_16 <= view <= layout.ROUGHNESS_64:
        figure = max(figure, 0.0) ** 2
    return figure if view == layout.CONSTANCY else figure * float(series["stretch"])


def _get_routine_range(series: Row, view: int) -> tuple[float, float]:
    center = float(series["origin"]) + float(series["centers"][view])
    return center - float(series["routine"][LOW, view]), center + float(
        series["routine"][HIGH, view]
    )


def _measure_seasonal_swing(series: Row) -> float:
    """Return how far the level differs between the hours of a typical day, or 0 if unknown."""
    means = series["slot_means"][~np.isnan(series["slot_means"])]
    if not series["has_profile"] or not len(means):
        return 0.0
    return float(np.ptp(np.quantile(means, [0.15, 0.85])))


def _describe_cause(window: ScoredWindow, cause: Cause) -> Finding:
    """Compare the value with its range or, if it is inside, report the most anomalous view."""
    column = window.columns.names.index(cause.metric)
    series, view, value = (
        window.get_series(column),
        int(window.ratios[column].argmax()),
        cause.value,
    )
    subject: dict[str, Any] = {"metric": cause.metric, "value": value}
    if value is None or cause.expected is None:
        return findings.OutOfRange(**subject, expected=cause.expected)
    low, high = cause.expected
    is_rise = bool(series["ratios"][view] > 0)
    is_constant = series["constant_count"] >= 3 and view >= layout.ROUGHNESS_16
    if (view == layout.CONSTANCY or is_constant) and (value or low <= 0):
        duration = (max(int(series["constant_count"]), 0) + 1) * window.step
        return findings.ConstantValue(**subject, duration=duration)
    if not low <= value <= high:
        seasonal = low < high and _measure_seasonal_swing(series) > (high - low) / 2
        return findings.OutOfRange(**subject, expected=cause.expected, seasonal=seasonal)
    if view == layout.CORRELATION and series["partner"]:
        other = _create_cause(window, int(series["partner"]) - 1, 0.0)
        return findings.CorrelationBreak(
            **subject, other_metric=other.metric, other_value=other.value
        )
    earlier = window.get_points(column, 1 + layout.JUMP_BASE_WINDOWS)[:-1, 1]
    if layout.JUMP <= view <= layout.STEP and not np.isnan(earlier).all():
        previous = float(np.nanmean(earlier))
        direction: Literal["up", "down"] = "up" if is_rise else "down"
        if (value > previous) != is_rise:
            return findings.MissingChange(**subject, direction="down" if is_rise else "up")
        return findings.SuddenChange(**subject, direction=direction, previous=previous)
    duration = float(layout.VIEW_SPANS[view]) * window.step
    if layout.RESIDUAL_2 <= view <= layout.RESIDUAL_16 and series["has_profile"]:
        baseline = float(series["origin"] + series["level"])
        side: Literal["above", "below"] = "above" if is_rise else "below"
        return findings.SeasonalShift(**subject, side=side, baseline=baseline, duration=duration)
    if layout.VIEW_SPANS[view] >= 4 and view <= layout.RESIDUAL_16:
        view = int(math.log(layout.VIEW_SPANS[view], 4) + 0.5)  # the plain mean of that span
        mean, expected = series["origin"] + series["views"][view], _get_routine_range(series, view)
        if math.isfinite(mean + sum(expected)):
            return findings.MeanShift(
                **subject, mean=float(mean), expected=expected, duration=duration
            )
    bound: Literal["top", "bottom"] = "top" if 2 * value > low + high else "bottom"
    return findings.NearBound(**subject, expected=cause.expected, side=bound)


def _to_optional(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
