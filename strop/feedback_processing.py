"""Reading new feedback: joining it to its run, telling failures, and making cases of it."""

import json
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from strop.core.agent.manifest import Manifest
from strop.core.feedback import conversations
from strop.core.feedback.cases import (
    Case,
    awaits_grade,
    case_id,
    is_early,
    is_failure,
    is_heard,
    with_feedback,
    without_feedback,
)
from strop.core.feedback.items import Feedback
from strop.core.feedback.split import Coming, answer_of
from strop.core.messages import Ref
from strop.core.triggers import SCORE
from strop.core.values import Json, canonical
from strop.store import cases, exposures, intake, pending_feedback, summaries, tallies
from strop.store.database import OWN, Db, Pool, key, lock_cases, savepoint, transaction
from strop.store.query_helpers import BATCH_BYTES, UNREAD, rows_with, within

BATCH = 1_000
MOST_REAPPLIED = 10_000
_JSON = ("body", "old_bodies", "run_body", "grade")
_INHERITED = ("input", "output", "key", "conversation", "picked_as")

# A correction takes the run, input and output of what it replaces, unless it has its own.
# That may be a correction too, so `old` follows the chain back, for ten steps at most in case it is a ring.
# Each `limit 1` forces a look-up by key. With no statistics on an agent yet, a plain join scans all its rows for each.
_JOINED = """
    select f.id, f.seq, f.body, f.crash or f.outcome as measured, f.replaces, f.case_id, old.bodies as old_bodies,
           runs.body as run_body, runs.seq as run_seq, f.grade,
           coalesce(runs.created_at, old.at, f.created_at) as at,
           coalesce(runs.version, old.version, f.version) as version, next.id is not null as replaced
    from {items} f
    left join lateral (select id from {corrections} found limit 1) next on true
    left join lateral (
        with recursive chain as (
            select 1 as steps, * from feedback where (workspace, agent, id) = ($1, $2, f.replaces)
            union all
            select steps + 1, earlier.* from chain, lateral (
                select * from feedback where (workspace, agent, id) = ($1, $2, chain.replaces) limit 1
            ) earlier
            where steps < 10
        )
        select json_agg(body order by steps desc) as bodies,
               (array_agg(run order by steps) filter (where run is not null))[1] as run,
               (array_agg(version order by steps desc))[1] as version,
               min(created_at) as at,
               bool_or(replaces is null or has_input or run is not null) as whole
        from chain
    ) old on true
    left join lateral (
        select * from runs where (workspace, agent, id) = ($1, $2, coalesce(f.run, old.run)) limit 1
    ) runs on true
"""
_CORRECTIONS = rows_with("feedback", "replaces", "f.id")
_READABLE = """
    (f.run is null or f.has_input or runs.id is not null)
    and (f.replaces is null or old.whole or f.has_input or f.run is not null)
"""


def _batch(items: str, rest: str) -> str:
    """The bodies come as text, so that one which cannot be decoded fails by itself, and not the whole query."""
    joined = f"{_JOINED.format(items=items, corrections=_CORRECTIONS)} {rest}"
    return f"""
        select id, seq, measured, replaces, run_seq, at, version, replaced, bytes,
               body::text, old_bodies::text, run_body::text, grade::text
        from {within(joined, BATCH_BYTES, "body", "old_bodies", "run_body")} batch
    """


# If the planner saw the value of $3, it would know that `seq > 0`, and might walk the index of all feedback.
_AFTER = "f.seq > (select $3::bigint)"
_NEXT = f"not f.digested and {_AFTER} and {_READABLE} order by f.seq limit $4"
_URGENT = "(select * from feedback where workspace = $1 and agent = $2 and urgent and {} order by seq {} offset 0)"
_NEXT_BATCH = _batch("feedback", f"where f.workspace = $1 and f.agent = $2 and {_NEXT}")
_NEXT_URGENT = _batch(_URGENT.format("not digested", "asc"), f"where {_NEXT}")
_OF_CASE = _batch(
    f"(select * from {rows_with('feedback', 'case_id', '$4')} f where not replaced and {_AFTER} order by seq offset 0)",
    f"order by f.seq limit {BATCH}",
)
_BY_ID = _batch("(select * from feedback where (workspace, agent, id) = ($1, $2, $3) limit 1)", "")
# Feedback about runs on either side of the rollout, and then what names no run and has come since it began.
_OF_ROLLOUT = _batch(
    f"""(
        select * from {UNREAD} f where urgent is null and run is not null
        and (select rollout from exposures e where (e.workspace, e.agent, e.run) = ($1, $2, f.run)) = $3 offset 0
    )""",
    f"where {_READABLE} order by f.seq limit {BATCH}",
)
_SINCE_ROLLOUT = _batch(
    f"(select * from feedback where {OWN} and not digested order by seq desc offset 0)",
    f"where f.urgent is null and f.run is null and f.version = $3 and {_READABLE} order by f.seq desc limit {BATCH}",
)


@dataclass(frozen=True)
class _Read:
    seq: int
    item: Feedback
    version: int
    failure: bool
    replaced: bool
    stands_for_a_run: bool
    tool_calls: Sequence[Json] = ()
    ungraded: bool = False
    at: datetime | None = None  # when the answer that it is about was given
    subject: str | None = None

    @cached_property
    def case(self) -> str | None:
        return None if self.item.input is None else case_id(self.item.input)

    @property
    def coming(self) -> Coming:
        return self.item.input, self.item.conversation, self.subject, answer_of(self.item.expected, self.tool_calls)

    @property
    def score(self) -> float | None:
        if self.item.score is None and (self.failure or self.item.corrects):
            return float(not self.failure)
        return self.item.score

    @property
    def is_counted(self) -> bool:
        return not (self.replaced or self.score is None or self.item.is_selected)

    def applied_to(self, case: Case) -> Case:
        return with_feedback(case, self.item, failure=self.failure, version=self.version, tool_calls=self.tool_calls)


def _turn(body: dict[str, Json]) -> dict[str, Json]:
    """Feedback whose input is a whole transcript is about its last turn."""
    parts = conversations.cut(body.get("input"))
    return {"output": parts[1], **body, "input": parts[0]} if parts else body


def _understood(manifest: Manifest, row: Json) -> _Read:
    """Its input is still without the earlier turns of its conversation."""
    row = dict(row) | {name: row[name] and json.loads(row[name]) for name in _JSON}
    run = row["run_body"] or {}
    asked = conversations.before_answer(run.get("input"), run.get("output"))
    sources = [run | {"input": asked}, *map(_turn, row["old_bodies"] or [])]
    inherited = {name: body[name] for body in sources for name in _INHERITED if name in body}
    item = Feedback.model_construct(**inherited | _turn(row["body"]) | (row["grade"] or {}))
    alone = row["run_body"] is None and not row["replaces"]
    if not (row["measured"] or is_heard(manifest, item)):
        return _Read(row["seq"], Feedback.model_construct(id=item.id), row["version"], False, row["replaced"], False)
    if not row["replaces"] and awaits_grade(manifest, item):  # it is read again with its grade
        unread = item.model_copy(update={"input": None, "run": None})
        return _Read(row["seq"], unread, row["version"], False, row["replaced"], False, ungraded=True)
    tool_calls = run.get("tool_calls", ())
    failure = is_failure(manifest, item, tool_calls if run else None)
    at, subject = row["at"], run.get("subject")
    return _Read(row["seq"], item, row["version"], failure, row["replaced"], alone, tool_calls, at=at, subject=subject)


async def _read(db: Db, ref: Ref, manifest: Manifest, row: Json) -> _Read:
    read = _understood(manifest, row)
    item = read.item
    item.input = await intake.as_agent_takes(db, ref, manifest, item.input, item.conversation, row["run_seq"])
    return read


def _is_full(rows: Sequence[Json], limit: int = BATCH) -> bool:
    return len(rows) == limit or bool(rows and rows[-1]["bytes"] >= BATCH_BYTES)


async def process(
    pool: Pool,
    ref: Ref,
    manifest: Manifest,
    seconds: float = math.inf,
    *,
    wait: float | None = None,
    urgent: bool = False,
) -> bool:
    """Return whether all was read within the time, or all that is `urgent`. `wait` is that of `transaction`.

    Rows are claimed by a flag, since a lasting cursor would skip one that commits late. Such a row brings its own wake.
    A batch that cannot be read is halved until one row is left, and that row is set aside.
    """
    after, limit, end = 0, BATCH, time.monotonic() + seconds
    await pending_feedback.retry_after_upgrade(pool, ref)
    if not await pool.fetchval(f"select exists (select from {UNREAD} unread)", *key(ref)):
        return True
    while True:
        async with transaction(pool, wait=wait) as db:
            await lock_cases(db, ref)
            if not (rows := await db.fetch(_NEXT_URGENT if urgent else _NEXT_BATCH, *key(ref), after, limit)):
                return True
            try:
                async with savepoint(db):
                    done = await _process_rows(db, ref, manifest, rows)
            except Exception as error:
                if not pending_feedback.is_permanent(error):
                    raise
                if len(rows) > 1:
                    limit = len(rows) // 2
                    continue
                await pending_feedback.set_aside(db, ref, rows[0]["id"], error)
                done = 1
        more = done < len(rows) or _is_full(rows, limit)
        if not more or time.monotonic() > end:
            return not more
        after, limit = rows[done - 1]["seq"], min(limit * 2, BATCH)


async def mark_urgent(
    pool: Pool, ref: Ref, manifest: Manifest, rollout: int, seconds: float, *, without_runs: bool
) -> bool:
    """Find the complaints about a rollout in a backlog, and place their bets. Return whether all have been found.

    It writes no case, and so does not wait for `lock_cases`.
    """

    async def mark(query: str) -> bool:
        rows = await pool.fetch(query, *key(ref), rollout)
        complaints = []
        for row in rows:
            with suppress(Exception):  # it does no I/O, so the row is set aside when its turn comes
                read = _understood(manifest, row)
                if read.failure and not (read.replaced or read.item.is_selected):
                    complaints.append(read.item)
        async with transaction(pool) as db:
            await db.execute(
                f"""
                update feedback set urgent = id in (select unnest($4::text[]))
                where {OWN} and id = any($3)
                """,
                *key(ref),
                [row["id"] for row in rows],
                [item.id for item in complaints],
            )
            await exposures.place_bets(db, ref, [item.run for item in complaints if item.run])
        return not _is_full(rows)

    end = time.monotonic() + seconds
    while not (found := await mark(_OF_ROLLOUT)) and time.monotonic() < end:
        pass
    return (not without_runs or await mark(_SINCE_ROLLOUT)) and found


async def _process_rows(db: Db, ref: Ref, manifest: Manifest, rows: Sequence[Json]) -> int:
    """Return how many were read, since a conversation's earlier turns may fill the batch before its end."""
    batch, size = [], 0
    for row in rows:
        batch.append(read := await _read(db, ref, manifest, row))
        if manifest.messages and (size := size + len(canonical(read.item.input))) >= BATCH_BYTES:
            break
    await _process_batch(db, ref, manifest, batch)
    return len(batch)


async def _process_batch(db: Db, ref: Ref, manifest: Manifest, batch: list[_Read]) -> None:
    totals = await tallies.read(db, ref)
    counts: Counter[str] = Counter()
    withdrawn = await _withdraw(db, ref, [read.item.replaces for read in batch if read.item.replaces], counts)
    undone = {case for case in withdrawn.values() if case}
    before = await cases.by_id(db, ref, {read.case for read in batch if read.case} | undone)
    after = before | {name: await rebuilt(db, ref, manifest, before[name]) for name in undone}
    split = await cases.split_for(db, ref, [read.coming for read in batch if read.case])
    awaited = {read.item.run: read.item.id or "" for read in batch if read.stands_for_a_run and read.item.run}
    first = await pending_feedback.mark_early(db, ref, awaited)
    for read in batch:
        if read.stands_for_a_run and (not read.item.run or read.item.id in first):
            counts.update([tallies.TRAFFIC, tallies.on_version(tallies.TRAFFIC, read.version)])
        if read.replaced:
            continue
        if read.failure:
            counts.update([tallies.FAILURES, tallies.on_version(tallies.FAILURES, read.version)])
        if name := read.case:
            tallied = (tallies.FAILURES, tallies.on_version(tallies.FAILURES, read.version))
            failures, of_version = (totals[each] + counts[each] if read.failure else 0 for each in tallied)
            early = read.failure and is_early(failures, of_version)
            study = early or bool(read.item.critical) or split.is_for_study(of_version)
            after[name] = read.applied_to(split.place(after.get(name), *read.coming, study=study))
    async for read in _read_ahead(db, ref, manifest, batch):
        if read.case in after:
            after[read.case] = read.applied_to(after[read.case])
    counts.update(await cases.save(db, ref, after.values(), before, split))
    await _mark_read(db, ref, batch, scored=SCORE in manifest.trigger.floors)
    complained_of = [read.item.run for read in batch if read.failure and read.item.run]
    await exposures.place_bets(db, ref, complained_of, [read.item.replaces for read in batch if read.item.replaces])
    in_turn = [
        read.item.run for read in batch if read.item.picked_as == "in_turn" and read.is_counted and read.item.run
    ]
    counted = {read.item.id for read in batch if read.item.id} | await summaries.admit_selected(db, ref, in_turn)
    await summaries.count_ratings(db, ref, list(counted), list(withdrawn))
    await tallies.add(db, ref, counts)


async def _read_ahead(db: Db, ref: Ref, manifest: Manifest, batch: list[_Read]) -> AsyncIterator[_Read]:
    """The latest complaint that overtook this batch, for each of its cases. It must still have the last word."""
    last = {read.case: read.seq for read in batch if read.case}
    query = f"""
        select id, seq, case_id from {_URGENT.format("digested", "desc")} f
        where {_AFTER} and not replaced limit {MOST_REAPPLIED}
    """
    for item, seq, case in await db.fetch(query, *key(ref), batch[0].seq):
        if last.pop(case, seq) < seq:
            yield await _read(db, ref, manifest, await db.fetchrow(_BY_ID, *key(ref), item))


async def _mark_read(db: Db, ref: Ref, batch: list[_Read], *, scored: bool) -> None:
    # Each row finds its values by its id. A join would be planned for the one row that a new agent seems to have.
    await db.execute(
        f"""
        update feedback f set digested = true,
            (failure, ungraded, replaced, version, case_id, key, author, critical, score, counted_at, selected,
             claimed_by) = (
                select failure, ungraded, replaced, version, case_id, key, author, critical, score, counted_at,
                    selected, case
                    when version = any(array(select r.version from reverts r where (r.workspace, r.agent) = ($1, $2)))
                    then 0 else f.claimed_by end
                from jsonb_to_record($4::jsonb -> f.id) as new (failure boolean, ungraded boolean, replaced boolean,
                    version int, case_id text, key text, author text, critical boolean, score float8,
                    counted_at timestamptz, selected boolean)
            )
        where {OWN} and id = any($3)
        """,
        *key(ref),
        [read.item.id for read in batch],
        {
            read.item.id: {
                "failure": read.failure or read.ungraded,
                "ungraded": read.ungraded,
                "replaced": read.replaced,
                "version": read.version,
                "case_id": None if read.replaced else read.case,
                "key": read.item.key,
                "author": read.item.author,
                "critical": bool(read.item.critical),
                "score": read.score if scored and not read.item.is_selected else None,
                "counted_at": read.at.isoformat() if read.at and read.is_counted else None,
                "selected": read.item.is_selected and read.score is not None,
            }
            for read in batch
        },
    )


async def _withdraw(db: Db, ref: Ref, ids: list[str], counts: Counter[str]) -> dict[str, str | None]:
    """Take back feedback that was read before its correction came. Return the case that each item shaped."""
    if not ids:
        return {}
    rows = await db.fetch(
        f"""
        update feedback set replaced = true
        where {OWN} and id = any($3) and digested and not replaced
        returning id, failure and not ungraded as failure, version, case_id
        """,
        *key(ref),
        ids,
    )
    for row in rows:
        if row["failure"]:
            counts.subtract([tallies.FAILURES, tallies.on_version(tallies.FAILURES, row["version"])])
    return {row["id"]: row["case_id"] for row in rows}


async def rebuilt(db: Db, ref: Ref, manifest: Manifest, case: Case) -> Case:
    case, after = without_feedback(case), 0
    while True:
        rows = await db.fetch(_OF_CASE, *key(ref), after, case.id)
        for row in rows:
            case = (await _read(db, ref, manifest, row)).applied_to(case)
        if not _is_full(rows):
            return case
        after = rows[-1]["seq"]


async def awaiting_runs(db: Db, ref: Ref) -> int:
    """Feedback that says nothing until the run that it names has been sent."""
    count: int = await db.fetchval(
        f"""
        select count(*) from {UNREAD} f
        where not has_input and run is not null
          and (select id from runs where (runs.workspace, runs.agent, runs.id) = ($1, $2, f.run)) is null
        """,
        *key(ref),
    )
    return count


async def failures_without_input(db: Db, ref: Ref, cycle: int) -> int:
    count: int = await db.fetchval(
        f"""
        select count(*) from feedback
        where {OWN} and failure and not replaced and claimed_by = $3 and case_id is null
        """,
        *key(ref),
        cycle,
    )
    return count
