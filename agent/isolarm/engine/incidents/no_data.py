"""Opens an incident for a stream that has stopped. The kernel keeps each stream's timeout."""

import numpy as np

from isolarm.api import Alert, Labels, findings
from isolarm.engine.detection.downtime import Downtime
from isolarm.engine.detection.feedback import FeedbackStore
from isolarm.engine.detection.kernel.layout import Rows
from isolarm.engine.detection.streams import Stream
from isolarm.engine.detection.window import ScoredWindow
from isolarm.engine.incidents.alerts import create_alert, create_resolution
from isolarm.state import SavedDict, State


class NoDataMonitor:
    def __init__(
        self, source: str, downtime: Downtime, feedback: FeedbackStore, state: State
    ) -> None:
        self._source, self._downtime, self._feedback = source, downtime, feedback
        self.alerts = SavedDict(state.get_child("no data"), Labels, Alert)

    def check_streams(self, rows: Rows, streams: dict[int, Stream], until: float) -> list[Alert]:
        """Open an incident for each of `streams`, by row index, whose timeout ends by `until`."""
        last_ends, timeouts = rows["last_end"], rows["timeout"]
        indices = np.flatnonzero((last_ends + timeouts <= until) & (rows["has_no_data"] == 0))
        alerts = []
        if len(indices):
            deadlines = self._downtime.compute_deadlines(last_ends[indices], timeouts[indices])
            for index, deadline in zip(indices.tolist(), deadlines.tolist(), strict=True):
                if deadline <= until and index in streams:
                    rows["has_no_data"][index] = True
                    labels = streams[index].labels
                    alerts.append(self._open(labels, last_ends[index], timeouts[index], deadline))
        return alerts

    def check_window(self, window: ScoredWindow) -> list[tuple[float, Alert]]:
        """Resolve the gap that `window` ends, after opening it if no check fell inside it."""
        alerts = []
        last_end, timeout = window.row["previous_end"], window.row["previous_timeout"]
        if window.labels not in self.alerts and last_end + timeout <= window.start:
            deadline = float(self._downtime.compute_deadlines(last_end, timeout))
            if deadline <= window.start:
                alerts.append((deadline, self._open(window.labels, last_end, timeout, deadline)))
        if window.labels in self.alerts:
            window.row["has_no_data"] = False
            [alert] = self.resolve(window.labels, window.start, "reporting again")
            alerts.append((window.end, alert))
        return alerts

    def resolve(self, labels: Labels, end: float, resolution: str) -> list[Alert]:
        alert = self.alerts.pop(labels, None)
        return [create_resolution(alert, end, resolution)] if alert else []

    def _open(self, labels: Labels, start: float, timeout: float, deadline: float) -> Alert:
        fields = {
            "severity": "warning",
            "trigger": "silence",
            "findings": [findings.NoData(float(timeout))],
        }
        alert = create_alert(self._source, labels, "silence", float(start), deadline, **fields)
        self.alerts[labels] = self._feedback.apply(alert)
        return self.alerts[labels]
