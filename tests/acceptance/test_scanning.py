"""Failures that nobody reports, through the real service."""

from tests.helpers.agents import TOPICS, Agent, router
from tests.helpers.model_server import ModelServer, RejectedKey
from tests.helpers.modelled import ADD_TO_PROMPT, modelled
from tests.helpers.scripted_model import asked, repair, scripted, section
from tests.helpers.stack import wait_until


def grade(request):
    [ticket], [answer] = section(request, "input"), section(request, "answer")
    return {"explanation": f"The ticket was {ticket}.", "score": float(ticket.startswith(answer))}


def suspected(api, agent):
    return {run["id"]: (run["suspected"], run["suspected_because"]) for run in api.runs(agent.name)["items"]}


def test_the_judge_finds_what_nobody_reported_and_a_cycle_studies_it(api, stack):
    words = [a + b for a in ("sa", "ko", "mi", "tu", "re") for b in ("lan", "mor", "pix", "dur", "ven")]
    topics = [*TOPICS[:1], "refunds"] * 13
    runs = [
        {"id": word, "input": f"{topic} {word}", "output": "billing", "subject": f"user-{word}"}
        for topic, word in zip(topics, words, strict=False)
    ]
    with ModelServer(scripted(repair(**ADD_TO_PROMPT), scan=grade)) as server:
        agent = modelled(api, server, feedback=[], scan={"runs_per_day": 25}, trigger={"failures": 5})
        agent.send_runs(runs)
        status = agent.wait_for(60, phase="awaiting_approval", busy=False)
    assert len(asked(server, "scan")) == 20  # the random share, and no run is marked
    found = {name: why for name, (by, why) in suspected(api, agent).items() if by == "model"}
    assert found
    assert found.items() <= {word: f"The ticket was refunds {word}." for word in words}.items()
    assert f"the judge suspects {len(found)} of 20 runs drawn at random" in status["detail"]
    assert "suspected failures" in agent.cycle(1)["trigger"]
    assert {failure["suspected"] for failure in section(asked(server, "analysis")[0], "failures")} == {"model"}
    assert status["feedback_total"] == 0
    assert not stack.sql("select from cases where agent = $1 and (complaint or failed_on is not null)", agent.name)
    assert stack.sql("select from spending where agent = $1 and tokens > 0", agent.name)
    (problem,) = api.problems(agent.name)
    assert (problem["failures"], problem["share"]["at_most"]) == (0, 0)
    assert 0 < problem["suspected"] / 20 == problem["scan_share"]["at_least"] <= problem["scan_share"]["at_most"]
    assert problem["scan_share"]["at_most"] == len(found) / 20
    detail = api.problem(agent.name, 1)
    assert all(each["suspected"] and each["run"] in found for each in detail["examples"])
    assert [(each["version"], each["scan_share"]) for each in detail["by_version"]] == [(1, problem["scan_share"])]

    rated, forgotten, *_ = found
    agent.send([{"run": rated, "score": 1}])
    assert suspected(api, agent)[rated] == (None, None)
    agent.rest()
    stack.json("forget", f"user-{forgotten}", "--yes")
    assert not stack.sql("select from suspicions where agent = $1 and strpos(reason, $2) > 0", agent.name, forgotten)


def test_a_failing_model_is_reported_and_uses_up_nothing(api, stack):
    with ModelServer(lambda _: RejectedKey()) as server:
        agent = modelled(api, server, feedback=[], scan={})
        agent.send_runs([{"id": "one", "input": "billing 1", "output": "billing"}])
        wait_until(lambda: "the judge's reading has stopped" in api.status(agent.name)["detail"])
        agent.ask("pause")
    assert not stack.sql("select from suspicions where agent = $1", agent.name)


def test_rules_mark_any_agents_runs_and_start_no_cycle_unasked(api, stack):
    def turn(*said):
        messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(said)]
        return {"id": f"turn {len(said) // 2 + 1}", "conversation": "late", "input": messages, "output": "Monday."}

    agent = Agent.register(api, router(trigger={"failures": 1}))
    agent.send_runs([{"id": "first", "conversation": "c", "input": "billing 1", "output": "shipping"}])
    agent.send_runs([turn("When?", "Monday.", "That is wrong.")])
    agent.send_runs([{"id": "next", "conversation": "c", "input": "Wrong.", "output": "I don't know"}, turn("When?")])
    objected = "rule", "the user objected"
    expected = {"first": objected, "next": ("rule", "the agent gave up"), "turn 1": objected, "turn 2": (None, None)}
    assert suspected(api, agent) == expected
    listed = stack.run("runs", agent.name, "--suspected", "--unrated").stdout
    assert ("by a rule: the agent gave up" in listed, "turn 2" in listed) == (True, False)
    agent.send([{"run": "turn 2", "score": 1}])  # so that a survey follows
    assert agent.rest()["phase"] == "idle"
    assert not stack.sql("select from cycles where agent = $1", agent.name)

    agent.edit({"strop.toml": agent.folder["strop.toml"] + "[scan]\nruns_per_day = 0\n"})
    agent.wait_for(live_version=2)
    agent.send_runs([{"id": "more", "input": "refunds 1", "output": "unknown"}])
    wait_until(lambda: stack.sql("select from cycles where agent = $1 and trigger = '1 suspected failure'", agent.name))
    agent.rest()
