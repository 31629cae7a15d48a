import math
from typing import Any

import click

from isolarm.cli._options import json_option, plugin_dir_option


def _require_finite(_context: object, _option: object, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("must be a finite number")
    return value


@click.command()
@click.argument("table", type=click.Path(allow_dash=True))
@click.option("--train", type=click.Path(), help="Learn from these clean rows, not from TABLE.")
@click.option(
    "--detector",
    "detectors",
    metavar="NAME",
    multiple=True,
    help="Rank by this detector; with labels, repeat it to compare several.  [default: ensemble]",
)
@click.option(
    "--option",
    "detector_options",
    metavar="KEY=VALUE",
    multiple=True,
    help="An option of the first detector, in YAML.",
)
@click.option("--ignore", metavar="COLUMN", multiple=True, help="Exclude this column.")
@click.option("--use", metavar="COLUMN", multiple=True, help="Score only these columns.")
@click.option("--label", metavar="COLUMN", help="The column that marks known anomalies.")
@click.option("--anomaly", metavar="VALUE", help="Its value for one.  [default: 1, true, yes]")
@click.option(
    "--threshold",
    type=float,
    callback=_require_finite,
    help="Flag scores of this or more.  [default for the ensemble: 1 + log10 of the rows]",
)
@click.option(
    "--contamination",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    callback=_require_finite,
    help="Flag this fraction of the rows.",
)
@click.option(
    "--miss-cost",
    type=click.FloatRange(0, min_open=True),
    callback=_require_finite,
    help="Flag at minimum cost, when a miss costs this many false alarms. Needs labels.",
)
@click.option(
    "--fpr",
    type=click.FloatRange(0, 1),
    callback=_require_finite,
    default=0.01,
    show_default=True,
    help="The false-positive rate at which to compare recall.",
)
@click.option("--learn-weights", is_flag=True, help="Weight the ensemble's members by the labels.")
@click.option(
    "--top",
    type=click.IntRange(0),
    help="Show this many rows; 0 is all.  [default: 20, or all that are flagged]",
)
@click.option("--encoding", metavar="NAME", help="Of the files.  [default: found from the data]")
@plugin_dir_option
@json_option
def command(as_json: bool, **arguments: Any) -> None:
    """Rank the rows of a table, most anomalous first, with the reason for each.

    TABLE is CSV or TSV, plain or compressed; - is standard input.
    """
    if sum(arguments[rule] is not None for rule in ("threshold", "contamination", "miss_cost")) > 1:
        raise click.UsageError("give only one of --threshold, --contamination and --miss-cost")
    import msgspec

    from isolarm.offline.score.dataset import ScoreRequest
    from isolarm.offline.score.ranking import rank_rows
    from isolarm.offline.score.report import describe_preprocessing, format_ranking

    ranking = rank_rows(ScoreRequest(**arguments))
    for line in describe_preprocessing(ranking):
        click.echo(line, err=True)
    click.echo(msgspec.json.encode(ranking) if as_json else format_ranking(ranking))
