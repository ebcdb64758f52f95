"""Cycles: their states, and what they and their versions have been through."""

from collections.abc import Sequence
from datetime import datetime

from strop.core import messages as m
from strop.core.cost import Spent
from strop.core.trial.recap import Difference, Group
from strop.core.values import Json
from strop.errors import NotFoundError
from strop.store import model_calls
from strop.store.checkpoints import StoredCheckpoints
from strop.store.database import OWN, Db, key

MOST_EVENTS = 100
_NO_END = 2**31


async def mark(db: Db, order: m.MarkCycle) -> bool:
    """False if the cycle is past this state: an attempt that Temporal gave up on may still arrive, however late."""
    marked = await db.fetchval(
        """
        insert into cycles (workspace, agent, cycle, state, trigger, reason, proposal, version, plan)
        values ($1, $2, $3, $4, $5, $5, $6, $7, $8)
        on conflict (workspace, agent, cycle) do update
        set state = $4, reason = $5, proposal = coalesce($6, cycles.proposal), version = $7, step = '',
            updated_at = clock_timestamp()
        where $4 in ('published', 'handed_over') or cycles.state = 'queued'
           or cycles.state = 'running' and $4 <> 'queued'
           or cycles.state = 'waiting' and $4 not in ('queued', 'running')
        returning true
        """,
        *key(order.ref),
        order.cycle,
        order.state,
        order.reason,
        order.proposal and order.proposal.model_dump(mode="json"),
        order.version,
        order.plan and order.plan.model_dump(),
    )
    return bool(marked)


async def close_published(db: Db, ref: m.Ref) -> None:
    """For a workflow that was lost between a publish and its note on the cycle."""
    await db.execute(
        """
        update cycles c set state = 'published', version = v.version from versions v
        where (c.workspace, c.agent) = ($1, $2) and c.state <> 'published'
          and (v.workspace, v.agent, v.cycle) = ($1, $2, c.cycle)
        """,
        *key(ref),
    )


async def last_handed_over(db: Db, ref: m.Ref) -> datetime | None:
    at: datetime | None = await db.fetchval(
        f"select max(updated_at) from cycles where {OWN} and state = 'handed_over'", *key(ref)
    )
    return at


async def show_step(db: Db, ref: m.Ref, cycle: int, step: str) -> None:
    await db.execute(
        f"update cycles set step = $4 where {OWN} and cycle = $3 and state = 'running'",
        *key(ref),
        cycle,
        step,
    )


async def show_trouble(db: Db, ref: m.Ref, cycle: int, trouble: str | None) -> None:
    await db.execute(f"update cycles set trouble = $4 where {OWN} and cycle = $3", *key(ref), cycle, trouble)


async def progress(db: Db, ref: m.Ref, cycle: int) -> tuple[str | None, str | None]:
    """The step that it is at, and its trouble."""
    row = await db.fetchrow(f"select step, trouble from cycles where {OWN} and cycle = $3", *key(ref), cycle)
    return (row["step"], row["trouble"]) if row else (None, None)


async def get(db: Db, ref: m.Ref, cycle: int) -> dict[str, Json]:
    row = await db.fetchrow(f"select * from cycles where {OWN} and cycle = $3::numeric", *key(ref), cycle)
    if not row:
        raise NotFoundError(f"{ref.agent} has no cycle {cycle}.")
    return {name: value for name, value in row.items() if name != "plan"}


async def plan_of(db: Db, ref: m.Ref, cycle: int) -> m.Plan:
    plan = await db.fetchval(f"select plan from cycles where {OWN} and cycle = $3", *key(ref), cycle)
    return m.Plan.model_validate(plan or {})


async def edit_of(db: Db, ref: m.Ref, cycle: int, *states: m.CycleState) -> int | None:
    """The latest cycle in one of these states that holds a person's edit of this one's proposal."""
    found: int | None = await db.fetchval(
        f"""
        select max(cycle) from cycles
        where {OWN} and cycle > $3 and (plan ->> 'edits')::int = $3 and state = any($4)
        """,
        *key(ref),
        cycle,
        states,
    )
    return found


async def sent_by_people(db: Db, ref: m.Ref) -> list[tuple[m.Proposal, str | None]]:
    """The proposals that people have sent, each with the snapshot of the proposal that it is an edit of."""
    rows = await db.fetch(
        """
        select c.proposal, edited.proposal ->> 'snapshot' as edited from cycles c left join cycles edited
            on (edited.workspace, edited.agent, edited.cycle) = ($1, $2, (c.plan ->> 'edits')::int)
        where (c.workspace, c.agent) = ($1, $2) and c.plan ->> 'made_on' is not null and c.proposal is not null
        """,
        *key(ref),
    )
    return [(m.Proposal.model_validate(row["proposal"]), row["edited"]) for row in rows]


async def rejected(db: Db, ref: m.Ref) -> list[m.Proposal]:
    """The proposals that a person has rejected, oldest first."""
    rows = await db.fetch(
        f"""
        select proposal from cycles
        where {OWN} and state = 'dropped' and reason like 'rejected by %' order by cycle
        """,
        *key(ref),
    )
    return [m.Proposal.model_validate(row["proposal"]) for row in rows]


async def loose_ends(db: Db, ref: m.Ref, live: int) -> tuple[int, list[m.Unfinished], m.Proposal | None]:
    """The number of cycles, those that are unfinished, and the proposal that still waits."""
    count = await db.fetchval(f"select coalesce(max(cycle), 0) from cycles where {OWN}", *key(ref))
    rows = await db.fetch(
        f"""
        select cycle, state, trigger, plan, proposal from cycles
        where {OWN} and state in ('queued', 'running', 'waiting')
          and not exists (select from versions v where (v.workspace, v.agent, v.cycle) = ($1, $2, cycles.cycle))
        order by cycle
        """,
        *key(ref),
    )
    proposals = {row["cycle"]: m.Proposal.model_validate(row["proposal"]) for row in rows if row["proposal"]}
    waiting = next((proposal for proposal in reversed(proposals.values()) if proposal.base == live), None)
    unfinished = [
        m.Unfinished(
            number=cycle,
            state=state,
            trigger=trigger,
            plan=proposals[cycle].rebase() if cycle in proposals else plan or m.Plan(),
        )
        for cycle, state, trigger, plan, _ in rows
        if not waiting or cycle != waiting.cycle
    ]
    return count, unfinished, waiting


async def list_cycles(
    db: Db, ref: m.Ref, *, before: int | None, limit: int, told: bool = False, talk: str | None = None
) -> list[dict[str, Json]]:
    """`share` is the percentage of traffic on a cycle's version while that is in stages.

    With `told`, only the cycles that carry the owner's words, and with `talk`, only those of that conversation.
    """
    rows = await db.fetch(
        f"""
        select cycle, state, trigger, step, trouble, c.reason, version, started_at, updated_at, proposal,
               reverts.reason as revert_reason, plan ->> 'told' as talk, (
                   select share from agents a join routings r using (workspace, agent, revision)
                   where (workspace, agent, a.live) = ($1, $2, c.version) and share < 100
               )
        from cycles c left join reverts using (workspace, agent, version)
        where {OWN} and cycle < $3::bigint
          and (not $5 or plan ->> 'told' = coalesce($6, plan ->> 'told'))
        order by cycle desc limit $4
        """,
        *key(ref),
        _NO_END if before is None else before,
        limit,
        told or bool(talk),
        talk,
    )
    listed = [dict(row) for row in rows]
    for row in listed:
        proposal = row.pop("proposal")
        row["verdict"] = proposal and proposal["judgement"]["verdict"]
        row["approved_by"] = proposal and proposal.get("approved_by")
    return listed


async def list_versions(db: Db, ref: m.Ref, *, before: int | None, limit: int) -> list[dict[str, Json]]:
    rows = await db.fetch(
        f"""
        select v.version, snapshot, previous, cycle, unproven, published_by, v.created_at,
               r.reason as revert_reason, reverted_by, r.created_at as reverted_at,
               c.reason, report
        from versions v join reports using (workspace, agent, version, snapshot)
            left join reverts r using (workspace, agent, version)
            left join cycles c using (workspace, agent, cycle)
        where {OWN} and v.version < $3::bigint order by v.version desc limit $4
        """,
        *key(ref),
        _NO_END if before is None else before,
        limit,
    )
    listed = [dict(row) for row in rows]
    for row in listed:
        report = row.pop("report")
        row["files"] = list(dict.fromkeys(edit["file"] for edit in report["edits"]))
        row["approved_by"] = report.get("approved_by")
    return listed


async def keep_differences(db: Db, ref: m.Ref, cycle: int, found: Sequence[Difference]) -> None:
    await db.execute(f"delete from differences where {OWN} and cycle = $3", *key(ref), cycle)
    await db.executemany(
        """
        insert into differences values ($1, $2, $3, $4, $5, $6)
        on conflict (workspace, agent, cycle, kind, place) do update set body = excluded.body
        """,
        [(*key(ref), cycle, each.group, each.place, each.model_dump(mode="json")) for each in found],
    )


async def differences(db: Db, ref: m.Ref, cycle: int, group: Group, *, after: int, limit: int) -> list[Difference]:
    rows = await db.fetch(
        f"""
        select body from differences
        where {OWN} and cycle = $3 and kind = $4 and place > $5 order by place limit $6
        """,
        *key(ref),
        cycle,
        group,
        after,
        limit,
    )
    return [Difference.model_validate(row["body"]) for row in rows]


async def group_sizes(db: Db, ref: m.Ref, cycle: int) -> dict[Group, int]:
    rows = await db.fetch(
        f"select kind, max(place) from differences where {OWN} and cycle = $3 group by kind",
        *key(ref),
        cycle,
    )
    return {row[0]: row[1] for row in rows}


async def events(db: Db, ref: m.Ref, cycle: int) -> list[dict[str, Json]]:
    """The latest of the log's entries about a cycle, oldest first."""
    rows = await db.fetch(
        f"select at, text from log where {OWN} and cycle = $3 order by seq desc limit $4",
        *key(ref),
        cycle,
        MOST_EVENTS,
    )
    return [dict(row) for row in reversed(rows)]


async def total(db: Db, ref: m.Ref, cycle: int) -> Spent:
    """What the cycle spent up to its first verdict, or else so far."""
    kept = StoredCheckpoints.of_cycle(db, ref, cycle)
    return await kept.get(Spent) or await model_calls.spent(db, ref, kept.scope) + Spent(runs=await kept.runs_spent())


async def spent(db: Db, ref: m.Ref, cycle: int, account: str) -> list[dict[str, Json]]:
    """By model. Each later trial of the proposal has an account of its own, which its verdict in the log names."""
    query = f"select key from log where {OWN} and cycle = $3 and event = 'verdict'"
    trials = [name.removeprefix("verdict:") for (name,) in await db.fetch(query, *key(ref), cycle)]
    return await model_calls.spent_by_model(db, ref, [account, *trials])
