"""A target that is down is one incident."""

import pytest
from msgspec.structs import replace

from isolarm.api import findings
from support.correlation import STEP, Harness, make_incident, make_window
from support.engine import START

FAILING = {"source": "app", "part": "health"}


def make_gap(offset=0, **labels):
    alert = make_incident("app", offset, facts=[findings.NoData(60.0)], **labels)
    return replace(alert, trigger="silence", causes=[], measured_at=None)


def test_streams_of_one_host_are_one_incident():
    harness, gaps = Harness(), [make_gap(host="x", disk=name) for name in "abc"]
    sent = harness.submit(*gaps, make_gap(host="y"))
    assert [alert.summary for alert in sent] == [
        "no data for 1m; 2 other streams stopped with it",
        "no data for 1m",
    ]
    harness.restart()
    assert [alert.id for alert in harness.resolve(*gaps)] == [gaps[0].id]
    assert harness.submit(offset=1000) == []


def test_stream_that_stays_down_after_its_host_recovers_is_announced():
    harness, gaps = Harness(), [make_gap(host="x", disk=name) for name in "ab"]
    harness.submit(*gaps)
    harness.resolve(gaps[0])
    assert [(alert.id, alert.event) for alert in harness.submit(offset=200)] == [
        (gaps[1].id, "opened")
    ]


def test_stream_with_another_route_or_start_keeps_its_incident():
    gaps = make_gap(host="x"), make_gap(host="x", route="pager"), make_gap(900, host="x", disk="a")
    assert len(Harness().submit(*gaps)) == 3


def test_failing_source_stands_for_its_streams_and_takes_their_severity():
    harness = Harness()
    harness.manager.report_health(FAILING, "the source app is failing: refused", START + 20)
    failed_scrape = replace(make_incident("app", 10, "up", 0.0, host="x"), severity="critical")
    harness.submit(make_gap(host="x"), make_gap(host="y"), failed_scrape)
    harness.manager.report_health(FAILING, None, START + 100)
    assert len({alert.id for alert in harness.sent}) == 1
    assert [(alert.event, alert.severity) for alert in harness.sent] == [
        ("opened", "warning"),
        ("escalated", "critical"),
        ("resolved", "critical"),
    ]


def test_incident_stands_for_its_source_until_it_resolves():
    harness, failed_scrape = Harness(), make_incident("app", 0, "up", 0.0, host="x")
    harness.submit(failed_scrape)
    for offset in (20, 900):
        harness.manager.report_health(FAILING, "the source app is failing", START + offset)
    assert len(harness.sent) == 1
    harness.resolve(failed_scrape, after=1000)
    harness.manager.report_health(FAILING, "the source app is failing", START + 1010)
    assert harness.sent[-1].source == "isolarm"


@pytest.mark.parametrize("has_recovered", [False, True])
def test_failed_scrape_is_announced_if_it_outlasts_its_source_failure(has_recovered):
    harness, failed_scrape = Harness(), make_incident("app", 10, "up", 0.0, host="x")
    harness.manager.report_health(FAILING, "the source app is failing", START + 20)
    assert harness.submit(failed_scrape) == []
    harness.manager.report_health(FAILING, None, START + 100)
    assert harness.submit(offset=250) == []
    if has_recovered:
        assert harness.resolve(failed_scrape, after=90) == []
    expected_ids = [] if has_recovered else [failed_scrape.id]
    assert [alert.id for alert in harness.submit(offset=1000)] == expected_ids


def test_announced_incident_escalates_and_resolves_by_itself():
    harness = Harness()
    harness.manager.report_health(FAILING, "the source app is failing", START + 2000)
    failed_scrape = make_incident("app", 1990, "up", 0.0, host="y", route="pager")
    assert len(harness.submit(failed_scrape)) == 1
    harness.select_sinks = lambda alert: ["pager"]  # The health alert now reaches the same sink.
    harness.submit(replace(failed_scrape, severity="critical", event="escalated"))
    harness.resolve(failed_scrape)
    events = [alert.event for alert in harness.sent if alert.id == failed_scrape.id]
    assert events == ["opened", "escalated", "resolved"]


def test_joint_incident_reports_that_its_data_has_stopped():
    harness = Harness(joint=True)
    for offset in [0, *range(2000, 2100, STEP)]:
        harness.submit(windows=[make_window(offset, *((name, "cpu", 130.0) for name in "abc"))])
    [joint] = harness.sent
    harness.submit(make_gap(2100, **joint.labels))
    [resolved] = harness.submit(offset=2400)
    assert (resolved.id, resolved.resolution) == (joint.id, "its data has stopped")
