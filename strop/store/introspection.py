"""What introspection reads, and its schedule."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from strop.core.agent.manifest import Manifest
from strop.core.feedback.items import Run
from strop.core.messages import Ref
from strop.core.values import chance
from strop.store import cases, deliveries
from strop.store.database import OWN, Db, Pool, key, transaction

DELIVERY = "introspection"
MOST_CHARACTERS = 50_000_000  # of all the runs that are read at once


async def latest_runs(db: Db, ref: Ref, most: int) -> list[Run]:
    """Oldest first, each with its version."""
    rows = await db.fetch(
        f"""
        select version, body from (
            select *, sum(octet_length(body::text)) over (order by seq desc) as size from (
                select seq, version, body from runs where {OWN} and seq > 0
                order by seq desc limit $3
            ) newest
        ) sized where size <= $4 order by seq
        """,
        *key(ref),
        most,
        MOST_CHARACTERS,
    )
    return [Run.model_validate(body | {"version": version}) for version, body in rows]


async def runs_named(db: Db, ref: Ref, names: Sequence[str]) -> list[Run]:
    """In the order given, without those that have expired or been forgotten."""
    rows = await db.fetch(
        """
        select version, body from unnest($3::text[]) with ordinality wanted (name, place),
             lateral (select version, body from runs where (workspace, agent, id) = ($1, $2, name) limit 1) run
        order by place
        """,
        *key(ref),
        names,
    )
    return [Run.model_validate(body | {"version": version}) for version, body in rows]


async def not_held_out(pool: Pool, ref: Ref, manifest: Manifest, runs: Sequence[Run]) -> list[Run]:
    async with transaction(pool) as db:  # unrated runs are otherwise mostly held out
        placed = await cases.place_runs(db, ref, manifest, runs, lambda name, _: chance(DELIVERY, name) < 0.5)
    return [run for run, case in zip(runs, placed, strict=True) if not case.held_out]


async def keep_schedule(db: Db, ref: Ref, manifest: Manifest) -> datetime | None:
    """Add the delivery if it is due, and return when the next one is. Times that were missed are not made up."""
    if not manifest.introspect.every:
        return None
    every = timedelta(seconds=manifest.introspect.every)
    times: tuple[datetime, datetime] = await db.fetchval(
        f"""
        select (coalesce(
            (select max(created_at) from errands where {OWN} and destination = $3), created_at
        ), clock_timestamp()) from agents where {OWN}
        """,
        *key(ref),
        DELIVERY,
    )
    last, now = times
    if now < last + every:
        return last + every
    await deliveries.add(db, ref, DELIVERY, last.isoformat(), DELIVERY, {})
    return now + every
