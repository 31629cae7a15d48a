import asyncio
import contextlib
import random

import pytest

from isolarm.cluster.broker import Broker
from isolarm.cluster.checkpoint import MAX_LAYERS, Checkpoint
from isolarm.cluster.lease import Lease, LeaseLostError
from isolarm.cluster.reader import StreamReader
from isolarm.cluster.wire import MAX_CHUNK_BYTES
from isolarm.config.cluster import ClusterSettings
from isolarm.state import State
from support.cluster import NatsServer


@pytest.fixture
def run_with_broker(tmp_path):
    async def connect_and_run(scenario):
        async with contextlib.aclosing(Broker(ClusterSettings(servers=server.address))) as broker:
            await broker.connect("test")
            await broker.create_streams()
            await scenario(broker)

    with NatsServer(tmp_path / "server") as server:
        yield lambda scenario: asyncio.run(asyncio.wait_for(connect_and_run(scenario), 60))


async def claim_checkpoint(broker):
    checkpoint = Checkpoint(broker.checkpoints, "role")
    assert await checkpoint.claim(Lease(broker.leases, 1))
    return checkpoint


async def store_changes(state, checkpoint):
    state.commit(checkpoint)
    await checkpoint.flush()


def test_compacted_layers_restore_latest_state_and_are_removed(run_with_broker):
    async def run_scenario(broker):
        checkpoint, state, rng = await claim_checkpoint(broker), State(), random.Random(0)
        expected = {name: {} for name in "abc"}
        for step in range(4 * MAX_LAYERS):
            name, key = rng.choice("abc"), rng.choice("vwxyz")
            if rng.random() < 0.1:
                state.delete_child(name)
                expected[name] = {}
            size = 2 * MAX_CHUNK_BYTES if step % 50 == 0 else 100
            expected[name][key] = value = rng.choice([None, rng.randbytes(size), step])
            state.get_child(name, "below").set_value(key, value)
            await store_changes(state, checkpoint)
            await checkpoint.compact_layers()
        restored = await (await claim_checkpoint(broker)).restore()
        for name, values in expected.items():
            remaining = {key: value for key, value in values.items() if value is not None}
            assert restored.get_child(name, "below").pop_values() == remaining
        assert len(await broker.checkpoints.list_keys("role.>")) < 2 * MAX_LAYERS

    run_with_broker(run_scenario)


def test_former_holder_cannot_write(run_with_broker):
    async def run_scenario(broker):
        former, state = await claim_checkpoint(broker), State()
        await claim_checkpoint(broker)
        state.set_value("key", "stale")
        with pytest.raises(LeaseLostError):
            await store_changes(state, former)
        assert (await (await claim_checkpoint(broker)).restore()).pop_values() == {}

    run_with_broker(run_scenario)


def test_recreated_stream_is_read_from_start(run_with_broker):
    async def run_scenario(broker):
        subject = broker.subjects.alerts
        await broker.jetstream.publish(subject, b"first")
        reader = StreamReader(broker, broker.alerts_stream, subject, after=500)
        assert [message.data for message in await reader.read()] == [b"first"]

    run_with_broker(run_scenario)


def test_corrupt_checkpoint_is_discarded_and_reported(run_with_broker, monkeypatch):
    async def run_scenario(broker):
        checkpoint, state = await claim_checkpoint(broker), State()
        state.set_value("key", "value")
        checkpoint.commit(state.get_changes())
        await checkpoint.flush()
        await broker.checkpoints.remove(*await broker.checkpoints.list_keys("role.>"))
        for is_corrupt in (True, False):
            successor = await claim_checkpoint(broker)
            assert (await successor.restore()).pop_values() == {}
            assert (successor.lost_at > 0) == is_corrupt

    monkeypatch.setattr("isolarm.cluster.checkpoint.CHUNK_RETRY_DELAY", 0)
    run_with_broker(run_scenario)
