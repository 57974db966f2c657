"""index.html in a real browser. Set CHROMIUM if it is not on the PATH."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from samples import HOSTILE, SCHEMA_1, hostile, report, result

from pytest_memleak.report import files, html

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    problems = []

    def show(now, earlier=None, **options):
        (tmp_path / "index.html").write_text(html.render(now, earlier), "utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("requestfailed", problems.append)
        page.goto((tmp_path / "index.html").as_uri())
        page.wait_for_selector(".main .scatterlayer .trace")
        return page

    yield show
    assert not problems


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_a_real_report(show, scheme, width):
    stored = files.read(SCHEMA_1)
    page = show(stored, stored, color_scheme=scheme, viewport={"width": width, "height": 800})
    legend = page.locator("figure.main").first.locator(".legendtext").all_text_contents()
    assert set(legend) == {"measured", "baseline", "budget", "fit", "99% interval"}
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (scheme == "light")
    assert not page.locator("#t4 .plot").count()
    page.click("a[href='#t4']")
    page.wait_for_selector("#t4 .scatterlayer .trace", state="attached")


def test_users_text_stays_text(show):
    page = show(report(hostile()))
    assert page.locator("td.id").text_content() == HOSTILE
    assert not page.locator("img").count()


def test_500_tests_stay_under_10_mb():
    test = files.read(SCHEMA_1).tests[0]
    assert len(html.render(report(*[test] * 500, result()), None).encode()) < 10**7
