"""Tests install below a temporary root. They start no service and add no user to this host."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import click
import pytest

from isolarm.cli._install import access
from isolarm.cli._install.access import find_access_errors, is_log_readable
from isolarm.cli._install.service import UNIT_PATH, render_unit
from support.programs import require_program

ROOT = Path(__file__).parents[2]
requires_root = pytest.mark.skipif(
    os.geteuid() != 0, reason="changing a file's group requires root"
)


@requires_root
def test_install_creates_user_config_and_unit(cli, tmp_path):
    require_program("systemd-sysusers")
    cli("install-service", "--root", tmp_path, "--force", umask=0o077)
    config = tmp_path / "etc/isolarm/isolarm.yaml"
    group = re.search(r"^isolarm:x:\d+:(\d+):", (tmp_path / "etc/passwd").read_text(), re.M)[1]
    assert (config.stat().st_gid, config.stat().st_mode & 0o777) == (int(group), 0o640)
    assert config.parent.stat().st_mode & 0o777 == 0o755
    assert (config.parent / "credentials").stat().st_mode & 0o777 == 0o700
    start = re.search(r"^ExecStart=(.*)", (tmp_path / UNIT_PATH).read_text(), re.M)[1]
    python, *arguments = shlex.split(start)
    assert (python, arguments[-3:]) == (sys.executable, ["run", "-c", "/etc/isolarm/isolarm.yaml"])
    subprocess.run([python, *arguments[:-3], "check", "-c", config], check=True)

    config.write_text("# mine")
    (config.parent / "credentials/slack").symlink_to(config)
    assert "Compiled 0 kernels" in cli("install-service", "--root", tmp_path, "--force").stdout
    assert config.read_text() == "# mine"
    assert (
        "\nLoadCredential=slack:/etc/isolarm/credentials/slack\n"
        in (tmp_path / UNIT_PATH).read_text()
    )


def test_unit_passes_systemd_verify_and_security_checks(tmp_path):
    python, unit = tmp_path / "100% odd/python", tmp_path / UNIT_PATH.name
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    unit.write_text(render_unit(str(python), ["slack"]))

    def run_analyzer(*arguments):
        result = subprocess.run(
            [require_program("systemd-analyze"), *arguments, unit], capture_output=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.decode(), result.stderr.decode()

    assert UNIT_PATH.name not in "".join(run_analyzer("verify"))
    report, _ = run_analyzer("security", "--offline=true")
    assert float(re.search(r"exposure level for \S+ (\d+\.\d)", report)[1]) <= 2.0


def test_unit_rejects_invalid_paths_and_credential_names():
    with pytest.raises(click.ClickException, match="rename the credential"):
        render_unit("/opt/python", ["two\nlines"])
    with pytest.raises(click.ClickException, match="invalid character"):
        render_unit('/opt/"python', [])


def test_wheel_contains_unit_and_private_install_is_rejected(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, ROOT], check=True)
    (shipped,) = site.rglob("isolarm.service")
    assert not shipped.is_symlink()
    assert shipped.read_text() == (ROOT / "systemd/isolarm.service").read_text()
    assert len(list(site.rglob("_templates/*.txt"))) == 8
    command = [site / "bin/isolarm", "install-service", "--root", tmp_path / "root"]
    env = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert "only through your environment" in result.stderr
    assert not (tmp_path / "root").exists()


def test_access_check_follows_symlinks_and_names_inaccessible_component(tmp_path, monkeypatch):
    assert find_access_errors([Path(shutil.which("sh", path=os.defpath))]) == []
    assert "/tmp is hidden from the service" in find_access_errors([Path("/tmp")])[0]
    # tmp_path has mode 0700, so check only the components below it.
    walk = access._walk_components
    monkeypatch.setattr(
        access, "_walk_components", lambda p: (s for s in walk(p) if tmp_path in s.parents)
    )
    for name, mode in {
        "home": 0o750,
        "venv": 0o755,
        "home/python": 0o755,
        "venv/code": 0o640,
    }.items():
        path = tmp_path / name
        path.touch() if "/" in name else path.mkdir()
        path.chmod(mode)
    link = tmp_path / "venv/python"
    link.symlink_to("../home/python")
    assert find_access_errors([link]) == [
        f"{tmp_path}/home is closed to other users, and leads to {link}"
    ]
    assert "venv/code is closed" in find_access_errors([tmp_path / "venv/code"])[0]
    assert not is_log_readable(tmp_path, link)
    (tmp_path / "home").chmod(0o711)
    assert find_access_errors([link]) == []
    assert is_log_readable(tmp_path, link)


_CONNECT_AS_GROUP_SCRIPT = """
import os, socket, sys
os.setgroups([int(sys.argv[1])]); os.setgid(60001); os.setuid(60001)
socket.socket(socket.AF_UNIX).connect("control.sock")
"""


def test_commands_work_without_service_environment(daemon, tmp_path):
    directory, state, runtime_credentials = (
        tmp_path / "etc/isolarm",
        tmp_path / "var/lib/isolarm",
        tmp_path / "run",
    )
    for credentials in (directory / "credentials", runtime_credentials):
        credentials.mkdir(parents=True)
        (credentials / "hook").write_text("http://127.0.0.1:9/secret\n")
    env = {
        "STATE_DIRECTORY": str(state),
        "CREDENTIALS_DIRECTORY": str(runtime_credentials),
        "CACHE_DIRECTORY": str(tmp_path / "cache"),
    }
    sinks = {"hook": {"type": "webhook", "url": {"file": "${CREDENTIALS_DIRECTORY}/hook"}}}
    instance = daemon({"sinks": sinks}, directory=directory, env=env)
    assert "is valid" in instance.run_cli("check").stdout
    assert "hook" in instance.run_cli("status").stdout
    if os.geteuid() == 0:
        for group, code in ((state.stat().st_gid, 0), (60001, 1)):
            command = [sys.executable, "-c", _CONNECT_AS_GROUP_SCRIPT, str(group)]
            assert subprocess.run(command, cwd=state, capture_output=True).returncode == code


@pytest.mark.parametrize(
    ("is_symlink", "loads_directory", "is_loaded"),
    [(False, True, True), (True, True, False), (False, False, False)],
)
def test_check_passes_only_if_unit_loads_new_credential(
    daemon, tmp_path, is_symlink, loads_directory, is_loaded
):
    directory, unit = tmp_path / "etc/isolarm", tmp_path / UNIT_PATH
    for parent in (directory / "credentials", unit.parent, tmp_path / "run"):
        parent.mkdir(parents=True)
    unit.write_text(render_unit("/opt/python", [], loads_directory=loads_directory))
    # The name that systemd.exec(5) gives a file of a directory; systemd itself is not run.
    secret = tmp_path / "run/isolarm_hook"
    secret.write_text("http://127.0.0.1:9/secret\n")
    credential = directory / "credentials/hook"
    credential.symlink_to(secret) if is_symlink else shutil.copy(secret, credential)
    sinks = {"hook": {"type": "webhook", "url": {"file": "${CREDENTIALS_DIRECTORY}/hook"}}}
    instance = daemon({"sinks": sinks}, directory=directory, start=False)
    if is_loaded:
        assert "\nLoadCredential=isolarm:/etc/isolarm/credentials\n" in unit.read_text()
        instance.run_cli("check", env={"CREDENTIALS_DIRECTORY": str(secret.parent)})
    else:
        assert "run `isolarm install-service`" in instance.run_cli("check", code=2).stderr
        unit.write_text(render_unit("/opt/python", ["hook"], loads_directory=loads_directory))
    assert "is valid" in instance.run_cli("check").stdout


def test_service_removes_caches_of_other_versions(daemon, plugin, tmp_path):
    cache, current = tmp_path / "cache", f"kernels-{version('isolarm')}"
    for name in ("numba-0.1.0", "kernels-0.0.1", current, "unrelated"):
        (cache / name / "numba").mkdir(parents=True)
    plugins = plugin("probe", "print(os.environ['XDG_CACHE_HOME'], flush=True)")
    instance = daemon({"plugin_dirs": plugins}, env={"CACHE_DIRECTORY": str(cache)})
    assert instance.output.strip() == str(cache / current)
    assert sorted(path.name for path in cache.iterdir()) == [current, "unrelated"]
