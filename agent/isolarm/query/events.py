"""Validates and records the changes that users report."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, Field, StringConstraints

from isolarm.api import ChangeEvent, InputError, Options
from isolarm.query.service import QueryService
from isolarm.util.masking import mask_label_value, mask_secrets, to_printable
from isolarm.util.validation import suggest_name

MAX_CLOCK_SKEW_SECONDS = 300.0

_ShortText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class EventRequest(Options):
    text: _ShortText
    source: str | None = None
    labels: Annotated[dict[_ShortText, _ShortText], Field(max_length=16)] = {}
    time: AwareDatetime | None = None
    """Default: now."""


def add_event(queries: QueryService, request: EventRequest, now: float) -> ChangeEvent:
    sources = queries.sources.list_source_names()
    if request.source is not None and request.source not in sources:
        suggestion = suggest_name(request.source, sources)
        raise InputError(f"unknown source {request.source!r}; {suggestion}")
    time = request.time.timestamp() if request.time else now
    if not 0 <= time <= now + MAX_CLOCK_SKEW_SECONDS:
        raise InputError(f"time {request.time} must be between 1970 and now")
    labels = {
        to_printable(name): mask_label_value(name, to_printable(value))
        for name, value in request.labels.items()
    }
    text = mask_secrets(to_printable(" ".join(request.text.split())))
    event = ChangeEvent(datetime.fromtimestamp(int(time), UTC), text, request.source, labels)
    queries.alerts.correlator.events.add(event)
    return event
