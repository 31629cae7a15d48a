"""Plugin discovery, `new-plugin` scaffolds, the examples and the test doubles."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isolarm.api import DeliveryError
from isolarm.config.document import ConfigError
from isolarm.config.loading import load_config
from isolarm.registry import BASE_CLASSES, Registry
from isolarm.testing import FakeClock, RecordingSink, create
from isolarm.testing.sinks import alert
from support.engine import START

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SINK = "class Mine(Sink):\n    def send(self, alerts, receipt): pass\n"
HOOK = "@hookimpl\ndef isolarm_sinks():\n    "


def test_scaffolds_pass_their_tests_and_work_in_every_command(cli, tmp_path):
    for kind in BASE_CLASSES:
        cli("new-plugin", kind, f"my_{kind}", cwd=tmp_path)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "plugins"], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0, result.stdout.decode()
    assert b"skipped" not in result.stdout

    def run_with_plugins(*arguments):
        return cli(*arguments, "--plugin-dir", "plugins", cwd=tmp_path)

    assert "How often to measure. [5s]" in run_with_plugins("plugins", "my_source").stdout
    (tmp_path / "app.log").write_text("".join(f"{START + n}|ERROR|no luck\n" for n in range(200)))
    assert '"message":"no luck"' in run_with_plugins("parse", "app.log", "--json").stdout.replace(
        '": ', '":'
    )
    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{n % 7},{n % 5}\n" for n in range(50)))
    assert (
        "my_detector"
        in run_with_plugins("score", "t.csv", "--detector", "my_detector", "--json").stdout
    )
    (tmp_path / "isolarm.yaml").write_text("plugin_dirs: [plugins]")
    replay = ("replay", "app.log", "-c", "isolarm.yaml", "--format", "my_parser")
    assert "my_parser" in cli(*replay, cwd=tmp_path).stderr


def test_test_alert_prints_error_location_of_external_sink(cli, plugin, tmp_path):
    directory = plugin("mine", SINK.replace("pass", "self.zome"))
    (tmp_path / "isolarm.yaml").write_text("plugin_dirs: plugins\nsinks: {a: mine}")
    assert f"'zome'\n  at {directory}/mine.py:5\n" in cli("test-alert", cwd=tmp_path, code=1).stdout


def test_new_plugin_rejects_existing_files_and_invalid_names(cli, tmp_path):
    (tmp_path / "mine.py").write_text("existing")
    assert "exists" in cli("new-plugin", "sink", "mine", "--dir", tmp_path, code=1).stderr
    cli("new-plugin", "sink", "My-Sink", "--dir", tmp_path, code=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import missing_package", "No module named 'missing_package'"),
        ("def broken(:", "SyntaxError"),
        ("sys.exit(1)", "SystemExit"),
        (HOOK + "1 / 0", "ZeroDivisionError"),
        (HOOK + "return ['bad']", "failed to load"),
        (HOOK + "return {'bad': 7}", "is not a sink class"),
        (HOOK + "return {'bad': 'missing_module'}", "cannot be loaded"),
        ("class Mine(Sink):\n    def sned(self): pass", "has no send method"),
        (SINK + "    Options = None", "failed to check its options"),
    ],
)
def test_load_error_affects_only_configs_that_use_the_plugin(plugin, tmp_path, code, message):
    plugin("bad", code)
    plugin("good", SINK)
    path = tmp_path / "isolarm.yaml"
    path.write_text("plugin_dirs: [plugins]\nsinks: {a: good, b: console}")
    assert list(load_config(path).sinks) == ["a", "b"]
    path.write_text("plugin_dirs: [plugins]\nsinks: {a: bad}")
    with pytest.raises(ConfigError, match=f":2: sinks.a: .*{message}"):
        load_config(path)


def test_file_overrides_built_in_without_fallback(plugin):
    assert Registry([plugin("console", SINK)]).load("sink", "console").__name__ == "Mine"
    with pytest.raises(ValueError, match=r"console\.py:4 failed to load"):
        Registry([plugin("console", "1 / 0")]).load("sink", "console")


def test_hooks_register_several_plugins_from_one_file(plugin):
    directory = plugin("several", SINK + HOOK + "return {'one': Mine, 'two': Mine}")
    assert {"one", "two"} == Registry([directory, directory]).list_plugins("sink").keys() & {
        "one",
        "two",
        "several",
    }


def test_dumped_spec_keeps_plugin_specific_options(tmp_path):
    (tmp_path / "isolarm.yaml").write_text("detect: {detectors: [{type: knn, k: 7}]}")
    [dumped] = load_config(tmp_path / "isolarm.yaml").detect.model_dump()["detectors"]
    assert dumped["options"]["k"] == 7


def test_missing_plugin_directory_is_a_config_error(tmp_path):
    (tmp_path / "isolarm.yaml").write_text("plugin_dirs: [nowhere]")
    with pytest.raises(ConfigError, match=r"plugin_dirs\.0: cannot read .*nowhere"):
        load_config(tmp_path / "isolarm.yaml")


def test_examples_install_and_run(daemon, tmp_path):
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    site, jobs = tmp_path / "site", tmp_path / "jobs"
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, EXAMPLES], check=True)
    jobs.mkdir()
    (jobs / "one").touch()
    limit = {"metrics": {"waiting": {"limits": {"max": 0.5}}}}
    source = {"type": "spool", "folder": "jobs", "every": "0.1s", "step": "0.5s", "detect": limit}
    config = {"sources": {"jobs": source}, "sinks": {"desk": {"type": "ticket", "folder": "desk"}}}
    process = daemon(config, env={"PYTHONPATH": str(site)})
    (ticket,) = process.wait_for(lambda: list(tmp_path.glob("desk/*")))
    process.wait_for(lambda: "waiting is 1" in ticket.read_text())
    process.run_cli("test-alert", env={"PYTHONPATH": str(site)})
    (sample,) = set(tmp_path.glob("desk/*")) - {ticket}
    assert "RESOLVED" in sample.read_text()


@pytest.mark.parametrize("name", ["spool.py", "ticket.py"])
def test_docs_contain_each_complete_example(name):
    code = (EXAMPLES / name).read_text()
    assert code.count("\n") < 30
    assert code in (ROOT / "docs/plugins.md").read_text()


def test_fake_clock_advances_on_sleep(tmp_path):
    (tmp_path / "job").touch()
    source = create("source", {"type": "spool", "folder": tmp_path, "every": "1h"}, EXAMPLES)
    with FakeClock() as clock:
        os.utime(tmp_path / "job", (clock.now, clock.now))
        batches = source.read(None)
        assert [next(batches)[0][1].value for _ in range(3)] == [0, 3600, 7200]
    assert time.time() != clock.now


def test_recording_sink_raises_queued_errors():
    sink, sent = RecordingSink(), alert()
    sink.errors.append(DeliveryError("down"))
    with pytest.raises(DeliveryError):
        sink.send([sent], None)
    sink.send([sent], sink.send([sent], None))
    assert (sink.alerts, sink.receipts) == ([sent, sent], [None, 1])
