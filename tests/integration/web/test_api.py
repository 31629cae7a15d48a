import asyncio
import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from isolarm.web.backend import Backend

API_DOCS_PATH = Path(__file__).parents[3] / "docs/api.md"


def test_status_counts_received_rows_and_open_incidents(site):
    status = site.get_json("/api/status")
    assert status["open"] == {"critical": 2, "warning": 0, "held": 0}
    fleet = next(source for source in status["sources"] if source["name"] == "fleet")
    assert (fleet["state"], fleet["streams"], fleet["series"]) == ("watching", 3, 9)
    assert fleet["received"] == {"rows": 3 * 420}
    assert [(sink["name"], sink["healthy"]) for sink in status["sinks"]] == [("ops", True)]


def test_metrics_match_status(site):
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(site.request("/metrics").text)
        for sample in family.samples
    }
    assert samples["isolarm_open_incidents", "critical"] == 2
    assert samples["isolarm_source_received_total", "rows", "fleet"] == 3 * 420
    assert samples["isolarm_sink_sent_total", "ops"] == 2
    assert samples["process_resident_memory_bytes",] > 0


def test_incidents_are_filtered_and_paginated_open_first(site):
    incidents = site.list_incidents()
    assert [incident["alert"]["status"] for incident in incidents] == ["firing"] * 2 + [
        "resolved"
    ] * 2
    assert [site.list_incidents(f"limit=1&page={page}")[0] for page in (1, 2, 3, 4)] == incidents
    assert site.get_json("/api/incidents?page=9") == {"items": [], "total": 4}
    assert site.list_incidents("show=resolved") == incidents[2:]
    assert site.list_incidents("q=WEB-1+queue_depth") == incidents[3:]
    assert site.list_incidents("q=%25") == [
        incident for incident in incidents if "%" in incident["alert"]["summary"]
    ]
    assert incidents[3]["not_sent"] == "found in history"


def test_anomalous_streams_are_listed_first(site):
    streams = site.get_json("/api/streams?source=fleet")["items"]
    assert [stream["state"] for stream in streams] == ["incident", "normal", "normal"]
    assert streams[0]["incident"] == site.find_incident_id("web-3")
    assert site.get_json("/api/streams?q=fleet+host%3Dweb-2")["items"] == streams[2:]
    assert site.get_json("/api/streams?show=normal&limit=1&page=2") == {
        "items": streams[2:],
        "total": 2,
    }


def test_open_incident_chart_reaches_latest_window(site):
    alert = site.get_json(f"/api/incidents/{site.find_incident_id('web-3')[:8]}")["alert"]
    assert sum(value > 300 for value in alert["charts"][0]["values"]) >= 13


def test_log_incident_chart_follows_latest_causes(site):
    alert = site.get_json(f"/api/incidents/{site.find_incident_id('checkout')}")["alert"]
    assert alert["charts"][0]["metric"] == alert["causes"][0]["metric"]


def test_id_prefix_silences_stream_of_resolved_incident(site):
    body = {"incident": site.find_incident_id("web-1")[:6], "duration": "1h"}
    silence = json.loads(site.request("/api/silences", "POST", body).text)
    site.request(f"/api/silences/{silence['id']}", "DELETE")
    assert (silence["source"], silence["labels"]) == (["fleet"], {"host": ["web-1"]})


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("GET", "/api/incidents/zzz", None, 404, "no incident 'zzz'"),
        ("GET", "/api/incidents/%ff%00", None, 404, "no incident"),
        ("GET", "/api/incidents?page=0", None, 400, "page"),
        ("GET", "/api/incidents?limit=1001", None, 400, "1000"),
        ("GET", "/api/incidents?shwo=open", None, 400, "did you mean show?"),
        ("GET", "/api/streams?show=odd", None, 400, "learning"),
        ("PUT", "/api/incidents/ID/verdict", {"verdict": "maybe"}, 400, "'real' or 'false'"),
        ("PUT", "/api/incidents/ID/verdict", {"verdict": "real", "note": "x" * 301}, 400, "300"),
        ("PUT", "/api/incidents/ID/verdict", b"\xff{", 400, "JSON"),
        ("DELETE", "/api/incidents/ID/verdict", None, 400, "no verdict to undo"),
        ("GET", "/api/nothing", None, 404, "nothing at this address"),
    ],
)
def test_invalid_request_returns_error(site, method, path, body, status, message):
    response = site.request(path.replace("ID", site.find_incident_id("checkout")), method, body)
    assert response.status == status
    assert message in json.loads(response.text)["error"]


def test_every_key_and_metric_is_documented(site):
    documented = set(re.findall(r"\w+", API_DOCS_PATH.read_text()))
    status = site.get_json("/api/status")
    stream = site.get_json("/api/streams")["items"][0]
    objects = [status, status["sources"][0], status["sinks"][0], status["incidents"][0], stream]
    names = {key for item in objects for key in item}
    names |= set(re.findall(r"^# TYPE (isolarm_\w+)", site.request("/metrics").text, re.M))
    assert names - documented == set()


def test_busy_engine_returns_cached_status():
    class Engine:
        def get_status(self):
            return "new"

    async def fetch_statuses():
        engine_idle = asyncio.Event()

        async def call(function):
            await engine_idle.wait()
            return function()

        backend = Backend(Engine(), call, "old")
        while_busy = await backend.get_status()
        engine_idle.set()
        return while_busy, await backend.get_status()

    assert asyncio.run(fetch_statuses()) == ("old", "new")
