"""Plugins and configs that were written for the first release run unchanged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from isolarm.config.loading import load_config
from support.placeholders import substitute_placeholders

RELEASED = Path(__file__).parents[1] / "fixtures/released"


@pytest.fixture
def released(tmp_path):
    """A working directory with the released Python files under their original names."""
    for source in RELEASED.glob("*/*.py.txt"):
        target = tmp_path / source.parent.name / source.stem
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(source.read_bytes())
    return tmp_path


@pytest.mark.parametrize("path", sorted(RELEASED.glob("config/*.yaml")), ids=lambda path: path.stem)
def test_config_loads_and_creates_its_plugins(path, released):
    (released / "isolarm.yaml").write_text(substitute_placeholders(path.read_text(), released))
    config = load_config(released / "isolarm.yaml")
    for spec in [*config.sources.values(), *config.sinks.values()]:
        assert isinstance(spec.create(), spec.plugin)


def test_scaffolds_and_documented_code_pass_their_tests(released):
    command = [sys.executable, "-m", "pytest", "-q", "plugins", "docs"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=released, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def test_daemon_runs_examples_and_scaffolds(daemon, released):
    (released / "jobs").mkdir()
    (released / "jobs/one").touch()
    limits = {"metrics": {"waiting": {"limits": {"max": 0.5}}, "load": {"limits": {"max": -1}}}}
    timing = {"every": "0.1s", "step": "0.5s"}
    process = daemon(
        {
            "plugin_dirs": ["examples", "plugins"],
            "detect": {"detectors": ["my_detector"], **limits},
            "sources": {
                "jobs": {"type": "spool", "folder": "jobs", **timing},
                "machine": {"type": "my_source", **timing},
            },
            "sinks": {
                "desk": {"type": "ticket", "folder": "desk"},
                "log": {"type": "my_sink", "path": "desk.txt"},
            },
        }
    )

    def has_both_alerts(pattern):
        text = "".join(path.read_text() for path in released.glob(pattern))
        return "waiting is 1" in text and "load is" in text

    assert process.wait_for(lambda: has_both_alerts("desk/*"))
    assert process.wait_for(lambda: has_both_alerts("desk.txt"))
