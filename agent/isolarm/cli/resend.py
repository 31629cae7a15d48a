import json
from pathlib import Path
from urllib.parse import urlencode

import click

from isolarm.cli._client import call_api
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import sanitize_text
from isolarm.util.formatting import format_stream_name


@click.command()
@click.argument("sink", required=False)
@click.option("--incident", metavar="ID", help="Only this incident's alerts.")
@click.option("--list", "action", flag_value="list", help="Only show them, with their errors.")
@click.option("--discard", "action", flag_value="discard", help="Delete them.")
@config_option
@json_option
def command(
    sink: str | None, incident: str | None, action: str | None, config_path: Path, as_json: bool
) -> None:
    """Resend the alerts that a sink rejected."""
    filters = {name: value for name, value in (("sink", sink), ("incident", incident)) if value}
    if action == "list":
        failures = call_api(config_path, "GET", f"/api/deliveries/failures?{urlencode(filters)}")
    else:
        failures = call_api(config_path, "POST", f"/api/deliveries/{action or 'resend'}", filters)
    if as_json:
        click.echo(json.dumps(failures))
        return
    for failure in failures:
        alert = failure["alert"]
        description = f"{format_stream_name(alert['source'], alert['labels'])}: {alert['summary']}"
        click.echo(
            sanitize_text(f"{failure['sink']}  {alert['id']}  {alert['status']}  {description}")
        )
        click.echo(f"  {failure['error']}")
    outcome = {"list": "Kept", "discard": "Discarded"}.get(action or "", "Queued again")
    click.echo(f"{outcome}: {len(failures)}." if failures else "No failed alerts.")
