"""The daemon's own delay and bad timestamps lose no line, and delay no later window."""

import socket
import time

from isolarm.state import decode
from support.daemon import Daemon, find_free_port, repeat_in_background
from support.engine import format_timestamp

STALLING_PARSER = """
    class Stalling(Parser):
        def parse(self, lines):
            time.sleep(7)
            return [Record("stalled")]
"""
LINE_SOURCE = """
    class Undeclared(Source):
        '''Yields one line at a time, and declares no backlog.'''

        def read(self, position):
            with open("busy-0.log") as file:
                while True:
                    line = file.readline()
                    time.sleep(0.01 if line else 0.1)
                    yield Batch([line] if line else [])
"""


class LogWriter:
    def __init__(self, *paths):
        self.paths, self.line_count = paths, 0
        for path in paths:
            path.touch()

    def write_lines(self, count=1, offset=0.0):
        for path in self.paths:
            with path.open("a") as file:
                file.write(f"{format_timestamp(time.time() + offset)} request served\n" * count)
        self.line_count += count


def sum_stream(daemon, stream, metric="lines"):
    return sum(row["value"] for row in daemon.read_windows(metric) if row["stream"] == stream)


def wait_until_closed(daemon, *sources):
    now = time.time()
    daemon.wait_for(lambda: min(map(daemon.read_closed_until, sources)) > now)


def test_stall_of_one_parser_loses_no_line_of_other_sources(tmp_path, plugin):
    plugin("stalling", STALLING_PARSER)
    plugin("undeclared", LINE_SOURCE)
    writer, port = LogWriter(*(tmp_path / f"busy-{i}.log" for i in range(2))), find_free_port()
    (tmp_path / "errors.log").touch()
    options = {"step": "1s", "format": "text"}
    sources = {
        "files": {"type": "file", "paths": ["busy-*.log"], **options},
        "undeclared": {"type": "undeclared", **options},
        "udp": {"type": "statsd", "listen": f"udp://127.0.0.1:{port}", "step": "1s"},
        "errors": {"type": "file", "paths": ["errors.log"], "format": "stalling"},
    }
    config = {"plugin_dirs": ["plugins"], "sources": sources}
    with Daemon(tmp_path, config) as daemon, socket.socket(type=socket.SOCK_DGRAM) as sender:

        def send_input():
            writer.write_lines()
            sender.sendto(b"hits:1|c", ("127.0.0.1", port))

        daemon.start()
        with repeat_in_background(send_input, 0.03):
            wait_until_closed(daemon, "files", "undeclared", "udp")
            (tmp_path / "errors.log").write_text("first error\n")
            daemon.wait_for(lambda: daemon.read_closed_until("errors"))
            wait_until_closed(daemon, "files", "undeclared", "udp")
        wait_until_closed(daemon, "files", "undeclared", "udp")
        assert sum_stream(daemon, "files") == 2 * writer.line_count
        assert sum_stream(daemon, "undeclared") == writer.line_count
        assert sum_stream(daemon, "udp", "hits") == writer.line_count
        for source in ("files", "undeclared"):
            scope = f"sources\x1f{source}\x1ftimeline\x1fclock\x1f"
            ((value,),) = daemon.query("SELECT value FROM state WHERE scope = ?", scope)
            assert max(decode(value)[2]) < 1, "the stall was stored as an out-of-order delay"


def test_stall_raises_no_alert_in_other_sources(tmp_path, plugin):
    """The stream has a trained model, and a limit that any window with missing lines breaks."""
    plugin("stalling", STALLING_PARSER)
    (tmp_path / "errors.log").touch()
    path, next_tenth = tmp_path / "busy.log", int(time.time() - 600) * 10

    def write_due_lines():
        nonlocal next_tenth
        due = range(next_tenth, int(time.time() * 10))
        with path.open("a") as file:
            file.writelines(
                f"{format_timestamp(tenth / 10 + 0.05)} request served\n" for tenth in due
            )
        next_tenth = due.stop

    detect = {"metrics": {"lines": {"limits": {"min": 10}}}}
    sources = {
        "busy": {"type": "file", "paths": [path], "step": "1s", "format": "text", "detect": detect},
        "errors": {"type": "file", "paths": ["errors.log"], "format": "stalling"},
    }
    write_due_lines()
    with (
        Daemon(tmp_path, {"plugin_dirs": ["plugins"], "sources": sources}) as daemon,
        repeat_in_background(write_due_lines, 0.05),
    ):
        daemon.start()
        wait_until_closed(daemon, "busy")
        (tmp_path / "errors.log").write_text("first error\n")
        daemon.wait_for(lambda: daemon.read_closed_until("errors"))
        wait_until_closed(daemon, "busy")
        daemon.stop()
    assert {row["value"] for row in daemon.read_windows("lines") if row["stream"] == "busy"} == {10}
    assert daemon.query("SELECT body FROM incidents") == []


def test_quiet_file_and_future_lines_make_no_line_late(tmp_path):
    busy, quiet = LogWriter(tmp_path / "a.log"), LogWriter(tmp_path / "b.log")
    sources = {"app": {"type": "file", "paths": ["*.log"], "step": "1s"}}
    with Daemon(tmp_path, {"sources": sources}) as daemon:
        daemon.start()
        busy.write_lines(40)
        wait_until_closed(daemon, "app")
        quiet.write_lines(10)
        with repeat_in_background(busy.write_lines, 1):
            wait_until_closed(daemon, "app")
        busy.write_lines(offset=3600)
        busy.write_lines(offset=3601)
        wait_until_closed(daemon, "app")
        daemon.stop()
        daemon.start()
        wait_until_closed(daemon, "app")
        busy.write_lines(300)
        wait_until_closed(daemon, "app")
        assert daemon.sum_metric("lines") == busy.line_count + quiet.line_count - 2
        assert daemon.read_closed_until("app") < time.time()
