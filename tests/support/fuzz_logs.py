"""Mutate valid lines, and check the parser invariants that hold for any input.

For a longer search, `pip install atheris`. Then, in tests/, with a cache for the checked kernels:

    export NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d)
    python -m support.fuzz_logs FORMAT -max_total_time=60
"""

import contextlib
import inspect
import sys
import tempfile
from pathlib import Path

from support import program_logs

PAYLOADS = [
    b'{"ts":1798880645.5,"level":"w","msg":"a \\"b\\" \\ud83d\\ude00","c":{"d":[1,{}],"e":null}}',
    b'ts=2027-01-02T10:00:00Z level=info msg="a \\"b\\"" took=12ms',
    b'h:80 ::1 - u [02/Jan/2027:10:00:00 +0000] "GET /a?b HTTP/1.1" 200 5 "-" "c" 0.1 rt="2"',
    b"2027-01-02 10:00:00,123 CET [core:error] [a[1]] b.C: done in 12 ms, d=1",
    b"E0102 3:04:05 PM 1 2 D a.go:1] b",
    b"01/02/27 10.00.00 +01:00|a|1798880645123 b",
    b'Traceback (most recent call last):\n  File "a"\nKeyError\npanic: a\ngoroutine 1:\nb()',
]
SEEDS = {
    **dict.fromkeys(("text", "logfmt", "access"), PAYLOADS),
    "json": [*PAYLOADS, b'{"time":"2027-01-02 10:00","host":"a","load":1.5}'],
    "prefixed": [b"web-1 | " + line for line in PAYLOADS],
    "w3c": [b"#Fields: date time cs-uri sc-status", b"2027-01-02 10:00:00 /a 200"],
    "otlp": [program_logs.LEVELS["opentelemetry"][0].encode(), *PAYLOADS],
    "syslog": [
        *(b"<14>Jan  2 10:00:00 h a[1]: " + line for line in PAYLOADS),
        b'<14>1 2027-01-02T10:00:00Z h a 1 - [b c="\\]"] \xef\xbb\xbfd',
    ],
    "cri": [
        b"2027-01-02T10:00:00Z stdout %c %b" % (tag, line) for line in PAYLOADS for tag in b"FP"
    ],
    "docker": [
        b'{"log":"%b\\n","stream":"stderr","time":"2027-01-02T10:00:00Z"}'
        % line.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
        for line in PAYLOADS
    ],
}


def mutate_seed_line(name, rng):
    line = bytearray(rng.choice(SEEDS[name]))
    for _ in range(rng.randrange(4)):
        offset = rng.randrange(len(line) + 1)
        other = rng.choice(SEEDS[name])
        start = rng.randrange(len(other))
        chunk = rng.choice([other[start : start + rng.randrange(9)], rng.randbytes(1)])
        line[offset : offset + rng.choice([0, 1, 5, 999])] = chunk
    return bytes(line)


def check_parser_invariants(name, data):
    """Assert that `data` parses with valid spans and does not affect the next line."""
    from isolarm.toolkit.timestamps import AmbiguousDatesError
    from support.parsing import parse_text

    with contextlib.suppress(AmbiguousDatesError):
        parse_text(name, data)
    if name in ("text", "logfmt", "access", "syslog"):
        valid_line = SEEDS[name][{"logfmt": 1, "access": 2}.get(name, 3)]
        assert parse_text(name, data + b"\n" + valid_line)[-1] == parse_text(name, valid_line)[0]


if __name__ == "__main__":
    import atheris

    name = sys.argv[1]
    check_parser_invariants(name, b"")
    # numba cannot compile instrumented code, so coverage excludes the kernels.
    for module in list(sys.modules.values()):
        if module.__name__.startswith(("isolarm.toolkit.timestamps", "isolarm_plugins")):
            for function in vars(module).values():
                if inspect.isfunction(function) and function.__module__ == module.__name__:
                    atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[name]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], corpus, *sys.argv[2:]], lambda data: check_parser_invariants(name, data)
        )
        atheris.Fuzz()
