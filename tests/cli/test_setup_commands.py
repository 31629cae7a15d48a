"""init, schema, completion and the reference."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from isolarm.cli._install.default_config import build_default_config
from isolarm.config.loading import load_config
from isolarm.config.reference import describe_options, render_reference
from isolarm.registry import get_default_registry
from support.daemon import run_cli
from support.programs import require_program

ROOT = Path(__file__).parents[2]


def test_init_writes_valid_config_and_does_not_overwrite(cli, tmp_path):
    cli("init", cwd=tmp_path)
    assert "Sources: host" in cli("check", cwd=tmp_path).stdout
    (tmp_path / "isolarm.yaml").write_text("existing")
    assert "exists" in cli("init", cwd=tmp_path, code=1).stderr
    assert (tmp_path / "isolarm.yaml").read_text() == "existing"


def test_default_config_runs(daemon, tmp_path):
    config = yaml.safe_load(build_default_config(tmp_path, lambda _: True))
    config["sources"]["host"] |= {"step": "0.2s", "lateness": "0.2s"}
    instance = daemon(config)
    instance.wait_for(lambda: instance.read_windows("cpu_percent"))


def test_default_config_lists_host_logs_and_comments_are_valid(tmp_path):
    require_program("journalctl")
    for name in ("nginx/access.log", "nginx/error.log", "syslog", "journal/id/system.journal"):
        (tmp_path / "var/log" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "var/log" / name).touch()

    def load_source_names(text):
        (tmp_path / "isolarm.yaml").write_text(text)
        return list(load_config(tmp_path / "isolarm.yaml").sources)

    text = build_default_config(tmp_path, lambda path: path.name != "error.log")
    assert load_source_names(text) == ["host", "journal", "nginx"]
    assert load_source_names(build_default_config(tmp_path, lambda path: not path.suffix)) == [
        "host",
        "syslog",
    ]
    (tmp_path / "credentials").mkdir()
    (tmp_path / "credentials/slack").write_text("http://127.0.0.1:9/hook")
    uncommented = re.sub(r"# (?= *[a-z_]+:)", "", text)
    assert load_source_names(uncommented) == ["host", "journal", "nginx", "nginx_errors", "statsd"]


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(run_cli("schema").stdout))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("sources: {a: host}", True),
        ("sources: {a: {type: file, paths: x, by: host, format: auto, step: 10}}", True),
        ("sources: {a: {type: host, max_series: '${LIMIT}', labels: {rack: 7}}}", True),
        ("{web: false, sinks: null, routes: [{sinks: a}]}", True),
        ("sinks: {a: {type: slack, url: {file: secret}}}", True),
        ("detect: {detectors: [knn, {type: ensemble, weight: 2, members: [lof]}]}", True),
        ("sorces: {}", False),
        ("sources: {a: file}", False),
        ("sources: {a: {type: flie}}", False),
        ("sources: {a: {type: file}}", False),
        ("sources: {a: {type: host, paths: [x]}}", False),
        ("sources: {a: {type: file, paths: [x], start: middle}}", False),
        ("sources: {a: {type: file, paths: [x], format: {type: regex}}}", False),
        ("detect: {detectors: [{type: iforest, trees: many}]}", False),
    ],
)
def test_schema_validates_options_of_each_type(validator, text, valid):
    assert validator.is_valid(yaml.safe_load(text)) == valid


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("isolarm new", "new-plugin"),
        ("isolarm new-plugin d", "detector"),
        ("isolarm run --w", "--windows"),
    ],
)
def test_bash_completes_commands_arguments_and_options(command_line, expected):
    script = f"""
        eval "$(isolarm completion bash)"
        COMP_WORDS=({command_line}); COMP_CWORD={command_line.count(" ")}
        _isolarm_completion isolarm; echo "${{COMPREPLY[@]}}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert (
        subprocess.check_output([require_program("bash"), "-c", script], env=env, text=True)
        == f"{expected}\n"
    )


def test_help_does_not_import_heavy_modules(cli):
    imported = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "click" in imported
    assert not {"numpy", "pydantic", "aiohttp", "rich", "yaml"} & set(imported)


def test_reference_is_up_to_date():
    assert (ROOT / "docs/reference.md").read_text() == render_reference(), "run `make docs`"


def test_every_reference_key_has_description():
    assert not re.findall(r"^\| `.*\|  \|$", render_reference(), re.MULTILINE)
    http = {
        option.name: option
        for option in describe_options(get_default_registry().load("source", "http").Options)
    }
    assert (http["max_idle"].default, http["max_body"].default) == ("1h", "16MiB")
