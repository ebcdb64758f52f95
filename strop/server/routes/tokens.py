"""Routes that issue, list and revoke a workspace's tokens."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from strop.errors import InputError, NotFoundError
from strop.server.context import STROPS_NAMES, Called, about_agent
from strop.server.routes import audit
from strop.store import tokens
from strop.store.database import transaction

LONGEST_NAME = 100

router = APIRouter(prefix="/v1/tokens")


class WantedToken(BaseModel):
    model_config = ConfigDict(extra="forbid")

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


@router.post("")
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


@router.get("")
async def list_tokens(caller: Called) -> list[tokens.Token]:
    """The workspace's tokens, oldest first, the revoked ones too."""
    return await tokens.of_workspace(caller.pool, caller.workspace)


@router.delete("/{token_id}")
async def revoke_token(caller: Called, token_id: Annotated[str, Path(pattern="^[0-9a-f]+$")]) -> tokens.Token:
    """From the next request on, the token opens nothing, and nor do the links and cookies made with it."""
    async with transaction(caller.pool) as db:
        if token := await tokens.revoke(db, caller.workspace, token_id):
            did = f"revoked the token {token.id} of {token.name}"
            await audit.note(caller, "token_revoked", did, agent=token.agent, db=db)
        elif not (token := await tokens.by_id(db, caller.workspace, token_id)):
            raise NotFoundError(f"The workspace {caller.workspace!r} has no token with that id.")
    return token
