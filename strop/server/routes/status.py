"""Routes that tell of an agent: its status, versions, cycles and log, its quality over time, and its cost."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query

from strop.core import messages as m
from strop.core.agent import snapshot
from strop.core.announcements import Report
from strop.core.explain import quality
from strop.core.lifecycle import Status
from strop.core.propose.candidates import Choice
from strop.core.trial.gate import Evidence
from strop.core.trial.recap import Difference, Group
from strop.core.values import Json
from strop.delivery import reports
from strop.errors import NotFoundError
from strop.server import roles
from strop.server.context import About, Called
from strop.server.routes import audit
from strop.server.workflow_client import of_workspace
from strop.store import agents, audit_log, cycles, snapshots, summaries
from strop.store.checkpoints import StoredCheckpoints

router = APIRouter(prefix="/v1/agents")

Number = Annotated[int | None, Query(ge=0, lt=2**31)]
Limit = Annotated[int, Query(ge=1, le=1_000)]


@router.get("")
async def statuses(caller: Called) -> list[Status]:
    """Every agent's status.

    Past 100 agents, those at rest are read from the records, with no `last_outcome` or `rejected_signals`.
    """
    return await of_workspace(caller.pool, caller.workflow_client, caller.workspace)


@router.get("/{agent}")
async def status(about: About) -> Status:
    """What `strop status` shows: the phase, what the agent waits for, and why."""
    found = await about.workflow_client.status(about.ref)
    return roles.status_for_proposer(found) if about.is_proposer else found


@router.get("/{agent}/versions")
async def versions(about: About) -> list[dict[str, Json]]:
    """Every version, oldest first."""
    rows = await agents.versions(about.pool, about.ref)
    for row in rows:
        del row["cases_known"], row["sent"]
        row |= {
            "live": row["version"] == about.routing.live,
            "stable": row["version"] == about.routing.stable,
        }
    return rows


@router.get("/{agent}/files")
async def files(about: About, version: Number = None, proposal: bool = False) -> dict[str, Json]:
    """A version's whole folder, for its owner. By default the live one. Or the waiting proposal's, to edit."""
    if proposal:
        if not (waiting := await _proposal(about, None, default=True)):
            raise NotFoundError(f"{about.ref.agent} has no proposal waiting.")
        return {
            "version": None,
            "files": snapshot.pack(await snapshots.load(about.pool, about.workspace, waiting.snapshot)),
        }
    version = about.routing.live if version is None else version
    return {"version": version, "files": snapshot.pack(await agents.files_of(about.pool, about.ref, version))}


@router.get("/{agent}/diff")
async def diff(about: About, old: Number = None, new: Number = None, cycle: Number = None) -> dict[str, Json]:
    """A diff: by default the waiting proposal, or else what the live version changed."""
    after: snapshot.Files
    if proposal := await _proposal(about, cycle, default=old is None and new is None):
        old, after = proposal.base, await snapshots.load(about.pool, about.workspace, proposal.snapshot)
    else:
        new = about.routing.live if new is None else new
        after = await agents.files_of(about.pool, about.ref, new)
        if old is None:
            old = next(row["previous"] for row in await agents.versions(about.pool, about.ref) if row["version"] == new)
    before = {} if old is None else await agents.files_of(about.pool, about.ref, old)
    text = await asyncio.to_thread(snapshot.unified_diff, before, after)
    return {"from_version": old, "to_version": new, "cycle": proposal and proposal.cycle, "diff": text}


@router.get("/{agent}/report")
async def report(about: About, version: Number = None, cycle: Number = None) -> dict[str, Json]:
    """A report: by default the waiting proposal's, or else the live version's."""
    found: Report
    if proposal := await _proposal(about, cycle, default=version is None):
        published = (await cycles.get(about.pool, about.ref, proposal.cycle))["version"]
        found = await reports.of_proposal(about.pool, about.ref, proposal, published)
    else:
        found = await agents.report(about.pool, about.ref, about.routing.live if version is None else version)
    texts = {"text": found.terse_text(), "plain_text": found.text()}
    return found.model_dump(mode="json") | {"unproven": found.unproven} | texts


async def _proposal(about: About, cycle: int | None, *, default: bool) -> m.Proposal | None:
    if cycle is None:
        return (await cycles.loose_ends(about.pool, about.ref, about.routing.live))[2] if default else None
    if not (proposal := (await cycles.get(about.pool, about.ref, cycle))["proposal"]):
        raise NotFoundError(f"Cycle {cycle} of {about.ref.agent} has no proposal.")
    return m.Proposal.model_validate(proposal)


@router.get("/{agent}/cycles")
async def cycle_list(about: About, before: Number = None, limit: Limit = 50) -> list[dict[str, Json]]:
    """Cycles, newest first. For the next page, give the last one's number as `before`."""
    return await cycles.list_cycles(about.pool, about.ref, before=before, limit=limit)


@router.get("/{agent}/cycles/{number}/cases")
async def cycle_cases(
    about: About, number: int, group: Group = "lost", after: Number = None, limit: Limit = 50
) -> list[Difference]:
    """Cases on which the proposal and the live version differed. For more, give the last `place` as `after`."""
    await cycles.get(about.pool, about.ref, number)
    return await cycles.differences(about.pool, about.ref, number, group, after=after or 0, limit=limit)


@router.get("/{agent}/cycles/{number}")
async def cycle(about: About, number: int) -> dict[str, Json]:
    """One cycle, with its state and its verdict."""
    row = await cycles.get(about.pool, about.ref, number)
    [listed] = await cycles.list_cycles(about.pool, about.ref, before=number + 1, limit=1)
    stored = StoredCheckpoints.of_cycle(about.pool, about.ref, number)
    choice = await stored.get(Choice) or Choice()
    row |= {
        "verdict": row["proposal"] and row["proposal"]["judgement"]["verdict"],
        "share": listed["share"],
        "revert_reason": listed["revert_reason"],
        "candidates": choice.candidates,
        "evidence": await stored.get(Evidence),
    }
    return roles.cycle_for_proposer(row) if about.is_proposer else row


@router.get("/{agent}/log")
async def log(about: About, after: audit.After = None, limit: audit.Limit = 1_000) -> list[dict[str, Json]]:
    """What has happened to the agent, and who did it. Oldest first."""
    return await audit_log.read(about.pool, about.workspace, about.ref.agent, after=after, limit=limit)


@router.get("/{agent}/quality")
async def over_time(
    about: About, period: quality.Period = "all", measure: quality.Measure | None = None
) -> quality.Quality:
    """Quality over time. Feedback counts at the time of its run. By default the measure is one that it supports."""
    name = about.ref.agent
    born, last = (await summaries.lifespans(about.pool, about.workspace, [name]))[name]
    span = quality.span(born, last if period == "all" else int(time.time()), quality.LENGTHS.get(period))
    slots = await summaries.slots(about.pool, about.workspace, {name: span})
    return quality.read(span, slots[name], await summaries.marks(about.pool, about.ref, span), measure)


@router.get("/{agent}/spending")
async def spending(about: About) -> dict[str, summaries.Spent]:
    """Tokens and US dollars spent on cycles, trials and scans: `today`, in 30 days (`month`), and in `all`."""
    return await summaries.spent(about.pool, about.ref)
