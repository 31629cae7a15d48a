"""Each finding's summary text, and its JSON round trip."""

from typing import get_args

import msgspec
import pytest

from isolarm.api import findings
from isolarm.engine.explanation import render_summary

LOAD = {"metric": "load", "value": 99.96}
NO_LINES = {"metric": "template.sent.0a1b2c", "value": 0.0, "expected": (5.0, 7.0)}
CASES = {
    "load is 100, usually 1 to 2 at this hour": [
        findings.OutOfRange(**LOAD, expected=(1.0, 2.0), seasonal=True)
    ],
    "load is missing": [findings.OutOfRange(metric="load", value=None, expected=None)],
    "load is 99.96, near the top of its usual 80 to 100": [
        findings.NearBound(**LOAD, expected=(80.0, 100.0), side="top")
    ],
    "load is 99.96, below its limit of 100": [
        findings.LimitBreach(**LOAD, side="below", limit=100)
    ],
    "load has been stuck at 100 for 1h30m": [findings.ConstantValue(**LOAD, duration=5400.0)],
    'load is 100 while the count of "sent" is 3: they usually move together': [
        findings.CorrelationBreak(**LOAD, other_metric="t", other_value=3.0, other_template="sent")
    ],
    "load has suddenly fallen from 100 to 99.96": [
        findings.SuddenChange(**LOAD, direction="down", previous=100.0)
    ],
    "load is 100, without its usual rise at this hour": [
        findings.MissingChange(**LOAD, direction="up")
    ],
    "load is 100, and for 4m has been above its usual 90 at this hour": [
        findings.SeasonalShift(**LOAD, side="above", baseline=90.0, duration=240.0)
    ],
    "load has averaged 95 for 16m, usually 80": [
        findings.MeanShift(**LOAD, mean=95.0, expected=(80.0, 80.0), duration=960.0)
    ],
    "load is 100 ms, usually 1 to 2 ms": [findings.OutOfRange(**LOAD, expected=(1, 2), unit="ms")],
    "152 of 1,300 requests failed with 500 in 1m": [findings.ServerErrors(152, 1300, 60.0, 500)],
    "a rare failure: KeyError: 'id' at a.py:9, 2 lines in 1m": [
        findings.RareFailure("crashed", 2, 60.0, 0),
        findings.RaisedException("KeyError", "'id'", "a.py:9"),
    ],
    "load reaches 100 in about 6h": [
        findings.Forecast(**LOAD, bound=100.0, time_left=22000.0, slope=1e-6)
    ],
    "load reaches 0 in about 5m": [
        findings.Forecast(**LOAD, bound=0.0, time_left=1.0, slope=-99.0)
    ],
    "no data for 15m": [findings.NoData(900.0)],
    "no data for 1m; 1 other stream stopped with it": [
        findings.NoData(60.0),
        findings.SharedGap(1),
    ],
    "2 other streams moved with it": [findings.JointMovement(2)],
    'the log has gone quiet: the count of "sent" is 0, usually 5 to 7': [
        findings.Stopped(None),
        findings.OutOfRange(**NO_LINES, template="sent"),
    ],
    '"sent" has stopped: its count is 0, usually 5 to 7': [
        findings.Stopped("sent"),
        findings.OutOfRange(**NO_LINES, template="sent"),
    ],
    "a flood of varied messages: 1,200 lines in 1m; 70% about 10.0.0.1": [
        findings.Flood(1200, 60.0),
        findings.DominantValue(0.7, "address", None, "10.0.0.1"),
    ],
    'a burst of "denied": 50 lines in 2m (and 1 other template); 94% from 203.0.113.7': [
        findings.Burst("denied", 50, 120.0, 1),
        findings.DominantValue(0.94, "client", None, "203.0.113.7"),
    ],
    f'a failure not seen before: "{"x" * 119}…"': [findings.NewFailure("x" * 121, 1, 60.0, 0)],
    'a failure not seen before: "oom", 2 lines in 1m (and 2 other templates)': [
        findings.NewFailure("oom", 2, 60.0, 2)
    ],
    'load is 100; 80% like "sent"; 60% with user ann': [
        findings.OutOfRange(**LOAD, expected=None),
        findings.DominantTemplate(0.8, "sent"),
        findings.DominantValue(0.6, "field", "user", "ann"),
    ],
}


@pytest.mark.parametrize("expected", CASES)
def test_summary_is_rendered_from_decoded_findings(expected):
    decoded = msgspec.json.decode(msgspec.json.encode(CASES[expected]), type=list[findings.Finding])
    assert decoded == CASES[expected]
    assert render_summary(decoded) == expected


def test_cases_cover_every_finding_type():
    covered = {type(finding) for case in CASES.values() for finding in case}
    assert covered == set(get_args(findings.Finding))
