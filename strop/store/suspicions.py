"""Runs that a rule marked, or that the judge has read."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from strop.core.diagnose import scanning, trouble
from strop.core.diagnose.scanning import Suspicion
from strop.core.feedback.conversations import is_transcript
from strop.core.feedback.items import PASS_MARK, Run
from strop.core.messages import Ref
from strop.core.values import Json
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import LOAD_BYTES, rows_with, within

WINDOW = 2_000  # so that a page or a survey is quick even if nearly all have been rated
EARLIER_TURNS = 4  # among which a turn that came late finds its place
FEW_MESSAGES = 40  # the rules read no more than these too quickly to need a thread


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


async def mark(db: Db, ref: Ref, runs: Sequence[Run], abstentions: Sequence[str]) -> None:
    """Apply the rules to runs that have just been stored, and to the turns before them."""
    talks: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if run.conversation:
            talks[run.conversation].append(run)
    earlier = await _earlier_turns(db, ref, talks) if talks else {}

    def by_rules() -> dict[str, list[str]]:
        found = {run.id: trouble.signs(run, abstentions) for run in runs}
        for talk, turns in talks.items():
            for run, signs in scanning.reactions(earlier.get(talk, ()), turns):
                found[run.id] = [*found.get(run.id, ()), *signs]
        return {name: signs for name, signs in found.items() if signs}

    is_quick = len(runs) <= FEW_MESSAGES and sum(len(trouble.messages_of(run)) for run in runs) <= FEW_MESSAGES
    if marks := by_rules() if is_quick else await asyncio.to_thread(by_rules):
        await db.execute(
            """
            insert into suspicions as s (workspace, agent, run, seq, version, at, signs, found_at)
            select $1, $2, id, seq, version, created_at, string_to_array(signs, ' '),
                   case when answered then clock_timestamp() end
            from unnest($3::text[], $4::text[]) as marked (run, signs), lateral (
                select * from runs where (workspace, agent, id) = ($1, $2, marked.run) limit 1 for key share
            ) runs order by id
            on conflict (run, workspace, agent) do update
            set signs = array(select distinct unnest(s.signs || excluded.signs) order by 1),
                found_at = coalesce(s.found_at, case when s.score is null then excluded.found_at end)
            """,
            *key(ref),
            list(marks),
            [" ".join(signs) for signs in marks.values()],
        )


async def _earlier_turns(db: Db, ref: Ref, talks: dict[str, list[Run]]) -> dict[str, list[Run]]:
    """The last that came before these, oldest first. Only what was said is read."""
    latest = f"""
        select talk, seq, body from unnest($3::text[], $4::text[], $5::int[]) as new (talk, run, most), lateral (
            select seq, body from runs where {OWN} and conversation = talk
              and seq < (select seq from runs where (workspace, agent, id) = ($1, $2, new.run) limit 1)
            order by seq desc limit most
        ) turns
    """
    firsts = [turns[0] for turns in talks.values()]
    rows = await db.fetch(
        f"select talk, body from {within(latest, LOAD_BYTES)} turns order by seq",
        *key(ref),
        list(talks),
        [run.id for run in firsts],
        [EARLIER_TURNS if is_transcript(run.input) else 1 for run in firsts],
    )
    found = defaultdict(list)
    for talk, body in rows:
        found[talk].append(Run.model_construct(id=body["id"], input=body.get("input"), output=body.get("output")))
    return found


async def standing(db: Db, ref: Ref, version: int) -> list[tuple[Suspicion, str | None, Json]]:
    """The newest that are worth studying, in the order found. Each has its case if it has one, and its run's body."""
    latest = f"""
        select found.*, (select body from runs where (workspace, agent, id) = ($1, $2, found.run)) as body from (
            select case_id, {_FIELDS} from suspicions s where {OWN} and version = $3 and found_at is not null
            order by found_at desc limit {WINDOW}
        ) found where not rated limit {scanning.MOST_STUDIED}
    """
    rows = await db.fetch(f"select * from {within(latest, LOAD_BYTES)} latest", *key(ref), version)
    return [(_suspicion(row), row["case_id"], row["body"]) for row in reversed(rows)]


async def shown(db: Db, ref: Ref, runs: Sequence[dict[str, Json]]) -> None:
    """Add to each run's record who suspects it, and why."""
    found = await of_runs(db, ref, [run["id"] for run in runs])
    for run in runs:
        suspicion = found.get(run["id"]) or Suspicion(run["id"])
        run |= {"suspected": suspicion.by, "suspected_because": suspicion.why}


async def of_runs(db: Db, ref: Ref, runs: Iterable[str]) -> dict[str, Suspicion]:
    """A run that was read and found good is among them: ask each who it is suspected `by`."""
    rows = await db.fetch(f"select {_FIELDS} from suspicions s where {OWN} and run = any($3)", *key(ref), list(runs))
    return {row["run"]: _suspicion(row) for row in rows}


async def count_unrated(db: Db, ref: Ref, most: int) -> int:
    """Of the newest `WINDOW` suspected runs, those that nobody has rated, counted no further than `most`."""
    newest = f"select run from suspicions where {OWN} and suspected order by seq desc limit {WINDOW}"
    return len(await db.fetch(f"select from ({newest}) s where not {is_rated('s.run')} limit $3", *key(ref), most))


@dataclass(frozen=True)
class Day:
    """The random part of one version's runs on one day, in UTC."""

    day: date
    version: int
    read: int
    suspected: int  # by the judge


async def by_day(db: Db, ref: Ref, since: datetime) -> list[Day]:
    """Oldest first, without the days on which none was read."""
    rows = await db.fetch(
        f"""
        select (at at time zone 'UTC')::date as day, version, count(*) as read,
               count(*) filter (where score < $4) as suspected
        from suspicions where {OWN} and drawn and at >= $3 and score is not null group by 1, 2 order by 1
        """,
        *key(ref),
        since,
        PASS_MARK,
    )
    return [Day(**row) for row in rows]
