"""Deleting Strop's own leftovers, whatever the retention. One sweep serves every workspace."""

from collections.abc import AsyncIterator
from datetime import timedelta

from strop.store import candidates
from strop.store.database import Db, Pool

BATCH = 1_000
_TURN = 0x5712_11

_OPEN_CYCLE = """exists (select from cycles c where (c.workspace, c.agent) = (t.workspace, t.agent)
                         and state in ('queued', 'running', 'waiting') and {})"""
IN_ROLLOUT = """exists (select from agents a where (a.workspace, a.agent) = (t.workspace, t.agent)
                        and live <> stable and {})"""
_OF_OPEN_CYCLE = _OPEN_CYCLE.format("t.account = 'cycle ' || cycle")
# A trial's scope names its two snapshots. It goes on from its scores for as long as its verdict may change.
_STILL_TRIED = " or ".join(
    [
        _OPEN_CYCLE.format("(t.scope = 'cycle ' || cycle or t.at >= started_at)"),
        IN_ROLLOUT.format(
            """strpos(t.scope, (select snapshot from versions v
                                where (v.workspace, v.agent, v.version) = (a.workspace, a.agent, live))) > 0"""
        ),
    ]
)
# A draft is filed under "introspection", where a queued cycle may yet ask for it.
_STILL_WORKED_ON = " or ".join(
    [
        _OPEN_CYCLE.format("(t.scope = 'cycle ' || cycle or t.scope = 'introspection' and state <> 'waiting')"),
        IN_ROLLOUT.format("t.scope = 'watch of v' || live"),
    ]
)
# A publish that waits asks again whether each channel has been told.
_MAY_BE_ASKED = f"""{_OPEN_CYCLE.format("true")} or exists (
    select from errands e where (e.workspace, e.agent, e.state) = (t.workspace, t.agent, 'pending'))"""
# Only of agents that are active. One whose whole life was an afternoon long ago is still plotted by the minute.
_FINE_COUNTS = """(workspace, agent) in (
    select workspace, agent from quality where grain = 86400 and at > extract(epoch from now())::bigint - 2 * 86400
) and grain {} and at < extract(epoch from now())::bigint - {} * 86400"""

_LEFTOVERS = (
    ("spans", "at < now() - interval '1 day'"),
    ("model_replies", f"at < now() - interval '7 days' and not {_OF_OPEN_CYCLE}"),
    ("workings", f"passing_since < now() - interval '7 days' and not ({_STILL_WORKED_ON})"),
    ("model_calls", f"at < now() - interval '90 days' and not {_OF_OPEN_CYCLE}"),
    ("scores", f"at < now() - interval '30 days' and not ({_STILL_TRIED})"),
    ("exposures", f"at < now() - interval '30 days' and not {IN_ROLLOUT.format('live = t.rollout')}"),
    (  # The last introspection sets the next one's time, and a branch is made once however often it is asked for.
        "errands",
        f"""created_at < now() - interval '30 days' and state <> 'pending' and kind not in ('git', 'introspection')
            and not ({_MAY_BE_ASKED})""",
    ),
    ("quality", _FINE_COUNTS.format("in (1, 60)", 7)),
    ("quality", _FINE_COUNTS.format("= 3600", 90)),
)


async def take_turn(db: Db) -> bool:
    """Whether no other worker is sweeping. The turn lasts until the transaction ends."""
    return bool(await db.fetchval("select pg_try_advisory_xact_lock($1)", _TURN))


async def is_due(db: Db) -> bool:
    return bool(await db.fetchval("select due <= now() from sweeps"))


async def put_off(db: Db, pause: timedelta) -> None:
    await db.execute("update sweeps set due = now() + $1", pause)


async def prune(db: Pool) -> AsyncIterator[int]:
    """Yields the size of each batch, once it is committed."""
    for table, where in _LEFTOVERS:
        batch = f"select ctid from {table} t where {where} limit {BATCH} for update of t skip locked"
        while count := int((await db.execute(f"delete from {table} where ctid = any(array({batch}))")).split()[-1]):
            yield count
    async for count in candidates.prune(db):
        yield count
