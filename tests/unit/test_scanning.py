"""Scanning on in-memory ports."""

import asyncio
import json
import re
import runpy
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from strop.core.agent.manifest import manifest_of
from strop.core.agent.snapshot import File
from strop.core.diagnose import scanning
from strop.core.diagnose.scanning import DAY, Fired, Found, Rounds
from strop.core.feedback.items import Feedback, Run
from strop.core.messages import Ref
from strop.engine.memory import MemoryAgent
from strop.errors import BadRequestError, InputError, OutageError, UnusableReplyError
from strop.store.suspicions import mark

NOW = datetime(2026, 1, 1, tzinfo=UTC)
PLAIN = 'name = "a"\npurpose = "Help."\nentry = "a.py:f"\nmay_change = {"p.md" = "prompt"}\n'
MODELS = 'models = {default = "m"}\n'


def folder(more):
    return {"strop.toml": File((PLAIN + more).encode()), "a.py": File(b""), "p.md": File(b"Help.")}


class Scanned:
    """An agent and its judge, which finds every answer bad but "good"."""

    def __init__(self, outputs, most=10, faults=None):
        files = folder(f"{MODELS}scan = {{runs_per_day = {most}}}")
        self.manifest, self.agent = manifest_of(files), MemoryAgent(files, lambda *_: "", model=self)
        self.agent.clock, self.read, self.faults = lambda: NOW, [], faults or {}
        for number, output in enumerate(outputs):
            self.agent.cases.add_run(self.manifest, Run(id=number, version=1, input=number, output=output), NOW)

    async def ask(self, task, system, user, schema, **_):
        shown = {name: json.loads(text) for name, text in re.findall(r'<data name="(\w+)">\n(.*)', user[0])}
        if fault := self.faults.pop(len(self.read), None):
            raise fault
        if shown["answer"] == "too long":
            raise BadRequestError("The prompt is too long.")
        self.read.append(shown["input"])
        return schema(explanation="Why.", score=float(shown["answer"] == "good"))


def test_a_judge_needs_a_model_and_rules_do_not():
    assert manifest_of(folder("scan = {runs_per_day = 0}")).scan
    with pytest.raises(InputError, match=r"\[scan\] needs a model"):
        manifest_of(folder("scan = {}"))


async def test_the_lottery_ignores_how_runs_went_and_the_marked_get_the_rest_of_the_day():
    quiet, troubled = Scanned(["good"] * 100), Scanned(["good", "I don't know"] * 50)
    for each in (quiet, troubled, troubled):
        await each.agent.scan()
    assert (len(quiet.read), len(troubled.read)) == (8, 10)
    assert troubled.read[:8] == quiet.read
    assert all(number % 2 for number in troubled.read[8:])
    assert len(troubled.agent.cases.suspicions.found(1, None).drawn) == 8
    troubled.agent.clock = lambda: NOW + DAY
    await troubled.agent.scan()
    assert 10 < len(set(troubled.read)) == len(troubled.read) <= 20


async def test_rating_the_suspected_runs_does_not_lower_the_rate():
    left, rated = (Scanned(["good", "I don't know"] * 50) for _ in range(2))
    for number in range(1, 100, 2):
        rated.agent.cases.add_feedback(rated.manifest, Feedback(run=number, score=0, picked_as="suspected"), 1, NOW)
    for each in (left, rated):
        await each.agent.scan()
    assert rated.read == left.read[:8]  # and none is read for its mark
    assert rated.agent.cases.suspicions.found(1, None).drawn == left.agent.cases.suspicions.found(1, None).drawn


@pytest.mark.parametrize("wrap", [list, lambda messages: {"messages": messages}])
async def test_the_rules_read_one_long_conversation_without_holding_up_the_server(wrap):
    turns = [{"role": ("user", "assistant")[number % 2], "content": f"Order {number}"} for number in range(201)]
    other_request = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().call_soon(other_request.set_result, None)
    await mark(None, Ref(workspace="w", agent="a"), [Run(id="long", input=wrap(turns), output="Sent.")], ())
    assert other_request.done()


async def test_an_outage_loses_nothing_and_a_bad_reply_is_not_asked_for_again():
    scanned = Scanned(["bad"] * 8, faults={2: OutageError("down"), 5: UnusableReplyError("empty")})
    with pytest.raises(OutageError):
        await scanned.agent.scan()
    assert (await scanned.agent.scan()).due == "7 suspected failures"
    await scanned.agent.scan()
    assert len(set(scanned.read)) == len(scanned.read) == 7


async def test_a_run_that_the_server_refuses_holds_up_no_other():
    scanned = Scanned(["too long", "bad"] * 20, most=100)
    assert (await scanned.agent.scan()).due == "20 suspected failures"
    assert await scanned.agent.cases.suspicions.draw(100) == []


@pytest.mark.parametrize("count", [1, 40])
async def test_a_server_that_refuses_every_run_uses_up_none(count):
    scanned = Scanned(["too long"] * count, most=100)
    with pytest.raises(BadRequestError):
        await scanned.agent.scan()
    assert await scanned.agent.cases.suspicions.used() == (0, 0)


async def test_suspected_runs_are_no_ratings_and_keep_the_side_of_their_lot():
    scanned, unscanned = (Scanned(["bad"] * 80, most=100) for _ in range(2))
    await scanned.agent.scan()
    cases = scanned.agent.cases
    cases.place_suspected(scanned.manifest, 1)
    for each in (cases, unscanned.agent.cases):
        each.sample(scanned.manifest)
    moved = [case for name, case in cases.cases.items() if case.held_out != unscanned.agent.cases.cases[name].held_out]
    assert 0 < len(moved) <= scanning.STUDIED_FIRST
    studied = await cases.suspected(1)
    assert {case.id for case in studied} == {case.id for case in await cases.study(100)}
    assert (await cases.production(1), await cases.ratings(10)) == ((80, 0), [])
    scanned.agent.feedback(Feedback(run=studied[0].run, score=1))
    assert await cases.suspected(1) == studied[1:]


def test_a_steady_rate_waits_ever_longer_and_a_rise_does_not():
    def due(days, every):
        recent = [(NOW + DAY, number % every == 0) for number in range(100)]
        found = Found(15, recent + [(NOW, number % 7 == 0) for number in range(700)], [])
        return scanning.trigger(manifest_of(folder(MODELS)), found, Fired(3, NOW), NOW + days * DAY).due

    assert not due(3, every=7)
    assert due(8, every=7) == "15 suspected failures"
    assert due(1, every=3) == "15 suspected failures, a rise from 14% to 34% of runs"


def test_only_new_runs_or_an_unfinished_round_set_a_timer():
    first = NOW - 9 * DAY
    assert Rounds().next_at(0, NOW) is None
    assert Rounds().next_at(1, NOW) == NOW
    assert Rounds(first, NOW, NOW, 5).next_at(5, NOW) is None
    assert Rounds(first, NOW, NOW, 5).next_at(6, NOW) == NOW + timedelta(hours=1)
    assert Rounds(NOW, NOW).next_at(0, NOW) == NOW + timedelta(minutes=1)


def test_a_scan_brings_the_fix_sooner_and_a_good_agent_buys_few_cycles(monkeypatch):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    month = runpy.run_path(str(benchmarks / "scanning.py"))
    rows = {row.name: row for row in month["ROWS"]}
    without, scanned = (month["measure"](rows[name], range(3)) for name in ("no scan", "85% judge"))
    assert scanned["mean_day"] < without["mean_day"]
    assert month["measure"](rows["85% judge, no flaw"], [0])["cycles"] <= 5
