"""Each cycle's trace: its ids, which every worker must agree on, and what its root span is to say."""

import secrets
import time

from strop.core.messages import Ref
from strop.core.values import Json
from strop.store.database import Db, key

MOST_CAUSES = 64  # each may have two links, and the SDK keeps 128


async def of_cycle(db: Db, ref: Ref, cycle: int) -> tuple[str, str]:
    """The ids of the trace and of its root span. The first to ask makes them."""
    [(trace, span)] = await db.fetch(
        """
        insert into cycle_traces (workspace, agent, cycle, trace, span, began) values ($1, $2, $3, $4, $5, $6)
        on conflict (workspace, agent, cycle) do update set cycle = $3 returning trace, span
        """,
        *key(ref),
        cycle,
        secrets.token_hex(16),
        secrets.token_hex(8),
        time.time_ns(),
    )
    return trace, span


async def waiting_cycle(db: Db, ref: Ref) -> int | None:
    cycle: int | None = await db.fetchval(
        "select max(cycle) from cycles where workspace = $1 and agent = $2 and state = 'waiting'", *key(ref)
    )
    return cycle


async def note_causes(db: Db, ref: Ref, cycle: int) -> None:
    """One item from each request comes first, so that a large batch does not crowd out the others."""
    await db.execute(
        """
        with claimed as (
            select id, run, traceparent, seq from feedback
            where workspace = $1 and agent = $2 and failure and not replaced and claimed_by = $3 limit 10000
        ), chosen as (
            select id, run, traceparent from claimed
            order by row_number() over (partition by traceparent order by seq desc), seq desc limit $4
        )
        update cycle_traces set causes = (select json_agg(chosen) from chosen)
        where workspace = $1 and agent = $2 and cycle = $3
        """,
        *key(ref),
        cycle,
        MOST_CAUSES,
    )


async def close_ended(db: Db, ref: Ref) -> list[dict[str, Json]]:
    """The cycles that have ended, each to one caller only."""
    rows = await db.fetch(
        """
        update cycle_traces t set closed = true from cycles c
        where (t.workspace, t.agent) = ($1, $2) and not closed and (c.workspace, c.agent, c.cycle) = ($1, $2, t.cycle)
          and c.state not in ('queued', 'running', 'waiting')
        returning t.cycle, trace, span, began, causes, state, trigger, reason, proposal, version
        """,
        *key(ref),
    )
    return [dict(row) for row in rows]
