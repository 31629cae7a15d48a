import json
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from isolarm.cli._client import call_api
from isolarm.cli._options import config_option, json_option
from isolarm.cli._terminal import sanitize_text
from isolarm.util.formatting import format_stream_name


@click.group()
def command() -> None:
    """Record deploys and other changes, which alerts then name."""


@command.command("add")
@click.argument("text")
@click.argument("labels", nargs=-1, metavar="[LABEL=VALUE]...")
@click.option("--source", metavar="NAME", help="The source that changed.  [default: any]")
@config_option
@json_option
def add_event(
    text: str, labels: tuple[str, ...], source: str | None, config_path: Path, as_json: bool
) -> None:
    """Record a change that happens now, to the streams with these labels."""
    label_values = {}
    for label in labels:
        name, equals, value = label.partition("=")
        if not (name and equals):
            raise click.UsageError(f"{label!r} is not LABEL=VALUE; quote a TEXT that has spaces")
        label_values[name] = value
    body = {"text": text, "source": source, "labels": label_values}
    event = call_api(config_path, "POST", "/api/events", body)
    click.echo(json.dumps(event) if as_json else _format_event(event))


@command.command("list")
@config_option
@json_option
def list_events(config_path: Path, as_json: bool) -> None:
    """List the recorded changes, latest first."""
    events = call_api(config_path, "GET", "/api/events")
    text = "\n".join(map(_format_event, events)) or "No events."
    click.echo(json.dumps(events) if as_json else text)


def _format_event(event: dict[str, Any]) -> str:
    time = datetime.fromisoformat(event["time"]).astimezone()
    streams = format_stream_name(event["source"] or "any source", event["labels"])
    return sanitize_text(f"{time:%Y-%m-%d %H:%M:%S %Z}  {streams}  {event['text']}")
