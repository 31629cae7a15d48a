import sys
from pathlib import Path

import click

from isolarm.cli._options import json_option, plugin_dir_option


@click.command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Read FILE as this config's source would.",
)
@click.option("--source", metavar="NAME", help="Which of the config's sources.")
@click.option("--format", metavar="NAME", help="The parser.  [default: auto]")
@click.option("--timezone", metavar="ZONE", help="For times without one.  [default: the host's]")
@plugin_dir_option
@json_option
def command(
    file: str, config_path: Path | None, source: str | None, as_json: bool, **overrides: object
) -> None:
    """Show how each record of a file is read.

    FILE may be compressed; - is standard input. Secrets are masked, as they are in alerts.
    """
    from isolarm.offline.parse import write_records
    from isolarm.offline.source_selection import select_sources

    config, sources = select_sources((file,), config_path, source, overrides)
    [spec] = sources.values()
    settings = config.resolve_source_settings(spec)
    summary, error = write_records(
        spec.create(), settings, config.registry, sys.stdout.buffer, as_json=as_json
    )
    if summary:
        click.echo(summary, err=True)
    if error:
        raise error
