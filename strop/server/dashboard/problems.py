"""The list of an agent's problems, one problem's page, and what its owner can decide there."""

import re
from collections import Counter
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Literal

from fastapi import Form, Query, Request
from fastapi.responses import RedirectResponse, Response

from strop.core.diagnose.prompt_context import shown
from strop.core.explain.quality import DAY, Span
from strop.core.feedback.cases import Case
from strop.core.feedback.conversations import last_words
from strop.core.feedback.items import parse
from strop.core.problems.problem import Status, current
from strop.core.problems.views import RECENT_DAYS, Detail, Example
from strop.server.context import About, Subject
from strop.server.dashboard import pages, plots
from strop.server.routes import problems as api
from strop.store import agents, cases, problem_views, problems, summaries, suspicions

PAGE = 50
MOST_TO_MERGE = 200
MOST_SUSPECTS = 50  # no more are counted
LEAST_DAYS = 3  # with fewer, the plot by version says more

Axis = Literal["day", "version", "scan"]

router = pages.page_router()

pages.templates.globals |= {"recent_days": RECENT_DAYS, "most_suspects": MOST_SUSPECTS}
pages.templates.filters["problems_named"] = lambda line: re.findall(r"\bproblem (\d+) \(", line)[:1]


async def unrated_suspects(about: Subject) -> int:
    return await suspicions.count_unrated(about.pool, about.ref, MOST_SUSPECTS + 1)


@router.get("/{agent}/problems")
async def problem_list(
    request: Request, about: About, status: Status | None = None, start: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> Response:
    listed = await problem_views.listed(about.pool, about.ref)
    wanted = [problem for problem in listed if status in (None, problem.status)]
    return pages.render(
        request,
        "problems.html",
        about,
        problems=wanted[start : start + PAGE],
        counts=Counter(problem.status for problem in listed),
        status=status,
        manifest=await agents.manifest_of(about.pool, about.ref, about.routing.live),
        suspects=await unrated_suspects(about),
        older=start + PAGE < len(wanted) and pages.link(request.url.path, status=status, start=start + PAGE),
        newest=start and pages.link(request.url.path, status=status),
    )


@router.get("/{agent}/problems/{number}")
async def problem(request: Request, about: About, number: api.Number, by: Axis | None = None) -> Response:
    pool, ref = about.pool, about.ref
    found = await api.get_problem(about, number)
    if found.id != number:  # it has been merged
        return RedirectResponse(_address(about, found.id), 303)
    others = [each for each in current(await problems.load(pool, ref, with_cases=False)) if each.id != number]
    axis = by or _most_telling(found)
    kept = await cases.by_id(pool, ref, [*found.regression_cases, *(each.case for each in found.examples)])
    return pages.render(
        request,
        "problem.html",
        about,
        problem=found,
        axis=axis,
        plot=await _plot(about, found, axis),
        suspicions=await suspicions.of_runs(pool, ref, [each.run for each in found.examples if each.run]),
        regression=[kept[name] for name in found.regression_cases if name in kept],
        examples=[_last_turn(each, kept[each.case]) for each in found.examples if each.case in kept],
        others=others[-MOST_TO_MERGE:],
    )


def _last_turn(example: Example, case: Case) -> Example:
    """An example's texts are cut in the middle, which leaves a long conversation unreadable."""
    output = case.output if case.run and case.run == example.run and case.output is not None else example.output
    words = {"input": last_words(case.input, "user"), "output": last_words(output, "assistant")}
    return example.model_copy(update={name: shown(value, case.authors) for name, value in words.items()})


def _most_telling(found: Detail) -> Axis:
    if any(day.share and day.share.failures for day in found.days):
        return "day" if len(found.days) >= LEAST_DAYS else "version"
    return "scan" if any(day.scan_share and day.scan_share.failures for day in found.days) else "version"


async def _plot(about: Subject, found: Detail, axis: Axis) -> plots.SharePlot | None:
    if axis == "version":
        return plots.shares_by_version({each.version: each.share for each in found.by_version if each.share})
    days = {
        datetime.combine(each.day, time(), UTC): share
        for each in found.days
        if (share := each.scan_share if axis == "scan" else each.share)
    }
    if not days:
        return None
    start, end = min(days), max(days) + timedelta(days=1)
    marks = await summaries.marks(about.pool, about.ref, Span(int(start.timestamp()), int(end.timestamp()), DAY))
    return plots.shares_by_day(days, plots.Period(start, end, marks))


def _address(about: Subject, number: int) -> str:
    return f"{pages.base(about)}/problems/{number}"


@router.post("/{agent}/problems/{number}/ignore")
async def ignore(request: Request, about: About, number: api.Number, reason: Annotated[str, Form()] = "") -> Response:
    await api.ignore_problem(about, number, api.Ignoring(reason=pages.reason(reason)))
    return pages.done(request, _address(about, number), f"Problem {number} is ignored.")


@router.post("/{agent}/problems/{number}/unignore")
async def unignore(request: Request, about: About, number: api.Number) -> Response:
    await api.unignore_problem(about, number)
    return pages.done(request, _address(about, number), f"Problem {number} is no longer ignored.")


@router.post("/{agent}/problems/{number}/merge")
async def merge(request: Request, about: About, number: api.Number, into: Annotated[int, Form()]) -> Response:
    merged = await api.merge_problem(about, number, parse(api.Merging, {"into": into}))
    return pages.done(request, _address(about, merged.id), f"Problem {number} is now part of this one.")


@router.post("/{agent}/problems/{number}/next")
async def fix_next(request: Request, about: About, number: api.Number) -> Response:
    await api.fix_problem_next(about, number)
    return pages.done(request, _address(about, number), f"The next cycle aims at problem {number} first.")
