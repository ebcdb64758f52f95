"""The route that gives feedback and cases back. It shows held-out cases, so no proposer may call it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from strop.server.context import About
from strop.server.routes import audit
from strop.store import exports

router = APIRouter(prefix="/v1/agents/{agent}")


@router.get("/exports")
async def export_rows(
    about: About, kind: Annotated[Literal["feedback", "cases"], Query(alias="as")] = "feedback"
) -> StreamingResponse:
    """A stream of JSON Lines, as `/imports` takes them."""
    await audit.note(about, "exported", f"exported the {kind}")
    return StreamingResponse(exports.json_lines(about.pool, about.ref, kind), media_type="application/jsonl")
