"""Verdicts on incidents, and known incidents to score against."""

import numpy as np
import pytest

from isolarm.engine.protocols import ScorerContext
from isolarm.engine.settings import SourceSettings
from isolarm.offline.evaluation import BUDGETS, BudgetTrials, evaluate_alerts
from isolarm.state.scopes import State
from support.scenarios import (
    MONDAY,
    MemoryBackend,
    create_batch,
    create_detection,
    filter_opened,
    filter_resolved,
    generate_noise,
    run_detection,
    score_batches,
    slice_batch,
)


def run_with_verdict(verdict, metric="a", rises=(80,) * 5, note=None, stop=3000):
    """Judge one incident, restart, and meet another."""
    columns, backend = {"a": generate_noise(3000), "b": generate_noise(3000, 1)}, MemoryBackend()
    columns["a"][2000:2005] += 80
    columns[metric][2500 : 2500 + len(rises)] += rises
    stream, detector = create_batch(columns), create_detection(state=backend.state)
    [first] = filter_resolved(score_batches(detector, [slice_batch(stream, slice(2400))], 0))
    detector.record_feedback(first, verdict, note)
    detector = create_detection(state=backend.restart())
    return detector, first, score_batches(detector, [slice_batch(stream, slice(2400, stop))], 0)


def test_false_verdict_mutes_similar_incident():
    _, first, alerts = run_with_verdict("false")
    assert len(filter_opened(alerts)) == 1
    assert all(first.id in alert.muted for alert in alerts)


@pytest.mark.parametrize(("metric", "rise"), [("a", 300), ("a", -80), ("b", 80)])
def test_false_verdict_does_not_mute_larger_or_different_incident(metric, rise):
    [alert] = filter_opened(run_with_verdict("false", metric, [rise] * 5)[2])
    assert alert.muted is None


@pytest.mark.parametrize("rises", [[80, 80, 400, 400], [80] * 150])
def test_muted_incident_is_unmuted_when_it_grows_or_lasts(rises):
    first, *_, grown, end = run_with_verdict("false", rises=rises)[2]
    assert first.muted
    assert (grown.event, grown.muted, end.muted) == ("escalated", None, None)


def test_undoing_verdict_unmutes_open_incident():
    detector, first, alerts = run_with_verdict("false", stop=2503)
    [unmuted] = detector.record_feedback(first, None, None)
    assert (unmuted.id, unmuted.muted) == (alerts[0].id, None)
    assert detector.list_open_incidents() == [unmuted]


def test_similar_incident_quotes_note_of_real_verdict():
    assert filter_opened(run_with_verdict("real", note="disk full")[2])[0].note == "disk full"
    assert filter_opened(run_with_verdict("real", "b", note="disk full")[2])[0].note is None


def test_verdicts_move_scores_in_both_directions():
    real, none, false = (run_with_verdict(each, "b")[2][0] for each in ("real", None, "false"))
    assert real.votes == none.votes == false.votes
    assert false.score < none.score < real.score < none.score + 1


def test_known_incidents_are_caught_or_missed_and_other_alerts_are_false():
    values = generate_noise(3000)
    values[[2000, 2500]] = 300
    caught, missed = ((MONDAY + row * 60, MONDAY + (row + 30) * 60) for row in (1995, 1000))
    outcome = evaluate_alerts([caught, missed], run_detection({"x": values}))
    assert (outcome.caught, outcome.delays, outcome.missed) == ([caught], [360], [missed])
    assert [alert.started_at.timestamp() for alert in outcome.false] == [MONDAY + 2500 * 60]


def test_budget_trials_give_what_each_budget_would_have():
    values = np.random.default_rng(0).standard_t(3, 1500)
    settings = SourceSettings(timezone="UTC")
    trials = BudgetTrials(ScorerContext("app", settings, 300, State(keep=False), False))
    score_batches(trials, [create_batch({"x": values}, 300)], 0)
    assert trials.alerts["10/day"] != trials.alerts["1/year"]
    for budget in BUDGETS:
        assert trials.alerts[budget] == run_detection({"x": values}, 300, false_alerts=budget)
