"""Real Chromium, signed in to the shared stack's dashboard."""

import os
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=60_000)


def launch(playwright):
    """With none on PATH, it is the one that `playwright install chromium` fetches."""
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    return playwright.chromium.launch(executable_path=found, args=_QUIET)


# Playwright holds the thread's event loop while it runs, so it ends before any file with async tests begins.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def stranger(browser, stack):
    """A page that is not signed in. A script error, a dialog or a breach of the policy fails the test."""
    faults = []
    with browser.new_context(base_url=stack.url) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        yield page
    assert not faults


@pytest.fixture
def page(stranger, api):
    """Signed in. Addresses may be relative, as in `page.goto(f"/w/default/{agent.name}")`."""
    assert stranger.request.get(api.sign_in_link(), max_redirects=0).status == 303
    return stranger


def audit(page):
    """Nothing serious for axe-core, wide and light or narrow and dark. No sideways scroll, and no markup let in."""
    page.wait_for_load_state()
    page.evaluate("getSelection().selectAllChildren(document.body)")  # so that no live update lands in mid-audit
    assert not page.locator("main img, main script").count()
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        found = Axe().run(page).response["violations"]
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert not [(each["id"], [node["html"][:200] for node in each["nodes"][:3]]) for each in serious], page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url
    page.evaluate("getSelection().removeAllRanges()")
