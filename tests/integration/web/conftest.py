import pytest

from support.daemon import Daemon
from support.page import MARKUP_TEXT, WebClient, write_shop_sources


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A daemon with two open incidents and two past ones. Tests must undo their changes."""
    directory = tmp_path_factory.mktemp("site")
    sources = write_shop_sources(
        directory, f"payment failed {MARKUP_TEXT}", ("web-1", "web-2", "<i>web-3")
    )
    config = {
        "web": {"listen": 0, "hosts": ["monitor.test"]},
        "public_url": "https://ops.example.test/isolarm",
        "sources": sources,
        "sinks": {"ops": {"type": "file", "path": "alerts.jsonl"}},
    }
    daemon = Daemon(directory, config)
    try:
        client = WebClient(daemon.start())

        def is_ready():
            status = client.get_json("/api/status")
            states = [source["state"] for source in status["sources"]]
            return status["sinks"][0]["sent"] == 2 and "catching up" not in states

        daemon.wait_for(is_ready)
        yield client
    finally:
        daemon.kill()
