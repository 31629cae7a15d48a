"""Formats a `Ranking` as text."""

from collections.abc import Iterator

from isolarm.offline.score.ranking import Ranking, ThresholdResult
from isolarm.util.formatting import format_count, truncate_text
from isolarm.util.masking import to_printable
from isolarm.util.text_table import format_table

MAX_NAME_COLUMNS = 2
MAX_NAME_WIDTH = 32


def describe_preprocessing(ranking: Ranking) -> Iterator[str]:
    """Yield sentences on the rows and columns that were scored, skipped and imputed."""
    rows = format_count(ranking.scored_rows, "row")
    columns = format_count(len(ranking.columns), "column")
    yield f"Scored {rows} of {columns} with {ranking.detector}."
    if skipped := [f"{name} ({reason})" for name, reason in ranking.skipped_columns.items()]:
        yield to_printable(f"Columns not scored: {', '.join(skipped)}.")
    if ranking.empty_rows:
        yield f"Rows left out for having no numbers: {ranking.empty_rows:,}."
    if ranking.had_totals:
        yield "The last row holds totals, and is left out."
    if ranking.missing_cells:
        yield f"Missing cells, estimated from the rest of their row: {ranking.missing_cells:,}."
    if ranking.label and not ranking.comparison:
        yield "Detectors are not compared, because the labels are all alike."


def format_ranking(ranking: Ranking) -> str:
    sections = [_format_rows(ranking)]
    if ranking.flagging:
        sections.append(_format_threshold_result(ranking.flagging))
    if ranking.weights:
        weights = ", ".join(f"{weight:.2f}" for weight in ranking.weights)
        sections.append(f"Weights learnt from these labels: [{weights}]")
    if ranking.comparison:
        sections.append(_format_comparison(ranking))
    return "\n\n".join(sections)


def _format_rows(ranking: Ranking) -> str:
    rows = ranking.rows
    columns = [["row", *(str(row.row) for row in rows)]]
    for name in list(rows[0].names if rows else ())[:MAX_NAME_COLUMNS]:
        cells = name, *(row.names[name] for row in rows)
        columns.append([truncate_text(to_printable(cell), MAX_NAME_WIDTH) for cell in cells])
    columns.append(["score", *(f"{row.score:.4g}" for row in rows)])
    if ranking.flagging:
        columns.append(["flagged", *("yes" if row.flagged else "" for row in rows)])
    if ranking.label:
        label_names = {True: "anomaly", False: "normal", None: ""}
        columns.append(["label", *(label_names[row.anomaly] for row in rows)])
    if paths := [row.path_length for row in rows if row.path_length]:
        columns.append([f"splits (of {paths[0].typical:.1f})", *(f"{p.mean:.1f}" for p in paths)])
    columns.append(["reason", *(to_printable(row.reason) for row in rows)])
    header, *body = zip(*columns, strict=True)
    return format_table(header, body)


def _format_threshold_result(result: ThresholdResult) -> str:
    text = f"Flagged {result.flagged:,}"
    if result.threshold is not None:
        text += f" at a score of {result.threshold:.6g} or more"
    if result.caught is not None:
        text += f": {result.caught:,} caught, {result.missed:,} missed, {result.false:,} false"
    return f"{text}."


def _format_comparison(ranking: Ranking) -> str:
    recall_title = f"recall at {ranking.fpr * 100:g}% FPR"
    header = ["detector", "AUROC", "AUPRC", "precision at k", "best F1", recall_title]
    rows = []
    for row in ranking.comparison:
        values = row.auroc, row.auprc, row.precision_at_k, row.best_f1, row.recall_at_fpr
        rows.append([row.detector, *(f"{value:.3f}" for value in values)])
    return format_table(header, rows)
