"""Runs a replay, and prints its alerts, summaries, evaluation and report."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path

import click
import msgspec

from isolarm.api import Alert, InputError
from isolarm.api.message import alert_text
from isolarm.cli._progress import show_progress
from isolarm.config.loading import Config
from isolarm.engine.settings import SourceSpec
from isolarm.offline.evaluation import BudgetTrials
from isolarm.offline.evaluation_report import format_evaluation_report
from isolarm.offline.known_incidents import read_periods
from isolarm.offline.replay import Replay
from isolarm.state import State
from isolarm.store.windows_file import WindowsFile
from isolarm.util.masking import to_printable


def run_replay(
    config: Config,
    specs: Mapping[str, SourceSpec],
    labels_path: Path | None,
    report_path: Path | None,
    windows_path: Path | None,
    as_json: bool,
) -> None:
    """Print what could be read, and then raise the first source's error, if any."""
    zones = {name: config.resolve_source_settings(spec).zone for name, spec in specs.items()}
    periods = {name: read_periods(labels_path, name, zones[name]) for name in specs if labels_path}

    def print_alert(alert: Alert) -> None:
        if as_json:
            print(msgspec.json.encode(alert).decode())
        else:
            print(alert_text(alert, zones[alert.source], colour=sys.stdout.isatty()), end="\n\n")

    windows_file = WindowsFile(windows_path, State(keep=False)) if windows_path else None
    replay = Replay(config, specs, print_alert, windows_file, try_budgets=bool(periods))
    with (
        contextlib.closing(windows_file) if windows_file else contextlib.nullcontext(),
        show_progress() as callback,
    ):
        replay.run(callback)
    sources = {name: source for name, source in replay.sources.items() if source.window_count}
    for name, source in sources.items():
        alerts = [alert for alert in replay.incidents.values() if alert.source == name]
        click.echo(to_printable(source.summarize(alerts)), err=True)
        if isinstance(trials := source.pipeline.scorer, BudgetTrials) and not source.error:
            opened = [msgspec.structs.replace(alert, event="opened") for alert in alerts]
            text = format_evaluation_report(periods[name], opened, trials.alerts, zones[name])
            click.echo(text, err=as_json)
    if report_path and sources:
        from isolarm.web.standalone import render_report

        source_types = {source.pipeline: source.spec.name for source in sources.values()}
        html = render_report(
            source_types, replay.incidents.values(), zones[next(reversed(sources))]
        )
        report_path.write_text(html, encoding="utf-8", errors="replace")
    errors = [source.error for source in replay.sources.values()]
    if error := next(filter(None, [*errors, windows_file and windows_file.error]), None):
        raise InputError(to_printable(error))
