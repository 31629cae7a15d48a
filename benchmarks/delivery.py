"""Measures the latency of the daemon's alerts to a mock chat and a mock webhook on loopback."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from _markdown import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support import services
from support.daemon import Daemon
from support.fleet import HIGH, NORMAL, Fleet


@contextmanager
def simulate_outage(host_count):
    """Fail `host_count` hosts at once. Yield the requests to the mock chat and mock webhook."""
    with (
        tempfile.TemporaryDirectory() as directory,
        services.MockServer(services.handle_slack_webhook) as chat,
        services.MockServer(services.handle_webhook) as hook,
    ):
        fleet = Fleet(Path(directory), host_count, start=int(time.time()), step=1)

        def write_due_windows(value):
            while fleet.next_window <= time.time():
                fleet.write(value)

        sinks = {
            "chat": services.build_sink_config("slack_webhook", chat.url),
            "hook": services.build_sink_config("webhook", hook.url),
        }
        daemon = Daemon(Path(directory), {"sources": {"app": fleet.source}, "sinks": sinks}).start()
        try:
            daemon.wait_for(lambda: write_due_windows(NORMAL) or daemon.read_windows())
            daemon.wait_for(
                lambda: (
                    write_due_windows(HIGH) or (chat.accepted and len(hook.accepted) >= host_count)
                )
            )
            yield chat.accepted, hook.accepted
        finally:
            daemon.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    run_count = 1 if parser.parse_args().quick else 5
    print_header("Incidents", "Chat messages", "Chat, s", "First webhook, s", "Last webhook, s")
    for host_count in (1, 200, 1000):
        results = []
        for _ in range(run_count):
            with simulate_outage(host_count) as (chat, hook):
                detected_at = datetime.fromisoformat(
                    hook[0].json["data"]["detected_at"]
                ).timestamp()
                requests = chat[0], hook[0], hook[-1]
                results.append([len(chat), *(request.at - detected_at for request in requests)])
        message_counts, *delays = zip(*results, strict=True)
        cells = (f"{statistics.median(column):.1f} (worst {max(column):.1f})" for column in delays)
        print_row(host_count, max(message_counts), *cells)


if __name__ == "__main__":
    main()
