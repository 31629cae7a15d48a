"""The page's views and forms."""

import time
from typing import Any, TypeVar

from aiohttp import web

from isolarm.api import InputError
from isolarm.query.actions import ActionRequest, explain_unacceptable
from isolarm.query.models import FeedbackRequest, IncidentSearch, Search, StreamSearch
from isolarm.web.api import SilenceRequest, add_silence
from isolarm.web.backend import Backend
from isolarm.web.responses import build_redirect, render_response
from isolarm.web.serialization import read_form, validate_input

MAX_RECENT_INCIDENTS = 8
MAX_STOPPED_INCIDENTS = 10

_Search = TypeVar("_Search", bound=Search)


def build_routes(backend: Backend) -> list[web.RouteDef]:
    queries, call, alerts = backend.queries, backend.call, backend.queries.alerts
    silencer = alerts.silencer

    def render_page(request: web.Request, template: str, /, **context: Any) -> web.Response:
        return render_response(request, template, zone=alerts.zone, now=time.time(), **context)

    def load_overview() -> dict[str, Any]:
        status = queries.get_status()
        recent = IncidentSearch(show="resolved", limit=MAX_RECENT_INCIDENTS)
        return {
            "daemon": status,
            "open": [queries.get_incident(report.alert.id) for report in status.incidents],
            "recent": queries.incidents.search(recent),
        }

    def load_incident(id_prefix: str) -> dict[str, Any]:
        report = queries.get_incident(id_prefix)
        alert = report.alert
        search = IncidentSearch(stopped_by=alert.id, limit=MAX_STOPPED_INCIDENTS)
        return {
            "incident": report,
            "can_accept": explain_unacceptable(alert) is None,
            "stopped": queries.incidents.search(search).items if report.stopped else [],
            "suppression": silencer.find_suppression(alert.source, alert.labels, time.time()),
            "group": alerts.groups.get_group(alerts.correlator.get_group_id(alert.id) or ""),
            "failures": alerts.dispatcher.list_failures(incident=alert.id),
        }

    async def show_overview(request: web.Request) -> web.Response:
        return render_page(request, "overview", **await call(load_overview))

    async def show_incidents(request: web.Request) -> web.Response:
        search = _parse_search(request, IncidentSearch)
        results = await call(lambda: queries.search_incidents(search))
        return render_page(request, "incidents", search=search, results=results)

    async def show_incident(request: web.Request) -> web.Response:
        context = await call(lambda: load_incident(request.match_info["id"]))
        return render_page(request, "incident", **context)

    async def show_streams(request: web.Request) -> web.Response:
        search = _parse_search(request, StreamSearch)
        results = await call(lambda: queries.sources.search_streams(search, time.time()))
        return render_page(request, "streams", search=search, results=results)

    async def show_silences(request: web.Request, **context: Any) -> web.Response:
        context["silences"] = await call(lambda: silencer.list_silences(time.time()))
        context["sources"] = await call(queries.sources.list_source_names)
        return render_page(request, "silences", maintenance=alerts.settings.maintenance, **context)

    async def submit_verdict(request: web.Request) -> web.Response:
        form, id_prefix = await read_form(request), request.match_info["id"]
        feedback = None if form.get("verdict") == "undo" else validate_input(form, FeedbackRequest)
        report = await call(lambda: queries.record_feedback(id_prefix, feedback), commit=True)
        return build_redirect(request, f"incidents/{report.alert.id}")

    async def submit_acceptance(request: web.Request) -> web.Response:
        id_prefix = request.match_info["id"]
        report = await call(lambda: queries.accept_incident(id_prefix), commit=True)
        return build_redirect(request, f"incidents/{report.alert.id}")

    async def submit_silence(request: web.Request) -> web.Response:
        form = await read_form(request)
        try:
            labels = _parse_labels(form.get("labels", ""))
            silence = validate_input(form | {"labels": labels}, SilenceRequest)
            await call(lambda: add_silence(queries, silence), commit=True)
        except InputError as error:
            return await show_silences(request, status=400, error=str(error), form=form)
        path = f"incidents/{silence.incident}" if silence.incident else "silences"
        return build_redirect(request, path)

    async def submit_action(request: web.Request) -> web.Response:
        action = validate_input({"user": "page"} | await read_form(request), ActionRequest)
        await call(lambda: queries.actions.apply(request.match_info["id"], action), commit=True)
        return build_redirect(request, request.path.strip("/").removesuffix("/actions"))

    async def delete_silence(request: web.Request) -> web.Response:
        await call(lambda: silencer.end_silence(request.match_info["id"], time.time()), commit=True)
        return build_redirect(request, "silences")

    return [
        web.get("/", show_overview),
        web.get("/incidents", show_incidents),
        web.get("/incidents/{id}", show_incident),
        web.post("/incidents/{id}/verdict", submit_verdict),
        web.post("/incidents/{id}/actions", submit_action),
        web.post("/incidents/{id}/accept", submit_acceptance),
        web.get("/streams", show_streams),
        web.get("/silences", show_silences),
        web.post("/silences", submit_silence),
        web.post("/silences/{id}/end", delete_silence),
    ]


def _parse_search(request: web.Request, model: type[_Search]) -> _Search:
    """Validate the query, ignoring empty fields and parameters that other sites add to links."""
    query = request.query
    return validate_input({key: query[key] for key in model.model_fields if query.get(key)}, model)


def _parse_labels(text: str) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for pair in text.replace(",", " ").split():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise InputError(f"write each label as name=value, such as host=web-3, not {pair!r}")
        labels.setdefault(name, []).append(value)
    return labels
