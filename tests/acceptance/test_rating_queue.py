"""The rating queue with no JavaScript: its order, several raters, and what its ratings count for."""

from urllib.parse import parse_qs, urlsplit

import pytest

from strop.client.api import Api
from strop.core.messages import Ref
from strop.store import agents, database, ratings, scans, traffic, trigger_state
from tests.helpers.agents import ROUTER, jsonl, suite, topics
from tests.helpers.dashboard_client import Visitor


def suspect(stack, agent, run, signs=(), reason=None):
    """With a reason, it is the judge that suspects it."""
    stack.sql(
        """
        insert into suspicions (workspace, agent, run, seq, version, at, signs, score, reason)
        select workspace, agent, id, seq, version, created_at, $3, case when $4::text is not null then 0 end, $4
        from runs where agent = $1 and id = $2 on conflict do nothing
        """,
        *(agent.name, run, list(signs), reason),
    )


def runs(count, topic="billing"):
    return [{"id": f"{topic}{n}", "input": f"{topic} {n + 100}", "output": "sales"} for n in range(count)]


def shown(page):
    return parse_qs(urlsplit(page.address).query).get("id", [None])[0]


def skip(visitor, page):
    return visitor.open(next(link for link in page.links if "/rate?seen=" in link))


@pytest.fixture
def visitor(stack, api):
    with Visitor(stack, api) as signed_in:
        yield signed_in


def test_suspected_runs_come_first_and_count_only_within_a_whole_stretch(stack, api, register, visitor):
    agent = register(cases=None)
    home = f"/w/default/{agent.name}"
    assert "No runs to rate yet" in visitor.open(f"{home}/rate").text
    agent.send_runs(runs(5))
    suspect(stack, agent, "billing3", reason="It names no queue.")
    suspect(stack, agent, "billing0", ["tool_failed"])

    def listed(**filters):
        return [run["id"] for run in api.runs(agent.name, **filters)["items"]]

    def counted():
        agent.rest()
        total = api._get(f"/v1/agents/{agent.name}/quality")["total"]
        return total["good"], total["failures"]

    assert listed(suspected=True) == ["billing3", "billing0"]
    assert "model suspects" in visitor.open(f"{home}/runs?suspected=true&rated=false").text
    assert "suspects 2 runs that nobody has rated. Rate them" in visitor.open(home).text
    first = visitor.open(f"{home}/rate")
    assert shown(first) == "billing3" and "model suspects It names no queue." in first.text
    second = visitor.submit(first, "/rate", rating="bad", comment="vague")
    assert shown(second) == "billing0" and "rule suspects A tool failed." in second.text
    again = visitor.submit(second, "/rate/undo")
    assert shown(again) == "billing3" and again.form("/rate").fields["comment"] == "vague"
    agent.rest()
    assert listed(rated=True) == []
    page = skip(visitor, visitor.submit(again, "/rate", rating="bad"))
    visitor.submit(visitor.open(f"{home}/run?id=billing0"), "/run/rate", rating="bad")
    assert counted() == (0, 0) and listed(suspected=True) == []
    assert "nobody has rated" not in visitor.open(home).text

    assert shown(page) == "billing4"
    page = visitor.submit(page, "/rate", rating="good")
    assert counted() == (1, 0)
    page = visitor.submit(page, "/rate", rating="good")
    assert counted() == (2, 1)
    assert [run["rating"] for run in api.runs(agent.name)["items"]] == ["good", "bad", "good", None, "bad"]
    assert listed(rated=False) == [shown(page)] == ["billing1"]
    assert "Nothing is left to rate" in skip(visitor, page).text
    assert shown(visitor.open(first.address)) == "billing3"


def test_two_people_get_different_runs_and_a_reader_gets_no_buttons(stack, api, register):
    agent = register(cases=None)
    agent.send_runs(runs(3))
    pages = []
    for name, role in (("reader", "read"), ("ann", "approve"), ("bob", "approve")):
        token = api.issue_token(name=f"{name}-{agent.name}", role=role)["token"]
        with Api(stack.url, token) as theirs, Visitor(stack, theirs) as visitor:
            pages.append(visitor.open(f"/w/default/{agent.name}/rate"))
    assert list(map(shown, pages)) == ["billing2", "billing2", "billing1"]
    assert [form.action for form in pages[0].forms] == ["/logout"]


async def test_a_selected_rating_is_no_complaint_about_a_rollout_and_no_share_of_traffic(stack, api, register):
    agent = register(cases=None, rollout={"stages": [50]})
    agent.edit(topics("loans"))
    revision = api._get(f"/v1/agents/{agent.name}/routing")["revision"]
    agent.send_runs([run | {"version": 2, "revision": revision} for run in runs(3)])
    picks = ("suspected", "for_proposal", "in_turn")
    agent.send([{"id": why, "run": f"billing{n}", "score": 0, "picked_as": why} for n, why in enumerate(picks)])
    agent.send([{"id": "second thought", "replaces": "suspected", "run": "billing0", "score": 0.25}])
    agent.rest()
    assert [bet for (bet,) in stack.sql("select feedback from bets where agent = $1", agent.name)] == ["in_turn"]
    async with await database.connect(stack.database_url) as pool:
        served = await traffic.served(pool, Ref(workspace="default", agent=agent.name))
    assert {run.id: run.outcome for run in served} == {"billing0": "other", "billing1": "other", "billing2": "failed"}


async def test_a_selected_rating_is_in_no_floor_or_judges_record_and_leaves_its_run_in_the_lottery(stack, register):
    agent = register(cases=None, trigger={"floors": {"score": 0.5}})
    agent.send_runs(runs(3))
    scores = {"suspected": 0, "for_proposal": 0.1, "in_turn": 0.2}
    agent.send([{"run": f"billing{n}", "score": scores[why], "picked_as": why} for n, why in enumerate(scores)])
    agent.rest()
    ref = Ref(workspace="default", agent=agent.name)
    async with await database.connect(stack.database_url) as pool:
        assert list((await trigger_state.scores(pool, ref, 1, 0, 10)).values()) == [0.2]
        assert [rating.case.input for rating in await ratings.sample(pool, ref, 10)] == [runs(3)[2]["input"]]
        unrated = scans.StoredUnrated(pool, ref, await agents.manifest_of(pool, ref, 1))
        suspect(stack, agent, "billing0", ["tool_failed"])
        assert (sorted(await unrated.draw(10)), await unrated.marked(10)) == (["billing0", "billing1"], [])


def test_a_waiting_proposal_gets_the_ratings_that_it_needs(api, register, visitor):
    agent = register(
        {"agent.py": ROUTER.replace("unknown", "sales"), "cases.jsonl": jsonl(suite(1))}, publish={"auto": []}
    )
    agent.send_runs([*runs(4, "loans"), *runs(1, "repairs")])
    agent.send_runs([run | {"output": "billing"} for run in runs(4)])
    assert agent.improve(topics("loans"))["verdict"] == "unsure"
    agent.send([{"run": "repairs0", "score": 0}])
    agent.rest()

    assert "or rate some runs" in visitor.open(f"/w/default/{agent.name}/review").text
    page, offered = visitor.open(f"/w/default/{agent.name}/rate"), []
    while run := shown(page):
        offered.append((run[:-1], page.text.partition("Cycle 1's proposal ")[2][:16]))
        page = visitor.submit(page, "/rate", rating="bad", expected="loans") if run == "loans0" else skip(visitor, page)
    assert list(dict.fromkeys(offered)) == [
        ("loans", "answers this dif"),
        ("repairs", "cannot be tested"),
        ("billing", "can prove a gain"),
    ]
    agent.rest()
    case = api.change_case(agent.name, api.run(agent.name, "loans0")["case"])
    assert (case["expected"], case["complaint"]) == ("loans", False)


def test_a_message_is_corrected_in_words_and_the_lists_show_words(register, visitor):
    agent = register(cases=None)
    home = f"/w/default/{agent.name}"
    agent.send_runs([{"id": "chat", "input": "Hi", "output": [{"role": "assistant", "content": "Go away"}]}])
    first = visitor.open(f"{home}/rate")
    last = visitor.submit(first, "/rate", rating="bad", expected="Hello")
    assert "You rated it bad before" in visitor.open(first.address).text
    visitor.submit(last, "/rate/undo")
    listed = visitor.open(f"{home}/feedback").text
    assert "Takes back an earlier item withdrawal" in listed and "Hi Go away replaced expected Hello" in listed
