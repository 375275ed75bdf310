"""Headless Chromium, which reaches for nothing by itself."""

from contextlib import contextmanager
from functools import partial

import pytest
from playwright.sync_api import sync_playwright

from scripts.fetch import program

PATIENCE_MS = 60_000
MARKUP = "</script><img src=x onerror=alert(1)><!-- &amp; $data {a}/b?c#d%2F é"
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    path = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A page, with the URLs that it asked for and the errors that it raised or logged."""

    def __init__(self, browser, width=1280, height=800, **options):
        viewport = {"width": width, "height": height}
        self.page = browser.new_page(
            viewport=viewport, locale="en-US", timezone_id="UTC", **options
        )
        self.page.set_default_timeout(PATIENCE_MS)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", self._log)

    def text(self, selector):
        return self.page.locator(selector).first.text_content()

    def wait_for(self, selector, text=None):
        self.page.locator(selector, has_text=text).first.wait_for()

    def _log(self, message):
        if message.type == "error":
            self.errors.append(message.text)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright is open, `asyncio.run` fails in this thread."""
    with chromium() as instance:
        yield instance


@pytest.fixture
def new_tab(browser):
    yield partial(Tab, browser)
    for context in browser.contexts:
        context.close()
