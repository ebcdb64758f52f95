"""The status of every agent in a workspace."""

import asyncio
from datetime import UTC, datetime

from strop.core import lifecycle
from strop.core import messages as m
from strop.server.conductor import Conductor
from strop.store import agents, roster
from strop.store.database import Pool

ALL_ASKED_UP_TO = 100
ASKED_AT_ONCE = 16


async def of_workspace(pool: Pool, conductor: Conductor, workspace: str) -> list[lifecycle.Status]:
    """A workflow that has left the worker's cache must replay to answer. So among many, those at rest are not asked."""
    names = await agents.names(pool, workspace)
    known = await from_records(pool, workspace) if len(names) > ALL_ASKED_UP_TO else {}
    room = asyncio.Semaphore(ASKED_AT_ONCE)

    async def ask(name: str) -> None:
        async with room:
            known[name] = await conductor.status(m.Ref(workspace=workspace, agent=name))

    await asyncio.gather(*(ask(name) for name in names if name not in known))
    return [known[name] for name in names]


async def from_records(pool: Pool, workspace: str) -> dict[str, lifecycle.Status]:
    """Of the agents at rest. Only their workflows know `last_outcome` and `rejected_signals`."""
    now = datetime.now(UTC)
    return {state.ref.agent: lifecycle.describe(state, now) for state in await roster.at_rest(pool, workspace)}
