"""Runs an `AlertManager` in simulated time."""

from collections import defaultdict
from datetime import UTC

import numpy as np
import yaml

from isolarm.alerting.manager import AlertManager
from isolarm.api import DeliveryError, Sink
from isolarm.delivery.settings import AlertSettings, SinkSettings, StreamMatch
from isolarm.registry import PluginSpec, build_options_model
from isolarm.state.scopes import State
from isolarm.store.incidents import IncidentStore
from support.alerts import NOON, make_sink_spec

HOUR = 3600
REFUSED = DeliveryError("HTTP 404", retry=False)
DOWN = DeliveryError("HTTP 503")
SECTIONS = {
    "hook": {"type": "webhook", "url": "http://hook.test"},
    "chat": {"type": "mattermost", "url": "http://chat.test"},
    "bot": {"type": "slack", "token": "token", "channel": "#ops"},
    "pager": {"type": "pagerduty", "routing_key": "key"},
    "manager": {"type": "alertmanager", "url": "http://manager.test"},
}


class BatchSink(Sink):
    """A third-party sink with `grouped`, which knows nothing of groups."""

    grouped = True

    def send(self, alerts, receipt):
        raise AssertionError("the harness records batches without sending them")


def create_spec(name):
    if name == "batch":
        return PluginSpec(name, BatchSink, build_options_model(BatchSink, SinkSettings)())
    return make_sink_spec(SECTIONS[name])


class Harness:
    """Replaces the daemon with a clock, a store, and sink workers that record their batches."""

    def __init__(self, config="{}", sinks=("hook",), zone=UTC):
        self.settings = AlertSettings.model_validate(yaml.safe_load(config))
        self.sinks = {name: create_spec(name) for name in sinks}
        self.zone, self.now, self.rows, self.errors = zone, NOON, {}, {}
        self.batches = defaultdict(list)
        self.restart()

    def restart(self):
        self.state = State((*address, value) for address, value in self.rows.items())
        store = IncidentStore.create_in_memory()
        self.manager = AlertManager(self.settings, self.sinks, self.zone, self.state, store)
        self.dispatcher = self.manager.dispatcher

    def commit(self):
        cleared, values = self.state.get_changes()
        retained = {
            p: value for p, value in self.rows.items() if not p[0].startswith(tuple(cleared))
        }
        self.rows = {
            address: value for address, value in (retained | values).items() if value is not None
        }
        self.state.mark_committed()
        return self.dispatcher.release(True, self.now)

    def submit(self, *alerts, wait_seconds=3):
        self.manager.handle_alerts(alerts, announce=True)
        self.manager.process_alerts(self.now)
        self.wait(wait_seconds)

    def describe_suppression(self, incident_id):
        return str(self.manager.find_suppression(incident_id, self.now))

    def wait(self, seconds):
        for step in np.diff(np.linspace(0, seconds, min(seconds, 100) + 1)).tolist():
            self.now += step
            self.manager.tick(self.now)
            for name in self.commit():
                self.send_batches(name)
            self.commit()

    def send_batches(self, name):
        while batch := self.dispatcher.pop_batch(name, self.now):
            if name in self.errors:
                self.dispatcher.record_failure(name, batch, self.errors[name], self.now)
            else:
                self.batches[name].append(batch)
                self.dispatcher.record_success(name, batch, batch.receipt or batch.alerts[0].id)

    def add_silence(self, duration, **match):
        return self.manager.silencer.add(StreamMatch(**match), duration, "", self.now)

    def list_alerts(self, name="hook"):
        return [alert for batch in self.batches[name] for alert in batch.alerts]

    def list_events(self, name="hook"):
        return [f"{alert.id} {alert.event}" for alert in self.list_alerts(name)]

    @property
    def status(self):
        return self.dispatcher.list_sink_statuses()[0]
