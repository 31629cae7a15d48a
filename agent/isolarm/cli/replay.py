from pathlib import Path

import click

from isolarm.cli._options import json_option, plugin_dir_option, windows_option


@click.command()
@click.argument("files", nargs=-1, type=click.Path(allow_dash=True))
@click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Use this config's settings. With no FILES, replay its sources.",
)
@click.option("--source", metavar="NAME", help="The config's source to replay, or to imitate.")
@click.option("--format", metavar="NAME", help="The parser.  [default: auto]")
@click.option("--step", metavar="1m", help="A window's length.  [default: found from the data]")
@click.option("--by", metavar="LABEL", multiple=True, help="Split into streams by this label.")
@click.option("--timezone", metavar="ZONE", help="For times without one.  [default: the host's]")
@click.option(
    "--labels",
    "labels_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Compare with the known incidents in this table of start and end times.",
)
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="OUT.html",
    help="Write the incidents and their charts as one web page.",
)
@plugin_dir_option
@json_option
@windows_option
def command(
    files: tuple[str, ...],
    config_path: Path | None,
    source: str | None,
    labels_path: Path | None,
    report_path: Path | None,
    as_json: bool,
    windows_path: Path | None,
    **overrides: object,
) -> None:
    """Find the incidents in past data, sending nothing.

    FILES are tables or logs, plain or compressed, read as one source; - is standard input.
    """
    if not files and not config_path:
        raise click.UsageError("give a FILE to replay, or a config with -c")
    if report_path and not report_path.parent.is_dir():
        raise click.UsageError(f"--report: there is no directory {report_path.parent}")
    if report_path and report_path.exists() and report_path.suffix not in (".html", ".htm", ""):
        raise click.UsageError(f"--report would overwrite {report_path}; name an .html file")
    from isolarm.cli._replay_output import run_replay
    from isolarm.offline.source_selection import select_sources

    config, sources = select_sources(files, config_path, source, overrides)
    run_replay(config, sources, labels_path, report_path, windows_path, as_json)
