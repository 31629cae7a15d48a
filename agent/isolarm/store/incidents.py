"""The table of open and past incidents."""

import math
import sqlite3
from collections import Counter
from collections.abc import Container
from typing import Literal

import msgspec

from isolarm.api import Alert, InputError
from isolarm.api.alerts import Severity
from isolarm.engine.detection.feedback import Verdict

RETENTION_SECONDS = 90 * 86400.0
MAX_INCIDENTS = 20_000
INCIDENT_COLUMNS = """
    id TEXT PRIMARY KEY, source TEXT NOT NULL, status TEXT NOT NULL, started REAL NOT NULL,
    recorded REAL NOT NULL, verdict TEXT, stopped_by TEXT, search_text TEXT NOT NULL,
    body BLOB NOT NULL
"""

IncidentFilter = Literal["open", "resolved", "judged", "real", "false", "stopped"]
_FILTER_CONDITIONS: dict[IncidentFilter | None, str] = {
    None: "TRUE",
    "open": "status = 'firing'",
    "resolved": "status = 'resolved'",
    "judged": "verdict IS NOT NULL",
    "real": "verdict = 'real'",
    "false": "verdict = 'false'",
    "stopped": "stopped_by IS NOT NULL",
}


class UnknownIncidentError(InputError):
    pass


class Incident(msgspec.Struct, frozen=True):
    alert: Alert
    """The latest alert."""
    announced: bool
    """False for an incident that has only been seen in the history read at a first start."""
    verdict: Verdict | None = None
    note: str | None = None
    judged_as: Severity | None = None
    """The severity at the time of the verdict."""

    @property
    def outgoing_alert(self) -> Alert:
        """The alert to route: this incident's verdict overrides those of similar incidents."""
        if self.verdict is None:
            return self.alert
        # A verdict on a warning does not mute its later escalation to critical.
        is_muted = self.verdict == "false" and self.judged_as == self.alert.severity
        muted = "marked false" if is_muted else None
        return msgspec.structs.replace(self.alert, muted=muted, muted_by=None)


class IncidentStore:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self.unwritten: dict[str, tuple[Incident, float]] = {}
        """The incidents for the next transaction, each with the time when it was recorded."""
        self.retention_time = math.inf
        """The latest time by which incidents may expire."""

    @classmethod
    def create_in_memory(cls) -> "IncidentStore":
        connection = sqlite3.connect(":memory:")
        connection.execute(f"CREATE TABLE incidents ({INCIDENT_COLUMNS})")
        return cls(connection)

    def put(self, incident: Incident, now: float) -> None:
        self.unwritten[incident.alert.id] = incident, now
        if len(self.unwritten) > MAX_INCIDENTS:
            del self.unwritten[next(iter(self.unwritten))]

    def get(self, incident_id: str) -> Incident | None:
        if incident_id in self.unwritten:
            return self.unwritten[incident_id][0]
        try:
            rows = self.connection.execute("SELECT body FROM incidents WHERE id = ?", [incident_id])
            return next((msgspec.json.decode(body, type=Incident) for (body,) in rows), None)
        except (sqlite3.Error, ValueError):  # a corrupt row must not block the next alert
            return None

    def get_by_prefix(self, id_prefix: str) -> Incident:
        query = "SELECT id FROM incidents WHERE id >= ?1 AND id < ?1 || 'z' LIMIT 2"
        ids = [row[0] for row in self.connection.execute(query, [id_prefix.lower()])]
        if len(ids) > 1:
            raise InputError(f"several incidents start with {id_prefix!r}: give more of the id")
        if incident := self.get(ids[0] if ids else id_prefix):
            return incident
        raise UnknownIncidentError(f"there is no incident {id_prefix!r}")

    def list_open(self, excluded_ids: Container[str]) -> list[Incident]:
        rows = self.connection.execute("SELECT id FROM incidents WHERE status = 'firing'")
        incidents = (self.get(key) for (key,) in rows.fetchall() if key not in excluded_ids)
        return [incident for incident in incidents if incident]

    def count_stopped(self) -> Counter[str]:
        """Return, for each incident marked false, how many later incidents it has muted."""
        query = "SELECT stopped_by FROM incidents WHERE stopped_by IS NOT NULL"
        return Counter(row[0] for row in self.connection.execute(query))

    def search(
        self,
        text: str,
        show: IncidentFilter | None,
        stopped_by: str | None,
        limit: int,
        offset: int,
    ) -> tuple[list[Incident], int]:
        """Return one page of matches, open and then newest first, and the total match count."""
        parameters = text.lower().split()
        conditions = [_FILTER_CONDITIONS[show], *["instr(search_text, ?)"] * len(parameters)]
        if stopped_by:
            conditions.append("instr(stopped_by, ?) = 1")
            parameters.append(stopped_by)
        clauses = "FROM incidents WHERE " + " AND ".join(conditions)
        (total,) = self.connection.execute(f"SELECT count(*) {clauses}", parameters).fetchone()
        query = f"SELECT id {clauses} ORDER BY status, started DESC LIMIT ? OFFSET ?"
        rows = self.connection.execute(query, [*parameters, limit, offset]).fetchall()
        return [incident for (key,) in rows if (incident := self.get(key))], total

    def write(self) -> None:
        """Insert `unwritten` and delete expired rows, inside the database's transaction."""
        if not self.unwritten:
            return
        self.connection.executemany(
            "INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (build_row(incident, recorded_at) for incident, recorded_at in self.unwritten.values()),
        )
        latest = max(recorded_at for _, recorded_at in self.unwritten.values())
        # A replaced row gets a new rowid, so rowids are in the order of recording.
        self.connection.execute(
            "DELETE FROM incidents WHERE status = 'resolved' AND verdict IS NULL AND rowid <= max("
            " coalesce((SELECT rowid FROM incidents ORDER BY rowid DESC LIMIT 1 OFFSET ?), 0),"
            " (SELECT rowid FROM incidents WHERE recorded >= ? ORDER BY rowid LIMIT 1) - 1)",
            [MAX_INCIDENTS, min(latest, self.retention_time) - RETENTION_SECONDS],
        )

    def mark_committed(self) -> None:
        self.unwritten.clear()


def build_row(incident: Incident, recorded_at: float) -> tuple[object, ...]:
    alert = incident.alert
    labels = (f"{name}={value}" for name, value in alert.labels.items())
    metrics = (cause.metric for cause in alert.causes)
    texts = [
        alert.id,
        alert.severity,
        alert.source,
        *labels,
        *metrics,
        alert.summary,
        incident.note,
    ]
    search_text = " ".join(filter(None, texts)).lower()
    identity = alert.id, alert.source, alert.status, alert.started_at.timestamp(), recorded_at
    return *identity, incident.verdict, alert.muted_by, search_text, msgspec.json.encode(incident)
