"""The status page, in Chromium."""

import math
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from sidecar.pages import render_report
from sidecar.records import Coverage, Finding, LayerReport, ModelInfo, Report
from tests.programs import find, wait_for
from tests.reports import failing_report, healthy_report

QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        yield playwright.chromium.launch(executable_path=find("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """Fails the test on any script error, dialog, blocked content or request that leaves this machine."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or problems.append(sent.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def site():
    """Serves the live page of `site.report`, or an error while that is None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.report is None:
                return self.send_error(503)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(render_report(server.report, live=True).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def names(page):
    return page.locator("#layers tbody tr:visible code").all_inner_texts()


def test_a_failing_model_shows_its_verdict_and_its_culprit(page):
    page.set_content(render_report(failing_report()))
    assert page.title() == "ranker: critical"
    assert page.inner_text("h1") == "blocks.1.act is saturated."
    assert "blocks.1.fc" in page.inner_text(".facts")
    assert page.inner_text("tr:has(.origin) code") == "blocks.1.fc"
    assert page.inner_text("td.critical").split() == ["73%", "was", "4%"]

    chart = page.locator("figure", has_text="Standard deviation")
    chart.scroll_into_view_if_needed()
    line, dot = (chart.locator(part).bounding_box() for part in (".culprit-line", ".mark.warning"))
    assert line["x"] == pytest.approx(dot["x"] + dot["width"] / 2, abs=2)
    page.mouse.move(line["x"], line["y"] + line["height"] / 2)
    assert page.inner_text("#tip").splitlines() == ["blocks.1.fc", "3.8", "baseline 0.475", "band 0.333 to 0.618"]


def test_the_input_that_moved_is_marked(page):
    report = replace(failing_report(), culprit="input")
    report.inputs.append(replace(report.inputs[0], name="pixels", deviation={"std": 900.0}))
    page.set_content(render_report(report))
    assert page.inner_text("tr:has(.origin) code") == "pixels"
    assert "the input" in page.inner_text(".facts")


def test_what_was_not_seen_is_never_shown_as_healthy(page):
    page.set_content(render_report(Report("unknown", 0)))
    assert page.inner_text("h1") == "There is too little to judge."
    assert "healthy" not in page.inner_text("body").lower()

    report = healthy_report()
    report.layers[0] = LayerReport("expert", "Linear")
    report.layers[1].judged = False
    report.coverage = Coverage(6, ("40 layers are left out.",))
    report.muted = [Finding("scale", "critical", "blocks.2.fc", "It doubled.")]
    page.set_content(render_report(report))
    assert page.locator("#layers .pill").all_inner_texts() == ["not observed", "not compared"]
    for words in ("4 of 6 watched layers", "40 layers are left out.", "the policy mutes", "It doubled."):
        assert words in page.inner_text("main")


def test_values_that_overflowed_are_left_blank(page):
    report = failing_report()
    report.layers[4] = replace(report.layers[4], std=math.inf, mean=math.nan, max=1e308, deviation={"std": math.inf})
    page.set_content(render_report(report))
    assert not {"nan", "inf", "none"} & set(page.inner_text("main").lower().split())


@pytest.mark.parametrize("name", ["<script>", "</script><script>alert(1)</script>", "'\"><img src=x onerror=alert(1)>"])
def test_names_stay_text(page, name):
    report = failing_report()
    report.layers[2].name = report.layers[2].kind = report.culprit = report.policy_error = name
    report.incident = report.findings[0] = replace(report.incident, layer=name, message=name)
    report.model, report.coverage, report.unjudged = ModelInfo(name, name), Coverage(6, (name,)), [name]
    report.history[-1]["layer"] = name
    page.set_content(render_report(report))
    assert page.locator("script, img").count() == 1
    assert page.title() == f"{name}: critical"
    assert page.inner_text("h1 code") == page.inner_text("tr:has(.origin) code") == name
    line = page.locator(".culprit-line").first.bounding_box()
    page.mouse.move(line["x"], line["y"] + line["height"] / 2)
    assert page.inner_text("#tip :first-child") == name


def test_the_table_sorts_and_filters(page):
    page.set_content(render_report(failing_report()))
    in_order = names(page)
    page.get_by_role("button", name="Distance").click()
    assert names(page)[:2] == ["blocks.1.fc", "blocks.1.act"]
    page.get_by_role("button", name="#").click()
    assert names(page) == in_order
    page.fill("#filter", "tanh")
    assert names(page) == ["blocks.0.act", "blocks.1.act", "blocks.2.act"]


@pytest.mark.parametrize("layers", [5, 500])
def test_it_fits_a_phone_and_a_desk_in_light_and_dark(page, layers):
    report = failing_report(layers)
    report.layers[2].name = report.culprit = "encoder.layers.0.attention.output.dense." * 4
    page.set_content(render_report(report))
    assert page.locator("#layers tbody tr").count() == layers + 2
    colours = set()
    for width, scheme in ((360, "dark"), (1400, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("h1").bounding_box()["y"] < 200
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_a_deep_model_leads_to_its_culprit(page):
    report = failing_report(500)
    report.culprit = "blocks.200.fc"
    report.findings = [replace(report.incident, layer="blocks.200.act")]
    page.set_content(render_report(report))
    table, row = (page.locator(part).bounding_box() for part in (".scroll", "tr:has(.origin)"))
    assert table["y"] < row["y"] < table["y"] + table["height"]

    near = page.locator("figure", has_text="Around the culprit")
    assert near.locator(".names span").all_inner_texts()[9:12] == ["blocks.199.act", "blocks.200.fc", "blocks.200.act"]
    near.locator(".plot").click()
    expect(page.locator("tr:has(.origin)")).to_be_in_viewport()


def test_a_live_page_follows_the_server_and_says_when_it_cannot(page, site):
    def after_a_refresh(selector, text):
        wait_for(lambda: page.clock.fast_forward(5000) or text in page.inner_text(selector), text)

    site.report = healthy_report()
    page.clock.install()
    page.goto(f"http://127.0.0.1:{site.server_port}/")
    assert page.inner_text("h1") == "The model is healthy."
    page.fill("#filter", "blocks.1")

    site.report = failing_report()
    after_a_refresh("h1", "is saturated")
    assert names(page) == ["blocks.1.fc", "blocks.1.act"]
    expect(page.locator("#filter")).to_be_focused()

    site.report = None
    after_a_refresh("body", "The server does not answer")
    site.report = healthy_report()
    after_a_refresh("h1", "healthy")
    expect(page.locator("#stale")).to_be_hidden()
