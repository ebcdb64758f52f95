"""What overview pages show, from the records alone: agents, their versions, and quality and spending over time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from strop.core.explain.quality import Counts, Mark, Slot, Span, moment
from strop.core.lifecycle import State
from strop.core.messages import Policy, Ref, Surveyed
from strop.core.values import Json
from strop.store import tallies
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import rows_with

_SUMS = ", ".join(
    f"coalesce(sum(count) filter (where name = '{name}'), 0)::bigint as {name}" for name in ("runs", "good", "failures")
)

MOST_ADMITTED = 200  # selected runs in a row
LATELY = timedelta(days=1)  # how long a revert is news
NEEDS = ("approval", "trouble", "revert", "paused", None)  # the most pressing first

_DISMISSED = """exists (
    select from log where (log.workspace, log.agent, log.key) = ($1, reverts.agent, 'dismissed:' || reverts.version)
)"""

# A proposal that has been marked since the survey has been approved, or is about to be surveyed again.
# $3 is the person who looks, whose own rollback is no news to them.
_RANKED = f"""
    with open as (
        select agent, bool_or(state <> 'waiting') as improving, bool_or(state = 'waiting') as waiting,
               max(cycle) filter (where state = 'waiting' and cycle = asks and updated_at <= at) as asks,
               max(trouble) filter (where state = 'running') as trouble
        from cycles left join surveys using (workspace, agent)
        where workspace = $1 and state in ('queued', 'running', 'waiting') group by 1
    ), stuck as (
        select agent, max(problem) as problem from errands
        where workspace = $1 and state = 'pending' and problem is not null group by 1
    ), reverted as (
        select distinct on (agent) agent, version as reverted, created_at as reverted_at,
               reverted_by <> $3 and not {_DISMISSED} as is_news
        from reverts
        where workspace = $1 and created_at > now() - interval '{LATELY.days} days' order by agent, created_at desc
    ), ranked as (
        select agent, live, stable, revision, paused, improving, waiting, asks, reverted, reverted_at,
               coalesce(trouble, problem) as trouble,
               case when asks is not null then 0 when coalesce(trouble, problem) is not null then 1
                    when is_news then 2 when paused then 3 else 4 end as rank
        from agents left join open using (agent) left join stuck using (agent) left join reverted using (agent)
        where workspace = $1 and live is not null and archived_at is null and strpos(lower(agent), lower($2)) > 0
    )
"""


@dataclass(frozen=True)
class Spent:
    tokens: int
    unpriced_tokens: int  # those that `cost` leaves out
    cost: float | None  # in US dollars; None if no price is known


async def count_ratings(db: Db, ref: Ref, added: Sequence[str], withdrawn: Sequence[str]) -> None:
    """Count feedback that has just been read, and take back what has been replaced."""
    await db.execute(
        f"""
        insert into quality
        select $1, $2, grain, at, version, case when failure then 'failures' else 'good' end, sum(count)
        from (
            select counted_at, version, failure, sum(change) as count
            from (select unnest($3::text[]), 1 union all select unnest($4::text[]), -1) named (id, change),
                 lateral (select * from feedback where (workspace, agent, id) = ($1, $2, named.id) limit 1) f
            where counted_at is not null group by 1, 2, 3
        ) batch, slots(counted_at, (select created_at from agents where {OWN}))
        group by 3, 4, 5, 6
        on conflict (workspace, agent, grain, at, version, name) do update set count = quality.count + excluded.count
        """,
        *key(ref),
        added,
        withdrawn,
    )


async def admit_selected(db: Db, ref: Ref, runs: Sequence[str]) -> set[str]:
    """Let quality count the selected ratings of the runs that directly follow each of these. Return their ids.

    These runs were rated in turn, from what the selection had left, and so look better than traffic does. With the
    selected runs between them they are a whole stretch of it.
    """
    admitted: set[str] = set()
    for run in runs:
        rows = await db.fetch(
            f"""
            with later as (
                select seq, created_at, array(
                    select id from {rows_with("feedback", "run", "r.id")} f where selected and not replaced
                ) as ratings, exists (
                    select from {rows_with("feedback", "run", "r.id")} f where counted_at is not null and not replaced
                ) as counted
                from (
                    select * from runs where {OWN} and seq > 0
                    and seq > (select seq from runs where (workspace, agent, id) = ($1, $2, $3))
                    order by seq limit {MOST_ADMITTED}
                ) r
            ), passed as (
                select unnest(ratings) as id, created_at from later
                where not counted and seq < all (select seq from later where ratings = '{{}}' and not counted)
            )
            update feedback f set counted_at = (select created_at from passed where passed.id = f.id)
            where {OWN} and id = any(array(select id from passed)) and counted_at is null returning id
            """,
            *key(ref),
            run,
        )
        admitted |= {row["id"] for row in rows}
    return admitted


async def lifespans(db: Db, workspace: str, agents: Sequence[str]) -> dict[str, tuple[int, int]]:
    """When each agent began, and when it last had a run, a rating or a change of routing."""
    rows = await db.fetch(
        """
        select agent, floor(extract(epoch from created_at))::bigint as born, greatest(
            (select max(at) from quality q where (q.workspace, q.agent, grain) = ($1, a.agent, 1)),
            (select max(at) from quality q where (q.workspace, q.agent, grain) = ($1, a.agent, 60)),
            (select ceil(extract(epoch from at))::bigint from routings r
             where (r.workspace, r.agent, r.revision) = ($1, a.agent, a.revision))
        ) as last
        from agents a where workspace = $1 and agent = any($2)
        """,
        workspace,
        agents,
    )
    return {row["agent"]: (row["born"], row["last"]) for row in rows}


async def slots(db: Db, workspace: str, spans: Mapping[str, Span]) -> dict[str, list[Slot]]:
    """Each agent's, oldest first."""
    rows = await db.fetch(
        f"""
        select wanted.agent, slot.*
        from unnest($2::text[], $3::bigint[], $4::bigint[], $5::int[], $6::int[])
             wanted (agent, since, till, step, grain),
        lateral (
            select at / step * step as at,
                   version in (select version from reverts r where (r.workspace, r.agent) = ($1, wanted.agent)) as gone,
                   min(version) as oldest, max(version) as newest, {_SUMS}
            from quality q
            where (q.workspace, q.agent, q.grain) = ($1, wanted.agent, wanted.grain) and at >= since and at < till
            group by 1, 2
        ) slot order by at
        """,
        workspace,
        list(spans),
        *([getattr(span, name) for span in spans.values()] for name in ("start", "end", "step", "grain")),
    )
    found = defaultdict(list)
    for agent, at, reverted, oldest, newest, *counts in rows:
        found[agent].append(Slot(at, reverted, oldest, newest, Counts(*counts)))
    return found


async def marks(db: Db, ref: Ref, over: Span) -> list[Mark]:
    within = f"where {OWN} and created_at >= $3 and created_at < $4"
    rows = await db.fetch(
        f"""
        select created_at, 'published', version from versions {within}
        union all select created_at, 'reverted', version from reverts {within} order by 1
        """,
        *key(ref),
        moment(over.start),
        moment(over.end),
    )
    return [Mark(*row) for row in rows]


async def of_versions(db: Db, ref: Ref, versions: Sequence[int]) -> dict[int, Counts]:
    rows = await db.fetch(
        f"""
        select version, {_SUMS} from quality
        where {OWN} and grain = 0 and at = 0 and version = any($3) group by 1
        """,
        *key(ref),
        versions,
    )
    return dict.fromkeys(versions, Counts()) | {version: Counts(*counts) for version, *counts in rows}


async def of_each(db: Db, workspace: str, versions: Mapping[str, int]) -> dict[str, Counts]:
    """The whole life of one version of each of these agents."""
    rows = await db.fetch(
        f"""
        select wanted.agent, sums.* from unnest($2::text[], $3::int[]) wanted (agent, version), lateral (
            select {_SUMS} from quality q
            where (q.workspace, q.agent, q.grain, q.at, q.version) = ($1, wanted.agent, 0, 0, wanted.version)
        ) sums
        """,
        workspace,
        list(versions),
        list(versions.values()),
    )
    return {agent: Counts(*counts) for agent, *counts in rows}


async def spent(db: Db, ref: Ref) -> dict[str, Spent]:
    """On Strop's own model calls, and those of trials. Days are in UTC."""
    rows = await db.fetch(
        f"""
        select period, coalesce(sum(tokens), 0)::bigint, coalesce(sum(unpriced), 0)::bigint, coalesce(sum(cost), 0)
        from (values ('today', 1), ('month', 30), ('all', 100000)) periods (period, days)
        left join spending on {OWN} and day > (now() at time zone 'UTC')::date - days
        group by period, days order by days
        """,
        *key(ref),
    )
    return {
        period: Spent(tokens, unpriced, None if 0 < unpriced == tokens else cost)
        for period, tokens, unpriced, cost in rows
    }


async def needs(db: Db, workspace: str, named: str, person: str) -> dict[str | None, int]:
    """How many of the agents with `named` in their name have each need."""
    query = f"{_RANKED} select rank, count(*) from ranked group by 1 order by 1"
    rows = await db.fetch(query, workspace, named, person)
    return {NEEDS[rank]: count for rank, count in rows}


async def page_of_agents(
    db: Db, workspace: str, named: str, person: str, after: tuple[int, str], limit: int
) -> list[dict[str, Json]]:
    """Those that need a person come first. `after` is the rank and name of the last on the page before."""
    rows = await db.fetch(
        f"""
        {_RANKED}
        select shown.*, share, case
            when paused then 'paused'
            when shown.live <> shown.stable and stage < stages then 'rolling_out'
            when improving then 'improving'
            when asks is not null then 'awaiting_approval'
            when waiting then 'cooling_down'
            when shown.live <> shown.stable then 'watching'
            else 'idle' end as phase
        from (select * from ranked where (rank, agent) > ($4, $5) order by rank, agent limit $6) shown,
        lateral (
            select share, stage, (select stages from surveys s where (s.workspace, s.agent) = ($1, shown.agent))
            from routings r where (r.workspace, r.agent, r.revision) = ($1, shown.agent, shown.revision) limit 1
        ) routing order by rank, agent
        """,
        workspace,
        named,
        person,
        *after,
        limit,
    )
    return [dict(row, need=NEEDS[row["rank"]]) for row in rows]


async def at_rest(db: Db, workspace: str) -> list[State]:
    """The agents with nothing in hand: no cycle, rollout, delivery or unread feedback."""
    own = "workspace = $1 and agent = a.agent"
    rows = await db.fetch(
        f"""
        select agent, live, paused, gauges,
               (select coalesce(max(cycle), 0) from cycles where {own}) as cycles,
               coalesce((select count from tallies where {own} and name = $2), 0) as feedback,
               greatest((select max(created_at) from versions where {own} and cycle is not null),
                        (select max(updated_at) from cycles where {own} and state = 'handed_over')) as published
        from agents a, lateral (select gauges from surveys where {own} limit 1) survey
        where workspace = $1 and live = stable and (gauges ->> 'revision')::int = revision and agent not in (
            select agent from cycles where workspace = $1 and state in ('queued', 'running', 'waiting')
            union select agent from errands where workspace = $1 and state = 'pending'
            union select agent from outbox where workspace = $1
            union select agent from feedback where workspace = $1 and set_aside_by is not null
        ) and (select seq from feedback where {own} and not digested order by seq limit 1) is null
        """,
        workspace,
        tallies.FEEDBACK,
    )
    return [
        State(
            ref=Ref(workspace=workspace, agent=agent),
            lineage=[live],
            stable=live,
            paused=paused,
            cycles=cycles,
            last_publish_at=published,
            policy=Policy(cooldown=gauges["cooldown"]),
            survey=Surveyed(feedback_total=feedback, progress="; ".join(each["text"] for each in gauges["triggers"])),
        )
        for agent, live, paused, gauges, cycles, feedback, published in rows
    ]


async def latest_versions(db: Db, ref: Ref, most: int) -> list[dict[str, Json]]:
    """Newest first. The live and the stable one are among them, however old."""
    rows = await db.fetch(
        f"""
        select version, previous, cycle, unproven, published_by, v.created_at,
               r.reason as revert_reason, r.created_at as reverted_at
        from versions v left join reverts r using (workspace, agent, version)
        where {OWN} and version = any(array(
            (select version from versions where {OWN} order by version desc limit $3)
            union select unnest(array[live, stable]) from agents where {OWN}
        ))
        order by version desc
        """,
        *key(ref),
        most,
    )
    return [dict(row) for row in rows]


async def latest_revert(db: Db, ref: Ref, since: datetime) -> dict[str, Json] | None:
    """The last one in time, if it is still news. Rollbacks go backwards, so it need not be of the highest version."""
    row = await db.fetchrow(
        f"""
        select version, reason, created_at, {_DISMISSED} as dismissed from reverts
        where {OWN} and created_at > greatest($3, now() - $4::interval)
        order by created_at desc limit 1
        """,
        *key(ref),
        since,
        LATELY,
    )
    return dict(row) if row and not row["dismissed"] else None


async def contents(db: Db, ref: Ref) -> dict[str, Json] | None:
    """The live `snapshot`, and whether the agent `has_lessons`. None if there is no such agent."""
    row = await db.fetchrow(
        f"""
        select snapshot, exists (select from lessons where {OWN}) as has_lessons
        from versions where {OWN} and version = (select live from agents where {OWN})
        """,
        *key(ref),
    )
    return dict(row) if row else None
