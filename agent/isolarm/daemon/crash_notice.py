"""Detects that the previous run did not shut down, and reports that as a health incident."""

from datetime import datetime, tzinfo

from isolarm.alerting.manager import AlertManager
from isolarm.state import Record, State

NOTICE_SECONDS = 600.0
"""The incident resolves after this long without another crash, so a crash loop is one incident."""
_LABELS = {"part": "restart"}


def describe_crash(subject: str, last_alive_at: float, zone: tzinfo) -> str:
    return (
        f"{subject} restarted after a crash, a kill or a watchdog timeout; it was last running at"
        f" {datetime.fromtimestamp(last_alive_at, zone):%Y-%m-%d %H:%M:%S %Z}"
    )


class CrashNotice:
    def __init__(self, state: State, alerts: AlertManager, last_alive_at: float) -> None:
        self._alerts = alerts
        self._is_running = Record(state, "running", bool, False)
        self._crashed_at = Record(state, "crashed at", float | None, None)
        """Stored until it is reported, because this start may fail too."""
        self._started_at: float | None = None
        if self._is_running.value and self._crashed_at.value is None:
            self._crashed_at.save(last_alive_at)

    def record_start(self, now: float) -> None:
        self._started_at = now
        self._is_running.save(True)
        if (crashed_at := self._crashed_at.value) is not None:
            problem = describe_crash("isolarm", crashed_at, self._alerts.zone)
            self._alerts.report_health(_LABELS, problem, now)
            self._crashed_at.save(None)

    def record_shutdown(self) -> None:
        self._is_running.save(False)

    def tick(self, now: float) -> None:
        if self._started_at is not None and abs(now - self._started_at) >= NOTICE_SECONDS:
            self._alerts.report_health(_LABELS, None, now)
