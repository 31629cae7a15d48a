"""Authentication and request checks. Every request here goes to a daemon that the test started."""

import json
import socket
import stat
from urllib.parse import urljoin

import pytest

from isolarm.web.token import LIFETIMES, Token
from support.page import WebClient

PAGE_PATHS = ["/", "/incidents", "/streams", "/silences", "/incidents/0123456789ab", "/nowhere"]
API_PATHS = ["/api/status", "/api/incidents", "/api/streams", "/api/silences", "/api/deliveries"]
SILENCE = {"source": "fleet", "duration": "1h"}


def sign_in(site, key, **form):
    return site.request("/signin", "POST", form={"key": key, **form}, token=False)


def get_cookie(response):
    return response.getheader("Set-Cookie").partition(";")[0]


@pytest.mark.parametrize("path", PAGE_PATHS + API_PATHS)
def test_reads_require_token(site, path):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
        response = site.request(path, token=False, **headers)
        assert response.status == 401
        assert "isolarm link" in response.text
        assert "checkout" not in response.text
    assert site.request(f"{path}?token={site.token}", token=False).status == 401


def test_writes_require_token(site):
    incident_id = site.find_incident_id("checkout")
    for method, path, body in [
        ("POST", "/api/silences", SILENCE),
        ("PUT", f"/api/incidents/{incident_id}/verdict", {"verdict": "false"}),
    ]:
        assert site.request(path, method, body, token=False).status == 401
    assert site.request("/silences", "POST", form=SILENCE, token=False).status == 401
    assert site.get_json("/api/silences") == site.list_incidents("show=judged") == []


def test_health_and_metrics_are_public_and_contain_no_data(site):
    assert site.request("/healthz", token=False).text == "ok\n"
    metrics = site.request("/metrics", token=False)
    assert metrics.status == 200
    assert not any(text in metrics.text for text in ("web-", "payment", "latency", site.token))


def test_get_requests_have_no_side_effects(site):
    incident_id = site.find_incident_id("checkout")
    for path in (
        f"/incidents/{incident_id}/verdict",
        f"/api/incidents/{incident_id}/verdict",
        "/signout",
    ):
        assert site.request(f"{path}?verdict=false").status == 405
    assert site.request("/silences?source=fleet&duration=1h").status == 200
    assert site.get_json("/api/silences") == site.list_incidents("show=judged") == []


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("[::1]:9717", 200),
        ("ops.example.test", 200),
        ("Monitor.Test:9717", 200),
        ("other.test", 403),
        ("localhost.other.test", 403),
        ("127.0.0.1.other.test", 403),
        ("[", 403),
    ],
)
def test_host_header_is_validated(site, host, status):
    assert site.request("/api/status", Host=host).status == status
    assert site.request("/", Host=host).status == status


def test_origin_header_is_validated(site):
    cookie = get_cookie(sign_in(site, site.token))

    def send_post(**headers):
        return site.request(
            "/silences/none/end", "POST", token=False, Cookie=cookie, **headers
        ).status

    for origin in ("http://other.test", "null", "http://127.0.0.1:1", "http://ops.example.test"):
        assert send_post(Origin=origin) == 403
    assert send_post() == 403
    assert send_post(Origin=site.url) == send_post(Origin="https://ops.example.test") == 400


def test_sign_in_redirects_to_requested_page(site):
    next_path = f"incidents/{site.find_incident_id('checkout')}"
    assert f'name="next" value="{next_path}"' in site.request(f"/{next_path}", token=False).text
    for key in (site.token, site.link, f" {site.link}\n"):
        response = sign_in(site, key, next=next_path)
        assert (response.status, response.getheader("Location")) == (303, f"./{next_path}")
        assert site.request(f"/{next_path}", token=False, Cookie=get_cookie(response)).status == 200
    cookie = response.getheader("Set-Cookie")
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie
    assert sign_in(site, "wrong").status == sign_in(site, "").status == 401


@pytest.mark.parametrize(
    "next_path", ["//other.test", "https://other.test", "\\other.test", "a\r\nB: c"]
)
def test_sign_in_does_not_redirect_to_other_sites(site, next_path):
    location = sign_in(site, site.token, next=next_path).getheader("Location")
    assert urljoin(f"{site.url}/signin", location).startswith(f"{site.url}/")


def test_token_is_not_in_links_cookies_pages_or_log(site):
    links = site.daemon.run_cli("link").stdout
    assert links.startswith("https://ops.example.test/isolarm/#key=")
    cookie = sign_in(site, site.link).getheader("Set-Cookie")
    assert site.token not in links + cookie + site.request("/").text + site.daemon.log
    assert site.request("/api/link").status == 404
    assert stat.S_IMODE((site.daemon.directory / "state/token").stat().st_mode) == 0o600


def test_ticket_expires_and_is_bound_to_its_purpose(tmp_path):
    token = Token(tmp_path)
    link = token.create_ticket("link", 1000)
    assert token.verify_ticket(link, "link", 1001)
    assert not token.verify_ticket(link, "link", 1000 + LIFETIMES["link"])
    assert not token.verify_ticket(link, "session", 1001)
    assert not token.verify_ticket("f" + link, "link", 1001)
    assert not token.matches(link)


def test_token_persists_across_restart_until_renewed(daemon):
    instance = daemon({"web": {"listen": 0}})
    first = WebClient(instance)
    cookie = get_cookie(sign_in(first, first.link))
    instance.stop()
    second = WebClient(instance.start())
    assert second.token == first.token
    assert "Waiting for data" in second.request("/", token=False, Cookie=cookie).text
    renewed = instance.run_cli("link", "--renew", "--token").stdout.strip()
    assert (
        second.request("/").status == second.request("/", token=False, Cookie=cookie).status == 401
    )
    assert second.request("/", Authorization=f"Bearer {renewed}").status == 200


def test_port_in_use_is_reported(daemon):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        stderr = daemon({"web": {"listen": port}}, start=False).run_cli("run", code=1).stderr
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in stderr


def test_commands_work_with_web_disabled(daemon):
    instance = daemon({"web": False})
    assert json.loads(instance.run_cli("status", "--json").stdout)["sources"] == []
    assert "web: false" in instance.run_cli("link", code=1).stderr
    assert not (instance.directory / "state/token").exists()
