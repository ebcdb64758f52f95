"""Where Strop's own work may quote a subject: what cycles leave behind, files, and Temporal's histories."""

import asyncio
import json
from collections.abc import Collection, Iterator, Sequence

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import History, HistoryEvent

from strop.core.agent.snapshot import File
from strop.core.messages import SEPARATOR, Ref
from strop.core.values import Json
from strop.privacy.erasure import Theirs
from strop.store import problems, spot_checks
from strop.store.database import OWN, Db, Pool, key, transaction
from strop.store.garbage_collection import delete_files, may_change, named_in

BATCH = 500
LARGE_BATCH = 10  # of rows that may hold a megabyte

# A table that comes to hold users' words, or sentences made from them, needs a line here.
QUOTING = {
    "workings": ("body",),
    "scores": ("body",),
    "differences": ("body",),
    "spot_checks": ("texts",),
    "problems": ("body", "cases"),
    "suspicions": ("reason",),
    "scans": ("trouble",),
    "grounds": ("body",),
    "lessons": ("text",),
    "successes": ("text",),
    "reports": ("report",),
    "errands": ("payload", "problem"),
    "log": ("text",),
    "cycles": ("trigger", "step", "trouble", "reason", "proposal"),
    "cycle_traces": ("causes",),
    "reverts": ("reason",),
    "signs": ("due", "progress"),
    "surveys": ("gauges",),
    "watches": ("problem",),
}


async def blank(pool: Pool, ref: Ref, theirs: Theirs) -> None:
    """A table at a time, so that nothing waits long. Replies and tools' results can be had again, so all of them go."""
    for table in ("model_replies", "tool_results"):
        await pool.execute(f"delete from {table} where {OWN}", *key(ref))
    query = f"delete from scores where {OWN} and split_part(case_key, ':', 1) = any($3)"
    await pool.execute(query, *key(ref), theirs.cases)
    await pool.execute(f"delete from workings where {OWN} and scope = 'search'", *key(ref))  # it builds on candidates
    await spot_checks.forget(pool, ref, theirs.cases)
    await problems.forget(pool, ref, theirs.cases)
    for table, columns in QUOTING.items():
        await _blank_rows(pool, ref, theirs, table, columns, OWN)
    shared = "workspace = $1 and agent <> $2 and name = 'Lessons'"  # other agents' cycles read what worked here
    await _blank_rows(pool, ref, theirs, "workings", ("body",), shared)


async def _blank_rows(pool: Pool, ref: Ref, theirs: Theirs, table: str, columns: Sequence[str], where: str) -> None:
    def changed(rows: Sequence[Json]) -> list[Json]:
        blanked = [(row, theirs.blank(list(row[1:]))) for row in rows]
        return [(row[0], *new) for row, new in blanked if new != list(row[1:])]

    settings = ", ".join(f"{column} = ${place}" for place, column in enumerate(columns, 2))
    async with pool.acquire() as db, db.transaction():
        rows = await db.cursor(f"select ctid, {', '.join(columns)} from {table} where {where} for update", *key(ref))
        while batch := await rows.fetch(LARGE_BATCH if table in ("workings", "reports", "errands") else BATCH):
            await db.executemany(
                f"update {table} set {settings} where ctid = $1", await asyncio.to_thread(changed, batch)
            )


async def _blanked(db: Db, ref: Ref, theirs: Theirs, name: str) -> File | None:
    """None if the file does not quote them."""
    query = "select content from files where workspace = $1 and hash = $2"
    text = (await db.fetchval(query, ref.workspace, name) or b"").decode(errors="replace")
    new = await asyncio.to_thread(theirs.quotes.blank, text)
    return File(new.encode()) if new != text else None


async def _quoting(db: Db, ref: Ref, theirs: Theirs, hashes: Collection[str]) -> set[str]:
    return {name for name in hashes if await _blanked(db, ref, theirs, name)}


async def versions(db: Db, ref: Ref, theirs: Theirs) -> dict[int, list[str]]:
    """The paths that quote them, for each version that has any."""
    rows = await db.fetch(
        f"""select version, entry.key as path, entry.value ->> 0 as hash
           from versions v join snapshots s on (s.workspace, s.hash) = ($1, v.snapshot), jsonb_each(tree) entry
           where v.{OWN} order by 1, 2""",
        *key(ref),
    )
    quoting = await _quoting(db, ref, theirs, {row["hash"] for row in rows})
    found: dict[int, list[str]] = {}
    for row in rows:
        if row["hash"] in quoting:
            found.setdefault(row["version"], []).append(row["path"])
    return found


async def candidates(db: Db, ref: Ref, theirs: Theirs) -> tuple[list[str], set[str]]:
    """The agent's snapshots that quote them in a file which no version has, and the hashes of those files."""
    rows = await db.fetch(
        f"""
        select hash as snapshot, entry.value ->> 0 as file from snapshots, jsonb_each(tree) entry
        where workspace = $1 and hash = any(array(
            select {named_in("body")} from workings where {OWN}
            union select {named_in("proposal")} from cycles where {OWN}
            union select sent from versions where {OWN}
            union select snapshot from grounds where {OWN} union select snapshot from scores where {OWN}
        ))
        """,
        *key(ref),
    )
    unpublished = await db.fetch(
        """select unnest($2::text[]) except select held.value ->> 0 from snapshots, jsonb_each(tree) held
           where workspace = $1 and hash in (select snapshot from versions where workspace = $1)""",
        ref.workspace,
        {row["file"] for row in rows},
    )
    files = await _quoting(db, ref, theirs, [row[0] for row in unpublished])
    return list({row["snapshot"] for row in rows if row["file"] in files}), files


async def blank_candidates(pool: Pool, ref: Ref, theirs: Theirs, snapshots: Sequence[str], files: set[str]) -> None:
    """They keep their names, so a cycle's story and `strop why` still find them."""
    workspace, now = ref.workspace, {}
    async with transaction(pool) as db:
        await may_change(db, workspace)
        for name in files:
            if file := await _blanked(db, ref, theirs, name):
                now[name], query = file.hash, "insert into files values ($1, $2, $3) on conflict do nothing"
                await db.execute(query, workspace, file.hash, file.content)
        unpublished = "workspace = $1 and hash not in (select snapshot from versions where workspace = $1)"
        for name, tree in await db.fetch(
            f"select hash, tree from snapshots where {unpublished} and hash = any($2) for update", workspace, snapshots
        ):
            tree = {path: [now.get(held, held), *rest] for path, (held, *rest) in tree.items()}
            query = "update snapshots set tree = $3, blanked = true where workspace = $1 and hash = $2"
            await db.execute(query, workspace, name, tree)
        await delete_files(db, workspace, files)


def blanked(raw: bytes, theirs: Theirs) -> bytes | None:
    """None if it holds nothing of theirs. With no record of theirs to go by, only their signals can be known."""
    history, changed = History.FromString(raw), False
    for event in history.events:
        if signals := _signals(event):
            for payload in signals:
                changed |= _put(payload, SEPARATOR.join(map(theirs.blank_signal, payload.data.split(SEPARATOR))))
        elif theirs:
            for part in _parts(event):
                changed |= _blank_message(part, theirs) if isinstance(part, Payload) else _blank_failure(part, theirs)
    return history.SerializeToString() if changed else None


def _signals(event: HistoryEvent) -> list[Payload]:
    """Each stands in a history twice: as it came, and in the batch that stored it."""
    signaled, activity = (
        event.workflow_execution_signaled_event_attributes,
        event.activity_task_scheduled_event_attributes,
    )
    if signaled.signal_name not in ("", "finished"):
        return list(signaled.input.payloads)
    return list(activity.input.payloads[1:]) if activity.activity_type.name == "store_signals" else []


def _parts(message: Message) -> Iterator[Payload | Failure]:
    if isinstance(message, Payload | Failure):
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            if isinstance(value, Message):
                value = [value]
            for inner in value.values() if hasattr(value, "values") else value:
                if isinstance(inner, Message):
                    yield from _parts(inner)


def _blank_message(payload: Payload, theirs: Theirs) -> bool:
    try:
        value = json.loads(payload.data)
        new = theirs.blank_message(value)
    except (ValueError, RecursionError):
        return False
    return new != value and _put(payload, json.dumps(new).encode())


def _blank_failure(failure: Failure, theirs: Theirs) -> bool:
    before = failure.message, failure.stack_trace
    failure.message, failure.stack_trace = after = tuple(map(theirs.quotes.blank, before))
    return after != before


def _put(payload: Payload, data: bytes) -> bool:
    changed, payload.data = payload.data != data, data
    return changed
