"""Common typing and copy-paste errors in configs."""

import pytest

from isolarm.config.document import ConfigError
from isolarm.config.loading import load_config

FILE = "sources:\n  a:\n    type: file\n    "
HOOK = "sinks:\n  a:\n    type: webhook\n    url: http://127.0.0.1:9/\n    "


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text):
        (tmp_path / "isolarm.yaml").write_text(text, "utf-8")
        return load_config(tmp_path / "isolarm.yaml")

    return write_and_load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "paths: *.log", r":4: .*starts with \* in quotes"),
        (FILE + "paths: [${HOME}/a.log]", r":4: .*\$\{...\} in quotes"),
        (FILE + 'paths: "C:\\data"', ":4: .*single quotes"),
        (FILE + "paths: a.log, b.log", r":4: .*several values as \[a, b\]"),
        (FILE + "paths: [\u201ca.log\u201d]", ":4: .*straight quotes"),
        (FILE + "paths:\xa0a.log", ":4: a no-break space"),
        (FILE + "paths: a.log\n\tstep: 1m", ":5: .*not tabs"),
        (FILE + "paths: a.log\n   step: 1m", ":5: .*indentation"),
        (FILE + "paths: a.log\n    labels:", ":5: sources.a.labels: has no value"),
        (FILE + "paths: a.log\n    max_series: 10,000", ":5: .*whole number"),
        (HOOK + "secret: #hunter2", ":5: sinks.a.secret: # starts a comment"),
        (HOOK + "headers: {Key: !env TOKEN}", ":5: .*the tag !env is not known"),
        ("sources:\n  a:\n    type:", ":2: sources.a: needs a type"),
        ("sources:\n- type: host", ":1: sources: should hold keys"),
        ("timezone: CEST", ":1: .*such as Europe/Lisbon"),
        ("```yaml\nwatch: true\n```", ":1: .*code fence"),
        ("watch: true\n---\nweb: false", ":2: .*remove this ---"),
        ("plugin_dirs: ~no-such-user/plugins", ":1: .*cannot read"),
    ],
)
def test_error_reports_line_and_hint(load_text, text, message):
    with pytest.raises(ConfigError, match=message):
        load_text(text)


def test_numeric_looking_strings_keep_source_text(load_text):
    config = load_text(
        "sources: {a: {type: host, step: 1.50, labels: {version: 1.10, commit: 12e345, id: 007}}}\n"
        "sinks: {a: {type: pagerduty, routing_key: 1234e567}}\n"
        "detect: {metrics: {load: {limits: {max: 1.50}}}}"
    )
    source = config.sources["a"].options
    assert source.labels == {"version": "1.10", "commit": "12e345", "id": "007"}
    assert config.sinks["a"].options.routing_key.get_secret_value() == "1234e567"
    limit = config.detect.metrics["load"].limits.max
    assert (source.step, limit, type(limit)) == (1.5, 1.5, float)


@pytest.mark.parametrize("section", ["ADDRESS", "{type: slack, url:ADDRESS}"])
def test_misplaced_url_is_redacted(load_text, section):
    with pytest.raises(ConfigError, match=r"http://\*\*\*'?[:;]") as caught:
        load_text("sinks:\n  a: " + section.replace("ADDRESS", "http://127.0.0.1:9/hooks/hunter2"))
    assert "hunter2" not in str(caught.value)


def test_missing_config_error_suggests_init(tmp_path):
    with pytest.raises(ConfigError, match="isolarm init"):
        load_config(tmp_path / "isolarm.yaml")
