"""Finds the open incident, if any, that inhibits the alerts of another."""

from collections.abc import Iterable

from isolarm.api import Alert
from isolarm.delivery.settings import Inhibition


class InhibitorIndex:
    """Indexes the firing alerts by each rule whose `when` they match, and its `same` labels."""

    def __init__(self, rules: list[Inhibition], firing: Iterable[Alert]) -> None:
        self._rules = rules
        self._index: dict[tuple[int | str | None, ...], Alert] = {}
        for alert in firing if rules else ():
            for rule_index, rule in enumerate(rules):
                if rule.when.matches(alert):
                    self._index.setdefault((rule_index, *map(alert.labels.get, rule.same)), alert)

    def can_be_inhibited(self, alert: Alert) -> bool:
        return any(rule.hold.matches(alert) for rule in self._rules)

    def find_inhibitor(self, alert: Alert) -> Alert | None:
        """Return the alert that inhibits `alert`. No member of a cycle is inhibited."""
        visited_ids = {alert.id}
        first = current = self._find_direct_inhibitor(alert)
        while current and current.id not in visited_ids:
            visited_ids.add(current.id)
            current = self._find_direct_inhibitor(current)
        return None if current and current.id == alert.id else first

    def _find_direct_inhibitor(self, alert: Alert) -> Alert | None:
        for rule_index, rule in enumerate(self._rules):
            inhibitor = self._index.get((rule_index, *map(alert.labels.get, rule.same)))
            # A rule does not inhibit an alert that matches both of its sides.
            if inhibitor and rule.hold.matches(alert) and not rule.when.matches(alert):
                return inhibitor
        return None
