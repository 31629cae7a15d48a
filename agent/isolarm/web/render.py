"""Renders the Jinja templates. Each page is self-contained: its style and script are inline."""

import base64
import functools
import hashlib
from datetime import UTC, datetime, tzinfo
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup

from isolarm.api.message import STATUS_COLORS, describe_action, get_display_status
from isolarm.query.models import MAX_NOTE, Search
from isolarm.util.durations import format_duration
from isolarm.util.formatting import (
    format_age,
    format_count,
    format_counts,
    format_distinct_numbers,
    format_number,
    format_stream_name,
)
from isolarm.util.masking import to_printable
from isolarm.web import charts, formatting

_LOADER = jinja2.PackageLoader("isolarm.web")


def render_template(template: str, /, **context: Any) -> str:
    return _get_environment().get_template(f"{template}.html").render(context)


@functools.cache
def build_csp() -> str:
    """Return a Content-Security-Policy that allows only the inline page.css and page.js."""
    style, script = (
        base64.b64encode(hashlib.sha256(_read_asset(name).encode()).digest()).decode()
        for name in ("page.css", "page.js")
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; "
        "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
    )


@functools.cache
def _read_asset(name: str) -> Markup:
    return Markup(_LOADER.get_source(jinja2.Environment(), name)[0])


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_LOADER,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_sanitize_value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "format_count": format_count,
        "format_duration": format_duration,
        "format_number": format_number,
        "format_integer": "{:,}".format,
        "format_local_time": _format_local_time,
        "format_age": format_age,
        "format_counts": format_counts,
        "get_display_status": get_display_status,
    }
    environment.globals |= {
        "MAX_NOTE": MAX_NOTE,
        "read_asset": _read_asset,
        "describe_verdict_effect": formatting.describe_verdict_effect,
        "format_distinct_numbers": format_distinct_numbers,
        "summarize_status": formatting.summarize_status,
        "build_histogram": charts.build_histogram,
        "build_favicon": _build_favicon,
        "describe_action": describe_action,
        "describe_warm_up": formatting.describe_warm_up,
        "describe_trigger": formatting.describe_trigger,
        "format_stream_name": format_stream_name,
        "build_plot": charts.build_plot,
        "build_csp": build_csp,
        "build_query": _build_query,
        "standalone": False,
        "zone": UTC,
    }
    return environment


def _sanitize_value(value: Any) -> Any:
    """Remove control and bidirectional characters, which HTML escaping leaves intact."""
    return to_printable(value) if type(value) is str else value


def _format_local_time(time: datetime, zone: tzinfo, time_format: str = "%b %d %H:%M") -> str:
    return f"{time.astimezone(zone):{time_format}}"


def _build_favicon(status: str) -> str:
    """Return the data URL of a favicon in the color of `status`."""
    colors = {str(name): color for name, color in STATUS_COLORS.items()}
    dot = f'<circle cx="1" cy="1" r=".8" fill="{colors.get(status, "#8b93a3")}"/>'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2">{dot}</svg>'
    return f"data:image/svg+xml,{quote(svg)}"


def _build_query(search: Search, **changes: Any) -> str:
    """Return the query string of `search` with `changes`, on page 1 by default."""
    changed = search.model_copy(update={"page": 1} | changes)
    return "?" + urlencode(changed.model_dump(exclude_defaults=True), errors="replace")
