"""HTML, redirect and error responses. URLs are relative, so a proxy may add any path prefix."""

from typing import Any
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from isolarm.web.routing import NOT_FOUND_MESSAGE, REQUEST_ERRORS, describe_request_error
from isolarm.web.serialization import build_json_response

_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def render_response(
    request: web.Request, template: str, /, status: int = 200, **context: Any
) -> web.Response:
    # Imported on the first page view, so that other daemons do not load jinja2.
    from isolarm.web.render import build_csp, render_template

    text = render_template(template, root=_get_root_url(request), **context)
    headers = {"Content-Security-Policy": f"{build_csp()}; frame-ancestors 'none'"}
    body = text.encode(errors="replace")
    return web.Response(
        body=body, status=status, content_type="text/html", charset="utf-8", headers=headers
    )


def build_redirect(request: web.Request, path: str) -> web.Response:
    location = _get_root_url(request) + quote(path, safe="/?&=%+#", errors="replace")
    return web.Response(status=303, headers={"Location": location})


def is_api_request(request: web.Request) -> bool:
    return request.path.startswith("/api/")


@web.middleware
async def finalize_response(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Convert exceptions to error responses, and add `_SECURITY_HEADERS` to every response."""
    try:
        response = await handler(request)
    except REQUEST_ERRORS as error:
        response = _build_error(request, *describe_request_error(error))
    except web.HTTPNotFound:
        response = _build_error(request, 404, NOT_FOUND_MESSAGE)
    except web.HTTPError as error:
        response = _build_error(request, error.status, error.text or error.reason)
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _build_error(request: web.Request, status: int, message: str) -> web.Response:
    if is_api_request(request):
        return build_json_response({"error": message}, status)
    return render_response(request, "error", status=status, code=status, message=message)


def _get_root_url(request: web.Request) -> str:
    """Return the URL of the site's root, relative to the path of `request`."""
    return "../" * (request.rel_url.raw_path.count("/") - 1) or "./"
