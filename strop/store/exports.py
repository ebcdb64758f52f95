"""An agent's feedback and cases, in the form that an import takes."""

import json
from collections.abc import AsyncIterator

from strop.core.messages import Ref
from strop.core.values import Json
from strop.store.database import Pool, key

_BATCH = 500
_QUERIES = {
    "feedback": "select body from feedback where workspace = $1 and agent = $2 and not crash and seq > 0 order by seq",
    # A sampled run is no case that anyone vouched for.
    "cases": "select body from cases where workspace = $1 and agent = $2 and not retired and source <> 'sample' "
    "and seq > 0 order by seq",
}


def _as_written(case: dict[str, Json]) -> dict[str, Json]:
    own = {name: case[name] for name in ("input", "expected", "critical", "key")}
    own["tool_calls"] = case["tool_calls"] or None
    return {**{name: value for name, value in own.items() if value is not None}, **case["extra"]}


async def json_lines(pool: Pool, ref: Ref, kind: str) -> AsyncIterator[str]:
    """Oldest first, from one snapshot, a batch at a time."""
    async with pool.acquire() as db, db.transaction():
        cursor = await db.cursor(_QUERIES[kind], *key(ref))
        while rows := await cursor.fetch(_BATCH):
            yield "".join(json.dumps(_as_written(body) if kind == "cases" else body) + "\n" for (body,) in rows)
