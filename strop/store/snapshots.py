"""Content-addressed files, and the folders made of them."""

from collections.abc import Collection

from strop.core.agent.manifest import MANIFEST, Manifest, parse_manifest
from strop.core.agent.snapshot import MAX_FILE_BYTES, File, Files, snapshot_hash, tree
from strop.errors import NotFoundError
from strop.store.database import Db, Pool, transaction


async def lock(db: Db, workspace: str, *, alone: bool = False) -> None:
    """Until the transaction ends. Whoever deletes files is alone, since a save counts on those that it finds."""
    query = f"select pg_advisory_xact_lock{'' if alone else '_shared'}(hashtextextended($1, 0))"
    await db.execute(query, f"files of {workspace}")


async def save(pool: Pool, workspace: str, files: Files) -> str:
    contents, name = {file.hash: file.content for file in files.values()}, snapshot_hash(files)
    async with transaction(pool) as db:
        await lock(db, workspace)
        known = await db.fetch("select hash from files where workspace = $1 and hash = any($2)", workspace, [*contents])
        new = sorted(contents.keys() - {row["hash"] for row in known})
        await db.executemany(
            "insert into files values ($1, $2, $3) on conflict do nothing",
            [(workspace, held, contents[held]) for held in new],
        )
        query = "insert into snapshots values ($1, $2, $3) on conflict do nothing"
        await db.execute(query, workspace, name, tree(files))
        query = "update snapshots set used_on = default where workspace = $1 and hash = $2 and used_on < current_date"
        await db.execute(query, workspace, name)
    return name


async def load(db: Db, workspace: str, snapshot: str, only: str | None = None) -> dict[str, File]:
    rows = await db.fetch(
        """
        select entry.key as path, files.content, (entry.value ->> 1)::boolean as executable
        from snapshots, jsonb_each(tree) entry, files
        where snapshots.workspace = $1 and snapshots.hash = $2 and entry.key = coalesce($3, entry.key)
          and files.workspace = $1 and files.hash = entry.value ->> 0
        """,
        workspace,
        snapshot,
        only,
    )
    if not rows:
        raise NotFoundError(f"There is no snapshot {snapshot[:12]}.")
    return {row["path"]: File(row["content"], row["executable"]) for row in rows}


async def manifest(db: Db, workspace: str, snapshot: str) -> Manifest:
    return parse_manifest((await load(db, workspace, snapshot, only=MANIFEST))[MANIFEST].content)


async def listing(db: Db, workspace: str, snapshot: str) -> dict[str, tuple[str, bool]]:
    """Each file's hash, and whether it is executable."""
    found = await db.fetchval("select tree from snapshots where workspace = $1 and hash = $2", workspace, snapshot)
    return {path: (name, executable) for path, (name, executable) in found.items()}


async def contents(db: Db, workspace: str, hashes: Collection[str], largest: int = MAX_FILE_BYTES) -> dict[str, File]:
    """The files with these hashes, without those of more than `largest` bytes."""
    rows = await db.fetch(
        "select hash, content from files where workspace = $1 and hash = any($2) and length(content) <= $3",
        workspace,
        list(hashes),
        largest,
    )
    return {row["hash"]: File(row["content"]) for row in rows}
