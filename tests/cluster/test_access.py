"""Credentials and TLS, against real servers."""

import asyncio
import base64
import contextlib
import json
import secrets
import time

import nkeys
import pytest

from isolarm.cluster.broker import Broker
from isolarm.cluster.client import ApiRequest, UnreachableError, send_request
from isolarm.config.cluster import ClusterSettings
from support.cluster import Cluster, NatsServer
from support.daemon import wait_for
from support.fleet import HIGH, Fleet
from support.network import make_certificate

PASSWORD = "correct-horse-battery"


def make_settings(server, **section):
    section = {"servers": server.address} | section
    return ClusterSettings.model_validate(section, context={"directory": server.directory})


def can_connect(server, **section):
    async def connect_broker():
        async with contextlib.aclosing(Broker(make_settings(server, **section))) as broker:
            await broker.connect("test", retry_forever=False)
            return broker.client.is_connected

    return asyncio.run(connect_broker())


def get_connection_error(server, **section):
    """Return the error message that a command gets."""
    with pytest.raises(UnreachableError, match="cannot reach the cluster's servers") as raised:
        asyncio.run(
            send_request(make_settings(server, **section), ApiRequest("GET", "/api/status", None))
        )
    return str(raised.value)


@pytest.fixture
def secured_server(tmp_path):
    """A server that requires a password and a client certificate, and matching credentials."""
    certificate = make_certificate(tmp_path)
    tls = {
        "ca_file": certificate["cert"],
        "cert_file": certificate["cert"],
        "key_file": certificate["key"],
    }
    login = {"user": "isolarm", "password": PASSWORD}
    server = NatsServer(tmp_path / "server", tls=tls | {"verify": True}, authorization=login)
    return server, login | {"tls": tls}


def test_alert_is_delivered_over_tls_with_password(tmp_path, secured_server, receiver):
    server, credentials = secured_server
    with Cluster(
        tmp_path, [server], {"sinks": receiver.sinks}, partitions=1, **credentials
    ) as cluster:
        fleet = Fleet(tmp_path, 1)
        fleet.source["lateness"] = 0
        fleet.write(HIGH, 3)
        worker, agent = cluster.add_worker(), cluster.add_agent("edge", {"app": fleet.source})
        wait_for(lambda: receiver.get_statuses() == ["firing"])
        assert all(
            "tls_version" in connection
            for connection in server.get_monitoring_page("connz")["connections"]
        )
        worker.stop()
        agent.stop()
    assert PASSWORD not in worker.log + agent.log


def test_connection_error_names_its_cause(secured_server):
    server, credentials = secured_server
    with server:
        assert can_connect(server, **credentials)
        assert "Authorization Violation" in get_connection_error(
            server, **credentials | {"password": "wrong"}
        )
        assert "certificate verify failed" in get_connection_error(
            server, **credentials | {"tls": None}
        )
        no_certificate = {"tls": {"ca_file": credentials["tls"]["ca_file"]}}
        assert get_connection_error(
            server, **credentials | no_certificate
        )  # the TLS alert races the disconnect


def test_token_is_not_sent_in_plaintext_when_tls_is_required(tmp_path):
    with NatsServer(tmp_path / "server", authorization={"token": PASSWORD}) as server:
        assert can_connect(server, token=PASSWORD)
        assert "Authorization Violation" in get_connection_error(server)
        for tls_options in ({"tls": {}}, {"servers": f"tls://{server.address}"}):
            assert "secure connection not available" in get_connection_error(
                server, token=PASSWORD, **tls_options
            )


def create_key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), prefix))


def sign_jwt(issuer, subject, **claims):
    def encode_base64(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    body |= {"iat": int(time.time()), "nats": {"version": 2} | claims}
    parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    text = b".".join(encode_base64(json.dumps(part).encode()) for part in parts)
    return (text + b"." + encode_base64(issuer.sign(text))).decode()


def test_credentials_file_authenticates(tmp_path):
    operator, account, user = map(
        create_key, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    account_jwt = sign_jwt(operator, account, type="account", limits=unlimited | {"conn": -1})
    path = tmp_path / "user.creds"
    path.write_text(
        f"-----BEGIN NATS USER JWT-----\n{sign_jwt(account, user, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    with NatsServer(
        tmp_path / "server",
        jetstream=False,
        operator=sign_jwt(operator, operator, type="operator"),
        resolver="MEMORY",
        resolver_preload={account.public_key.decode(): account_jwt},
    ) as server:
        assert can_connect(server, credentials_file=path)
        assert "Authorization Violation" in get_connection_error(server)
