"""The diagnosis page, in Chromium."""

from collections import OrderedDict

from playwright.sync_api import sync_playwright
from torch import nn

import sidecar
from sidecar.diagnosis.page import render_diagnosis
from tests.diagnosis.models import classifier, scaled, tokens, transformer
from tests.models import normal_rows
from tests.programs import find

NAME = "<script>alert(1)</script>"


def test_the_page_shows_the_diagnosis_and_loads_nothing():
    broken = nn.Sequential(OrderedDict({NAME: scaled(transformer(blocks=3), "blocks.1.up.weight", 8)}))
    found = sidecar.diagnose(broken, tokens(16), name=NAME)
    unjudged = sidecar.diagnose(classifier(), normal_rows(2, 16))
    problems = []
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
        page = playwright.chromium.launch(executable_path=find("chromium"), args=flags).new_page()
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda problem: problems.append(problem))

        page.set_content(render_diagnosis(found))
        assert page.inner_text("h1") == f"{NAME}.blocks.1.up has weights of an outlying size."
        charts = set(page.locator("figure h3").all_inner_texts())
        assert {"Variance gain", "Gradient", "Residual stream", "Attention entropy", "int8 error", "Jacobian"} <= charts
        assert page.locator("#layers tbody tr").count() == len(found.layers)
        assert "batchnorm_mismatch" in page.inner_text("#skipped")
        page.fill("#filter", "weight gain")
        assert page.locator("#layers tbody tr:visible code").all_inner_texts() == [f"{NAME}.blocks.1.up"]

        page.set_content(render_diagnosis(unjudged))
        assert page.inner_text("h1") == "There is too little to judge."
    assert problems == []
