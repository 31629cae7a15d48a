import json
import signal

_NOISY_SOURCE = """
import logging

class Noisy(Source):
    async def read(self, position):
        logging.getLogger("library").warning("pid %d exited: %s", 42, "http://user:hunter2@host")
        await asyncio.Event().wait()
        yield Batch()
"""


def attach_journal(instance):
    """Declare the file that receives stderr to be the journal, as systemd does for its socket."""
    path = instance.directory / "err"
    path.touch()
    status = path.stat()
    instance.env["JOURNAL_STREAM"] = f"{status.st_dev}:{status.st_ino}"


def test_journal_gets_priorities_and_formatted_library_messages(daemon, plugin):
    source = {"type": "noisy", "format": "statsd"}
    config = {"plugin_dirs": plugin("noisy", _NOISY_SOURCE), "sources": {"noisy": source}}
    instance = daemon(config, start=False)
    attach_journal(instance)
    instance.start(wait=False)
    instance.wait_for(lambda: "library warning" in instance.log and "ready" in instance.log)
    instance.write_config({"unknown": 1})
    instance.process.send_signal(signal.SIGHUP)
    instance.wait_for(lambda: "config refused" in instance.log)
    instance.stop()
    entries = [(line[:3], json.loads(line[3:])) for line in instance.log.splitlines()]
    priorities = {entry["event"]: prefix for prefix, entry in entries}
    expected = {"ready": "<6>", "library warning": "<4>", "config refused": "<3>"}
    assert expected.items() <= priorities.items()
    assert "pid 42 exited: ***" in [entry.get("message") for _, entry in entries]


def test_fatal_error_has_priority_only_in_journal(daemon):
    instance = daemon({"first": 1, "second": 2}, env={"JOURNAL_STREAM": "0:0"}, start=False)
    assert instance.start(wait=False).process.wait() == 2
    attach_journal(instance)
    assert instance.start(wait=False).process.wait() == 2
    lines = instance.log.splitlines()
    assert len(lines) == 4
    assert lines[2:] == [f"<3>{line}" for line in lines[:2]]
