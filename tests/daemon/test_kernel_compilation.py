"""A cold daemon. `Daemon.kill` also fails any test whose daemon called an unprepared kernel."""

import ast
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.daemon import wait_for
from support.page import WebClient

ROOT = Path(__file__).parents[2]

# The import blocks in the compiling process until the test creates the file `proceed`.
_KERNEL_MODULE = """
import os, sys, time
from isolarm.util.jit import kernel

while sys.argv == ["-c"] and not os.path.exists("proceed"):
    open("blocked", "w").close()
    time.sleep(0.05)

@kernel
def triple_value(value: float) -> float:
    return 3 * value
"""
_SOURCE = """
from gated_kernel import triple_value

class Tripled(Source):
    yields_lines = False

    def read(self, position):
        while True:
            yield Batch([Sample("level", triple_value(2))])
            time.sleep(0.1)
"""
_SOURCES = {"tripled": {"type": "tripled", "step": "0.5s"}}


@pytest.fixture
def create_daemon(daemon, plugin, tmp_path):
    """Return a factory of daemons for which the kernel of the source `tripled` is not cached."""
    (tmp_path / "gated_kernel.py").write_text(_KERNEL_MODULE)
    base = {"plugin_dirs": plugin("tripled", _SOURCE)}

    def create_instance(config, env=None):
        env = {"PYTHONPATH": str(tmp_path)} | (env or {})
        return daemon(base | config, env=env, start=False)

    return create_instance


def test_page_and_status_answer_while_kernels_compile(create_daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(150)
        config = {"sources": _SOURCES, "web": {"listen": 0}}
        instance = create_daemon(config, {"NOTIFY_SOCKET": str(tmp_path / "notify")})
        instance.start(wait=False)
        status, extension = systemd.recv(999).split(b"\n")
        assert status.startswith(b"STATUS=Compiling kernels: 0 of ")
        assert extension == b"EXTEND_TIMEOUT_USEC=120000000"
    instance.wait_for((tmp_path / "blocked").exists)
    assert WebClient(instance).request("/").status == 200
    assert "tripled" in instance.run_cli("status").stdout
    assert instance.read_events("compiling kernels")
    assert not instance.read_events("ready")

    (tmp_path / "proceed").touch()
    assert instance.wait_for(instance.read_windows)[0]["value"] == 6
    instance.stop()
    instance.start()
    assert len(instance.read_events("kernels compiled")) == 1
    instance.stop()

    (entry,) = tmp_path.glob("__pycache__/*.kernel")
    entry.write_bytes(b"")
    instance.start()
    assert instance.read_events("kernels compiled")[1]["count"] == 1


def test_stop_during_compilation_leaves_no_process(create_daemon, tmp_path):
    instance = create_daemon({"sources": _SOURCES}).start(wait=False)
    instance.wait_for((tmp_path / "blocked").exists)
    children = psutil.Process(instance.process.pid).children()
    instance.stop()
    assert children
    wait_for(lambda: not any(child.is_running() for child in children))


def test_old_sources_run_while_reload_compiles(daemon, plugin, tmp_path):
    (tmp_path / "gated_kernel.py").write_text(_KERNEL_MODULE)
    host = {"host": {"type": "host", "step": "0.5s"}}
    instance = daemon({"sources": host}, env={"PYTHONPATH": str(tmp_path)})
    instance.write_config({"plugin_dirs": plugin("tripled", _SOURCE), "sources": host | _SOURCES})
    instance.process.send_signal(signal.SIGHUP)
    instance.wait_for((tmp_path / "blocked").exists)
    row_count = len(instance.read_windows())
    instance.wait_for(lambda: len(instance.read_windows()) > row_count)
    assert not instance.read_events("config reloaded")
    (tmp_path / "proceed").touch()
    instance.wait_for(lambda: instance.read_windows("level"))


_LIST_KERNELS = """
import json
from isolarm.cli._kernels import list_installed_kernels
from isolarm.util import jit
entries = list_installed_kernels()
assert all(kernel.dispatcher.is_cached() for kernel in entries)
print(json.dumps([[(k.py_func.__code__.co_filename, k.__name__) for k in kernels]
                  for kernels in (entries, jit._kernels)]))
"""


def test_compile_command_covers_every_kernel_that_python_calls(cli):
    cli("compile")
    entries, imported = json.loads(subprocess.check_output([sys.executable, "-c", _LIST_KERNELS]))
    known = {(Path(path).resolve(), name) for path, name in imported}
    entry_names = {name for _, name in entries}
    callee_names = {name for _, name in imported} - entry_names
    for path in (*ROOT.glob("agent/**/*.py"), *ROOT.glob("plugins/**/*.py")):
        if path.stem in ("envelope", "rhythm", "views", "yardstick"):  # jit._INEXACT_MODULES
            continue
        tree = ast.parse(path.read_text())
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        local_names = {node.name for node in functions if (path.resolve(), node.name) in known}
        for function in functions:
            if any("kernel" in ast.unparse(item) for item in function.decorator_list):
                assert function.name in local_names, f"{path} is not imported"
            else:
                names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
                shared = names & local_names & callee_names
                assert not shared, f"{path}: both Python and a kernel call {shared}"
