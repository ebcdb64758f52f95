"""Where Strop's own work may quote a subject: what cycles leave behind, and the files of versions and candidates."""

import asyncio
import re
from collections.abc import Collection, Sequence

from strop.core.agent.snapshot import File
from strop.core.messages import Ref
from strop.core.safety.erasure import Theirs
from strop.core.values import Json
from strop.store.database import Db, Pool, key, transaction

BATCH = 500
_MINE = "workspace = $1 and agent = $2"
_SNAPSHOT = re.compile(r"\b[0-9a-f]{64}\b")

# A table that comes to hold users' words, or sentences made from them, needs a line here.
QUOTING = {
    "workings": ("body",),
    "scores": ("body",),
    "differences": ("body",),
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
    """A table at a time, so that nothing waits long. Replies only save a retry's cost, so all of them go."""
    await pool.execute(f"delete from model_replies where {_MINE}", *key(ref))
    query = f"delete from scores where {_MINE} and split_part(case_key, ':', 1) = any($3)"
    await pool.execute(query, *key(ref), theirs.cases)
    await pool.execute(f"delete from workings where {_MINE} and scope = 'search'", *key(ref))  # it builds on candidates
    for table, columns in QUOTING.items():
        await _blank_rows(pool, ref, theirs, table, columns, _MINE)
    shared = "workspace = $1 and agent <> $2 and name = 'Lessons'"  # other agents' cycles read what worked here
    await _blank_rows(pool, ref, theirs, "workings", ("body",), shared)


async def _blank_rows(pool: Pool, ref: Ref, theirs: Theirs, table: str, columns: Sequence[str], where: str) -> None:
    def changed(rows: Sequence[Json]) -> list[Json]:
        blanked = [(row, theirs.blank(list(row[1:]))) for row in rows]
        return [(row[0], *new) for row, new in blanked if new != list(row[1:])]

    settings = ", ".join(f"{column} = ${place}" for place, column in enumerate(columns, 2))
    async with pool.acquire() as db, db.transaction():
        rows = await db.cursor(f"select ctid, {', '.join(columns)} from {table} where {where} for update", *key(ref))
        while batch := await rows.fetch(BATCH):
            await db.executemany(
                f"update {table} set {settings} where ctid = $1", await asyncio.to_thread(changed, batch)
            )


async def _blanked_files(db: Db, ref: Ref, theirs: Theirs, hashes: Collection[str]) -> dict[str, File]:
    """Those that quote them, by the hash that each has now."""
    found = {}
    for name in hashes:
        content = await db.fetchval("select content from files where workspace = $1 and hash = $2", ref.workspace, name)
        text = content.decode(errors="replace")
        if (new := await asyncio.to_thread(theirs.quotes.blank, text)) != text:
            found[name] = File(new.encode())
    return found


async def versions(db: Db, ref: Ref, theirs: Theirs) -> dict[int, list[str]]:
    """The paths that quote them, for each version that has any."""
    rows = await db.fetch(
        """select version, entry.key as path, entry.value ->> 0 as hash
           from versions v join snapshots s on (s.workspace, s.hash) = ($1, v.snapshot), jsonb_each(tree) entry
           where v.workspace = $1 and agent = $2 order by 1, 2""",
        *key(ref),
    )
    quoting = await _blanked_files(db, ref, theirs, {row["hash"] for row in rows})
    found: dict[int, list[str]] = {}
    for row in rows:
        if row["hash"] in quoting:
            found.setdefault(row["version"], []).append(row["path"])
    return found


async def candidates(db: Db, ref: Ref, theirs: Theirs) -> tuple[list[str], dict[str, File]]:
    """The agent's snapshots that quote them in a file which no version has, and those files blanked."""
    named = await db.fetch(
        f"""select body::text from workings where {_MINE} union all select snapshot from grounds where {_MINE}
            union all select proposal::text from cycles where {_MINE} and proposal is not null""",
        *key(ref),
    )
    rows = await db.fetch(
        """
        select hash as snapshot, entry.value ->> 0 as file from snapshots, jsonb_each(tree) entry
        where workspace = $1 and hash = any($2) and entry.value ->> 0 not in (
            select held.value ->> 0 from snapshots, jsonb_each(tree) held
            where workspace = $1 and hash in (select snapshot from versions where workspace = $1)
        )
        """,
        ref.workspace,
        {name for row in named for name in _SNAPSHOT.findall(row[0])},
    )
    files = await _blanked_files(db, ref, theirs, {row["file"] for row in rows})
    return list({row["snapshot"] for row in rows if row["file"] in files}), files


async def blank_candidates(pool: Pool, ref: Ref, snapshots: Sequence[str], files: dict[str, File]) -> None:
    """They keep their names, so a cycle's story and `strop why` still find them."""
    workspace = ref.workspace
    async with transaction(pool) as db:
        await db.execute("set local strop.forgetting = 'on'")
        new = [(workspace, file.hash, file.content) for file in files.values()]
        await db.executemany("insert into files values ($1, $2, $3) on conflict do nothing", new)
        unpublished = "workspace = $1 and hash not in (select snapshot from versions where workspace = $1)"
        for name, tree in await db.fetch(
            f"select hash, tree from snapshots where {unpublished} and hash = any($2) for update", workspace, snapshots
        ):
            tree = {path: [files[held].hash if held in files else held, *rest] for path, (held, *rest) in tree.items()}
            query = "update snapshots set tree = $3, blanked = true where workspace = $1 and hash = $2"
            await db.execute(query, workspace, name, tree)
        await db.execute(
            """delete from files where workspace = $1 and hash = any($2)
               and hash not in (select held.value ->> 0 from snapshots, jsonb_each(tree) held where workspace = $1)""",
            workspace,
            list(files),
        )
