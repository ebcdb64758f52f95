"""How long a workspace keeps its runs and feedback, and deleting those that are past it, a batch at a time."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime

from strop.core.messages import Ref
from strop.core.values import Json
from strop.privacy import expired_records, forget_records
from strop.store import problems, scans
from strop.store.database import BULK_SECONDS, OWN, Db, Pool, key, lock_cases, transaction
from strop.store.garbage_collection import IN_ROLLOUT, expire_spot_checks, expire_tool_results
from strop.store.query_helpers import BATCH_BYTES, within

BATCH = 200

_EXPOSED = """exists (select from exposures e
                      where (e.workspace, e.agent, e.run, e.rollout) = (t.workspace, t.agent, t.id, a.live))"""
_IS_READ = """exists (select from agents a where (a.workspace, a.agent) = (t.workspace, t.agent)
                      and live is not null and archived_at is null)"""
# Unread feedback stays, unless all that it does is wait for a run or an original which has not come in all that time,
# or for an agent that is archived or was never registered.
_FEEDBACK_STAYS = f"""
    not digested and {_IS_READ} and (has_input or run is null and replaces is null
        or exists (select from runs r where (r.workspace, r.agent, r.id) = (t.workspace, t.agent, t.run))
        or exists (select from feedback o where (o.workspace, o.agent, o.id) = (t.workspace, t.agent, t.replaces)))
    or exists (select from feedback n where (n.workspace, n.agent, n.replaces) = (t.workspace, t.agent, t.id)
               and (n.created_at >= $2 or t.digested and not n.digested and {_IS_READ}))
    or exists (select from cycles c where (c.workspace, c.agent, c.cycle) = (t.workspace, t.agent, t.claimed_by)
               and state in ('queued', 'running', 'waiting'))
    or {IN_ROLLOUT.format("t.version = live")}
"""
_RUN_STAYS = f"""
    exists (select from outcomes o where (o.workspace, o.agent, o.run) = (t.workspace, t.agent, t.id)
            and next_at is not null)
    or {IN_ROLLOUT.format(_EXPOSED)}
"""


@dataclass(frozen=True)
class Retention:
    """In seconds. None is for ever."""

    runs: float | None = None
    feedback: float | None = None


async def of(db: Db, workspace: str) -> Retention:
    row = await db.fetchrow("select keep_runs, keep_feedback from workspaces where workspace = $1", workspace)
    return Retention(*(row or ()))


async def put(db: Db, workspace: str, kept: Retention) -> None:
    await db.execute(
        """insert into workspaces (workspace, keep_runs, keep_feedback) values ($1, $2, $3)
           on conflict (workspace) do update set keep_runs = $2, keep_feedback = $3""",
        workspace,
        kept.runs,
        kept.feedback,
    )
    await db.execute("update sweeps set due = now()")


async def limits(db: Db) -> list[tuple[str, datetime | None, datetime | None]]:
    """Each workspace that has a retention, and the times before which its runs and its feedback have expired."""
    rows = await db.fetch(
        """select workspace, now() - make_interval(secs => keep_runs), now() - make_interval(secs => keep_feedback)
           from workspaces where coalesce(keep_runs, keep_feedback) is not null"""
    )
    return [(row[0], row[1], row[2]) for row in rows]


async def _expired(
    db: Db, table: str, where: str, workspace: str, before: datetime
) -> AsyncIterator[tuple[Ref, list[Json]]]:
    """The oldest first. The caller takes each batch out of `where` before it asks for the next."""
    since = None
    oldest = f"""
        select * from {table} t
        where workspace = $1 and created_at < $2 and created_at >= coalesce($3::timestamptz, 'epoch') and {where}
        order by created_at limit {BATCH}
    """
    while rows := await db.fetch(f"select * from {within(oldest, BATCH_BYTES)} batch", workspace, before, since):
        since, batches = rows[-1]["created_at"], defaultdict(list)
        for row in rows:
            batches[row["agent"]].append(row)
        for agent, batch in batches.items():
            yield Ref(workspace=workspace, agent=agent), batch


async def expire_feedback(pool: Pool, workspace: str, before: datetime) -> AsyncIterator[int]:
    """Yields the size of each batch, once it is committed."""
    await problems.expire(pool, workspace, before)
    where = f"created_at < 'infinity' and not ({_FEEDBACK_STAYS})"
    async for ref, items in _expired(pool, "feedback", where, workspace, before):
        async with transaction(pool, wait=BULK_SECONDS) as db:
            await lock_cases(db, ref)
            await expired_records.of_feedback(db, ref, items)
            await forget_records.delete_feedback(db, ref, [item["id"] for item in items])
        yield len(items)


async def expire_runs(pool: Pool, workspace: str, before: datetime) -> AsyncIterator[int]:
    """A run stays for as long as any feedback about it does."""
    await expire_tool_results(pool, workspace, before)
    await expire_spot_checks(pool, workspace, before)
    async for ref, runs in _expired(pool, "runs", f"not spared and not ({_RUN_STAYS})", workspace, before):
        async with transaction(pool, wait=BULK_SECONDS) as db:
            await lock_cases(db, ref)
            rated = await db.fetch(
                f"""update runs r set spared = true where {OWN} and id = any($3)
                   and exists (select from feedback f where (f.workspace, f.agent, f.run) = ($1, $2, r.id))
                   returning id""",
                *key(ref),
                [run["id"] for run in runs],
            )
            spared, manifest = {row["id"] for row in rated}, await forget_records.live_manifest(db, ref)
            gone = [run for run in runs if run["id"] not in spared]
            named = [run for run in gone if run["conversation"] or "subject" in run["body"]]
            bodies = [
                (run["body"], case)
                for run in named
                for case in await forget_records.cases_of_run(db, ref, manifest, run)
            ]
            await expired_records.of_runs(db, ref, bodies)
            await forget_records.delete_runs(db, ref, [run["id"] for run in gone])
            await scans.delete_replies(db, ref)
        yield len(gone)


async def expired_histories(db: Db, workspace: str, before: datetime) -> list[tuple[str, str]]:
    """A batch of them, each as its workflow's id and its own."""
    query = f"select workflow_id, id from histories where workspace = $1 and closed_at < $2 limit {BATCH}"
    return [(row[0], row[1]) for row in await db.fetch(query, workspace, before)]


async def delete_history(db: Db, workspace: str, run_id: str) -> None:
    await db.execute("delete from histories where workspace = $1 and id = $2", workspace, run_id)
