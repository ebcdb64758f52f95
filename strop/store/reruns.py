"""Finding a recorded run, and handing on what came of running it again."""

from strop.core import messages as m
from strop.core.values import Json, clip
from strop.errors import NotFoundError
from strop.store.database import Db, key
from strop.store.workings import Workings


async def agents_with(db: Db, workspace: str, run: str) -> list[str]:
    rows = await db.fetch(
        """
        select agent
        from agents a, lateral (select from runs where (workspace, agent, id) = ($1, a.agent, $2) limit 1) r
        where workspace = $1 order by agent
        """,
        workspace,
        run,
    )
    return [row["agent"] for row in rows]


async def recorded(db: Db, ref: m.Ref, run: str) -> tuple[int, int, dict[str, Json]]:
    """The run's version, its `seq`, and what was sent."""
    row = await db.fetchrow(
        "select version, seq, body from runs where (workspace, agent, id) = ($1, $2, $3)", *key(ref), run
    )
    if not row:
        raise NotFoundError(f"{ref.agent} has no run {clip(run)!r}.")
    return row["version"], row["seq"], row["body"]


def workings(db: Db, order: m.RerunOrder) -> Workings:
    return Workings(db, order.ref, f"rerun {order.id}")


async def forget(kept: Workings) -> None:
    """Its model calls stay on record, since budgets are counted from them."""
    for table, column in (("workings", "scope"), ("model_replies", "account")):
        query = f"delete from {table} where (workspace, agent, {column}) = ($1, $2, $3)"
        await kept.db.execute(query, *key(kept.ref), kept.scope)
