"""The metrics of a log stream, with the hints that keep routine changes from raising alerts."""

from isolarm.api import Level, Series
from isolarm.engine.logs.fields import is_duration_field
from isolarm.engine.logs.templates import OVERFLOW_TEMPLATES, Template

# A deploy's new messages add to the total, so increases are detected per template instead.
LINES = Series("lines", kind="count", direction="down")
LEVELS: dict[int, Series] = {
    Level.DEBUG: Series("lines.debug", kind="count", direction="down", min_change=10),
    Level.INFO: Series("lines.info", kind="count", direction="down", min_change=10),
    Level.WARNING: Series("lines.warning", kind="count", direction="up", min_change=10),
    Level.ERROR: Series("lines.error", kind="count", direction="up", min_change=5),
    Level.CRITICAL: Series("lines.critical", kind="count", direction="up", min_change=2),
}
STATUSES = {
    1: Series("status.1xx", kind="count", min_change=10),
    2: Series("status.2xx", kind="count", min_change=5),
    3: Series("status.3xx", kind="count", min_change=10),
    4: Series("status.4xx", kind="count", direction="up", min_change=10),
    5: Series("status.5xx", kind="count", direction="up", min_change=3),
}
ERROR_SHARE = Series("error_share", direction="up", min_change=0.1)
BURSTS = Series("repeated_lines", kind="count", direction="up")
FAILURE_BURSTS = Series("repeated_failures", kind="count", direction="up")
FAILURES = Series("lines.failure", kind="count", direction="up", min_change=10)
"""Detection subtracts these from `lines`, so that errors which stop are not a fall in traffic."""
# These two are verdicts: their templates have already been compared with their own baselines.
UNUSUAL_FAILURES = Series("unusual_failures", kind="count", direction="up", limit=0)
NEW_FAILURES = Series("new_failures", kind="count", direction="up", limit=0)


def make_template_series(template: Template) -> Series:
    # An overflow template's count falls whenever templates are evicted, which is not an anomaly.
    if template.failure or template in OVERFLOW_TEMPLATES:
        return Series(template.metric, kind="count", direction="up", min_change=8)
    return Series(template.metric, kind="count")


def make_field_series(name: str) -> Series:
    return Series(name, kind="spread", direction="up" if is_duration_field(name) else "both")
