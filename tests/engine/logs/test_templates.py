import random
import re

import pytest

from isolarm.api import Level, Record, Records
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.engine.logs.templates import TemplateMiner
from support.logs import NAMES, START, InMemoryStore, generate_words, make_records


def mine_batch(miner, batch):
    mined = miner.mine_templates(batch)
    return [mined.templates[row] for row in mined.rows]


def mine_template_texts(*messages):
    miner = TemplateMiner()
    return [
        miner.find_most_general(template).text
        for template in mine_batch(miner, make_records(*messages))
    ]


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("took <*>", ["took 5 ms", "took 1.5 s", "took 00:12"]),
        ("sent <*> to <*>", ["sent 12 bytes to a.example.org:443", "sent 3 KB to 10.0.0.1:80"]),
        ("open <*> now", ["open /etc/hosts now", "open C:\\Temp\\a now"]),
        ("link <*> up", ["link aa:bb:cc:dd:ee:ff up", "link 00:1b:44:11:3a:b7 up"]),
        ("due <*>", ["due Mon Jan 4 10:00:00 UTC 2027", "due Fri Dec 31 2027"]),
        ("login user=<*> tty=<*>", ["login user=ann tty=", "login user= tty=pts/0"]),
        ("job <*> done", ["job deadbeef done", "job 3f2a-9c1e done", "job \x1b[1m7\x1b[0m done"]),
        (
            "Invalid user <*> from <*>",
            [f"Invalid user {n} from 1.2.3.4" for n in ("al", "bo", "x9")],
        ),
        ("<*> left the room", [f"{name} left the room" for name in NAMES]),
        ("用户<*>登录", ["用户12登录", "用户345登录"]),
        ("", ["", " "]),
    ],
)
def test_values_become_wildcards(text, messages):
    assert set(mine_template_texts(*messages)) == {text}


def test_different_events_get_different_templates():
    messages = [f"the VM was {verb} today" for verb in ("started", "paused", "resumed", "stopped")]
    messages += [
        "GET /a",
        "POST /a",
        "order.created",
        "order.shipped",
        "link is up",
        "link is down",
    ]
    assert len(set(mine_template_texts(*messages))) == len(messages)


@pytest.mark.parametrize(
    ("layout", "failure"),
    [
        ("backup 19 {}", "FAILED"),
        ("nightly backup status={}", "failed"),
        ("nightly backup ended with {} today", "IOError"),
        ("nightly backup ended with {} today", "timeout."),
        ("nightly backup step-7-{}", "failed"),
    ],
)
def test_failure_word_never_becomes_wildcard(layout, failure):
    *routine, failed = mine_template_texts(*map(layout.format, [*NAMES, *NAMES, failure]))
    assert len(set(routine)) == 1
    assert failure.strip(".") in failed


@pytest.mark.parametrize(
    ("message", "level", "expected"),
    [
        ("backup 19 FAILED", Level.INFO, True),
        ("Out of memory: process 7", Level.UNKNOWN, True),
        ("caught NullPointerException", Level.UNKNOWN, True),
        ("ledger is out of balance", Level.ERROR, True),
        ("migration finished with 0 errors, failed=0", Level.UNKNOWN, False),
        ("read timeout set to 30s", Level.UNKNOWN, False),
        ("error reporting is on", Level.INFO, False),
        ("serving /static/error.html", Level.UNKNOWN, False),
    ],
)
def test_failure_classification(message, level, expected):
    [template] = mine_batch(TemplateMiner(), Records.of([Record(message, START, level)]))
    assert template.failure is expected


def test_established_template_keeps_lines_and_metric():
    miner = TemplateMiner()
    line = "session closed for user {}".format
    [before] = set(mine_batch(miner, make_records(*[line("root")] * 20)))
    *_, general, after = mine_batch(miner, make_records(*map(line, [*NAMES, "root"])))
    assert after.metric == before.metric
    assert re.fullmatch(r"template\.session_closed_for_user_root\.[0-9a-f]{6}", after.metric)
    assert miner.find_most_general(after) == general


def test_grouping_matches_reference():
    """If no two messages differ in one word, a template is a message without its values."""
    rng = random.Random(1)
    values = ["17", "0x1f", "a-9", "/a/b", "10.1.1.1:80", "[3, 4]", "2.5 ms", "b.example.org"]
    layouts = [re.sub(r" (?=[a-h])", " {} ", generate_words(rng)) for _ in range(60)]
    selected = rng.choices(layouts, k=2000)
    lines = [layout.format(*rng.choices(values, k=8)) for layout in selected]
    results = [template.id for template in mine_batch(TemplateMiner(), make_records(*lines))]
    assert len(set(zip(selected, results, strict=True))) == len(set(results)) == len(layouts)


def test_arbitrary_bytes_are_mined():
    rng = random.Random(2)
    chunks = [*"= .:/\\\"'[]\x1b\x00é-_7", "..", "ab", "failed", "KB", "x" * 400]
    lines = ["".join(rng.choices(chunks, k=rng.randrange(90))) for _ in range(1500)]
    miner = TemplateMiner()
    first = mine_batch(miner, make_records(*lines))
    assert all(template.text.isprintable() for template in first)
    template_count = len(miner)
    mine_batch(miner, make_records(*lines))
    assert len(miner) <= template_count


def test_full_table_reserves_capacity_for_failures_and_recovers():
    rng = random.Random(3)
    miner = TemplateMiner(MeasureSettings(max_templates=100))
    results = mine_batch(
        miner, make_records(*(generate_words(rng) for _ in range(1000)), "disk write failed")
    )
    assert len(miner) == 101
    assert sum("no room" in template.text for template in results) == 900
    assert results[-1].text == "disk write failed"
    [later] = mine_batch(miner, Records.of([Record("all is well again", START + 7200)]))
    assert later.text == "all is well again"
    assert len(miner) <= 100


def test_templates_are_restored_without_secrets():
    store = InMemoryStore()
    lines = [
        "connect with password: swordfish now",
        "mail ann@example.org",
        "GET /a?sid=opensesame",
    ]
    before = mine_batch(TemplateMiner(state=store.state), make_records(*lines))
    miner = TemplateMiner(state=store.restart())
    assert mine_batch(miner, make_records(*lines, "connect with password: other now")) == [
        *before,
        before[0],
    ]
    assert not re.search(rb"swordfish|ann@|opensesame", store.dump_bytes())


def test_fingerprint_cache_matches_tokenization():
    rng = random.Random(0)
    parts = ["7", "4096", "9" * 70, "x" * 60, "\0", " ", " ", "=", "up", "failed", "ms", "."]
    messages = ["".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(4000)]
    miner, uncached = TemplateMiner(), TemplateMiner()
    expected = []
    for message in messages:
        uncached._cache[:] = 0
        expected += mine_batch(uncached, make_records(message))
    assert mine_batch(miner, make_records(*messages)) == expected
