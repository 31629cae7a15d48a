"""Users' verdicts on incidents, and their effect on later incidents and on the ensemble."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, Cause
from isolarm.engine.detection import tuning
from isolarm.state import SavedDict, State

Verdict = Literal["real", "false"]

MAX_RECORDS = 512
MAX_DURATION_RATIO, MIN_DURATION_WINDOWS = 4.0, 16
"""A false verdict does not mute an incident that has lasted this many times as long."""
MIN_REAL_SIZE_RATIO = 0.5
"""Nor does it mute one that is at least this fraction as large as a similar real one."""
MAX_ADAPTATION = math.log(2)
"""The bound of a built-in vote's offset, and of the logarithm of a plugin's weight factor."""


class FeedbackRecord(Struct):
    serial: int
    id: str
    verdict: Verdict
    note: str | None
    labels: dict[str, str]
    is_no_data: bool
    pattern: dict[str, float]
    """The square root of each cause's share, negative for a fall."""
    max_distances: dict[str, float]
    """The furthest that each cause went from the middle of its range."""
    duration: float
    votes: dict[str, float]


class FeedbackStore:
    def __init__(self, step: float, state: State) -> None:
        self._step = step
        self._records = SavedDict(state.get_child("verdicts"), str, FeedbackRecord)

    def record(self, alert: Alert, verdict: Verdict | None, note: str | None) -> None:
        """Replace any earlier verdict on this incident. None only removes it."""
        self._records.pop(alert.id, None)
        records = self._list_records()
        if verdict:
            serial = records[-1].serial + 1 if records else 1
            self._records[alert.id] = _create_record(serial, alert, verdict, note)
        if len(self._records) > MAX_RECORDS:
            del self._records[records[0].id]

    def apply(self, alert: Alert) -> Alert:
        """Return `alert` with the note and muting that follow from verdicts on similar ones."""
        real, false = self._find_similar(alert, "real"), self._find_similar(alert, "false")
        note = next((record.note for record in real if record.note), None)
        distances = {cause.metric: abs(_get_distance(cause)) for cause in alert.causes}
        if alert.trigger == "limit" or _is_near_real(distances, real):
            false = []
        for record in false:
            if _compute_size_ratio(distances, record) <= tuning.FEEDBACK_SIZE_RATIO:
                reason = f"like incident {record.id}, which was marked false"
                return replace(alert, note=note, muted=reason, muted_by=record.id)
        return replace(alert, note=note, muted=None, muted_by=None)

    def has_outgrown(self, alert: Alert, distances: dict[str, float], duration: float) -> bool:
        """Return whether a muted incident now resembles a real one, or exceeds each false one."""
        return _is_near_real(distances, self._find_similar(alert, "real")) or all(
            _compute_size_ratio(distances, record) > tuning.FEEDBACK_SIZE_RATIO
            or duration
            > MAX_DURATION_RATIO * max(record.duration, MIN_DURATION_WINDOWS * self._step)
            for record in self._find_similar(alert, "false")
        )

    def compute_vote_offsets(self, names: Sequence[str]) -> list[float]:
        """Return each built-in vote's offset. A verdict moves the leading vote twice as far."""
        offsets = dict.fromkeys(names, 0.0)
        for record in self._list_records():
            if votes := {name: record.votes[name] for name in names if name in record.votes}:
                leader = max(votes, key=votes.__getitem__)
                step = tuning.FEEDBACK_STEP * (1 if record.verdict == "real" else -1)
                for name, offset in offsets.items():
                    offsets[name] = _clip(
                        offset + step / (1 if name == leader else 2), MAX_ADAPTATION
                    )
        return [offsets[name] for name in names]

    def compute_weight_factors(self, names: Sequence[str]) -> dict[str, float]:
        """Return factors that favour plugins which vote high on real incidents, low on false."""
        merits = dict.fromkeys(names, 0.0)
        for record in self._list_records():
            votes = {name: record.votes[name] for name in names if name in record.votes}
            for name, vote in votes.items():
                lead = _clip(vote - sum(votes.values()) / len(votes), 1.0)
                merits[name] += tuning.FEEDBACK_STEP * (lead if record.verdict == "real" else -lead)
        return {name: math.exp(_clip(merit, MAX_ADAPTATION)) for name, merit in merits.items()}

    def _list_records(self) -> list[FeedbackRecord]:
        return sorted(self._records.values(), key=lambda record: record.serial)

    def _find_similar(self, alert: Alert, verdict: Verdict) -> list[FeedbackRecord]:
        """Return the records of similar incidents of the same stream, newest first."""
        pattern, is_no_data = _compute_pattern(alert), alert.trigger == "silence"
        return [
            record
            for record in reversed(self._list_records())
            if (record.verdict, record.labels, record.is_no_data)
            == (verdict, alert.labels, is_no_data)
            and record.id != alert.id
            and (
                is_no_data or _compute_cosine(pattern, record.pattern) >= tuning.FEEDBACK_SIMILARITY
            )
        ]


def _clip(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)


def _create_record(serial: int, alert: Alert, verdict: Verdict, note: str | None) -> FeedbackRecord:
    distances = {cause.metric: abs(_get_distance(cause)) for cause in alert.causes}
    start = alert.started_at.timestamp()
    for chart in alert.charts:
        for time, value, low, high in zip(
            chart.times, chart.values, chart.low, chart.high, strict=True
        ):
            if time >= start and value is not None and low is not None and high is not None:
                distance = abs(value - (low + high) / 2)
                distances[chart.metric] = max(distances.get(chart.metric, 0.0), distance)
    duration = (alert.ended_at or alert.detected_at).timestamp() - start
    is_no_data, pattern = alert.trigger == "silence", _compute_pattern(alert)
    return FeedbackRecord(
        serial,
        alert.id,
        verdict,
        note,
        alert.labels,
        is_no_data,
        pattern,
        distances,
        duration,
        alert.votes,
    )


def _get_distance(cause: Cause) -> float:
    if cause.value is None or cause.expected is None:
        return 0.0
    return cause.value - sum(cause.expected) / 2


def _compute_pattern(alert: Alert) -> dict[str, float]:
    return {
        cause.metric: math.copysign(cause.share**0.5, _get_distance(cause))
        for cause in alert.causes
    }


def _compute_cosine(first: dict[str, float], second: dict[str, float]) -> float:
    product = sum(value * second.get(metric, 0.0) for metric, value in first.items())
    return product / (math.hypot(*first.values()) * math.hypot(*second.values()) or 1.0)


def _is_near_real(distances: dict[str, float], records: list[FeedbackRecord]) -> bool:
    return any(_compute_size_ratio(distances, record) >= MIN_REAL_SIZE_RATIO for record in records)


def _compute_size_ratio(distances: dict[str, float], record: FeedbackRecord) -> float:
    """Return `distances` as a multiple of the record's, weighted by the shares of its causes."""
    shares = {name: root**2 for name, root in record.pattern.items() if record.max_distances[name]}
    total = sum(shares.values())
    ratios = (distances.get(name, 0) / record.max_distances[name] * shares[name] for name in shares)
    return sum(ratios) / total if total else 1.0
