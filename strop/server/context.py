"""What every route is handed: the servers, and who asks about which agent."""

import hmac
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Header, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from strop.core.agent.fields import NAME, NAME_RULE
from strop.core.messages import Ref
from strop.core.values import clip
from strop.errors import InputError, NotFoundError, RefusedError
from strop.server.changes import Changes
from strop.server.conductor import Conductor
from strop.server.rates import RateLimit
from strop.server.watcher import Watcher
from strop.store import agents, tokens
from strop.store.database import Pool
from strop.store.sign_ins import Claim

STROPS_NAMES = ("strop", "introspection")  # under which the audit log has what no person did

_NO_TOKEN = (
    "The API needs a token that is known and not revoked. Set STROP_TOKEN to one from `strop token create`, "
    "or to the operator's, which is in the file `token` in Strop's home."
)


@dataclass(frozen=True)
class Services:
    pool: Pool
    conductor: Conductor
    token: str
    changes: Changes = field(default_factory=Changes)
    watcher: Watcher = field(default_factory=Watcher)
    rates: RateLimit = field(default_factory=RateLimit)


@dataclass(frozen=True)
class Caller:
    pool: Pool
    conductor: Conductor
    workspace: str
    name: str
    token: tokens.Token | None  # None for the operator
    token_hash: str

    @property
    def is_operator(self) -> bool:
        return self.token is None

    @property
    def is_proposer(self) -> bool:
        """A proposer has no person's standing, and learns nothing of held-out cases."""
        return self.token is not None and self.token.role == "propose"

    @property
    def only_agent(self) -> str | None:
        return self.token.agent if self.token else None

    @property
    def may_steer(self) -> bool:
        """For pages to leave out the buttons that would be refused."""
        return self.token is None or self.token.role in ("approve", "admin")


@dataclass(frozen=True)
class Subject(Caller):
    """A caller, and the registered agent that the path names."""

    ref: Ref
    routing: agents.Standing


async def identify(services: Services, claim: Claim) -> Caller:
    """A token's holder has the token's name and workspace. Only the operator may say who it is, and where."""
    if hmac.compare_digest(claim.token, tokens.hashed(services.token)):
        workspace = "default" if claim.workspace is None else claim.workspace
        if not NAME.fullmatch(workspace):
            raise InputError(f"A workspace's name {NAME_RULE}")
        name = claim.name if claim.name.strip().lower() not in ("", *STROPS_NAMES) else "the owner"
        return Caller(services.pool, services.conductor, workspace, name, None, claim.token)
    if not (token := await tokens.find(services.pool, claim.token)):
        raise HTTPException(401, _NO_TOKEN, {"WWW-Authenticate": "Bearer"})
    if claim.workspace not in (None, token.workspace):
        raise HTTPException(403, f"This token is for the workspace {token.workspace!r} only.")
    return Caller(services.pool, services.conductor, token.workspace, token.name, token, claim.token)


async def _caller(
    request: Request,
    _: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    strop_workspace: Annotated[str | None, Header(description="Default: the token's own, or else `default`.")] = None,
    strop_user: Annotated[str | None, Header(description="The operator's name in the log, percent-encoded.")] = None,
) -> Caller:
    """The gate has read the headers. They stand here for the OpenAPI document."""
    caller: Caller | None = request.state.caller
    if caller is None:
        raise HTTPException(404)
    return caller


Called = Annotated[Caller, Depends(_caller)]


async def about_agent(caller: Called, agent: str) -> Subject:
    if not NAME.fullmatch(agent):
        raise NotFoundError(f"There is no agent {clip(agent)!r}. A name {NAME_RULE}")
    ref = Ref(workspace=caller.workspace, agent=agent)
    return Subject(**vars(caller), ref=ref, routing=await agents.standing(caller.pool, ref))


async def _unless_archived(request: Request, about: Annotated[Subject, Depends(about_agent)]) -> Subject:
    """An archived agent can be read, and takes no more work."""
    if about.routing.archived and request.method not in ("GET", "HEAD", "DELETE"):
        raise RefusedError(f"{about.ref.agent} is archived. `strop unarchive {about.ref.agent}` brings it back.")
    return about


About = Annotated[Subject, Depends(_unless_archived)]
