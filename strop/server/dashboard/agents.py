"""The list of agents, an agent's overview, and what a person can ask of it there."""

import asyncio
from typing import Annotated

from fastapi import Form, Query, Request
from fastapi.responses import Response

from strop.core import rollout
from strop.core.agent.manifest import Manifest
from strop.core.explain import quality
from strop.core.values import Json, spoken
from strop.errors import NotFoundError, RefusedError
from strop.server.context import About, Called
from strop.server.dashboard import pages, plots
from strop.server.dashboard.problems import unrated_suspects
from strop.server.routes import control
from strop.server.routes.status import over_time, spending
from strop.store import agents, audit_log, cycles, estimates, exposures, problem_views, summaries, trigger_state

AGENTS_A_PAGE = 50
LATEST_VERSIONS = 6
WORST_PROBLEMS = 3
SPARKLINE_SLOTS = 32

router = pages.page_router()

Name = Annotated[str, Query(max_length=200)]
Version = Annotated[int, Form(ge=1, lt=2**31)]


@router.get("")
async def every_agent(
    request: Request, caller: Called, q: Name = "", rank: Annotated[int, Query(ge=0, le=9)] = 0, after: Name = ""
) -> Response:
    pool, workspace = caller.pool, caller.workspace
    q, after = ("".join(filter(str.isprintable, text)).strip() for text in (q, after))
    needs, rows, trouble = await asyncio.gather(
        summaries.needs(pool, workspace, q, caller.name),
        summaries.page_of_agents(pool, workspace, q, caller.name, (rank, after), AGENTS_A_PAGE + 1),
        pages.standstill(caller),
    )
    rows, more = rows[:AGENTS_A_PAGE], rows[AGENTS_A_PAGE:]
    lives = await summaries.lifespans(pool, workspace, [row["agent"] for row in rows])
    spans = {name: quality.span(*life, quality.LENGTHS["month"], SPARKLINE_SLOTS) for name, life in lives.items()}
    slots = await summaries.slots(pool, workspace, spans)
    counts = await summaries.of_each(pool, workspace, {row["agent"]: row["live"] for row in rows})
    for row in rows:
        row["counts"] = counts[row["agent"]]
        row["quality"] = quality.read(spans[row["agent"]], slots[row["agent"]])
        row["sparkline"] = plots.sparkline(row["quality"])
    here = pages.base(caller)
    return pages.render(
        request,
        "agents.html",
        caller,
        rows=rows,
        needs=needs,
        trouble=trouble,
        q=q,
        first=after and pages.link(here, q=q),
        following=more and pages.link(here, q=q, rank=rows[-1]["rank"], after=rows[-1]["agent"]),
    )


@router.get("/{agent}")
async def overview(
    request: Request, about: About, period: quality.Period = "all", measure: quality.Measure | None = None
) -> Response:
    pool, ref, now = about.pool, about.ref, about.routing
    status, found, manifest, versions, surveyed, spent = await asyncio.gather(
        pages.status(about),
        over_time(about, period, measure),
        agents.manifest_of(pool, ref, now.live),
        summaries.latest_versions(pool, ref, LATEST_VERSIONS),
        trigger_state.read_gauges(pool, ref),
        spending(about),
    )
    problems, suspects = await asyncio.gather(problem_views.listed(pool, ref), unrated_suspects(about))
    live = next((row for row in versions if row["version"] == now.live), versions[0])
    return pages.render(
        request,
        "agent.html",
        about,
        status=status,
        now=now,
        manifest=manifest,
        cooldown=manifest.publish.cooldown and spoken(manifest.publish.cooldown),
        quality=found,
        plot=plots.plot(found),
        period=period,
        chosen_measure=measure,
        versions=versions,
        live=live,
        revert=await summaries.latest_revert(pool, ref, since=versions[0]["created_at"]),
        step=status.cycle and (await cycles.progress(pool, ref, status.cycle))[0],
        report=await agents.report(pool, ref, live["version"]),
        promotions=(await audit_log.promotions(pool, ref, [now.live]))[now.live],
        counts=await summaries.of_versions(pool, ref, [row["version"] for row in versions]),
        triggers=surveyed.triggers,
        rollout=await _rollout(about, manifest, surveyed) if now.live != now.stable else None,
        spent=spent,
        problems=problems,
        suspects=suspects,
        worst=[each for each in problems if each.status not in ("fixed", "ignored")][:WORST_PROBLEMS],
        estimate=await estimates.next_cycle(pool, ref, manifest),
    )


async def _rollout(about: About, manifest: Manifest, surveyed: trigger_state.Gauges) -> dict[str, Json]:
    policy, now = manifest.policy(), about.routing
    bets = await exposures.bets(about.pool, about.ref, now.live)
    return {
        "shares": [policy.share(stage) for stage in range(len(policy.stages) + 1)],
        "watching": now.stage >= len(policy.stages),
        "least_time": policy.least_time(now.stage) and spoken(policy.least_time(now.stage)),
        "traffic": surveyed.traffic if surveyed.revision == now.revision else rollout.TrafficReading(),
        "complaints": bets and rollout.complaints(bets),
        "wealth": rollout.harm_wealth(bets),
        "proof": 1 / manifest.rollout.alpha,
    }


@router.post("/{agent}/pause")
async def pause(request: Request, about: About) -> Response:
    await control.ask(about, "pause")
    return pages.done(request, pages.base(about), f"{about.ref.agent} is paused.")


@router.post("/{agent}/resume")
async def resume(request: Request, about: About) -> Response:
    await control.ask(about, "resume")
    return pages.done(request, pages.base(about), f"{about.ref.agent} has resumed.")


@router.post("/{agent}/improve")
async def improve(request: Request, about: About) -> Response:
    answer = await control.improve(about)
    return pages.done(request, f"{pages.base(about)}/cycles/{answer.cycle}")


@router.post("/{agent}/promote")
async def promote(
    request: Request,
    about: About,
    version: Version,
    stage: Annotated[int, Form()] = 0,
    to_stable: Annotated[bool, Form()] = False,
    reason: Annotated[str, Form()] = "",
) -> Response:
    was = about.routing
    if version == was.live != was.stable and stage != was.stage and not to_stable:
        raise RefusedError(f"v{version} has moved on to {was.share}% of traffic since this page was drawn.")
    await control.ask(about, "promote", control.Ask(version=version, all=to_stable, reason=pages.reason(reason)))
    now = await agents.standing(about.pool, about.ref)
    state = "stable, on all traffic" if now.live == now.stable else f"on {now.share}% of traffic"
    return pages.done(request, pages.base(about), f"v{now.live} is {state}.")


@router.post("/{agent}/rollback")
async def roll_back(request: Request, about: About, version: Version, reason: Annotated[str, Form()] = "") -> Response:
    answer = await control.ask(about, "rollback", control.Ask(version=version, reason=pages.reason(reason)))
    said = f"v{version} is rolled back, and v{answer.live_version} is live again."
    return pages.done(request, pages.base(about), " ".join([said, *answer.notes]))


@router.post("/{agent}/dismiss")
async def dismiss(
    request: Request, about: About, version: Version, to_list: Annotated[bool, Form()] = False
) -> Response:
    """Take a revert off the overview, and from under "Needs you", for everyone."""
    if not await agents.is_reverted(about.pool, about.ref, version):
        raise NotFoundError(f"v{version} of {about.ref.agent} has not been reverted, so there is nothing to dismiss.")
    text = f"{about.name} dismissed the notice of v{version}'s revert"
    await audit_log.write(about.pool, about.ref, str(version), "dismissed", text, by=about.name, version=version)
    return pages.done(request, f"/w/{about.workspace}" if to_list else pages.base(about))
