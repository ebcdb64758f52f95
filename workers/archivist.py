"""Copying closed histories to PostgreSQL before Temporal deletes them.

It asks Temporal's list for what has closed lately. So it adds no event to any history, an idle agent costs it
nothing, and it also finds the workflows that had no chance to say that they were ending.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from itertools import cycle

from temporalio.api.history.v1 import History
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client

from strop.core.explain.histories import owner_of
from strop.core.messages import Ref
from strop.errors import NotFoundError
from strop.histories import visible
from strop.steps import signals, waking
from strop.store import agents, histories
from strop.store.database import Pool, transaction
from strop.workers.floods import Floods
from strop.workers.temporal import EMBEDDED

PERIOD = 20
FLOOD_PERIOD = 1
LAST_SWEEP = 1.5  # seconds; the supervisor does not wait long for a worker that is stopping
FIRST_OVERLAP = timedelta(days=1)
SHORT_OVERLAP = timedelta(seconds=10)
RETENTION = timedelta(days=30)

log = logging.getLogger("strop")


@asynccontextmanager
async def archiving(client: Client, pool: Pool, floods: Floods) -> AsyncIterator[None]:
    sweeping = asyncio.create_task(_keep_sweeping(client, pool, floods))
    try:
        yield
    finally:
        sweeping.cancel()
        await asyncio.wait([sweeping], timeout=0.5)
        last = asyncio.create_task(_tried(client, pool, visible.OVERLAP))
        await asyncio.wait([last], timeout=LAST_SWEEP)
        last.cancel()


async def _keep_sweeping(client: Client, pool: Pool, floods: Floods) -> None:
    while not await _tried(client, pool, FIRST_OVERLAP, lengthen=bool(os.environ.get(EMBEDDED))):
        await asyncio.sleep(PERIOD)
    # The list seldom lags by more than a moment, so most sweeps need not read it far back.
    for overlap in cycle([*[SHORT_OVERLAP] * 14, visible.OVERLAP]):
        # Temporal ends a workflow whose history a flood has filled, and refuses its senders until it is revived.
        await floods.wait(PERIOD - FLOOD_PERIOD)
        await asyncio.sleep(FLOOD_PERIOD)
        await _tried(client, pool, overlap)


async def _tried(client: Client, pool: Pool, overlap: timedelta, *, lengthen: bool = False) -> bool:
    try:
        await sweep(client, pool, overlap)
        if lengthen:
            await _lengthen_retention(client)
    except Exception as error:  # either server may be restarting, and the next sweep goes on from the same place
        log.warning("Could not archive the closed histories, and will try again: %s", error)
        return False
    return True


async def sweep(client: Client, pool: Pool, overlap: timedelta = visible.OVERLAP) -> None:
    """The oldest first, each committed by itself, so that a sweep that is cut short leaves no gap behind the mark."""
    async with transaction(pool) as turn:
        if not await histories.take_turn(turn):
            return
        closed = await visible.listed(client, visible.closed_since(await histories.mark(pool), overlap))
        held = await histories.held(pool, [entry.id for entry in closed])
        for entry in sorted(closed, key=lambda entry: entry.closed_at or entry.started_at):
            if entry.id in held or not (ref := owner_of(entry.workflow_id)):
                continue
            if history := await visible.fetch(client, entry.workflow_id, entry.id):
                if entry.workflow_id == ref.workflow_id and entry.status != "continued_as_new":
                    await _revive(client, pool, ref, entry.id, history)
                await histories.add(pool, ref, entry, history.SerializeToString())
            else:
                log.warning("Temporal deleted a history of %s before it was archived.", entry.workflow_id)


async def _revive(client: Client, pool: Pool, ref: Ref, run: str, history: History) -> None:
    """Keep the last signals of a workflow that has ended, and have a new one start from the records."""
    await signals.salvage(pool, client, ref, run, history)
    with suppress(NotFoundError):  # it was started for an agent that nobody has registered
        if not (await agents.standing(pool, ref)).archived:
            await waking.wake(client, ref)


async def _lengthen_retention(client: Client) -> None:
    """The embedded server's own day runs on while Strop is down, so a crash on Friday would lose the last minute."""
    request = UpdateNamespaceRequest(namespace=client.namespace)
    request.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
    await client.workflow_service.update_namespace(request)
