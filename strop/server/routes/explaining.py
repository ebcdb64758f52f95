"""Routes that explain a line of a file, and run a recorded input again."""

import uuid
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from strop.core import messages as m
from strop.core.agent.fields import NAME, NAME_RULE
from strop.core.explain.rerun import Rerun
from strop.core.feedback.items import RunId
from strop.core.values import Json, clip
from strop.errors import InputError, NotFoundError, RefusedError, StropError
from strop.server.context import About, Called, Caller
from strop.server.routes import audit
from strop.server.routes.reading import Number
from strop.steps.origins import explain
from strop.store import agents, reruns

router = APIRouter(prefix="/v1")


class Again(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: RunId
    agent: str | None = None  # needed only if several agents have a run with this id
    version: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # by default the live one


@router.get("/agents/{agent}/why")
async def why(
    about: About,
    place: Annotated[str, Query(max_length=5_000, description="FILE or FILE:LINE.")],
    version: Number = None,
) -> dict[str, Json]:
    """The version that brought each line of a file, and for one line the feedback too. By default in the live one."""
    found = await explain(about.pool, about.ref, about.routing.live if version is None else version, place)
    return found.model_dump(mode="json") | {"text": found.text()}


@router.post("/reruns")
async def rerun(caller: Called, body: Again) -> dict[str, Json]:
    """Run a recorded input again in the sandbox. Nothing of it is kept but the tokens that it spends."""
    ref = m.Ref(workspace=caller.workspace, agent=await _agent_of(caller, body))
    live = (await agents.standing(caller.pool, ref)).live
    order = m.RerunOrder(
        ref=ref, id=uuid.uuid4().hex, run=body.run, version=live if body.version is None else body.version
    )
    _, _, run = await reruns.recorded(caller.pool, ref, body.run)
    if run.get("input") is None:
        raise RefusedError(f"The run {clip(body.run)!r} was sent without its `input`, so it cannot be run again.")
    if not (await agents.manifest_of(caller.pool, ref, order.version)).runnable:
        raise RefusedError(f"v{order.version} of {ref.agent} has no `entry` or `command` to run.")
    await audit.note(caller, "rerun", f"ran a recorded input again on v{order.version}", agent=ref.agent)
    workings = reruns.workings(caller.pool, order)
    try:
        ended = await caller.conductor.rerun(order)
        found = await workings.get(Rerun)
    finally:
        await reruns.forget(workings)
    if not found:
        raise StropError(f"The run could not be repeated: {ended.stop}")
    return found.model_dump(mode="json") | {"text": found.text()}


async def _agent_of(caller: Caller, body: Again) -> str:
    if body.agent is not None:
        if not NAME.fullmatch(body.agent):
            raise NotFoundError(f"There is no agent {clip(body.agent)!r}. A name {NAME_RULE}")
        return body.agent
    names = await reruns.agents_with(caller.pool, caller.workspace, body.run)
    if not names:
        raise NotFoundError(f"No agent in the workspace {caller.workspace!r} has a run {clip(body.run)!r}.")
    if len(names) > 1:
        raise InputError(f"Several agents have a run {clip(body.run)!r}: {', '.join(names)}. Name one with --agent.")
    return names[0]
