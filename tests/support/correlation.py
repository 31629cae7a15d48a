"""Feeds an `AlertManager` with incidents and movements, in simulated time."""

from datetime import UTC, datetime

from isolarm.alerting.manager import AlertManager
from isolarm.api import Alert, Cause, findings
from isolarm.delivery.settings import AlertSettings
from isolarm.engine.events import resolve_alert
from isolarm.engine.explanation import render_summary
from isolarm.engine.signals import Movement, MovementWindow, Signals
from isolarm.state import State
from isolarm.store.incidents import IncidentStore
from support.engine import START

STEP = 10


def to_datetime(offset):
    return datetime.fromtimestamp(START + offset, UTC)


def make_incident(source, offset=0, metric="latency", value=900.0, facts=None, **labels):
    """Return an alert that opens `offset` seconds after START. `metric` is normally 90 to 110."""
    facts = facts or [findings.OutOfRange(metric=metric, value=value, expected=(90.0, 110.0))]
    return Alert(
        id="-".join([source, *labels.values(), str(offset)]),
        status="firing",
        severity="warning",
        source=source,
        labels=labels,
        started_at=to_datetime(offset),
        detected_at=to_datetime(offset + STEP),
        measured_at=to_datetime(offset + STEP),
        summary=render_summary(facts),
        findings=facts,
        causes=[Cause(metric, value, (90.0, 110.0), 1.0)],
    )


def make_window(offset, *movements, source="app"):
    """Each movement is a service, a metric and its value, which is normally 90 to 110."""
    items = [
        Movement((("service", service),), metric, value, 90.0, 110.0, abs(value - 100) / 10)
        for service, metric, value in movements
    ]
    return MovementWindow(source, START + offset, START + offset + STEP, items)


class Harness:
    """As the manager's router, it records the alerts that are sent."""

    def __init__(self, **correlation):
        self.settings = AlertSettings.model_validate({"correlation": correlation})
        self.rows, self.sent, self.now, self.state = {}, [], float(START), None
        self.store = IncidentStore.create_in_memory()
        self.restart()

    def select_sinks(self, alert):
        return [alert.labels.get("route", "chat")]

    def enqueue(self, sink, alert, now):
        self.sent.append(alert)

    def restart(self):
        if self.state:
            self.rows |= self.state.get_changes()[1]
        self.state = State((*key, value) for key, value in self.rows.items() if value is not None)
        self.manager = AlertManager(self.settings, {}, UTC, self.state, self.store, self)
        self.state.check_all_loaded()

    def submit(self, *alerts, windows=(), events=(), offset=None):
        """Process the input at `offset`, or at its own time. Return the alerts that it sent."""
        times = [(item.ended_at or item.detected_at).timestamp() for item in alerts]
        times += [window.end for window in windows]
        self.now = max([self.now, *times]) if offset is None else float(START + offset)
        sent_count = len(self.sent)
        self.manager.handle_signals(Signals(list(windows), list(events)), announce=True)
        self.manager.handle_alerts(alerts, announce=True)
        self.manager.process_alerts(self.now)
        return self.sent[sent_count:]

    def open_group(self, *alerts, **signals):
        """Submit `alerts`, and return the group of the last."""
        return self.submit(*alerts, **signals)[-1].group

    def resolve(self, *alerts, after=30):
        end = max(alert.started_at.timestamp() for alert in alerts) + after
        return self.submit(*(resolve_alert(alert, "back to normal", end) for alert in alerts))

    def count_groups(self, *alerts):
        """Submit `alerts` one at a time, and return the number of groups that they are in."""
        return len({self.open_group(alert).id for alert in alerts})
