"""The state that is kept for each OpenTelemetry sender between exports."""

import functools
import re
import time
from collections import OrderedDict
from collections.abc import Iterable

from isolarm.api import Labels, Series
from isolarm.util.digests import compute_digest
from isolarm.util.masking import to_stored_key

MAX_SENDERS = 20_000
MAX_DELTA_SERIES = 100_000
INSTANCE_ID = "service.instance.id"

_PID, _CONTAINER_ID, _POD_NAME = "process.pid", "container.id", "k8s.pod.name"
_REPLICA_NAME = re.compile(r"(.+)-[b-df-hj-np-tv-z2-9]{6,10}-[b-df-hj-np-tv-z2-9]{5}")
"""The name that Kubernetes generates for a pod of a Deployment."""
_REPLICA_PREFIXES = ("k8s.pod.", "k8s.replicaset.", "k8s.node.", "host.", "container.")
_UUID4 = re.compile(r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}", re.IGNORECASE)
_DELTA_RETENTION_SECONDS = 86400.0
_get_stored_key = functools.lru_cache(MAX_SENDERS)(to_stored_key)

SlotPosition = dict[str, list[str]]
"""The stored position of an `otlp` source: by service key, the process id in each slot."""


class InstanceSlots:
    """Numbers the processes of each service, so that a replacement continues the same streams.

    A new process takes the lowest slot whose owner has not reported since the new one started.
    """

    def __init__(self, position: SlotPosition | None = None) -> None:
        self.services: dict[str, list[tuple[str, float]]] = {
            # Last-seen times are not stored: any owner may have reported until the daemon stopped.
            service: [(process_id, time.time()) for process_id in process_ids]
            for service, process_ids in (position or {}).items()
        }
        """By service key, the process id and last-seen time of each slot."""
        self._is_changed = False

    def normalize_attributes(
        self, attributes: dict[str, str], start_time: float, now: float
    ) -> dict[str, str]:
        """Replace the attributes that change at every restart with the process's slot number."""
        stable = dict(attributes)
        process_id = stable.pop(_PID, "")
        if _UUID4.fullmatch(stable.get(INSTANCE_ID, "")):
            process_id += stable.pop(INSTANCE_ID)
        if match := _REPLICA_NAME.fullmatch(pod_name := stable.get(_POD_NAME, "")):
            process_id += pod_name
            stable = {
                name: value.replace(pod_name, match[1])
                for name, value in stable.items()
                if name == _POD_NAME or not name.startswith(_REPLICA_PREFIXES)
            }
        elif "service.name" in stable and (container_id := stable.pop(_CONTAINER_ID, "")):
            process_id += container_id
            stable.pop("k8s.pod.uid", None)
            if stable.get("host.name") == container_id[:12]:  # Docker's default host name
                del stable["host.name"]
        if not process_id:
            return attributes
        # The service key is stored, so its text is part of the state format.
        slot = self.assign_slot(repr(sorted(stable.items())), process_id, start_time, now)
        return add_slot_label(stable, slot)

    def pop_changed_position(self) -> SlotPosition | None:
        """Return the position, or None if no slot has changed its owner since the last call."""
        if not self._is_changed:
            return None
        self._is_changed = False
        services = self.services.copy()  # another thread translates exports
        return {service: [owner for owner, _ in slots] for service, slots in services.items()}

    def has_service(self, service: str) -> bool:
        if not self.services:
            return False
        return service in self.services or compute_digest(service) in self.services

    def assign_slot(self, service: str, process_id: str, start_time: float, now: float) -> int:
        """Return the slot of `process_id`, counted from 1, and record that it was seen `now`."""
        service = _get_stored_key(service)
        slots = self.services.get(service, [])
        index = next((i for i, (owner, _) in enumerate(slots) if owner == process_id), None)
        if index is None:
            if sum(map(len, self.services.values())) >= MAX_SENDERS:
                del self.services[next(iter(self.services))]
            free = (i for i, (_, last_seen) in enumerate(slots) if last_seen <= start_time)
            index = next(free, len(slots))
            slots[index : index + 1] = [(process_id, now)]
            self.services[service], self._is_changed = slots, True
        slots[index] = process_id, now
        return index + 1


def add_slot_label(labels: dict[str, str], slot: int) -> dict[str, str]:
    return labels | {INSTANCE_ID: f"{labels.get(INSTANCE_ID, '')}#{slot}"}


class IdleSeriesTracker:
    """Finds the delta series that an export omits because they have not changed."""

    def __init__(self) -> None:
        self._last_seen: OrderedDict[Labels, dict[Series, float]] = OrderedDict()
        """By sender, least recently active first."""
        self._series_count = 0

    def record_export(self, sender: Labels, reported: Iterable[Series], now: float) -> list[Series]:
        """Return the series that `sender` exported in the last day, and that are not `reported`."""
        previous = self._last_seen.pop(sender, {})
        recent = {s: seen for s, seen in previous.items() if now - seen < _DELTA_RETENTION_SECONDS}
        current = dict.fromkeys(reported, now)
        if recent or current:
            self._last_seen[sender] = recent | current
        self._series_count += len(self._last_seen.get(sender, ())) - len(previous)
        while self._series_count > MAX_DELTA_SERIES:
            self._series_count -= len(self._last_seen.popitem(last=False)[1])
        return [series for series in recent if series not in current]
