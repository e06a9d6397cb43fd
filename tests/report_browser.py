"""Opens the report in a real browser. Test files load it as a plugin, for its fixtures."""

import os
import shutil

import pytest
from entries import cli, stored


@pytest.fixture(scope="module")
def chromium():
    pytest.importorskip("playwright")
    return shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")


@pytest.fixture
def show(chromium, cache, tmp_path):
    """Adds entries to the cache, and opens its report. Any error in the page, or any other request, fails the test."""
    from playwright.sync_api import sync_playwright

    path, requests, errors = tmp_path / "report.html", [], []
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

    def opened(*entries, flags=()):
        stored(cache, *entries)
        cli("report", path, *flags)
        page.goto(path.as_uri())
        return page

    with sync_playwright() as playwright:
        # Chromium's sandbox cannot start as root.
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, chromium_sandbox=os.geteuid() != 0)
        page = browser.new_page(offline=True, has_touch=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        yield opened
        browser.close()
    assert errors == []
    assert set(requests) == {path.as_uri()}
