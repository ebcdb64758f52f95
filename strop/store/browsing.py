"""Runs, feedback and cases as lists, newest first, and in the form that an import takes.

Text has no index, which would slow intake. A page reads stretches of rows until it is full or its time is up, and
says how far it got. PostgreSQL sifts a stretch by the text of its JSON, since its JSON operators refuse a body that
holds a NUL, and Python decides on the few rows that are left.
"""

import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate

from pydantic import BaseModel

from strop.core.explain.record_filters import CaseFilter, FeedbackFilter, Filter, RunFilter, holds, listed, pattern
from strop.core.feedback.case_edits import Said
from strop.core.feedback.items import PASS_MARK, Feedback
from strop.core.messages import Ref
from strop.core.trial import actions
from strop.core.values import Json
from strop.store import suspicions
from strop.store.database import OWN, Db, Pool, key
from strop.store.query_helpers import BATCH_BYTES, rows_with, within

SECONDS = 0.08  # after this long, no further stretch is begun
MOST_ROWS = 1_000  # in a stretch
MOST_BYTES = 500_000  # in a stretch, as stored
MOST_SIFTED = 250
MOST_SAID = 200  # about one run
EARLIER_TURNS, LATER_TURNS = 50, 15  # of a conversation, around a run
TURNS_BYTES = 500_000  # on each side
SIFTED_BY = 40  # characters of a text: a longer pattern is slow to compile

Record = dict[str, Json]

_ONE_RUN = "from runs where (workspace, agent, id) = ($1, $2, {}) limit 1"
# The column is set only once the worker has read the replacement.
_REPLACED = f"t.replaced or (select id from {rows_with('feedback', 'replaces', 't.id')} n limit 1) is not null"

_BATCH = 500
_EXPORTED = {
    "feedback": "not crash",
    "cases": "not retired and source <> 'sample'",  # a sampled run is no case that anyone vouched for
}


class Page(BaseModel):
    items: list[Record] = []
    next: int | None = None  # send it as `before`. Null once the oldest row has been read
    searched: int = 0  # how many rows were read
    searched_to: datetime | None = None  # when the oldest of them came


@dataclass(frozen=True)
class _Table:
    name: str
    columns: str
    record: Callable[[Json], Record]  # of a row
    searched: Callable[[Json], list[Json]]  # the values of a row that a search reads
    joined: str = ""
    bodies: tuple[str, ...] = ("t.body",)
    time: str = "t.created_at"


def _some(body: Record, *names: str) -> Record:
    return {name: body.get(name) for name in names}


def _run(row: Json) -> Record:
    own = _some(row["body"], "input", "output", "error", "seconds", "cost", "tokens", "subject", "conversation", "key")
    return _some(row, "id", "version", "at") | own


def _feedback(row: Json) -> Record:
    body, run = row["body"], row["run_body"] or {}
    return (
        _some(row, "id", "run", "version", "at", "case", "failure", "replaced", "replaces", "outcome", "read")
        | {name: body.get(name, run.get(name)) for name in ("input", "output")}
        | _some(body | (row["grade"] or {}), "score", "expected", "comment", "author", "critical")
        | {"key": body.get("key", row["key"])}
        | {name: body[name] for name in actions.FIELDS if name in body}
    )


def _case(row: Json) -> Record:
    own = ("id", "input", "expected", "held_out", "source", "complaint", "critical", "key", "retired", "changed_by")
    return _some(row["body"], *own)


_RUNS = _Table("runs", "t.id, t.version, t.created_at as at", _run, lambda row: list(row["body"].values()))
# In the order of the index on suspicions, since few runs may be suspected.
_SUSPECTED_RUNS = f"""(
    select s.workspace, s.agent, s.seq, r.id, r.version, r.created_at, r.body
    from suspicions s, lateral (select * {_ONE_RUN.format("s.run")}) r where s.suspected
)"""
_FEEDBACK = _Table(
    "feedback",
    f"""t.id, t.run, t.version, t.created_at as at, t.case_id as case, t.failure and not t.ungraded as failure,
       {_REPLACED} as replaced, t.replaces, t.outcome, t.digested as read, t.key, t.grade, r.body as run_body""",
    _feedback,
    lambda row: [*row["body"].values(), *_some(row["run_body"] or {}, "input", "output").values()],
    f"left join lateral (select body {_ONE_RUN.format('t.run')}) r on true",
    ("t.body", "r.body"),
)
_CASES = _Table(
    "cases",
    "t.id",
    _case,
    lambda row: list(_some(row["body"], "id", "input", "expected", "output", "comment", "key").values()),
    time="null::timestamptz",
)


@dataclass
class _Scan:
    table: _Table
    wanted: Filter
    path: str = "t.seq > 0"  # a condition that has an index in the order of `seq`
    path_arguments: list[object] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    arguments: list[object] = field(default_factory=list)
    checks: list[Callable[[Json], bool]] = field(default_factory=list)

    def along(self, condition: str, *arguments: object) -> None:
        """Read only these rows."""
        self.path, self.path_arguments = condition, list(arguments)

    def where(self, condition: str, value: object) -> None:
        """`?` stands for the value. With none, nothing is asked."""
        if value is not None:
            self.arguments.append(value)
            self.conditions.append(condition.replace("?", f"${len(self.arguments) + 2}"))

    def mentions(self, text: str) -> None:
        self.where(f"({' or '.join(f'{body}::text ~ ?' for body in self.table.bodies)})", pattern(text[:SIFTED_BY]))

    def labelled(self, name: str, value: str | None) -> None:
        if value is not None:
            self.mentions(value)
            self.checks.append(lambda row: row["body"].get(name) == value)

    async def page(self, db: Db, ref: Ref) -> Page:
        if search := self.wanted.search:
            self.mentions(search)
            self.checks.append(lambda row: holds(self.table.searched(row), search))
        page, size, end = Page(), self.wanted.limit, time.monotonic() + SECONDS
        before = 2**63 - 1 if self.wanted.before is None else self.wanted.before
        while True:
            stretch, more = await self._stretch(db, ref, before, size)
            if not stretch:
                return page
            oldest = stretch[-1]["seq"]
            rows = await self._sift(db, ref, oldest, stretch[0]["seq"])
            before = rows[-1]["seq"] if len(rows) == MOST_SIFTED else oldest
            for row in rows:
                if all(check(row) for check in self.checks):
                    page.items.append(listed(self.table.record(row)))
                    if len(page.items) == self.wanted.limit:
                        before = row["seq"]
                        break
            read = [row for row in stretch if row["seq"] >= before]
            page.searched, page.searched_to = page.searched + len(read), read[-1]["at"]
            if before == oldest and not more:
                return page
            if len(page.items) == self.wanted.limit or time.monotonic() > end:
                page.next = before
                return page
            size = min(size * 8, MOST_ROWS)

    async def _stretch(self, db: Db, ref: Ref, before: int, size: int) -> tuple[list[Json], bool]:
        """The next rows, without their bodies, and whether any follow them."""
        stored = " + ".join(f"coalesce(pg_column_size({body}), 0)" for body in self.table.bodies)
        rows = await db.fetch(
            f"""
            select t.seq, {self.table.time} as at, {stored} as bytes from {self.table.name} t {self.table.joined}
            where t.workspace = $1 and t.agent = $2 and t.seq < $3::bigint and {self.path.replace("?", "$4")}
            order by t.seq desc limit {size + 1}
            """,
            *key(ref),
            before,
            *self.path_arguments,
        )
        fitting = sum(total <= MOST_BYTES for total in accumulate(row["bytes"] for row in rows[:size]))
        stretch = rows[: max(fitting, 1)]
        return stretch, len(rows) > len(stretch)

    async def _sift(self, db: Db, ref: Ref, oldest: int, newest: int) -> list[Json]:
        # `offset 0` keeps the conditions from drawing the planner to an index that is not in the order of `seq`.
        last = len(self.arguments) + 2
        return await db.fetch(
            f"""
            select t.seq, t.body, {self.table.columns} from (
                select * from {self.table.name} t where {OWN}
                and seq between ${last + 1} and ${last + 2} and {self.path.replace("?", f"${last + 3}")}
                order by seq desc offset 0
            ) t {self.table.joined}
            where {" and ".join(self.conditions) or "true"} order by t.seq desc limit {MOST_SIFTED}
            """,
            *key(ref),
            *self.arguments,
            oldest,
            newest,
            *self.path_arguments,
        )


async def runs(db: Db, ref: Ref, wanted: RunFilter) -> Page:
    scan = _Scan(_RUNS, wanted)
    if wanted.conversation:
        scan.along("t.conversation = ?", wanted.conversation)
    elif wanted.crashed:
        scan.along("not t.answered")
    elif wanted.suspected:
        scan.table = replace(_RUNS, name=_SUSPECTED_RUNS)
    rated = suspicions.is_rated("t.id")
    marked = "(select suspected from suspicions s where (s.workspace, s.agent, s.run) = ($1, $2, t.id))"
    scan.where(f"{rated} = ?", wanted.rated)
    scan.where(f"(case when {marked} then not {rated} else false end) = ?", wanted.suspected)
    if wanted.crashed is not None:
        scan.checks.append(lambda row: bool(row["body"].get("error")) == wanted.crashed)
    scan.where("t.version = ?", wanted.version)
    scan.labelled("key", wanted.key)
    scan.labelled("subject", wanted.subject)
    page = await scan.page(db, ref)
    if not (names := [item["id"] for item in page.items]):
        return page
    ratings = await _ratings(db, ref, names)
    for item in page.items:
        item |= ratings.get(item["id"], {"rating": None, "rater_kind": None})
    await suspicions.shown(db, ref, page.items)
    return page


async def _ratings(db: Db, ref: Ref, names: list[str]) -> dict[str, Record]:
    """The latest of each run that has one. A rating that has not been read yet goes by its score alone."""
    rows = await db.fetch(
        rf"""
        select named.run, case when digested then failure else score < $4 end as bad, rater_kind
        from unnest($3::text[]) as named (run),
             lateral (select * from {suspicions.ratings_of("named.run")} rating order by seq desc limit 1) latest,
             json_to_record(replace(body::text, '\u0000', '\ufffd')::json) as fields (score float8, rater_kind text)
        """,
        *key(ref),
        names,
        PASS_MARK,
    )
    words = {True: "bad", False: "good", None: "unread"}
    return {run: {"rating": words[bad], "rater_kind": kind or "person"} for run, bad, kind in rows}


async def feedback(db: Db, ref: Ref, wanted: FeedbackFilter) -> Page:
    """Without the crashes that stand among it as failures: nobody sent those."""
    scan = _Scan(_FEEDBACK, wanted, conditions=["not t.crash"])
    if wanted.run:
        scan.along("t.run = ?", wanted.run)
    elif wanted.case:
        scan.along("t.case_id = ?", wanted.case)
    elif wanted.failure:
        scan.along("t.failure and not t.crash")
    scan.where("t.case_id = ?", wanted.case)
    scan.where("t.version = ?", wanted.version)
    scan.where("(t.failure and not t.ungraded and not t.replaced) = ?", wanted.failure)
    scan.where("t.key = ?", wanted.key)
    scan.labelled("author", wanted.author)
    return await scan.page(db, ref)


async def cases(db: Db, ref: Ref, wanted: CaseFilter) -> Page:
    scan = _Scan(_CASES, wanted)
    if wanted.critical and not wanted.retired:
        scan.along("t.critical and not t.retired")
    scan.where("t.retired = ?", wanted.retired)
    scan.where("t.held_out = ?", wanted.side and wanted.side == "held_out")
    scan.where("t.source = ?", wanted.source)
    scan.where("t.critical = ?", wanted.critical)
    scan.where("t.complaint = ?", wanted.complaint)
    scan.labelled("key", wanted.key)
    return await scan.page(db, ref)


async def run(db: Db, ref: Ref, name: str) -> Record | None:
    """The whole of it."""
    query = f"select seq, body, {_RUNS.columns} from (select * {_ONE_RUN.format('$3')}) t"
    row = await db.fetchrow(query, *key(ref), name)
    if not row:
        return None
    return _run(row) | _some(row["body"], "metrics", "documents", "steps", "tool_calls") | {"seq": row["seq"]}


async def has_run(db: Db, ref: Ref, name: str | None) -> bool:
    return bool(await db.fetchval(f"select true {_ONE_RUN.format('$3')}", *key(ref), name))


async def run_at(db: Db, ref: Ref, seq: int) -> str | None:
    name: str | None = await db.fetchval(f"select id from runs where {OWN} and seq > 0 and seq = $3", *key(ref), seq)
    return name


async def run_beside(db: Db, ref: Ref, seq: int, *, newer: bool) -> str | None:
    rest = "seq > $3 order by seq" if newer else "seq < $3 order by seq desc"
    name: str | None = await db.fetchval(
        f"select id from runs where {OWN} and seq > 0 and {rest} limit 1", *key(ref), seq
    )
    return name


async def turns_beside(db: Db, ref: Ref, conversation: str, seq: int, *, newer: bool) -> tuple[list[Record], bool]:
    """The conversation's runs on one side of this `seq`, oldest first, and whether it has more on that side."""
    rest = "seq > $4 order by seq" if newer else "seq < $4 order by seq desc"
    most = LATER_TURNS if newer else EARLIER_TURNS
    nearest = f"select body from runs where {OWN} and conversation = $3 and {rest} limit {most + 1}"
    query = f"select body, (select count(*) from ({nearest}) every) from {within(nearest, TURNS_BYTES)} turns"
    rows = (await db.fetch(query, *key(ref), conversation, seq))[:most]
    return [body for body, _ in (rows if newer else reversed(rows))], bool(rows) and rows[0][1] > len(rows)


async def feedback_item(db: Db, ref: Ref, name: str) -> Record | None:
    """The whole of it."""
    where = "(t.workspace, t.agent, t.id) = ($1, $2, $3) and not t.crash"
    query = f"select t.body, {_FEEDBACK.columns} from feedback t {_FEEDBACK.joined} where {where}"
    row = await db.fetchrow(query, *key(ref), name)
    return _feedback(row) if row else None


async def said_of(db: Db, ref: Ref, run: str, prefix: str = "") -> list[Said]:
    """The latest feedback on a run whose ids start with `prefix`, whole and newest first.

    An item that replaces one of these is about the run too, though it may not name it.
    """
    rows = await db.fetch(
        f"""
        with recursive about as (
            select id, seq from {rows_with("feedback", "run", "$3")} own where not crash
            union select n.id, n.seq from about, lateral {rows_with("feedback", "replaces", "about.id")} n
            where n.run is null
        )
        select t.body, {_REPLACED} as replaced, t.outcome, t.digested
        from (select * from about where starts_with(id, $4) order by seq desc limit {MOST_SAID}) latest,
             lateral (select * from feedback where (workspace, agent, id) = ($1, $2, latest.id) limit 1) t
        order by latest.seq desc
        """,
        *key(ref),
        run,
        prefix,
    )
    return [Said(Feedback.model_construct(**body), *rest) for body, *rest in rows]


def _as_written(case: dict[str, Json]) -> dict[str, Json]:
    own = {name: case[name] for name in ("input", "expected", "critical", "key")}
    own["tool_calls"] = case["tool_calls"] or None
    return {**{name: value for name, value in own.items() if value is not None}, **case["extra"]}


async def json_lines(pool: Pool, ref: Ref, kind: str) -> AsyncIterator[str]:
    """Those that were there at the start, oldest first. No connection is held while the reader takes a batch."""
    mine = f"from {kind} where {OWN} and seq > 0"
    after, last = 0, await pool.fetchval(f"select seq {mine} order by seq desc limit 1", *key(ref))
    batch = f"select seq, body {mine} and seq > $3 and seq <= $4 and {_EXPORTED[kind]} order by seq limit {_BATCH}"
    while rows := await pool.fetch(f"select seq, body from {within(batch, BATCH_BYTES)} batch", *key(ref), after, last):
        after = rows[-1]["seq"]
        yield "".join(json.dumps(_as_written(body) if kind == "cases" else body) + "\n" for _, body in rows)
