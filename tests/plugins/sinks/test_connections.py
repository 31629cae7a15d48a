"""Proxies, private CAs, and the redaction of credentials in errors."""

import base64
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress

import pytest

from isolarm.api import DeliveryError
from support import services
from support.alerts import deliver_alerts, make_firing_alert, make_sink_spec
from support.daemon import find_free_port
from support.programs import require_program

CREDENTIALS = "me:pa55"
BASIC = base64.b64encode(CREDENTIALS.encode()).decode()


class ConnectProxyHandler(socketserver.StreamRequestHandler):
    """A mock proxy that supports only CONNECT, and requires basic authentication."""

    def handle(self):
        header = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        if BASIC not in header:
            self.wfile.write(b"HTTP/1.1 407 Log in\r\nContent-Length: 0\r\n\r\n")
            return
        port = int(header.split()[1].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(
                target=forward_bytes, args=(upstream, self.request), daemon=True
            ).start()
            forward_bytes(self.request, upstream)


def forward_bytes(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ConnectProxyHandler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def tls_server(tmp_path):
    """A webhook receiver whose certificate is in `ca.pem`."""
    require_program("openssl")
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=test"
    name = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *name], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with services.MockServer(services.handle_webhook, tls=context) as server:
        server.section = services.build_sink_config("webhook", server.url)
        yield server


def get_delivery_error(section):
    with pytest.raises(DeliveryError) as raised:
        deliver_alerts(section, [make_firing_alert()])
    return str(raised.value)


def test_private_certificate_requires_ca_file(tls_server, tmp_path):
    assert "certificate verify failed" in get_delivery_error(tls_server.section)
    assert "cannot read the cert" in get_delivery_error(
        tls_server.section | {"ca_file": tmp_path / "key.pem"}
    )
    assert tls_server.requests == []
    deliver_alerts(tls_server.section | {"ca_file": tmp_path / "ca.pem"}, [make_firing_alert()])
    assert len(tls_server.accepted) == 1


def test_proxy_forwards_alert_and_is_named_in_errors(tls_server, proxy, tmp_path):
    section = tls_server.section | {"ca_file": tmp_path / "ca.pem"}
    assert (
        get_delivery_error(section | {"proxy": f"http://{proxy}"})
        == "the proxy returned HTTP 407 Log in"
    )
    error = get_delivery_error(
        section | {"proxy": f"http://{CREDENTIALS}@127.0.0.1:{find_free_port()}"}
    )
    assert error.startswith("cannot connect to the proxy 127.0.0.1")
    deliver_alerts(section | {"proxy": f"http://{CREDENTIALS}@{proxy}"}, [make_firing_alert()])
    [request] = tls_server.accepted
    assert "Proxy-Authorization" not in request.headers


def test_error_redacts_echoed_credentials_but_not_short_header_values():
    with services.MockServer(lambda request: (401, request.headers["Authorization"])) as server:
        url = server.url.replace("//", f"//{CREDENTIALS}@")
        section = {"type": "webhook", "url": url, "headers": {"X-Priority": 1}}
        assert get_delivery_error(section) == "HTTP 401 Basic ***"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "alertmanager", "token": "token"}, "not both"),
        ({"type": "webhook", "headers": {"authorization": "Bearer token"}}, "not both"),
        ({"type": "webhook", "headers": {"X-Key:": "token"}}, "a header's name"),
    ],
)
def test_config_rejects_invalid_or_conflicting_headers(section, message):
    with pytest.raises(ValueError, match=message):
        make_sink_spec(section | {"url": f"http://{CREDENTIALS}@sink.test"})
