import csv
from datetime import UTC, datetime
from pathlib import Path

import click

from isolarm.cli._client import call_api
from isolarm.cli._history import build_incident_path, find_incidents, get_incident
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import format_incident_table, print_json_lines
from isolarm.util.formatting import format_count
from isolarm.web.formatting import describe_verdict_effect


@click.command()
@click.argument("incident_id", metavar="[ID]", required=False)
@click.argument(
    "verdict",
    metavar="[false|real|undo]",
    type=click.Choice(["false", "real", "undo"], case_sensitive=False),
    required=False,
)
@click.option("--note", metavar="TEXT", help="A description of the incident.")
@click.option(
    "--export",
    "labels_path",
    type=click.Path(dir_okay=False, allow_dash=True),
    metavar="OUT.csv",
    help="Write the incidents marked real, for `replay --labels`.",
)
@config_option
@json_option
def command(
    incident_id: str | None,
    verdict: str | None,
    note: str | None,
    labels_path: str | None,
    config_path: Path,
    as_json: bool,
) -> None:
    """Mark an incident as real or as a false alarm.

    \b
    ID false   suppress similar incidents on its stream, unless clearly larger
    ID real    have similar incidents quote the --note
    ID undo    remove the verdict
    ID         show its verdict, and the incidents that it has suppressed

    With no ID, list all verdicts.
    """
    if note is not None and verdict not in ("false", "real"):
        raise click.UsageError("--note goes with a verdict: ID real or ID false")
    if labels_path and incident_id:
        raise click.UsageError("--export writes every incident marked real, and takes no ID")
    if labels_path:
        _export_labels(config_path, labels_path)
    elif incident_id and verdict:
        _set_verdict(config_path, incident_id, verdict, note, as_json)
    elif incident_id is not None:
        _show_verdict(config_path, incident_id, as_json)
    else:
        incidents, _ = find_incidents(config_path, show="judged")
        if as_json:
            print_json_lines(incidents)
        else:
            click.echo(format_incident_table(incidents) if incidents else "No verdicts.")


def _set_verdict(
    config_path: Path, id_prefix: str, verdict: str, note: str | None, as_json: bool
) -> None:
    path = f"{build_incident_path(id_prefix)}/verdict"
    if verdict == "undo":
        incident = call_api(config_path, "DELETE", path)
    else:
        incident = call_api(config_path, "PUT", path, {"verdict": verdict, "note": note})
    incident_id, trigger = incident["alert"]["id"], incident["alert"]["trigger"]
    if as_json:
        print_json_lines([incident])
    elif verdict == "undo":
        click.echo(f"The verdict on {incident_id} is undone.")
    else:
        effect = describe_verdict_effect(verdict, trigger, has_note=bool(incident["note"]))
        click.echo(f"Marked {incident_id} {verdict}. {effect}")
        click.echo(f"`isolarm feedback {incident_id} undo` takes this back.", err=True)


def _show_verdict(config_path: Path, id_prefix: str, as_json: bool) -> None:
    incident = get_incident(config_path, id_prefix)
    incident_id = incident["alert"]["id"]
    stopped = find_incidents(config_path, stopped_by=incident_id)[0] if incident["stopped"] else []
    if as_json:
        print_json_lines([incident, *stopped])
        return
    click.echo(format_incident_table([incident]))
    if stopped:
        click.echo(f"\nIts verdict has stopped:\n{format_incident_table(stopped)}")
    elif incident["verdict"] != "real":
        click.echo("\nIts verdict has stopped nothing." if incident["verdict"] else "\nNo verdict.")


def _export_labels(config_path: Path, labels_path: str) -> None:
    """Write the incidents marked real as CSV. An open incident ends at the current time."""
    incidents, _ = find_incidents(config_path, show="real")
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    rows = sorted(
        (alert["started_at"], alert["ended_at"] or now, alert["source"], alert["id"])
        for alert in (incident["alert"] for incident in incidents)
    )
    with click.open_file(labels_path, "w", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([("start", "end", "source", "incident"), *rows])
    click.echo(f"Exported {format_count(len(rows), 'incident')} marked real.", err=True)
