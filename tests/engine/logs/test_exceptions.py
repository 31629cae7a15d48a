"""Stack traces of several runtimes, inline and in a field, in templates and in evidence."""

import random
import re

import pytest

from isolarm.api import Level, Record, Records
from isolarm.engine.logs import exceptions
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.engine.logs.templates import TemplateMiner
from support.logs import START

PYTHON_TRACE = """Traceback (most recent call last):
  File "/srv/app.py", line 30, in serve
    price({})
  File "/srv/app.py", line 9, in price
    return cart['code']
           ~~~~^^^^^^^^
KeyError: 'code'"""
TRACES = {
    "python": (PYTHON_TRACE, "KeyError", "'code'", 'File "/srv/app.py", line 9, in price'),
    "python chain": (
        f"{PYTHON_TRACE}\n\nDuring handling of the above exception, another exception occurred:\n\n"
        'Traceback (most recent call last):\n  File "/srv/a.py", line 2, in run\n    raise\n'
        "shop.errors.BadCart: no code\nsee the manual\n",
        "shop.errors.BadCart",
        "no code",
        'File "/srv/a.py", line 2, in run',
    ),
    "java": (
        "java.lang.IllegalStateException: save failed\n\tat com.shop.Cart.save(Cart.java:41)\n"
        "Caused by: java.sql.SQLException: pool is closed\n\tat com.db.Pool.get(Pool.java:7)\n"
        "\tat com.db.Dao.run(Dao.java:9)\n\t... 12 more",
        "java.sql.SQLException",
        "pool is closed",
        "com.db.Pool.get(Pool.java:7)",
    ),
    "node": (
        "TypeError: cart is not iterable\n    at total (/app/cart.js:3:9)\n    at /app/x.js:1:1",
        "TypeError",
        "cart is not iterable",
        "total (/app/cart.js:3:9)",
    ),
    "dotnet": (
        "System.FormatException: Bad input.\n   at Shop.Cart.Parse() in /src/Cart.cs:line 4",
        "System.FormatException",
        "Bad input.",
        "Shop.Cart.Parse() in /src/Cart.cs:line 4",
    ),
    "go": (
        "panic: nil map\n[signal SIGSEGV]\n\ngoroutine 1 [running]:\nmain.addItem(0x0)\n"
        "\t/src/cart.go:12 +0x1d\nmain.main()\n\t/src/main.go:5 +0x2",
        "panic",
        "nil map",
        "main.addItem(0x0)",
    ),
    "rails": (
        "NoMethodError (undefined method total):\n\napp/cart.rb:4:in `sum'\napp/x.rb:1:in `run'",
        "NoMethodError",
        "undefined method total",
        "app/cart.rb:4:in `sum'",
    ),
    "php": (
        "PDOException: server has gone away\nStack trace:\n#0 /app/Db.php(8): query()\n#1 {main}",
        "PDOException",
        "server has gone away",
        "/app/Db.php(8): query()",
    ),
}


def make_record(trace, is_inline=True):
    if is_inline:
        return Record(f"request aborted\n{trace}", START, Level.ERROR)
    return Record("request aborted", START, Level.ERROR, {"route": "/pay", "stack": trace})


def read_exceptions(*records):
    batch = Records.of(records)
    return {
        int(index): exceptions.read_exception(batch.data, bounds, MeasureSettings())
        for index, bounds in zip(*exceptions.locate_exceptions(batch), strict=True)
    }


def mine_texts(*records):
    mined = TemplateMiner().mine_templates(Records.of(records))
    return [mined.templates[row].text for row in mined.rows]


@pytest.mark.parametrize("is_inline", [True, False])
@pytest.mark.parametrize("runtime", TRACES)
def test_exception_is_found_and_is_in_the_template(runtime, is_inline):
    trace, *expected = TRACES[runtime]
    record = make_record(trace, is_inline)
    exception = read_exceptions(Record("started", START), record)[1]
    assert [exception.type, exception.message, exception.frame] == expected
    [template] = mine_texts(record)
    assert template.startswith("request aborted | ")
    assert exception.message in template


def test_templates_differ_by_exception_and_frame_but_not_by_line_number():
    changes = [("line 9", "line 120"), ("KeyError", "TypeError"), ("in price", "in refund")]
    traces = [PYTHON_TRACE, *(PYTHON_TRACE.replace(*change) for change in changes)]
    texts = mine_texts(*map(make_record, traces))
    assert texts[0] == "request aborted | KeyError: 'code' | File \"<*>\", line <*>, in price"
    assert texts[1] == texts[0]
    assert len(set(texts)) == 3


def test_multi_line_text_without_frames_has_no_exception():
    query = "slow query\nSELECT a\n  from orders\n  at most once\n# Time: 5"
    assert read_exceptions(Record(query, START, Level.ERROR)) == {}


def test_secret_in_exception_is_masked():
    record = make_record(PYTHON_TRACE.replace("'code'", "password=swordfish"))
    assert "swordfish" not in repr([read_exceptions(record), mine_texts(record)])


def find_python_exception(text):
    """The plain reference: the last unindented line that follows a frame, and that frame."""
    frame = result = None
    for line in text.split("\n"):
        if re.match(r'[ \t]+File "', line):
            frame = line.lstrip(" \t")
        elif frame and line[:1].strip(" \t"):
            result, frame = (line, frame), None
    return result


def test_kernel_matches_reference_on_shuffled_python_traces():
    rng, lines = random.Random(0), [*PYTHON_TRACE.split("\n"), "", " ", "é" * 40]
    texts = ["\n".join(rng.choices(lines, k=rng.randrange(1, 9))) for _ in range(500)]
    records = Records.of(Record(text, START, Level.ERROR) for text in texts)
    results = dict.fromkeys(range(len(texts)))
    for index, row in zip(*exceptions.locate_exceptions(records), strict=True):
        results[index] = tuple(records.data[a:b].decode() for a, b in row.reshape(2, 2))
    assert list(results.values()) == list(map(find_python_exception, texts))


def test_truncated_traces_are_mined_within_their_records():
    prefixes = [trace[:end] for trace, *_ in TRACES.values() for end in range(len(trace))]
    records = Records.of(map(make_record, prefixes))
    indices, bounds = exceptions.locate_exceptions(records)
    assert (bounds >= records.lines[indices, :1]).all()
    assert (bounds <= records.lines[indices, 1:]).all()
    assert (bounds[:, ::2] <= bounds[:, 1::2]).all()
    assert len(TemplateMiner().mine_templates(records).rows) == len(prefixes)
