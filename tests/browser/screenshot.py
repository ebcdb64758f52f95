"""Run `strop demo --open`, and save its overview as docs/dashboard.png. Arguments go to the demo."""

import os
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.browser.conftest import launch

PICTURE = Path(__file__).parents[2] / "docs" / "dashboard.png"
MOST_BYTES = 200_000


def take(link):
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1200, "height": 800})
        page.goto(link)
        page.locator(".plot").wait_for()
        bottom = page.locator("#lineage").evaluate("card => card.getBoundingClientRect().bottom")
        return page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": 1200, "height": bottom + 24})


def main():
    command = [sys.executable, "-m", "strop", "demo", "--open", *sys.argv[1:]]
    env = os.environ | {"BROWSER": "true", "LOGNAME": "the owner"}  # no window opens, and no account is named
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as demo:
        try:
            link = next((line.split()[-1] for line in demo.stdout if line.startswith("Look around:")), None)
            picture = take(link) if link else sys.exit("The demo failed.")
        finally:
            demo.terminate()
    if len(picture) > MOST_BYTES:
        sys.exit(f"The picture has {len(picture):,} bytes, and may have {MOST_BYTES:,}.")
    PICTURE.write_bytes(picture)
    print(f"Wrote {PICTURE.name}, of {len(picture):,} bytes.")


if __name__ == "__main__":
    main()
