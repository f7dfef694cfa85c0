"""The console on loopback, in a Chromium that is signed in. Any error in the browser's console fails the test."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from eachturn import Client
from eachturn.console import User, create_app
from eachturn.console._serving import serving
from scenes import COMMAND_LINE

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 375, "height": 740}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def chromium():
    if not (path := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.fail("Chromium was not found. Install it, as with `apt-get install chromium`, or set CHROMIUM to it.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def server(stack):
    """`server.link` signs in, and `server.close()` takes the console down."""
    with ExitStack() as running:
        user, client = User("ana@example.com"), Client("shop-production")
        running.link = running.enter_context(serving(lambda hook: create_app(client, authorize=hook), user, port=0))
        yield running


@pytest.fixture
def errors():
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(chromium, server, errors):
    def note(line):
        # Chromium logs the status of a page that shows a form's errors.
        if line.type == "error" and "status of 422" not in line.text:
            errors.append(line.text)

    origin, _, token = server.link.partition("/?")
    with chromium.new_context(base_url=origin, viewport=WIDE, locale="en-GB", timezone_id="Asia/Tokyo") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", note)
        page.goto(f"/find?{token}")
        yield page


@pytest.fixture
def inspect(page):
    """Checks the page's words, folded or not, and that it never scrolls sideways.

    Axe checks it too, narrow and dark and then wide and light.
    """
    axe, folder = Axe(), os.environ.get("SCREENSHOTS")

    def inspected(name):
        page.wait_for_load_state()
        assert [line for line in page.locator("body").text_content().splitlines() if COMMAND_LINE.search(line)] == []
        for size, scheme in [(NARROW, "light"), (NARROW, "dark"), (WIDE, "dark"), (WIDE, "light")]:
            page.set_viewport_size(size)
            page.emulate_media(color_scheme=scheme)
            if folder:
                picture = Path(folder, f"{name}-{size['width']}-{scheme}.png")
                page.screenshot(path=picture, full_page=True, caret="initial")
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            if (size is WIDE) == (scheme == "light"):
                # An email's frame runs no script, and so cannot be asked.
                found = axe.run(page, options={"iframes": False, "resultTypes": ["violations"]}).response["violations"]
                assert [(one["id"], [node["html"] for node in one["nodes"]]) for one in found] == []

    return inspected
