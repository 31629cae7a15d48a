"""A batch that raises in the engine has no effect, and loses only its bad records."""

import http.client
import time

from support.daemon import Daemon, find_free_port
from support.engine import format_timestamp

FAULTY_ENGINE = """
    from isolarm.engine.windowing.timeline import Timeline

    original_add = Timeline.add

    def add_then_fail(self, batch, *arguments):
        yield from original_add(self, batch, *arguments)
        records = batch.parsed
        lines = [records.data[start:end] for start, end in records.lines]
        if os.path.exists("fault") or any(b"poison" in line for line in lines):
            raise ZeroDivisionError("injected")

    Timeline.add = add_then_fail

    class Unused(Parser):
        def parse(self, lines):
            return []
"""


def create_daemon(directory, plugin, **source):
    plugin("unused", FAULTY_ENGINE)
    sources = {
        "app": {"step": "1s", "format": "text", **source},
        "loads_plugin": {"type": "file", "paths": ["none.log"], "format": "unused"},
    }
    (directory / "none.log").touch()
    config = {"plugin_dirs": ["plugins"], "sources": sources, "sinks": {"out": "console"}}
    return Daemon(directory, config)


def append_lines(path, messages):
    with path.open("a") as file:
        file.write("".join(f"{format_timestamp(time.time())} {message}\n" for message in messages))


def wait_until_closed(daemon):
    now = time.time()
    daemon.wait_for(lambda: daemon.read_closed_until("app") > now)


def test_file_loses_only_bad_lines_and_nothing_in_temporary_failure(tmp_path, plugin):
    path = tmp_path / "app.log"
    append_lines(path, ["served"] * 5)
    with create_daemon(tmp_path, plugin, type="file", paths=[path]) as daemon:
        daemon.start()
        wait_until_closed(daemon)
        append_lines(path, ["poison" if index in (17, 80) else "served" for index in range(100)])
        wait_until_closed(daemon)
        assert daemon.sum_metric("lines") == 103
        daemon.wait_for(lambda: "could not be processed: ZeroDivisionError" in daemon.output)

        (tmp_path / "fault").touch()
        append_lines(path, ["served"] * 200)
        time.sleep(3)  # Several transactions pass while the batch is being retried.
        daemon.kill()
        (tmp_path / "fault").unlink()
        daemon.start()
        wait_until_closed(daemon)
        assert daemon.sum_metric("lines") == 303


def test_http_request_is_acknowledged_only_with_its_effects(tmp_path, plugin):
    port = find_free_port()

    def post_lines():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/", b"served\n" * 3)
        with connection.getresponse() as response:
            connection.close()
            return response.status

    with create_daemon(tmp_path, plugin, type="http", listen=f"127.0.0.1:{port}") as daemon:
        daemon.start()
        assert post_lines() < 300
        (tmp_path / "fault").touch()
        assert post_lines() == 503
        (tmp_path / "fault").unlink()
        assert post_lines() < 300
        wait_until_closed(daemon)
        assert daemon.sum_metric("lines") == 6
