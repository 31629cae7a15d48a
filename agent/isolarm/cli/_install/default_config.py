"""Builds an initial config from the logs that exist on a host."""

import shutil
from collections.abc import Callable
from pathlib import Path

_LOG_PATTERNS = {
    "nginx": "var/log/nginx/access.log",
    "nginx_errors": "var/log/nginx/error.log",
    "apache": "var/log/apache2/access.log",
    "apache_errors": "var/log/apache2/error.log",
    "httpd": "var/log/httpd/access_log",
    "httpd_errors": "var/log/httpd/error_log",
    "caddy": "var/log/caddy/*.log",
    "haproxy": "var/log/haproxy.log",
    "postgres": "var/log/postgresql/*.log",
    "mysql": "var/log/mysql/error.log",
    "redis": "var/log/redis/*.log",
}
_SYSLOG_PATTERNS = {"syslog": "var/log/syslog", "messages": "var/log/messages"}
"""Used only without a readable journal, which they would duplicate."""
_JOURNALS = ("var/log/journal/*/system.journal", "run/log/journal/*/system.journal")

_CONFIG = """\
# `isolarm check` finds mistakes in this file, and `isolarm plugins` lists every type and option.

sources:
  # CPU, memory, load, disks and network.
  host:
    type: host
{detected_sources}
  # Metrics from your applications:
  # statsd:
  #   type: statsd
  #   listen: udp://127.0.0.1:8125

sinks:
  # Prints alerts; under systemd they go to the journal.
  console:
    type: console
  # Save the webhook's address as credentials/slack, beside this file, and try `isolarm test-alert`.
  # chat:
  #   type: slack
  #   url: {{file: "${{CREDENTIALS_DIRECTORY}}/slack"}}

detect:
  # The most false alerts to accept from each source.
  false_alerts: 1/week
"""


def build_default_config(root: Path, is_readable: Callable[[Path], bool]) -> str:
    """Return a config for the logs under `root`. Unreadable logs are commented out."""
    sections = []

    def add_source(name: str, lines: list[str], *patterns: str) -> bool:
        files = [path for pattern in patterns for path in root.glob(pattern)]
        is_usable = bool(files) and all(map(is_readable, files))
        section = [f"{name}:", *(f"  {line}" for line in lines)]
        if is_usable:
            sections.extend(section)
        elif files:
            sections.append("# Found, but the daemon's user may not read it:")
            sections.extend(f"# {line}" for line in section)
        return is_usable

    has_journal = shutil.which("journalctl") and add_source(
        "journal", ["type: journald"], *_JOURNALS
    )
    for name, pattern in (
        _LOG_PATTERNS if has_journal else _SYSLOG_PATTERNS | _LOG_PATTERNS
    ).items():
        add_source(name, ["type: file", f"paths: [/{pattern}]"], pattern)
    return _CONFIG.format(detected_sources="".join(f"  {line}\n" for line in sections))
