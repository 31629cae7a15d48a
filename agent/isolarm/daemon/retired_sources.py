"""Keeps the state of removed and reconfigured sources, in case the change is reverted."""

from msgspec import Struct

from isolarm.engine.pipeline import RETENTION_SECONDS
from isolarm.state import SavedDict, State
from isolarm.store.database import Database

MAX_STATES_PER_SOURCE = 3


class RetiredSource(Struct):
    name: str
    stopped_at: float
    """When the source was last read."""
    retired_at: float


class RetiredSources:
    """The rows stay in the database only. Each method expects the source's to be committed."""

    def __init__(self, state: State, database: Database) -> None:
        self._database = database
        self._index = SavedDict(state.get_child("index"), str, RetiredSource)
        self._states = state.get_child("states")
        self._states.load_rows([])

    def add(self, name: str, signature: str, scope: str, stopped_at: float, now: float) -> None:
        """Copy the rows under `scope`, which are those of the source `name` with `signature`."""
        key = f"{name} {signature}"
        self._states.delete_child(key)
        self._states.get_child(key).import_rows(self._database.read_rows(scope), scope)
        self._states.load_rows([])
        self._index[key] = RetiredSource(name, stopped_at, now)

    def restore(self, name: str, signature: str, target: State) -> float | None:
        """Move a matching state into `target` and return its `stopped_at`, or else return None."""
        key = f"{name} {signature}"
        if (source := self._index.get(key)) is None:
            return None
        scope = self._states.get_child(key).scope
        target.import_rows(self._database.read_rows(scope), scope)
        self._delete(key)
        return source.stopped_at

    def expire(self, now: float) -> None:
        """Delete the states that are too old, or beyond `MAX_STATES_PER_SOURCE`."""
        counts: dict[str, int] = {}
        for key, source in sorted(self._index.items(), key=lambda item: -item[1].retired_at):
            count = counts[source.name] = counts.get(source.name, 0) + 1
            if count > MAX_STATES_PER_SOURCE or now - source.retired_at > RETENTION_SECONDS:
                self._delete(key)

    def _delete(self, key: str) -> None:
        del self._index[key]
        self._states.delete_child(key)
