import math
import random
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from isolarm.api import Alert, Cause, Level, Record, Records
from isolarm.api.findings import DominantValue, OutOfRange
from isolarm.engine.logs.metric_extractor import MetricExtractor
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.state import State
from support.logs import (
    NAMES,
    START,
    InMemoryStore,
    generate_arrival_times,
    generate_routine_message,
    generate_words,
)


def make_extractor(by=(), state=None, step=60.0, **settings):
    return MetricExtractor(MeasureSettings(**settings), by, step, state or State())


def aggregate_samples(*batches):
    """Aggregate by series and window: the sum of a count, the mean of a gauge, else the values."""
    grouped = defaultdict(list)
    for samples in batches:
        for index, number in enumerate(samples.series):
            cell = samples.catalog[number], samples.times[index]
            grouped[cell].append((samples.values[index], samples.weights[index]))
    results = {}
    for (series, time), pairs in grouped.items():
        total = sum(value * weight for value, weight in pairs)
        results[series.name, series.labels, time] = {
            "count": total,
            "gauge": round(total / sum(weight for _, weight in pairs), 9),
        }.get(series.kind, [value for value, _ in pairs])
    return results


def measure_window(lines, labels=(), **settings):
    samples = make_extractor(**settings).extract_samples(Records.of(lines), labels)
    return {
        (name, *dict(by).values()): value
        for (name, by, _), value in aggregate_samples(samples).items()
    }


def make_field_records(*rows):
    return [Record("request served", START, fields=row) for row in rows]


def make_alert(metric, value, expected, minute):
    return Alert(
        id="a",
        status="firing",
        severity="warning",
        source="app",
        labels={},
        started_at=datetime.fromtimestamp(START + minute * 60, UTC),
        detected_at=datetime.fromtimestamp(START + minute * 60 + 60, UTC),
        summary=f"{metric} is {value}",
        findings=[OutOfRange(metric=metric, value=value, expected=None)],
        causes=[Cause(metric, value, expected, 1.0)],
    )


def test_levels_statuses_and_error_share_are_counted():
    lines = [Record("a", START, Level.INFO, {"status": 200})] * 34
    lines += [Record("a", START, Level.ERROR)] * 2 + make_field_records({"status": 503}) * 4
    results = measure_window([*lines, Record("no time")])
    assert results["lines",] == 40
    assert (results["lines.info",], results["lines.error",], results["lines.warning",]) == (
        34,
        2,
        0,
    )
    assert (results["status.2xx",], results["status.4xx",], results["status.5xx",]) == (34, 0, 4)
    assert results["error_share",] == 0.15


def test_small_window_has_no_error_share():
    assert ("error_share",) not in measure_window([Record("a", START, Level.ERROR)] * 3)


def test_ids_ports_and_process_numbers_are_not_measured():
    unmeasured = ["id", "user_id", "orderId", "pid", "port", "src_port", "http.status_code", "pin"]
    row = dict.fromkeys([*unmeasured, "bytes", "valid", "queue.depth"], 7) | {"note": "text"}
    results = measure_window(make_field_records(row))
    assert {name for (name,), value in results.items() if value == [7]} == {
        "bytes",
        "valid",
        "queue.depth",
    }


def test_durations_with_units_are_milliseconds():
    rows = [{"took": text} for text in ("12ms", "1.5 s", "250µs", "7", "soon", "s")]
    assert measure_window(make_field_records(*rows))["took",] == [12, 1500, 0.25, 7]


def test_configured_counts_distinct_values_and_fields():
    lines = make_field_records(*({"user": name, "port": 1, "size": 2} for name in NAMES * 2))
    results = measure_window(
        [*lines, Record("card declined", START)],
        counts={"declined": "^card decl"},
        distinct=["user"],
        fields=["port"],
    )
    assert results["declined",] == 1
    assert len(set(results["user.distinct",])) == len(NAMES)
    assert ("port",) in results
    assert ("size",) not in results


def test_count_with_built_in_name_is_rejected():
    with pytest.raises(ValidationError, match="built-in metric"):
        MeasureSettings(counts={"lines": "x"})


def test_streams_split_by_fields_and_input_labels_masked():
    lines = make_field_records({"who": "a"}, {"who": "a"}, {"who": "ann@example.org"}, {})
    results = measure_window(lines, (("path", "x.log"), ("unit", "u")), by=("who", "path"))
    assert {key[1:]: value for key, value in results.items() if key[0] == "lines"} == {
        ("x.log", "a"): 2,
        ("x.log", "***"): 1,
        ("x.log",): 1,
    }


def test_each_limit_is_reported_by_name_and_every_line_is_counted():
    rng = random.Random(1)
    lines = [Record(generate_words(rng), START, 0, {"h": n, "a": 1, "b": 2}) for n in range(50)]
    extractor = make_extractor(("h",), max_templates=10, max_streams=5, max_fields=1)
    samples = extractor.extract_samples(Records.of(lines), ())
    assert samples.skipped == {"max_templates": 40, "max_streams": 45, "max_fields": 50}
    assert aggregate_samples(samples)["lines", (("h", "other"),), START] == 45
    extractor.remove_stream((("h", "0"),))
    extractor.remove_stream((("h", "1"),))
    assert not extractor.extract_samples(Records.of(lines[-1:]), ()).skipped["max_streams"]


def test_template_metrics_are_limited():
    rng = random.Random(2)
    messages = [generate_words(rng) for _ in range(200)]
    lines = [Record(message, START + 60 * minute) for minute in range(20) for message in messages]
    names = {
        series.name for series in make_extractor().extract_samples(Records.of(lines), ()).catalog
    }
    assert sum(name.startswith("template.") for name in names) == 32


def test_fractional_step_keeps_samples_in_their_window():
    times = [START + tenth / 10 + 0.05 for tenth in range(100)]
    samples = make_extractor(step=0.1).extract_samples(
        Records.of(Record("a", time) for time in times), ()
    )
    assert {math.floor(t / 0.1) for t in samples.times} == {math.floor(t / 0.1) for t in times}


@pytest.mark.parametrize("seed", range(4))
def test_batches_and_restarts_change_no_sample(seed):
    rng = random.Random(seed)

    def make_record(second):
        message = generate_routine_message(rng) if rng.random() < 0.97 else generate_words(rng)
        if 9000 < second < 9200:
            message = f"write to queue {rng.choice(NAMES)} failed"
        fields = {"host": rng.choice("aab"), f"size{rng.randrange(4)}": rng.random()}
        level = rng.choice([Level.INFO] * 99 + [Level.ERROR]) if seed % 2 else Level.UNKNOWN
        return Record(message, START + second + rng.uniform(-20, 0), level, fields)

    lines = [make_record(second) for second in generate_arrival_times(rng, 45, 180)]
    settings = {"by": ("host",), "max_templates": 40, "template_metrics": 3, "distinct": ["host"]}
    expected = aggregate_samples(make_extractor(**settings).extract_samples(Records.of(lines), ()))
    assert any(value for key, value in expected.items() if key[0] == "repeated_failures")

    store, batches = InMemoryStore(), []
    extractor = make_extractor(state=store.state, **settings)
    while lines:
        size = rng.choice([1, 7, 60, 400])
        batch, lines = lines[:size], lines[size:]
        batches.append(extractor.extract_samples(Records.of(batch), ()))
        extractor.release_windows(batch[-1].time - 60)
        if rng.random() < 0.3:
            extractor = make_extractor(state=store.restart(), **settings)
    assert aggregate_samples(*batches) == expected


def test_evidence_survives_a_restart_masked():
    store = InMemoryStore()
    format_line = "refused 203.0.113.7 with password=swordfish{}".format
    lines = [
        Record(format_line(n), START + n, Level.ERROR, {"token": "opensesame"}) for n in range(40)
    ]
    make_extractor(state=store.state).extract_samples(Records.of(lines[:20]), ())
    extractor = make_extractor(state=store.restart())
    extractor.extract_samples(Records.of(lines[20:]), ())
    alert = extractor.explain_alert(make_alert("lines.error", 40, (0, 1), minute=0))
    assert alert.evidence == ["refused 203.0.113.7 with password=***"]
    assert "100% about 203.0.113.7" in alert.summary
    store.restart()
    assert b"swordfish" not in store.dump_bytes()
    assert b"opensesame" not in store.dump_bytes()


def test_evidence_survives_batch_eviction():
    extractor = make_extractor()
    extractor.extract_samples(Records.of([Record("disk is on fire", START, Level.ERROR)] * 9), ())
    for _ in range(30):
        extractor.extract_samples(Records.of([Record("x " * 500_000, START + 1)]), ())
    alert = extractor.explain_alert(make_alert("lines.error", 9, (0, 1), minute=0))
    assert alert.evidence == ["disk is on fire"]


def test_p99_alert_quotes_slowest_lines_and_dominant_value():
    def make_request(second, took, path):
        return Record(f"served in {took}", START + second, 0, {"took": took, "path": path})

    lines = [make_request(second, 10, f"/{second % 5}") for second in range(120)]
    lines += [make_request(100, 900 + n, "/search") for n in range(8)]
    extractor = make_extractor()
    extractor.extract_samples(Records.of(lines), ())
    alert = extractor.explain_alert(make_alert("took.p99", 907, (5, 20), minute=1))
    assert alert.evidence == ["served in 907", "served in 906", "served in 905"]
    assert alert.summary == "took.p99 is 907; 100% with path /search"
    assert alert.findings[1] == DominantValue(1.0, "field", "path", "/search")


def test_masking_can_be_extended_or_disabled():
    extractor = make_extractor(mask_secrets=False, masks=[r"acct-\d+"])
    extractor.extract_samples(Records.of([Record("acct-7 token=abc\x07", START)]), ())
    assert extractor.explain_alert(make_alert("lines", 1, (0, 0), 0)).evidence == ["*** token=abc"]


@pytest.mark.parametrize("metric", ["up", "queue.p99", "orders{shop=a}"])
@pytest.mark.parametrize("value", [0, 50])
def test_alert_on_non_log_metric_in_log_stream_is_unchanged(metric, value):
    extractor = make_extractor()
    extractor.extract_samples(Records.of([Record("served order", START)] * 9), ())
    for minute in (0, 1):
        alert = make_alert(metric, value, (1, 2), minute)
        assert extractor.explain_alert(alert) == alert


def test_metric_name_with_sentence_punctuation_stays_whole():
    extractor = make_extractor(counts={"No. of denials": "denied"})
    extractor.extract_samples(Records.of([Record("access denied", START)] * 9), ())
    alert = extractor.explain_alert(make_alert("No. of denials", 9, (0, 1), minute=0))
    assert alert.summary == 'No. of denials is 9; 100% like "access denied"'


def explain_requests(causes, slow_from=math.inf, failing_from=math.inf):
    """Explain an alert on the second minute of requests, all from one client."""
    records = []
    for second in range(120):
        path = "/pay" if second >= failing_from else f"/{second % 5}"
        fields = {"client": "10.0.0.1", "path": path, "bytes": 157}
        fields["status"] = 502 if second >= failing_from else 200
        fields["took"] = "1.5s" if second >= slow_from else "20ms"
        records.append(Record(f"GET {path}", START + second, fields=fields))
    extractor = make_extractor()
    extractor.extract_samples(Records.of(records), ())
    alert = make_alert(causes[0].metric, causes[0].value, causes[0].expected, minute=1)
    return extractor.explain_alert(replace(alert, causes=causes))


SMALL_PAGES = Cause("bytes.p99", 157, (500, 600), 0.6)
FEW_LINES = Cause("lines", 60, (100, 120), 0.2)
SLOW_REQUESTS = Cause("took.p99", 1500, (15, 25), 0.1)


def test_errors_lead_and_constant_client_is_not_shown():
    errors = Cause("status.5xx", 30, (0, 0), 0.1)
    alert = explain_requests([SMALL_PAGES, FEW_LINES, SLOW_REQUESTS, errors], failing_from=90)
    assert [cause.metric for cause in alert.causes] == [
        "status.5xx",
        "took.p99",
        "lines",
        "bytes.p99",
    ]
    assert alert.summary == "30 of 60 requests failed with 502 in 1m; 100% with path /pay"


def test_latency_leads_with_its_unit_unless_errors_matter():
    one_error = Cause("status.5xx", 1, (0, 0), 0.1)
    alert = explain_requests([SMALL_PAGES, one_error, FEW_LINES, SLOW_REQUESTS], slow_from=90)
    assert alert.summary.startswith("took.p99 is 1,500 ms, usually 15 to 25 ms")
    assert alert.causes[0].unit == "ms"


def test_first_exception_names_its_type_frame_and_new_version():
    trace = 'Traceback (most recent call last):\n  File "/app.py", line 9, in price\n    pay()\n'
    fields = {"version": "1.5.0", "request": "x", "exc_info": trace * 20 + "KeyError: 'code'\n"}
    records = [
        Record("served", START + 10 * n, fields={"version": "1.4.2", "request": f"r{n}"})
        for n in range(1200)
    ]
    records.append(Record("crashed " * 80, START + 12_000, Level.ERROR, fields))
    extractor = make_extractor()
    extractor.extract_samples(Records.of(records), ())
    alert = extractor.explain_alert(make_alert("new_failures", 1, (0, 3), minute=200))
    exception = """KeyError: 'code' at File "/app.py", line 9, in price"""
    assert alert.summary == f"a failure not seen before: {exception}; 100% with version 1.5.0"
    assert alert.evidence[0].endswith(f"… | {exception}")
