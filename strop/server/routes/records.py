"""Routes that search and export an agent's runs, feedback and cases, and that add, fix and retire a case."""

import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from strop.core.agent.manifest import Manifest
from strop.core.explain.record_filters import CaseFilter, FeedbackFilter, RunFilter
from strop.core.feedback import case_edits
from strop.core.feedback.cases import Case, case_id, is_heard
from strop.core.feedback.conversations import before_answer
from strop.core.feedback.items import RunId, Value
from strop.core.feedback.split import Split
from strop.core.trial.actions import EXPECTED, FORBIDDEN, Actions
from strop.core.trial.scoring import matches, needs_expected
from strop.core.values import Json, clip
from strop.errors import InputError, NotFoundError
from strop.server.context import About, Subject
from strop.server.routes import audit
from strop.store import agents, audit_log, browsing, cases, intake, suspicions, tallies
from strop.store.database import Db, lock_cases, transaction

router = APIRouter(prefix="/v1/agents/{agent}")


class NewCase(BaseModel, extra="forbid"):
    run: RunId
    expected: Value = None  # by default the run's latest correction, or else what it answered
    critical: bool | None = None


@dataclass(frozen=True)
class Rated:
    """A run, what has been said of it, and its case."""

    run: dict[str, Json]
    seq: int
    asked: Json  # its input as a case has it
    manifest: Manifest
    said: list[case_edits.Said]  # by those whom the loop hears, and by the caller
    case: Case | None  # one that is in use, or that a person has retired

    @property
    def output(self) -> Json:
        return None if self.run["error"] else self.run["output"]

    @property
    def right_answer(self) -> Json:
        return case_edits.right_answer(self.manifest, self.output, self.said)

    @property
    def not_applied(self) -> str | None:
        found = case_edits.correction(self.said)
        return case_edits.why_not_applied(self.case, found.item.expected, read=found.read) if found else None


@router.get("/runs")
async def runs(about: About, wanted: Annotated[RunFilter, Query()]) -> browsing.Page:
    """Runs, newest first. A page may be short or empty and still have a `next`: it reads for a bounded time."""
    return await browsing.runs(about.pool, about.ref, wanted)


@router.get("/run")
async def run(about: About, name: Annotated[RunId, Query(alias="id")]) -> dict[str, Json]:
    """One run in full, with the latest feedback on it, and the id of the case for its input if there is one.

    If that case has not taken the run's correction, `not_applied` says why.
    """
    found = await rated(about, name)
    said = await browsing.feedback(about.pool, about.ref, FeedbackFilter(run=name))
    await suspicions.shown(about.pool, about.ref, [found.run])
    return found.run | {"feedback": said.items, "case": found.case and found.case.id, "not_applied": found.not_applied}


@router.get("/feedback")
async def feedback(about: About, wanted: Annotated[FeedbackFilter, Query()]) -> browsing.Page:
    """Feedback, newest first, and paged as runs are."""
    return await browsing.feedback(about.pool, about.ref, wanted)


@router.get("/feedback-item")
async def feedback_item(about: About, name: Annotated[RunId, Query(alias="id")]) -> dict[str, Json]:
    """One item in full. If its case has not taken its correction, `not_applied` says why."""
    if not (found := await browsing.feedback_item(about.pool, about.ref, name)):
        raise NotFoundError(f"{about.ref.agent} has no feedback {clip(name)!r}.")
    actions = Actions(found.get(EXPECTED), found.get(FORBIDDEN))
    if (found["expected"] is None and not actions) or found["replaced"]:
        return found | {"not_applied": None}
    name = found["case"]
    if not found["read"] and found["input"] is not None:
        run = found["run"] and await browsing.run(about.pool, about.ref, found["run"])
        manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
        name = case_id(await _asked(about, manifest, (run or {}) | found))
    known = (await cases.by_id(about.pool, about.ref, [name] if name else [])).get(name)
    why = case_edits.why_not_applied(known, found["expected"], read=found["read"])
    why = why or case_edits.why_not_listed(known, actions)
    return found | {"case": name if why else found["case"], "not_applied": why}


@router.get("/cases")
async def list_cases(about: About, wanted: Annotated[CaseFilter, Query()]) -> browsing.Page:
    """Cases, newest first, and paged as runs are. Held-out cases are among them, so show them to no proposer."""
    return await browsing.cases(about.pool, about.ref, wanted)


@router.get("/cases/{name}")
async def case(about: About, name: RunId) -> dict[str, Json]:
    """One case in full."""
    return _shown(await _case(about.pool, about, name))


@router.post("/cases")
async def add_case(about: About, body: NewCase) -> dict[str, Json]:
    """Make a run a case, with its conversation and tool calls. If its input is a case already, that one is changed."""
    about_run = await rated(about, body.run)
    found, asked, manifest, output = about_run.run, about_run.asked, about_run.manifest, about_run.output
    expected = about_run.right_answer if body.expected is None else body.expected
    if asked is None:
        raise InputError("That run was sent without its input, so it cannot be run again as a case.")
    if expected is None and needs_expected(manifest):
        fault = "gave no answer" if output is None else "was rated bad, and not corrected"
        raise InputError(f"That run {fault}. Say which answer is expected.")
    failed = output is None or expected is None or not (expected == output or matches(manifest, expected, output))
    async with transaction(about.pool) as db:
        await lock_cases(db, about.ref)
        old = (await cases.by_id(db, about.ref, [case_id(asked)])).get(case_id(asked))
        split = await cases.split_for(db, about.ref, [(asked, found["conversation"])])
        new = split.place(old, asked, found["conversation"])
        if old and not (old.retired or old.unrated):
            change = case_edits.Change(expected=old.expected if expected is None else expected, critical=body.critical)
            new = case_edits.changed(old, change, about.name)
            if new.expected != old.expected and found["tool_calls"] and new.source != "suite":
                new = replace(new, tool_calls=found["tool_calls"])  # an answer is right for what the tools said then
            said = " and ".join(case_edits.differences(old, new))
        else:
            # One that is picked because the agent failed is no sample of traffic.
            blank = new if new.struck else Case(new.id, new.input, new.held_out, new.seq, "import", complaint=failed)
            change = case_edits.Change(expected=expected, critical=body.critical, retired=False)
            new = replace(
                case_edits.changed(blank, change, about.name),
                key=found["key"],
                tool_calls=found["tool_calls"] or [],
                failed_on=found["version"] if failed else None,
                output=output,
                run=body.run,
                overrules=blank.overrules,
            )
            said = f"is made from run {clip(body.run)!r}"
        await _record(db, about, old, new, said, split)
    about.workflow_client.outbox_filled()
    return _shown(new)


@router.patch("/cases/{name}")
async def change_case(about: About, name: RunId, body: case_edits.Change) -> dict[str, Json]:
    """Fix, retire or restore a case. It stays on its side of the split."""
    return await edit_case(about, name, lambda _: body)


async def edit_case(about: Subject, name: str, decide: Callable[[Case], case_edits.Change]) -> dict[str, Json]:
    """`decide` is given the case as it is now, and nobody else can change it meanwhile."""
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    async with transaction(about.pool) as db:
        await lock_cases(db, about.ref)
        old = await _case(db, about, name)
        new = case_edits.changed(old, decide(old), about.name)
        if new.expected is None and old.expected is not None and needs_expected(manifest):
            raise InputError(f"The scorer of {about.ref.agent} needs an expected answer. Give one, or retire the case.")
        await _record(db, about, old, new, " and ".join(case_edits.differences(old, new)))
    about.workflow_client.outbox_filled()
    return _shown(new)


async def _record(db: Db, about: Subject, old: Case | None, new: Case, said: str, split: Split | None = None) -> None:
    if said:
        counts = await cases.save(db, about.ref, [new], {old.id: old} if old else {}, split)
        if old and await cases.is_evidence(db, about.ref, old):
            # Even a settled verdict may rest on it. This mark holds a waiting proposal until it is weighed again.
            counts[tallies.CRITICAL_MARK] += 1
        await audit_log.write(db, about.ref, uuid.uuid4().hex, "case", f"case {new.id} {said}", by=about.name)
        await intake.request_wake(db, about.ref)
        await tallies.add(db, about.ref, counts)


async def _case(db: Db, about: Subject, name: str) -> Case:
    if not (found := (await cases.by_id(db, about.ref, [name])).get(name)):
        raise NotFoundError(
            f"{about.ref.agent} has no case {clip(name)!r}. `strop cases {about.ref.agent}` lists them."
        )
    return found


async def rated(about: Subject, name: str) -> Rated:
    if not (found := await browsing.run(about.pool, about.ref, name)):
        raise NotFoundError(f"{about.ref.agent} has no run {clip(name)!r}. `strop runs {about.ref.agent}` lists them.")
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    asked = await _asked(about, manifest, found)
    seq = found.pop("seq")
    said = [
        each
        for each in await browsing.said_of(about.pool, about.ref, name)
        if each.outcome or is_heard(manifest, each.item) or each.item.author == about.name
    ]
    known = await cases.by_id(about.pool, about.ref, [] if asked is None else [case_id(asked)])
    in_use = [case for case in known.values() if case.struck or not (case.retired or case.unrated)]
    return Rated(found, seq, asked, manifest, said, next(iter(in_use), None))


async def _asked(about: Subject, manifest: Manifest, record: dict[str, Json]) -> Json:
    """The input of a run or of feedback, as a case has it."""
    turn, place = before_answer(record["input"], record["output"]), (record.get("conversation"), record.get("seq"))
    return await intake.as_agent_takes(about.pool, about.ref, manifest, turn, *place)


def _shown(found: Case) -> dict[str, Json]:
    return {name: value for name, value in asdict(found).items() if name != "overrules"}


@router.get("/exports")
async def export_rows(
    about: About, kind: Annotated[Literal["feedback", "cases"], Query(alias="as")] = "feedback"
) -> StreamingResponse:
    """A stream of JSON Lines, as `/imports` takes them."""
    await audit.note(about, "exported", f"exported the {kind}")
    return StreamingResponse(browsing.json_lines(about.pool, about.ref, kind), media_type="application/jsonl")
