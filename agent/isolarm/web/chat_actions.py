"""The routes that a signed token authorises instead of a session: links and button callbacks."""

from aiohttp import web

from isolarm.alerting.action_tokens import InvalidTokenError
from isolarm.api import InputError
from isolarm.api.actions import CallbackParser
from isolarm.query.chat_actions import CALLBACK_PATH, LINK_PATH, ChatActions
from isolarm.web.backend import Backend
from isolarm.web.responses import render_response
from isolarm.web.serialization import build_json_response, read_form


def build_routes(backend: Backend) -> list[web.RouteDef]:
    call, alerts = backend.call, backend.queries.alerts
    actions = ChatActions(backend.queries, call, has_page=True)

    async def show_confirmation(request: web.Request, outcome: str | None = None) -> web.Response:
        try:
            group = await call(lambda: actions.find_linked_group(request.match_info["token"]))
        except InvalidTokenError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        labels = await call(lambda: actions.list_actions(group))
        return render_response(
            request, "confirmation", group=group, labels=labels, outcome=outcome, zone=alerts.zone
        )

    async def submit_confirmation(request: web.Request) -> web.Response:
        form, token = await read_form(request), request.match_info["token"]
        action, user = form.get("action", ""), form.get("user", "")
        try:
            outcome = await call(lambda: actions.apply_link(token, action, user), commit=True)
        except InvalidTokenError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        return await show_confirmation(request, outcome)

    async def receive_callback(request: web.Request) -> web.Response:
        sink = request.match_info["sink"]
        spec = alerts.sinks.get(sink)
        parser: object = spec.plugin if spec else None
        if not isinstance(parser, CallbackParser):
            raise web.HTTPNotFound
        try:
            click = parser.parse_callback(await request.read())
        except ValueError as error:
            raise InputError(f"invalid callback: {error}") from None
        # A refusal has status 200 too, because the service shows the user no other response.
        outcome = await actions.handle_click(sink, click)
        return build_json_response(parser.build_callback_response(outcome))

    return [
        web.get(f"{LINK_PATH}{{token}}", show_confirmation),
        web.post(f"{LINK_PATH}{{token}}", submit_confirmation),
        web.post(f"{CALLBACK_PATH}{{sink}}", receive_callback),
    ]
