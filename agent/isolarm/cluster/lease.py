"""Worker liveness: each worker renews a key, and the others revoke one that stops changing.

Both use compare-and-set, so a successful renewal proves that the lease was not revoked. No clocks
are compared: each worker measures on its own clock how long a key has been unchanged.
"""

import asyncio
import contextlib
import secrets
import time

import msgspec
import structlog

from isolarm.cluster.broker import Bucket

RENEWALS_PER_LEASE = 5
VALID_FRACTION = 0.9
"""A worker relies on its lease for this fraction of the duration, to allow for clock drift."""
RENEWAL_TIMEOUT_LEASES = 12
"""After this many lease durations without a response a worker rejoins: the servers may be new."""
_REVOKED = b""


class LeaseLostError(Exception):
    pass


def _read_clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # this clock includes time in suspend


class Lease:
    def __init__(self, bucket: Bucket, duration: float) -> None:
        self.holder = f"{time.time_ns():016x}{secrets.token_hex(4)}"
        """A unique id. The oldest worker's sorts first."""
        self._bucket, self._duration = bucket, duration
        self._revision, self._valid_until = 0, 0.0
        self._renewed = asyncio.Event()
        self._last_changes: dict[str, tuple[int, float]] = {}
        """By holder: the last revision, and when it was first observed."""
        self._revoked: set[str] = set()
        self._polled_at = 0.0

    def is_valid(self) -> bool:
        return _read_clock() < self._valid_until

    async def wait_until_valid(self) -> None:
        """If the lease has expired, wait until it has been renewed."""
        while not self.is_valid():
            self._renewed.clear()
            await self._renewed.wait()

    async def wait_until_expired(self) -> None:
        while self.is_valid():
            await asyncio.sleep(self._valid_until - _read_clock())

    async def renew_forever(self) -> None:
        """Renew the lease until cancelled. Raise LeaseLostError if a renewal fails."""
        while True:
            requested_at = _read_clock()
            value = msgspec.json.encode((self._duration, requested_at))
            renewal = self._bucket.compare_and_set(self.holder, value, self._revision)
            try:
                revision = await asyncio.wait_for(renewal, RENEWAL_TIMEOUT_LEASES * self._duration)
            except TimeoutError:
                raise LeaseLostError("the servers did not respond to a renewal") from None
            if revision is None:
                self._valid_until = 0.0
                raise LeaseLostError("the lease was revoked before its renewal")
            self._revision, self._valid_until = (
                revision,
                requested_at + VALID_FRACTION * self._duration,
            )
            self._renewed.set()
            await asyncio.sleep(requested_at + self._duration / RENEWALS_PER_LEASE - _read_clock())

    async def release(self) -> None:
        """Revoke this lease if the servers are reachable, so that no worker waits for expiry."""
        self._valid_until = 0.0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                _, revision = await self._bucket.get(self.holder)
                await self._bucket.compare_and_set(self.holder, _REVOKED, revision)

    async def is_alive(self, holder: str | None) -> bool:
        return holder is not None and bool((await self._bucket.get(holder)).value)

    async def poll_live_holders(self) -> list[str]:
        """Revoke expired leases, and return the live holders, oldest first."""
        listed = set(await self._bucket.list_keys("*"))
        self._revoked &= listed
        holders = sorted(listed - self._revoked)
        entries = await asyncio.gather(*map(self._bucket.get, holders))
        now = _read_clock()
        if now - self._polled_at > self._duration / 2:
            self._last_changes.clear()  # the servers were unavailable, so no worker could renew
        self._polled_at = now
        for holder, (value, revision) in zip(holders, entries, strict=True):
            if self._last_changes.get(holder, (None,))[0] != revision:
                self._last_changes[holder] = revision, now
            if value == _REVOKED:
                self._revoked.add(holder)
            elif now - self._last_changes[holder][1] > msgspec.json.decode(value)[0] and (
                await self._bucket.compare_and_set(holder, _REVOKED, revision)
            ):
                structlog.get_logger().warning("worker lease expired", worker=holder)
                self._revoked.add(holder)
        self._last_changes = {
            key: self._last_changes[key] for key in holders if key not in self._revoked
        }
        return sorted({*self._last_changes, self.holder})
