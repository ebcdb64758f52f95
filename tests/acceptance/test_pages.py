"""Every page of the dashboard, empty and with real content, and pages that must agree with what happened."""

import re
import uuid
from collections import Counter, deque
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from fastapi.routing import iter_route_contexts

from strop.client.api import Api
from strop.server.app import create
from tests.acceptance.test_talking import change, edit, ruled
from tests.helpers.agents import ROUTER, Agent, add_problem, complaints, jsonl, router, suite, topics, write
from tests.helpers.dashboard_client import Page, Visitor
from tests.helpers.model_server import ModelServer, in_turn

MARKUP = "<script>alert(1)</script>"
PAGES = [route for route in iter_route_contexts(create(None).routes) if "GET" in (route.methods or ())]
PAGES = [route for route in PAGES if route.endpoint.__module__.startswith("strop.server.dashboard.")]
OF_A_KIND = 6

SKILLS = {
    "skills/refunds/SKILL.md": (
        "---\nname: refunds\ndescription: Use when a customer wants money back (card, voucher, etc.).\n"
        f"license: Complete terms in LICENSE.txt\n---\n\n## Steps\n1. Read `examples/late.md`.\n2. Never say {MARKUP}\n"
    ),
    "skills/refunds/LICENSE.txt": "All rights reserved.\n",
    "skills/refunds/examples/late.md": "A parcel that came late.\n",
    "skills/tone & größe.md": "# Tone\n\nBe brief, and be kind.\n",
}
CALL = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": '{"order": 7}'}}
CONVERSATION = [
    {"role": "system", "content": "You route tickets."},
    {"role": "user", "content": [{"type": "text", "text": "Where is order 7?"}, {"type": "image", "source": {}}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "lost"},
    {"role": "user", "content": f"And now? {MARKUP}"},
]
RUNS = [
    {"id": "chat/1?a", "input": CONVERSATION, "output": {"role": "assistant", "content": "Sorry"}, "conversation": "c"},
    {"id": "crash", "input": "billing 900", "error": f"Traceback\nKeyError: {MARKUP}", "subject": "Zoë"},
    {"id": "bare", "version": 0},
    {
        "id": "tools",
        "input": "billing 901",
        "output": "I don't know",
        "key": "path",
        "seconds": 0.00004,
        "tokens": 70,
        "cost": 0.002,
        "metrics": {"length": 12},
        "documents": ["terms.pdf"],
        "steps": [{"name": "plan", "error": "slow"}, "done"],
        "tool_calls": [{"name": "look_up", "arguments": {"order": 7}, "result": {"state": "lost"}}],
    },
]


@pytest.fixture
def visitor(stack, api):
    with Visitor(stack, api) as signed_in:
        yield signed_in


def crawl(visitor, *starts):
    """Follow links, to a few addresses of each kind. Return the pages that each route gave."""
    found, kinds, seen, todo = {}, Counter(), set(starts), deque(starts)
    while todo:
        address = urlsplit(todo.popleft())
        route = next(route.path for route in PAGES if route.path_regex.match(address.path))
        kinds[kind := (route, *parse_qs(address.query))] += 1
        if kinds[kind] > OF_A_KIND:
            continue
        page = visitor.open(address.geturl())
        assert MARKUP not in page.html, page.address
        found.setdefault(route, []).append(page)
        links = [link for link in dict.fromkeys(page.links) if link.startswith("/w/") and link not in seen]
        seen.update(links)
        todo.extend(links)
    return found


def test_every_page_opens_empty_and_with_real_content(stack):
    """A new page fails this test until a link leads to it, and `shows` says what it holds."""
    space = f"pages-{uuid.uuid4().hex[:8]}"
    told = change(edit("add", f"Be short. {MARKUP}"))
    with (
        Api(stack.url, stack.token, workspace=space) as api,
        Visitor(stack, api) as visitor,
        ModelServer(in_turn(told)) as server,
    ):
        assert "No agents yet" in crawl(visitor, f"/w/{space}")["/w/{workspace}"][0].text
        agent = Agent.register(api, router(cases=None), space)
        home = f"/w/{space}/{agent.name}"
        empty = crawl(visitor, home)
        hidden = {"skills", "lessons", "tell"}
        assert not hidden & {route.rpartition("/")[2] for route in empty}
        empty |= crawl(visitor, *(f"{home}/{tab}" for tab in hidden))  # an old address still opens
        for tab in ("problems", "review", "cycles", "runs", "feedback", "cases", "introspection", *hidden):
            assert 'class="empty"' in empty[f"/w/{{workspace}}/{{agent}}/{tab}"][0].html, tab

        unsure = [{"id": f"unsure {n}", "input": f"loans {n}", "output": "I don't know"} for n in range(6)]
        agent.send_runs(RUNS + unsure)
        api.introspect(agent.name)
        files = SKILLS | {"rules.md": "## conduct\n- Know billing.\n", "cases.jsonl": jsonl(suite(4))}
        agent.folder = router(
            files,
            name=agent.name,
            may_change={"topics.txt": "prompt", "rules.md": "rules", "skills/**": "skill"},
            models={"default": "small-model", "base_url": server.url},
        )
        agent.edit({})
        agent.ask("promote", all=True)
        api.tell(agent.name, f"Keep it short {MARKUP}")
        agent.wait_for(live_version=3, busy=False)
        agent.ask("rollback", reason=f"too curt {MARKUP}")
        agent.send(complaints("refunds", 14))
        agent.send(
            [
                {"id": "first", "run": "tools", "score": 0.3, "comment": MARKUP, "author": "ann"},
                {"id": "second", "replaces": "first", "expected": "billing"},
                {"id": "chat", "run": "chat/1?a", "score": 0, "comment": "No apology needed"},
            ]
        )
        assert agent.improve(topics("refunds"))["state"] == "waiting"
        add_problem(stack, agent, 90, f"The API is down {MARKUP}", out_of_reach="outside", advice="Call its owner.")
        oldest = [f"{home}/cases/{api.run(agent.name, run)['case']}" for run in ("tools", "chat/1?a")]
        oldest += [f"{home}/run?{urlencode({'id': run['id']})}" for run in RUNS]
        full = crawl(visitor, "/", "/login", home, f"{home}/review/spot-checks", *oldest)

        shows = {
            "": ["Review cycle 2's proposal", "v3 was reverted", "Worst problems"],
            "/problems": ["The API is down", "the cause is outside the agent", "Advice: Call its owner."],
            "/problems/{number}": ["The API is down", "Call its owner.", "Share of traffic", "Regression cases"],
            "/review": ["Won", "refunds", "Your decision"],
            "/review/edit": ["topics.txt", "skills/refunds/SKILL.md"],
            "/review/spot-checks": ["No spot check is waiting"],
            "/cycles": ["Its proposal is waiting", "Published as v3, and reverted"],
            "/cycles/{number}": ["What was going wrong", "What the gate found"],
            "/cycles/{number}/cases": ["Live scored 0 unknown"],
            "/versions": ["too curt"],
            "/versions/{number}": ["Be short.", "To bring it back"],
            "/runs": ["And now?", "KeyError"],
            "/run": ["You route tickets.", "look_up", "KeyError", "terms.pdf"],
            "/rate": ["Why this run"],
            "/feedback": ["No apology needed", "replaced"],
            "/feedback-item": ["replaces an earlier item", "Where is order 7?"],
            "/cases": ["refunds 13", "case file"],
            "/cases/{name}": ["Tool calls that a trial replays", "Where is order 7?"],
            "/skills": ["v2 has 2 skills", "money back", "A parcel that came late.", "Be brief, and be kind."],
            "/lessons": ["too curt"],
            "/introspection": ["Read 10 runs", "look_up 1 call", "median 0.04 ms", "See all 7 abstentions"],
            "/introspection/runs": ["7 of the 10 runs", "billing 901", "loans 0", "loans 5"],
            "/tell": ["Know billing.", "Keep it short", "+ - Be short."],
            "/log": ["told it: Keep it short"],
        }
        shows = {"/w/{workspace}/{agent}" + path: texts for path, texts in shows.items()}
        shows |= {"/w/{workspace}": ["1 to review"], "/w/{workspace}/-/log": ["too curt"]}
        shows |= {"/": ["1 to review"], "/login": ["Sign in"]}
        assert shows.keys() == full.keys() == {route.path for route in PAGES}
        for route, texts in shows.items():
            assert not [text for text in texts if not any(text in page.text for page in full[route])], route


def test_the_list_and_the_overview_name_the_last_revert_and_one_quality(visitor, register):
    agent = register()
    for topic in ("refunds", "repairs"):
        agent.edit(topics(topic))
    for version in (3, 2):
        agent.ask("rollback", reason=f"v{version} is no good")
    agent.send_runs([{"id": n, "input": f"billing {n}", "output": "billing"} for n in range(50)])
    agent.send([{"run": n, "score": int(n >= 8)} for n in range(50)])
    agent.rest()
    for address in (f"/w/default?q={agent.name}", f"/w/default/{agent.name}"):
        page = visitor.open(address)
        assert re.findall(r"v\d was reverted", page.text) == ["v2 was reverted"]
        assert "v1 so far: 84% good, of 50 ratings" in page.text
    assert "v2 is no good" in page.text


def test_only_anothers_revert_needs_a_person_and_it_can_be_dismissed(visitor, register, stack, api):
    agent = register()
    listing, home = f"/w/default?q={agent.name}", f"/w/default/{agent.name}"
    for topic in ("refunds", "repairs"):
        agent.edit(topics(topic))
    agent.ask("rollback")
    assert "None needs you" in visitor.open(listing).text
    assert "was reverted" not in visitor.submit(visitor.open(home), "/dismiss").text

    with Api(stack.url, api.issue_token(name="bea", role="approve")["token"]) as colleague:
        colleague.ask(agent.name, "rollback")
    assert "1 reverted within a day" in visitor.open(listing).text
    visitor.submit(visitor.open(listing), "/dismiss")
    assert "None needs you" in visitor.open(listing).text
    assert visitor.post(f"{home}/dismiss", data={"version": 1}).status_code == 404


def test_the_pages_name_who_approved_and_promoted_and_the_log_can_be_narrowed(visitor, register, stack, api):
    opening = "Thank you for writing to us about this, and we are sorry that it took so long. " * 3
    case = {"input": "billing for a long time", "expected": f"{opening}You owe 5 euros."}
    agent = register({"cases.jsonl": jsonl([case])}, publish={"auto": []}, rollout={"stages": [10, 50]})
    home = f"/w/default/{agent.name}"
    agent.improve(topics("loans"))
    agent.ask("pause")
    assert not [link for link in visitor.open(f"{home}/review").links if "/edit" in link]
    assert "an edit cannot be sent" in visitor.open(f"{home}/review/edit?cycle=1").text
    agent.ask("resume")
    with Api(stack.url, api.issue_token(name="bea", role="approve")["token"]) as colleague:
        colleague.ask(agent.name, "approve")
        agent.wait_for(live_version=2)
        colleague.ask(agent.name, "promote", reason="looks fine")
    overview = visitor.open(home)
    assert "All traffic goes to v2 at once" in overview.text
    stable = next(form for form in overview.forms if "to_stable" in form.fields)
    visitor.post(stable.action, data=stable.fields | {"reason": "the sale starts"})
    listed = visitor.open(f"{home}/versions").text
    assert re.search(r"Approved by bea.*Promoted to 50% by bea, .*: looks fine ?Made stable by .*: the sale", listed)

    name = api.cases(agent.name)["items"][0]["id"]
    api.change_case(agent.name, name, expected=f"{opening}You owe 7 euros.")
    stack.sql(
        "insert into log (workspace, agent, key, event, text, actor, cycle) "
        "select 'default', $1, 'flood' || n, 'verdict', 'look ' || n || '.', 'strop', 1 from generate_series(1, 60) n",
        agent.name,
    )
    log = visitor.open(f"{home}/log").text
    assert re.findall(r"look \d+", log) == ["look 60"]
    assert name not in log and re.search("billing for a long time now expects .*7 euros.*, not .*5 euros", log)
    verdicts = visitor.open(f"{home}/log?kind=verdicts")
    assert "look 59." in verdicts.text and "the sale starts" not in verdicts.text
    older = visitor.open(next(link for link in verdicts.links if "before=" in link)).text
    assert "look 1." in older and "the sale starts" not in older
    beas = visitor.open(f"{home}/log?kind=people&search=BEA+").text
    assert "looks fine" in beas and "the sale starts" not in beas
    assert "Nothing matches" in visitor.open(f"{home}/log?search=%25%25").text
    assert visitor.get(f"{home}/log?search=%00").status_code == 422


def test_a_reader_is_offered_nothing_to_press_and_is_told_when_the_token_is_revoked(register, stack, api):
    home, issued = f"/w/default/{register().name}", api.issue_token(name="rita", role="read")
    with Api(stack.url, issued["token"]) as own, Visitor(stack, own) as reader:
        text = reader.open(f"{home}/introspection").text
        assert "Study the latest runs" not in text and "takes a token with the role approve" in text
        api.revoke_token(issued["id"])
        for page in (reader.open(home), Page(reader.post(f"{home}/pause"))):
            assert "signed in with has been revoked" in page.text and "STROP_TOKEN" not in page.text


def test_a_stale_preview_says_so_in_words_for_a_person(visitor, api):
    with ModelServer(in_turn(change(edit("retire", rule="Know billing.")))) as server:
        agent = ruled(api, server)
        agent.edit({"rules.md": "## conduct\n- Know billing.\n"})
        home = f"/w/default/{agent.name}"
        preview = visitor.submit(visitor.open(f"{home}/tell"), "/tell", words="Forget billing", dry_run="true")
    assert "- - Know billing." in preview.text and "rules.md" in preview.text and "@@" not in preview.text
    agent.edit({"rules.md": "## conduct\n- Know invoices.\n"})
    reloaded = visitor.open(preview.address).text
    assert "no longer fits" in reloaded and "Make this change" not in reloaded
    visitor.submit(preview, "/apply")
    agent.rest()
    assert agent.cycle(1)["reason"].endswith("no longer fits them. Say it again")


def test_an_edit_shows_the_live_answers_and_warns_of_the_approval_that_it_costs(visitor, register, stack, tmp_path):
    agent = register({"cases.jsonl": jsonl(suite(2))}, publish={"auto": [], "cooldown": "1d"})
    home = f"/w/default/{agent.name}"
    agent.improve(topics("loans"))
    agent.ask("approve")
    agent.send([{"input": "refunds 1", "expected": "refunds"}])
    agent.improve(topics("loans", "refunds"))
    assert "Expected refunds Live unknown" in visitor.open(f"{home}/cycles/2").text.split("What was tried")[0]

    warning = "approval does not carry over"
    opened_before = visitor.open(f"{home}/review/edit?cycle=2")
    assert warning not in opened_before.text
    agent.ask("approve")
    assert warning in visitor.open(f"{home}/review/edit?cycle=2").text
    refused = write(agent.folder | {"agent.py": "# mine\n"}, tmp_path)
    assert warning in stack.run("propose", agent.name, refused).stderr
    agent.rest()
    typed = {"file:topics.txt": "billing\nmy own words\n"}
    assert warning in visitor.submit(opened_before, "/review/edit", **typed).text

    lost = Page(visitor.post(f"{home}/review/edit?cycle=99", data=typed))
    assert lost.status == 404 and "my own words" in lost.text


def test_an_edit_outlasts_a_pause_and_a_register_and_the_pages_follow_it(visitor, register):
    slow = ROUTER + "\nif 'slow' in TOPICS:\n    __import__('time').sleep(2)\n"
    agent = register({"agent.py": slow, "cases.jsonl": jsonl(suite(1))}, publish={"auto": []})
    home = f"/w/default/{agent.name}"
    agent.improve(topics("loans"))
    editor = visitor.open(f"{home}/review/edit?cycle=1")
    visitor.submit(editor, "/review/edit", **{"file:topics.txt": topics("slow")["topics.txt"]})
    agent.ask("pause")
    successor = visitor.open(f"{home}/cycles/3").text
    for words in ("It starts when the agent is resumed", "It is an edit of cycle 1's proposal", "slow"):
        assert words in successor
    assert "Cycle 3 holds an edit of this proposal, and is tried when" in visitor.open(f"{home}/review").text
    assert "Cycle 3 already holds an edit" in visitor.open(editor.address).text

    agent.ask("resume")
    agent.edit({"notes.md": "Unrelated.\n"})
    agent.rest()
    diff = agent.api.diff(agent.name)["diff"]
    assert "+slow" in diff and "loans" not in diff


def test_tell_follows_each_rule_through_its_rollout(visitor, api):
    with ModelServer(in_turn(change(edit("add", "Be short.")), change(edit("add", "Be kind.")))) as server:
        agent = ruled(api, server, rollout={"stages": [10, 50]})
        home = f"/w/default/{agent.name}"
        first = visitor.submit(visitor.open(f"{home}/tell"), "/tell", words="Fewer words", dry_run="false")
        agent.wait_for(live_version=2, busy=False)
        api.tell(agent.name, "More warmth")
    text = visitor.open(first.address).text
    assert "Cycle 1 is on 10% of traffic as v2. v1 serves the rest." in text
    assert "More warmthCycle 2 waits for the running cycle or rollout" in text
    assert "On 10% of traffic as v2" in visitor.open(f"{home}/cycles/1").text
    assert agent.cycle(1)["share"] == 10

    agent.ask("rollback", reason="too curt")
    for address in (first.address, f"{home}/tell"):
        assert "Cycle 1 went out as v2, which was rolled back" in visitor.open(address).text
    assert "too curt" in agent.cycle(1)["revert_reason"]


def test_an_owner_ignores_merges_and_picks_problems_and_sees_whose_suspicion_each_example_is(visitor, register, stack):
    agent = register({"cases.jsonl": jsonl(suite(1))})
    home, cases = f"/w/default/{agent.name}", agent.api.cases(agent.name)["items"][:2]
    agent.send_runs([{"id": name, "input": name, "output": "billing"} for name in ("marked", "read")])
    stack.sql(
        "insert into suspicions (workspace, agent, run, seq, version, at, signs, score, reason) values "
        "('default', $1, 'marked', 1, 1, now(), '{tool_loop}', null, null), "
        "('default', $1, 'read', 2, 1, now(), '{}', 0, 'It names no queue.')",
        agent.name,
    )
    members = {c["id"]: {"version": 1, "suspected_run": run} for c, run in zip(cases, ("marked", "read"), strict=True)}
    add_problem(stack, agent, 1, "Greetings get no answer", members)
    for number, severity in enumerate(("low", "high", "medium", "low"), 2):
        add_problem(stack, agent, number, f"Flaw {number}", severity=severity)

    def worst():
        return re.findall(r"#(\d)", visitor.open(home).text)

    assert worst() == ["1", "3", "4"]
    first = visitor.open(f"{home}/problems/1")
    assert re.search("rule suspects.*in a loop.*model suspects.*It names no queue", first.text)
    assert "Give a reason" in visitor.submit(first, "/ignore", reason=" ").text
    ignored = visitor.submit(first, "/ignore", reason=f"By design {MARKUP}")
    assert "ignores it: By design" in ignored.text and MARKUP not in ignored.html
    assert worst() == ["3", "4", "2"]
    assert re.findall(r"#(\d)", visitor.open(f"{home}/problems?status=ignored").text) == ["1"]
    assert "Stop ignoring it first" in visitor.submit(first, "/next").text  # from the page as it was
    assert "Next cycle aims at it first" in visitor.submit(visitor.submit(ignored, "/unignore"), "/next").text

    assert visitor.submit(visitor.open(f"{home}/problems/3"), "/merge", into="1").address.endswith("/problems/1")
    assert visitor.open(f"{home}/problems/3").address.endswith("/problems/1")
    assert f"{home}/problems/3" in visitor.open(f"{home}/log").links
    assert worst() == ["1", "4", "2"]
