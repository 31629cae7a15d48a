"""Wall clock steps, simulated with libfaketime, and a suspended process."""

import signal
import socket
import time
from datetime import datetime
from pathlib import Path

from support.daemon import find_free_port, repeat_in_background
from support.programs import require_program

HOUR = 3600


def test_clock_steps_and_suspend_leave_gaps_and_raise_no_alert(daemon, receiver, tmp_path):
    prefix = Path(require_program("faketime")).parents[1]
    library = next(prefix.glob("lib*/**/faketime/libfaketimeMT.so.1"))
    offset, port = tmp_path / "offset", find_free_port()
    offset.write_text("+0\n")
    env = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1"}
    env |= {"LD_PRELOAD": str(library), "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    # About 20 hits arrive each second. The backlog from the suspend would exceed the limit.
    limits = {"hits": {"limits": {"max": 70}}, "errors": {"limits": {"max": 5}}}
    app = {"type": "statsd", "listen": f"udp://127.0.0.1:{port}", "step": 1}
    sources = {"app": app | {"detect": {"metrics": limits}}}
    instance = daemon({"sources": sources, "sinks": receiver.sinks}, env=env)

    def read_window_times():
        return [
            datetime.fromisoformat(row["time"]).timestamp() for row in instance.read_windows("hits")
        ]

    def wait_for_window(shift):
        since = time.time() + shift
        instance.wait_for(
            lambda: any(since <= start < since + 600 for start in read_window_times()), "a window"
        )

    def step_clock(shift):
        (tmp_path / "next").write_text(f"{shift:+}\n")
        (tmp_path / "next").replace(offset)
        wait_for_window(shift)

    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.connect(("127.0.0.1", port))
        with repeat_in_background(lambda: sender.send(b"hits:1|c"), 0.05):
            wait_for_window(0)
            instance.run_cli("silence", "add", "host=other", "--for", "2h", "--comment", "kept")
            step_clock(500 * 24 * HOUR)
            step_clock(-2 * HOUR)
            instance.process.send_signal(signal.SIGSTOP)
            frozen_at = time.time() - 2 * HOUR
            time.sleep(5)
            instance.process.send_signal(signal.SIGCONT)
            wait_for_window(-2 * HOUR + 2)
            sender.send(b"errors:9|c")
            instance.wait_for(lambda: receiver.alerts)
    assert [alert["causes"][0]["metric"] for alert in receiver.alerts] == ["errors"]
    assert "kept" in instance.run_cli("silence", "list").stdout
    assert len(read_window_times()) < 600, "a gap was filled with zeros"
    assert not [start for start in read_window_times() if frozen_at + 1 < start < frozen_at + 4]
