import socket

from support.daemon import find_free_port
from support.engine import START
from support.kills import run_with_kills


def test_kills_do_not_change_windows_or_incidents_of_rereadable_sources(tmp_path):
    reference, killed = run_with_kills(tmp_path, kills=range(3))
    for source, expected in reference.items():
        assert expected["incidents"], source
        assert killed[source]["windows"] == expected["windows"], source
        assert killed[source]["incidents"] == expected["incidents"], source


def test_open_window_of_listener_survives_kill(daemon):
    port = find_free_port()
    app = {"type": "socket", "format": "graphite", "listen": f"tcp://127.0.0.1:{port}"}
    instance = daemon({"sources": {"app": app | {"lateness": 0}}})

    def send_samples(*samples):
        with socket.create_connection(("127.0.0.1", port)) as sender:
            sender.sendall(
                "".join(f"x {value} {START + offset}\n" for offset, value in samples).encode()
            )

    send_samples((0, 1), (5, 1), (10, 2), (12, 4))
    instance.wait_for(lambda: instance.read_closed_until("app"))
    instance.kill()
    instance.start()
    send_samples((15, 9), (20, 0))
    instance.wait_for(lambda: instance.read_closed_until("app") > START + 10)
    assert [row["value"] for row in instance.read_windows("x")] == [1, 5]
