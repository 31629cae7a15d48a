from pathlib import Path

import pytest

from isolarm.config.document import ConfigError
from isolarm.config.loading import load_config

EXAMPLES = sorted((Path(__file__).parents[2] / "config").glob("*.yaml"))


@pytest.fixture
def write_config(tmp_path):
    def write_text(text, encoding="utf-8"):
        path = tmp_path / "isolarm.yaml"
        path.write_text(text, encoding)
        return path

    return write_text


def test_check_reports_every_error_with_line_number(cli, write_config):
    path = write_config("""\
state_dri: ./state
timezone: Mars/Olympus
sources:
  app:
    type: file
    pahts: [a.log]
    step: soon
    format: jsn
    detect: {false_alert: 1/week}
  app: {type: host}
  other: {type: hots}
sinks:
  hook: {type: webhook, url: "${NOT_SET_ANYWHERE}"}
routes:
  - sinks: [hock]
""")
    stderr = cli("check", "-c", path, code=2).stderr.replace(f"{path}:", "")
    for expected in [
        "1: state_dri: unknown key; did you mean state_dir?",
        "2: timezone: ",
        "4: sources.app.paths: is required",
        "6: sources.app.pahts: unknown key; did you mean paths?",
        "7: sources.app.step: 'soon' is not a duration",
        "8: sources.app.format: unknown parser 'jsn'; did you mean json?",
        "9: sources.app.detect.false_alert: unknown key; did you mean false_alerts?",
        "10: sources.app: duplicate key, first on line 4",
        "11: sources.other: unknown source 'hots'; did you mean host?",
        "13: sinks.hook.url: the environment variable NOT_SET_ANYWHERE is not set",
        "did you mean hook?",
    ]:
        assert expected in stderr
    assert len(stderr.splitlines()) == 11


def test_secrets_from_variables_and_files_are_hidden(write_config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK", "http://127.0.0.1:1/a,{b}")
    (tmp_path / "url").write_text("http://127.0.0.1:1/hidden\n")
    config = load_config(
        write_config("""\
sources:
  h: {type: host, step: "${STEP:-30s}", labels: {price: "$${HOOK}", country: no, at: 22:00}}
sinks:
  a: {type: webhook, url: {file: url}}
  b:
    type: webhook
    url: ${HOOK}
""")
    )
    urls = [sink.options.url.get_secret_value() for sink in config.sinks.values()]
    assert urls == ["http://127.0.0.1:1/hidden", "http://127.0.0.1:1/a,{b}"]
    assert "hidden" not in repr(config)
    host = config.sources["h"].options
    assert (host.step, host.labels) == (30, {"price": "${HOOK}", "country": "no", "at": "22:00"})
    assert config.state_dir == tmp_path / "state"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_source_inherits_top_level_options(write_config, encoding):
    text = """\
timezone: Europe/Lisbon
detect: {false_alerts: 1/day}
sources:
  a: &base {type: host, step: 1m}
  b: {<<: *base, timezone: UTC, detect: {false_alerts: 2/day}}
"""
    config = load_config(write_config(text, encoding))
    a, b = (config.resolve_source_settings(source) for source in config.sources.values())
    assert (a.zone.key, b.zone.key, b.step) == ("Europe/Lisbon", "UTC", 60)
    assert b.detect.false_alerts == 2 * a.detect.false_alerts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected keys"),
        ("a: [1\nb: 2", "not valid YAML"),
        ("a: &a [*a]", "levels"),
        ("a: " + "[" * 5000, "levels"),
        ("sources: [a]", "sources"),
        ("sinks: {a: {url: x}}", "needs a type"),
        ("sinks: {a: {type: webhook, url: {file: absent}}}", "cannot read"),
    ],
)
def test_invalid_file_raises_config_error(write_config, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write_config(text))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_config_is_valid(path, monkeypatch):
    monkeypatch.setenv("SLACK_URL", "http://127.0.0.1:1/hook")
    assert load_config(path).sources


def test_plugins_command_lists_options_without_importing_numba(cli):
    result = cli("plugins", env={"PYTHONPROFILEIMPORTTIME": "1"})
    for expected in ("source file", "paths", "parser csv", "detector iforest", "sink webhook"):
        assert expected in result.stdout
    assert "| numba" not in result.stderr
