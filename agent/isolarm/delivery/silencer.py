"""Silences and maintenance: periods in which streams raise no alerts and are not trained on."""

import hashlib
import itertools
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta, tzinfo
from operator import attrgetter
from typing import get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, Floats, InputError
from isolarm.delivery.settings import Maintenance, StreamMatch, Weekday, match_stream
from isolarm.delivery.silence_index import SilenceIndex
from isolarm.delivery.suppression import Suppression, SuppressionReason
from isolarm.engine.exclusions import Period
from isolarm.state import SavedDict, State
from isolarm.util.arrays import Flags

MAX_SILENCES = 1000
ENDED_SILENCE_RETENTION_SECONDS = 86400.0
"""An ended silence still applies to its own windows, which may close late."""


class GroupScope(Struct, frozen=True):
    """Restricts the silence of a group's streams, so that it hides no new critical incident."""

    group_id: str
    critical_ids: list[str]
    """The incidents that were critical when the silence was created."""


class Silence(Struct, frozen=True, omit_defaults=True):
    id: str
    source: list[str]
    labels: dict[str, list[str]]
    starts_at: datetime
    ends_at: datetime
    comment: str
    scope: GroupScope | None = None

    @property
    def is_exact(self) -> bool:
        """Whether a stream with further labels is excluded."""
        return self.scope is not None

    def matches_stream(self, source: str, labels: Mapping[str, str]) -> bool:
        if self.is_exact and labels.keys() != self.labels.keys():
            return False
        return match_stream(self.source, self.labels, source, labels)


class Silencer:
    def __init__(self, maintenance: list[Maintenance], zone: tzinfo, state: State) -> None:
        self.maintenance = maintenance
        self.zone = zone
        self._silences = SavedDict(state, str, Silence)
        self._index: SilenceIndex[Silence] | None = None
        """None if `_silences` has changed since it was built."""
        self._periods_by_group: dict[str, list[Period]] = {}
        """The merged periods of each group in `_index`, by the id of its first silence."""
        self._active_rules: list[Maintenance] = []
        """A cache of the maintenance rules that apply at the time `_cached_at`."""
        self._cached_at: float | None = None

    def add(
        self,
        match: StreamMatch,
        duration: float,
        comment: str,
        now: float,
        scope: GroupScope | None = None,
    ) -> Silence:
        if len(self.list_silences(now)) >= MAX_SILENCES:
            raise InputError(f"the limit of {MAX_SILENCES} silences is reached; end some first")
        if len(self._silences) >= 2 * MAX_SILENCES:
            del self._silences[min(self._silences.values(), key=attrgetter("ends_at")).id]
        key = hashlib.sha256(repr((match, duration, comment, now, scope)).encode()).hexdigest()[:8]
        starts_at, ends_at = (datetime.fromtimestamp(time, UTC) for time in (now, now + duration))
        return self.save(
            Silence(key, match.source, match.labels, starts_at, ends_at, comment, scope)
        )

    def save(self, silence: Silence) -> Silence:
        self._silences[silence.id] = silence
        self._index = None
        return silence

    def end_silence(self, silence_id: str, now: float) -> Silence:
        silence = self._silences.get(silence_id)
        if silence is None or silence.ends_at.timestamp() <= now:
            raise InputError(f"there is no silence {silence_id!r}")
        ends_at = datetime.fromtimestamp(now, UTC) - timedelta.resolution
        return self.save(replace(silence, ends_at=ends_at))

    def list_silences(self, now: float) -> list[Silence]:
        """Return the silences that end after `now`, sorted by end time."""
        silences = sorted(self._silences.values(), key=attrgetter("ends_at"))
        return [silence for silence in silences if silence.ends_at.timestamp() > now]

    def expire(self, now: float) -> None:
        for silence in list(self._silences.values()):
            if silence.ends_at.timestamp() + ENDED_SILENCE_RETENTION_SECONDS < now:
                del self._silences[silence.id]
                self._index = None

    def find_alert_suppression(self, alert: Alert, now: float) -> Suppression | None:
        critical_id = alert.id if alert.severity == "critical" else None
        return self.find_suppression(alert.source, alert.labels, now, critical_id)

    def find_suppression(
        self, source: str, labels: Mapping[str, str], now: float, critical_id: str | None = None
    ) -> Suppression | None:
        """Return the silence or maintenance that suppresses a stream's alerts at `now`, if any."""
        silences = itertools.chain(*self._get_index().find_groups(source, labels))
        active = [
            item
            for item in silences
            if item.ends_at.timestamp() > now
            if not (critical_id and item.scope) or critical_id in item.scope.critical_ids
        ]
        if active:
            return Suppression(SuppressionReason.SILENCE, min(active, key=attrgetter("ends_at")).id)
        if self._cached_at != now:
            self._cached_at = now
            self._active_rules = [
                rule
                for rule in self.maintenance
                if any(start <= now < end for start, end in self._list_periods(rule, now, now))
            ]
        is_in_maintenance = any(rule.matches_stream(source, labels) for rule in self._active_rules)
        return Suppression(SuppressionReason.MAINTENANCE) if is_in_maintenance else None

    def list_exclusions(self, low: float, high: float) -> list[tuple[object, Period]]:
        """Return each silence and maintenance period that overlaps the times `low` to `high`."""
        exclusions: list[tuple[object, Period]] = [
            (silence, (silence.starts_at.timestamp(), silence.ends_at.timestamp()))
            for silence in self._silences.values()
        ]
        for rule in self.maintenance:
            exclusions += [(rule, period) for period in self._list_periods(rule, low, high)]
        return [
            (rule, (start, end)) for rule, (start, end) in exclusions if start <= high and end > low
        ]

    def find_excluded_periods(
        self, source: str, labels: Mapping[str, str], low: float, high: float
    ) -> list[Period]:
        """Return the periods of a stream's silences, and its maintenance from `low` to `high`."""
        groups = self._get_index().find_groups(source, labels)
        periods = [period for group in groups for period in self._get_periods(group)]
        for rule in self.maintenance:
            if rule.matches_stream(source, labels):
                periods += self._list_periods(rule, low, high)
        return periods

    def get_learnable_mask(self, source: str, labels: Mapping[str, str], starts: Floats) -> Flags:
        """Return a mask of the window `starts` that are outside all silences and maintenance."""
        mask = np.ones(len(starts), bool)
        for start, end in self.find_excluded_periods(source, labels, starts.min(), starts.max()):
            mask &= (starts < start) | (starts >= end)
        return mask

    def _get_index(self) -> SilenceIndex[Silence]:
        if self._index is None:
            self._index, self._periods_by_group = SilenceIndex(self._silences.values()), {}
        return self._index

    def _get_periods(self, group: list[Silence]) -> list[Period]:
        """Return the periods of the silences in `group`, with overlapping ones merged."""
        if (periods := self._periods_by_group.get(group[0].id)) is None:
            periods = self._periods_by_group[group[0].id] = []
            for silence in sorted(group, key=attrgetter("starts_at")):
                start, end = silence.starts_at.timestamp(), silence.ends_at.timestamp()
                if periods and start <= periods[-1][1]:
                    start, end = periods[-1][0], max(periods.pop()[1], end)
                periods.append((start, end))
        return periods

    def _list_periods(self, rule: Maintenance, low: float, high: float) -> list[Period]:
        """Return the occurrences of `rule` that may overlap the times from `low` to `high`."""
        zone = rule.timezone or self.zone
        first_day = datetime.fromtimestamp(low - rule.duration, zone).toordinal()
        last_day = datetime.fromtimestamp(high, zone).toordinal()
        starts = [
            datetime.combine(day, rule.start, zone).timestamp()
            for day in map(date.fromordinal, range(first_day, last_day + 1))
            if (not rule.days or get_args(Weekday)[day.weekday()] in rule.days)
            and (not rule.dates or day.day in rule.dates)
        ]
        return [(start, start + rule.duration) for start in starts]
