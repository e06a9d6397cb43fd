"""Takes the docs' picture of the report, with one graph's chart open.

    python -m benchmarks.report.screenshot CACHE docs/report.png [--graph NAME] [--dark]

Needs the `test` extra, and Chromium on PATH.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from fe_tuner import Error
from fe_tuner.cache import open_store
from fe_tuner.report.data import collect
from fe_tuner.report.page import write_page

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def photograph(report: Path, picture: Path, graph: str | None, dark: bool) -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("error: no chromium on PATH")
    with sync_playwright() as playwright:
        # Chromium's sandbox cannot start as root.
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0)
        page = browser.new_page(viewport={"width": 1300, "height": 1120}, color_scheme="dark" if dark else "light")
        page.goto(report.as_uri())
        names = page.get_by_role("button", name=graph, exact=True) if graph else page.locator("button.name")
        if not names.count():
            sys.exit(f"error: the table's first page has no graph called {graph!r}")
        names.first.dispatch_event("click")  # a real click would leave the row highlighted
        page.locator(".chart").scroll_into_view_if_needed()
        page.screenshot(path=picture)
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", help="a cache folder or a bundle")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--graph", help="the graph to open; by default the one with the largest speed-up")
    parser.add_argument("--dark", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        try:
            write_page(report, collect(open_store(arguments.cache)))
        except Error as error:
            sys.exit(f"error: {error}")
        photograph(report, arguments.picture, arguments.graph, arguments.dark)
    print(f"Wrote {arguments.picture}")


if __name__ == "__main__":
    main()
