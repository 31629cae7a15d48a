from pathlib import Path

import click

from isolarm.cli._client import call_api
from isolarm.cli._options import config_option


@click.command()
@click.option("--token", is_flag=True, help="Print the token instead, for scripts.")
@click.option("--renew", is_flag=True, help="Replace the token first, which signs everyone out.")
@config_option
def command(token: bool, renew: bool, config_path: Path) -> None:
    """Print a link that signs a browser in to the page."""
    response = call_api(config_path, "POST" if renew else "GET", "/api/link")
    if token:
        click.echo(response["token"])
        return
    click.echo("\n".join(response["links"]))
    minutes = response["valid_for"] // 60
    click.echo(f"Open it within {minutes} minutes; the browser then stays signed in.", err=True)
