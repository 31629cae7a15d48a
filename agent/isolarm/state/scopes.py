"""A tree of scopes that holds stored rows, and buffers changes until the next transaction."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from msgspec import Raw

from isolarm.api import InputError
from isolarm.state.codec import decode, encode

SEPARATOR = "\x1f"
"""Terminates each component of a scope's path."""

Row = tuple[str, str, bytes]
"""Scope, key and encoded value."""
LazyRow = tuple[str, str, bytes | Callable[[], bytes]]
"""A row whose value may be a function that reads it, until the next transaction."""


class SchemaError(InputError):
    """A stored row does not match the records that the code declares."""

    def __init__(self, scope: str, key: str, problem: str) -> None:
        path = (scope + key).replace(SEPARATOR, "/")
        super().__init__(f"the stored state does not match its schema at {path!r}: {problem}")


class Changes(NamedTuple):
    """One transaction: delete the `cleared` scopes, then write `values`. None deletes a key."""

    cleared: list[str]
    values: dict[tuple[str, str], bytes | None]

    def to_rows(self) -> list[Row]:
        return [(*address, value) for address, value in self.values.items() if value is not None]


def merge_changes(transactions: Iterable[Changes]) -> Changes:
    """Return one transaction that has the effect of `transactions` applied in order."""
    cleared: set[str] = set()
    scopes: dict[str, dict[str, bytes | None]] = {}
    for changes in transactions:
        if deleted := set(changes.cleared):
            cleared |= deleted
            for scope in [scope for scope in scopes if deleted.intersection(_iter_prefixes(scope))]:
                del scopes[scope]
        for (scope, key), value in changes.values.items():
            scopes.setdefault(scope, {})[key] = value
    values = {(scope, key): value for scope, rows in scopes.items() for key, value in rows.items()}
    return Changes(sorted(cleared), values)


def _iter_prefixes(scope: str) -> Iterator[str]:
    """Yield `scope` and its ancestors."""
    while scope:
        yield scope
        scope = scope[: scope.rfind(SEPARATOR, 0, -1) + 1]


class StateBackend(Protocol):
    """Receives transactions: the database or a checkpoint. A replay's state has no backend."""

    def commit(self, changes: Changes) -> None: ...


class State:
    """A scope of keys, with child scopes. Stages access it through `isolarm.state.records`."""

    def __init__(self, rows: Iterable[LazyRow] = (), *, keep: bool = True) -> None:
        """Start from stored `rows`. If `keep` is false, discard all changes."""
        self._keep = keep
        self._root = self
        self.scope = ""
        self.allows_unloaded = False
        """Whether `check_all_loaded` skips this scope and its descendants."""
        self.unloaded: dict[str, bytes | Callable[[], bytes]] = {}
        """The stored values by key. Loading a value removes it, to free its memory."""
        self._children: dict[str, State] = {}
        self._pending: dict[str, dict[str, Any]] = {}
        self._cleared: list[str] = []
        self.load_rows(rows)

    def load_rows(self, rows: Iterable[LazyRow]) -> None:
        """Replace the contents of this scope with `rows`, for new stages to load."""
        self._children, self.unloaded = {}, {}
        scopes: dict[str, State] = {}
        for scope, key, value in rows:
            if scope not in scopes:
                scopes[scope] = self.get_child(*scope[len(self.scope) :].split(SEPARATOR)[:-1])
            scopes[scope].unloaded[key] = value

    def import_rows(self, rows: Iterable[Row], scope: str) -> None:
        """Store a copy of `rows`, which are under `scope`, in this scope, and load them."""
        moved = [(self.scope + path[len(scope) :], key, value) for path, key, value in rows]
        for path, key, value in moved:
            self._root._pending.setdefault(path, {})[key] = Raw(value)
        self.load_rows(moved)

    def roll_back(self, stored_rows: Iterable[Row], unsaved: Changes) -> None:
        """Reset this scope to `stored_rows`, plus its part of the earlier changes `unsaved`."""
        root, prefix = self._root, self.scope
        cleared = [scope for scope in unsaved.cleared if scope.startswith(prefix)]
        values = {path: item for path, item in unsaved.values.items() if path[0].startswith(prefix)}
        root._cleared = [scope for scope in root._cleared if not scope.startswith(prefix)] + cleared
        for scope in [scope for scope in root._pending if scope.startswith(prefix)]:
            del root._pending[scope]
        for (scope, key), value in values.items():
            root._pending.setdefault(scope, {})[key] = None if value is None else Raw(value)
        stored = Changes([], {(scope, key): value for scope, key, value in stored_rows})
        self.load_rows(merge_changes([stored, Changes(cleared, values)]).to_rows())

    def pop_encoded(self, key: str) -> bytes:
        """Remove the unloaded `key`, and return its encoded value."""
        value = self.unloaded.pop(key)
        return value() if callable(value) else value

    def check_all_loaded(self) -> None:
        """Raise SchemaError for a stored key that no record declares. Call after start-up."""
        if not self.allows_unloaded:
            if self.unloaded:
                raise SchemaError(self.scope, min(self.unloaded), "unknown key")
            for child in self._children.values():
                child.check_all_loaded()

    def get_child(self, *path: str) -> "State":
        """Return the descendant at `path`, creating it if necessary."""
        state = self
        for name in path:
            name = name.replace(SEPARATOR, "\\x1f")
            if name not in state._children:
                child = state._children[name] = State()
                child._root, child.scope = self._root, state.scope + name + SEPARATOR
            state = state._children[name]
        return state

    def list_children(self) -> list[str]:
        return list(self._children)

    def delete_child(self, name: str) -> None:
        """Delete the child `name` and its descendants."""
        scope = self.get_child(name).scope
        del self._children[scope[len(self.scope) : -1]]
        root = self._root
        if root._keep:
            root._cleared.append(scope)
            for descendant in [path for path in root._pending if path.startswith(scope)]:
                del root._pending[descendant]

    def pop_value(self, key: str, default: Any = None) -> Any:
        """Load a value without a schema, which exempts this scope from `check_all_loaded`."""
        self.allows_unloaded = True
        return decode(self.pop_encoded(key)) if key in self.unloaded else default

    def pop_values(self) -> dict[str, Any]:
        return {key: self.pop_value(key) for key in list(self.unloaded)}

    def set_value(self, key: str, value: Any) -> None:
        """Write `value` in the next transaction. None deletes; a callable is evaluated then."""
        if self._root._keep:
            self._root._pending.setdefault(self.scope, {})[key] = value

    def has_changes(self) -> bool:
        return bool(self._pending or self._cleared)

    def get_changes(self) -> Changes:
        """Encode all changes since the last `mark_committed`."""
        values = {}
        for scope, pending in self._pending.items():
            for key, value in pending.items():
                value = value() if callable(value) else value
                values[scope, key] = None if value is None else encode(value)
        return Changes(list(self._cleared), values)

    def commit(self, backend: StateBackend) -> None:
        """Pass all changes to `backend`. If it raises, they stay pending."""
        backend.commit(self.get_changes())
        self.mark_committed()

    def retain_changes(self, changes: Changes) -> None:
        """After a failed transaction, keep only `changes` pending."""
        pending, self._pending, self._cleared = self._pending, {}, list(changes.cleared)
        for scope, key in changes.values:
            self._pending.setdefault(scope, {})[key] = pending[scope][key]

    def mark_committed(self) -> None:
        self._pending.clear()
        self._cleared.clear()
