import os
import textwrap

import pytest

from support.daemon import Daemon, run_cli
from support.receiver import Receiver

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_PLUGIN_IMPORTS = "import asyncio, os, sys, time\nimport numpy as np\nfrom isolarm.api import *\n"


@pytest.fixture
def cli():
    return run_cli


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
        server.shutdown()


@pytest.fixture
def daemon(tmp_path):
    """Return a factory that starts a `Daemon` from a config. Each is killed after the test."""
    daemons = []

    def create_daemon(config, *, start=True, directory=tmp_path, **options):
        daemons.append(Daemon(directory, config, **options))
        return daemons[-1].start() if start else daemons[-1]

    yield create_daemon
    for instance in daemons:
        instance.kill()


@pytest.fixture
def plugin(tmp_path):
    """Return a function that writes a plugin module and returns its directory."""

    def write_plugin(name, code):
        directory = tmp_path / "plugins"
        directory.mkdir(exist_ok=True)
        (directory / f"{name}.py").write_text(_PLUGIN_IMPORTS + textwrap.dedent(code))
        return directory

    return write_plugin
