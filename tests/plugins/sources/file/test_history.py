import bz2
import gzip
import lzma
import os
import random
import subprocess
import sys
import threading

import psutil
import pytest

from isolarm.api import InputError
from isolarm_plugins.sources.file import File


def read_history(*paths, **options):
    return File(File.Options(paths=paths, **options)).history()


def join_text(batches):
    return b"".join(batch.data.data for batch in batches).decode()


@pytest.mark.parametrize(
    "names",
    [
        ["app.log.10.gz", "app.log.2.gz", "app.log.1", "app.log"],
        ["syslog.3.xz", "syslog.2.bz2", "syslog.1"],
        ["app.log-20261231.gz", "app.log-20270101", "app.log"],
        ["app-2026-12-31.log.gz", "app-2027-01-01.log", "app-2027-01-02.log"],
        ["0.log.20270101-090000.gz", "0.log.20270101-100000", "0.log"],
    ],
)
def test_rotated_set_is_one_origin_in_any_order(tmp_path, names):
    compressors = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    paths = [tmp_path / name for name in names]
    for path in paths:
        path.write_bytes(compressors.get(path.suffix, bytes)(path.name.encode()))
    random.Random(1).shuffle(paths)
    batches = list(read_history(*paths, paths[0]))
    assert join_text(batches).split() == names
    assert len({batch.data.origin for batch in batches}) == 1
    assert [bool(batch.ended) for batch in batches] == [False] * (len(names) - 1) + [True]


def test_file_with_compressed_duplicate_is_read_once(tmp_path, log):
    log.write_text("once\n")
    (tmp_path / "app.log.gz").write_bytes(gzip.compress(b"once\n"))
    assert join_text(read_history(tmp_path)) == "once\n"


def test_numbered_names_are_not_rotated_set(tmp_path):
    for name in "10.0.0.1", "10.0.0.2", "node.1", "node.2":
        (tmp_path / name).write_text("a line\n")
    assert len({batch.data.origin for batch in read_history(tmp_path)}) == 4


def test_progress_rises_to_one_while_files_advance_together(tmp_path):
    (tmp_path / "a.log").write_text("a line of text\n" * 300_000)
    (tmp_path / "b.log").write_text("another\n" * 100_000)
    batches = list(read_history(tmp_path / "*.log"))
    progress = [batch.progress for batch in batches]
    assert progress == sorted(progress)
    assert progress[-1] == 1
    assert [len(batch.backlog) for batch in batches[-3:]] == [2, 1, 0]
    assert join_text(batches).count("\n") == 400_000


def test_archives_hold_no_descriptors(tmp_path):
    compressed = gzip.compress(b"a line of text\n" * 10_000)
    for number in range(30):
        (tmp_path / f"{number}x.log.gz").write_bytes(compressed)
    process, line_count = psutil.Process(), 0
    fd_count = process.num_fds()
    for batch in read_history(tmp_path):
        line_count += batch.data.data.count(b"\n")
        assert process.num_fds() < fd_count + 10
    assert line_count == 300_000


def test_glob_characters_in_existing_path_are_literal(tmp_path):
    path = tmp_path / "logs [1]" / "app [copy].log"
    path.parent.mkdir()
    path.write_text("found\n")
    assert (
        join_text(read_history(path)) == join_text(read_history(path.parent / "*.log")) == "found\n"
    )


def test_standard_input_may_be_compressed():
    script = (
        "from isolarm_plugins.sources.file import File\n"
        "for batch in File(File.Options(paths=['-'])).history(): print(batch.data)"
    )
    data = gzip.compress(b"piped\nlast")
    result = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert rb"data=b'piped\nlast\n', origin='standard input'" in result.stdout


def test_named_pipe_is_read_without_progress(tmp_path):
    pipe, text = tmp_path / "pipe", "through a pipe\n" * 100_000
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=[text]).start()
    batches = list(read_history(pipe))
    assert join_text(batches) == text
    assert batches[0].progress is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*app.log: No such file or directory"),
        (b"", "app.log is empty"),
        (b"\xef\xbb\xbf\r\n\r\n", "app.log is empty"),
        (gzip.compress(b""), "app.log is empty"),
        (random.Random(0).randbytes(5000), "app.log is not a text file"),
        (b"PK\3\4" + random.Random(0).randbytes(5000), "save a spreadsheet as CSV"),
        (b"\x1f\x8bnot gzip after all", "cannot read all of .*app.log"),
    ],
    ids=["missing", "empty", "blank", "compressed", "binary", "spreadsheet", "corrupt"],
)
def test_unusable_file_raises_single_line_error(log, content, message):
    if content is not None:
        log.write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        list(read_history(log))
    assert "\n" not in str(raised.value)


def test_truncated_archive_loses_only_its_end(tmp_path, log):
    text = "".join(f"line {number}\n" for number in range(5000))
    (tmp_path / "app.log.1.gz").write_bytes(gzip.compress(text.encode())[:-900])
    log.write_text("live\n")
    batches = []
    with pytest.raises(InputError, match=r"app.log.1.gz: the file is truncated"):
        batches.extend(read_history(tmp_path))
    assert text.startswith(join_text(batches).removesuffix("live\n"))
    assert join_text(batches).count("\n") > 4000
    assert join_text(batches).endswith("\nlive\n")


RUSSIAN = "Ошибка соединения с базой данных, повторная попытка через минуту\n"  # noqa: RUF001
JAPANESE = "データベースへの接続に失敗しました。しばらくしてから再試行します\n"


@pytest.mark.parametrize(
    ("text", "encoding", "ending"),
    [
        ("naïve line\n", "utf-8-sig", "\r\n"),
        ("naïve line\n", "utf-8", "\r"),
        ("naïve line\n", "utf-16", "\r\n"),
        ("a plain line\n", "utf-16-le", "\n"),
        ("a plain line\n", "utf-16-be", "\n"),
        ("naïve line\n", "utf-32", "\n"),
        ("Datum;Uhrzeit;Temperatur °C\n", "cp1252", "\r\n"),
        ("Größe der Datei überschritten, café à São Paulo\n", "cp1252", "\r\n"),
        (RUSSIAN, "cp1251", "\r\n"),
        (JAPANESE, "cp932", "\r\n"),
        (JAPANESE, "utf-16", "\r\n"),
    ],
)
@pytest.mark.parametrize("count", [3, 9000])
def test_encodings_and_line_endings(log, text, encoding, ending, count):
    log.write_bytes((text * count).replace("\n", ending).encode(encoding))
    assert set(join_text(read_history(log)).splitlines(keepends=True)) == {text}
    assert join_text(read_history(log, encoding=encoding)).count(text) == count
