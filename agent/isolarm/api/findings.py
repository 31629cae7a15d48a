"""Findings: the typed facts that an alert's summary states. Durations are in seconds."""

import re
from typing import Literal

from msgspec import Struct


def _to_snake_case(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class _Finding(Struct, frozen=True, kw_only=True, tag_field="kind", tag=_to_snake_case):
    """Each subclass's name is its `kind` in JSON and in stored alerts, so it must not change."""


class MetricFinding(_Finding, frozen=True, kw_only=True):
    """The base class of findings about one metric's value."""

    metric: str
    value: float | None
    template: str | None = None
    """The text of the log template that `metric` counts, if any."""
    unit: str | None = None
    """The unit of a duration field in a log, such as "ms", if known."""


class OutOfRange(MetricFinding, frozen=True, kw_only=True):
    expected: tuple[float, float] | None
    seasonal: bool = False
    """Whether `expected` is specific to the time of day."""


class NearBound(MetricFinding, frozen=True, kw_only=True):
    """The value is inside `expected`, close to the bound named by `side`."""

    expected: tuple[float, float]
    side: Literal["top", "bottom"]


class LimitBreach(MetricFinding, frozen=True, kw_only=True):
    side: Literal["above", "below"]
    limit: float


class ConstantValue(MetricFinding, frozen=True, kw_only=True):
    duration: float


class CorrelationBreak(MetricFinding, frozen=True, kw_only=True):
    """The value is inconsistent with that of a normally correlated metric."""

    other_metric: str
    other_value: float | None
    other_template: str | None = None


class SuddenChange(MetricFinding, frozen=True, kw_only=True):
    direction: Literal["up", "down"]
    previous: float


class MissingChange(MetricFinding, frozen=True, kw_only=True):
    """A seasonal change in `direction` was due and did not occur."""

    direction: Literal["up", "down"]


class SeasonalShift(MetricFinding, frozen=True, kw_only=True):
    """The metric has stayed on one `side` of its seasonal `baseline`."""

    side: Literal["above", "below"]
    baseline: float
    duration: float


class MeanShift(MetricFinding, frozen=True, kw_only=True):
    """The `mean` over `duration` is outside the `expected` range of such means."""

    mean: float
    expected: tuple[float, float]
    duration: float


class Forecast(MetricFinding, frozen=True, kw_only=True):
    """At its current `slope` per second, the metric reaches `bound` after `time_left`."""

    bound: float
    time_left: float
    slope: float


class NoData(_Finding, frozen=True):
    duration: float


class Stopped(_Finding, frozen=True):
    """A log `template`, or the whole log if None, has no lines. A metric finding follows."""

    template: str | None


class Flood(_Finding, frozen=True):
    """A burst of log lines in which no template dominates."""

    line_count: int
    duration: float


class Burst(_Finding, frozen=True):
    template: str
    line_count: int
    duration: float
    other_template_count: int


class NewFailure(Burst, frozen=True):
    """The first lines of a failure template."""


class RareFailure(Burst, frozen=True):
    """Lines of a failure template that has seldom occurred before."""


class ServerErrors(_Finding, frozen=True):
    """`error_count` of `request_count` responses were 5xx, most often `status`."""

    error_count: int
    request_count: int
    duration: float
    status: int | None


class RaisedException(_Finding, frozen=True):
    """The exception in a stack trace, and the innermost `frame`."""

    type: str | None
    message: str
    frame: str


class DominantTemplate(_Finding, frozen=True):
    fraction: float
    template: str


class DominantValue(_Finding, frozen=True):
    """A `fraction` of the lines has `value` as its client, as another address, or in `field`."""

    fraction: float
    role: Literal["client", "address", "field"]
    field: str | None
    value: str


class JointMovement(_Finding, frozen=True):
    """Other streams left their expected ranges at the same time."""

    other_stream_count: int


class SharedGap(_Finding, frozen=True):
    """Other streams of the same target have no data either, and have no incident of their own."""

    other_stream_count: int


Finding = (
    (OutOfRange | NearBound | LimitBreach | ConstantValue | CorrelationBreak | SuddenChange)
    | (MissingChange | SeasonalShift | MeanShift | Forecast | NoData)
    | (Stopped | Flood | Burst | NewFailure | RareFailure | ServerErrors | RaisedException)
    | (DominantTemplate | DominantValue | JointMovement | SharedGap)
)
