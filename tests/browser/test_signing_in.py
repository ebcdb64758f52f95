"""Getting in to the dashboard, and what keeps others out."""

import httpx2
from playwright.sync_api import expect

from tests.browser.conftest import MARKUP, audit


def test_a_link_signs_in_once_and_signing_out_ends_it(stranger, api, stack):
    link = api.sign_in_link()
    stranger.goto(link)
    assert stranger.url == f"{stack.url}/w/default"
    stranger.goto(link)  # opened again by whoever used it
    assert stranger.url == f"{stack.url}/w/default"
    [cookie] = stranger.context.cookies()
    assert cookie["httpOnly"]
    assert stranger.request.get("/v1/agents").status == 401
    assert cookie["value"] not in str(stack.sql("select sign_ins::text from sign_ins"))

    stranger.get_by_role("button", name="Sign out").click()
    expect(stranger.get_by_text("You are signed out.")).to_be_visible()
    stranger.context.add_cookies([cookie])
    stranger.goto(link)
    expect(stranger.get_by_text("That link has been used")).to_be_visible()
    audit(stranger)


def test_a_token_signs_in_and_leads_back_to_the_page_that_was_wanted(stranger, register, stack):
    wanted = f"/w/default/{register().name}/log"
    response = stranger.goto(wanted)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    stranger.get_by_label("Token").fill("wrong")
    stranger.keyboard.press("Enter")
    expect(stranger.get_by_role("alert")).to_contain_text("not known")
    stranger.get_by_label("Token").fill(stack.token)
    stranger.keyboard.press("Enter")
    expect(stranger).to_have_url(wanted)
    assert stranger.goto("/w/default/nobody").status == 404
    expect(stranger.get_by_text("There is no agent 'nobody'")).to_be_visible()


def test_a_reader_sees_the_workspaces_log_under_its_own_name(stranger, api, register):
    name = f"{MARKUP} with a long name"
    stranger.goto("/w/default")
    stranger.get_by_label("Token").fill(api.issue_token(name=name, role="read")["token"])
    stranger.keyboard.press("Enter")
    stranger.get_by_role("link", name="Audit log").click()
    expect(stranger.get_by_text(f"{name} signed in to the dashboard")).to_be_visible()
    audit(stranger)

    stranger.set_viewport_size({"width": 360, "height": 700})
    stranger.goto(f"/w/default/{register().name}/cases")
    assert stranger.locator(".crumbs .agent").evaluate("it => it.scrollWidth <= it.clientWidth && it.clientWidth > 120")
    stranger.get_by_role("link", name="History").press("Enter")
    stranger.get_by_role("navigation", name="History").get_by_role("link", name="Versions").press("Enter")
    expect(stranger.locator("[aria-current]")).to_have_text(["History", "Versions"])


def test_another_site_cannot_act_for_the_user(page, register, stack):
    agent = register()
    other = stack.url.rpartition(":")[0] + ":4444/"  # the same site to a cookie, and another origin
    form = f"<form method=post action={stack.url}/w/default/{agent.name}/pause><button>Go</button></form>"
    page.route(other, lambda route: route.fulfill(body=form, content_type="text/html"))
    page.goto(other)
    page.get_by_role("button").click()
    expect(page.get_by_text("came from another site")).to_be_visible()
    assert agent.status()["phase"] == "idle"


def test_a_link_never_leads_off_the_site(api):
    link = api.sign_in_link() + "&page=//example.invalid"
    assert httpx2.get(link, trust_env=False).headers["location"] == "/"
