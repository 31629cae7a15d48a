import json
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from isolarm.cli._client import call_api
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import sanitize_text
from isolarm.util.formatting import format_stream_name


@click.group()
def command() -> None:
    """Suppress alerts for a period. Silenced data is not learned as normal."""


@command.command("add")
@click.argument("labels", nargs=-1, metavar="[LABEL=VALUE]...")
@click.option("--source", "sources", multiple=True, metavar="NAME", help="Only this source.")
@click.option("--incident", metavar="ID", help="The stream of this incident.")
@click.option("--all", "match_all", is_flag=True, help="Every stream.")
@click.option("--for", "duration", default="1h", show_default=True, help="Such as 30m or 2d.")
@click.option("--comment", default="", help="The reason.")
@config_option
@json_option
def add_silence(
    labels: tuple[str, ...],
    sources: tuple[str, ...],
    incident: str | None,
    match_all: bool,
    duration: str,
    comment: str,
    config_path: Path,
    as_json: bool,
) -> None:
    """Silence the streams with these labels. A * in a value or source matches any text."""
    label_values: dict[str, list[str]] = {}
    for label in labels:
        name, equals, value = label.partition("=")
        if not (name and equals):
            raise click.UsageError(f"{label!r} is not LABEL=VALUE; a source is named by --source")
        label_values.setdefault(name, []).append(value)
    body = {"source": sources, "labels": label_values, "incident": incident, "all": match_all}
    body |= {"duration": duration, "comment": comment}
    silence = call_api(config_path, "POST", "/api/silences", body)
    click.echo(json.dumps(silence) if as_json else _format_silence(silence))


@command.command("list")
@config_option
@json_option
def list_silences(config_path: Path, as_json: bool) -> None:
    """List the active silences."""
    silences = call_api(config_path, "GET", "/api/silences")
    text = "\n".join(map(_format_silence, silences)) or "No silences."
    click.echo(json.dumps(silences) if as_json else text)


@command.command("end")
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@config_option
def end_silences(ids: tuple[str, ...], config_path: Path) -> None:
    """End silences now. Incidents that are still open are then announced."""
    for silence_id in ids:
        call_api(config_path, "DELETE", f"/api/silences/{quote(silence_id, safe='')}")
        click.echo(f"Ended {silence_id}.")


def _format_silence(silence: dict[str, Any]) -> str:
    until = datetime.fromisoformat(silence["ends_at"]).astimezone()
    labels = {name: ",".join(values) for name, values in silence["labels"].items()}
    streams = format_stream_name(",".join(silence["source"]) or "every source", labels)
    comment = f"  ({silence['comment']})" if silence["comment"] else ""
    return sanitize_text(f"{silence['id']}  until {until:%Y-%m-%d %H:%M %Z}  {streams}{comment}")
