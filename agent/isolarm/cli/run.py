from pathlib import Path

import click

from isolarm.cli._options import config_option, windows_option
from isolarm.cli._service import configure_service


@click.command()
@config_option
@windows_option
def command(config_path: Path, windows_path: Path | None) -> None:
    """Run the daemon until SIGTERM. SIGHUP reloads the config."""
    import asyncio

    from isolarm.config.loading import load_config
    from isolarm.daemon.logging_setup import configure_logging
    from isolarm.daemon.service import run_daemon
    from isolarm.daemon.state import DaemonState

    configure_service()
    config = load_config(config_path)
    configure_logging()
    if config.cluster:
        from isolarm.cluster.agent import Agent

        asyncio.run(run_daemon(config_path, config, windows_path, Agent, Agent.run_connection))
    else:
        asyncio.run(run_daemon(config_path, config, windows_path, DaemonState))
