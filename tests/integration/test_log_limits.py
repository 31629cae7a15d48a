"""Users' patterns, field limits and the masking of fields, through the daemon and `parse`."""

import json

import pytest

from support.daemon import find_free_port
from support.network import send_post

EXPONENTIAL = r"(?:a|aa)+(?:a|aa)+$"
SECRET = "plumpear17"


def start_listener(daemon, receiver, **options):
    port = find_free_port()
    source = {"type": "http", "listen": port, "step": 1, **options}
    return daemon({"state_dir": "state", "sources": {"app": source}, "sinks": receiver.sinks}), port


def read_drops(monitor):
    return json.loads(monitor.run_cli("status", "--json", code=None).stdout)["sources"][0][
        "dropped"
    ]


def test_slow_patterns_are_bounded_and_named(daemon, receiver):
    counts = {"timeouts": r"(\w+\s?)+ timed out", "slow": EXPONENTIAL}
    parser = {"type": "regex", "pattern": rf"^(?P<message>{EXPONENTIAL}|(?!a).*)"}
    measure = {"counts": counts, "masks": [EXPONENTIAL]}
    monitor, port = start_listener(daemon, receiver, measure=measure, format=parser)
    sentence = "the quick brown fox jumps over the lazy dog and runs far away."
    lines = [sentence, f"{sentence} then it timed out", "a" * 200 + "!", "request timed out"]
    assert send_post(port, "\n".join(lines)).status == 200
    monitor.wait_for(lambda: monitor.sum_metric("lines") == 4)
    assert monitor.sum_metric("timeouts") == 2
    options = "counts.slow", "masks.0", "format.pattern"
    assert set(read_drops(monitor)) == {f"max_pattern_time ({option})" for option in options}
    monitor.wait_for(lambda: "counts.slow" in json.dumps(receiver.get_alerts("isolarm")))


def test_ordinary_fields_are_measured_but_not_masked_ones(daemon, receiver, tmp_path):
    monitor, port = start_listener(daemon, receiver)
    record = {"level": "info", "msg": "done"} | {f"queue{n}_bytes": n for n in range(30)}
    assert send_post(port, f"{json.dumps(record)}\n" * 30).status == 200
    line = f"ERROR denied, Cookie: theme=dark; cart={SECRET}; balance=73519\n"
    assert send_post(port, line * 30).status == 200
    monitor.wait_for(lambda: monitor.sum_metric("lines") == 60)
    assert read_drops(monitor) == {}
    monitor.stop()
    medians = {row["metric"] for row in monitor.read_windows() if row["metric"].endswith(".p50")}
    assert medians == {f"queue{n}_bytes.p50" for n in range(30)}
    assert not [
        path for path in tmp_path.glob("state/*.db*") if SECRET.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "line",
    [
        f"INFO sent link /reset?lang=en&amp;ticket={SECRET} to the user",
        f"INFO Cookie: theme=dark; cart={SECRET}",
        json.dumps({"level": "info", "msg": "saved", "password": {"new": SECRET}}),
        f'up{{job="a",password="{SECRET}"}} 1',
    ],
)
def test_parse_masks_fields_by_their_context(cli, tmp_path, line):
    (tmp_path / "input").write_text(f"{line}\n" * 3)
    output = cli("parse", tmp_path / "input", "--json").stdout
    assert SECRET not in output
    assert "***" in json.loads(output.splitlines()[0])["fields"].values()
