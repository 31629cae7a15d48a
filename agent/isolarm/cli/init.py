import os
import shlex
from pathlib import Path

import click


@click.command()
@click.argument(
    "path", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="isolarm.yaml"
)
def command(path: Path) -> None:
    """Write an initial config for the logs found on this host.

    PATH is isolarm.yaml by default, and is never overwritten; - prints the config.
    """
    from isolarm.cli._install.default_config import build_default_config

    text = build_default_config(Path("/"), lambda log: os.access(log, os.R_OK))
    if str(path) == "-":
        click.echo(text, nl=False)
        return
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise click.ClickException(f"{path} exists; `isolarm init -` prints a new one") from None
    click.echo(f"Wrote {path}. Start with: isolarm run -c {shlex.quote(str(path))}")
