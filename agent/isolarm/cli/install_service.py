import os
import shutil
from pathlib import Path

import click

_INSTALL_HINT = """\
Install it where every user can read it, with the system's Python:
  sudo /usr/bin/python3 -m venv /opt/isolarm
  sudo /opt/isolarm/bin/pip install PATH_TO_CHECKOUT_OR_WHEEL
  sudo /opt/isolarm/bin/isolarm install-service"""
_NEXT_STEPS = """\
Next:
  sudo systemctl daemon-reload
  sudo systemctl enable --now isolarm    # or restart, if it is running
  sudo usermod -aG isolarm YOU           # for `isolarm status` without sudo"""


@click.command()
@click.option(
    "--root",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    help="Write below this directory, as for an image.",
)
@click.option("--force", is_flag=True, help="Skip the check that the service can read its code.")
def command(root: Path, force: bool) -> None:
    """Install a systemd unit, its user and a config.

    The unit runs this install, whose kernels are compiled now. Nothing is started, and an existing
    config is kept. Run it again after an upgrade.
    """
    from isolarm.cli._install.access import find_install_access_errors
    from isolarm.cli._install.service import install_service
    from isolarm.cli._kernels import compile_all_kernels

    if not force and (reasons := find_install_access_errors()):
        details = "".join(f"  {reason}\n" for reason in reasons[:10])
        raise click.ClickException(
            f"the service could not read this install:\n{details}{_INSTALL_HINT}"
        )
    if not shutil.which("systemd-sysusers"):
        raise click.ClickException("systemd-sysusers is missing: does this host run systemd?")
    if os.geteuid():
        raise click.ClickException("only root can add the service's user: use sudo")
    install_service(root)
    try:
        compile_all_kernels()
    except click.ClickException as error:
        click.echo(f"The service will compile its kernels at start-up: {error.message}", err=True)
    click.echo(_NEXT_STEPS)
