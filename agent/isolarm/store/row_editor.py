"""Declarative edits to stored rows, for migrations."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isolarm.state import Changes, decode, encode
from isolarm.state.scopes import SEPARATOR, Row

RowPath = tuple[str, ...]
"""The components of a row's scope, followed by its key."""


class RowEditor:
    """Collects edits to `rows`, and returns them as one transaction.

    A pattern is a path such as `sources/*/open/*`, in which `*` matches any one component. It
    always refers to the original paths, so renames and conversions compose in any order.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._scopes: dict[str, dict[str, bytes]] = {}
        for scope, key, value in rows:
            self._scopes.setdefault(scope, {})[key] = value
        self._paths = {scope: tuple(scope.split(SEPARATOR)[:-1]) for scope in self._scopes}
        self._new_names: dict[RowPath, list[str]] = {}
        self._new_values: dict[RowPath, Any] = {}
        self._added: dict[RowPath, Any] = {}

    def select(self, pattern: str) -> dict[RowPath, Any]:
        """Return the values of the matching rows, decoded without a schema, by original path."""
        *scope_pattern, key_pattern = pattern.split("/")
        values = {
            path: self._new_values[path] if path in self._new_values else decode(data)
            for scope_path, rows in self._find_scopes(scope_pattern)
            if len(scope_path) == len(scope_pattern)
            for key, data in rows.items()
            if key_pattern in ("*", key) and (path := (*scope_path, key))
        }
        return {path: value for path, value in values.items() if value is not None}

    def convert(self, pattern: str, function: Callable[[Any], Any]) -> None:
        """Replace each matching value with `function(value)`. None deletes the row."""
        self._new_values |= {path: function(value) for path, value in self.select(pattern).items()}

    def rename_fields(self, pattern: str, /, **new_names: str) -> None:
        """Apply `rename_fields` to each matching value."""
        self.convert(pattern, lambda value: rename_fields(value, **new_names))

    def rename(self, pattern: str, new_name: str | Callable[[str], str]) -> None:
        """Rename the last component of each matching key or scope.

        A `new_name` of "a/b" adds a level, "" removes one, and a function maps the old name.
        """
        *parent_pattern, name_pattern = pattern.split("/")
        depth = len(parent_pattern)
        for path, rows in self._find_scopes(parent_pattern):
            for name in path[depth : depth + 1] or rows:
                if name_pattern in ("*", name):
                    names = [new_name(name)] if callable(new_name) else new_name.split("/")
                    self._new_names[*path[:depth], name] = names if new_name else []

    def add(self, path: RowPath, value: Any) -> None:
        """Add a row. `path` is in the new format, and is not subject to renames."""
        self._added[path] = value

    def get_changes(self) -> Changes:
        deleted: dict[tuple[str, str], bytes | None] = {}
        written = {_to_address(path): encode(value) for path, value in self._added.items()}
        for scope, rows in self._scopes.items():
            scope_path = self._paths[scope]
            new_scope_path = [
                new_name
                for depth, name in enumerate(scope_path, 1)
                for new_name in self._new_names.get(scope_path[:depth], [name])
            ]
            for key, data in rows.items():
                path = (*scope_path, key)
                address = _to_address((*new_scope_path, *self._new_names.get(path, [key])))
                if address != (scope, key) or path in self._new_values:
                    deleted[scope, key] = None
                    if path not in self._new_values:
                        written[address] = data
                    elif (value := self._new_values[path]) is not None:
                        written[address] = encode(value)
        return Changes([], deleted | written)

    def _find_scopes(self, pattern: list[str]) -> Iterator[tuple[RowPath, dict[str, bytes]]]:
        """Yield the path and rows of each scope that matches `pattern`, and of its descendants."""
        for scope, path in self._paths.items():
            pairs = zip(pattern, path, strict=False)
            if len(path) >= len(pattern) and all(part in ("*", name) for part, name in pairs):
                yield path, self._scopes[scope]


def rename_fields(value: dict[str, Any], /, **new_names: str) -> dict[str, Any]:
    """Return the struct `value` with fields renamed; each keyword is an old name."""
    return {new_names.get(name, name): item for name, item in value.items()}


def _to_address(path: RowPath) -> tuple[str, str]:
    return SEPARATOR.join((*path[:-1], "")), path[-1]
