"""How a group ranks its suspects, and which movements open an incident."""

import pytest

from isolarm.api import ChangeEvent, findings
from isolarm.correlation.metric_roles import classify_metric
from support.correlation import STEP, Harness, make_incident, make_window, to_datetime


def list_names(group):
    return [suspect.labels.get("service", suspect.source) for suspect in group.suspects]


@pytest.mark.parametrize(
    ("name", "role", "harmful_direction"),
    [
        ("node_memory_MemAvailable_bytes", "resource", "down"),
        ("container_cpu_usage_seconds_total{mode=idle}", "resource", "up"),
        ("status.5xx", "failure", "up"),
        ("successRate", "failure", "down"),
        ("up", "failure", "down"),
        ("request_duration_seconds.p99", "latency", "up"),
        ("request_duration_seconds.count", "traffic", "both"),
        ("template.disk_check_done.0a1b2c", "traffic", "both"),
        ("temperature", "other", "both"),
    ],
)
def test_metric_name_gives_role_and_harmful_direction(name, role, harmful_direction):
    assert classify_metric(name)[:2] == (role, harmful_direction)


def test_full_disk_before_server_errors_is_the_likely_cause():
    harness, full_disk = Harness(), findings.NewFailure("No space left on device", 1, 10.0, 0)
    alone = harness.open_group(make_incident("db", facts=[full_disk]))
    errors = findings.ServerErrors(40, 40, 10.0, 500)
    group = harness.open_group(make_incident("api", 20, facts=[errors]))
    assert (alone.is_cause_likely, group.is_cause_likely) == (False, True)
    assert list_names(group) == ["db", "api"]
    assert group.suspects[0].reason == "began 20s before api; is short of a resource"
    assert "No space left on device" in group.suspects[0].summary


@pytest.mark.parametrize(
    ("cause", "symptom"),
    [
        (("cpu", 300.0), ("latency", 300.0)),
        (("latency", 300.0), ("requests", 900.0)),
        (("latency", 200.0), ("errors", 0.0)),
        (("latency", 500.0), ("client_latency", 600.0)),
    ],
)
def test_harmful_change_of_own_resource_ranks_first(cause, symptom):
    group = Harness().open_group(make_incident("a", 0, *symptom), make_incident("b", 0, *cause))
    assert list_names(group) == ["b", "a"]


def test_equal_suspects_give_no_likely_cause():
    incidents = make_incident("a", 0, "cpu"), make_incident("b", 0, "cpu")
    assert not Harness().open_group(*incidents).is_cause_likely


def test_deepest_harmed_dependency_ranks_first():
    harness = Harness(depends_on={"web": "api", "api": ["db", "web2"], "web2": "api"})
    values = {"web": 2000.0, "api": 1500.0, "db": 900.0}
    group = harness.open_group(*(make_incident(name, value=values[name]) for name in values))
    assert list_names(group)[0] == "db"
    assert group.suspects[0].reason == "web depends on it"


def test_stream_without_an_incident_is_a_suspect():
    windows = [make_window(offset, ("db", "cpu", 400.0)) for offset in (0, STEP)]
    suspect = Harness().open_group(make_incident("api", STEP), windows=windows).suspects[0]
    assert (suspect.labels, suspect.metric, suspect.incident_id) == ({"service": "db"}, "cpu", None)
    assert suspect.summary == "cpu is 400, usually 90 to 110"


def test_routine_movement_is_discounted():
    windows = [make_window(offset, ("batch", "cpu", 400.0)) for offset in range(0, 900, 100)]
    assert list_names(Harness().open_group(make_incident("api", 800), windows=windows))[0] == "api"


def test_later_evidence_for_another_suspect_sends_one_update():
    harness = Harness()
    harness.submit(make_incident("api"))
    for offset in (10, 20, 30):
        harness.submit(windows=[make_window(offset, ("db", "cpu", 900.0))])
    assert [(alert.event, list_names(alert.group)[0]) for alert in harness.sent] == [
        ("opened", "api"),
        ("escalated", "db"),
    ]


def test_event_is_named_only_shortly_before_an_incident_that_it_matches():
    events = [
        ChangeEvent(to_datetime(-4000), "old deploy"),
        ChangeEvent(to_datetime(-90), "other source", "mail"),
        ChangeEvent(to_datetime(-80), "other host", None, {"host": "y"}),
        ChangeEvent(to_datetime(-60), "deploy 1.5", "b"),
        ChangeEvent(to_datetime(60), "rollback"),
    ]
    harness = Harness()
    harness.submit(events=events)
    harness.restart()
    group = harness.open_group(make_incident("a", host="x"), make_incident("b", host="x"))
    assert [event.text for event in group.events] == ["deploy 1.5"]
    assert (group.suspects[0].source, group.suspects[0].reason) == ("b", "deploy 1.5 (1m earlier)")


def submit_movements(harness, services, offsets):
    harness.submit(windows=[make_window(0, ("a", "latency", 120.0))])
    for offset in offsets:
        harness.submit(windows=[make_window(offset, *((name, "cpu", 130.0) for name in services))])


def test_streams_that_move_together_open_one_incident_that_resolves():
    harness = Harness(joint=True)
    submit_movements(harness, "abc", range(2000, 2100, STEP))
    harness.restart()
    assert harness.submit(offset=2400) == [], "downtime is no evidence of a recovery"
    harness.submit(offset=2400 + 12 * STEP)
    opened, resolved = harness.sent
    assert resolved.resolution == "no further movement"
    assert (opened.trigger, opened.group.incident_count) == ("joint", 1)
    assert opened.summary == "cpu is 130, usually 90 to 110; 2 other streams moved with it"
    assert sorted(list_names(opened.group)) == ["a", "b", "c"]
    assert (resolved.group.status, resolved.ended_at) == ("resolved", to_datetime(2100))


@pytest.mark.parametrize(
    ("joint", "services", "offsets"),
    [
        (True, "a", range(2000, 2100, STEP)),
        (True, "abc", range(2000, 2050, STEP)),
        (True, "abc", range(100, 200, STEP)),
        (
            True,
            "abc",
            [start + delay for start in range(100, 5000, 300) for delay in range(0, 70, STEP)],
        ),
        (False, "abc", range(2000, 2100, STEP)),
    ],
    ids=["one stream", "brief", "warm-up", "routine", "disabled"],
)
def test_other_movements_open_nothing(joint, services, offsets):
    harness = Harness(joint=joint)
    submit_movements(harness, services, offsets)
    assert harness.sent == []
