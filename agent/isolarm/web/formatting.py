"""Text shared by the page and the commands. `status` imports this module, so keep it light."""

import math
from collections.abc import Collection, Mapping

from isolarm.util.formatting import format_count

_TRIGGER_DESCRIPTIONS = {
    "limit": "A fixed limit opened this incident, whatever the votes.",
    "record": "A value or jump far beyond any remembered opened this incident, whatever the votes.",
    "shock": "Many metrics jumping at once opened this incident, whatever the other votes.",
}


def describe_trigger(trigger: str, threshold: float | None) -> str:
    """Return the caption of the votes: the rule that overrode them, or else `threshold`."""
    default = f"An incident opens at {threshold:.1f}." if threshold else ""
    return _TRIGGER_DESCRIPTIONS.get(trigger, default)


def describe_verdict_effect(verdict: str, trigger: str, *, has_note: bool) -> str:
    if verdict == "real" and has_note:
        return "Later incidents like it will quote the note."
    if verdict == "real":
        return "It can now be exported as a known incident."
    if trigger == "limit":
        return "It sends no more reminders. A fixed limit opened it, so later ones are still sent."
    if trigger == "forecast":
        return "It sends no more reminders. `forecast: false` on its metric stops later ones."
    return "Later incidents like it on its stream are recorded but not sent, unless clearly larger."


def describe_warm_up(seconds: float) -> str:
    return f"{format_count(math.ceil(seconds / 60), 'minute')} of warm-up left"


def summarize_status(
    open_counts: Mapping[str, int], source_states: Collection[str], *, is_healthy: bool
) -> tuple[str, str]:
    """Return a display status, which selects a color, and a one-line summary of the daemon."""
    if active_count := open_counts["critical"] + open_counts["warning"]:
        severity = "critical" if open_counts["critical"] else "warning"
        return severity, format_count(active_count, "open incident")
    if not is_healthy or "failing" in source_states:
        return "warning", "isolarm needs attention"
    if open_counts["held"]:
        return "neutral", f"{format_count(open_counts['held'], 'incident')} held back"
    if "watching" in source_states:
        return "resolved", "All quiet"
    if "learning" in source_states or "catching up" in source_states:
        return "neutral", "Learning what is normal"
    return "neutral", "Waiting for data"
