"""Pages of an agent's skills, lessons, introspection and audit log, and the form for `strop tell`."""

import asyncio
from typing import Annotated

from fastapi import Form, Query, Request
from fastapi.responses import Response

from strop.core import warning_signs
from strop.core.agent.manifest import Manifest, manifest_of
from strop.core.agent.skills import skills_of
from strop.core.agent.snapshot import Files
from strop.core.diagnose.introspection import Introspection, SignName
from strop.core.explain.record_filters import LogFilter
from strop.core.feedback.items import parse
from strop.core.guard.base import GuardError
from strop.core.messages import Ref
from strop.core.propose import owner_rules
from strop.core.values import Json, clip
from strop.errors import InputError, NotFoundError
from strop.server.context import About, Called, Caller, Subject
from strop.server.dashboard import pages
from strop.server.routes import tell
from strop.store import agents, audit_log, cases, cycles
from strop.store.checkpoints import StoredCheckpoints
from strop.store.introspection import runs_named

PAGE = 50

Wanted = Annotated[LogFilter, Query()]

router = pages.page_router()

LATEST_TOLD = 20


@router.get("/-/log")  # no agent's name starts with a hyphen
async def of_workspace(request: Request, caller: Called, wanted: Wanted) -> Response:
    return await _page(request, caller, None, wanted)


@router.get("/{agent}/log")
async def of_agent(request: Request, about: About, wanted: Wanted) -> Response:
    return await _page(request, about, about.ref.agent, wanted)


async def _page(request: Request, caller: Caller, agent: str | None, wanted: LogFilter) -> Response:
    entries, before = await audit_log.search(caller.pool, caller.workspace, agent, wanted, PAGE)
    await _name_cases(caller, entries)
    terms = {"search": wanted.search, "kind": wanted.kind}
    older = before and pages.link(request.url.path, **terms, before=before)
    newest = wanted.before is not None and pages.link(request.url.path, **terms)
    return pages.render(request, "log.html", caller, entries=entries, wanted=wanted, older=older, newest=newest)


async def _name_cases(caller: Caller, entries: list[dict[str, Json]]) -> None:
    """The log holds a case's id, so that it keeps no input past that input's retention. People know it by its input."""
    edits = [entry for entry in entries if entry["event"] == "case"]
    for agent in {entry["agent"] for entry in edits}:
        own = [(each, each["text"].removeprefix("case ").partition(" ")) for each in edits if each["agent"] == agent]
        ref = Ref(workspace=caller.workspace, agent=agent)
        found = await cases.by_id(caller.pool, ref, [words[0] for _, words in own])
        for entry, (name, _, said) in own:
            if name in found:
                entry |= {"case": found[name], "text": said}


@router.get("/{agent}/skills")
async def skills(request: Request, about: About, path: str = "") -> Response:
    """`path` is that of a skill, or of one of its other files."""
    files = await agents.files_of(about.pool, about.ref, about.routing.live)
    library = await asyncio.to_thread(skills_of, manifest_of(files), files)
    chosen = next((skill for skill in library if path in (skill.path, *skill.others)), None)
    if path and not chosen:
        raise NotFoundError(f"v{about.routing.live} of {about.ref.agent} has no skill at {clip(path)!r}.")
    file = files[path] if chosen and path != chosen.path else None
    live = about.routing.live
    return pages.render(request, "skills.html", about, skills=library, chosen=chosen, path=path, file=file, live=live)


@router.get("/{agent}/lessons")
async def lessons(request: Request, about: About, before: tell.Before = None) -> Response:
    found = await tell.lessons(about, before, PAGE + 1)
    older = len(found) > PAGE and pages.link(request.url.path, before=found[PAGE - 1]["at"].isoformat())
    newest = before and request.url.path
    return pages.render(request, "lessons.html", about, lessons=found[:PAGE], older=older, newest=newest)


@router.get("/{agent}/introspection")
async def introspection(request: Request, about: About) -> Response:
    report = await StoredCheckpoints.of_introspection(about.pool, about.ref).get(Introspection)
    manifest = await agents.manifest_of(about.pool, about.ref, about.routing.live)
    has_model, least = bool(manifest.models), 2 * warning_signs.LEAST_INPUTS
    return pages.render(request, "introspection.html", about, report=report, has_model=has_model, least_for_drift=least)


@router.get("/{agent}/introspection/runs")
async def runs_with_a_sign(
    request: Request, about: About, sign: SignName = "abstentions", start: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> Response:
    """All the runs that the latest report counts under one finding."""
    report = await StoredCheckpoints.of_introspection(about.pool, about.ref).get(Introspection)
    found = getattr(report, sign, None)
    names = found.runs if found else []
    return pages.render(
        request,
        "introspection_runs.html",
        about,
        report=report,
        sign=sign,
        count=len(names),
        runs=await runs_named(about.pool, about.ref, names[start : start + PAGE]),
        older=start + PAGE < len(names) and pages.link(request.url.path, sign=sign, start=start + PAGE),
        newest=start and pages.link(request.url.path, sign=sign),
    )


@router.post("/{agent}/introspection")
async def introspect(request: Request, about: About) -> Response:
    await tell.introspect(about)
    return pages.done(request, f"{pages.base(about)}/introspection", "The report is ready.")


@router.get("/{agent}/tell")
async def tell_box(request: Request, about: About, talk: tell.TalkId | None = None, dry_run: bool = False) -> Response:
    files = await agents.files_of(about.pool, about.ref, about.routing.live)
    manifest, lacks = manifest_of(files), ""
    try:
        owner_rules.check_can_be_told(manifest, files)
    except InputError as error:
        lacks = str(error)
    turns, reply = await tell.conversation(about, talk) if talk else ([], None)
    # A change that is made again on a newer version moves to a later cycle.
    own = await cycles.list_cycles(about.pool, about.ref, before=None, limit=1, talk=talk) if talk else []
    return pages.render(
        request,
        "tell.html",
        about,
        lacks=lacks,
        books=owner_rules.rulebooks(manifest, files),
        turns=turns,
        reply=reply,
        dry_run=dry_run,
        stale=bool(talk and not own and await _is_stale(about, talk, manifest, files)),
        cycle=own[0] if own else None,
        told=await _told(about, besides=talk),
    )


async def _is_stale(about: Subject, talk: str, manifest: Manifest, files: Files) -> bool:
    """Whether a preview edits a rule that is no longer there."""
    told = await StoredCheckpoints.of_talk(about.pool, about.ref, talk).get(owner_rules.Told)
    try:
        owner_rules.carry_out(manifest, files, told.edits if told else [])
    except GuardError:
        return True
    return False


async def _told(about: Subject, besides: str | None) -> list[dict[str, Json]]:
    """The last cycle of each recent conversation, newest first, with the owner's words."""
    latest: dict[str, dict[str, Json]] = {}
    for row in await cycles.list_cycles(about.pool, about.ref, before=None, limit=LATEST_TOLD, told=True):
        if row["talk"] != besides and row["talk"] not in latest:
            said = await StoredCheckpoints.of_talk(about.pool, about.ref, row["talk"]).get(owner_rules.Talk)
            words = " / ".join(turn.words for turn in said.turns) if said else row["trigger"]
            latest[row["talk"]] = row | {"words": words}
    return list(latest.values())


@router.post("/{agent}/tell")
async def send_words(
    request: Request,
    about: About,
    words: Annotated[str, Form()] = "",
    reply_to: Annotated[str, Form()] = "",
    dry_run: Annotated[bool, Form()] = False,
) -> Response:
    said = {"words": words.replace("\r\n", "\n"), "reply_to": reply_to or None, "dry_run": dry_run}
    reply = await tell.tell(about, parse(tell.Words, said))
    return pages.done(request, pages.link(f"{pages.base(about)}/tell", talk=reply.id, dry_run=dry_run))


@router.post("/{agent}/tell/{talk}/apply")
async def apply(request: Request, about: About, talk: tell.TalkId) -> Response:
    await tell.apply(about, talk)
    return pages.done(request, pages.link(f"{pages.base(about)}/tell", talk=talk))
