"""Routes for an agent's problems: what goes wrong, how often, and what the owner wants done about it."""

import uuid
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from strop.core.diagnose.model_replies import prose
from strop.core.problems import problem as rules
from strop.core.problems.problem import Status
from strop.core.problems.views import Detail, Listed
from strop.server.context import About, Subject
from strop.store import audit_log, problem_views, problems
from strop.store.database import Db
from strop.telemetry import secrets

router = APIRouter(prefix="/v1/agents/{agent}/problems")

Number = Annotated[int, Path(ge=1, lt=2**31)]


class Ignoring(BaseModel, extra="forbid"):
    reason: str = Field(max_length=1_000)


class Merging(BaseModel, extra="forbid"):
    into: int = Field(ge=1, lt=2**31)


class Next(BaseModel):
    problem: Listed
    note: str


@router.get("")
async def list_problems(
    about: About, status: Status | None = None, limit: Annotated[int, Query(ge=1, le=10_000)] = 1_000
) -> list[Listed]:
    """The worst first: those that are open or have returned, by severity and then by their failures."""
    return [each for each in await problem_views.listed(about.pool, about.ref) if status in (None, each.status)][:limit]


@router.get("/{number}")
async def get_problem(about: About, number: Number) -> Detail:
    """With examples, its share by day and by version, and what was tried."""
    return await problem_views.detail(about.pool, about.ref, number)


@router.put("/{number}/ignored")
async def ignore_problem(about: About, number: Number, body: Ignoring) -> Detail:
    """Later cycles spend nothing on it, and its regression cases are not run. Its failures are still counted."""
    reason = prose(secrets.masked(body.reason))
    async with problems.changing(about.pool, about.ref) as (db, known):
        problem = rules.find(known, number, about.ref.agent)
        before = problem.ignored
        rules.ignore(problem, about.name, reason)
        if problem.ignored != before:
            await _log(db, about, "problem_ignored", f"{about.name} ignores {problem.name}: {reason}")
    return await get_problem(about, number)


@router.delete("/{number}/ignored")
async def unignore_problem(about: About, number: Number) -> Detail:
    """Stop ignoring it."""
    async with problems.changing(about.pool, about.ref) as (db, known):
        problem = rules.find(known, number, about.ref.agent)
        if problem.ignored:
            problem.ignored = None
            await _log(db, about, "problem_unignored", f"{about.name} no longer ignores {problem.name}")
    return await get_problem(about, number)


@router.post("/{number}/merge")
async def merge_problem(about: About, number: Number, body: Merging) -> Detail:
    """Make it part of another, which keeps its number and summary. This cannot be undone."""
    async with problems.changing(about.pool, about.ref) as (db, known):
        source, target = (rules.find(known, each, about.ref.agent) for each in (number, body.into))
        text = f"{about.name} merged {source.name} into {target.name}"
        rules.merge(known, source, target, await problems.releases(db, about.ref))
        await problems.add_counts(db, about.ref, source.id, target.id)
        await _log(db, about, "problem_merged", text)
    return await get_problem(about, body.into)


@router.post("/{number}/next")
async def fix_problem_next(about: About, number: Number) -> Next:
    """The next cycle aims at it first. This starts none."""
    agent = about.ref.agent
    async with problems.changing(about.pool, about.ref) as (db, known):
        problem = rules.find(known, number, agent)
        was_next = problem.next
        rules.put_next(known, problem, await problems.releases(db, about.ref))
        if not was_next:
            await _log(db, about, "problem_next", f"{about.name} wants {problem.name} fixed next")
    note = f"The next cycle aims at problem {number} first. `strop improve {agent}` starts one now."
    if problem.out_of_reach:
        note += " Its cause was found in a place that Strop may not change, so a patch can only work around it."
    return Next(problem=await get_problem(about, number), note=note)


async def _log(db: Db, about: Subject, event: str, text: str) -> None:
    await audit_log.write(db, about.ref, uuid.uuid4().hex, event, text, by=about.name)
