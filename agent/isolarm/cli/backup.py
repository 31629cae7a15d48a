from pathlib import Path

import click

from isolarm.cli._options import config_option


@click.command()
@click.argument("target", type=click.Path(path_type=Path))
@config_option
def command(target: Path, config_path: Path) -> None:
    """Copy the state to TARGET, a new file or a directory, while the daemon runs.

    To restore it, start the daemon on an empty state_dir that holds the copy as isolarm.db.
    """
    from isolarm.config.document import Document
    from isolarm.store.database import FILE_NAME, create_backup

    if target.is_dir():
        target /= FILE_NAME
    create_backup(Document(config_path).state_dir, target)
    click.echo(f"Saved {target} ({target.stat().st_size / 1e6:,.1f} MB).")
