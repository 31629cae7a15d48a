"""Accepting an incident's level, and the time that warm-up has left, in a running daemon."""

import json

import numpy as np
import pytest

from support.engine import START
from support.page import WebClient

HOSTS = ("api", "cli", "limit", "page")


class LevelHarness:
    def __init__(self, daemon, receiver, directory):
        self._path, self._row_count = directory / "levels.csv", 0
        self._path.write_text("time,host,load\n")
        self._rng = np.random.default_rng(0)
        source = {"type": "file", "paths": "levels.csv", "by": ["host"], "step": 60}
        source |= {"lateness": "1s", "labels": {"team": "ops"}}
        source["detect"] = {"metrics": {"load": {"limits": {"max": 900}}}}
        config = {"web": {"listen": 0}, "sources": {"app": source}, "sinks": receiver.sinks}
        self.daemon = daemon(config)
        self.site = WebClient(self.daemon)

    def append_rows(self, count, level):
        with self._path.open("a") as file:
            for row in range(self._row_count, self._row_count + count):
                for host in HOSTS:
                    value = self._rng.normal(level * (2 if host == "limit" else 1), 2)
                    file.write(f"{START + 60 * row},{host},{value:.2f}\n")
        self._row_count += count
        end = START + 60 * (self._row_count - 2)
        self.daemon.wait_for(lambda: self.daemon.read_closed_until("app") >= end)

    def list_open_ids(self):
        incidents = self.site.get_json("/api/incidents?show=open")["items"]
        return {item["alert"]["labels"]["host"]: item["alert"]["id"] for item in incidents}


@pytest.fixture
def harness(daemon, receiver, tmp_path):
    return LevelHarness(daemon, receiver, tmp_path)


def test_status_and_page_give_the_minutes_of_warm_up(harness):
    harness.append_rows(30, 100)
    harness.daemon.stop()
    site = WebClient(harness.daemon.start())
    stream = site.get_json("/api/streams")["items"][0]
    expected = f"{round(stream['windows'] / stream['warm_up']) - stream['windows']} minutes of"
    assert f"app: {expected} warm-up left" in harness.daemon.run_cli("status").stdout
    assert expected in site.request("/").text
    assert expected in site.request("/streams").text


def test_accepted_level_is_normal_at_once_and_after_a_restart(harness):
    harness.append_rows(300, 100)
    assert "warm-up" not in harness.daemon.run_cli("status").stdout
    harness.append_rows(12, 500)
    ids, site, run_cli = harness.list_open_ids(), harness.site, harness.daemon.run_cli
    assert set(ids) == set(HOSTS)

    assert "is resolved" in run_cli("accept", ids["cli"][:6]).stdout
    assert "has already resolved" in run_cli("accept", ids["cli"], code=1).stderr
    assert "beyond a fixed limit" in run_cli("accept", ids["limit"], code=1).stderr
    assert "Accept as normal" not in site.request(f"/incidents/{ids['limit']}").text
    assert "Accept as normal" in site.request(f"/incidents/{ids['page']}").text
    assert site.request(f"/incidents/{ids['page']}/accept", "POST", form={}).status == 303
    alert = json.loads(site.request(f"/api/incidents/{ids['api']}/accept", "POST").text)["alert"]
    assert (alert["resolution"], alert["labels"]["team"]) == ("the new normal", "ops")

    harness.daemon.stop()
    harness.site = WebClient(harness.daemon.start())
    harness.append_rows(100, 500)
    assert len(run_cli("incidents", "--json").stdout.splitlines()) == len(HOSTS)
    assert list(harness.list_open_ids()) == ["limit"]
    harness.append_rows(6, 700)
    assert set(harness.list_open_ids()) == set(HOSTS)
