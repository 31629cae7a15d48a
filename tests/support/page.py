"""Generated data that contains incidents, and an HTTP client for a daemon's web server."""

import http.client
import json
import time
from datetime import UTC, datetime
from urllib.parse import urlencode, urlsplit

import numpy as np

MINUTES = 420
MARKUP_TEXT = "<script>document.title=1</script><img src=x> {{ 7 * 7 }} \u202e\x1b[2J"


def format_time(seconds):
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def generate_fleet_table(faults, hosts, minutes=MINUTES, end=None):
    """Return CSV lines, one per host and minute.

    Each of `faults` is (host, start in minutes before `end`, duration in minutes, magnitude).
    """
    rng = np.random.default_rng(3)
    end = (end or time.time()) // 60 * 60
    lines = ["time,host,latency_ms,queue_depth,cpu_percent\n"]
    for minutes_ago in range(minutes, 0, -1):
        for host in hosts:
            values = rng.normal((110, 12, 41), (7, 1.5, 3))
            for name, start, duration, magnitude in faults:
                if name == host and 0 <= start - minutes_ago < duration:
                    values += magnitude * rng.normal((100, 14, 2), (9, 2, 1))
            cells = ",".join(f"{value:.1f}" for value in values)
            lines.append(f"{format_time(end - 60 * minutes_ago)},{host},{cells}\n")
    return lines


def generate_checkout_log(error_message, minutes=MINUTES):
    """Yield JSON lines up to now. In the last 3 minutes, 40% are errors with `error_message`."""
    rng = np.random.default_rng(4)
    end = time.time() // 60 * 60
    for minutes_ago in range(minutes, 0, -1):
        for second in sorted(rng.uniform(0, 59, rng.poisson(30))):
            record = {"level": "info", "msg": f"order {rng.integers(10**5)} placed"}
            record["took_ms"] = round(rng.normal(48, 5))
            if minutes_ago <= 3 and rng.random() < 0.4:
                record |= {"level": "error", "msg": error_message}
            yield json.dumps({"time": format_time(end - 60 * minutes_ago + second)} | record) + "\n"


def write_shop_sources(directory, error_message, hosts=("web-1", "web-2", "web-3")):
    """Write data and return its sources. `hosts[2]` and checkout are anomalous at the end."""
    faults = [(hosts[0], 200, 5, 3), (hosts[1], 120, 9, 2), (hosts[2], 14, 14, 4)]
    (directory / "fleet.csv").write_text("".join(generate_fleet_table(faults, hosts)))
    (directory / "checkout.log").write_text("".join(generate_checkout_log(error_message)))
    return {
        "fleet": {"type": "file", "paths": ["fleet.csv"], "by": ["host"]},
        "checkout": {"type": "file", "paths": ["checkout.log"]},
    }


class WebClient:
    """An HTTP client for the web server of a daemon that a test has started."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.link = daemon.run_cli("link").stdout.split()[-1]
        self.token = (daemon.directory / "state/token").read_text().strip()
        self.address = urlsplit(self.link).netloc
        self.url = f"http://{self.address}"

    def request(self, path, method="GET", body=None, form=None, token=True, **headers):
        """Return the response, with its decoded body in `text`."""
        if token:
            headers.setdefault("Authorization", f"Bearer {self.token}")
        if form is not None:
            body = urlencode(form)
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        elif isinstance(body, dict):
            body = json.dumps(body)
        connection = http.client.HTTPConnection(self.address, timeout=120)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def get_json(self, path):
        response = self.request(path)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def list_incidents(self, query=""):
        return self.get_json(f"/api/incidents?{query}")["items"]

    def find_incident_id(self, query):
        """Return the id of the only incident that matches `query`."""
        (incident,) = self.list_incidents(urlencode({"q": query}))
        return incident["alert"]["id"]
