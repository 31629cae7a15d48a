import random

import pytest

from isolarm.toolkit.textio import LineSplitter, TextFile


def split_lines_reference(text, limit):
    lines = [line.replace("\0", "").rstrip("\r").encode() for line in text.split("\n")]
    truncated = [line[:limit].decode(errors="ignore").rstrip("\r") for line in lines]
    return "\n".join(truncated).encode(), sum(len(line) > limit for line in lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("seed", range(20))
def test_lines_do_not_depend_on_chunk_boundaries(encoding, seed):
    rng = random.Random(seed)
    tokens = ["a", "word ", "é", "ਊ", "Ā", "😀", "\n", "\r\n", "\0", "x" * 50]
    text = "".join(rng.choices(tokens, k=200)) + "\n"
    data, splitter, lines, offset = (
        text.encode(encoding),
        LineSplitter(encoding, max_line=40),
        b"",
        0,
    )
    while offset < len(data):
        chunk = data[offset : offset + rng.choice([1, 2, 3, 7, 500])]
        offset += len(chunk)
        lines += splitter.feed(chunk)
        consumed = data[: offset - splitter.pending_bytes].decode(encoding)
        assert consumed.count("\n") == lines.count(b"\n")
        assert consumed[-1:] in ("", "\n")
    assert (lines, splitter.pop_dropped()["max_line_bytes"]) == split_lines_reference(text, 40)


def test_finish_returns_unterminated_line_once():
    splitter = LineSplitter()
    assert splitter.feed(b"10%\r20%\r\r\nlast") == b"10%\r20%\n"
    assert [splitter.finish(), splitter.finish()] == [b"last\n", b""]


@pytest.mark.parametrize("row_count", [1, 9000])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("column", ["Temperatur °C", "latency µs", "Größe", "año", "price €"])
def test_export_with_few_accents_is_decoded(tmp_path, column, encoding, row_count):
    text = f"time;{column}\n" + "02.01.2027 10:00;1,5\n" * row_count
    (path := tmp_path / "export.csv").write_bytes(text.encode(encoding))
    assert b"".join(TextFile(path)).decode() == text


def test_utf8_with_an_invalid_byte_stays_utf8(tmp_path):
    (path := tmp_path / "app.log").write_bytes("naïve café\n".encode() + b"bad \xff byte\n")
    assert b"".join(TextFile(path)).decode() == "naïve café\nbad \ufffd byte\n"
