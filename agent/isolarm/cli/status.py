import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from isolarm.cli import _terminal as terminal
from isolarm.cli._client import call_api
from isolarm.cli._options import config_option, json_option
from isolarm.util.formatting import format_age, format_count, format_counts
from isolarm.web.formatting import describe_warm_up, summarize_status

STALE_SECONDS = 3
MIN_DISPLAYED_LAG_SECONDS = 5


@click.command()
@config_option
@json_option
def command(config_path: Path, as_json: bool) -> None:
    """Show the daemon's open incidents, sources and sinks."""
    status = call_api(config_path, "GET", "/api/status")
    click.echo(json.dumps(status) if as_json else "\n\n".join(_format_sections(status)))


def _format_sections(status: dict[str, Any]) -> Iterator[str]:
    yield _format_heading(status)
    if problems := status["problems"]:
        yield "\n".join(map(_format_problem, problems))
    if incidents := status["incidents"]:
        omitted_count = sum(status["open"].values()) - len(incidents)
        hint = f"\n+{omitted_count:,} more: isolarm incidents --open" if omitted_count > 0 else ""
        yield terminal.format_incident_table(incidents) + hint
    if sources := status["sources"]:
        header = ["SOURCE", "STATE", "TYPE", "STREAMS", "SERIES", "LAST WINDOW", "READ"]
        table = terminal.format_status_table(header, map(_format_source_row, sources))
        yield table + _format_warm_ups(sources) + _format_errors(sources)
    if sinks := status["sinks"]:
        header = ["SINK", "STATE", "TYPE", "SENT", "WAITING", "GIVEN UP"]
        table = terminal.format_status_table(header, map(_format_sink_row, sinks))
        yield table + _format_errors(sinks)
    if workers := status["workers"]:
        header = ["WORKER", "ROLE", "PARTITIONS", "WINDOWS", "WAITING", "DROPPED"]
        yield terminal.format_status_table(header, map(_format_worker_row, workers))


def _format_heading(status: dict[str, Any]) -> str:
    is_healthy = not status["problems"] and all(sink["healthy"] for sink in status["sinks"])
    source_states = [source["state"] for source in status["sources"]]
    display_status, summary = summarize_status(status["open"], source_states, is_healthy=is_healthy)
    uptime = format_age(terminal.compute_age(status["started_at"]))
    details = [f"isolarm {status['version']}", f"up for {uptime}"]
    if status["silences"]:
        details.append(format_count(len(status["silences"]), "silence"))
    if terminal.compute_age(as_of := status["as_of"]) > STALE_SECONDS:
        details.append(f"busy, so these figures are from {terminal.format_time_ago(as_of)}")
    return f"{terminal.style_status(summary, display_status)}  ({', '.join(details)})"


def _format_problem(alert: dict[str, Any]) -> str:
    return terminal.style_status(f"! {terminal.sanitize_text(alert['summary'])}", alert["severity"])


def _format_source_row(source: dict[str, Any]) -> list[str]:
    lag = source["lag"]
    lag_suffix = f", {format_age(lag)} behind" if lag > MIN_DISPLAYED_LAG_SECONDS else ""
    learning_suffix = f" ({source['learning']:,} learning)" if source["learning"] else ""
    return [
        source["name"],
        source["state"] + lag_suffix,
        source["type"],
        f"{source['streams']:,}{learning_suffix}",
        f"{source['series']:,}",
        terminal.format_time_ago(source["last_window"]),
        format_counts(source["received"]) or "nothing yet",
    ]


def _format_warm_ups(sources: list[dict[str, Any]]) -> str:
    return "".join(
        f"\n  {terminal.sanitize_text(source['name'])}: {describe_warm_up(seconds)}"
        for source in sources
        if (seconds := source["warm_up_seconds"])
    )


def _format_sink_row(sink: dict[str, Any]) -> list[str]:
    counts = (f"{sink[key]:,}" for key in ("sent", "queued", "failed"))
    return [sink["name"], "ready" if sink["healthy"] else "failing", sink["type"], *counts]


def _format_worker_row(worker: dict[str, Any]) -> list[str]:
    counts = (len(worker["partitions"]), worker["scored"], worker["waiting"])
    return [
        f"{worker['host']} ({worker['pid']})",
        "notifier" if worker["notifier"] else "",
        *(f"{count:,}" for count in counts),
        format_counts(worker["dropped"]),
    ]


def _format_errors(components: list[dict[str, Any]]) -> str:
    """List the drop counts and last error of each source or sink in `components`."""
    lines = []
    for component in components:
        if dropped := format_counts(component["dropped"]):
            lines.append(f"{component['name']} dropped {dropped}")
        if error := component["last_error"]:
            time_ago = terminal.format_time_ago(component["last_error_at"])
            lines.append(f"{component['name']}, last error {time_ago}: {error}")
    return "".join(f"\n  {terminal.sanitize_text(line)}" for line in lines)
