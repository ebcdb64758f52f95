"""Routes for the cap on what a workspace's agents may publish without approval."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from strop.core import messages as m
from strop.core.agent.fields import Kind
from strop.server.context import Called
from strop.server.routes import audit
from strop.store import agents, intake
from strop.store.database import transaction

router = APIRouter(prefix="/v1")


class Cap(BaseModel):
    model_config = ConfigDict(extra="forbid")

    auto: list[Kind] | None


@router.get("/workspace")
async def workspace(caller: Called) -> Cap:
    """The most that any agent's `publish.auto` may allow. Null if there is no cap."""
    return Cap.model_validate({"auto": await agents.auto_cap(caller.pool, caller.workspace)})


@router.put("/workspace")
async def cap_workspace(caller: Called, cap: Cap) -> Cap:
    """Set the most that any agent's `publish.auto` may allow. Null lifts the cap."""
    async with transaction(caller.pool) as db:
        await agents.set_auto_cap(db, caller.workspace, cap.auto)
        did = f"set the workspace's cap on `publish.auto` to {'none' if cap.auto is None else cap.auto}"
        await audit.note(caller, "capped", did, db=db)
        for name in await agents.names(db, caller.workspace):
            await audit.note(caller, "capped", did, agent=name, db=db)
            await intake.request_wake(db, m.Ref(workspace=caller.workspace, agent=name))
    caller.conductor.outbox_filled()
    return cap
