"""Routes for a workspace's tokens, and for the cap on what its agents may publish without approval."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, Field

from strop.core import messages as m
from strop.core.agent.manifest_schema import Kind
from strop.errors import InputError, NotFoundError
from strop.server.context import Called, about_agent
from strop.server.routes import audit
from strop.store import agents, intake, tokens
from strop.store.audit_log import STROPS_NAMES
from strop.store.database import transaction

LONGEST_NAME = 100


router = APIRouter(prefix="/v1")


class WantedToken(BaseModel, extra="forbid"):
    name: str = Field(max_length=LONGEST_NAME, description="Who holds it. The audit log uses this name.")
    role: tokens.Role
    agent: str | None = Field(None, description="The one agent that it is for. `propose` needs it; `report` may.")


class Issued(tokens.Token):
    token: str


def _check(name: str, role: tokens.Role, agent: str | None) -> None:
    if not name or not name.isprintable():
        raise InputError("A token needs a name, on one line: the person or the application that holds it.")
    if name.lower() in STROPS_NAMES:
        raise InputError(f"In the audit log, {name!r} means Strop itself. Choose another name.")
    if role == "propose" and agent is None:
        raise InputError("A `propose` token is for one agent. Name it.")
    if role not in ("report", "propose") and agent is not None:
        raise InputError(f"The role `{role}` holds for the whole workspace. Only `report` and `propose` take an agent.")


@router.post("/tokens")
async def issue_token(caller: Called, body: WantedToken) -> Issued:
    """Make a token for this workspace. Its secret is in this reply, and nowhere else."""
    name = body.name.strip()
    _check(name, body.role, body.agent)
    if body.agent is not None:
        await about_agent(caller, body.agent)
    async with transaction(caller.pool) as db:
        token, secret = await tokens.issue(db, caller.workspace, body.agent, body.role, name, caller.name)
        did = f"issued the token {token.id} to {name}, with the role `{token.role}`"
        await audit.note(caller, "token_issued", did, agent=token.agent, db=db)
    return Issued(**token.model_dump(), token=secret)


@router.get("/tokens")
async def list_tokens(caller: Called) -> list[tokens.Token]:
    """The workspace's tokens, oldest first, the revoked ones too."""
    return await tokens.of_workspace(caller.pool, caller.workspace)


@router.delete("/tokens/{token_id}")
async def revoke_token(caller: Called, token_id: Annotated[str, Path(pattern="^[0-9a-f]+$")]) -> tokens.Token:
    """From the next request on, the token opens nothing, and nor do the links and cookies made with it."""
    async with transaction(caller.pool) as db:
        if token := await tokens.revoke(db, caller.workspace, token_id):
            did = f"revoked the token {token.id} of {token.name}"
            await audit.note(caller, "token_revoked", did, agent=token.agent, db=db)
        elif not (token := await tokens.by_id(db, caller.workspace, token_id)):
            raise NotFoundError(f"The workspace {caller.workspace!r} has no token with that id.")
    return token


class Cap(BaseModel, extra="forbid"):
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
    caller.workflow_client.outbox_filled()
    return cap
