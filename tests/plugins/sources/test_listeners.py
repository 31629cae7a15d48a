import contextlib
import math
import random
import re
import socket
import ssl
import stat
import time
from collections import Counter

import pytest
from pydantic import ValidationError

from isolarm.api import InputError, Lines
from isolarm_plugins.sources._network.frames import FrameDecoder
from support.daemon import wait_for
from support.network import decode_frames_reference, make_certificate, make_source

HOST = "127.0.0.1"


def open_connection(port, local_host=HOST):
    return socket.create_connection((HOST, port), 30, (local_host, 0))


def send_datagrams(port, *datagrams, local_host=HOST):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind((local_host, 0))
        for datagram in datagrams:
            sender.sendto(datagram, (HOST, port))


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.mark.parametrize("is_syslog", [False, True])
def test_frame_decoder_matches_reference_for_any_chunking(is_syslog):
    rng = random.Random(0)
    tokens = [*b"\n,\0,\r,5 <,12 <,40 <,0 <,7, ,<1>text".split(b","), b"x" * 9]
    for _ in range(1000):
        stream = b"".join(rng.choices(tokens, k=20)) + b"\n"
        dropped = Counter()
        decoder = FrameDecoder(is_syslog, 20, lambda reason, n, c=dropped: c.update({reason: n}))
        offsets = sorted(rng.choices(range(len(stream)), k=rng.randrange(30)))
        spans = zip([0, *offsets], [*offsets, None], strict=True)
        lines = b"".join(decoder.feed(stream[start:end]) for start, end in spans)
        assert (lines, dropped["max_frame"]) == decode_frames_reference(stream, is_syslog, 20)


def test_connections_have_separate_origins(start_source, port):
    harness = start_source(type="socket", listen=f"tcp://{HOST}:{port}")
    with open_connection(port) as first, open_connection(port) as second:
        first.sendall(b"\xef\xbb\xbffirst\r\nhalf of caf\xc3")
        harness.wait_for_lines(1)
        second.sendall(b"bad \xff byte\n")
        harness.wait_for_lines(2)
        first.sendall(b"\xa9, with no LF")
    assert harness.wait_for_lines(3) == ["first", "bad \ufffd byte", "half of café, with no LF"]
    origins = [lines.origin for lines in harness.list_data(Lines)]
    assert origins[0] == origins[2] != origins[1]
    wait_for(lambda: {name for batch in harness.batches for name in batch.ended} == set(origins))


def test_restart_ends_open_origins(start_source, port):
    harness = start_source(type="socket", listen=port)
    with open_connection(port) as sender:
        sender.sendall(b"a,b\n")
        harness.wait_for_lines(1)
        position = harness.batches[-1].position
    harness.stop()
    restarted = start_source(position, type="socket", listen=port)
    assert wait_for(lambda: restarted.batches)[0].ended == [harness.list_data(Lines)[0].origin]


def test_metric_senders_share_one_origin(start_source, port):
    harness = start_source(type="socket", listen=port, format="graphite")
    for number in range(20):
        with open_connection(port) as sender:
            sender.sendall(b"a %d -1\n" % number)
    send_datagrams(port, b"b 1 -1\nb 2 -1")
    harness.wait_for_lines(22)
    assert len({lines.origin for lines in harness.list_data(Lines)}) == 1


def test_syslog_yields_one_line_per_message(start_source, port):
    harness = start_source(type="syslog", listen=port)
    send_datagrams(port, b"<1>two\nlines\n\0", b"")
    harness.wait_for_lines(1)
    with open_connection(port) as sender:
        sender.sendall(b"6 <2>a\nb<3>c\n<4>d\x002027 began\n99 <5>never finished")
    wait_for(lambda: harness.dropped == {"cut_short": 1})
    assert harness.lines == ["<1>two lines", "<2>a b", "<3>c", "<4>d", "2027 began"]


@pytest.mark.parametrize(
    ("source_type", "scheme", "socket_type"),
    [
        ("socket", "unix", socket.SOCK_STREAM),
        ("socket", "unixgram", socket.SOCK_DGRAM),
        ("syslog", "unix", socket.SOCK_DGRAM),
        ("syslog", "unixstream", socket.SOCK_STREAM),
    ],
)
def test_unix_socket_replaces_stale_file_and_is_removed(
    start_source, tmp_path, source_type, scheme, socket_type
):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX, socket_type) as stale:
        stale.bind(str(path))
    harness = start_source(type=source_type, listen=f"{scheme}://{path}")
    assert stat.S_IMODE(path.stat().st_mode) == 0o660
    with pytest.raises(InputError, match="already in use"):
        start_source(type=source_type, listen=f"{scheme}://{path}")
    with socket.socket(socket.AF_UNIX, socket_type) as sender:
        sender.connect(str(path))
        sender.send(b"hello\n")
    assert harness.wait_for_lines(1) == ["hello"]
    harness.stop()
    assert not path.exists()


def test_regular_file_at_socket_path_is_preserved(start_source, tmp_path):
    (tmp_path / "s").write_text("content")
    with pytest.raises(InputError, match="already in use"):
        start_source(type="socket", listen=f"unix://{tmp_path}/s")
    assert (tmp_path / "s").read_text() == "content"


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
def test_port_in_use_raises_clear_error(start_source, port, scheme):
    start_source(type="statsd", listen=f"{scheme}://{HOST}:{port}")
    with pytest.raises(InputError, match=f"listen on {port}: the address is already in use"):
        start_source(type="statsd", listen=port)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "statsd", "listen": "udp://0.0.0.0:8125"}, "`allow`"),
        ({"type": "syslog", "listen": [514, "[::]:514"]}, "`allow`"),
        ({"type": "http", "listen": "0.0.0.0:80", "allow": "10.0.0.1"}, "`token`"),
        ({"type": "otlp", "token": " "}, "empty"),
        ({"type": "http", "listen": "udp://127.0.0.1:80"}, "cannot listen on udp://"),
        ({"type": "http", "listen": "https://127.0.0.1:80"}, "needs `tls`"),
        ({"type": "socket", "listen": "tcp://127.0.0.1"}, "address and a port"),
        ({"type": "statsd", "allow": ["example"]}, "not an IP address"),
        ({"type": "statsd", "tls": {"cert": "c.pem"}}, "needs a TCP address"),
    ],
)
def test_unsafe_and_invalid_configs_are_rejected(section, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        make_source(**section)


@pytest.mark.parametrize("source_type", ["statsd", "syslog", "http", "otlp"])
def test_default_address_is_loopback(source_type):
    assert [address.endpoint[0] for address in make_source(type=source_type).options.listen] == [
        HOST
    ]


def test_only_allowed_peers_are_accepted(start_source, port):
    harness = start_source(type="socket", listen=port, allow=["127.0.0.2/31", "::1"])
    for peer in ("127.0.0.1", "127.0.0.3", "127.0.0.4"):
        send_datagrams(port, f"udp {peer}".encode(), local_host=peer)
        with open_connection(port, peer) as sender:
            sender.sendall(f"tcp {peer}\n".encode())
    wait_for(lambda: harness.dropped == {"not_allowed": 4})
    assert sorted(harness.wait_for_lines(2)) == ["tcp 127.0.0.3", "udp 127.0.0.3"]


def test_oversized_frame_drops_only_that_frame(start_source, port):
    harness = start_source(type="socket", listen=port, max_frame=100)
    send_datagrams(port, b"x" * 101, b"y" * 100)
    harness.wait_for_lines(1)
    with open_connection(port) as sender:
        sender.sendall(b"before\n" + b"x" * 3_000_000 + b"\nafter\n")
    assert harness.wait_for_lines(3) == ["y" * 100, "before", "after"]
    assert harness.dropped == {"max_frame": 2}


def test_connection_limits(start_source, port):
    harness = start_source(type="socket", listen=port, max_connections=1)
    with open_connection(port) as first, open_connection(port) as second:
        assert is_closed(second)
        first.sendall(b"still open\n")
        assert harness.wait_for_lines(1) == ["still open"]
    assert harness.dropped == {"max_connections": 1}
    harness.stop()

    harness = start_source(type="http", listen=port, max_idle="100ms")
    with open_connection(port) as idle:
        assert is_closed(idle)
    wait_for(lambda: harness.dropped == {"max_idle": 1})


def test_tls_with_client_certificates(start_source, port, tmp_path):
    files = make_certificate(tmp_path)
    harness = start_source(type="syslog", listen=port, tls={**files, "client_ca": files["cert"]})
    send_datagrams(port, b"<1>plain")
    context = ssl.create_default_context(cafile=files["cert"])
    with (
        contextlib.suppress(OSError),
        context.wrap_socket(open_connection(port), server_hostname=HOST) as sender,
    ):
        sender.sendall(b"<1>untrusted\n")
    context.load_cert_chain(files["cert"], files["key"])
    with context.wrap_socket(open_connection(port), server_hostname=HOST) as sender:
        sender.sendall(b"<1>trusted\n" * 20_000)
    assert set(harness.wait_for_lines(20_000)) == {"<1>trusted"}
    assert harness.dropped == {"tls_handshake": 1}


def test_missing_certificate_raises_clear_error(start_source, port):
    with pytest.raises(InputError, match=r"TLS file .*absent.pem: No such file"):
        start_source(type="socket", listen=port, tls={"cert": "absent.pem"})


def test_tcp_applies_back_pressure_while_daemon_is_busy(start_source, port):
    harness = start_source(type="syslog", listen=port, max_buffer="256KiB")
    harness.consuming.clear()
    line, sent = b"<1>" + b"x" * 996 + b"\n", 0
    with open_connection(port) as sender:
        sender.settimeout(0.3)
        with pytest.raises(TimeoutError):
            while sent < 200_000_000:
                sent += sender.send((line * 100)[sent % len(line) :])
        harness.consuming.set()
    harness.wait_for_lines(math.ceil(sent / len(line)))
    assert max(len(lines.data) for lines in harness.list_data(Lines)) <= 512 << 10
    assert not harness.dropped


def test_every_datagram_is_delivered_or_counted(start_source, port):
    harness = start_source(type="statsd", listen=f"udp://{HOST}:{port}", max_buffer=1)
    harness.consuming.clear()
    for _ in range(5):
        send_datagrams(port, *[b"x" * 1000] * 5000)
        time.sleep(0.26)
    harness.consuming.set()
    wait_for(lambda: len(harness.lines) + harness.dropped.total() == 25_000)
    assert "max_buffer" in harness.dropped


def test_unread_lines_are_logged_at_shutdown(start_source, port, caplog):
    harness = start_source(type="socket", listen=port)
    wait_for(lambda: harness.batches)
    harness.consuming.clear()
    send_datagrams(port, b"taken")
    harness.wait_for_lines(1)
    send_datagrams(port, *[b"left"] * 7)
    wait_for(lambda: harness.source.buffer.count_unread() == 7)
    harness.abort()
    assert "stopped with 7 lines or samples unread" in caplog.text


def test_close_delivers_data_already_sent(start_source, port):
    harness = start_source(type="socket", listen=port)
    with open_connection(port) as sender:
        sender.sendall(b"tcp\n" * 1000)
        send_datagrams(port, *[b"udp"] * 100)
        harness.stop()
    assert Counter(harness.lines) == {"tcp": 1000, "udp": 100}


def test_length_prefixed_packets_are_decoded_for_any_chunking():
    rng = random.Random(1)
    for _ in range(200):
        packets = [b"a:1|c\n" * rng.randrange(60) + b"b" * rng.randrange(1, 12) for _ in range(5)]
        frames = [packet + rng.choice([b"", b"\n"]) for packet in packets]
        stream = b"".join(len(frame).to_bytes(4, "little") + frame for frame in frames)
        dropped = Counter()
        decoder = FrameDecoder(False, 300, lambda reason, n, c=dropped: c.update({reason: n}), True)
        size = rng.randrange(1, 400)
        chunks = [stream[offset : offset + size] for offset in range(0, len(stream), size)]
        lines = b"".join(bytes(decoder.feed(chunk)) for chunk in chunks) + decoder.finish(True)
        expected = [
            p + b"\n" for p, frame in zip(packets, frames, strict=True) if len(frame) <= 300
        ]
        assert (lines, dropped.total()) == (b"".join(expected), 5 - len(expected))
