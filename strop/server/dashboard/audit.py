"""Pages of the audit log: a workspace's, and one agent's."""

from typing import Annotated

from fastapi import Query, Request
from fastapi.responses import Response

from strop.server.context import About, Called, Caller
from strop.server.dashboard import pages
from strop.store import journal

PAGE = 50

Before = Annotated[int | None, Query(ge=0, lt=2**63)]

router = pages.page_router()


@router.get("/-/log")  # no agent's name starts with a hyphen
async def of_workspace(request: Request, caller: Called, before: Before = None) -> Response:
    return await _page(request, caller, None, before)


@router.get("/{agent}/log")
async def of_agent(request: Request, about: About, before: Before = None) -> Response:
    return await _page(request, about, about.ref.agent, before)


async def _page(request: Request, caller: Caller, agent: str | None, before: int | None) -> Response:
    found = await journal.earlier(caller.pool, caller.workspace, agent, before=before, limit=PAGE + 1)
    older = len(found) > PAGE and pages.link(request.url.path, before=found[PAGE - 1]["seq"])
    newest = before is not None and request.url.path
    return pages.render(request, "log.html", caller, entries=found[:PAGE], older=older, newest=newest)
