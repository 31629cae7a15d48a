import json
import re
import sqlite3
from contextlib import closing

import pytest

from support.engine import make_spike_table


@pytest.fixture
def stopped_daemon(site, daemon, tmp_path):
    """A daemon that is not running, with a copy of the site's state."""
    (tmp_path / "state").mkdir()
    with (
        closing(sqlite3.connect(site.daemon.directory / "state/isolarm.db")) as original,
        closing(sqlite3.connect(tmp_path / "state/isolarm.db")) as copy,
    ):
        original.backup(copy)
    return daemon({}, start=False)


def test_status_shows_summary_sources_and_sinks(site):
    text = site.daemon.run_cli("status").stdout
    assert text.startswith("2 open incidents")
    assert re.search(r"fleet +watching +file +3 +9 .* 1,260 rows", text)
    assert re.search(r"ops +ready +file +2 +0 +0", text)


@pytest.mark.parametrize("command", ["status", "incidents", "link", "--help"])
def test_quick_commands_do_not_import_heavy_modules(site, cli, command):
    env = {"PYTHONPROFILEIMPORTTIME": "1", "ISOLARM_CONFIG": str(site.daemon.config_path)}
    imported = {line.split()[-1] for line in cli(command, env=env).stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "pydantic", "aiohttp", "jinja2", "rich"}


def test_incidents_prints_one_per_line(site):
    lines = site.daemon.run_cli("incidents", "--json").stdout.splitlines()
    assert [json.loads(line) for line in lines] == site.list_incidents()
    result = site.daemon.run_cli("incidents", "fleet", "-n", 1)
    assert site.find_incident_id("web-3") in result.stdout
    assert "1 of 3" in result.stderr
    assert site.daemon.run_cli("incidents", "--open", "web-1").stdout == "No incidents.\n"


def test_explain_fits_charts_to_terminal_width(site):
    text = site.daemon.run_cli(
        "explain", site.find_incident_id("web-1")[:6], env={"COLUMNS": "60"}
    ).stdout
    assert text.startswith("RESOLVED fleet host=web-1\nlatency_ms is ")
    assert all(part in text for part in ("●", "░", "Isolated in", "iforest", "found in history"))
    assert max(len(line) for line in text.splitlines() if "┤" in line or "└" in line) <= 60


def test_page_and_explain_show_same_trigger(site):
    incident_id = site.find_incident_id("web-1")
    reason = site.daemon.run_cli("explain", incident_id).stdout.splitlines()[-1].strip()
    assert re.search("opens at|opened this incident", reason)
    assert reason in site.request(f"/incidents/{incident_id}").text


def test_control_characters_from_logs_are_removed(site):
    for arguments in (["status"], ["incidents"], ["explain", site.find_incident_id("checkout")]):
        text = site.daemon.run_cli(*arguments).stdout
        assert "payment failed" in text
        assert text.replace("\n", "").isprintable()


def test_incidents_are_readable_while_daemon_is_stopped(site, stopped_daemon):
    result = stopped_daemon.run_cli("incidents", "--json")
    assert [json.loads(line) for line in result.stdout.splitlines()] == site.list_incidents()
    assert "not running" in result.stderr
    incident_id = site.find_incident_id("web-1")
    assert (
        stopped_daemon.run_cli("explain", incident_id).stdout
        == site.daemon.run_cli("explain", incident_id).stdout
    )
    assert "no incident 'zzz'" in stopped_daemon.run_cli("explain", "zzz", code=1).stderr
    assert "no daemon is running" in stopped_daemon.run_cli("status", code=1).stderr
    assert (
        "no daemon is running"
        in stopped_daemon.run_cli("feedback", incident_id, "false", code=1).stderr
    )


def test_missing_or_corrupt_database_is_reported(daemon, tmp_path):
    new_daemon = daemon({}, start=False)
    assert "no daemon has run" in new_daemon.run_cli("incidents", code=1).stderr
    (tmp_path / "state").mkdir()
    (tmp_path / "state/isolarm.db").write_text("not a database, though long enough to be one")
    assert "cannot be read" in new_daemon.run_cli("incidents", code=1).stderr


def test_status_shows_failing_source(daemon, tmp_path):
    (tmp_path / "app.csv").write_text("name,size\n" + "a,1\nb,2\nc,3\n" * 5)
    instance = daemon({"sources": {"app": {"type": "file", "paths": "app.csv", "format": "csv"}}})
    instance.wait_for(lambda: instance.read_events("source error"))
    text = instance.wait_for(
        lambda: "failing" in (out := instance.run_cli("status").stdout) and out
    )
    assert text.startswith("isolarm needs attention")
    assert "app, last error" in text


def test_report_does_not_overwrite_data_file(cli, tmp_path):
    table = tmp_path / "app.csv"
    table.write_text("".join(make_spike_table()))
    assert "overwrite" in cli("replay", table, "--report", table, code=2).stderr
    assert "no directory" in cli("replay", table, "--report", tmp_path / "a/b.html", code=2).stderr
