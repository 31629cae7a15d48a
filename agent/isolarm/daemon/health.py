"""Decides when the errors, lag or dropped data of a source raise a health alert."""

from collections import Counter

ERROR_GRACE_SECONDS = 20.0
"""A failure period shorter than this raises no alert."""
ERROR_EXPIRY_SECONDS = 10.0
LIMIT_EXPIRY_SECONDS = 3600.0
LIMIT_RECHECK_SECONDS = 120.0
"""After a reconfiguration, a limit alert resolves unless the limit is reached within this time."""
MAX_LAG_SECONDS, MAX_HISTORY_LAG_SECONDS, CAUGHT_UP_SECONDS = 60.0, 900.0, 10.0
"""The lag that raises an alert, the same while reading history, and the lag that resolves it."""
LATE_CHECK_COUNT, LATE_GRACE_SECONDS, LATE_EXPIRY_SECONDS = 3, 20.0, 600.0
"""Late records raise an alert once this many checks over this long have found new ones, with no
gap as long as the expiry. One late burst raises none: it widens the allowance for the next."""
_FAILURE_REASONS = ("bad_records", "failed_batches", "failed_windows")
HEALTH_CHECKS = ("health", "detectors", "limits", "lag", "late", "processing")
"""The values of the `part` label of a source's health alerts."""

CheckResults = dict[str, str | None]
"""Maps a check to its problem, or to None if it passes. An inconclusive check is omitted."""


class ErrorTracker:
    """Groups errors less than `ERROR_EXPIRY_SECONDS` apart into one failure period."""

    def __init__(self, now: float) -> None:
        self.last_error: str | None = None
        self.last_error_at: float | None = None
        self._created_at = self._failing_since = now

    def record_error(self, error: str, now: float) -> bool:
        """Return whether `error` starts a failure period or differs from the last error."""
        is_new = not self.is_failing(now) or error != self.last_error
        if not self.is_failing(now):
            self._failing_since = now
        self.last_error, self.last_error_at = error, now
        return is_new

    def extend_failure(self, now: float) -> None:
        """Record that the last error still stands, as its call has not been retried yet."""
        self.last_error_at = now

    def is_failing(self, now: float) -> bool:
        return self.last_error_at is not None and now - self.last_error_at < ERROR_EXPIRY_SECONDS

    def check_errors(self, check: str, prefix: str, now: float) -> CheckResults:
        """Return the result of `check`, whose problem is `prefix` followed by the last error."""
        if not self.is_failing(now):
            return {check: None} if now - self._created_at > ERROR_EXPIRY_SECONDS else {}
        duration = (self.last_error_at or now) - self._failing_since
        return {check: f"{prefix}: {self.last_error}"} if duration >= ERROR_GRACE_SECONDS else {}

    def check_detectors(self, error: str | None, now: float) -> CheckResults:
        """Record the detectors' current `error`, if any, and return the `detectors` check."""
        if error:
            self.record_error(error, now)
        return self.check_errors("detectors", "is scored without a detector", now)


class SourceHealth(ErrorTracker):
    def __init__(self, now: float) -> None:
        super().__init__(now)
        self.detectors = ErrorTracker(now)
        self._previous_counts: Counter[str] = Counter()
        self._reached_limits: set[str] = set()
        self._limits_expire_at = now + LIMIT_EXPIRY_SECONDS
        self.engine_error: str | None = None
        """The last exception that the source's pipeline raised."""
        self._failed_at = self._late_since = self._late_at = now
        self._has_failed, self._late_check_count = False, 0

    def reset_counts(self, now: float) -> None:
        """Prepare for a new pipeline, whose drop counts start at zero."""
        self._previous_counts.clear()
        self._limits_expire_at = min(self._limits_expire_at, now + LIMIT_RECHECK_SECONDS)

    def check_lag(self, lag: float, in_history: bool, now: float) -> CheckResults:
        """Check `lag`, in seconds. A failing source is skipped: its own alert is more specific."""
        if lag < CAUGHT_UP_SECONDS:
            return {"lag": None} if now - self._created_at > 2 * CAUGHT_UP_SECONDS else {}
        max_lag = MAX_HISTORY_LAG_SECONDS if in_history else MAX_LAG_SECONDS
        if lag < max_lag or self.is_failing(now):
            return {}
        cause = "is still reading its history" if in_history else "cannot keep up with its input"
        return {"lag": f"{cause}, so its alerts come over {lag // 60:.0f} min late"}

    def check_late(self, late_count: int, in_history: bool, now: float) -> CheckResults:
        """Check for a lasting loss, given the total count of late records."""
        if self._update_count("late", late_count) and not in_history:
            if not self._late_check_count:
                self._late_since = now
            self._late_check_count, self._late_at = self._late_check_count + 1, now
        if abs(now - self._late_at) >= LATE_EXPIRY_SECONDS:
            self._late_check_count = 0
            return {"late": None}
        duration = self._late_at - self._late_since
        if self._late_check_count < LATE_CHECK_COUNT or duration < LATE_GRACE_SECONDS:
            return {}
        advice = "check its writers' clocks and time zones, or raise `lateness`"
        return {"late": f"keeps dropping records whose windows have closed: {advice}"}

    def check_problems(self, skipped: Counter[str], now: float) -> CheckResults:
        """Check the source's errors, and the limits in `skipped`."""
        results = self.check_errors("health", "is failing", now)
        if self._update_count("failures", sum(skipped[reason] for reason in _FAILURE_REASONS)):
            self._has_failed, self._failed_at = True, now
        if abs(now - self._failed_at) >= LIMIT_EXPIRY_SECONDS:
            self._has_failed, results["processing"] = False, None
        elif self._has_failed:
            results["processing"] = f"dropped data that could not be processed: {self.engine_error}"
        for reason, count in skipped.items():
            # `max_line_bytes` truncates a line but does not drop it.
            is_limit = reason.startswith("max_") and reason != "max_line_bytes"
            if is_limit and self._update_count(reason, count):
                self._reached_limits.add(reason)
                self._limits_expire_at = now + LIMIT_EXPIRY_SECONDS
        if now >= self._limits_expire_at:
            self._reached_limits.clear()
            results["limits"] = None
        elif limits := ", ".join(sorted(self._reached_limits)):
            results["limits"] = f"has reached its limit {limits}, and is losing data"
        return results

    def _update_count(self, reason: str, count: int) -> bool:
        """Store the drop count of `reason`, and return whether it has increased."""
        previous_count, self._previous_counts[reason] = self._previous_counts[reason], count
        return count > previous_count
