"""Formats the comparison of a replay's alerts with known incidents, for `replay --labels`."""

import statistics
from collections.abc import Iterable, Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from isolarm.api import Alert
from isolarm.offline.evaluation import EvaluationResult, Period, evaluate_alerts
from isolarm.util.durations import format_duration
from isolarm.util.masking import to_printable
from isolarm.util.text_table import format_table


def format_evaluation_report(
    periods: list[Period],
    alerts: Iterable[Alert],
    alerts_by_budget: Mapping[str, list[Alert]],
    zone: ZoneInfo,
) -> str:
    """List the missed `periods` and false `alerts`, then the totals for each alert budget."""

    def format_time(time: float) -> str:
        return f"{datetime.fromtimestamp(time, zone):%Y-%m-%d %H:%M}"

    result = evaluate_alerts(periods, alerts)
    caught, missed, false, delay = _format_totals(result)
    lines = [
        f"Caught {caught} of {len(periods)}, missed {missed}, false {false}, median delay {delay}."
    ]
    for start, end in result.missed:
        lines.append(f"  missed  {format_time(start)} to {format_time(end)}")
    for alert in result.false:
        detected_at = format_time(alert.detected_at.timestamp())
        lines.append(f"  false   {detected_at}  {to_printable(alert.summary)}")
    header = ["false_alerts", "caught", "missed", "false", "median delay"]
    rows = [
        [budget, *_format_totals(evaluate_alerts(periods, budget_alerts))]
        for budget, budget_alerts in alerts_by_budget.items()
    ]
    return "\n".join([*lines, "", format_table(header, rows, right_aligned=range(1, len(header)))])


def _format_totals(result: EvaluationResult) -> list[str]:
    delay = format_duration(statistics.median(result.delays)) if result.delays else "-"
    return [*(str(len(items)) for items in (result.caught, result.missed, result.false)), delay]
