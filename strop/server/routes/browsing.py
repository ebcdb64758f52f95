"""Routes that search an agent's runs, feedback and cases, and that add, fix and retire a case."""

import uuid
from dataclasses import asdict, replace
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict

from strop.core.explain.browsing import CaseFilter, FeedbackFilter, RunFilter
from strop.core.feedback import corrections
from strop.core.feedback.cases import Case, case_id
from strop.core.feedback.conversations import before_answer
from strop.core.feedback.corrections import Change
from strop.core.feedback.items import RunId, Value
from strop.core.feedback.split import Split
from strop.core.trial.scoring import matches, needs_expected
from strop.core.values import Json, clip
from strop.errors import InputError, NotFoundError
from strop.server.context import About, Subject
from strop.store import agents, browsing, cases, intake, journal, tallies
from strop.store.browsing import Page
from strop.store.database import Db, lock_cases, transaction

router = APIRouter(prefix="/v1/agents/{agent}")


class NewCase(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: RunId
    expected: Value = None  # by default, what the run answered
    critical: bool | None = None


@router.get("/runs")
async def runs(about: About, wanted: Annotated[RunFilter, Query()]) -> Page:
    """Runs, newest first. A page may be short or empty and still have a `next`: it reads for a bounded time."""
    return await browsing.runs(about.pool, about.ref, wanted)


@router.get("/run")
async def run(about: About, name: Annotated[RunId, Query(alias="id")]) -> dict[str, Json]:
    """One run in full, with the latest feedback on it, and the id of the case for its input if there is one."""
    found, asked = await _run_and_input(about, name)
    known = await cases.by_id(about.pool, about.ref, [] if asked is None else [case_id(asked)])
    said = await browsing.feedback(about.pool, about.ref, FeedbackFilter(run=name))
    in_use = [case.id for case in known.values() if case.struck or not (case.retired or case.unrated)]
    return found | {"feedback": said.items, "case": next(iter(in_use), None)}


@router.get("/feedback")
async def feedback(about: About, wanted: Annotated[FeedbackFilter, Query()]) -> Page:
    """Feedback, newest first, and paged as runs are."""
    return await browsing.feedback(about.pool, about.ref, wanted)


@router.get("/feedback-item")
async def feedback_item(about: About, name: Annotated[RunId, Query(alias="id")]) -> dict[str, Json]:
    """One item in full."""
    if not (found := await browsing.feedback_item(about.pool, about.ref, name)):
        raise NotFoundError(f"{about.ref.agent} has no feedback {clip(name)!r}.")
    return found


@router.get("/cases")
async def list_cases(about: About, wanted: Annotated[CaseFilter, Query()]) -> Page:
    """Cases, newest first, and paged as runs are. Held-out cases are among them, so show them to no proposer."""
    return await browsing.cases(about.pool, about.ref, wanted)


@router.get("/cases/{name}")
async def case(about: About, name: RunId) -> dict[str, Json]:
    """One case in full."""
    return _shown(await _case(about.pool, about, name))


@router.post("/cases")
async def add_case(about: About, body: NewCase) -> dict[str, Json]:
    """Make a run a case, with its conversation and tool calls. If its input is a case already, that one is changed."""
    found, asked = await _run_and_input(about, body.run)
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    output = None if found["error"] else found["output"]
    expected = output if body.expected is None else body.expected
    if asked is None:
        raise InputError("That run was sent without its input, so it cannot be run again as a case.")
    if expected is None and needs_expected(manifest):
        raise InputError("That run gave no answer. Say which answer is expected.")
    failed = output is None or (body.expected is not None and not matches(manifest, expected, output))
    async with transaction(about.pool) as db:
        await lock_cases(db, about.ref)
        old = (await cases.by_id(db, about.ref, [case_id(asked)])).get(case_id(asked))
        split = await cases.split(db, about.ref, [(asked, found["conversation"])])
        new = split.place(old, asked, found["conversation"])
        if old and not (old.retired or old.unrated):
            new = corrections.changed(old, Change(expected=expected, critical=body.critical), about.name)
            said = " and ".join(corrections.differences(old, new))
        else:
            # One that is picked because the agent failed is no sample of traffic.
            blank = new if new.struck else Case(new.id, new.input, new.held_out, new.seq, "import", complaint=failed)
            change = Change(expected=expected, critical=body.critical, retired=False)
            new = replace(
                corrections.changed(blank, change, about.name),
                key=found["key"],
                tool_calls=found["tool_calls"] or [],
                failed_on=found["version"] if failed else None,
                output=output,
                run=body.run,
                overrules=blank.overrules,
            )
            said = f"is made from run {clip(body.run)!r}"
        await _record(db, about, old, new, said, split)
    about.conductor.outbox_filled()
    return _shown(new)


@router.patch("/cases/{name}")
async def change_case(about: About, name: RunId, body: Change) -> dict[str, Json]:
    """Fix, retire or restore a case. It stays on its side of the split."""
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    async with transaction(about.pool) as db:
        await lock_cases(db, about.ref)
        old = await _case(db, about, name)
        new = corrections.changed(old, body, about.name)
        if new.expected is None and old.expected is not None and needs_expected(manifest):
            raise InputError(f"The scorer of {about.ref.agent} needs an expected answer. Give one, or retire the case.")
        await _record(db, about, old, new, " and ".join(corrections.differences(old, new)))
    about.conductor.outbox_filled()
    return _shown(new)


async def _record(db: Db, about: Subject, old: Case | None, new: Case, said: str, split: Split | None = None) -> None:
    if said:
        counts = await cases.save(db, about.ref, [new], {old.id: old} if old else {}, split)
        if old and (old.held_out or old.critical):
            # Even a settled verdict may rest on it. This mark holds a waiting proposal until it is weighed again.
            counts[tallies.CRITICAL_MARK] += 1
        await journal.write(db, about.ref, uuid.uuid4().hex, "case", f"case {new.id} {said}", by=about.name)
        await intake.request_wake(db, about.ref)
        await tallies.add(db, about.ref, counts)


async def _case(db: Db, about: Subject, name: str) -> Case:
    if not (found := (await cases.by_id(db, about.ref, [name])).get(name)):
        raise NotFoundError(
            f"{about.ref.agent} has no case {clip(name)!r}. `strop cases {about.ref.agent}` lists them."
        )
    return found


async def _run_and_input(about: Subject, name: str) -> tuple[dict[str, Json], Json]:
    """A run, and its input as a case has it."""
    if not (found := await browsing.run(about.pool, about.ref, name)):
        raise NotFoundError(f"{about.ref.agent} has no run {clip(name)!r}. `strop runs {about.ref.agent}` lists them.")
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    turn, seq = before_answer(found["input"], found["output"]), found.pop("seq")
    return found, await intake.as_agent_takes(about.pool, about.ref, manifest, turn, found["conversation"], seq)


def _shown(found: Case) -> dict[str, Json]:
    return {name: value for name, value in asdict(found).items() if name != "overrules"}
