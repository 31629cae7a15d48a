"""Runs the CLI and the daemon as subprocesses."""

import contextlib
import csv
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import yaml

from isolarm.state.scopes import State, decode
from isolarm.store.database import FILE_NAME, open_read_only

COMMAND = [sys.executable, "-m", "isolarm"]
TIMEOUT_SECONDS = 150  # A cold start compiles kernels, possibly under load.
UNPREPARED_KERNEL = "kernel not compiled in advance"


def run_cli(*arguments, code=0, env=None, **options):
    """Run `isolarm ARGUMENTS` in UTC, and assert the exit code unless `code` is None."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {"TZ": "UTC"} | (env or {}),
        timeout=2 * TIMEOUT_SECONDS,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert code is None or result.returncode == code, result.stderr
    return result


def wait_for(condition, description="the condition", timeout=TIMEOUT_SECONDS):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.03)
    return result


@contextlib.contextmanager
def repeat_in_background(action, pause):
    """Call `action` every `pause` seconds on a thread, while the block runs."""
    stop = threading.Event()

    def run_loop():
        while not stop.wait(pause):
            action()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(run_loop)
        try:
            yield
        finally:
            stop.set()
        future.result()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Daemon:
    """An `isolarm run` process in `directory`. The web server is off unless `config` enables it."""

    def __init__(self, directory, config, env=None, command=COMMAND, windows=True):
        directory.mkdir(exist_ok=True)
        self.directory = directory
        self.config_path = directory / "isolarm.yaml"
        self.windows_path = directory / "windows.csv"
        self.env = os.environ | (env or {})
        self.command = command
        self.options = ["--windows", self.windows_path] if windows else []
        self.process = None
        self.write_config(config)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def write_config(self, config):
        values = json.loads(json.dumps({"web": False, "timezone": "UTC"} | config, default=str))
        self.config_path.write_text(yaml.safe_dump(values))

    def start(self, wait=True):
        previous_count = len(self.read_events("ready"))
        arguments = ["run", "-c", self.config_path, *self.options]
        with (self.directory / "out").open("a") as out, (self.directory / "err").open("a") as err:
            self.process = subprocess.Popen(
                [*self.command, *arguments],
                stdout=out,
                stderr=err,
                env=self.env,
                cwd=self.directory,
            )
        if wait:
            self.wait_for(lambda: len(self.read_events("ready")) > previous_count, "readiness")
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.log

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            assert UNPREPARED_KERNEL not in self.log, self.log[self.log.find(UNPREPARED_KERNEL) :]

    def reload(self, config):
        """Write `config` and send SIGHUP. Return whether the daemon accepted it."""
        names = "config reloaded", "config refused"
        previous_count = len(self.read_events(*names))
        self.write_config(config)
        self.process.send_signal(signal.SIGHUP)
        new_events = self.wait_for(lambda: self.read_events(*names)[previous_count:])
        return new_events[0]["event"] == "config reloaded"

    def run_cli(self, *arguments, **options):
        return run_cli(*arguments, "-c", self.config_path, **options)

    def wait_for(self, condition, description="the condition", timeout=TIMEOUT_SECONDS):
        def check_condition():
            assert self.process.poll() is None, f"the daemon has exited:\n{self.log}"
            return condition()

        try:
            return wait_for(check_condition, description, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-4000:]}") from None

    @property
    def log(self):
        return self._read("err")

    @property
    def output(self):
        return self._read("out")

    def read_events(self, *names):
        entries = (
            json.loads(line) for line in self._read_complete_lines("err") if line.startswith("{")
        )
        return [entry for entry in entries if entry["event"] in names]

    def read_windows(self, metric=None):
        """Return the rows of the windows file, as dicts of time, stream, metric and value."""
        rows = csv.DictReader(self._read_complete_lines("windows.csv"))
        return [r | {"value": float(r["value"])} for r in rows if metric in (None, r["metric"])]

    def sum_metric(self, metric):
        return sum(row["value"] for row in self.read_windows(metric))

    def query(self, statement, *parameters):
        """Run SQL on the database in the default state_dir. Return [] if it does not exist."""
        path = self.directory / "state" / FILE_NAME
        try:
            with contextlib.closing(open_read_only(path)) as database:
                return database.execute(statement, parameters).fetchall()
        except sqlite3.OperationalError:
            return []

    def read_closed_until(self, source):
        """Return the end of the last window of `source` that is scored and committed."""
        scope = State().get_child("sources", source, "timeline").scope
        statement = (
            "SELECT value FROM state WHERE scope = ? AND key = 'until' ORDER BY id DESC LIMIT 1"
        )
        return next((decode(value) for (value,) in self.query(statement, scope)), 0)

    def _read_complete_lines(self, name):
        return self._read(name).split("\n")[:-1]

    def _read(self, name):
        path = self.directory / name
        return path.read_text(errors="replace") if path.exists() else ""
