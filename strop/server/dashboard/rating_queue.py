"""The rating queue: one run at a time, those first whose rating would help most.

The address names the run on show, and the runs that this tab has passed. So a reload never swaps the run, and tabs
share nothing.
"""

import time
from typing import Annotated, Literal

from fastapi import Form, Query, Request
from fastapi.responses import RedirectResponse, Response

from strop.core.feedback.case_edits import Rating
from strop.core.feedback.cases import case_id
from strop.core.feedback.items import Picked, RunId
from strop.core.trial.scoring import needs_expected
from strop.core.values import Json, clip
from strop.errors import NotFoundError
from strop.server.context import About, Subject
from strop.server.dashboard import pages
from strop.server.dashboard import records as record_pages
from strop.server.dashboard.records import Id, Text, Ticked
from strop.server.routes import records, spot_checks
from strop.store import agents, browsing, cycles, rating_queue, suspicions
from strop.store.rating_queue import Wanted, Why

MOST_SEEN = 300
HELD_SECONDS = 300

Seen = Annotated[str, Query(pattern=r"^(\d{1,18}(\.\d{1,18})*)?$", max_length=19 * MOST_SEEN)]

router = pages.page_router()

# By workspace, agent and person: the run that they were last shown, and until when others are offered another first.
_held: dict[tuple[str, str, str], tuple[str, float]] = {}


def _places(seen: str) -> list[int]:
    return [int(seq) for seq in seen.split(".") if seq]


def _address(about: Subject, seen: list[int], run: str | None = None, path: str = "rate") -> str:
    return pages.link(f"{pages.base(about)}/{path}", id=run, seen=".".join(map(str, seen[-MOST_SEEN:])))


def _held_by_others(about: Subject) -> set[str]:
    for holder in [holder for holder, (_, until) in _held.items() if until < time.monotonic()]:
        del _held[holder]
    own = about.workspace, about.ref.agent
    return {run for holder, (run, _) in _held.items() if holder[:2] == own and holder[2] != about.name}


def _hold(about: Subject, run: str) -> None:
    if about.may_steer:
        _held[about.workspace, about.ref.agent, about.name] = run, time.monotonic() + HELD_SECONDS


async def _wanted(about: Subject) -> Wanted | None:
    waiting = (await cycles.loose_ends(about.pool, about.ref, about.routing.live))[2]
    if not waiting or waiting.told or waiting.judgement.verdict != "unsure":
        return None
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    return Wanted(waiting.cycle, waiting.judgement.after, needs_expected(manifest))


async def _next_run(about: Subject, seen: list[int]) -> str | None:
    """Suspected runs and a proposal's take turns, so that neither waits for all of the other."""
    wanted, held = await _wanted(about), _held_by_others(about)
    needs: list[Why] = list(wanted.needs) if wanted else []
    order: list[Why] = [*needs, "suspected", "in_turn"] if len(seen) % 2 else ["suspected", *needs, "in_turn"]
    taken = None
    for why in order:
        for run in await rating_queue.first(about.pool, about.ref, why, wanted, seen, len(held) + 1):
            if run not in held:
                return run
            taken = taken or run
    return taken


@router.get("/{agent}/rate")
async def queue(
    request: Request, about: About, name: Annotated[RunId | None, Query(alias="id")] = None, seen: Seen = ""
) -> Response:
    passed = _places(seen)
    if name is None and (name := await _next_run(about, passed)):
        _hold(about, name)
        return RedirectResponse(_address(about, passed, name), 303)
    last = await browsing.run_at(about.pool, about.ref, passed[-1]) if passed else None
    shared: dict[str, Json] = {
        "offer": await spot_checks.next_spot_check(about),
        "back": last and _address(about, passed[:-1], last),
        "undo": last and await record_pages.own_rating(about, last) and _address(about, passed[:-1], last, "rate/undo"),
    }
    if name is None:
        runs = bool(passed) or bool(await browsing.run_beside(about.pool, about.ref, 2**63 - 1, newer=False))
        values: dict[str, Json] = {"passed": len(passed), "has_runs": runs, "window": suspicions.WINDOW}
        return pages.render(request, "rate_empty.html", about, **shared, **values)
    try:
        found = await records.rated(about, name)
    except NotFoundError:
        return pages.done(request, _address(about, passed), f"Run {clip(name)!r} is no longer stored.")
    _hold(about, name)
    shown, wanted = await record_pages.run_values(about, found), await _wanted(about)
    need = wanted and await rating_queue.need_of(about.pool, about.ref, wanted, case_id(found.asked), name)
    why: Why = need or ("suspected" if shown["suspicion"] else "in_turn")
    onward = [*passed, found.seq]
    return pages.render(
        request,
        "rate.html",
        about,
        **shared,
        **shown,
        need=need,
        cycle=wanted and wanted.cycle,
        picked_as=rating_queue.picked_as(why),
        action=_address(about, onward, name),
        skip=_address(about, onward),
    )


@router.post("/{agent}/rate")
async def rate_and_go_on(
    request: Request,
    about: About,
    name: Id,
    rating: Annotated[Literal["good", "bad"], Form()],
    picked_as: Annotated[Picked, Form()] = "in_turn",
    expected: Text = "",
    as_json: Ticked = False,
    comment: Text = "",
    replaces: Text = "",
    seen: Seen = "",
) -> Response:
    typed = Rating(rating == "good", record_pages.typed_value(expected, as_json), record_pages.typed_value(comment))
    news = await record_pages.give_rating(about, name, typed, replaces, picked_as)
    return pages.done(request, _address(about, _places(seen)), f"You rated the last run {rating}. {news}".strip())


@router.post("/{agent}/rate/undo")
async def undo(request: Request, about: About, name: Id, seen: Seen = "") -> Response:
    news = await record_pages.withdraw_rating(about, name)
    return pages.done(request, _address(about, _places(seen), name), f"Your rating is withdrawn. {news}".strip())
