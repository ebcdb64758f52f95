"""A problem is found, fixed, brought back by an owner's edit and fixed again, on the running service."""

import uuid
from datetime import UTC, datetime

import pytest

from strop.client.api import Api
from strop.core.problems.problem import EXPIRED
from strop.errors import InputError, NotFoundError, RefusedError
from strop.privacy import retention
from strop.store import database
from tests.helpers.agents import Agent, router, tickets, topics
from tests.helpers.services import announce
from tests.helpers.stack import wait_until

PRIVATE = "the quokka account of Zoe Winterbottom"


def serve(agent, cases, version, **fields):
    """Runs that answer "unknown", each with its correction."""
    runs = [{"id": c["input"], "input": c["input"], "output": "unknown", "version": version, **fields} for c in cases]
    agent.send_runs(runs)
    agent.send([{"run": case["input"], "score": 0, "expected": case["expected"]} for case in cases])


def test_a_well_rated_case_that_fails_in_the_sandbox_counts_and_a_conversation_is_shown_by_turns(api, stack):
    said = [("user", "Hello"), ("assistant", "Yes?")] * 2 + [("user", "Refund\nus")]  # its lot is the study side
    messages = [{"role": role, "content": text} for role, text in said]
    folder = router({"agent.py": "def answer(messages):\n    return 'unknown'\n", "cases.jsonl": ""})
    agent = Agent.register(api, folder)
    agent.send([{"input": messages, "output": "refunds", "score": 1}])
    agent.improve()
    assert [each["failures"] for each in api.problems(agent.name)] == [1]
    shown = " ".join(stack.run("problems", agent.name, 1).stdout.split())
    assert "1 earlier message assistant: Yes? user: Hello assistant: Yes? user: Refund us expected: refunds" in shown


async def test_a_problem_is_followed_until_it_stays_fixed(stack, services):
    workspace, webhook = f"problems-{uuid.uuid4().hex[:8]}", services.hook("webhook")
    with Api(stack.url, stack.token) as api, Api(stack.url, stack.token, workspace) as other:
        agent = Agent.register(api, router(publish={"auto": []}, announce=announce(webhook)))
        twin = Agent.register(other, router(name=agent.name), workspace)

        def status():
            return api.problem(agent.name, 1)["status"]

        assert "no known problem" in stack.run("problems", agent.name).stdout
        agent.send_runs([{"id": f"fine {n}", "version": 1} for n in range(360)])
        serve(agent, tickets("refunds", 40), 1)
        assert agent.improve()["state"] == "waiting"
        (found,) = stack.json("problems", agent.name)
        assert (found["summary"], found["status"]) == ("answers 'unknown' where 'refunds' is expected", "fix_waiting")
        # Forty of four hundred runs failed, and the diagnosis has seen only those that are not held out.
        assert 10 <= found["failures"] < 40
        assert (found["share"]["at_least"], found["share"]["at_most"]) == (found["failures"] / 400, 0.1)
        assert other.problems(agent.name) == []

        agent.ask("approve")
        agent.wait_for(live_version=2, busy=False)
        fixed = api.problem(agent.name, 1)
        assert (fixed["status"], fixed["cycles"], fixed["versions"]) == ("fixed", [1], [2])
        assert {(each["output"], each["run"] == each["input"]) for each in fixed["examples"]} == {("unknown", True)}
        shown = stack.run("problems", agent.name, 1).stdout
        assert "cycle 1 (v2): mends it" in shown
        assert "Status fixed in v2" in " ".join(shown.split())
        assert " ".join(fixed["regression_cases"]) in shown  # whole, as `strop cases` takes them
        with pytest.raises(RefusedError, match="needs no fix"):
            api.fix_problem_next(agent.name, 1)
        assert "brings back problem 1" in agent.improve(topics("loans"))["reason"]

        assert agent.edit(topics("cards"))["version"] == 3
        wait_until(lambda: webhook.messages[-1]["type"] == "problem.returned")
        told = webhook.messages[-1]["data"]
        assert (status(), told["problem"], told["version"]) == ("returned", 1, 3)
        assert "Problem 1 has come back in v3" in stack.run("status", agent.name).stdout
        agent.ask("rollback")
        assert status() == "fixed"
        agent.rest()
        events = [entry["event"] for entry in agent.log() if entry["event"].startswith("problem")]
        assert events == ["problem_found", "problem_fixed", "problem_returned", "problem_fixed"]

        # What an owner does with them, and what is left of a user.
        serve(twin, [*tickets("loans", 4), *tickets("cards", 3)], 1)
        serve(twin, [{"input": "whose is it", "expected": PRIVATE}], 1, subject="zoe")
        twin.improve({"topics.txt": ""})  # a proposal's cycle files nothing
        assert other.problems(twin.name) == []
        twin.improve()
        twin.ask("reject")
        assert [(each["failures"], each["status"]) for each in other.problems(twin.name)] == [
            (count, "open") for count in (4, 3, 1)
        ]
        own = "--workspace", workspace, "problems", twin.name
        assert "strop improve" in stack.run(*own, 2, "--next").stdout
        last_seen = max(other.problem(twin.name, number)["last_seen"] for number in (1, 2))
        merged = other.merge_problem(twin.name, 2, 1)
        assert merged["last_seen"] == last_seen
        assert (merged["failures"], merged["next"], other.problem(twin.name, 2)["id"]) == (7, True, 1)
        assert stack.json(*own, 1, "--ignore", "not our queues")["status"] == "ignored"
        for fault, wrong in (
            (InputError, lambda: other.merge_problem(twin.name, 1, 1)),
            (InputError, lambda: other.ignore_problem(twin.name, 1, " ")),
            (NotFoundError, lambda: other.ignore_problem(twin.name, 9, "why not")),
        ):
            with pytest.raises(fault):
                wrong()
        assert PRIVATE in other.problem(twin.name, 3)["summary"]
        other.forget("zoe")
        assert "quokka" not in str(stack.sql("select problems::text from problems")) + str(twin.log())

        serve(twin, tickets("cards", 1, 3), 1)
        assert "ignored" in twin.improve()["reason"]
        assert [each["failures"] for each in other.problems(twin.name)] == [8]
        assert other.unignore_problem(twin.name, 1)["status"] == "open"
        assert {"problem_next", "problem_merged", "problem_ignored", "problem_unignored"} <= {
            entry["event"] for entry in twin.log()
        }

        pool = await database.connect(stack.database_url)
        try:
            assert [count async for count in retention.expire_feedback(pool, workspace, datetime.now(UTC))]
        finally:
            await pool.close()
        assert [(each["summary"], each["failures"]) for each in other.problems(twin.name)] == [(EXPIRED, 8)]
