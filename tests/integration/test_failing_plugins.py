"""A daemon whose source and sink plugins raise, hang or return invalid data."""

import json
import sys

COMMAND_WITH_SHORT_GRACE = [
    sys.executable,
    "-c",
    "from isolarm.daemon import health; health.ERROR_GRACE_SECONDS = 2.5;"
    "health.ERROR_EXPIRY_SECONDS = 2.5;"
    "from isolarm.cli import main; main()",
]
SOURCES = {
    "raises": ("def read(self, position): yield [], None; 1 / 0", "ZeroDivisionError"),
    "exits": ("async def read(self, position): sys.exit(1); yield", "SystemExit"),
    "cancels": ("async def read(self, position): raise asyncio.CancelledError; yield", "Cancelled"),
    "hangs": ("def read(self, position): time.sleep(600); yield", "`read` timed out after 2s"),
    "hangs_async": (
        "async def read(self, position): await asyncio.sleep(600); yield",
        "`read` timed out",
    ),
    "wrong_type": ("def read(self, position): yield 42", "not a (data, position) pair"),
    "returns": ("def read(self, position): return []", "`read` returned"),
    "init_fails": ("read = __init__ = lambda *_: {}['key']", "KeyError"),
    "open_hangs": (
        "read = None\n    async def open(self): await asyncio.sleep(600)",
        "`open` timed out",
    ),
}


def test_failing_sources_and_sinks_are_reported_and_restarted(daemon, receiver, plugin, tmp_path):
    for name, (body, _) in SOURCES.items():
        plugin(name, f"class Broken(Source):\n    {body}\n")
    fault_flag = tmp_path / "broken"
    fault_flag.touch()
    recovering_code = f"""
        class Recovers(Source):
            def read(self, position):
                while not os.path.exists("{fault_flag}"):
                    yield [Sample("recovered", 1)], None
                    time.sleep(0.1)
                raise InputError("not yet")
    """
    plugin("recovers", recovering_code)
    plugin("hanging", "class Hanging(Sink):\n    def send(self, alerts, receipt): time.sleep(600)")
    plugin("unused", "import a_package_that_is_missing")
    sources = {name: {"type": name, "hang_after": "2s"} for name in [*SOURCES, "recovers"]}
    sources["recovers"]["step"] = "0.5s"
    sinks = receiver.sinks | {"hanging": {"type": "hanging", "timeout": "0.2s"}}
    config = {"plugin_dirs": ["plugins"], "sources": sources, "sinks": sinks}
    process = daemon(config, command=COMMAND_WITH_SHORT_GRACE)

    def get_summaries(status):
        alerts = (alert for alert in receiver.get_alerts("isolarm") if alert["status"] == status)
        return {alert["labels"].get("source"): alert["summary"] for alert in alerts}

    process.wait_for(
        lambda: get_summaries("firing").keys() >= sources.keys(), "an alert per source"
    )
    for name, (_, expected_error) in SOURCES.items():
        assert f"the plugin {name}: " in get_summaries("firing")[name]
        assert expected_error in get_summaries("firing")[name]
    fault_flag.unlink()
    process.wait_for(
        lambda: "recovers" in get_summaries("resolved") and process.read_windows("recovered")
    )
    assert "timed out after" in json.dumps(process.read_events("delivery failed"))
    process.stop()
