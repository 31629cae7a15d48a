"""The `detect` section of the config."""

import math
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from isolarm.api import Detector, Duration, Options, Series
from isolarm.api.alerts import Severity
from isolarm.engine import ensemble
from isolarm.registry import PluginSpec, create_spec_validator
from isolarm.util.durations import UNIT_SECONDS, parse_duration

Direction = Literal["both", "up", "down"]
DEFAULT_DETECTORS: list[dict[str, object]] = [
    {"type": "iforest", "trees": 50},
    {"type": "knn", "k": 3, "distance": "mean", "scale": False},
    {"type": "zscore", "norm": "l2", "scale": False},
]
_LONG_PERIODS = {"month": "30d", "year": "365d"}


def parse_budget(raw_value: object) -> float:
    """Return alerts per second, from text such as `1/week` or `2/12h`."""
    count, _, period = (part.strip().lower() for part in str(raw_value).partition("/"))
    period = _LONG_PERIODS.get(period, period)
    try:
        rate = float(count) / parse_duration(period if period[0].isdigit() else f"1{period}")
    except (ValueError, IndexError, ZeroDivisionError):
        rate = math.nan
    if not 0 < rate < math.inf:
        raise ValueError(f"{raw_value!r} is not a rate above zero, such as 1/week, 3/day or 1/12h")
    return rate


Budget = Annotated[float, BeforeValidator(parse_budget, json_schema_input_type=str)]
"""Alerts a second, written as `1/week`."""


class Limits(Options):
    min: FiniteFloat | None = None
    """A window below this raises an alert, whatever has been learnt."""
    max: FiniteFloat | None = None
    """A window above this raises an alert, whatever has been learnt."""
    duration: Duration = Field(0.0, json_schema_extra={"default": "0s"})
    """How long every value must have been beyond the limit before the alert."""
    severity: Severity = "critical"
    """The severity of the alert."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self


class MetricOptions(Options):
    direction: Direction | None = None
    """The direction of change that is anomalous: up, down or both."""
    min_change: Annotated[FiniteFloat, Field(ge=0)] | None = None
    """A smaller step outside the usual range, in the metric's own units, raises no alert."""
    ignore: bool | None = None
    """Learn nothing from the metric; its fixed limits and ratios still work."""
    limits: Limits | None = None
    """Fixed bounds, which hold from the first window."""
    forecast: bool | None = None
    """False turns off the incident about heading for a limit, or for a full disk or memory."""


class Ratio(Options):
    of: str
    """The numerator."""
    to: str
    """The denominator. The ratio is missing while it is zero."""


class Baseline(Options):
    start: datetime
    """When the known-good period begins; without a zone, in the source's own."""
    end: datetime
    """When it ends. Nothing later is learnt."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if (self.start.tzinfo is None) != (self.end.tzinfo is None):
            raise ValueError("give a time zone for both start and end, or for neither")
        if self.end <= self.start:
            raise ValueError("end is not after start")
        return self


class Voter(Detector.Options):
    weight: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    """The detector's weight in the ensemble."""


DetectorSpec = PluginSpec[Detector, Voter]


class Rule(NamedTuple):
    """What the config and a metric's own hints say about it."""

    direction: Direction
    min_change: float
    ignore: bool
    low: float
    high: float
    is_user_limit: bool = False
    """Whether the limits come from the config, and not from the metric's hint."""
    limit_duration: float = 0.0
    limit_severity: Severity = "warning"
    forecast: bool = True

    @property
    def sign(self) -> int:
        return {"up": 1, "down": -1, "both": 0}[self.direction]


class DetectSettings(Options):
    false_alerts: Budget = Field(1 / UNIT_SECONDS["w"], json_schema_extra={"default": "1/week"})
    """The most false alerts to accept from the source, all its streams together."""
    score: Annotated[FiniteFloat, Field(gt=0)] | None = None
    """Alert at this fixed score, in place of the budget."""
    contamination: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """Treat this share of each stream's windows as anomalous, in place of the budget."""
    baseline: Baseline | None = None
    """Learn only from this known-good period."""
    metrics: dict[str, MetricOptions] = {}
    """Rules by metric name or glob. Where several match, the later one wins, key by key."""
    ratios: dict[str, Ratio] = {}
    """More metrics, by name, each the ratio of two others."""
    time_since: list[str] = []
    """Names or globs of sparse counts; each gains NAME.since, the seconds since its last event."""
    detectors: list[Annotated[DetectorSpec, create_spec_validator("detector", Voter)]] | None = (
        Field(None, min_length=1)
    )
    """The plugins that vote, each a name or a section with a `type`, a `weight` and options."""
    combine: ensemble.CombineRule = "mean"
    """How the plugins' calibrated votes become one."""
    votes: Annotated[int, Field(ge=1)] = 2
    """With `combine: vote`, the number of members that must agree."""

    @model_validator(mode="after")
    def _check_sensitivity(self) -> Self:
        given = [
            key
            for key in ("false_alerts", "score", "contamination")
            if key in self.model_fields_set and getattr(self, key) is not None
        ]
        if len(given) > 1:
            raise ValueError(f"set only one of {' and '.join(given)}")
        return self

    @model_validator(mode="after")
    def _check_vote_count(self) -> Self:
        if self.combine == "vote" and self.votes > len(self.detectors or DEFAULT_DETECTORS):
            raise ValueError("votes is more than the number of detectors")
        return self

    def get_baseline_period(self, zone: ZoneInfo) -> tuple[float, float]:
        """Return the start and end of `baseline` in Unix seconds, or NaN if it is not set."""
        if self.baseline is None:
            return math.nan, math.nan
        start, end = (
            time.replace(tzinfo=time.tzinfo or zone).timestamp()
            for time in (self.baseline.start, self.baseline.end)
        )
        return start, end

    def get_rule(self, metric: Series) -> Rule:
        high = math.inf if metric.limit is None else metric.limit
        rule = Rule(metric.direction, metric.min_change, False, -math.inf, high)
        for pattern, options in self.metrics.items():
            if not matches_glob(metric.name, pattern):
                continue
            rule = rule._replace(**options.model_dump(exclude={"limits"}, exclude_none=True))
            if limits := options.limits:
                rule = rule._replace(
                    low=-math.inf if limits.min is None else limits.min,
                    high=math.inf if limits.max is None else limits.max,
                    is_user_limit=True,
                    limit_duration=limits.duration,
                    limit_severity=limits.severity,
                )
        return rule


def matches_glob(name: str, pattern: str) -> bool:
    """Match `name` against a glob. A name with glob characters still matches itself."""
    return name == pattern or fnmatchcase(name, pattern)
