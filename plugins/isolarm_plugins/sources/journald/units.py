"""Selects journal entries by the `units` option."""

import fnmatch
import re
from collections.abc import Sequence

from isolarm_plugins.sources.journald.entries import Entry

UNIT_FIELDS = ("_SYSTEMD_UNIT", "UNIT", "COREDUMP_UNIT", "OBJECT_SYSTEMD_UNIT", "_SYSTEMD_SLICE")
"""The fields that `journalctl --unit` compares."""

_GLOB_CHARACTER = re.compile(r"[*?\[]")
_UNIT_SUFFIX = re.compile(
    r"\.(?:service|socket|target|device|mount|automount|swap|timer|path|slice|scope)$"
)


class UnitFilter:
    """Passes plain names to journalctl, but matches each entry itself if `units` has a glob.

    journalctl expands a glob once, at its start, so it misses a unit that first logs later.
    """

    def __init__(self, units: Sequence[str]) -> None:
        has_glob = any(map(_GLOB_CHARACTER.search, units))
        self.flags = [] if has_glob else [f"--unit={unit}" for unit in units]
        self._pattern = re.compile("|".join(map(_translate_unit, units))) if has_glob else None
        # Every unit is in a slice, whose name must not match a glob such as `sys*`.
        has_slice = any(unit.endswith(".slice") for unit in units)
        self._fields = UNIT_FIELDS if has_slice else UNIT_FIELDS[:-1]

    def matches_entry(self, entry: Entry) -> bool:
        """Return whether to keep `entry`, which journalctl has printed when run with `flags`."""
        if self._pattern is None:
            return True
        names = map(entry.get, self._fields)
        return any(isinstance(name, str) and self._pattern.match(name) for name in names)


def _translate_unit(unit: str) -> str:
    """Return a regular expression for `unit`. As in systemd, a bare name denotes a service."""
    is_bare = not _GLOB_CHARACTER.search(unit) and not _UNIT_SUFFIX.search(unit)
    return fnmatch.translate(f"{unit}.service" if is_bare else unit)
