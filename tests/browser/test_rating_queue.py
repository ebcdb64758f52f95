"""The rating queue by keyboard alone, and a run's page on a phone."""

from playwright.sync_api import expect

from tests.acceptance.test_rating_queue import runs
from tests.browser.conftest import MARKUP, audit
from tests.helpers.stack import wait_until


def test_the_queue_is_worked_through_by_keyboard_alone(page, register, api):
    agent = register(cases=None)
    call = {"name": MARKUP, "arguments": {"order": 7}, "result": "word " * 500 + "the end"}
    asked = ["Where is my parcel?", "Then refund it.", "That is not what I asked."]
    turns = zip(runs(3), asked, strict=True)
    agent.send_runs([run | {"input": words, "conversation": "c", "tool_calls": [call]} for run, words in turns])
    wait_until(lambda: api.runs(agent.name, suspected=True)["items"])

    def press(key, then):
        with page.expect_navigation():
            page.keyboard.press(key)
        expect(page.locator("main")).to_contain_text(then)

    page.goto(f"/w/default/{agent.name}/rate")
    expect(page.get_by_role("region", name="Why this run")).to_contain_text("The user objected")
    expect(page.locator(".message.asked > div")).to_have_text(asked)
    audit(page)
    for key in ("Control+g", "Alt+g", "Meta+g", "Shift+G"):
        page.keyboard.press(key)
    page.dispatch_event("body", "keydown", {"key": "g", "repeat": True})
    page.keyboard.press("c")
    page.keyboard.type("bugs")
    page.keyboard.press("Tab")
    page.keyboard.type("sub")  # meant for the comment, but the JSON box is in between
    page.keyboard.press("Escape")
    page.set_viewport_size({"width": 1280, "height": 500})
    page.keyboard.press("g")
    expect(page.get_by_role("alert")).to_contain_text("makes it a correction")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    press("b", "Run billing2")
    press("g", "Run billing0")
    press("u", "Your rating is withdrawn")
    press("s", "Run billing0")
    press("u", "Run billing2")
    press("b", "Run billing0")
    press("g", "Nothing is left to rate")
    audit(page)
    said = [item for item in api.feedback(agent.name)["items"] if item["run"]]
    assert [(item["run"], item["score"], item["expected"], item["replaced"]) for item in reversed(said)] == [
        ("billing1", 0, "bugs", False),
        ("billing2", 1, None, True),
        ("billing2", 0, None, False),
        ("billing0", 1, None, False),
    ]

    page.set_viewport_size({"width": 390, "height": 600})
    page.goto(f"/w/default/{agent.name}/rate?id=billing2")
    expect(page.get_by_role("heading", name="This run", exact=True)).to_be_in_viewport()
    page.goto(f"/w/default/{agent.name}/run?id=billing0")
    expect(page.get_by_text("the end").first).to_be_hidden()
    page.get_by_text("Show all 2,507 characters").first.click()
    expect(page.get_by_text("the end").first).to_be_visible()
    page.get_by_role("button", name="Bad answer").click()
    expect(page.get_by_text("You rated this run bad.")).to_be_in_viewport()
