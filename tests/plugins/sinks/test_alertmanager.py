"""The alertmanager sink, tested against a real Alertmanager process."""

import base64
import json
import subprocess
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from support import services
from support.alerts import (
    deliver_alerts,
    make_escalated_alert,
    make_firing_alert,
    make_resolved_alert,
)
from support.daemon import find_free_port, wait_for
from support.programs import require_program


@pytest.fixture
def alertmanager(tmp_path):
    config = tmp_path / "alertmanager.yml"
    config.write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
    address = f"127.0.0.1:{find_free_port()}"
    command = [
        require_program("prometheus-alertmanager"),
        f"--config.file={config}",
        f"--storage.path={tmp_path}",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: fetch_active_alerts(f"http://{address}") == [], "Alertmanager")
            yield f"http://{address}"
        finally:
            process.kill()


def fetch_active_alerts(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/api/v2/alerts") as response:
        return json.load(response)


def test_incident_is_one_active_alert_until_resolved(alertmanager):
    section = {"type": "alertmanager", "url": alertmanager}
    deliver_alerts(
        section,
        [make_firing_alert(link="https://isolarm.test/incidents/a")],
        [make_firing_alert(event="reminder")],
    )
    [alert] = fetch_active_alerts(alertmanager)
    assert alert["labels"] == {
        "alertname": "IsolarmIncident",
        "incident": "a",
        "source": "app",
        "severity": "warning",
        "host": "a",
    }
    assert "latency_ms is 912" in alert["annotations"]["summary"]
    deliver_alerts(section, [make_escalated_alert()])
    assert [alert["labels"]["severity"] for alert in fetch_active_alerts(alertmanager)] == [
        "critical"
    ]
    deliver_alerts(section, [make_resolved_alert(severity="critical")])
    assert fetch_active_alerts(alertmanager) == []


def test_accepts_invalid_label_names_and_future_start(alertmanager):
    labels = {"k8s.pod": "<!here>", "1st": "x", "": "y", "severity": "z", "é": "\x00", "none": ""}
    future = datetime.now(UTC) + timedelta(hours=1)
    others = [make_firing_alert(f"web-{number}") for number in range(200)]
    section = {"type": "alertmanager", "url": f"{alertmanager}/api/v2/alerts"}
    deliver_alerts(
        section,
        [
            make_firing_alert(labels=labels, started_at=future),
            *others,
            make_resolved_alert("web-0"),
        ],
    )
    alerts = {alert["labels"]["incident"]: alert for alert in fetch_active_alerts(alertmanager)}
    assert len(alerts) == 200
    assert alerts["a"]["labels"]["exported_severity"] == "z"
    assert "<" not in json.dumps(alerts["a"])


def test_url_credentials_become_basic_authentication():
    with services.MockServer(lambda request: (200, "")) as server:
        url = server.url.replace("://", "://me:p%40ss@")
        deliver_alerts({"type": "alertmanager", "url": url}, [make_firing_alert()])
    basic = base64.b64encode(b"me:p@ss").decode()
    assert server.accepted[0].headers["Authorization"] == f"Basic {basic}"
