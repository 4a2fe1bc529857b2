"""The JSON and the HTML page."""

import json
import shutil

import pytest
from faults import FAULTS

from isolayer.layers import MaskedDense

NAME = "<script>document.title = 'taken'</script>"


@pytest.fixture(scope="module")
def report(checked):
    fault = FAULTS["torch: a leak far below the tolerance"]
    spec = type(NAME, (MaskedDense,), {})(4, 6, fault.spec.mask)
    return checked(spec, ["torch"], maker=fault.maker, checks=["values", "sparsity", "kernels"])


def test_json(report):
    [layer] = json.loads(report.to_json())["layers"]
    assert (layer["name"], layer["ok"]) == (NAME, False)
    assert [r["status"] for r in layer["results"]] == ["passed", "failed", "passed"]
    [failure] = layer["failures"]
    assert (failure["check"], failure["field"]) == ("sparsity", "weight")
    assert failure["got"]["values"] == report.failures[0].got.tolist()
    assert failure["case"]["arguments"]["x"]["shape"] == [1, 4]


def test_a_name_stays_text_in_the_page(report):
    assert "<script" not in report.to_html()
    assert "&lt;script&gt;" in report.to_html()


@pytest.mark.browser
def test_the_page_in_a_browser(report, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    file, requests, errors = tmp_path / "report.html", [], []
    file.write_text(report.to_html(), "utf-8")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(file.as_uri())
        assert page.title() == f"Conformance: {NAME}"
        expect(page.locator(".matrix td")).to_have_text(["ok (24)", "FAILED", "ok (3)"])
        page.locator(".matrix a").click()
        expect(page.locator(":target")).to_contain_text("sparsity on torch, weight")
        expect(page.locator(".script")).to_be_hidden()
        page.get_by_text("A script that reproduces it").click()
        assert page.locator(".script").inner_text() == report.failures[0].script
        limit = page.locator("line.limit").first.bounding_box()["x"]
        dots = [dot.bounding_box()["x"] for dot in page.locator(".errors circle").all()]
        assert len(dots) == 24 + 3  # of values and of kernels
        assert max(dots) < limit
        assert page.locator("figure path.kind-2").bounding_box()["width"] > 5
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (requests, errors) == ([file.as_uri()], [])
