"""Runs that a rule marked, or that the judge has read."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime

from strop.core.diagnose.scanning import Suspicion
from strop.core.feedback.items import PASS_MARK
from strop.core.messages import Ref
from strop.core.values import Json
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import rows_with

WINDOW = 2_000  # so that a page is quick even if nearly all have been rated
_NO_END = 2**63 - 1


def ratings_of(run: str) -> str:
    """A subquery for the feedback that says how this run went. Until feedback has been read, it is taken to.

    A correction need not name the run of the item that it replaces.
    """
    columns = "seq, body, digested, failure, crash, replaced, counted_at, selected"
    return f"""(
        select said.* from {rows_with("feedback", "run", run)} f, lateral (
            select {", ".join(f"f.{name}" for name in columns.split(", "))}
            union all
            select {columns} from {rows_with("feedback", "replaces", "f.id")} n where f.replaced and run is null
        ) said
        where not (said.crash or said.replaced) and (said.counted_at is not null or said.selected or not said.digested)
    )"""


def is_rated(run: str) -> str:
    return f"exists (select from {ratings_of(run)} rating)"


_FIELDS = f"run, signs, drawn, score, reason, {is_rated('s.run')} as rated"


def _suspicion(row: Json) -> Suspicion:
    return Suspicion(row["run"], tuple(row["signs"]), row["drawn"], row["score"], row["reason"], row["rated"])


async def of_runs(db: Db, ref: Ref, runs: Iterable[str]) -> dict[str, Suspicion]:
    """A run that was read and found good is among them: ask each who it is suspected `by`."""
    rows = await db.fetch(f"select {_FIELDS} from suspicions s where {OWN} and run = any($3)", *key(ref), list(runs))
    return {row["run"]: _suspicion(row) for row in rows}


async def newest(db: Db, ref: Ref, limit: int, before: int | None = None) -> dict[int, Suspicion]:
    """Of the newest `WINDOW` suspected runs, those that nobody has rated, by their `seq`, newest first."""
    rows = await db.fetch(
        f"""
        select * from (
            select seq, {_FIELDS} from suspicions s where {OWN} and suspected and seq < $3
            order by seq desc limit {WINDOW}
        ) found where not rated limit $4
        """,
        *key(ref),
        before or _NO_END,
        limit,
    )
    return {row["seq"]: _suspicion(row) for row in rows}


@dataclass(frozen=True)
class Day:
    """The random part of one day's runs, in UTC."""

    day: date
    read: int
    suspected: int  # by the judge


async def by_day(db: Db, ref: Ref, since: datetime) -> list[Day]:
    """Oldest first, without the days on which none was read."""
    rows = await db.fetch(
        f"""
        select (at at time zone 'UTC')::date as day, count(*) as read, count(*) filter (where score < $4) as suspected
        from suspicions where {OWN} and drawn and at >= $3 and score is not null group by 1 order by 1
        """,
        *key(ref),
        since,
        PASS_MARK,
    )
    return [Day(**row) for row in rows]
