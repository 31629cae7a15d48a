"""`isolarm worker`: holds a lease, and claims its share of the roles."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import time
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import nats.errors
import structlog

from isolarm.api import InputError
from isolarm.cluster.broker import (
    BROKER_ERRORS,
    Broker,
    DisconnectedError,
    cancel_tasks,
    race_tasks,
)
from isolarm.cluster.checkpoint import Checkpoint
from isolarm.cluster.lease import RENEWALS_PER_LEASE, Lease, LeaseLostError
from isolarm.cluster.messages import WorkerHeartbeat
from isolarm.cluster.notifier_service import run_notifier
from isolarm.cluster.run_marker import RunMarker
from isolarm.cluster.scoring import PartitionRunner
from isolarm.cluster.wire import encode_message
from isolarm.config.document import ConfigError
from isolarm.config.loading import Config, load_config
from isolarm.daemon.executor import EngineExecutor
from isolarm.daemon.health import LIMIT_EXPIRY_SECONDS
from isolarm.daemon.kernels import compile_kernels, load_cached_kernels
from isolarm.daemon.systemd import notify_reloading, notify_systemd, notify_watchdog
from isolarm.query.models import WorkerReport

POLLS_PER_LEASE = 10
HANDOVER_TIMEOUT = 20.0
NOTIFIER = "notifier"

log = structlog.get_logger()


def compute_share(rank: int, worker_count: int, partition_count: int) -> int:
    """Return a worker's partition count. The remainder goes to the newest: rank 0 is notifier."""
    return (partition_count + rank) // worker_count


class WorkerSession:
    """A worker's roles, for the lifetime of one lease."""

    def __init__(
        self, config: Config, broker: Broker, executor: EngineExecutor, marker: RunMarker
    ) -> None:
        self._marker = marker
        self._config, self._broker, self._executor = config, broker, executor
        self._lease = Lease(broker.leases, broker.settings.lease)
        self._runners: dict[int, PartitionRunner] = {}
        self._roles: dict[str, asyncio.Task[None]] = {}
        self._checkpoints: dict[str, Checkpoint] = {}
        self._workers: list[str] = []
        self._load_lock = asyncio.Lock()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, leave: asyncio.Event) -> None:
        async def run_roles() -> None:
            await race_tasks(self._balance_roles(), self._send_heartbeats(), leave.wait())
            await race_tasks(
                self._hand_over_roles(),
                self._lease.wait_until_expired(),
                asyncio.sleep(HANDOVER_TIMEOUT),
            )

        async def raise_failure() -> None:
            await self._failure

        try:
            await race_tasks(
                run_roles(),
                raise_failure(),
                self._lease.renew_forever(),
                self._broker.watch_connection(),
            )
        finally:
            await self._lease.release()
            await cancel_tasks(list(self._roles.values()))

    async def _balance_roles(self) -> None:
        lease, settings = self._lease, self._broker.settings
        await lease.wait_until_valid()
        log.info("joined", worker=lease.holder, cluster=settings.name)
        while True:
            await lease.wait_until_valid()
            self._workers = workers = await lease.poll_live_holders()
            rank = workers.index(lease.holder)
            if rank == 0 and NOTIFIER not in self._roles:
                await self._claim_notifier()
            share = compute_share(rank, len(workers), settings.partitions)
            retained = [runner for runner in self._runners.values() if not runner.leaving]
            for runner in retained[share:]:
                runner.leaving = True
            await self._claim_partitions(share - len(retained))
            await asyncio.sleep(settings.lease / POLLS_PER_LEASE)

    async def _claim_notifier(self) -> None:
        if checkpoint := await self._claim_role(NOTIFIER):
            coroutine = run_notifier(
                self._config, self._broker, self._lease, checkpoint, lambda: self._workers
            )
            self._start_role(NOTIFIER, coroutine)

    async def _claim_partitions(self, count: int) -> None:
        candidates = list(set(range(self._broker.settings.partitions)) - set(self._runners))
        random.shuffle(candidates)  # reduces contention between workers
        while count > 0 and candidates:
            batch, candidates = candidates[:count], candidates[count:]
            count -= sum(await asyncio.gather(*map(self._claim_partition, batch)))

    async def _claim_partition(self, index: int) -> bool:
        role = f"partition-{index}"
        if not (checkpoint := await self._claim_role(role)):
            return False
        runner = PartitionRunner(
            index,
            self._config,
            self._broker,
            self._lease,
            checkpoint,
            self._executor,
            self._load_lock,
        )
        self._runners[index] = runner

        async def run_partition() -> None:
            await runner.run()
            del self._runners[index], self._roles[role]
            log.info("partition handed over", partition=index)

        self._start_role(role, run_partition())
        return True

    async def _claim_role(self, role: str) -> Checkpoint | None:
        checkpoint = Checkpoint(self._broker.checkpoints, role)
        if not await checkpoint.claim(self._lease):
            return None
        self._checkpoints[role] = checkpoint
        return checkpoint

    def _start_role(self, role: str, coroutine: Coroutine[Any, Any, None]) -> None:
        def record_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        self._roles[role] = asyncio.create_task(coroutine)
        self._roles[role].add_done_callback(record_failure)

    async def _hand_over_roles(self) -> None:
        for runner in self._runners.values():
            runner.leaving = True
        if tasks := [task for role, task in self._roles.items() if role != NOTIFIER]:
            await asyncio.wait(tasks)
        await cancel_tasks(list(self._roles.values()))

    async def _send_heartbeats(self) -> None:
        while True:
            heartbeat = await self._executor.call(
                partial(self._build_heartbeat, dict(self._runners))
            )
            for role, checkpoint in self._checkpoints.items():
                if time.time() - checkpoint.lost_at < LIMIT_EXPIRY_SECONDS:
                    problem = f"the servers have lost the state of {role}, which starts afresh"
                    heartbeat.problems["checkpoint"] = problem
            if crash := self._marker.get_problem(self._config.timezone):
                heartbeat.problems["restart"] = crash
            with contextlib.suppress(*BROKER_ERRORS):
                await self._broker.client.publish(
                    self._broker.subjects.reports, encode_message(heartbeat)
                )
            await asyncio.sleep(self._broker.settings.lease / RENEWALS_PER_LEASE)

    def _build_heartbeat(self, runners: dict[int, PartitionRunner]) -> WorkerHeartbeat:
        loaded = {index: runner.partition for index, runner in runners.items() if runner.partition}
        report = WorkerReport(
            id=self._lease.holder,
            host=socket.gethostname(),
            pid=os.getpid(),
            notifier=NOTIFIER in self._roles,
            partitions=sorted(loaded),
            scored=sum(partition.scored_count.value for partition in loaded.values()),
            waiting=sum(runner.pending_count for runner in runners.values()),
            dropped=dict(sum((partition.dropped for partition in loaded.values()), Counter())),
        )
        heartbeat = WorkerHeartbeat(report, {}, {})
        for partition in loaded.values():
            partition.update_heartbeat(heartbeat, time.time())
        return heartbeat


async def run_worker(config_path: Path, config: Config) -> None:
    """Run until SIGTERM or SIGINT. On SIGHUP, hand over all roles and rejoin."""
    leave, stop = asyncio.Event(), asyncio.Event()

    def request_stop() -> None:
        stop.set()
        leave.set()

    def reload_config() -> None:
        nonlocal config
        notify_reloading()
        try:
            if (new_config := load_config(config_path)).cluster is None:
                raise InputError("a worker needs a cluster section")
        except (ConfigError, InputError) as error:
            log.error("config refused", error=str(error))
            notify_systemd(ready=1)
        else:
            log.info("config reloaded")
            config = new_config
            leave.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, request_stop)
    loop.add_signal_handler(signal.SIGINT, request_stop)
    loop.add_signal_handler(signal.SIGHUP, reload_config)
    uncached = await asyncio.to_thread(load_cached_kernels, config, is_worker=True)
    await race_tasks(compile_kernels(uncached), stop.wait())
    marker = RunMarker(config.state_dir)
    with contextlib.closing(EngineExecutor()) as executor:
        while not stop.is_set():
            leave.clear()
            notify_systemd(ready=1)
            try:
                await race_tasks(
                    _join_cluster(config, executor, marker, leave),
                    _notify_watchdog_forever(executor, marker),
                )
            except (LeaseLostError, DisconnectedError, nats.errors.Error) as error:
                log.warning("lease lost", reason=str(error))
                await asyncio.sleep(1)
    marker.record_shutdown()
    notify_systemd(stopping=1)
    log.info("stopped")


async def _notify_watchdog_forever(executor: EngineExecutor, marker: RunMarker) -> None:
    """Reset the systemd watchdog while the engine responds, even if the servers do not."""
    while True:
        await executor.call(notify_watchdog)
        await executor.call(marker.record_alive)
        await asyncio.sleep(1)


async def _join_cluster(
    config: Config, executor: EngineExecutor, marker: RunMarker, leave: asyncio.Event
) -> None:
    assert config.cluster is not None
    broker = Broker(config.cluster)

    async def connect_broker() -> None:
        await broker.connect("worker")
        await race_tasks(broker.create_streams(), broker.watch_connection())

    async with contextlib.aclosing(broker):
        await race_tasks(connect_broker(), leave.wait())
        if not leave.is_set():
            await WorkerSession(config, broker, executor, marker).run(leave)
