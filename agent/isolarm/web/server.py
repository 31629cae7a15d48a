"""Serves the API to commands on a Unix socket, and with the page to authenticated clients."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import structlog
from aiohttp import web
from aiohttp.typedefs import Middleware

from isolarm.api import InputError
from isolarm.config.web import WebSettings
from isolarm.control import SOCKET_NAME, open_control_address
from isolarm.web import api, chat_actions, pages
from isolarm.web.access import Authenticator
from isolarm.web.backend import Backend
from isolarm.web.responses import finalize_response
from isolarm.web.routing import ApiCall, ApiRouter, Endpoint
from isolarm.web.token import Token

KEEPALIVE_TIMEOUT = 75

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def serve_page(
    state_dir: Path, settings: WebSettings | None, backend: Backend
) -> AsyncIterator[ApiRouter]:
    """Listen on the page's port, if any. Yield the router for commands, which need no token."""
    endpoints, alerts = api.build_endpoints(backend), backend.queries.alerts
    link_endpoints = dict.fromkeys(["GET /api/link", "POST /api/link"], Endpoint(_reject_link))
    async with contextlib.AsyncExitStack() as stack:
        if settings:
            authenticator = Authenticator(
                settings, Token(state_dir), lambda: str(alerts.settings.public_url or "")
            )
            routes = _build_api_routes(ApiRouter(endpoints), backend) + pages.build_routes(backend)
            routes += authenticator.build_page_routes() + chat_actions.build_routes(backend)
            runner = await _create_runner(stack, routes, authenticator.check_request)
            authenticator.port = await _listen_on_port(runner, settings)
            link_endpoints = authenticator.build_link_endpoints(
                lambda: backend.call(alerts.action_tokens.renew_key, commit=True)
            )
        yield ApiRouter(endpoints | link_endpoints)


@contextlib.asynccontextmanager
async def serve_web(
    state_dir: Path, settings: WebSettings | None, backend: Backend
) -> AsyncIterator[None]:
    """Listen on the page's port, if any, and on the control socket."""
    async with contextlib.AsyncExitStack() as stack:
        router = await stack.enter_async_context(serve_page(state_dir, settings, backend))
        stack.callback(_remove_socket, state_dir / SOCKET_NAME)
        runner = await _create_runner(stack, _build_api_routes(router, backend))
        try:
            await _listen_on_socket(runner, state_dir)
        except OSError as error:
            log.error("commands cannot reach the daemon yet", error=str(error))
            stack.callback(asyncio.create_task(_retry_socket(runner, state_dir)).cancel)
        yield


def _build_api_routes(router: ApiRouter, backend: Backend) -> list[web.RouteDef]:
    async def check_health(_: web.Request) -> web.Response:
        if backend.is_unresponsive:
            return web.Response(text="the engine does not answer\n", status=503)
        return web.Response(text="ok\n")

    async def export_metrics(_: web.Request) -> web.Response:
        from isolarm.web.metrics import CONTENT_TYPE, render_metrics

        body = render_metrics(await backend.get_status())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def call_api(request: web.Request) -> web.Response:
        target = request.rel_url.raw_path_qs
        status, body = await router.dispatch(request.method, target, await request.read())
        return web.Response(body=body, status=status, content_type="application/json")

    return [
        web.get("/healthz", check_health),
        web.get("/metrics", export_metrics),
        web.route("*", "/api/{path:.*}", call_api),
    ]


async def _listen_on_socket(runner: web.AppRunner, state_dir: Path) -> None:
    path = state_dir / SOCKET_NAME
    path.unlink(missing_ok=True)  # stale, since this process holds the directory's lock
    with open_control_address(state_dir) as address, contextlib.ExitStack() as on_error:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        on_error.pop_all()
    await web.SockSite(runner, listener).start()
    path.chmod(0o660)


async def _retry_socket(runner: web.AppRunner, state_dir: Path) -> None:
    """Retry in the background, so that detection continues while `state_dir` is unwritable."""
    while True:
        await asyncio.sleep(1)
        with contextlib.suppress(OSError):
            return await _listen_on_socket(runner, state_dir)


async def _create_runner(
    stack: contextlib.AsyncExitStack, routes: Iterable[web.RouteDef], *middlewares: Middleware
) -> web.AppRunner:
    app = web.Application(middlewares=[finalize_response, *middlewares])
    app.add_routes(routes)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=1, keepalive_timeout=KEEPALIVE_TIMEOUT
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    return runner


async def _listen_on_port(runner: web.AppRunner, settings: WebSettings) -> int:
    """Return the port, which the system chooses if `settings` gives 0."""
    try:
        await web.TCPSite(runner, *settings.address).start()
    except OSError as error:
        has_errno = error.errno is not None and error.errno > 0  # DNS errors are negative
        reason = os.strerror(error.errno or 0) if has_errno else error.strerror or error
        advice = "change web.listen, or set `web: false`"
        raise InputError(
            f"the page cannot listen on {settings.listen}: {reason}; {advice}"
        ) from None
    port: int = runner.addresses[0][1]
    address = f"{settings.listen.rpartition(':')[0]}:{port}"
    log.info("page served", on=address, sign_in_with="isolarm link")
    return port


async def _reject_link(_: ApiCall) -> None:
    raise InputError("there is no page, as the config says `web: false`")


def _remove_socket(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
