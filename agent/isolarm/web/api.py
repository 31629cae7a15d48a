"""The endpoints of the JSON API."""

import glob
import time
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from isolarm.api import Duration, InputError, Options
from isolarm.delivery.outbox import FailedAlert
from isolarm.delivery.settings import StreamMatch, check_source_patterns
from isolarm.delivery.silencer import Silence
from isolarm.query.actions import ActionRequest
from isolarm.query.events import EventRequest, add_event
from isolarm.query.models import FeedbackRequest, IncidentSearch, StreamSearch
from isolarm.query.service import QueryService
from isolarm.web.backend import Backend
from isolarm.web.routing import ApiCall, Endpoint
from isolarm.web.serialization import validate_input

MAX_SILENCE_SECONDS = 366 * 86400


class SilenceRequest(StreamMatch):
    incident: str | None = None
    """The id, or id prefix, of an incident whose stream is to be silenced."""
    all: bool = False
    """Confirms that a silence with no source, label or incident is meant to cover everything."""
    duration: Annotated[Duration, Field(gt=0, le=MAX_SILENCE_SECONDS)]
    comment: Annotated[str, Field(max_length=500)] = ""


class FailureFilter(Options):
    sink: str | None = None
    incident: str | None = None


def add_silence(queries: QueryService, request: SilenceRequest) -> Silence:
    selectors = [request.source or request.labels, request.incident, request.all]
    if sum(map(bool, selectors)) != 1:
        raise InputError("name what to silence: sources and labels, or an incident, or all")
    if errors := check_source_patterns(request, queries.sources.list_source_names()):
        raise InputError(errors[0])
    match: StreamMatch = request
    if request.incident:
        alert = queries.incidents.get(request.incident).alert
        labels = {name: [glob.escape(value)] for name, value in alert.labels.items()}
        match = StreamMatch(source=[glob.escape(alert.source)], labels=labels)
    return queries.alerts.silencer.add(match, request.duration, request.comment, time.time())


def build_endpoints(backend: Backend) -> dict[str, Endpoint]:
    queries, alerts = backend.queries, backend.queries.alerts
    dispatcher, silencer = alerts.dispatcher, alerts.silencer

    def wrap_query(handler: Callable[[ApiCall], object]) -> Endpoint:
        return Endpoint(lambda call: backend.call(lambda: handler(call)))

    def wrap_command(handler: Callable[[ApiCall], object], status: int = 200) -> Endpoint:
        return Endpoint(lambda call: backend.call(lambda: handler(call), commit=True), status)

    def search_streams(call: ApiCall) -> object:
        return queries.sources.search_streams(validate_input(call.query, StreamSearch), time.time())

    def search_incidents(call: ApiCall) -> object:
        search = validate_input(call.query, IncidentSearch)
        return queries.incidents.search(search, with_charts=False)

    def set_verdict(call: ApiCall) -> object:
        return queries.record_feedback(call.id, validate_input(call.body, FeedbackRequest))

    def apply_action(call: ApiCall) -> object:
        return queries.actions.apply(call.id, validate_input(call.body, ActionRequest))

    def create_silence(call: ApiCall) -> object:
        return add_silence(queries, validate_input(call.body, SilenceRequest))

    def create_event(call: ApiCall) -> object:
        return add_event(queries, validate_input(call.body, EventRequest), time.time())

    def describe_deliveries(_: ApiCall) -> object:
        return {"sinks": dispatcher.list_sink_statuses(), "unannounced": alerts.unannounced.value}

    def list_failures(call: ApiCall) -> object:
        return dispatcher.list_failures(call.query.get("sink"), call.query.get("incident"))

    def select_failures(call: ApiCall) -> list[FailedAlert]:
        selection = validate_input(call.body, FailureFilter)
        return dispatcher.list_failures(selection.sink, selection.incident)

    def resend_failures(call: ApiCall) -> object:
        dispatcher.resend(failures := select_failures(call), time.time())
        return failures

    def discard_failures(call: ApiCall) -> object:
        dispatcher.discard(failures := select_failures(call))
        return failures

    return {
        "GET /api/status": Endpoint(lambda _: backend.get_status()),
        "GET /api/streams": wrap_query(search_streams),
        "GET /api/incidents": wrap_query(search_incidents),
        "GET /api/incidents/{id}": wrap_query(lambda call: queries.get_incident(call.id)),
        "PUT /api/incidents/{id}/verdict": wrap_command(set_verdict),
        "DELETE /api/incidents/{id}/verdict": wrap_command(
            lambda call: queries.record_feedback(call.id, None)
        ),
        "POST /api/incidents/{id}/accept": wrap_command(
            lambda call: queries.accept_incident(call.id)
        ),
        "GET /api/silences": wrap_query(lambda _: silencer.list_silences(time.time())),
        "POST /api/silences": wrap_command(create_silence, 201),
        "DELETE /api/silences/{id}": wrap_command(
            lambda call: silencer.end_silence(call.id, time.time())
        ),
        "POST /api/groups/{id}/actions": wrap_command(apply_action),
        "GET /api/events": wrap_query(lambda _: alerts.correlator.events.list_all()),
        "POST /api/events": wrap_command(create_event, 201),
        "GET /api/deliveries": wrap_query(describe_deliveries),
        "GET /api/deliveries/failures": wrap_query(list_failures),
        "POST /api/deliveries/resend": wrap_command(resend_failures),
        "POST /api/deliveries/discard": wrap_command(discard_failures),
    }
