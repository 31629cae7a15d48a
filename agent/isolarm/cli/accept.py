from pathlib import Path

import click

from isolarm.cli._client import call_api
from isolarm.cli._history import build_incident_path
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import print_json_lines


@click.command()
@click.argument("incident_id", metavar="ID")
@config_option
@json_option
def command(incident_id: str, config_path: Path, as_json: bool) -> None:
    """Take an open incident's current level as normal.

    The incident resolves, and later values of its metrics are compared with the new level.
    """
    incident = call_api(config_path, "POST", f"{build_incident_path(incident_id)}/accept")
    alert = incident["alert"]
    if as_json:
        print_json_lines([incident])
    elif alert["status"] == "resolved":
        click.echo(f"Accepted {alert['id']}: it is resolved, and its level is now normal.")
    else:
        click.echo(
            f"Accepted {alert['id']}: it resolves once the worker that scores it has the request."
        )
