import json
import shutil
from pathlib import Path

import click

from isolarm.cli._history import get_incident
from isolarm.cli._options import config_option, json_option


@click.command()
@click.argument("incident_id", metavar="ID")
@config_option
@json_option
def command(incident_id: str, config_path: Path, as_json: bool) -> None:
    """Show why an incident opened, with charts. A prefix of its ID is enough."""
    incident = get_incident(config_path, incident_id)
    if as_json:
        click.echo(json.dumps(incident))
        return
    from isolarm.cli._explanation import format_explanation

    click.echo(format_explanation(incident, shutil.get_terminal_size().columns))
