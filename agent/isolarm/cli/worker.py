from pathlib import Path

import click

from isolarm.cli._options import config_option
from isolarm.cli._service import configure_service


@click.command()
@config_option
def command(config_path: Path) -> None:
    """Score part of a cluster's windows until SIGTERM. SIGHUP reloads the config."""
    import asyncio

    from isolarm.config.document import ConfigError
    from isolarm.config.loading import load_config
    from isolarm.daemon.logging_setup import configure_logging

    configure_service()
    config = load_config(config_path)
    if config.cluster is None:
        raise ConfigError(f"{config_path} has no cluster section; without one, use `isolarm run`")
    from isolarm.cluster.worker import run_worker

    configure_logging()
    asyncio.run(run_worker(config_path, config))
