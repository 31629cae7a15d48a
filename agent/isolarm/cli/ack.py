from pathlib import Path

import click

from isolarm.cli._client import call_api
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import print_json_lines
from isolarm.util.formatting import format_count


def _get_login_name() -> str:
    import getpass
    import os

    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # The uid has no passwd entry, as in many containers.
        return f"uid {os.getuid()}"


@click.command()
@click.argument("id_prefix", metavar="ID")
@click.option("--undo", is_flag=True, help="Remove the acknowledgement.")
@click.option(
    "--user",
    metavar="NAME",
    default=_get_login_name,
    help="The name to record. Default: your login name.",
)
@config_option
@json_option
def command(id_prefix: str, undo: bool, user: str, config_path: Path, as_json: bool) -> None:
    """Acknowledge a group, which stops its reminders.

    ID is the id of the group, or of one of its incidents.
    """
    if not (id_prefix.isascii() and id_prefix.isalnum()):
        raise click.UsageError(f"{id_prefix!r} is not a group or incident id, such as 7f3a9c21d04e")
    request = {"action": "unacknowledge" if undo else "acknowledge", "user": user}
    group = call_api(config_path, "POST", f"/api/groups/{id_prefix}/actions", request)
    name = f"Group {group['id']} ({format_count(group['incident_count'], 'incident')})"
    if as_json:
        print_json_lines([group])
    elif undo:
        click.echo(f"{name} is not acknowledged.")
    else:
        click.echo(f"{name} is acknowledged by {group['acknowledged_by']}.")
