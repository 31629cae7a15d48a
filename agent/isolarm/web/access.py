"""Authentication on the TCP port: Host, Origin and token checks, and the sign-in routes."""

import ipaddress
import socket
import time
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from isolarm.config.web import WebSettings
from isolarm.query.chat_actions import CALLBACK_PATH, LINK_PATH
from isolarm.web.responses import build_redirect, is_api_request, render_response
from isolarm.web.routing import ApiCall, Endpoint
from isolarm.web.serialization import build_json_response, read_form
from isolarm.web.token import LIFETIMES, Token

PUBLIC_PATHS = ("/healthz", "/metrics", "/signin")
TICKET_FRAGMENT = "#key="
"""Browsers do not send URL fragments, so the ticket appears in no proxy log or Referer."""
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Authenticator:
    def __init__(
        self, settings: WebSettings, token: Token, get_public_url: Callable[[], str]
    ) -> None:
        """`get_public_url` returns the current `public_url`, which a reload may change, or ''."""
        self._token, self._get_public_url = token, get_public_url
        self._host, self.port = settings.address
        names = ["localhost", socket.gethostname(), self._host, *settings.hosts]
        self._allowed_hosts = {name.lower() for name in names}

    @web.middleware
    async def check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_host(request)
        self._check_origin(request)
        # These routes verify a signed token of their own.
        is_signed = request.rel_url.raw_path.startswith((LINK_PATH, CALLBACK_PATH))
        if is_signed or request.path in PUBLIC_PATHS or self._is_authenticated(request):
            return await handler(request)
        if is_api_request(request):
            hint = "send `Authorization: Bearer TOKEN`; `isolarm link --token` prints the token"
            response = build_json_response({"error": hint}, 401)
        else:
            next_path = request.raw_path[1:] if request.method == "GET" else ""
            response = render_response(request, "signin", status=401, next=next_path)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def build_page_routes(self) -> list[web.RouteDef]:
        async def sign_in(request: web.Request) -> web.Response:
            form, now = await read_form(request), time.time()
            credential, next_path = (
                form.get("key", "").rpartition(TICKET_FRAGMENT)[2],
                form.get("next", ""),
            )
            if not (
                self._token.matches(credential)
                or self._token.verify_ticket(credential, "link", now)
            ):
                return render_response(request, "signin", status=401, next=next_path, rejected=True)
            response = build_redirect(request, next_path)
            response.set_cookie(
                self._token.cookie_name,
                self._token.create_ticket("session", now),
                max_age=LIFETIMES["session"],
                httponly=True,
                samesite="Lax",  # send the cookie when a link in a chat message is followed
                secure=request.headers.get("Origin", "").startswith("https:"),
            )
            return response

        async def redirect_to_root(request: web.Request) -> web.Response:
            return build_redirect(request, "")

        async def sign_out(request: web.Request) -> web.Response:
            response = build_redirect(request, "")
            response.del_cookie(self._token.cookie_name)
            return response

        return [
            web.get("/signin", redirect_to_root),
            web.post("/signin", sign_in),
            web.post("/signout", sign_out),
        ]

    def build_link_endpoints(
        self, on_renewal: Callable[[], Awaitable[None]]
    ) -> dict[str, Endpoint]:
        """Return the endpoints that disclose the token. Offer them to commands only."""

        async def create_link(_: ApiCall) -> dict[str, object]:
            host = _LOOPBACK_BY_WILDCARD.get(self._host, self._host)
            local_url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
            ticket = self._token.create_ticket("link", time.time())
            base_urls = filter(None, [self._get_public_url().rstrip("/"), local_url])
            links = [f"{base}/{TICKET_FRAGMENT}{ticket}" for base in base_urls]
            return {"links": links, "valid_for": LIFETIMES["link"], "token": self._token.text}

        async def renew_token(call: ApiCall) -> dict[str, object]:
            self._token.renew()
            await on_renewal()
            return await create_link(call)

        return {"GET /api/link": Endpoint(create_link), "POST /api/link": Endpoint(renew_token)}

    def _check_host(self, request: web.Request) -> None:
        """Reject an unknown host name, to prevent DNS rebinding. IP addresses are allowed."""
        name = _split_origin(f"//{request.host}")[1]
        if name in self._allowed_hosts or (
            name and name == _split_origin(self._get_public_url())[1]
        ):
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            hint = "set public_url, or add it to web.hosts"
            raise web.HTTPForbidden(text=f"the host name {name!r} is not known: {hint}") from None

    def _check_origin(self, request: web.Request) -> None:
        origin = request.headers.get("Origin")
        if origin is None:
            # Browsers send Origin with every unsafe method. Scripts omit it, but have no cookie.
            if request.method in ("GET", "HEAD") or self._token.cookie_name not in request.cookies:
                return
        elif origin.partition("://")[2].lower() == request.host.lower() or (
            self._get_public_url()
            and _split_origin(origin) == _split_origin(self._get_public_url())
        ):
            return
        raise web.HTTPForbidden(
            text="the request did not come from this page; behind a proxy, set public_url"
        )

    def _is_authenticated(self, request: web.Request) -> bool:
        scheme, _, credential = request.headers.get("Authorization", "").partition(" ")
        session = request.cookies.get(self._token.cookie_name, "")
        return (scheme.lower() == "bearer" and self._token.matches(credential.strip())) or (
            self._token.verify_ticket(session, "session", time.time())
        )


def _split_origin(url: str) -> tuple[str, str, int | None]:
    """Return the scheme, host and port of `url`, all empty if it is invalid."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port
    except ValueError:
        return "", "", None
