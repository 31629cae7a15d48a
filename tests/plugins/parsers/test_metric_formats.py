import math
import random
from collections import Counter

import pytest

from isolarm.api import Lines, Series
from isolarm.registry import get_default_registry
from isolarm.state import decode, encode
from isolarm_plugins.parsers import _metrics
from support.network import list_sample_rows, make_parser

INF = math.inf
EXAMPLES = {
    "statsd": "hits:1|c|@0.5|#env:prod\nload:5|g\nload:+2|g\ntook:1:2|ms\nusers:ann|s\nload:-1|g\n",
    "graphite": "web.hits 3 1700000000\ndisk;host=a;dev=sda 0.5 1700000010\nweb.hits 4 -1\n",
    "influx": 'cpu,host=a idle=9.5,up=t 1700000000000000000\nm\\ x,a=b n=1i,s="x, y" 1700000001\n',
    "opentsdb": "put web.hits 1700000000 -1\nput disk 1700000010000 0.5 host=a dev=sda\n",
    "prometheus": """\
# TYPE took histogram
took_bucket{path="/",le="0.1"} 2
took_bucket{path="/",le="1"} 5
took_bucket{path="/",le="+Inf"} 6
took_sum{path="/"} 3.5
took_count{path="/"} 6
# TYPE hits counter
hits_total{code="200"} 7 1700000000000
""",
}
OPENMETRICS = """\
# TYPE rpc summary
rpc{quantile="0.5"} 4
rpc{quantile="0.999"} 9
rpc_count 12
rpc_created 1700000000
# TYPE build info
build_info{version="1"} 1
# TYPE thread_count gauge
thread_count 8 1700000000.5
jobs_total { a = "x \\"} \\\\ \\n" , } 3 # {trace_id="1"} 1.0
{"a.b","c.d"="e"} +Inf
# EOF
"""


def parse_samples(name, text, **options):
    return make_parser(name, **options).parse(Lines(text.encode()))


def parse_batches(name, batches):
    """Parse each of `batches` with a new parser, restored from the previous one."""
    actual, skipped, saved = [], Counter(), None
    for batch in [*batches, None]:
        parser = make_parser(name)
        if saved is not None:
            parser.restore(decode(encode(saved)))
        if (samples := parser.flush() if batch is None else parser.parse(Lines(batch))) is not None:
            actual += map(repr, list_sample_rows(samples))
            skipped.update(samples.skipped)
        saved = parser.save()
    return actual, skipped


def test_statsd_rates_scale_counts_and_the_number_of_timings():
    samples = parse_samples("statsd", "a:3|c|@0.1\na:-2|c\nb:7|g|@0.1\nc:20|ms|@0.25\n")
    assert [(series.kind, value) for series, _, value in list_sample_rows(samples)] == [
        ("count", 30),
        ("count", -2),
        ("gauge", 7),
        ("timer", 20),
    ]
    assert samples.weights.tolist() == [1, 1, 1, 4]
    assert len(samples.catalog) == 3


def test_statsd_sign_changes_a_gauge():
    text = "a:10|g\na:+5|g\nb:-1|g\na:-3|g|@0.5\na:2|g\n"
    assert parse_samples("statsd", text).values.tolist() == [10, 15, -1, 12, 2]
    assert parse_samples("statsd", text, gauge_changes=False).values.tolist() == [10, 5, -1, -3, 2]


def test_statsd_zero_then_change_sets_negative_gauge():
    assert parse_samples("statsd", "a:0|g\na:-4|g\nb:0|g\na:-1|g\n").values.tolist() == [-4, 0, -5]


def test_statsd_gauge_survives_restart():
    actual, _ = parse_batches("statsd", [b"a:10|g|#x:y\na:+5|g|#x:y\n", b"a:+1|g|#x:y\n"])
    assert actual[-1].endswith("16.0)")


def test_dogstatsd_sections():
    text = "a:1:2|d|#z:1,url:http://x,bare|c:abc|new\nb:1|c|T1700000000\nb:1|c\nc,k=v:1|h\n"
    labels = (("bare", "true"), ("url", "http://x"), ("z", "1"))
    samples = make_parser("statsd").parse(Lines(text.encode(), written=1700000500))
    assert list_sample_rows(samples) == [
        (Series("a", labels, "timer"), 1700000500, 1),
        (Series("a", labels, "timer"), 1700000500, 2),
        (Series("b", (), "count"), 1700000000, 1),
        (Series("b", (), "count"), 1700000500, 1),
        (Series("c", (("k", "v"),), "timer"), 1700000500, 1),
    ]


def test_statsd_set_members_are_texts():
    first, second, again = parse_samples("statsd", "u:::1|s\nu:::2|s\nu:::1|s\n").values
    assert first == again != second


def test_statsd_events_have_own_drop_reason():
    samples = parse_samples("statsd", "_e{1,1}:a|b\n_sc|db|0\n_scan:1|c\n")
    assert (len(samples), samples.skipped) == (1, {"event": 2})


def test_graphite():
    text = "a.b 1.5 1700000000.5\n d;z=1;a=x=y\t2 -1 \n\nc nan 1700000000\nms 1 1700000000000\n"
    first, second, missing, milliseconds = list_sample_rows(parse_samples("graphite", text))
    assert first == (Series("a.b"), 1700000000.5, 1.5)
    assert second == (Series("d", (("a", "x=y"), ("z", "1"))), None, 2)
    assert math.isnan(missing[2])
    assert milliseconds[1] == 1700000000


def test_influx():
    text = (
        "# comment\n"
        'my\\ cpu,ho\\=st=a\\,b,c=d value=1e3,n=-2i,s="a \\" b=1,",u=3u,ok=T 1700000000000000000\n'
        "mem free\\ kb=5\n"
        'note text="only"\n'
    )
    samples = parse_samples("influx", text)
    labels = (("c", "d"), ("ho=st", "a,b"))
    assert list_sample_rows(samples) == [
        (Series("my cpu", labels), 1700000000, 1000),
        (Series("my cpu.n", labels), 1700000000, -2),
        (Series("my cpu.u", labels), 1700000000, 3),
        (Series("my cpu.ok", labels), 1700000000, 1),
        (Series("mem.free kb"), None, 5),
    ]
    assert samples.skipped == {"no_number": 1}


@pytest.mark.parametrize("zeros", [0, 3, 6, 9])
def test_influx_precision_is_inferred(zeros):
    assert parse_samples("influx", f"m v=1 1700000000{'0' * zeros}\n").times.tolist() == [
        1700000000
    ]


def test_prometheus_histogram_buckets_are_separated_in_any_order():
    lines = EXAMPLES["prometheus"].splitlines(keepends=True)
    lines[1:4] = lines[3:0:-1]
    actual = list_sample_rows(parse_samples("prometheus", "".join(lines * 2)))
    assert [(series.name, series.bucket, value) for series, _, value in actual] == 2 * [
        ("took", (1, INF), 1),
        ("took", (0.1, 1), 3),
        ("took", (-INF, 0.1), 2),
        ("hits_total", None, 7),
    ]
    assert {series.kind for series, _, _ in actual} == {"counter"}
    assert actual[0][0].labels == (("path", "/"),)


def test_openmetrics():
    samples = parse_samples("prometheus", OPENMETRICS)
    assert list_sample_rows(samples)[:-1] == [
        (Series("rpc.p50"), None, 4),
        (Series("rpc.p99.9"), None, 9),
        (Series("rpc.count", (), "counter"), None, 12),
        (Series("thread_count"), 1700000000.5, 8),
        (Series("jobs_total", (("a", 'x "} \\ \n'),), "counter"), None, 3),
    ]
    assert samples.catalog[-1] == Series("a.b", (("c.d", "e"),))
    assert not samples.skipped


BAD_LINES = {
    "statsd": ["a", "a:1", "a:|c", ":1|c", "a:x|c", "a:1|q", "a:1|c|@0", "a:1|c|@x", "a:1e999|g"],
    "opentsdb": ["put a", "put a x 1", "put a 1 x", "put a 1 2 b"],
    "graphite": ["a", "a x 1", "a 1 x", "a 1 2 3", "a;b 1 2", ";a=b 1 2"],
    "influx": ["a", "a b", "a b=", "a b=1,", "a,t b=1", 'a b="x', "a b=1 x", "a =1", "a b=1x"],
    "prometheus": ["a", "a x", "a{b} 1", 'a{b="c" 1', "a 1 x", "a 1 2 3", "{} 1", "a{b=c} 1"],
}


@pytest.mark.parametrize(("name", "bad"), [(n, b) for n in BAD_LINES for b in BAD_LINES[n]])
def test_malformed_line_does_not_affect_others(name, bad):
    samples = parse_samples(name, EXAMPLES[name] + bad + "\n" + EXAMPLES[name])
    assert list_sample_rows(samples) == list_sample_rows(parse_samples(name, EXAMPLES[name] * 2))
    assert samples.skipped == {"malformed": 1}


def test_bare_bucket_suffix_is_a_metric_name():
    assert parse_samples("prometheus", '_bucket{le="1"} 1\n# EOF\n').catalog[0].name == "_bucket"


def test_overlong_series_is_counted_as_max_series_bytes():
    assert parse_samples("statsd", "a" * 5000 + ":1|c\n").skipped == {"max_series_bytes": 1}


def test_cache_eviction_does_not_change_samples(monkeypatch):
    monkeypatch.setattr(_metrics, "MAX_CACHED_BYTES", 500)
    text = "".join(f"m{number % 50} {number} -1\n" for number in range(200))
    assert list_sample_rows(parse_samples("graphite", text)) == [
        (Series(f"m{n % 50}"), None, n) for n in range(200)
    ]


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_format_is_recognised(name):
    lines = Lines(EXAMPLES[name].encode())
    confidence = {
        p: get_default_registry().load("parser", p).sniff(lines)
        for p in get_default_registry().list_plugins("parser")
    }
    assert max(confidence, key=confidence.get) == name


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("line", ["retry attempt=3", "took 12", "a,b,c", "GET /x 200", "x:y|z"])
def test_sniff_rejects_log_lines(name, line):
    assert get_default_registry().load("parser", name).sniff(Lines(f"{line}\n".encode() * 5)) < 0.5


@pytest.mark.parametrize("name", EXAMPLES)
def test_samples_are_independent_of_restarts(name):
    data = EXAMPLES[name].replace("load:5|g", "load:+5|g").encode()
    assert parse_batches(name, data.splitlines(keepends=True)) == parse_batches(name, [data])


@pytest.mark.parametrize("name", EXAMPLES)
def test_mutated_input_is_independent_of_batches(name):
    rng = random.Random(name)
    for _ in range(150):
        data = bytearray(EXAMPLES[name].encode())
        for _ in range(rng.randrange(4)):
            data[rng.randrange(len(data) - 1)] = rng.choice(b'\n "\\{},=:|#@;-e9')
        lines = bytes(data).splitlines(keepends=True)
        parser = make_parser(name)
        per_line = [parser.parse(Lines(line)) for line in lines] + [parser.flush()]
        unbatched, skipped = parse_batches(name, [bytes(data)])
        assert [
            repr(row) for samples in per_line if samples for row in list_sample_rows(samples)
        ] == unbatched
        assert sum((Counter(s.skipped) for s in per_line if s is not None), Counter()) == skipped


def test_statsd_matches_reference():
    rng = random.Random(1)
    lines, expected, gauges = [], [], Counter()
    for _ in range(2000):
        name, code = f"m{rng.randrange(30)}", rng.choice(["c", "g", "ms"])
        rate, host = rng.choice([1, 0.5]), rng.choice("ab")
        text = rng.choice(["", "+", "-"]) + repr(round(rng.random(), rng.randrange(18)))
        lines.append(f"{name}:{text}|{code}|@{rate}|#host:{host}\n")
        value = float(text) / (rate if code == "c" else 1)
        if code == "g":
            if text[0] in "+-":
                value += gauges[name, host]
            gauges[name, host] = value
        kind = {"c": "count", "g": "gauge", "ms": "timer"}[code]
        expected.append((Series(name, (("host", host),), kind), None, value))
    assert list_sample_rows(parse_samples("statsd", "".join(lines))) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("influx", "net,host=a bytes_recv=9i\nshop orders=2\nmem swap_total=8i\n"),
        ("graphite", "web1.eth0.net.bytes_recv 9\nshop.orders 2\nmem.swap_total 8\n"),
    ],
)
def test_counters_are_selected_by_name_or_option(name, text):
    samples = make_parser(name, counters=["shop.*"]).parse(Lines(text.encode()))
    assert [series.kind for series, _, _ in list_sample_rows(samples)] == [
        "counter",
        "counter",
        "gauge",
    ]


def test_prometheus_saves_no_buffered_line_with_secret():
    parser, public_line = make_parser("prometheus"), b'took_bucket{db="a",le="1"} 2\n'
    parser.parse(Lines(public_line + b'took_bucket{db="redis://:plumpear17@a",le="1"} 2\n'))
    assert parser.save().pending == public_line
