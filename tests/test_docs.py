"""The examples, commands and links in the README and the docs."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import click
import pytest
import yaml
from jsonschema import Draft202012Validator

from isolarm.cli import main
from isolarm.config.loading import Config, load_config
from isolarm.config.schema import build_config_schema
from isolarm.registry import Registry
from support.placeholders import substitute_placeholders

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|[|;&$(]|sudo|/bin/) *isolarm +([^|;&#>)\n]+)", re.MULTILINE)

parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def extract_blocks(page, *languages):
    matches = BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for language, code in matches if language in languages]


def extract_prose(page):
    return BLOCK.sub("", page.read_text())


@pytest.fixture
def checkout(tmp_path):
    """A working directory that contains the examples."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.fixture(scope="module")
def schema():
    return Draft202012Validator(build_config_schema(Registry([ROOT / "examples"])))


def complete_config(text):
    """Add the sources and sinks that a fragment refers to, or nest it in a source."""
    keys = yaml.safe_load(text) or {}
    if not keys.keys() <= Config.model_fields.keys():
        return "sources:\n app:\n  type: file\n  paths: a.log\n" + textwrap.indent(text, "  ")
    for section, key, kind in (("sources", "source", "host"), ("sinks", "sinks", "console")):
        if section not in keys:
            names = re.findall(r"\w+", " ".join(re.findall(rf"\b{key}: (\[.*?]|\w+)", text)))
            text += f"{section}: {dict.fromkeys(names, kind)}\n"
    return text


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(extract_blocks(page, "yaml"), 1)
    ],
)
def test_yaml_block_passes_validation_and_schema(text, checkout, schema):
    path, config = checkout / "isolarm.yaml", complete_config(text)
    path.write_text(substitute_placeholders(config, checkout))
    load_config(path)
    data = json.loads(json.dumps(yaml.safe_load(config), default=str))  # dates are text
    assert [error.message for error in schema.iter_errors(data)] == []


def test_schema_accepts_example_configs(schema):
    configs = [yaml.safe_load(path.read_text()) for path in ROOT.glob("config/*.yaml")]
    assert configs
    assert [error.message for config in configs for error in schema.iter_errors(config)] == []


def test_python_blocks_run_and_their_tests_pass(checkout):
    for page in PAGES:
        for number, code in enumerate(extract_blocks(page, "python"), 1):
            (checkout / f"test_{page.stem}_{number}.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "-q"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def find_unknown_arguments(line):
    """Return the subcommand or the options in `line` that do not exist."""
    context, words = click.Context(main), re.sub(r"\".*?\"|'.*?'|[][]", "", line).split()
    command = main
    while isinstance(command, click.Group) and words and re.fullmatch(r"[a-z][\w-]*", words[0]):
        if not (command := command.get_command(context, words[0])):
            return words[:1]
        del words[0]
    valid_options = {
        name
        for parameter in command.params
        for name in (*parameter.opts, *parameter.secondary_opts)
    }
    options = (word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word))
    return [option for option in options if option not in {*valid_options, "--help"}]


def test_unknown_arguments_are_detected():
    assert COMMAND.findall("cat a | sudo isolarm silence add --for 1h") == ["silence add --for 1h"]
    assert find_unknown_arguments("silence add --for 1h --until 2h") == ["--until"]
    assert find_unknown_arguments("silence begin") == ["begin"]


@parametrize_pages
def test_commands_and_their_options_exist(page):
    shell = [code.replace("\\\n", " ") for code in extract_blocks(page, "sh", "bash")]
    prompts = re.findall(r"^\$ .*", "\n".join(extract_blocks(page, "console")), re.MULTILINE)
    spans = re.findall(r"`([^`]+)`", extract_prose(page).replace("\n", " "))
    calls = COMMAND.findall("\n".join([*shell, *prompts, *spans]))
    assert {call: unknown for call in calls if (unknown := find_unknown_arguments(call))} == {}


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", extract_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_links_resolve(page):
    def is_valid_link(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in list_anchors(target))

    links = re.findall(r"]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", extract_prose(page)))
    assert [link for link in links if not is_valid_link(link)] == []
