"""The dead man's switch, against a mock, and the notice after a crash."""

import asyncio
from types import SimpleNamespace

from isolarm.config.heartbeat import HeartbeatSettings
from isolarm.daemon.heartbeat import Heartbeat
from support.click_services import SwitchMock
from support.daemon import Daemon
from support.receiver import Receiver


def test_heartbeat_and_crash_notice(tmp_path):
    with SwitchMock() as switch, Receiver() as receiver:
        heartbeat = {"url": f"http://{switch.address}/ping/s3cr3t%2Fkey", "interval": "1s"}
        with Daemon(tmp_path, {"heartbeat": heartbeat, "sinks": receiver.sinks}) as daemon:
            daemon.start().wait_for(lambda: len(switch.pings) >= 2)
            assert set(switch.pings) == {"/ping/s3cr3t%2Fkey"}
            daemon.stop()
            switch.status = 503
            daemon.start().wait_for(lambda: daemon.read_events("heartbeat failed"))
            assert "s3cr3t" not in daemon.log
            assert receiver.alerts == []
            daemon.kill()
            [alert] = daemon.start().wait_for(lambda: receiver.alerts)
    assert alert["labels"] == {"part": "restart"}
    assert "restarted after a crash, a kill or a watchdog timeout" in alert["summary"]


def test_only_a_new_healthy_tick_causes_a_ping():
    async def call_directly(function, commit=False):
        return function()

    async def count_pings(switch):
        failing_sinks, counts = set(), []
        alerts = SimpleNamespace(
            sinks={"a": None, "b": None},
            dispatcher=SimpleNamespace(is_failing=lambda name, _now: name in failing_sinks),
            report_health=lambda *_: reported.set(),
        )
        settings = HeartbeatSettings(url=f"http://{switch.address}/")
        heartbeat, reported = Heartbeat(settings, alerts, call_directly), asyncio.Event()
        task = asyncio.create_task(heartbeat.run())
        for sinks, problem in [("", "the state cannot be written"), ("ab", None)]:
            await asyncio.sleep(0.1)
            failing_sinks.update(sinks)
            await heartbeat.record_tick(problem)
        await asyncio.sleep(0.1)
        counts.append(len(switch.pings))
        failing_sinks.remove("a")
        await heartbeat.record_tick()
        await asyncio.wait_for(reported.wait(), 60)
        await heartbeat.record_tick()  # The interval has not passed.
        await asyncio.sleep(0.1)
        task.cancel()
        return [*counts, len(switch.pings)]

    with SwitchMock() as switch:
        assert asyncio.run(count_pings(switch)) == [0, 1]
