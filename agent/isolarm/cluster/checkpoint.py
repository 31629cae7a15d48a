"""The stored state and the holder of a role. The roles are the partitions and the notifier.

State is a chain of layers, each the changes since the previous one, stored in immutable chunks.
One small key, the manifest, lists the holder and the layers. It changes only by compare-and-set,
so a checkpoint is atomic, and a former holder cannot write one.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec import Struct

from isolarm.api import InputError
from isolarm.cluster.broker import Bucket
from isolarm.cluster.lease import Lease, LeaseLostError
from isolarm.cluster.wire import MAX_CHUNK_BYTES, decode_message, encode_message
from isolarm.state.scopes import Changes, State, merge_changes
from isolarm.store.migrations import FORMAT_VERSION, migrate_rows

MAX_LAYERS = 32
MAX_CONCURRENT_REQUESTS = 4
CHUNK_RETRY_DELAY = 3.0
"""A missing chunk is read again after this delay: a new leader may not have applied every write."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class CorruptCheckpointError(LeaseLostError):
    """The servers have lost a chunk. The role's next holder starts with an empty state."""


class Layer(Struct, array_like=True):
    name: str
    size: int


class Manifest(Struct):
    holder: str | None
    layers: list[Layer]
    version: int


class Checkpoint:
    def __init__(self, bucket: Bucket, role: str) -> None:
        self._bucket, self._role = bucket, role
        self._manifest, self._revision = Manifest(None, [], FORMAT_VERSION), 0
        self._unflushed: list[Changes] = []
        self._unused_chunks: set[str] = set()
        self.lost_at = -math.inf
        """When the stored state was found to be corrupt, and discarded."""

    async def claim(self, lease: Lease) -> bool:
        """Become the role's holder, unless a live worker is. Return whether that succeeded."""
        value, self._revision = await self._bucket.get(self._role)
        if value:
            self._manifest = msgspec.json.decode(value, type=Manifest)
        if self._manifest.version > FORMAT_VERSION:
            raise InputError("the cluster's state was written by a newer isolarm: upgrade")
        if await lease.is_alive(self._manifest.holder):
            return False
        # A chunk that predates the claim, and that the manifest does not list, stays unused.
        chunks = set(await self._bucket.list_keys(f"{self._role}.>"))
        try:
            await self._update_manifest(holder=lease.holder)
        except LeaseLostError:
            return False
        self._unused_chunks = chunks - set(self._list_chunks(self._manifest.layers))
        return True

    async def restore(self) -> State:
        """Return the stored state, in the current format."""
        layers = self._manifest.layers
        try:
            stored = await self._read_layers(layers)
        except CorruptCheckpointError:
            await self._update_manifest(layers=[], version=FORMAT_VERSION)
            structlog.get_logger().error("the servers have lost a checkpoint", role=self._role)
            self._unused_chunks.update(self._list_chunks(layers))
            self.lost_at = time.time()
            return State()
        if self._manifest.version < FORMAT_VERSION:
            migration = await asyncio.to_thread(migrate_rows, stored.to_rows())
            stored.values.update(migration.values)
            self._unflushed = [migration]
        return State(stored.to_rows())

    def commit(self, changes: Changes) -> None:
        """Buffer `changes` for the next `flush`."""
        if changes.cleared or changes.values:
            self._unflushed.append(changes)

    async def flush(self) -> None:
        """Add a layer. If the role has another holder, store nothing and raise LeaseLostError."""
        if count := len(self._unflushed):
            layers = [
                *self._manifest.layers,
                await self._write_layer(merge_changes(self._unflushed)),
            ]
            await self._update_manifest(layers=layers, version=FORMAT_VERSION)
            del self._unflushed[:count]

    async def compact_layers(self) -> None:
        """Merge the newest layers, from the first that is no larger than all that follow it.

        Their chunks stay until the next merge, so that a server that replays a write rejects it.
        """
        layers = self._manifest.layers
        if len(layers) < MAX_LAYERS:
            return
        await _map_concurrently(self._bucket.remove, list(self._unused_chunks))
        sizes = [layer.size for layer in layers]
        candidates = (index for index, size in enumerate(sizes) if size <= sum(sizes[index + 1 :]))
        first = next(candidates, len(layers) - 2)
        changes = await self._read_layers(layers[first:])
        if first == 0:  # the bottom layer needs no deletions
            changes = Changes([], {(scope, key): value for scope, key, value in changes.to_rows()})
        await self._update_manifest(layers=[*layers[:first], await self._write_layer(changes)])
        self._unused_chunks = set(self._list_chunks(layers[first:]))

    async def release(self) -> None:
        await self._update_manifest(holder=None)

    async def _update_manifest(self, **fields: Any) -> None:
        manifest = msgspec.structs.replace(self._manifest, **fields)
        value = msgspec.json.encode(manifest)
        revision = await self._bucket.compare_and_set(self._role, value, self._revision)
        if revision is None:
            raise LeaseLostError(f"another worker has claimed {self._role}")
        self._manifest, self._revision = manifest, revision

    async def _write_layer(self, changes: Changes) -> Layer:
        data = await asyncio.to_thread(encode_message, changes)
        layer = Layer(secrets.token_hex(8), len(data))
        keys = self._list_chunks([layer])

        async def write_chunk(index: int) -> None:
            chunk = data[index * MAX_CHUNK_BYTES : (index + 1) * MAX_CHUNK_BYTES]
            await self._bucket.compare_and_set(keys[index], chunk, 0)

        await _map_concurrently(write_chunk, range(len(keys)))
        return layer

    async def _read_layers(self, layers: Sequence[Layer]) -> Changes:
        keys = self._list_chunks(layers)
        chunks = dict(zip(keys, await _map_concurrently(self._read_chunk, keys), strict=True))
        encoded = (b"".join(map(chunks.pop, self._list_chunks([layer]))) for layer in layers)
        decoded = (decode_message(data, Changes) for data in encoded)
        return await asyncio.to_thread(merge_changes, decoded)

    async def _read_chunk(self, key: str) -> bytes:
        for delay in (0, CHUNK_RETRY_DELAY):
            await asyncio.sleep(delay)
            if data := (await self._bucket.get(key)).value:
                return data
        raise CorruptCheckpointError(f"the checkpoint chunk {key} is missing")

    def _list_chunks(self, layers: Iterable[Layer]) -> list[str]:
        return [
            f"{self._role}.{layer.name}.{index}"
            for layer in layers
            for index in range(math.ceil(layer.size / MAX_CHUNK_BYTES))
        ]


async def _map_concurrently(
    function: Callable[[_Item], Awaitable[_Result]], items: Sequence[_Item]
) -> list[_Result]:
    results: list[_Result] = []
    for start in range(0, len(items), MAX_CONCURRENT_REQUESTS):
        batch = items[start : start + MAX_CONCURRENT_REQUESTS]
        results += await asyncio.gather(*map(function, batch))
    return results
