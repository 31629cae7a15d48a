import asyncio
import contextlib
import sys

import pytest

from isolarm.api import InputError
from isolarm.cluster.broker import Broker
from isolarm.config.cluster import ClusterSettings
from isolarm.config.document import ConfigError
from isolarm.config.loading import load_config
from support.cluster import NatsServer
from support.daemon import find_free_port


@pytest.fixture
def write_config(tmp_path):
    def write_file(text):
        (tmp_path / "isolarm.yaml").write_text(text)
        return tmp_path / "isolarm.yaml"

    return write_file


@pytest.mark.parametrize(
    ("section", "expected_message"),
    [
        ("name: a", "servers: is required"),
        ("servers: []", "at least 1"),
        ("servers: 'http://127.0.0.1:4222'", "such as nats://"),
        ("servers: '127.0.0.1:99999'", "such as nats://"),
        ("servers: 'nats://me:hunter2@127.0.0.1'", "not in the address"),
        ("servers: localhost, name: a.b", "letters, digits and hyphens"),
        ("servers: localhost, partitions: 0", "partitions"),
        ("servers: localhost, partition: 4", "partitions"),
        ("servers: localhost, password: hunter2", "both user and password"),
        ("servers: localhost, user: me, password: hunter2, token: hunter2", "only one of"),
        ("servers: localhost, credentials_file: none.creds", "none.creds: No such file"),
        ("servers: localhost, credentials_file: isolarm.yaml", "does not hold a user's JWT"),
        ("servers: localhost, tls: {ca_file: none.pem}", "none.pem: No such file"),
        ("servers: localhost, tls: {cert_file: isolarm.yaml}", "isolarm.yaml"),
        ("servers: localhost, tls: {key_file: key.pem}", "needs a cert_file"),
    ],
)
def test_invalid_section_is_rejected_without_quoting_secrets(
    write_config, section, expected_message
):
    with pytest.raises(ConfigError) as raised:
        load_config(write_config(f"cluster: {{{section}}}"))
    assert expected_message in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_missing_extra_error_gives_install_command(write_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "nats", None)
    with pytest.raises(ConfigError, match=r"pip install 'isolarm\[cluster\]'"):
        load_config(write_config("cluster: {servers: localhost}"))


def test_worker_requires_cluster_section(write_config, cli):
    assert (
        "has no cluster section" in cli("worker", "-c", write_config("web: false"), code=2).stderr
    )


def test_command_reports_unreachable_servers(write_config, cli):
    address = f"127.0.0.1:{find_free_port()}"
    stderr = cli(
        "incidents", "-c", write_config(f"cluster: {{servers: '{address}'}}"), code=1
    ).stderr
    assert f"cannot reach the cluster's servers (nats://{address})" in stderr


def create_streams(server, **section):
    async def connect_and_create():
        async with contextlib.aclosing(Broker(settings)) as broker:
            await broker.connect("test")
            await broker.create_streams()

    settings = ClusterSettings.model_validate({"servers": server.address} | section)
    asyncio.run(asyncio.wait_for(connect_and_create(), 60))


def test_worker_rejects_incompatible_servers(tmp_path):
    with NatsServer(tmp_path / "server") as server:
        with pytest.raises(InputError, match="a single server cannot keep 3 replicas"):
            create_streams(server, replicas=3)
        create_streams(server, partitions=4)
        with pytest.raises(InputError, match="is 5, but the cluster isolarm was made with 4"):
            create_streams(server, partitions=5)
        create_streams(server, partitions=5, name="other")
