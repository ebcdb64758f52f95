"""What an agent has been through: the audit log and the lessons. Writing a key twice changes nothing."""

from collections.abc import Collection, Sequence
from datetime import datetime

from strop.core.explain.record_filters import LOG_KINDS, LogFilter
from strop.core.messages import Ref
from strop.core.values import Json
from strop.store.database import OWN, Db, key

NO_AGENT = ""  # in place of an agent's name, for an entry about the whole workspace

STROPS_NAMES = ("strop", "introspection")  # under which the log has what no person did
MOST_SEARCHED = 20_000  # entries, for one page

_ENTRY = "seq, at, nullif(agent, '') as agent, event, text, actor as by, version, cycle"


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
) -> bool:
    """Whether the entry is new."""
    new = await db.fetchval(
        """
        insert into log (workspace, agent, key, event, text, actor, version, cycle)
        values ($1, $2, $3, $4, $5, $6, $7, $8) on conflict do nothing returning true
        """,
        *key(ref),
        f"{event}:{once}",
        event,
        text,
        by,
        version,
        cycle,
    )
    return bool(new)


async def written(db: Db, ref: Ref, entries: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
    """Those that the log has, each as its event and its `once`."""
    names = {f"{event}:{once}": (event, once) for event, once in entries}
    rows = await db.fetch(f"select key from log where {OWN} and key = any($3)", *key(ref), list(names))
    return {names[row[0]] for row in rows}


def _of(agent: str | None) -> str:
    """Two texts, so that each keeps a plan that walks its own index."""
    return "$2::text is null" if agent is None else "agent = $2"


async def read(db: Db, workspace: str, agent: str | None, *, after: int | None, limit: int) -> list[dict[str, Json]]:
    """The entries that follow `after`, or else the last ones. Oldest first. With no agent, the whole workspace's."""
    if after is None:
        query = f"select {_ENTRY} from log where workspace = $1 and {_of(agent)} order by seq desc limit $3"
        return [dict(row) for row in reversed(await db.fetch(query, workspace, agent, limit))]
    rows = await db.fetch(
        f"select {_ENTRY} from log where workspace = $1 and {_of(agent)} and seq > $3 order by seq limit $4",
        workspace,
        agent,
        after,
        limit,
    )
    return [dict(row) for row in rows]


async def search(
    db: Db, workspace: str, agent: str | None, wanted: LogFilter, limit: int
) -> tuple[list[dict[str, Json]], int | None]:
    """The newest matches among the next `MOST_SEARCHED` entries, and the `before` from which to go on, if any.

    A waiting proposal gets a verdict for each batch of new cases. Only the last is listed, unless all are asked for.
    """
    start = (workspace, agent, 2**63 - 1 if wanted.before is None else wanted.before)
    earlier = f"from log where workspace = $1 and {_of(agent)} and seq < $3 order by seq desc"
    rows = await db.fetch(
        f"""
        select {_ENTRY} from (select * {earlier} limit {MOST_SEARCHED}) entry
        where ($4::text[] is null or event ^@ any($4)) and (not $5 or actor <> all($6))
          and ($7 = '' or strpos(lower(text || ' ' || actor), lower($7)) > 0)
          and (event <> 'verdict' or $4 is not null or seq = (
              select seq from log where (workspace, agent, cycle) = ($1, entry.agent, entry.cycle) and event = 'verdict'
              order by seq desc limit 1
          ))
        order by seq desc limit $8
        """,
        *start,
        LOG_KINDS.get(wanted.kind),
        wanted.kind == "people",
        STROPS_NAMES,
        (wanted.search or "").strip(),
        limit + 1,
    )
    if len(rows) > limit:
        return [dict(row) for row in rows[:limit]], rows[limit - 1]["seq"]
    unsearched = await db.fetchval(f"select seq + 1 {earlier} offset {MOST_SEARCHED} limit 1", *start)
    return [dict(row) for row in rows], unsearched


async def promotions(db: Db, ref: Ref, versions: Sequence[int]) -> dict[int, list[dict[str, Json]]]:
    """The entries for the times that a person moved each version on, oldest first, with the `share` that it got."""
    rows = await db.fetch(
        f"""
        select live, share, entry.* from routings, lateral (
            select {_ENTRY} from log
            where {OWN} and key = case when live = stable then 'stable:' else 'staged:' end || revision limit 1
        ) entry
        where routings.workspace = $1 and routings.agent = $2 and live = any($3) and strpos(text, ': promoted by ') > 0
        order by revision
        """,
        *key(ref),
        versions,
    )
    return {version: [dict(row) for row in rows if row["live"] == version] for version in versions}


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
    rows = await db.fetch(f"select text from lessons where {OWN} order by created_at desc limit $3", *key(ref), most)
    return [row["text"] for row in reversed(rows)]


async def dated_lessons(db: Db, ref: Ref, *, before: datetime | None, limit: int) -> list[dict[str, Json]]:
    """Newest first, each with the cycle that was dropped or the version that was reverted."""
    rows = await db.fetch(
        rf"""
        select created_at as at, text, substring(key from '^cycle (\d+)$')::int as cycle,
               substring(key from '^v(\d+)$')::int as version
        from lessons where {OWN} and created_at < coalesce($3::timestamptz, 'infinity')
        order by created_at desc limit $4
        """,
        *key(ref),
        before,
        limit,
    )
    return [dict(row) for row in rows]


async def refused(db: Db, ref: Ref) -> dict[str, str]:
    """The patches that are not to be offered again: each one's lesson by its fingerprint."""
    rows = await db.fetch(f"select fingerprint, text from lessons where {OWN}", *key(ref))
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
