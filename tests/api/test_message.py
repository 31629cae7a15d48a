import pytest

from isolarm.api import Cause, Chart, PathLength
from isolarm.api.findings import Burst, OutOfRange
from isolarm.api.message import Message, describe_cause, describe_path_length, format_sparkline
from support.alerts import make_firing_alert, make_resolved_alert


@pytest.mark.parametrize(
    ("value", "expected", "text"),
    [
        (912.4, (80, 140), "912, usually 80 to 140"),
        (12_400, (0, 0), "12,400, usually 0"),
        (0.0042, (-0.0, 0.00112), "0.0042, usually 0 to 0.00112"),
        (3.2e9, (1.5e6, 2e6), "3.2G, usually 1.5M to 2M"),
        (99.96, (99.98, 100), "99.96, usually 99.98 to 100"),
        (1e9 + 9, (1e9, 1e9 + 2), "1,000,000,009, usually 1,000,000,000 to 1,000,000,002"),
        (999.7, (0, 99.97), "1,000, usually 0 to 100"),
        (None, (1, 2), "missing, usually 1 to 2"),
        (1e300, None, "1e+300"),
    ],
)
def test_cause_numbers_are_short_and_distinct(value, expected, text):
    assert describe_cause(Cause("x", value, expected, 1.0)) == f"x is {text}"


@pytest.mark.parametrize(
    ("values", "bars"),
    [([0, None, 7], "▁·█"), ([3, 3], "▁▁"), ([1], ""), ([-1e308, 1e308], "▁█")],
)
def test_sparkline_scales_values(values, bars):
    assert format_sparkline(values) == bars


def test_resolved_title_states_duration():
    assert Message.of([make_resolved_alert()]).title == (
        "🟢 RESOLVED app host=a: latency_ms: back to normal after 10m"
    )


def test_resolved_sparkline_covers_whole_incident():
    values = [1.0] * 24 + [1.0, 9.0, None, 1.0] + [1.0] * 68
    chart = Chart("x", list(range(96)), values, [0.0] * 96, [2.0] * 96)
    assert "▁" * 6 + "█" + "▁" * 17 + " x" in Message.of(
        [make_resolved_alert(charts=[chart])]
    ).body(1000)


def test_group_sorts_by_severity_and_counts_overflow():
    alerts = [
        make_firing_alert(f"web-{n}", labels={"dc": "east", "host": f"web-{n}"}) for n in range(500)
    ]
    worst = make_firing_alert("db", labels={"dc": "east", "host": "db"}, severity="critical")
    message = Message.of([*alerts, worst])
    assert message.title == (
        "🔴 CRITICAL app dc=east: 501 incidents (1 critical, 500 warning) in latency_ms"
    )
    for limit in (300, 1000, 2000):
        body = message.body(limit)
        assert len(body) <= limit
        assert body.splitlines()[1].startswith("🔴 db: latency_ms is 912")
        assert body.endswith(f"\n+{500 - body.count('web-')} more")


def test_burst_omits_pooled_metric_name():
    burst = {
        "summary": 'a burst of "timed out"',
        "findings": [Burst("timed out", 9, 60.0, 0)],
        "causes": [Cause("repeated_lines", 9, None, 1)],
    }
    assert (
        Message.of([make_resolved_alert(**burst)]).subject == "app host=a: back to normal after 10m"
    )
    group = Message.of([make_resolved_alert("a", **burst), make_resolved_alert("b", **burst)])
    assert group.summary == "2 incidents"
    assert '• a: back to normal after 10m. Was: a burst of "timed out"' in group.lines


def test_group_deduplicates_notes_and_limits_remarks():
    alerts = [
        make_firing_alert(f"web-{n}", remarks=[f"Open for {n}m."], note="disk full")
        for n in range(300)
    ]
    body = Message.of(alerts).body(1000)
    assert "web-0: latency_ms is 912" in body
    assert body.count('"disk full"') == 1


def test_metric_name_comes_from_findings_not_from_summary_text():
    def get_summary(finding):
        alert = make_resolved_alert(summary="90 lines in 1m", findings=[finding])
        return Message.of([alert]).summary

    count = {"metric": "lines", "value": 90.0, "expected": None}
    assert get_summary(OutOfRange(**count)) == "lines: back to normal after 10m"
    assert get_summary(OutOfRange(**count, template="sent")) == "back to normal after 10m"
    assert get_summary(Burst("sent", 90, 60.0, 0)) == "back to normal after 10m"


def test_alert_without_findings_renders_its_stored_summary():
    message = Message.of([make_resolved_alert(findings=[])])
    assert message.subject == "app host=a: back to normal after 10m"
    assert "Was: latency_ms is 912, usually 80 to 140." in message.lines


def test_group_member_named_like_a_heading_stays_on_its_line():
    alerts = [make_firing_alert(f"Also {n}") for n in range(14)]
    assert "\nAlso warning: Also 3, Also 4, Also 5," in Message.of(alerts).body(5000)


@pytest.mark.parametrize(
    ("rarity", "suffix"), [(None, "."), (1, "."), (5000, " (rarer than 1 window in 5,000).")]
)
def test_path_length_shows_its_rarity(rarity, suffix):
    text = describe_path_length(PathLength(3.1, 8.5, rarity=rarity))
    assert text == f"Isolated in 3.1 splits; normal windows take 8.5{suffix}"
