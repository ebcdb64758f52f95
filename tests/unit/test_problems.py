"""Problems from cycle to cycle, on the in-memory ports."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from strop.core import messages as m
from strop.core.agent.manifest import manifest_of
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.feedback.items import Feedback, Run
from strop.core.problems import checking
from strop.core.problems import problem as rules
from strop.core.problems.problem import Check, Problem, Releases, Sighting
from strop.engine import diagnose, gate
from strop.engine.evidence import scope_of
from strop.engine.memory import MemoryAgent
from strop.engine.memory.cases import MemorySuspicions
from strop.errors import InputError, NotFoundError, RefusedError
from tests.helpers.agents import complaints, packed, router, topics
from tests.helpers.in_memory import ScriptedModel, local_modelled
from tests.helpers.modelled import KNOWN, READS, add_topic, by_topic, cause_for_each_topic, keyed, reading
from tests.helpers.scripted_model import one_cause, repair, scripted, section, step_of
from tests.unit.test_engine import by_examples, examples


def feedback(item):
    return Feedback(**item)


async def standings(agent):
    releases = await agent.problems.releases()
    return [rules.standing(problem, releases) for problem in rules.current(agent.problems.known)]


async def statuses(agent):
    return [each.status for each in await standings(agent)]


async def fixed_agent(**manifest):
    """Refunds are its one problem, and v2 has fixed that."""
    agent = local_modelled(by_topic(), **manifest)
    agent.publish((await agent.improve()).proposal)
    return agent


async def register(agent, files):
    """As the service does: the edit goes live at once, and is checked afterwards."""
    version = agent.publish(agent.files | packed(files))
    order = m.TrialOrder(ref=agent.ref, child="check", base=version, version=version, time_budget=60, problems=True)
    await gate.trial(agent.ports, order)


def without_refunds(agent):
    return {"prompt.md": agent.files["prompt.md"].text.replace("refunds", "payments")}


def asked(agent, step):
    return [request for request in agent.model.requests if step_of(request) == step]


async def test_a_status_follows_the_proposal_and_the_versions():
    agent = local_modelled(by_topic())
    proposal = (await agent.improve()).proposal
    seen = await statuses(agent)
    for change in (
        lambda: setattr(agent.history, "waiting_cycle", 1),
        lambda: setattr(agent.history, "waiting_cycle", None),  # rejected
        lambda: agent.publish(proposal),
        lambda: setattr(agent, "live", 1),  # reverted
    ):
        change()
        seen += await statuses(agent)
    assert seen == ["open", "fix_waiting", "open", "fixed", "open"]


def test_a_fix_is_not_done_while_it_rolls_out():
    problem = Problem(id=1, summary="s", severity="low", checks=[Check(snapshot="b", mends=True, cases=["c"])])
    found = [rules.standing(problem, Releases({1: "a", 2: "b"}, in_stages)) for in_stages in (True, False)]
    assert [(each.status, each.regression) for each in found] == [("fix_waiting", ["c"]), ("fixed", ["c"])]


async def test_a_publish_fixes_only_what_it_mends():
    only_cards = repair(edits=[{"file": "prompt.md", "search": "", "replace": "cards\n"}])
    agent = local_modelled(by_topic(only_cards), feedback=keyed())
    cycle = await agent.improve()
    agent.publish(cycle.proposal)
    mended = [problem.summary.split()[0] in cycle.files["prompt.md"] for problem in agent.problems.known]
    assert sorted(mended) == [False, False, True]
    assert await statuses(agent) == ["fixed" if each else "open" for each in mended]


async def test_a_rule_finds_the_same_problem_whatever_its_count():
    agent = by_examples()
    for start in (0, 40):
        agent.feedback(*map(feedback, complaints("refunds", 40, start)))
        await agent.cycle()
    (problem,) = agent.problems.known
    assert problem.summary == "answers 'unknown' where 'refunds' is expected"
    assert set(problem.cases) == {case.id for case in await agent.cases.study(1_000) if case.complaint}


@pytest.mark.parametrize("clue", ["named", "shared cases", "summary", "none"])
async def test_the_analysts_cause_joins_a_known_problem(clue):
    def analysis(request):
        (cause,) = one_cause(request)["causes"]
        if known := section(request, "known_problems"):
            if clue != "shared cases":
                cause["cases"] = [f["id"] for f in section(request, "failures") if f["expected"] == "loans"]
            cause["summary"] = cause["summary"].upper() if clue == "summary" else "In other words."
            cause["problem"] = known[0]["problem"] if clue == "named" else 77
        return {"causes": [cause], "worth_fixing": []}

    agent = local_modelled(scripted(analysis=analysis))
    await agent.improve()
    agent.send(complaints("loans"))
    await agent.improve()
    assert len(agent.problems.known) == (2 if clue == "none" else 1)


async def test_a_retried_diagnosis_adds_nothing_twice():
    agent = local_modelled(by_topic(), feedback=keyed())
    order = m.CycleOrder(ref=agent.ref, child="c", base=1, cycle=1, time_budget=60)
    await diagnose.diagnose(agent.ports, order)
    before = [problem.model_copy(deep=True) for problem in agent.problems.known]
    agent.ports.of_cycle(1).values[Diagnosis.KEY]["filed"] = False  # as if it died before it had noted that
    await diagnose.diagnose(agent.ports, order)
    assert (len(before), agent.problems.known) == (3, before)


async def test_a_summary_is_masked():
    agent = by_examples()
    agent.feedback(feedback({"input": "who pays", "output": "ann@example.com", "expected": "billing"}))
    await agent.cycle()
    assert "ann@example.com" not in agent.problems.known[0].summary


async def test_a_proposal_that_brings_a_problem_back_is_worse_until_the_owner_allows_it():
    agent = await fixed_agent()
    (now,) = await standings(agent)  # only its regression cases are left to tell
    agent.cases.cases = {name: c for name, c in agent.cases.cases.items() if name in now.regression or not c.complaint}
    cycle = await agent.improve(without_refunds(agent))
    assert (cycle.verdict, "brings back problem 1 (refunds is unknown)" in cycle.reason) == ("worse", True)
    assert (cycle.evidence.verdict, await statuses(agent)) == ("worse", ["fixed"])
    rules.ignore(agent.problems.known[0], "ann", "payments has taken over")
    assert (await agent.improve(without_refunds(agent))).verdict == "unsure"


async def test_a_proposal_that_cannot_afford_the_regression_cases_waits_for_a_person():
    agent = await fixed_agent()
    agent.history.checkpoints(m.cycle_scope(2)).withheld = manifest_of(agent.files).budget.runs
    assert "has not met the regression cases" in (await agent.improve(without_refunds(agent))).concerns


async def test_a_flaky_regression_case_is_no_harm():
    draws, folder = random.Random(0), router(may_change={"topics.txt": "prompt"})

    def answer(files, ticket):
        known = ticket.split()[0] in files["topics.txt"].text.split()
        return ticket.split()[0] if known and draws.random() < 0.6 else "unknown"

    agent = MemoryAgent(packed(folder | topics("refunds")), answer)
    agent.feedback(*map(feedback, complaints("refunds", 3)))
    cases = [case.id for case in agent.cases.cases.values() if case.complaint]
    check = Check(snapshot=agent.history.published[1].snapshot, mends=True, cases=cases)
    agent.problems.known.append(Problem(id=1, summary="s", severity="high", checks=[check]))
    repeated = 0
    for number in range(15):
        snapshot = await agent.history.save(packed(folder | topics("refunds", f"other{number}")))
        assert "brings back" not in (await agent.cycle(m.Plan(snapshot=snapshot, by="ann"))).proposal.judgement.reason
        repeated += bool(
            await agent.ports.checkpoints(scope_of(check.snapshot, snapshot)).scores(f"{snapshot}#problems 1")
        )
    assert repeated


def test_regression_cases_are_bounded_and_the_gravest_problems_come_first():
    problems = [
        Problem(
            id=number,
            summary="s",
            severity="fatal" if number == 200 else "low",
            checks=[Check(snapshot="a", mends=True, cases=[f"{number}/{place}" for place in range(3)])],
        )
        for number in range(1, 201)
    ]
    rounds = [checking.first_round(checking.fixed(problems, Releases({1: "a"}), name)) for name in ("b", "c")]
    assert [(len(each), each[0]) for each in rounds] == [(checking.MOST_REGRESSION_CASES, "200/0")] * 2
    assert set(rounds[0]) != set(rounds[1])


async def test_an_owners_edit_brings_a_problem_back_and_reverting_it_fixes_it_again():
    agent = await fixed_agent()
    await register(agent, {"notes.md": "no harm"})
    assert await statuses(agent) == ["fixed"]
    await register(agent, without_refunds(agent))
    (now,) = await standings(agent)
    assert (now.status, now.returned_in) == ("returned", 4)
    assert "has come back in v4" in agent.history.entries["problem_returned", "1/4"]
    agent.live = 3
    assert await statuses(agent) == ["fixed"]


async def test_an_owners_edit_fixes_a_problem():
    agent = by_examples()
    agent.feedback(*map(feedback, [*complaints("refunds"), *complaints("loans", 20)]))
    await agent.cycle()
    await register(agent, {"examples.jsonl": agent.files["examples.jsonl"].text + examples(["refunds"])})
    assert await statuses(agent) == ["fixed", "open"]


@pytest.mark.parametrize(("about", "status"), [(1, "fixed"), (2, "returned")])
async def test_only_reports_on_a_version_with_the_fix_reopen_a_problem(about, status):
    agent = await fixed_agent()
    agent.live = about
    agent.send([{"input": f"Refund {number}", "output": "unknown", "expected": "refunds"} for number in range(20)])
    agent.live = 2
    await agent.improve()
    assert await statuses(agent) == [status]


async def test_an_ignored_problem_costs_nothing_and_is_still_counted():
    agent = local_modelled(by_topic())
    await agent.improve()
    (problem,) = agent.problems.known
    rules.ignore(problem, "ann", "not ours")
    agent.model.requests.clear()
    assert "ignored" in (await agent.improve()).reason
    assert not agent.model.requests

    known = len(problem.cases)
    agent.send([*complaints("refunds", 40, 40), *complaints("loans")])
    cycle = await agent.improve()
    assert {failure["expected"] for call in asked(agent, "mechanic") for failure in section(call, "failures")} == {
        "loans"
    }
    assert ("refunds" in cycle.files["prompt.md"], len(problem.cases) > known) == (False, True)


async def test_no_example_is_learned_for_an_ignored_problem():
    agent = by_examples()
    agent.feedback(*map(feedback, complaints("refunds")))
    await agent.cycle()
    rules.ignore(problem := agent.problems.known[0], "ann", "not ours")
    known = len(problem.cases)
    agent.feedback(*map(feedback, [*complaints("refunds", 40, 40), *complaints("loans")]))
    learned = (await agent.history.files((await agent.cycle()).proposal.snapshot))["examples.jsonl"].text
    assert ("loans" in learned, "refunds" in learned, len(problem.cases) > known) == (True, False, True)


@pytest.mark.parametrize("strategy", ["iterative", "evolutionary"])
async def test_the_problem_to_fix_next_comes_first_whatever_the_analyst_says(strategy):
    wanted = []

    def analysis(request):
        return cause_for_each_topic(request) | {"worth_fixing": wanted}

    items = [*keyed(["cards", "loans"]), *keyed(["refunds"], 8)]
    agent = local_modelled(scripted(add_topic, analysis=analysis), feedback=items, search={"strategy": strategy})
    await agent.improve()
    rules.put_next(agent.problems.known, problem := agent.problems.known[2], await agent.problems.releases())
    wanted += [1, 2]
    await agent.improve()
    assert {failure["expected"] for failure in section(asked(agent, "mechanic")[0], "failures")} == {"refunds"}
    assert (len(asked(agent, "mechanic")) > 1, problem.next) == (True, False)


@pytest.mark.parametrize(("where", "reach"), [("agent.py, line 3", "frozen"), ("Outside", "outside")])
async def test_a_problem_that_strop_may_not_fix_stays_with_its_advice(where, reach):
    def analysis(request):
        causes = [cause | {"where": where} for cause in one_cause(request)["causes"]]
        return {"causes": causes, "worth_fixing": [], "advice": "Mend the parser."}

    agent = local_modelled(scripted(analysis=analysis))
    await agent.improve()
    (problem,) = agent.problems.known
    assert (problem.out_of_reach, problem.advice, await statuses(agent)) == (reach, "Mend the parser.", ["open"])


async def judged_agent(runs, output, **manifest):
    """Nobody has rated its runs, none of which has an expected answer."""

    def grade(request):
        return {"explanation": "e", "score": float("unknown" not in section(request, "answer")[0])}

    class Model(ScriptedModel):
        async def ask(self, task, system, user, schema, **options):
            if "score" in schema.model_fields:
                return schema(**grade(SimpleNamespace(text="\n".join(user))))
            return await super().ask(task, system, user, schema, **options)

    analysis = scripted(analysis=lambda request: one_cause(request) | {"worth_fixing": []})
    agent = local_modelled(model=Model(analysis), feedback=[], scorer="judge", purpose="Route.", **manifest)
    for number in range(runs):
        run = Run(id=number, version=1, input=f"refunds {'abcdefgh'[number % 8] * (3 + number)}", output=output)
        agent.cases.add_run(manifest_of(agent.files), run, agent.clock())
    return agent


@pytest.mark.parametrize("found_by", ["scan", "sandbox"])
async def test_an_unrated_failure_is_suspected_and_guards_its_fix_after_its_run_has_gone(found_by):
    if found_by == "scan":
        agent = await judged_agent(9, "unknown", scan={"runs_per_day": 9}, trial={"unrated": 0})
        await agent.scan()
    else:
        agent = await judged_agent(40, "billing")  # which no rule marks
    await agent.improve()
    (problem,) = agent.problems.known
    assert problem.cases and all(member.suspected_run for member in problem.cases.values())
    assert {member.in_sandbox for member in problem.cases.values()} == {found_by == "sandbox"}
    await register(agent, {"prompt.md": agent.files["prompt.md"].text + "refunds"})
    assert await statuses(agent) == ["fixed"]

    agent.cases.runs.clear()  # they have expired, and the sample has moved on
    agent.cases.suspicions = MemorySuspicions(agent.cases.runs)
    agent.cases.cases = {name: replace(case, retired=True) for name, case in agent.cases.cases.items()}
    await register(agent, without_refunds(agent))
    assert await statuses(agent) == ["returned"]


@pytest.mark.parametrize(("is_back", "detail"), [(True, "came back in v2, which had fixed it"), (False, "fixed in v2")])
async def test_suspected_failures_reopen_a_problem_only_if_its_regression_cases_fail(monkeypatch, is_back, detail):
    drifting = "import os\n" + READS.replace("in KNOWN else", "in KNOWN and not os.getenv('DRIFTED') else")
    setup = reading("prompt.md", "prompt", f"{KNOWN} ", drifting)
    agent = await judged_agent(9, "unknown", setup=setup, scan={"runs_per_day": 50}, trial={"unrated": 0})
    await agent.scan()
    await agent.improve()
    await register(agent, {"prompt.md": agent.files["prompt.md"].text + "refunds"})
    assert await statuses(agent) == ["fixed"]
    monkeypatch.setenv("DRIFTED", "yes" * is_back)
    for word in ("soon", "late", "again"):
        run = Run(id=word, version=2, input=f"refunds {word}", output="unknown")
        agent.cases.add_run(manifest_of(agent.files), run, agent.clock())
    await agent.improve()
    assert [each.detail for each in await standings(agent)] == [detail]


@pytest.mark.parametrize(
    ("checks", "status", "detail"),
    [
        ([], "open", "seen only on v2, which was reverted, but not yet shown to be gone"),
        ([Check(snapshot="a", mends=False)], "open", "last seen on v1"),
        ([Check(snapshot="a", mends=True)], "fixed", "gone since v2 was reverted"),
    ],
)
def test_a_problem_of_a_reverted_version_says_what_the_live_one_does(checks, status, detail):
    seen = [Sighting(cycle=1, version=2, snapshot="b")]
    problem = Problem(id=1, summary="s", severity="low", sightings=seen, checks=checks)
    now = rules.standing(problem, Releases({1: "a"}, reverted={2: "b"}))
    assert (now.status, now.detail) == (status, detail)


def test_merged_problems_are_fixed_only_if_both_were():
    seen, releases = [Sighting(cycle=1, version=1, snapshot="a")], Releases({1: "a", 2: "b"})
    problems = [Problem(id=number, summary=f"p{number}", severity="low", sightings=seen) for number in (1, 2, 3)]
    for problem in problems[:2]:
        problem.note(Check(snapshot="b", mends=True, cases=[problem.summary]))
    first, second, third = problems
    rules.merge(problems, first, second, releases)
    assert rules.standing(second, releases).regression == ["p1", "p2"]
    rules.merge(problems, second, third, releases)
    assert (rules.standing(third, releases).status, rules.current(problems)) == ("open", [third])
    assert rules.find(problems, 1, "router", follow=True) is third
    with pytest.raises(RefusedError, match="merged into problem 3"):
        rules.find(problems, 1, "router")
    with pytest.raises(NotFoundError, match="no problem 9"):
        rules.find(problems, 9, "router")
    with pytest.raises(InputError, match="itself"):
        rules.merge(problems, third, third, releases)


@pytest.mark.parametrize("source", [0, 1])
def test_a_problem_that_has_returned_is_not_fixed_by_merging_it_with_a_fixed_one(source):
    seen, releases = [Sighting(cycle=1, version=1, snapshot="a")], Releases({1: "a", 2: "b", 3: "c"})
    problems = [Problem(id=number, summary=f"p{number}", severity="low", sightings=seen) for number in (1, 2)]
    for problem in problems:
        problem.note(Check(snapshot="b", mends=True, cases=[problem.summary]))
    problems[0].note(Check(snapshot="c", mends=False, cases=["p1"]))
    rules.merge(problems, problems[source], problems[1 - source], releases)
    now = rules.standing(problems[1 - source], releases)
    assert (now.status, now.returned_in) == ("returned", 3)


def test_problems_that_two_versions_fixed_both_keep_regression_cases_when_merged():
    seen, releases = [Sighting(cycle=1, version=1, snapshot="a")], Releases({1: "a", 2: "b", 3: "c"})
    problems = [Problem(id=number, summary=f"p{number}", severity="low", sightings=seen) for number in (1, 2)]
    for problem, snapshot in zip(problems, "bc", strict=True):
        problem.note(Check(snapshot=snapshot, mends=True, cases=[problem.summary]))
    rules.merge(problems, *problems, releases)
    assert rules.standing(problems[1], releases).regression == ["p1", "p2"]
