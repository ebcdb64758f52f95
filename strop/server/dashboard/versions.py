"""An agent's versions, and each one's report, diff and way back."""

from fastapi import Request
from fastapi.responses import Response

from strop.server.context import About
from strop.server.dashboard import pages, story
from strop.server.routes import reading
from strop.store import agents
from strop.store import story as records

PAGE = 30

router = pages.page_router()


@router.get("/{agent}/versions")
async def versions(request: Request, about: About, before: reading.Number = None) -> Response:
    rows = await records.versions(about.pool, about.ref, before=before, limit=PAGE + 1)
    older = rows[PAGE - 1]["version"] if len(rows) > PAGE else None
    return pages.render(request, "versions.html", about, versions=rows[:PAGE], before=before, older=older)


@router.get("/{agent}/versions/{number}")
async def version(request: Request, about: About, number: int) -> Response:
    report = await agents.report(about.pool, about.ref, number)
    [row] = await records.versions(about.pool, about.ref, before=number + 1, limit=1)
    patch = await story.patch(about, row["cycle"]) if row["cycle"] else None
    told = bool(patch and patch.proposal and patch.proposal.told)
    return pages.render(
        request,
        "version.html",
        about,
        version=row,
        report=report,
        diff=await story.diff(about, row["previous"], row["snapshot"]),
        reasons=await story.reasons(about, row["cycle"]) if patch and not patch.sent else {},
        trial=await story.trial(about, row["cycle"], told=told) if patch else None,
    )
