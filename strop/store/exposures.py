"""What each run of a rollout was exposed to, and the bets on where complaints land."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from strop.core.assignment import Routing
from strop.core.feedback.items import Run
from strop.core.messages import Ref
from strop.core.pacing import RATE_WINDOW, Traffic
from strop.core.rollout import RECENT, Exposure, Mean, Side, Stage
from strop.core.values import Json, digest
from strop.store import agents, tallies
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import rows_with

WINDOW = 5_000  # the latest runs of a version that its means are taken over
STAGE_WINDOW = 200_000

_ON_NEW = f"""
    select * from exposures where {OWN} and rollout = $3 and on_new
    order by seq desc limit {WINDOW}
"""


async def add(db: Db, ref: Ref, runs: Sequence[Run], now: Routing) -> None:
    """Only a run that names its routing's revision was surely split by the hash, and so can be bet on."""
    routings = await agents.routings(db, ref, {run.revision for run in runs if run.revision})
    rows = []
    for run in sorted(runs, key=lambda run: run.id):
        routing = routings.get(run.revision or 0) or (now if now.share == 100 else None)
        version = now.live if run.version is None else run.version
        if routing and routing.live != routing.stable and version in (routing.live, routing.stable):
            unit = run.id if routing.share == 100 else routing.unit(run.id, run.subject)
            readings = {"time": run.seconds, "cost": run.cost, "tokens": run.tokens, **(run.metrics or {})}
            measured = json.dumps({name: value for name, value in readings.items() if value is not None})
            on_new = version == routing.live
            crash = (run.subject and digest(run.subject), digest(run.input)) if run.error else (None, None)
            rows.append(
                (run.id, routing.live, routing.revision, routing.share, on_new, unit, bool(run.error), measured, *crash)
            )
    if rows:
        await db.executemany(
            """
            insert into exposures (workspace, agent, run, rollout, revision, share, on_new, unit, crashed, readings,
                                   crashed_subject, crashed_input)
            values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10::text::jsonb, $11, $12) on conflict do nothing
            """,
            [(*key(ref), *row) for row in rows],
        )
        await place_bets(db, ref, [str(row[0]) for row in rows])


async def place_bets(db: Db, ref: Ref, runs: Sequence[str], withdrawn: Sequence[str] = ()) -> None:
    """A unit's first complaint is its only bet, so one angry subject reverts nothing."""
    if withdrawn:
        await db.execute(f"delete from bets where {OWN} and feedback = any($3)", *key(ref), withdrawn)
    await db.execute(
        f"""
        insert into bets
        select $1, $2, e.rollout, e.unit, e.on_new, e.share, f.id
        from unnest($3::text[]) as named (run),
             lateral (select * from exposures where (workspace, agent, run) = ($1, $2, named.run) limit 1) e,
             lateral (select id, seq from {rows_with("feedback", "run", "named.run")} about
                      where (failure or urgent and not digested) and not (replaced or selected)
                      order by seq limit 1) f
        where e.share < 100 order by e.unit, f.seq
        on conflict do nothing
        """,
        *key(ref),
        runs,
    )


async def bets(db: Db, ref: Ref, rollout: int) -> dict[tuple[bool, int], int]:
    rows = await db.fetch(
        f"select on_new, share, count(*) from bets where {OWN} and rollout = $3 group by 1, 2",
        *key(ref),
        rollout,
    )
    return {(row["on_new"], row["share"]): row["count"] for row in rows}


async def stage(db: Db, ref: Ref, routing: Routing, *, watching: bool, needed: int) -> Stage:
    """Reads the stage's first runs only, but always enough of them to hold `needed` on the new version."""
    row = await db.fetchrow(
        f"""
        with first as (
            select unit, on_new, at, row_number() over (order by seq) as place from exposures
            where {OWN} and revision = $3 order by seq limit $4
        ), units as (select min(place) as arrived, bool_or(on_new) as on_new from first group by unit)
        select (select count(*) from first) as runs, count(*) filter (where on_new) as units_on_new,
               count(*) filter (where arrived * 2 > (select count(*) from first)) as newcomers, count(*) as units,
               (select min(at) from first) as first_at, (select max(at) from first) as latest_at
        from units
        """,
        *key(ref),
        routing.revision,
        max(STAGE_WINDOW, needed * 200 // routing.share),
    )
    assert row
    found = Stage(share=routing.share, watching=watching, by_run=routing.by_run, **row)
    return await _with_feedback(db, ref, routing, found) if routing.share == 100 else found


async def _with_feedback(db: Db, ref: Ref, routing: Routing, found: Stage) -> Stage:
    """With no control group, feedback that stands for a run which was not sent is traffic too."""
    began = await stage_began(db, ref, routing.revision)
    latest = await db.fetchval(
        f"""
        select created_at from (select * from feedback where {OWN} and seq > 0 order by seq desc limit 100) latest
        where run is null and version = $3 and created_at >= $4 order by seq desc limit 1
        """,
        *key(ref),
        routing.live,
        began,
    )
    return replace(found, first_at=began, latest_at=max(latest, found.latest_at or latest)) if latest else found


async def stage_began(db: Db, ref: Ref, revision: int) -> datetime:
    at: datetime = await db.fetchval(f"select at from routings where {OWN} and revision = $3", *key(ref), revision)
    return at


async def recent_traffic(db: Db, ref: Ref) -> Traffic:
    row = await db.fetchrow(
        f"""
        select count(*), min(created_at)
        from (select created_at from runs where {OWN} and seq > 0 order by seq desc limit 1000) latest
        where created_at > now() - $3::interval
        """,
        *key(ref),
        RATE_WINDOW,
    )
    assert row
    return Traffic(*row)


async def side(db: Db, ref: Ref, routing: Routing, *, on_new: bool, names: Sequence[str]) -> Side:
    latest = f"""
        select crashed, readings, revision, row_number() over (order by seq desc) as age from exposures
        where {OWN} and rollout = $3 and on_new = $4 order by seq desc limit {WINDOW}
    """
    counts = await db.fetchrow(
        f"""
        select count(*) as runs, count(*) filter (where crashed) as crashes,
               count(*) filter (where crashed and age <= {RECENT}) as recent_crashes,
               count(*) filter (where crashed and revision < $5) as earlier_crashes
        from ({latest}) latest
        """,
        *key(ref),
        routing.live,
        on_new,
        routing.revision,
    )
    means = await db.fetch(
        f"""
        select key, count(*), avg(value::numeric)::float, coalesce(stddev(value::numeric), 0)::float
        from ({latest}) latest, jsonb_each_text(readings) where key = any($5) group by key
        """,
        *key(ref),
        routing.live,
        on_new,
        names,
    )
    assert counts
    return Side(**counts, means={row[0]: Mean(row[1], row[2], row[3]) for row in means})


async def latest(db: Db, ref: Ref, routing: Routing) -> list[Exposure]:
    """The new version's runs, newest first."""
    rows = await db.fetch(
        f"select crashed, revision < $4, crashed_subject, crashed_input from ({_ON_NEW}) latest",
        *key(ref),
        routing.live,
        routing.revision,
    )
    return [Exposure(*row) for row in rows]


async def crashed_runs(db: Db, ref: Ref, version: int, most: int) -> list[dict[str, Json]]:
    """The latest runs that crashed in this version's rollout, one for each input, with their `seq` and `share`."""
    rows = await db.fetch(
        f"""
        select r.body, r.seq, e.share from (
            select * from (
                select distinct on (coalesce(crashed_input, run)) run, seq, share from ({_ON_NEW}) latest
                where crashed order by coalesce(crashed_input, run), seq desc
            ) each_input order by seq desc limit $4
        ) e, lateral (select body, seq from runs where (workspace, agent, id) = ($1, $2, e.run) limit 1) r
        """,
        *key(ref),
        version,
        most,
    )
    return [body | {"seq": seq, "share": share} for body, seq, share in rows]


async def errors_since(db: Db, ref: Ref, version: int, after: int) -> list[str]:
    """Of the version's runs, among the first few after this `seq` that gave no answer."""
    rows = await db.fetch(
        f"""
        select version, body from runs where {OWN} and not answered and seq > $3
        order by seq limit {RECENT}
        """,
        *key(ref),
        after,
    )
    return [body["error"] for ran_on, body in rows if ran_on == version and body.get("error")]


async def outage_ages(db: Db, ref: Ref, version: int) -> tuple[float | None, float]:
    """Seconds since the agent's newest run, if that crashed, and since this version was reverted."""
    row = await db.fetchrow(
        f"""
        select (select case when (
                    select true from feedback where (workspace, agent, id) = ($1, $2, chr(1) || 'crash:' || runs.id)
                ) then extract(epoch from now() - runs.created_at)::float end
                from runs where {OWN} and seq > 0 order by seq desc limit 1),
               extract(epoch from now() - created_at)::float
        from reverts where {OWN} and version = $3
        """,
        *key(ref),
        version,
    )
    assert row
    return row[0], row[1]


def before_the_rollout(counts: Counter[str], version: int) -> Side:
    """With no control group, the stable version's past says how usual crashes are."""
    runs, crashes = (counts[tallies.on_version(name, version)] for name in (tallies.TRAFFIC, tallies.CRASHES))
    return Side(runs, crashes, earlier_crashes=crashes)
