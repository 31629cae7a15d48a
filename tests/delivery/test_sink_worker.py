"""Faulty sinks, and shutdown during a send."""

import asyncio
import sys
import threading
import time
from datetime import UTC

import pytest

from isolarm.api import Secret, Sink
from isolarm.delivery.dispatcher import Dispatcher
from isolarm.delivery.settings import AlertSettings, SinkSettings
from isolarm.delivery.sink_worker import SinkWorker
from isolarm.registry import PluginSpec, build_options_model
from isolarm.state.scopes import State
from support.alerts import make_firing_alert

PASSWORD = "correct horse"


def create_sink_spec(send):
    class Custom(Sink):
        class Options(Sink.Options):
            password: Secret = None

    plugin = type("Custom", (Custom,), {"send": send})
    options = build_options_model(plugin, SinkSettings)(timeout=0.5, password=PASSWORD)
    return PluginSpec("custom", plugin, options)


def run_workers(sends, until):
    """Run a worker for each of `sends` until their statuses satisfy `until`, then cancel them."""
    sinks = {name: create_sink_spec(send) for name, send in sends.items()}
    dispatcher = Dispatcher(State(), report_health=lambda *_: None)
    dispatcher.configure(AlertSettings(), sinks)
    for name in sinks:
        dispatcher.enqueue(name, make_firing_alert(), time.time())
    dispatcher.release(True, time.time())

    async def call_directly(function, commit=False):
        return function()

    def get_statuses():
        return {status.name: status for status in dispatcher.list_sink_statuses()}

    async def main():
        workers = (
            SinkWorker(name, spec, UTC, dispatcher, call_directly) for name, spec in sinks.items()
        )
        tasks = [asyncio.create_task(worker.run()) for worker in workers]
        async with asyncio.timeout(30):
            while not until(get_statuses()):
                await asyncio.sleep(0.005)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)

    asyncio.run(main())
    return get_statuses()


def send_successfully(self, alerts, receipt):
    return None


def raise_key_error(self, alerts, receipt):
    raise KeyError(f"no such login: {PASSWORD}")


def sleep_on_thread(self, alerts, receipt):
    threading.Event().wait(5)


async def wait_forever(self, alerts, receipt):
    await asyncio.Event().wait()


async def raise_system_exit(self, alerts, receipt):
    sys.exit(1)


async def raise_cancelled_error(self, alerts, receipt):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("send", "error"),
    [
        (raise_key_error, "KeyError: 'no such login: ***'"),
        (sleep_on_thread, "timed out after 0.5s"),
        (wait_forever, "timed out after 0.5s"),
        (raise_system_exit, "the sink raised SystemExit"),
        (raise_cancelled_error, "the sink raised CancelledError"),
    ],
)
def test_failing_sink_keeps_its_alert_and_does_not_affect_others(send, error):
    statuses = run_workers(
        {"bad": send, "good": send_successfully}, lambda current: current["bad"].last_error
    )
    bad, good = statuses["bad"], statuses["good"]
    assert (bad.last_error, bad.queued, bad.healthy) == (error, 1, False)
    assert (good.sent, good.healthy) == (1, True)


@pytest.mark.parametrize("receipt", [object(), "x" * 10_000, {"token": PASSWORD}])
def test_invalid_receipt_is_discarded_without_resend(receipt, capsys):
    statuses = run_workers({"odd": lambda *_: receipt}, lambda current: current["odd"].sent)
    assert statuses["odd"].queued == 0
    assert "invalid receipt discarded" in "".join(capsys.readouterr())


def test_send_in_progress_is_recorded_at_shutdown():
    started = []

    async def send_slowly(self, alerts, receipt):
        started.append(True)
        await asyncio.sleep(0.05)

    assert run_workers({"slow": send_slowly}, lambda _: started)["slow"].sent == 1
