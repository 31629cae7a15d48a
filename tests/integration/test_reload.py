import signal
import socket

from support.daemon import find_free_port
from support.engine import make_spike_table

APP = {"type": "file", "paths": ["app.csv"]}


def build_listener_config(port):
    return {"type": "statsd", "listen": f"tcp://127.0.0.1:{port}", "step": "0.5s", "lateness": "1s"}


def send_and_verify_hit(process, connection):
    before = process.sum_metric("hits")
    connection.sendall(b"hits:1|c\n")
    process.wait_for(lambda: process.sum_metric("hits") == before + 1, "the hit")


def test_reload_preserves_sockets_history_and_open_incidents(daemon, receiver, tmp_path):
    lines, port = make_spike_table(spikes=[700]), find_free_port()
    (tmp_path / "app.csv").write_text("".join(lines[:704]))
    config = {
        "sources": {"app": APP, "stats": build_listener_config(port)},
        "sinks": receiver.sinks,
    }
    process = daemon(config)
    process.wait_for(lambda: receiver.get_alerts("app"))
    with socket.create_connection(("127.0.0.1", port)) as connection:
        assert process.reload(config)
        # This replaces every pipeline and the sink, and adds a source.
        changed = {
            "detect": {"false_alerts": "2/week"},
            "sources": config["sources"] | {"more": build_listener_config(find_free_port())},
            "sinks": {"hook": receiver.sinks["hook"] | {"timeout": "15s"}},
        }
        assert process.reload(changed)
        send_and_verify_hit(process, connection)
    with (tmp_path / "app.csv").open("a") as table:
        table.writelines(lines[704:])
    process.wait_for(
        lambda: len(process.read_windows("load")) >= 1499 and len(receiver.get_alerts("app")) > 1
    )
    process.stop()
    assert receiver.get_statuses() == ["firing", "resolved"]
    assert receiver.get_alerts("app")[1]["resolution"] == "back to normal"
    times = [row["time"] for row in process.read_windows("load")]
    assert times == sorted(set(times))


def test_rejected_config_is_reported_and_old_config_keeps_running(daemon, receiver):
    port = find_free_port()
    config = {"sources": {"stats": build_listener_config(port)}, "sinks": receiver.sinks}
    process = daemon(config)
    assert not process.reload(config | {"sorces": {}})
    (alert,) = process.wait_for(lambda: receiver.get_alerts("isolarm"))
    assert "did you mean sources?" in alert["summary"]
    assert not process.reload(config | {"state_dir": "elsewhere"})
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        moved = build_listener_config(occupied.getsockname()[1])
        assert not process.reload(config | {"sources": {"stats": moved}})
    assert "stats cannot start" in process.read_events("config refused")[-1]["error"]

    def try_connect():
        connection = socket.socket()
        return connection if connection.connect_ex(("127.0.0.1", port)) == 0 else connection.close()

    with process.wait_for(try_connect) as connection:
        send_and_verify_hit(process, connection)
    # A port can move from one source to another.
    assert process.reload(config | {"sources": {"renamed": build_listener_config(port)}})
    process.wait_for(lambda: receiver.get_statuses("isolarm") == ["firing"] * 3 + ["resolved"])
    assert "stats cannot start" in receiver.get_alerts("isolarm")[2]["summary"]
    socket.create_connection(("127.0.0.1", port)).close()

    process.config_path.unlink()
    process.process.send_signal(signal.SIGHUP)
    process.wait_for(lambda: len(receiver.get_alerts("isolarm")) == 5)
    process.stop()
    process.write_config(config)
    process.start().wait_for(lambda: receiver.get_statuses("isolarm")[4:] == ["firing", "resolved"])


def test_watch_detects_every_way_of_saving(daemon, tmp_path):
    process = daemon({"watch": True})
    path, draft = process.config_path, tmp_path / "draft"
    text = path.read_text()

    def wait_for_event(count, event="config reloaded"):
        process.wait_for(lambda: len(process.read_events(event)) == count, f"save {count}")

    path.write_text(f"{text}# in place\n")
    wait_for_event(1)
    draft.write_text(f"{text}# replaced\n")
    draft.replace(path)
    wait_for_event(2)
    path.rename(draft)
    path.symlink_to(draft)
    draft.write_text(f"{text}# through a link\n")
    wait_for_event(3)
    draft.write_text("sources: [")
    wait_for_event(1, "config refused")
    draft.write_text(f"{text}# through a link\n")
    wait_for_event(4)


def test_reload_restarts_only_edited_plugins(daemon, plugin):
    code = """
        class Ticker(Source):
            def read(self, position):
                print("started", self.options.labels["name"], flush=True)
                while True:
                    yield [Sample("{metric}", 1)], None
                    time.sleep(0.1)
    """
    for name in ("edited", "kept"):
        plugin(name, code.format(metric=name))
    sources = {
        name: {"type": name, "step": "0.5s", "labels": {"name": name}}
        for name in ("edited", "kept")
    }
    config = {"plugin_dirs": "plugins", "sources": sources}
    process = daemon(config)
    process.wait_for(lambda: process.output.count("started") == 2)
    plugin("edited", code.format(metric="better"))
    assert process.reload(config)
    process.wait_for(lambda: process.read_windows("better"))
    assert (process.output.count("edited"), process.output.count("kept")) == (2, 1)
    plugin("edited", "def broken(:")
    assert not process.reload(config)
