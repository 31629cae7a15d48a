"""Writes the service's user, config and unit below a root directory."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import click

from isolarm.cli._install.access import is_log_readable
from isolarm.cli._install.default_config import build_default_config
from isolarm.config.credentials import CREDENTIALS, SYSTEM_DIRECTORY, UNIT_PATH, format_directive

SYSUSERS_PATH = Path("etc/sysusers.d/isolarm.conf")
_SYSUSERS_CONFIG = """\
u isolarm - "isolarm anomaly alerts" /var/lib/isolarm
g adm -
g systemd-journal -
"""
_DEFAULT_PYTHON = "/opt/isolarm/bin/python"
_CREDENTIALS_ANCHOR = f"for /{SYSTEM_DIRECTORY / CREDENTIALS}.\n"
_DIRECTORY_CREDENTIALS_VERSION = 252
"""From this version of systemd on, LoadCredential is known to accept a directory."""


def install_service(root: Path) -> None:
    os.umask(0o022)
    credentials = root / SYSTEM_DIRECTORY / CREDENTIALS
    credentials.mkdir(0o700, parents=True, exist_ok=True)
    loads_directory = _get_systemd_version() >= _DIRECTORY_CREDENTIALS_VERSION
    names = sorted(
        path.name
        for path in credentials.iterdir()
        if path.is_file() and (path.is_symlink() or not loads_directory)
    )
    text = render_unit(sys.executable, names, loads_directory=loads_directory)
    _write_file(root / SYSUSERS_PATH, _SYSUSERS_CONFIG)
    group_id = _add_user(root)
    config = root / SYSTEM_DIRECTORY / "isolarm.yaml"
    if config.exists():
        click.echo(f"Kept {config}")
    else:
        _write_file(config, build_default_config(root, partial(is_log_readable, root)))
    # The config may contain secrets, so only its owner and the service's group may read it.
    os.chown(config, -1, group_id)
    config.chmod(0o640)
    _write_file(root / UNIT_PATH, text)


def render_unit(python: str, credentials: list[str], *, loads_directory: bool = True) -> str:
    if re.search(r"""["'\\$\n]""", python):
        raise click.ClickException(f"systemd cannot run {python}: invalid character in the path")
    for name in credentials:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            message = f"rename the credential {name!r}: use letters, digits, '.', '_' and '-'"
            raise click.ClickException(message)
    directives = [format_directive()] if loads_directory else []
    directives += map(format_directive, credentials)
    text = Path(__file__).with_name(UNIT_PATH.name).read_text()
    escaped = python.replace("%", "%%")
    text = text.replace(_DEFAULT_PYTHON, f'"{escaped}"')
    return text.replace(_CREDENTIALS_ANCHOR, _CREDENTIALS_ANCHOR + "".join(directives))


def _get_systemd_version() -> int:
    output = subprocess.run(["systemd-sysusers", "--version"], capture_output=True).stdout
    return int(match[0]) if (match := re.search(rb"\d+", output)) else 0


def _add_user(root: Path) -> int:
    """Create the service's user with systemd-sysusers, and return its group id."""
    command = ["systemd-sysusers", f"--root={root}", str(root / SYSUSERS_PATH)]
    result = subprocess.run(command, capture_output=True, text=True)
    groups = "" if result.returncode else (root / "etc/group").read_text(errors="replace")
    if not (group := re.search(r"^isolarm:[^:]*:(\d+):", groups, re.MULTILINE)):
        raise click.ClickException(f"cannot add the user isolarm: {result.stderr.strip()}")
    return int(group[1])


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    click.echo(f"Wrote {path}")
