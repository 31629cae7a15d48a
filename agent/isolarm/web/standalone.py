"""A replay's report: the page's views in one file, with no script and no buttons."""

import time
from collections.abc import Collection, Mapping
from datetime import tzinfo

from isolarm.api import Alert
from isolarm.engine.pipeline import Pipeline
from isolarm.query.models import MAX_PAGE, IncidentReport, StreamSearch, to_datetime
from isolarm.query.streams import describe_source, search_streams
from isolarm.web.render import render_template

MAX_LISTED = 2000
MAX_EXPLAINED = 200


def render_report(
    source_types: Mapping[Pipeline, str], alerts: Collection[Alert], zone: tzinfo
) -> str:
    """Render the latest alert of each incident. Beyond the limits, the strongest are kept."""
    ranked = sorted(alerts, key=lambda alert: (alert.severity != "critical", -(alert.score or 0)))
    listed = sorted(ranked[:MAX_LISTED], key=lambda alert: (alert.started_at, alert.id))
    pipelines = {pipeline.name: pipeline for pipeline in source_types}
    charted = (pipelines[alert.source].refresh_charts(alert) for alert in listed)
    return render_template(
        "report",
        standalone=True,
        root="",
        zone=zone,
        now=None,
        generated_at=to_datetime(time.time()),
        total=len(alerts),
        critical=sum(alert.severity == "critical" for alert in alerts),
        incidents=[IncidentReport(alert, announced=True) for alert in charted],
        explained={alert.id for alert in ranked[:MAX_EXPLAINED]},
        sources=[describe_source(pipeline, name) for pipeline, name in source_types.items()],
        streams=search_streams(source_types, alerts, StreamSearch(limit=MAX_PAGE)),
    )
