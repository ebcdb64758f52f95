"""The runs whose rating would help most. Each query reads a bounded number of the newest rows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from strop.core import messages as m
from strop.core.feedback.items import Picked
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import rows_with
from strop.store.suspicions import WINDOW, is_rated

MOST_DIFFERENCES = 200  # won, and as many lost
OWN_RATING = "dashboard-"  # how the id of a rating from the dashboard starts

# What a waiting proposal lacks: which of two answers is right, what a complaint expects, or any rating of a case.
Need = Literal["differs", "uncorrected", "unscored"]
Why = Need | Literal["suspected", "in_turn"]


def picked_as(why: Why) -> Picked:
    return "suspected" if why == "suspected" else "in_turn" if why == "in_turn" else "for_proposal"


@dataclass(frozen=True)
class Wanted:
    """The waiting proposal that more evidence can settle."""

    cycle: int
    after: int | None  # as in its `Judgement`
    needs_expected: bool

    @property
    def needs(self) -> list[Need]:
        return ["differs", "uncorrected", "unscored"] if self.needs_expected else ["differs"]


def _field(name: str) -> str:
    """PostgreSQL reads no field of a JSON value that holds a NUL."""
    return rf"replace(body::text, '\u0000', '\ufffd')::json ->> '{name}'"


def _cases(need: Need, wanted: Wanted) -> str:
    """Those among the proposal's evidence."""
    unseen = "held_out" if wanted.after is None else f"(held_out or seq > {wanted.after:d})"
    if need == "differs":
        return f"""
            select c.* from (
                select {_field("case")} as id from differences
                where {OWN} and cycle = {wanted.cycle:d} and kind in ('lost', 'won') and place <= {MOST_DIFFERENCES}
                order by kind, place offset 0
            ) d, lateral (select * from cases where (workspace, agent, id) = ($1, $2, d.id) limit 1) c
            where source = 'sample' and not retired
        """
    if need == "unscored":
        newest = f"select * from cases where {OWN} and source = 'sample' and not retired order by seq desc"
        return f"select * from ({newest} limit {WINDOW}) c where {unseen}"
    sides = [
        f"(select * from cases where {OWN} and complaint and not retired and {side} order by seq desc limit {WINDOW})"
        for side in ("held_out", "not held_out")
    ]
    return f"select * from ({' union all '.join(sides)}) c where {unseen} and not has_expected"


def _is_open(why: Why, run: str) -> str:
    """A complaint has been rated already. It is offered until somebody has looked at it in the dashboard."""
    if why != "uncorrected":
        return f"not {is_rated(run)}"
    about = rows_with("feedback", "run", run)
    return f"not exists (select from {about} f where starts_with(id, '{OWN_RATING}') and not replaced)"


async def first(db: Db, ref: m.Ref, why: Why, wanted: Wanted | None, seen: Collection[int], most: int) -> list[str]:
    """The ids of the first runs that are offered for this reason, but for those whose `seq` is in `seen`."""
    if why == "suspected":
        newest = f"select run, seq from suspicions where {OWN} and suspected order by seq desc limit {WINDOW}"
    elif why == "in_turn":
        newest = f"select id as run, seq from runs where {OWN} and answered order by seq desc limit {WINDOW}"
    else:
        assert wanted
        newest = f"""
            select r.id as run, r.seq from (select {_field("run")} as run from ({_cases(why, wanted)}) c offset 0) c,
                 lateral (select id, seq from runs where (workspace, agent, id) = ($1, $2, c.run) limit 1) r
        """
    # `offset 0` keeps the planner to one look-up for each row, in this order, and only until it has enough.
    query = f"""
        select run from (
            select run, {_is_open(why, "n.run")} as is_open from ({newest}) n where seq <> all($3) offset 0
        ) n where is_open limit $4
    """
    return [run for (run,) in await db.fetch(query, *key(ref), list(seen), most)]


async def need_of(db: Db, ref: m.Ref, wanted: Wanted, case: str, run: str) -> Need | None:
    """What the proposal lacks of this case, if that stands for this run."""
    for need in wanted.needs:
        query = f"select true from ({_cases(need, wanted)} offset 0) c where id = $3 and {_field('run')} = $4"
        if await db.fetchval(query, *key(ref), case, run):
            return need
    return None
