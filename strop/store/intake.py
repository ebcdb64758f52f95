"""Taking in runs and feedback. Each is stored once, however often it is sent."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from strop.core.agent.manifest import Manifest
from strop.core.feedback import conversations
from strop.core.feedback.items import Feedback, Run, with_tool_calls
from strop.core.messages import Ref
from strop.core.values import Json, clip
from strop.store import agents, outcome_checks, snapshots, suspicions, tallies, telemetry
from strop.store.database import OWN, Db, Pool, key, transaction
from strop.store.query_helpers import LOAD_BYTES, UNREAD, within
from strop.telemetry import spans

MOST_REMEMBERED = 2_000
HISTORY_BYTES = 16 * 2**20  # of a conversation's earlier turns

FeedbackRow: TypeAlias = tuple[str | None, str | None, str | None, bool, str]

_manifests: dict[tuple[str, str], Manifest] = {}


def feedback_row(item: Feedback) -> FeedbackRow:
    return item.id, item.run, item.replaces, item.input is not None, item.model_dump_json(exclude_none=True)


async def add_feedback_rows(db: Db, ref: Ref, rows: Sequence[FeedbackRow], live: int, *, crash: bool = False) -> int:
    # Rows go in by id, so that two overlapping batches cannot deadlock; `seq` keeps the sender's order.
    added: int = await db.fetchval(
        """
        with new as (
            select *, nextval('feedback_seq_seq') as seq
            from unnest($5::text[], $6::text[], $7::text[], $8::boolean[], $9::text[])
                 as item (id, run, replaces, has_input, body)
        ), added as (
            insert into feedback
                (workspace, agent, version, crash, traceparent, id, seq, run, replaces, has_input, body)
            overriding system value
            select $1, $2, $3, $4, $10, id, seq, run, replaces, has_input, body::json from new order by id, seq
            on conflict do nothing returning 1
        )
        select count(*) from added
        """,
        *key(ref),
        live,
        crash,
        *([row[column] for row in rows] for column in range(5)),
        spans.traceparent(),
    )
    return added


async def add_feedback(db: Db, ref: Ref, items: Sequence[Feedback], live: int) -> int:
    """Return how many were new. The caller adds that to the tally, last in its transaction."""
    return await add_feedback_rows(db, ref, [feedback_row(item) for item in items], live)


async def add_outcomes(db: Db, ref: Ref, items: Sequence[Feedback], live: int) -> int:
    added = await add_feedback(db, ref, items, live)
    query = f"update feedback set outcome = true where {OWN} and id = any($3)"
    await db.execute(query, *key(ref), [item.id for item in items])
    return added


async def add_runs(db: Db, ref: Ref, runs: Sequence[Run], live: int) -> int:
    # As with feedback, rows go in by id, and `seq` keeps the sender's order: that of a conversation's turns.
    rows = await db.fetch(
        """
        with new as (
            select *, nextval('runs_seq_seq') as seq
            from unnest($3::text[], $4::int[], $5::text[], $6::boolean[], $7::text[], $8::boolean[])
                 as run (id, version, conversation, answered, body, used_version)
        )
        insert into runs (workspace, agent, id, seq, version, conversation, answered, body, used_version)
        overriding system value
        select $1, $2, id, seq, version, conversation, answered, body::json, used_version from new order by id, seq
        on conflict do nothing returning id, version
        """,
        *key(ref),
        [run.id for run in runs],
        [live if run.version is None else run.version for run in runs],
        [run.conversation for run in runs],
        [run.input is not None and run.output is not None and not run.error for run in runs],
        [json.dumps(run.model_dump(exclude_none=True)) for run in runs],
        [run.used_version for run in runs],
    )
    crashes = [
        Feedback.model_construct(id=f"\x01crash:{run.id}", run=run.id, score=0, comment=clip(run.error, 2_000))
        for run in runs
        if run.error
    ]
    if crashes:
        await add_feedback_rows(db, ref, [feedback_row(item) for item in crashes], live, crash=True)
    manifest, sent = await _manifest(db, ref, live), {row["id"] for row in rows}
    new = {run.id: run for run in reversed(runs) if run.id in sent}  # of two with one id, the first was stored
    await suspicions.mark(db, ref, [*reversed(new.values())], manifest.abstentions)
    if terms := manifest.outcomes:
        answered = {run.id for run in runs if run.output is not None and not run.error}
        await outcome_checks.expect(db, ref, [row["id"] for row in rows if row["id"] in answered], terms.after)
    counts = Counter(tallies.on_version(tallies.TRAFFIC, row["version"]) for row in rows)
    crashed = {run.id for run in runs if run.error}
    counts.update(tallies.on_version(tallies.CRASHES, row["version"]) for row in rows if row["id"] in crashed)
    counts.update({telemetry.RUNS: len(rows), telemetry.CRASHED_RUNS: sum(row["id"] in crashed for row in rows)})
    await tallies.add(db, ref, {**counts, tallies.TRAFFIC: len(rows)})
    return len(rows)


async def _manifest(db: Db, ref: Ref, live: int) -> Manifest:
    """Remembered, since reading the manifest costs as much as storing a small batch, and a snapshot never changes."""
    snapshot = ref.workspace, await agents.snapshot_of(db, ref, live)
    if snapshot not in _manifests:
        manifest = await snapshots.manifest(db, *snapshot)
        if len(_manifests) >= MOST_REMEMBERED:
            _manifests.clear()
        _manifests[snapshot] = manifest
    return _manifests[snapshot]


async def latest_uses(db: Db, ref: Ref, most: int) -> list[tuple[int, bool | None]]:
    """Of the latest runs, newest first: each one's version, and whether it used that."""
    query = f"select version, used_version from runs where {OWN} and seq > 0 order by seq desc limit $3"
    return [(row["version"], row["used_version"]) for row in await db.fetch(query, *key(ref), most)]


async def steps_of(db: Db, ref: Ref, runs: Sequence[str]) -> dict[str, Json]:
    named = f"select id, body from runs where {OWN} and id = any($3)"
    rows = await db.fetch(f"select id, body from {within(named, LOAD_BYTES)} runs", *key(ref), runs)
    steps = {row["id"]: with_tool_calls(row["body"].get("steps"), row["body"].get("tool_calls")) for row in rows}
    return {run: taken for run, taken in steps.items() if taken is not None}


async def as_agent_takes(
    db: Db, ref: Ref, manifest: Manifest, turn: Json, conversation: str | None, seq: int | None
) -> Json:
    """The input of the run at `seq`, after its conversation's earlier turns if the agent takes messages."""
    if not manifest.messages or turn is None or conversations.is_transcript(turn):
        return turn
    rows = []
    if conversation and seq:
        latest = f"""
            select body from runs where {OWN} and conversation = $3 and seq < $4
            order by seq desc limit $5
        """
        rows = await db.fetch(
            f"select body from {within(latest, HISTORY_BYTES)} turns",
            *key(ref),
            conversation,
            seq,
            conversations.MOST_EARLIER_TURNS,
        )
    earlier = [body for (body,) in reversed(rows) if "input" in body and "output" in body and not body.get("error")]
    messages = conversations.with_history([(body["input"], body["output"]) for body in earlier], turn)
    return conversations.with_text(messages) if manifest.history == "text" else messages


async def request_wake(db: Db, ref: Ref) -> None:
    await db.execute("insert into outbox (workspace, agent) values ($1, $2)", *key(ref))


async def wake_requested(db: Db, ref: Ref) -> bool:
    return bool(await db.fetchval(f"select exists (select from outbox where {OWN})", *key(ref)))


async def send_wakes(pool: Pool, wake: Callable[[set[Ref]], Awaitable[None]]) -> int:
    """Claim outbox rows, and delete them only if `wake` succeeds. Return how many there were."""
    async with transaction(pool) as db:
        rows = await db.fetch(
            """
            delete from outbox where id in (select id from outbox order by id limit 1000 for update skip locked)
            returning workspace, agent
            """
        )
        await wake({Ref(**row) for row in rows})
        return len(rows)


async def runs_matter(db: Db, ref: Ref) -> bool:
    """Whether new runs give the workflow anything to do: a watch, feedback to read, a trigger, a scan or a timer."""
    counts = await tallies.read(db, ref)
    is_due = any(0 < counts[name] <= counts[tallies.TRAFFIC] for name in (tallies.NEXT_LOOK, tallies.NEXT_SCAN))
    if is_due or await outcome_checks.needs_a_timer(db, ref):
        return True
    return bool(
        await db.fetchval(
            f"""
            select live <> stable or exists (select from {UNREAD} unread)
            from agents where {OWN}
            """,
            *key(ref),
        )
    )
