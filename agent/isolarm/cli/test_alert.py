import time
from pathlib import Path

import click

from isolarm.cli._options import config_option


@click.command()
@click.argument("sink", required=False)
@click.option("--dry-run", is_flag=True, help="Print the payload and send nothing.")
@config_option
def command(sink: str | None, dry_run: bool, config_path: Path) -> None:
    """Send a sample alert and its resolution to SINK, or to all."""
    import asyncio
    import inspect

    from isolarm.api import DeliveryError
    from isolarm.config.loading import load_config
    from isolarm.delivery.test_alert import create_test_alert, render_payload, send_test_alert
    from isolarm.registry import find_error_location, is_built_in
    from isolarm.util.validation import suggest_name

    config = load_config(config_path)
    if sink and sink not in config.sinks:
        raise click.UsageError(f"unknown sink {sink!r}; {suggest_name(sink, config.sinks)}")
    if not config.sinks:
        raise click.UsageError(f"{config_path} has no sinks")
    alert = create_test_alert(time.time(), str(config.public_url) if config.public_url else None)
    failed = False
    for name in [sink] if sink else config.sinks:
        spec = config.sinks[name]
        heading = f"{name} ({spec.name}):"
        try:
            if dry_run:
                click.echo(heading, err=True)
                click.echo(render_payload(name, spec, config.timezone, alert))
            else:
                receipt = asyncio.run(send_test_alert(name, spec, config.timezone, alert))
                click.echo(f"{heading} delivered" + (f"; {receipt}" if receipt else ""))
        except DeliveryError as error:
            failed = True
            click.echo(f"{heading} FAILED; {error}")
            cause = None if is_built_in(spec.plugin) else error.__context__
            if cause and (location := find_error_location(inspect.getfile(spec.plugin), cause)):
                click.echo(f"  at {location}")
    if failed:
        raise click.exceptions.Exit(1)
