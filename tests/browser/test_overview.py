"""The list of agents and an agent's overview, in Chromium."""

import uuid

import httpx2
from playwright.sync_api import expect

from tests.browser.conftest import MARKUP, audit
from tests.helpers.agents import topics


def get(stack, agent, what):
    headers = {"Authorization": f"Bearer {stack.token}"}
    return httpx2.get(f"{stack.url}/v1/agents/{agent.name}/{what}", headers=headers).raise_for_status().json()


def test_an_owner_watches_a_rollout_and_undoes_it(page, register, stack):
    agent = register(purpose=MARKUP, trigger={"failures": 50}, rollout={"stages": [10, 50]})
    page.goto(f"/w/default/{agent.name}")
    expect(page.locator("#quality")).to_contain_text("No ratings yet")
    expect(page.locator("#cost")).to_contain_text("No tokens")
    page.evaluate("window.loadedOnce = true")

    agent.send_runs([{"id": f"run {n}", "input": f"billing {n}", "output": "billing"} for n in range(40)])
    agent.send([{"id": f"on {n}", "run": f"run {n}", "score": 0} for n in range(4)])
    expect(page.locator("#quality")).to_contain_text("an unrated run counts as fine")
    expect(page.locator("#triggers")).to_contain_text("4 of 50 failures")

    agent.send([{"id": "sorry", "replaces": "on 0", "score": 1}, {"run": "run 9", "comment": "Rates nothing."}])
    agent.rest()
    assert get(stack, agent, "quality")["total"] == {"runs": 40, "good": 1, "failures": 3}

    agent.edit(topics("refunds"))
    expect(page.locator("#live")).to_contain_text("v2 is live on 10% of traffic")
    expect(page.locator("#rollout")).to_contain_text("90%, watch · ends in")
    expect(page.locator("#lineage")).to_contain_text("25% good, of 4 ratings")
    assert page.evaluate("window.loadedOnce")

    page.get_by_role("button", name="Promote to 50%").click()
    expect(page.get_by_text("v2 is on 50% of traffic.")).to_be_visible()
    stale = {"form": {"version": "2", "stage": "0"}, "headers": {"Sec-Fetch-Site": "same-origin"}}
    assert "has moved on to 50%" in page.request.post(f"{page.url}/promote", **stale).json()["error"]
    audit(page)

    page.get_by_text("Roll back v2").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_text("v2 is rolled back, and v1 is live again.")).to_be_visible()
    expect(page.locator("#standing .notice", has_text="was reverted")).to_contain_text(MARKUP)
    expect(page.locator(".flag.reverted")).to_have_count(1)
    assert not page.locator("main img, main script").count()

    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert agent.status()["phase"] == "paused"

    page.goto(f"/w/default?q={agent.name}")
    expect(page.locator("tbody [data-label=Live]")).to_contain_text("v2 was reverted")
    expect(page.get_by_role("img", name="Rated good")).to_be_visible()
    audit(page)


def test_a_rollback_is_bound_to_the_version_shown(page, register):
    agent = register()
    agent.edit(topics("refunds"))
    page.goto(f"/w/default/{agent.name}")
    page.get_by_text("Roll back v2").click()
    page.get_by_label("Reason").fill(MARKUP)
    agent.edit(topics("repairs"))
    page.get_by_role("button", name="Roll back to v1").click()
    expect(page.get_by_role("alert")).to_contain_text("is v3, not v2")
    expect(page.get_by_label("Reason")).to_have_value(MARKUP)

    page.locator("#undo form").evaluate("form => form.submit()")  # as a browser with no script sends it
    expect(page.locator(".empty")).to_contain_text("is v3, not v2")
    expect(page.locator("pre")).to_have_text(MARKUP)
    assert agent.status()["live_version"] == 3


def test_a_waiting_proposal_comes_first_and_an_unknown_price_is_not_nought(page, register, stack):
    prefix = f"order-{uuid.uuid4().hex[:8]}"
    idle = register(name=f"{prefix}-a")
    asking = register(name=f"{prefix}-b")
    assert asking.improve(topics("refunds"))["state"] == "waiting"
    page.goto(f"/w/default?q={prefix}")
    expect(page.locator("tbody tr")).to_contain_text(["awaiting approval", "idle"])
    expect(page.get_by_role("link", name="Review cycle 1's proposal")).to_be_visible()

    for cost, shown in ((None, "700 tokens, at a price that is not known"), (1.5, "$1.50 without 700 tokens")):
        stack.sql(
            "insert into model_calls (workspace, agent, account, model, tokens, held, held_until) "
            "values ('default', $1, 'cycle', 'some model', 1, 1, now())",
            asking.name,
        )
        settle = "update model_calls set tokens = 700, cost = $2, held = 0, held_until = null"
        stack.sql(f"{settle} where agent = $1 and held > 0", asking.name, cost)
        page.goto(f"/w/default/{asking.name}")
        expect(page.locator("#cost")).to_contain_text(shown)
    expect(page.locator("#cost")).to_contain_text("A cycle should take about")
    assert get(stack, asking, "spending")["all"] == {"tokens": 1_400, "unpriced_tokens": 700, "cost": 1.5}

    page.goto(f"/w/default/{idle.name}")
    page.get_by_role("button", name="Improve now").click()
    page.wait_for_url("**/cycles/1")
    assert idle.cycle(1)["trigger"].startswith("asked for by")


def test_a_bad_address_names_its_fault_and_leads_back(page, register):
    home = f"/w/default/{register().name}"
    for path, status, fault, back in (
        (f"{home}/cycles/9", 404, "has no cycle 9", home),
        (f"{home}/runs?version=v2", 422, "version should be a whole number, not 'v2'.", home),
        (f"{home}/lessons?before=0001-01-01T00:00:00%2B23:00", 422, "before should be", home),
        ("/w/elsewhere/nobody", 404, "no agent 'nobody'", "/w/elsewhere"),
    ):
        assert page.goto(path).status == status
        expect(page.locator(".empty")).to_contain_text(fault)
        expect(page.locator(".empty a")).to_have_attribute("href", back)


def test_a_refused_action_does_not_freeze_the_page(page, register):
    agent = register()
    agent.ask("pause")
    page.clock.install()
    page.goto(f"/w/default/{agent.name}")
    page.route("**/resume", lambda route: route.abort())
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("alert")).to_contain_text("Strop does not answer")
    agent.ask("resume")
    page.clock.fast_forward(9_000)
    expect(page.get_by_role("button", name="Pause")).to_be_visible()


def test_an_empty_workspace_says_what_to_do(page):
    page.goto(f"/w/empty-{uuid.uuid4().hex[:8]}")
    expect(page.locator(".empty")).to_contain_text("strop register my-agent")
