"""Reads incidents from the daemon or, when it is stopped, from its database."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import click

from isolarm.cli._client import NotRunningError, call_api

if TYPE_CHECKING:
    from isolarm.query.incidents import IncidentReader

MAX_PAGE = 1000


def build_incident_path(id_prefix: str) -> str:
    if not id_prefix.isalnum():
        raise click.UsageError(f"{id_prefix!r} is not an incident's id, such as 7f3a9c21d04e")
    return f"/api/incidents/{quote(id_prefix)}"


def get_incident(config_path: Path, id_prefix: str) -> Any:
    try:
        return call_api(config_path, "GET", build_incident_path(id_prefix))
    except NotRunningError:
        return _query_database(config_path, lambda reader: reader.get(id_prefix))


def find_incidents(
    config_path: Path, max_count: int | None = None, **search: Any
) -> tuple[list[Any], int]:
    """Return the first `max_count` matches, or all of them, and the total match count."""
    incidents: list[Any] = []
    search = {key: value for key, value in search.items() if value}
    search |= {"limit": min(max_count or MAX_PAGE, MAX_PAGE), "page": 0}
    while True:
        search["page"] += 1
        page = _fetch_page(config_path, search)
        incidents += page["items"]
        if not page["items"] or len(incidents) >= min(page["total"], max_count or page["total"]):
            return incidents[:max_count], page["total"]


def _fetch_page(config_path: Path, search: dict[str, Any]) -> Any:
    try:
        return call_api(config_path, "GET", f"/api/incidents?{urlencode(search, errors='replace')}")
    except NotRunningError:
        from isolarm.query.models import IncidentSearch
        from isolarm.web.serialization import validate_input

        request = validate_input(search, IncidentSearch)
        return _query_database(
            config_path, lambda reader: reader.search(request, with_charts=False)
        )


def _query_database(config_path: Path, query: Callable[["IncidentReader"], object]) -> Any:
    """Run `query` on a stopped daemon's database, and return its result as the API would."""
    import sqlite3

    import msgspec

    from isolarm.config.document import Document
    from isolarm.query.incidents import IncidentReader
    from isolarm.store.database import FILE_NAME, open_read_only
    from isolarm.store.incidents import IncidentStore

    path = Document(config_path).state_dir / FILE_NAME
    if not path.exists():
        raise click.ClickException(f"no daemon has run on {path.parent} yet")
    try:
        with contextlib.closing(open_read_only(path)) as connection:
            click.echo("The daemon is not running; this is what it last saved.", err=True)
            return msgspec.to_builtins(query(IncidentReader(IncidentStore(connection))))
    except sqlite3.Error as error:
        message = f"the daemon is not running, and {path} cannot be read: {error}"
        raise click.ClickException(message) from None
