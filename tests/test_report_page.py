"""index.html in a real browser. Set CHROMIUM if it is not on the PATH."""

import os
import shutil

import pytest
from harness import slow
from playwright.sync_api import sync_playwright
from samples import HOSTILE, SCHEMA_1, hostile, report, result, series

from pytest_memleak.__main__ import main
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
        if now:
            (tmp_path / "index.html").write_text(html.render(now, earlier), "utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("requestfailed", problems.append)
        page.goto((tmp_path / "index.html").as_uri())
        page.wait_for_selector(".scatterlayer .trace", state="attached")
        return page

    yield show
    assert not problems


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), slow("dark", 375)])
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


def test_a_history(show, tmp_path):
    runs = [[result(HOSTILE, rate=3.0 * (n > 2)), *[result("gone")] * (n < 2)] for n in range(5)]
    paths = series(tmp_path, runs)
    paths[0].write_text(paths[0].read_text().replace('"0000000"', '"<b>bold</b>"'))
    assert main(["history", *map(str, paths), f"--dir={tmp_path}"]) == 0
    page = show(None, viewport={"width": 375, "height": 800})
    page.wait_for_selector("#t0 .peak .scatterlayer .trace", state="attached")
    assert page.locator("td.id").all_text_contents() == [HOSTILE, "gone"]
    assert page.locator("#t0 .marks code").all_text_contents() == ["0000003"]
    assert [page.locator(f"#t0 .{f} .shapelayer path").count() for f in ("rate", "peak")] == [1, 0]
    assert page.locator("#t0 .rate .xtick").first.text_content() == "<b>bold</b>"
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert not page.locator("img").count()


def test_500_tests_stay_under_10_mb():
    test = files.read(SCHEMA_1).tests[0]
    assert len(html.render(report(*[test] * 500, result()), None).encode()) < 10**7
