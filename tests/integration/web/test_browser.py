"""The page in Chromium. A script error or a Content-Security-Policy violation fails a test."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from support.daemon import TIMEOUT_SECONDS
from support.engine import make_spike_table
from support.page import WebClient
from support.programs import require_program

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MIN_CONTRAST_SCRIPT = """() => {
  const context = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const getLuminance = (layers) => {
    for (const color of layers) { context.fillStyle = color; context.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const getBackgrounds = (e) =>
    e ? [...getBackgrounds(e.parentElement), getComputedStyle(e).backgroundColor] : [];
  const texts = [...document.querySelectorAll("body *")].filter((e) => e.checkVisibility()
    && [...e.childNodes].some((node) => node.nodeType === 3 && node.data.trim()));
  return Math.min(...texts.map((e) => {
    const foreground = getComputedStyle(e)[e instanceof SVGTextElement ? "fill" : "color"];
    const ratio = getLuminance([foreground]) / getLuminance(getBackgrounds(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""
OVERFLOW_SCRIPT = "document.documentElement.scrollWidth - innerWidth"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS / 5)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require_program("chromium"),
            args=CHROMIUM_ARGUMENTS,
            chromium_sandbox=os.geteuid() != 0,
        )


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.requested_urls = []
        page.on("request", lambda request: page.requested_urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda log: "Security Policy" in log.text and errors.append(log.text))
        yield page
    assert errors == []


def sign_in(page, site):
    page.goto(site.link)
    expect(page.get_by_role("navigation", name="Views")).to_be_visible()


def move_focus_to(page, locator):
    for _ in range(40):
        page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"the keyboard does not reach {locator}")


def test_link_signs_in_without_leaking_ticket(page, site):
    sign_in(page, site)
    assert page.url == f"{site.url}/"
    expect(page.get_by_role("heading", level=1)).to_have_text("2 open incidents")
    assert all(url.startswith(site.url) and "key=" not in url for url in page.requested_urls)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_alert_link_opens_incident_without_javascript(browser, site):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{site.url}/incidents/{site.find_incident_id('web-3')}")
        page.locator("#key").fill(site.link)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_contain_text("latency_ms is")
        expect(page.get_by_role("img", name="latency_ms over time")).to_be_visible()
        expect(page.get_by_role("img", name="path lengths")).to_be_visible()
        expect(page.get_by_role("row", name="iforest")).to_be_visible()


def test_page_works_behind_proxy_path_prefix(page, site):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/ops/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = site.request(self.path[4:], self.command, body, token=False, **self.headers)
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.text.encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{proxy.server_port}/ops"
        page.goto(site.link.replace(site.url, base))
        page.get_by_role("link", name="payment failed").click()
        page.get_by_role("button", name="False alarm").click()
        expect(page.get_by_role("heading", name="Marked false")).to_be_visible()
        page.get_by_role("button", name="Undo").click()
        page.get_by_role("button", name="Real").wait_for()
        page.get_by_role("link", name="Streams").click()
        expect(page).to_have_url(f"{base}/streams")
        proxy.shutdown()


def test_views_fit_viewport_have_contrast_and_escape_markup(page, site):
    sign_in(page, site)
    incidents = [
        f"incidents/{site.find_incident_id(query)}" for query in ("web-1", "web-3", "checkout")
    ]
    for path in ["", "incidents", "streams?q=<i>", "silences", "nowhere", *incidents]:
        page.goto(f"{site.url}/{path}")
        assert page.locator("main :is(script, img, i)").count() == 0
        for width, scheme in [(320, "dark"), (700, "light"), (1280, "dark")]:
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(OVERFLOW_SCRIPT) <= 0, (path, width)
            assert page.evaluate(MIN_CONTRAST_SCRIPT) >= 4.5, (path, scheme)
    expect(page.locator("samp").first).to_contain_text("<img src=x> {{ 7 * 7 }}")


def test_search_feedback_and_silence_work_by_keyboard(page, site):
    sign_in(page, site)
    move_focus_to(page, page.get_by_role("link", name="Incidents"))
    page.keyboard.press("Enter")
    page.wait_for_url("**/incidents")
    page.keyboard.type("/web-3\n")
    page.wait_for_url("**/incidents?q=web-3")
    move_focus_to(page, page.get_by_role("link", name="latency_ms is"))
    page.keyboard.press("Enter")

    move_focus_to(page, page.get_by_label("A note on what it was"))
    page.keyboard.type("<b>disk</b> full\n")
    expect(page.get_by_role("heading", name="Marked real")).to_be_visible()
    expect(page.locator("#feedback q")).to_have_text("<b>disk</b> full")
    move_focus_to(page, page.get_by_role("button", name="Undo"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="False alarm")).to_be_visible()

    move_focus_to(page, page.get_by_role("button", name="Silence", exact=True))
    page.keyboard.press("Enter")
    expect(page.get_by_text("Alerts are held back: silence")).to_be_visible()
    assert site.get_json("/api/status")["open"]["held"] == 1
    page.goto(f"{site.url}/silences")
    move_focus_to(page, page.get_by_role("button", name="End now"))
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing is silenced.")).to_be_visible()


def test_silence_form_keeps_input_after_error(page, site):
    sign_in(page, site)
    page.goto(f"{site.url}/silences")
    page.get_by_label("Labels").fill("web-1")
    page.get_by_label("Why").fill("deploy")
    page.get_by_role("button", name="Silence").click()
    expect(page.get_by_role("alert")).to_contain_text("name=value")
    page.get_by_label("Labels").fill("host=web-1")
    page.get_by_role("button", name="Silence").click()
    expect(page.locator(".silence")).to_contain_text(["deploy"])
    page.get_by_role("button", name="End now").click()
    expect(page.get_by_text("Nothing is silenced.")).to_be_visible()


def test_page_refreshes_and_reports_lost_connection(page, daemon):
    site = WebClient(daemon({"web": {"listen": 0}}))
    page.clock.install()
    sign_in(page, site)
    page.get_by_role("heading", name="Sinks").wait_for()
    site.request(
        "/api/silences", "POST", {"all": True, "duration": "1h", "comment": "moving racks"}
    )
    page.clock.run_for(10_000)
    expect(page.get_by_text("moving racks")).to_be_visible()
    site.daemon.stop()
    page.clock.run_for(10_000)
    expect(page.get_by_role("alert")).to_contain_text("isolarm is not answering")


def test_replay_report_is_self_contained(page, cli, tmp_path):
    table, report = tmp_path / "app.csv", tmp_path / "out.html"
    table.write_text("".join(make_spike_table()).replace("latency_ms", "<i>latency_ms"))
    cli("replay", table, "--report", report)
    page.set_viewport_size({"width": 320, "height": 800})
    page.goto(report.as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text("2 incidents")
    page.get_by_role("link", name="<i>latency_ms is").last.click()
    expect(page.locator(":target").get_by_role("img", name="over time").first).to_be_in_viewport()
    assert page.requested_urls == [report.as_uri()]
    assert page.locator("script, form, i").count() == page.evaluate(OVERFLOW_SCRIPT) == 0
