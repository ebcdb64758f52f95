"""What every route is handed: the servers, and who asks about which agent."""

import hmac
from dataclasses import dataclass, field, replace
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from strop.core.fields import NAME, NAME_RULE
from strop.core.messages import Ref
from strop.core.values import clip
from strop.errors import InputError, NotFoundError
from strop.server import roles
from strop.server.changes import Changes
from strop.server.conductor import Conductor
from strop.server.watcher import Watcher
from strop.store import agents, tokens
from strop.store.database import Pool
from strop.store.sign_ins import Claim


@dataclass(frozen=True)
class Services:
    pool: Pool
    conductor: Conductor
    token: str
    changes: Changes = field(default_factory=Changes)
    watcher: Watcher = field(default_factory=Watcher)


@dataclass(frozen=True)
class Caller:
    pool: Pool
    conductor: Conductor
    workspace: str
    name: str
    token: tokens.Token | None  # None for the owner
    token_hash: str


@dataclass(frozen=True)
class Subject(Caller):
    """A caller, and the registered agent that the path names."""

    ref: Ref
    routing: agents.Standing


async def _caller(
    request: Request,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    strop_workspace: Annotated[str | None, Header(description="Default: the token's own, or else `default`.")] = None,
    strop_user: Annotated[str, Header(description="Percent-encoded. Named in the log.")] = "the owner",
) -> Caller:
    if claim := getattr(request.state, "claim", None):  # a page has read the browser's cookie
        return await admit(request, replace(claim, workspace=request.path_params.get("workspace", claim.workspace)))
    name = clip("".join(filter(str.isprintable, unquote(strop_user))), 100)
    secret = credentials.credentials if credentials else ""
    return await admit(request, Claim(tokens.hashed(secret), strop_workspace, name))


async def admit(request: Request, claim: Claim) -> Caller:
    services: Services = request.app.state.services
    if not hmac.compare_digest(claim.token, tokens.hashed(services.token)):
        token = _admitted(request, await tokens.find(services.pool, claim.token), claim.workspace)
        name = f"the agent {token.agent}"
        return Caller(services.pool, services.conductor, token.workspace, name, token, claim.token)
    workspace = "default" if claim.workspace is None else claim.workspace
    if not NAME.fullmatch(workspace):
        raise InputError(f"A workspace's name {NAME_RULE}")
    return Caller(services.pool, services.conductor, workspace, claim.name, None, claim.token)


def _admitted(request: Request, token: tokens.Token | None, workspace: str | None) -> tokens.Token:
    """Every route depends on this, so a new one is closed to agents until `roles` lists it."""
    if not token:
        detail = "The API needs its token. `strop up` writes it to the file `token` in its home; set STROP_TOKEN to it."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
    if f"{request.method} {request.scope['route'].path}" not in roles.ROUTES[token.role]:
        detail = "An agent's token may only read its status and source, send runs and feedback, and propose."
        raise HTTPException(403, detail)
    if request.path_params.get("agent") != token.agent or workspace not in (None, token.workspace):
        raise HTTPException(403, f"This token is for {token.agent} in the workspace {token.workspace!r} only.")
    return token


Called = Annotated[Caller, Depends(_caller)]


async def _subject(caller: Called, agent: str) -> Subject:
    if not NAME.fullmatch(agent):
        raise NotFoundError(f"There is no agent {clip(agent)!r}. A name {NAME_RULE}")
    ref = Ref(workspace=caller.workspace, agent=agent)
    return Subject(**vars(caller), ref=ref, routing=await agents.standing(caller.pool, ref))


About = Annotated[Subject, Depends(_subject)]
