from pathlib import Path

import click

from isolarm.cli._options import config_option


@click.command()
@config_option
def command(config_path: Path) -> None:
    """Report every error in the config, and start nothing."""
    from isolarm.config.loading import load_config

    config = load_config(config_path)
    sources, sinks = (", ".join(names) or "none" for names in (config.sources, config.sinks))
    click.echo(f"{config_path} is valid. Sources: {sources}. Sinks: {sinks}.")
