"""Describes the input that `replay` and `parse` dropped or truncated."""

from collections import Counter

from isolarm.util.formatting import format_count


def describe_drops(drop_counts: Counter[str]) -> list[str]:
    """Return summary phrases for `drop_counts`, which is keyed by drop reason.

    A `max_*` limit is not reported as skipped input: a line that is truncated or has no
    template is still counted.
    """
    skipped, limits = [], []
    for reason, count in (+drop_counts).most_common():
        if reason.startswith("max_"):
            limits.append(f"reached {reason} {format_count(count, 'time')}")
        else:
            skipped.append(f"{count:,} ({reason})")
    return [f"skipped {', '.join(skipped)}", *limits] if skipped else limits
