"""What an agent has been through: the audit log and the lessons. Writing a key twice changes nothing."""

from datetime import datetime

from strop.core.messages import Ref
from strop.core.values import Json
from strop.store.database import Db, key


async def write(
    db: Db,
    ref: Ref,
    once: str,
    event: str,
    text: str,
    *,
    by: str = "strop",
    version: int | None = None,
    cycle: int | None = None,
) -> None:
    await db.execute(
        """
        insert into log (workspace, agent, key, event, text, actor, version, cycle)
        values ($1, $2, $3, $4, $5, $6, $7, $8) on conflict do nothing
        """,
        *key(ref),
        f"{event}:{once}",
        event,
        text,
        by,
        version,
        cycle,
    )


async def read(db: Db, ref: Ref, *, after: int | None, limit: int) -> list[dict[str, Json]]:
    """The entries that follow `after`, or else the last ones. Oldest first."""
    rows = await db.fetch(
        f"""
        select seq, at, event, text, actor as by, version, cycle from log
        where workspace = $1 and agent = $2 and seq > $3 order by seq {"desc" if after is None else "asc"} limit $4
        """,
        *key(ref),
        after or 0,
        limit,
    )
    return sorted((dict(row) for row in rows), key=lambda entry: entry["seq"])


async def earlier(db: Db, ref: Ref, *, before: int | None, limit: int) -> list[dict[str, Json]]:
    """The entries that precede `before`, or else the last ones. Newest first."""
    rows = await db.fetch(
        """
        select seq, at, event, text, actor as by, version, cycle from log
        where workspace = $1 and agent = $2 and seq < $3 order by seq desc limit $4
        """,
        *key(ref),
        2**63 - 1 if before is None else before,
        limit,
    )
    return [dict(row) for row in rows]


async def learn(db: Db, ref: Ref, once: str, fingerprint: str, text: str) -> None:
    await db.execute(
        "insert into lessons values ($1, $2, $3, $4, $5) on conflict do nothing",
        *key(ref),
        once,
        fingerprint,
        text,
    )


async def lessons(db: Db, ref: Ref, most: int) -> list[str]:
    """The latest, oldest first."""
    rows = await db.fetch(
        "select text from lessons where workspace = $1 and agent = $2 order by created_at desc limit $3",
        *key(ref),
        most,
    )
    return [row["text"] for row in reversed(rows)]


async def dated_lessons(db: Db, ref: Ref, *, before: datetime | None, limit: int) -> list[dict[str, Json]]:
    """Newest first, each with the cycle that was dropped or the version that was reverted."""
    rows = await db.fetch(
        r"""
        select created_at as at, text, substring(key from '^cycle (\d+)$')::int as cycle,
               substring(key from '^v(\d+)$')::int as version
        from lessons where workspace = $1 and agent = $2 and created_at < coalesce($3::timestamptz, 'infinity')
        order by created_at desc limit $4
        """,
        *key(ref),
        before,
        limit,
    )
    return [dict(row) for row in rows]


async def refused(db: Db, ref: Ref) -> dict[str, str]:
    """The patches that are not to be offered again: each one's lesson by its fingerprint."""
    rows = await db.fetch("select fingerprint, text from lessons where workspace = $1 and agent = $2", *key(ref))
    return {row["fingerprint"]: row["text"] for row in rows if row["fingerprint"]}


async def share(db: Db, ref: Ref, version: int, text: str) -> None:
    await db.execute("insert into successes values ($1, $2, $3, $4) on conflict do nothing", *key(ref), version, text)


async def shared_with(db: Db, ref: Ref, most: int) -> list[tuple[str, int, str]]:
    """What worked for the workspace's other agents and was not reverted, with each agent and its live version."""
    rows = await db.fetch(
        """
        select agent, live, text from successes
        join agents using (workspace, agent) left join reverts using (workspace, agent, version)
        where workspace = $1 and agent <> $2 and reverts.version is null
        order by successes.created_at desc limit $3
        """,
        *key(ref),
        most,
    )
    return [(row["agent"], row["live"], row["text"]) for row in rows]
