from pathlib import Path

import click

from isolarm.cli._history import find_incidents
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import format_incident_table, print_json_lines


@click.command()
@click.argument("words", nargs=-1, metavar="[WORD]...")
@click.option("--open", "show", flag_value="open", help="Only those that are open.")
@click.option("--stopped", "show", flag_value="stopped", help="Only those that feedback stopped.")
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=20, show_default=True, help="Maximum count."
)
@config_option
@json_option
def command(
    words: tuple[str, ...], show: str | None, limit: int, config_path: Path, as_json: bool
) -> None:
    """List incidents: the open ones, then the latest.

    Each WORD must occur in an incident's source, labels, metrics, severity, summary or note.
    With --json, one incident is printed per line.
    """
    incidents, total = find_incidents(config_path, limit, q=" ".join(words), show=show)
    if as_json:
        print_json_lines(incidents)
    else:
        click.echo(format_incident_table(incidents) if incidents else "No incidents.")
    if total > len(incidents):
        click.echo(f"{len(incidents):,} of {total:,}; --limit shows more.", err=True)
