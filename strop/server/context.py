"""What every route is handed: the servers, news of routing, rate limits, and who asks about which agent."""

import asyncio
import hmac
import logging
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import asyncpg
from fastapi import Depends, Header, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from strop.core.agent.manifest_schema import NAME, NAME_RULE
from strop.core.messages import Ref
from strop.core.values import clip
from strop.errors import InputError, NotFoundError, RefusedError, StropError
from strop.server.file_watcher import Watcher
from strop.server.workflow_client import WorkflowClient
from strop.store import agents, tokens, watched_paths
from strop.store.audit_log import STROPS_NAMES
from strop.store.database import Pool

SETTING = "STROP_RATE_LIMIT"
USUAL_RATE = 2_000
BURST_SECONDS = 10
MOST_TOKENS = 100_000

RETRY = 0.25
PULSE = 10  # a connection that was cut without a word is found out by using it

log = logging.getLogger("strop")

_NO_TOKEN = (
    "The API needs a token that is known and not revoked. Set STROP_TOKEN to one from `strop token create`, "
    "or to the operator's, which is in the file `token` in Strop's home."
)


class RateLimit:
    """For each token, one number: the time by which the requests that it has made are paid off."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate, self._clock = _configured(), clock
        self._paid_at: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._paid_at)

    def count(self, token: str) -> None:
        """Raise a 429 if the token is past its rate. A refused request is not counted."""
        now = self._clock()
        paid_at = max(self._paid_at.get(token, now), now)
        if (early := paid_at - now - BURST_SECONDS) >= 0:
            seconds = max(1, math.ceil(early))
            detail = f"A token may make {self._rate:,g} requests a second ({SETTING}). Try again in {seconds} s."
            raise HTTPException(429, detail, {"Retry-After": str(seconds)})
        self._paid_at[token] = paid_at + 1 / self._rate
        self._paid_at.move_to_end(token)
        if len(self._paid_at) > MOST_TOKENS:
            self._paid_at.popitem(last=False)


def _configured() -> float:
    written = os.environ.get(SETTING, "").strip()
    try:
        if (rate := float(written or USUAL_RATE)) >= 0.001:
            return rate
    except ValueError:
        pass
    raise StropError(f"{SETTING} is {written!r}. Give the requests a second for each token, or `inf` for no limit.")


class Changes:
    def __init__(self) -> None:
        self.closed = False
        self._next: dict[str, asyncio.Event] = {}

    def next(self, ref: Ref) -> asyncio.Event:
        """Set once the agent's routing may have changed. Take it before reading the routing."""
        return self._next.setdefault(ref.workflow_id, asyncio.Event())

    def close(self) -> None:
        """Let every waiting client go, so that none holds up a shutdown."""
        self.closed = True
        self._wake_all()

    async def keep_listening(self, url: str, watches_changed: Callable[[], None]) -> None:
        complained = False
        while True:
            try:
                await self._listen(url, watches_changed)
                complained = False
            except Exception as error:  # PostgreSQL may be restarting
                if not complained:
                    log.warning("Could not listen for routing changes, and will try again: %s", error)
                complained = True
            await asyncio.sleep(RETRY)

    async def _listen(self, url: str, watches_changed: Callable[[], None]) -> None:
        connection = await asyncpg.connect(url, timeout=PULSE)
        lost = asyncio.Event()
        try:
            connection.add_termination_listener(lambda _: lost.set())
            await connection.add_listener(agents.ROUTING_CHANNEL, self._heard)
            await connection.add_listener(watched_paths.CHANNEL, lambda *_: watches_changed())
            self._wake_all()  # for whatever changed while nobody listened
            watches_changed()
            while not lost.is_set():
                try:
                    await asyncio.wait_for(lost.wait(), PULSE)
                except TimeoutError:
                    await connection.execute("select 1", timeout=PULSE)
        finally:
            connection.terminate()

    def _heard(self, _connection: object, _pid: int, _channel: str, workflow_id: object) -> None:
        if event := self._next.pop(str(workflow_id), None):
            event.set()

    def _wake_all(self) -> None:
        while self._next:
            self._next.popitem()[1].set()


@dataclass(frozen=True)
class Services:
    pool: Pool
    workflow_client: WorkflowClient
    token: str
    changes: Changes = field(default_factory=Changes)
    watcher: Watcher = field(default_factory=Watcher)
    rates: RateLimit = field(default_factory=RateLimit)


@dataclass(frozen=True)
class Caller:
    pool: Pool
    workflow_client: WorkflowClient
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


async def identify(services: Services, claim: tokens.Claim) -> Caller:
    """A token's holder has the token's name and workspace. Only the operator may say who it is, and where."""
    if hmac.compare_digest(claim.token, tokens.hashed(services.token)):
        workspace = "default" if claim.workspace is None else claim.workspace
        if not NAME.fullmatch(workspace):
            raise InputError(f"A workspace's name {NAME_RULE}")
        name = claim.name if claim.name.strip().lower() not in ("", *STROPS_NAMES) else "the owner"
        return Caller(services.pool, services.workflow_client, workspace, name, None, claim.token)
    if not (token := await tokens.find(services.pool, claim.token)):
        raise HTTPException(401, _NO_TOKEN, {"WWW-Authenticate": "Bearer"})
    if claim.workspace not in (None, token.workspace):
        raise HTTPException(403, f"This token is for the workspace {token.workspace!r} only.")
    return Caller(services.pool, services.workflow_client, token.workspace, token.name, token, claim.token)


async def _caller(
    request: Request,
    _: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    strop_workspace: Annotated[str | None, Header(description="Default: the token's own, or else `default`.")] = None,
    strop_user: Annotated[str | None, Header(description="The operator's name in the log, percent-encoded.")] = None,
) -> Caller:
    """`Auth` has read the headers. They stand here for the OpenAPI document."""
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
