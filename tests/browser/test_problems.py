"""A problem's whole life, in Chromium."""

import re

from playwright.sync_api import expect

from tests.browser.conftest import MARKUP, audit
from tests.helpers.agents import complaints, jsonl, suite, topics


def test_a_problem_is_found_fixed_brought_back_by_an_edit_and_reopened(page, register):
    agent = register({"cases.jsonl": jsonl(suite(3))}, publish={"auto": []})
    home = f"/w/default/{agent.name}"
    page.goto(f"{home}/problems")
    expect(page.locator(".empty")).to_contain_text("No problems found yet")

    failed = complaints("refunds")
    agent.send_runs([{"id": each["id"], "input": each["input"], "output": "unknown"} for each in failed])
    agent.send([{"run": each["id"], "expected": "refunds", "comment": MARKUP} for each in failed])
    agent.rest()
    page.get_by_role("button", name="Improve now").click()
    page.locator("#causes").get_by_role("link", name="Problem 1").click()
    expect(page.locator("#standing .badge").first).to_have_text("fix waiting")
    expect(page.locator("#examples")).to_contain_text(MARKUP)

    page.get_by_role("link", name="Review it").click()
    page.get_by_role("button", name="Approve").click()
    page.wait_for_url("**/cycles/1")
    page.goto(f"{home}/problems/1")
    expect(page.locator("#standing")).to_contain_text("It has been gone since v2")
    expect(page.locator("#regression").get_by_role("link").first).to_have_text(re.compile(r"refunds \d+"))

    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#worst")).to_contain_text("No open problems")
    agent.rest()
    agent.edit(topics("loans"))  # from the owner's old folder, which lacks what Strop has learned
    expect(page.locator("#worst li")).to_contain_text(re.compile("returned.*Came back in v3", re.DOTALL))
    page.locator("#worst li").get_by_role("link").press("Enter")
    expect(page.get_by_role("link", name="v3 brought it back")).to_have_attribute("href", f"{home}/versions/3")
    expect(page.locator("#facts li")).to_contain_text(["v3, an owner's edit", "v2, from cycle 1"])
    page.get_by_text("Ignore…").press("Enter")
    audit(page)

    page.get_by_role("button", name="Fix this one next").press("Enter")
    expect(page.get_by_role("button", name="Start that cycle now")).to_be_visible()
    page.goto(f"{home}/problems")
    expect(page.locator(".problems")).to_contain_text("next to fix")
    audit(page)
