"""Which incidents share a group, and when a group reopens."""

import random

import pytest
from msgspec.structs import replace

from isolarm.api import findings
from support.correlation import Harness, make_incident, make_window

HOUR = 3600
TWO_SYSTEMS = {"web": ["db", "cache"], "reports": ["warehouse"]}


def test_group_is_open_until_its_last_incident_resolves():
    harness, first, second = Harness(), make_incident("api"), make_incident("web", 30)
    assert harness.count_groups(first, second) == 1
    assert harness.resolve(first)[0].group.status == "firing"
    harness.restart()
    group = harness.resolve(second)[0].group
    assert (group.status, group.incident_count, group.open_count) == ("resolved", 2, 0)


@pytest.mark.parametrize(
    ("first", "second", "group_count"),
    [
        (make_incident("a"), make_incident("b", 120), 2),
        (make_incident("a", host="x"), make_incident("b", 120, host="x"), 1),
        (make_incident("a", host="x"), make_incident("b", 600, host="x"), 2),
        (make_incident("a", env="prod"), make_incident("b", env="test"), 2),
        (make_incident("a", env="prod"), make_incident("b"), 1),
        (make_incident("a"), replace(make_incident("b"), trigger="forecast"), 2),
        (make_incident("db"), make_incident("reports"), 2),
        (make_incident("db"), make_incident("cache"), 1),
        (make_incident("db"), make_incident("web", 900), 1),
        (make_incident("web"), make_incident("db", 900), 2),
        (make_incident("k8s", service="db"), make_incident("k8s", service="warehouse"), 2),
    ],
)
def test_time_labels_and_dependencies_decide_membership(first, second, group_count):
    assert Harness(depends_on=TWO_SYSTEMS).count_groups(first, second) == group_count


def test_shared_field_value_extends_the_time_to_join():
    facts = [findings.Flood(900, 10.0), findings.DominantValue(1.0, "field", "path", "/search")]
    incidents = make_incident("a", facts=facts), make_incident("b", 120, facts=facts)
    assert Harness().count_groups(*incidents) == 1


def test_steady_onsets_do_not_extend_a_group_forever():
    assert Harness().count_groups(*(make_incident(f"s{i}", 50 * i) for i in range(12))) == 3


@pytest.mark.parametrize(("earlier_delay", "delay", "group_count"), [(0, 120, 1), (HOUR, 0, 2)])
def test_earlier_incidents_show_whether_streams_are_related(earlier_delay, delay, group_count):
    harness = Harness()
    for offset in range(0, 40 * HOUR, 10 * HOUR):
        for incident in make_incident("a", offset), make_incident("b", offset + earlier_delay):
            harness.submit(incident)
            harness.resolve(incident)
    incidents = make_incident("a", 50 * HOUR), make_incident("b", 50 * HOUR + delay)
    assert harness.count_groups(*incidents) == group_count


def test_recurrence_reopens_the_group_and_clears_its_acknowledgement():
    harness, groups = Harness(), []
    for offset in (0, HOUR, 2 * HOUR, 3 * HOUR, 12 * HOUR):
        incidents = make_incident("db", offset, "cpu"), make_incident("api", offset)
        groups.append(harness.open_group(*incidents))
        harness.manager.correlator.set_acknowledged_by(groups[-1].id, "ann")
        harness.resolve(*incidents)
        harness.restart()
    assert [group.occurrence_count for group in groups] == [1, 2, 3, 4, 1]
    assert [group.id == groups[0].id for group in groups] == [True] * 4 + [False]
    assert {(group.incident_count, group.acknowledged_by) for group in groups} == {(2, None)}


def test_different_problem_in_the_same_stream_starts_a_new_group():
    harness, first = Harness(), make_incident("db", 0, "cpu")
    group = harness.open_group(first)
    harness.resolve(first)
    assert harness.open_group(make_incident("db", HOUR, "errors")).id != group.id


def test_thousand_incidents_share_a_group_and_a_restart_repeats_none():
    harness = Harness()
    incidents = [make_incident("app", host=f"h{index}") for index in range(1000)]
    sent = harness.submit(*incidents)
    assert {(alert.group.id, alert.group.incident_count) for alert in sent} == {
        (sent[0].group.id, 1000)
    }
    harness.restart()
    assert harness.submit(*incidents) == []
    assert harness.open_group(make_incident("db", 10)).incident_count == 1001


def test_resolved_groups_expire():
    harness, incident = Harness(), make_incident("app")
    harness.submit(incident)
    harness.resolve(incident)
    group = harness.open_group(make_incident("db", 25 * HOUR))
    assert harness.manager.correlator.list_group_ids() == [group.id]


@pytest.mark.parametrize("seed", range(5))
def test_batches_and_restarts_do_not_change_the_groups(seed):
    rng, services, metrics = random.Random(seed), "abcdef", ["cpu", "latency", "errors"]
    inputs = []
    for offset in sorted(rng.sample(range(0, 3000, 10), 40)):
        incident = make_incident("app", offset, rng.choice(metrics), service=rng.choice(services))
        movement = rng.choice(services), rng.choice(metrics), rng.uniform(120, 2000)
        inputs.append((incident, make_window(offset, movement)))
    single, stepwise = Harness(), Harness()
    single.submit(*(item[0] for item in inputs), windows=[item[1] for item in inputs])
    for incident, window in inputs:
        stepwise.submit(incident, windows=[window])
        stepwise.restart()
    assert len(single.sent) == 40
    assert stepwise.sent == single.sent
