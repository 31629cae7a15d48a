"""Logs with and without faults, from raw lines to alerts, on default settings."""

import itertools
import json
import random

import pytest

from support.engine import START, Harness, format_timestamp
from support.logs import NAMES, generate_arrival_times, generate_routine_message, generate_words

FAULT_MINUTE = 600
"""The minute at which the fault or deploy starts."""
END_MINUTE = FAULT_MINUTE + 120


@pytest.fixture
def rng():
    return random.Random(0)


def generate_service_log(rng, per_minute=40, minutes=END_MINUTE):
    return [
        (offset, f"INFO {generate_routine_message(rng)}")
        for offset in generate_arrival_times(rng, per_minute, minutes)
    ]


def repeat_message(message, count, seconds, minute=FAULT_MINUTE):
    return [(minute * 60 + n * seconds / count, message.format(n)) for n in range(count)]


def format_log(events):
    return "".join(
        f"{format_timestamp(START + round(offset, 3))} {line}\n" for offset, line in sorted(events)
    )


def replay_incidents(events, **settings):
    harness = Harness(**settings)
    harness.feed(format_log(events))
    return [alert for alert in harness.finish().alerts if alert.event == "opened"]


def expect_one_incident(events, within=3, minute=FAULT_MINUTE):
    [alert] = replay_incidents(events)
    assert 0 < alert.detected_at.timestamp() - START - minute * 60 <= within * 60
    return alert


def generate_ssh_log(rng, minutes=END_MINUTE):
    """Generate a login every few minutes, 4% of them after a failed attempt."""
    events = []
    for offset in generate_arrival_times(rng, 0.4, minutes):
        login = f"for {rng.choice(NAMES)} from 10.0.0.{rng.randrange(9)} port {int(offset)} ssh2"
        if rng.random() < 0.04:
            events.append((offset, f"Failed password {login}"))
        events.append((offset + 3, f"Accepted password {login}"))
    return events


def test_steady_log_raises_no_alert(rng):
    assert replay_incidents(generate_service_log(rng)) == []


def test_regular_template_burst_alerts(rng):
    alert = expect_one_incident(
        generate_service_log(rng) + repeat_message("INFO cache hit on item-{}", 300, 120)
    )
    assert '"cache hit on <*>"' in alert.summary
    assert len(alert.evidence) == 3
    assert all("cache hit on item-" in line for line in alert.evidence)


def test_rare_template_burst_in_busy_log_alerts(rng):
    message = "INFO rebalancing shard {}"
    rare = repeat_message(message, 4, 500 * 60, minute=30)
    alert = expect_one_incident(
        generate_service_log(rng, 150) + rare + repeat_message(message, 60, 50)
    )
    assert '"rebalancing shard <*>"' in alert.summary


def test_new_template_burst_alerts(rng):
    alert = expect_one_incident(
        generate_service_log(rng) + repeat_message("INFO retrying upload {}", 400, 50)
    )
    assert '"retrying upload <*>"' in alert.summary


@pytest.mark.parametrize("period", [10, 60, 300])
def test_stopped_template_alerts(rng, period):
    minute = 2 * FAULT_MINUTE
    heartbeats = repeat_message(
        "INFO heartbeat {} sent", minute * 60 // period, minute * 60, minute=0
    )
    events = generate_service_log(rng, 20, minute + 120) + heartbeats
    alert = expect_one_incident(events, within=5 + period / 15, minute=minute)
    assert '"heartbeat <*> sent"' in alert.summary
    assert "heartbeat 0 sent" in alert.evidence[0]


@pytest.mark.parametrize("line", ["ERROR ledger is out of balance", "INFO backup 19 FAILED"])
def test_new_failure_alerts(rng, line):
    backups = repeat_message("INFO backup {} finished", 18, FAULT_MINUTE * 60, minute=0)
    events = generate_service_log(rng) + backups + repeat_message(line, 1, 1)
    alert = expect_one_incident(events, within=1)
    assert "not seen before" in alert.summary
    assert alert.evidence[0].endswith(line)


@pytest.mark.parametrize("message", ["ERROR no connection to pool {}", "ERROR mail {} deferred"])
def test_error_burst_during_warm_up_alerts(rng, message):
    routine_errors = repeat_message("ERROR mail {} deferred", 50, 60 * 60, minute=0)
    events = (
        generate_service_log(rng, minutes=60)
        + routine_errors
        + repeat_message(message, 100, 45, minute=25)
    )
    alert = expect_one_incident(events, within=1, minute=25)
    assert alert.summary.startswith(f'a burst of "{message[6:].format("<*>")}"')


def test_routine_failures_raise_no_alert(rng):
    messages = [f"ERROR {generate_words(rng, 4)}" for _ in range(30)]
    errors = [
        (offset, rng.choice(messages)) for offset in generate_arrival_times(rng, 0.2, END_MINUTE)
    ]
    assert replay_incidents(generate_service_log(rng) + errors) == []


def test_deploy_raises_no_alert(rng):
    banner = [(FAULT_MINUTE * 60 + n / 10, f"INFO {generate_words(rng, 5)}") for n in range(40)]
    banner += repeat_message("INFO migrations applied with 0 errors", 1, 1)
    banner += repeat_message("WARNING option {} is deprecated", 2, 1)
    steady = [
        (offset, "INFO feature flags refreshed")
        for offset in generate_arrival_times(rng, 25, 400, FAULT_MINUTE)
    ]
    assert (
        replay_incidents(generate_service_log(rng, minutes=FAULT_MINUTE + 400) + banner + steady)
        == []
    )


def reword_events(events, old, new, rollout=0):
    rng = random.Random(1)
    return [
        (
            offset,
            line.replace(old, new)
            if offset >= (FAULT_MINUTE + rng.random() * rollout) * 60
            else line,
        )
        for offset, line in events
    ]


def generate_heartbeats(minutes=END_MINUTE):
    return repeat_message("INFO heartbeat {} sent", minutes * 6, minutes * 60, minute=0)


@pytest.mark.parametrize(
    ("old", "new", "rollout"),
    [
        ("served order", "completed order", 0),
        ("served order", "order served, id", 20),
        ("heartbeat", "sent the heartbeat, number", 0),
        ("cache hit on", "lookup satisfied locally:", 0),
    ],
)
def test_reworded_message_raises_no_alert(rng, old, new, rollout):
    assert (
        replay_incidents(
            reword_events(generate_service_log(rng) + generate_heartbeats(), old, new, rollout)
        )
        == []
    )


@pytest.mark.parametrize(
    "new_events",
    [
        repeat_message("INFO heartbeat {} not sent", 720, 7200),
        repeat_message("INFO heartbeat thread {} started", 1, 1),
        repeat_message("INFO feature flags {} refreshed", 4000, 7200),
    ],
    ids=["negative word", "single line", "different rate"],
)
def test_unrelated_new_message_does_not_mask_stopped_template(rng, new_events):
    alert = expect_one_incident(
        generate_service_log(rng) + generate_heartbeats(FAULT_MINUTE) + new_events, within=10
    )
    assert '"heartbeat <*> sent"' in alert.summary


def test_successor_template_is_monitored_across_restarts(rng, tmp_path):
    stop = FAULT_MINUTE + 400
    events = generate_service_log(rng, 20, stop + 60) + reword_events(
        generate_heartbeats(stop), " sent", " sent to peer"
    )
    harness, boundaries = (
        Harness(tmp_path),
        [0, FAULT_MINUTE + 0.5, FAULT_MINUTE + 8, FAULT_MINUTE + 70, stop + 60],
    )
    for start, end in itertools.pairwise(boundaries):
        harness.feed(format_log(event for event in events if start <= event[0] / 60 < end))
        harness.restart()
    [alert] = [alert for alert in harness.finish().alerts if alert.event == "opened"]
    assert '"heartbeat <*> sent to peer"' in alert.summary


def test_deploy_that_triples_volume_raises_no_alert(rng):
    messages = ["entering handler", "pool size", "span closed", "rows selected"]
    debug_events = [
        (offset, f"DEBUG {rng.choice(messages)}")
        for offset in generate_arrival_times(rng, 80, 120, FAULT_MINUTE)
    ]
    assert replay_incidents(generate_service_log(rng) + debug_events) == []


@pytest.mark.parametrize("other_lines_per_minute", [0, 20])
def test_errors_that_stop_raise_no_alert(rng, other_lines_per_minute):
    times = generate_arrival_times(rng, 60, FAULT_MINUTE)
    events = [(offset, "ERROR mail relay refused") for offset in times]
    events.append((END_MINUTE * 60, "ERROR mail relay refused"))
    if other_lines_per_minute:
        events += generate_service_log(rng, other_lines_per_minute)
    assert replay_incidents(events) == []


def test_outages_minutes_apart_in_a_young_log_are_separate_incidents(rng):
    events, minutes = generate_service_log(rng, 200, minutes=30), [7, 17, 27]
    for minute, count in zip(minutes, [600, 100, 300], strict=True):
        events += repeat_message("ERROR no connection to pool {}", count, 60, minute)
    alerts = replay_incidents(events)
    assert [(alert.started_at.timestamp() - START) / 60 for alert in alerts] == minutes


def test_long_anomaly_does_not_hide_failures(rng):
    events = generate_service_log(rng) + generate_heartbeats(FAULT_MINUTE)
    for minute in (FAULT_MINUTE + 40, FAULT_MINUTE + 70):
        events += repeat_message("ERROR no connection to pool {}", 50, 30, minute)
    assert ["pool" in alert.summary for alert in replay_incidents(events)] == [False, True, True]


def test_burst_after_days_of_idle_windows_alerts(rng):
    events = repeat_message("INFO backup {} finished", 20, 10 * 86400, minute=0)
    events += repeat_message("INFO retrying upload {}", 900, 50, minute=14_000)
    assert '"retrying upload <*>"' in expect_one_incident(events, minute=14_000).summary


def test_stopped_log_is_reported_in_summary(rng):
    events = [
        item for item in generate_service_log(rng) if not 0 < item[0] / 60 - FAULT_MINUTE < 60
    ]
    assert replay_incidents(events)[0].summary.startswith("the log has gone quiet")


@pytest.mark.parametrize("seconds", [40, 150, 400])
def test_fifty_consecutive_failed_logins_are_one_incident(rng, seconds):
    attack = repeat_message("Failed password for root from 203.0.113.7 port 4{} ssh2", 50, seconds)
    alert = expect_one_incident(generate_ssh_log(rng) + attack, within=5)
    assert "Failed password for" in alert.summary
    assert "% from 203.0.113.7" in alert.summary


def test_slow_attack_alerts_despite_routine_failed_logins(rng):
    failed = "Failed password for root from {} port 4{{}} ssh2".format
    minute = 4 * 1440
    typos = [
        (offset, failed("10.0.0.1").format(7))
        for offset in generate_arrival_times(rng, 0.08, minute + 60)
    ]
    attack = repeat_message(failed("203.0.113.7"), 50, 400, minute)
    alerts = replay_incidents(generate_ssh_log(rng, minute + 60) + typos + attack)
    [alert] = [item for item in alerts if item.started_at.timestamp() >= START + minute * 60]
    assert "% from 203.0.113.7" in alert.summary


def test_random_text_fills_template_table_without_alerts(rng):
    harness = Harness(measure={"max_templates": 200})
    harness.feed(
        format_log(
            (offset, generate_words(rng, 5)) for offset in generate_arrival_times(rng, 40, 300)
        )
    )
    assert harness.finish().alerts == []
    assert harness.skipped["max_templates"] > 11_000


@pytest.mark.parametrize("background", [generate_ssh_log, generate_service_log])
def test_five_scattered_failed_logins_raise_no_alert(rng, background):
    typos = repeat_message("Failed password for root from 203.0.113.7 port 4{} ssh2", 5, 3000)
    assert replay_incidents(background(rng) + typos) == []


def test_sparse_log_stays_within_alert_budget(rng):
    weeks = 3
    events = generate_service_log(rng, 4 / 60, weeks * 7 * 1440)
    events += [
        (offset, "ERROR mail relay refused")
        for offset in generate_arrival_times(rng, 1 / 600, weeks * 10080)
    ]
    assert len(replay_incidents(events)) <= weeks


def test_access_log_alert_names_dominant_client(rng, cli, tmp_path):
    def make_request(offset, client, target, status):
        timestamp = f"15/Nov/2023:{format_timestamp(START + int(offset))[11:19]} +0000"
        return offset, f'{client} - - [{timestamp}] "GET {target} HTTP/1.1" {status} 512\n'

    log = [
        make_request(offset, f"10.0.0.{int(offset) % 50}", "/", 200)
        for offset in generate_arrival_times(rng, 30, END_MINUTE)
    ]
    for n in range(50):
        client = "203.0.113.7" if n >= 3 else "10.0.0.1"
        log.append(make_request(FAULT_MINUTE * 60 + n, client, f"/pay?card=4111{n}", 502))
    (tmp_path / "access.log").write_text("".join(line for _, line in sorted(log)))
    output = cli("replay", tmp_path / "access.log", "--json").stdout
    [alert] = [item for item in map(json.loads, output.splitlines()) if item["event"] == "opened"]
    assert "94% from 203.0.113.7" in alert["summary"]
    assert "GET /pay?*** HTTP/1.1" in alert["evidence"][0]
    assert "card=" not in output


def test_restart_during_burst_keeps_evidence_and_stores_no_secret(rng, tmp_path):
    line = "ERROR sync of ann@example.org failed: password=swordfish{} \x1b[2J/a?sid=opensesame"
    events = sorted(generate_service_log(rng) + repeat_message(line, 50, 50))
    harness, boundary = Harness(tmp_path), FAULT_MINUTE * 60 + 25
    harness.feed(format_log(event for event in events if event[0] < boundary))
    harness.restart()
    harness.feed(format_log(event for event in events if event[0] >= boundary))
    harness.finish().restart()
    [alert] = [alert for alert in harness.alerts if alert.event == "opened"]
    assert alert.evidence[0].endswith("sync of *** failed: password=*** /a?***")
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert b"password=***" in stored
    for secret in ("ann@", "swordfish", "opensesame"):
        assert secret not in repr(harness.alerts)
        assert secret.encode() not in stored


@pytest.mark.parametrize(
    ("metric", "baseline", "spread"), [("up", 1, 0), ("orders", 100, 5), ("lines", 100, 5)]
)
def test_table_metric_at_zero_is_not_reported_as_stopped_log(
    rng, cli, tmp_path, metric, baseline, spread
):
    values = [round(rng.gauss(baseline, spread)) for _ in range(FAULT_MINUTE)] + [0] * 30
    rows = [f"{START + 60 * minute},{value}\n" for minute, value in enumerate(values)]
    (tmp_path / "table.csv").write_text("".join([f"time,{metric}\n", *rows]))
    alert = json.loads(cli("replay", tmp_path / "table.csv", "--json").stdout.splitlines()[0])
    assert alert["summary"].startswith(f"{metric} is 0, usually ")
    assert [finding["kind"] for finding in alert["findings"]] == ["out_of_range"]
