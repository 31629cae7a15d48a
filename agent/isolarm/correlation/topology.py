"""What labels and `correlation.depends_on` say about how streams are related."""

import functools
from collections.abc import Mapping, Sequence

from isolarm.util.formatting import format_labeled_name

SCOPE_LABELS = frozenset(
    {"env", "environment", "stage", "cluster", "region", "datacenter", "dc", "site"}
    | {"namespace", "tenant", "account", "project", "team"}
)
"""Streams that differ in one of these labels belong to separate systems."""


def format_stream_key(source: str, labels: Mapping[str, str]) -> str:
    return format_labeled_name(source, sorted(labels.items()))


def get_scope(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: labels[name] for name in sorted(SCOPE_LABELS.intersection(labels))}


def is_scope_compatible(scope: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    return all(labels.get(name, value) == value for name, value in scope.items())


class DependencyGraph:
    """Nodes are source names or values of the label `service`. Cycles are allowed."""

    def __init__(self, depends_on: Mapping[str, Sequence[str]]) -> None:
        self._edges = depends_on
        self._nodes = set(depends_on).union(*depends_on.values())
        self.list_dependencies = functools.cache(self._list_dependencies)

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def find_node(self, source: str, labels: Mapping[str, str]) -> str | None:
        return next((name for name in (labels.get("service"), source) if name in self._nodes), None)

    def is_upstream(self, node: str, dependent: str) -> bool:
        """Return whether `dependent` needs `node`, directly or not, and not the reverse."""
        is_needed = node in self.list_dependencies(dependent)
        return is_needed and dependent not in self.list_dependencies(node)

    def are_related(self, first: str, second: str) -> bool:
        """Return whether one fault can affect both nodes, or one node can overload the other."""
        return not self.list_dependencies(first).isdisjoint(self.list_dependencies(second))

    def are_connected(self, first: str, second: str) -> bool:
        """Return whether the nodes are related, or some node depends on both."""
        closures = map(self.list_dependencies, self._edges)
        return self.are_related(first, second) or any({first, second} <= item for item in closures)

    def _list_dependencies(self, node: str) -> frozenset[str]:
        """Return `node` and all nodes that it depends on, directly or not."""
        reached, pending = {node}, [node]
        while pending:
            added = set(self._edges.get(pending.pop(), ())) - reached
            reached |= added
            pending += added
        return frozenset(reached)
