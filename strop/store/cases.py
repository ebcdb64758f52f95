"""Cases, and drawing unrated runs as cases. Whoever writes them holds `lock_cases`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace

from strop.core.agent.manifest import Manifest
from strop.core.diagnose import scanning
from strop.core.feedback.case_edits import keep_correction
from strop.core.feedback.cases import Case, Source, case_id, with_suite
from strop.core.feedback.conversations import before_answer
from strop.core.feedback.items import Run, SuiteCase
from strop.core.feedback.split import MANY_SUBJECTS, SUBJECT, Coming, Split, Ties, answer_of, subject_tie
from strop.core.messages import Ref
from strop.core.trial import sampling
from strop.core.trial.gate import LEAST_ORDINARY
from strop.core.trial.sampling import Drawn
from strop.core.values import canonical
from strop.store import intake, query_helpers, suspicions, tallies
from strop.store.database import OWN, Db, Pool, key, lock_cases, transaction

_FIELDS = [field.name for field in fields(Case)]
_COLUMNS = ("id", "seq", "held_out", "source", "complaint", "critical", "retired", "failed_on")
_IN_ORDER = "not retired and seq > 0"  # the condition of the index cases_by_side
_NEWEST = "order by seq desc limit $4"
_NO_END = 2**31 - 1

SAMPLE_BYTES = 64 * 2**20  # a sample of large runs ends early, which leaves it as random as it was
_UNSURE = f"""
    exists (select from cycles where {OWN} and state = 'waiting'
            and proposal -> 'judgement' ->> 'verdict' = 'unsure')
"""


async def _select(db: Db, ref: Ref, rest: str, *arguments: object) -> list[Case]:
    rows = await db.fetch(f"select body from cases where {OWN} and {rest}", *key(ref), *arguments)
    return [Case(**row["body"]) for row in rows]


async def _newest(db: Db, ref: Ref, rest: str, *arguments: object) -> list[Case]:
    """For a query with an order and a limit. Where cases are large, memory sets a lower limit."""
    query = query_helpers.within(f"select body from cases where {OWN} and {rest}", query_helpers.LOAD_BYTES)
    return [Case(**body) for (body,) in await db.fetch(f"select body from {query} newest", *key(ref), *arguments)]


async def by_id(db: Db, ref: Ref, ids: Iterable[str]) -> dict[str, Case]:
    return {case.id: case for case in await _select(db, ref, "id = any($3)", list(ids))}


async def study(db: Db, ref: Ref, limit: int, until: int | None = None) -> list[Case]:
    """The newest study cases up to the `seq` given, oldest first."""
    rest = f"{_IN_ORDER} and not held_out and seq <= $3 {_NEWEST}"
    return (await _newest(db, ref, rest, _NO_END if until is None else until, limit))[::-1]


async def unseen(db: Db, ref: Ref, *, after: int | None, with_expected: bool, limit: int) -> list[Case]:
    """Held-out cases, and study cases later than `after`. Each stratum has its own limit, newest first.

    Unrated runs come last, in what room the other ordinary cases leave, and with no expected answer.
    """
    found = []
    for stratum, index in (("complaint", "not retired"), ("not complaint", _IN_ORDER)):
        usable = f"{index} and {stratum} and source <> 'sample' and (has_expected or not $3)"
        newest = await _newest(db, ref, f"{usable} and held_out {_NEWEST}", with_expected, limit)
        if after is not None:
            later = f"{usable} and not held_out and seq > $5 {_NEWEST}"
            newest += await _newest(db, ref, later, with_expected, limit, after)
        newest = sorted(newest, key=lambda case: -case.seq)[:limit]
        unrated = f"source = 'sample' and not retired and {stratum} and (held_out or seq > $3) {_NEWEST}"
        found += newest + await _newest(db, ref, unrated, after, limit - len(newest))
    return found


async def sampled(db: Db, ref: Ref) -> dict[str, Case]:
    return {case.id: case for case in await _select(db, ref, "source = 'sample' and not retired")}


async def count_labelled(db: Db, ref: Ref, enough: int) -> int:
    """Held-out ordinary cases with an expected answer, counted no further than `enough`."""
    rest = f"{_IN_ORDER} and held_out and not complaint and has_expected order by seq desc limit $3"
    return len(await db.fetch(f"select from cases where {OWN} and {rest}", *key(ref), enough))


async def split_for(db: Db, ref: Ref, coming: Iterable[Coming]) -> Split:
    """All that is needed to place these inputs."""
    ties = [Ties.of(*each) for each in coming]
    totals = await tallies.read(db, ref)
    rows = []
    if names := {name for each in ties for name in each.names}:
        query = f"select name, held_out from sides where {OWN} and name = any($3)"
        rows = await db.fetch(query, *key(ref), list(names))
    sides, subjects = {row["name"]: row["held_out"] for row in rows}, {each.subject for each in ties if each.subject}
    many = bool(subjects) and await _has_many_subjects(db, ref, subjects)
    reach = f"select body from workings where {OWN} and scope = 'search' and name = 'Reach'"
    found = await db.fetchval(f"select coalesce(({reach})::json, '{{}}') where {_UNSURE}", *key(ref))
    diagnosed = None if found is None else (found.get("diagnosed", 0), found.get("failures", 0))
    return Split(totals[tallies.CASES], totals[tallies.SAMPLED], sides, many, diagnosed)


async def is_evidence(db: Db, ref: Ref, case: Case) -> bool:
    """Whether a waiting proposal's verdict may rest on it."""
    later = f"select from cycles where {OWN} and state = 'waiting' and (proposal -> 'judgement' ->> 'after')::int < $3"
    return case.held_out or case.critical or await db.fetchval(f"select exists ({later})", *key(ref), case.seq)


async def _has_many_subjects(db: Db, ref: Ref, known: set[str]) -> bool:
    """Those that have cases, and if these are few, those of the newest runs."""
    query = f"select name from sides where {OWN} and name between $3 and $3 || 'g' limit $4"
    known = known | {row["name"] for row in await db.fetch(query, *key(ref), SUBJECT, MANY_SUBJECTS)}
    if len(known) < MANY_SUBJECTS:
        query = rf"""
            select replace(body::text, '\u0000', '\ufffd')::json ->> 'subject' from runs
            where {OWN} and seq > 0 order by seq desc limit $3
        """
        known |= {subject_tie(name) for (name,) in await db.fetch(query, *key(ref), 10 * MANY_SUBJECTS) if name}
    return len(known) >= MANY_SUBJECTS


async def critical(db: Db, ref: Ref) -> list[Case]:
    return await _select(db, ref, "critical and not retired order by seq")


async def save(
    db: Db, ref: Ref, cases: Iterable[Case], before: dict[str, Case], placed: Split | None = None
) -> Counter[str]:
    """Write the cases that differ from `before`, and return what to add to the tallies."""
    if placed and placed.sides:
        await db.execute(
            "insert into sides select $1, $2, * from unnest($3::text[], $4::boolean[]) on conflict do nothing",
            *key(ref),
            list(placed.sides),
            list(placed.sides.values()),
        )
    changed = [case for case in cases if case != before.get(case.id)]
    written = ((case, json.dumps({name: getattr(case, name) for name in _FIELDS})) for case in changed)
    for batch in query_helpers.split(written, lambda each: len(each[1])):
        await db.execute(
            """
            insert into cases
            select $1, $2, id, seq, held_out, source, complaint, critical, retired, has_expected, failed_on, body::json
            from unnest($3::text[], $4::int[], $5::boolean[], $6::text[], $7::boolean[], $8::boolean[], $9::boolean[],
                        $10::int[], $11::boolean[], $12::text[])
                 as new (id, seq, held_out, source, complaint, critical, retired, failed_on, has_expected, body)
            on conflict (workspace, agent, id) do update
            set (source, complaint, critical, retired, has_expected, failed_on, body) = (excluded.source,
                excluded.complaint, excluded.critical, excluded.retired, excluded.has_expected, excluded.failed_on,
                excluded.body)
            """,
            *key(ref),
            *([getattr(case, name) for case, _ in batch] for name in _COLUMNS),
            [case.labelled for case, _ in batch],
            [body for _, body in batch],
        )
    news = [case for case in changed if not (old := before.get(case.id)) or _as_tried(old) != _as_tried(case)]
    return Counter(
        {
            tallies.CASES: sum(case.id not in before for case in changed),
            tallies.HELD_OUT_MARK: sum(case.held_out for case in news),
            tallies.CRITICAL_MARK: sum(case.critical for case in news),
        }
    )


def _as_tried(case: Case) -> tuple[object, ...]:
    return case.score_key, case.critical, case.retired, case.complaint, case.unrated


def _coming(row: SuiteCase) -> Coming:
    return row.input, row.conversation, None, answer_of(row.expected, [vars(call) for call in row.tool_calls or ()])


async def add_rows(db: Db, ref: Ref, rows: Sequence[SuiteCase], source: Source) -> int:
    """Add or update the owner's cases. Return how many were new or different."""
    placed = await split_for(db, ref, map(_coming, rows))
    before = await by_id(db, ref, {case_id(row.input) for row in rows})
    after: dict[str, Case] = {}
    for row in rows:
        name = case_id(row.input)
        case = placed.place(after.get(name) or before.get(name), *_coming(row))
        if name in after:  # an input that stands twice is critical if either row says so
            row = row.model_copy(update={"critical": row.critical or case.critical})
        after[name] = with_suite(case, row, source)
    after = {name: keep_correction(before.get(name), case) for name, case in after.items()}
    await tallies.add(db, ref, await save(db, ref, after.values(), before, placed))
    return sum(not (old := before.get(name)) or replace(old, source=source) != case for name, case in after.items())


async def replace_suite(db: Db, ref: Ref, rows: Sequence[SuiteCase]) -> None:
    """Follow the live version's case file. A case that left it is retired, and keeps its side."""
    kept = [case_id(row.input) for row in rows]
    gone = await _select(db, ref, "source = 'suite' and not retired and id not in (select unnest($3::text[]))", kept)
    await save(db, ref, [replace(case, retired=True) for case in gone], {case.id: case for case in gone})
    await add_rows(db, ref, rows, "suite")


async def is_due(db: Db, ref: Ref) -> bool:
    """Whether a proposal waits for more cases, and enough runs have come to be worth a wake."""
    due = await db.fetchval(
        f"""
        select due.count between 1 and traffic.count and {_UNSURE}
        from tallies due join tallies traffic using (workspace, agent)
        where {OWN} and due.name = $3 and traffic.name = $4
        """,
        *key(ref),
        tallies.NEXT_SAMPLE,
        tallies.TRAFFIC,
    )
    return bool(due)


async def sample(pool: Pool, ref: Ref, manifest: Manifest, wait: float | None = None) -> None:
    async with transaction(pool, wait=wait) as db:
        await lock_cases(db, ref)
        totals = await tallies.read(db, ref)
        most = sampling.size(manifest, await count_labelled(db, ref, LEAST_ORDINARY))
        drawn = await _draw(db, ref, manifest, most)
        known = await sampled(db, ref) | await by_id(db, ref, {run.case for run in drawn})
        split = await split_for(db, ref, [run.coming for run in drawn])
        keep = await db.fetchval(f"select {_UNSURE}", *key(ref))
        changed = sampling.resample(split, known, drawn, most, keep=keep)
        counts = await save(db, ref, changed.values(), known, split)
        counts[tallies.SAMPLED] = split.sampled - totals[tallies.SAMPLED]
        room = sum(case.unrated and not case.retired for case in (known | changed).values()) < most
        due = sampling.next_due(totals[tallies.TRAFFIC]) if room else 0
        counts[tallies.NEXT_SAMPLE] = due - totals[tallies.NEXT_SAMPLE]
        await tallies.add(db, ref, counts)


async def place_runs(
    db: Db, ref: Ref, manifest: Manifest, runs: Sequence[Run], study: Callable[[str, int], bool]
) -> list[Case]:
    """Give each input its side of the split for good, so that what a model reads now never comes before the gate.

    `study` overrules a new input's lot. It is given the case's id, and how many before it are on the study side.
    """
    await lock_cases(db, ref)
    inputs: list[Coming] = []
    for run in runs:
        seq = await db.fetchval(f"select seq from runs where {OWN} and id = $3", *key(ref), run.id)
        asked = before_answer(run.input, run.output)
        asked = await intake.as_agent_takes(db, ref, manifest, asked, run.conversation, seq)
        answer = answer_of(None, [vars(call) for call in run.tool_calls or ()])
        inputs.append((asked, run.conversation, run.subject, answer))
    split, names = await split_for(db, ref, inputs), [case_id(coming[0]) for coming in inputs]
    before, sampled, studied = await by_id(db, ref, names), split.sampled, 0
    placed = dict(before)
    for name, coming in zip(names, inputs, strict=True):
        placed[name] = split.place(placed.get(name), *coming, study=study(name, studied), unrated=True)
        studied += not placed[name].held_out
    counts = await save(db, ref, placed.values(), before, split)
    counts[tallies.SAMPLED], counts[tallies.HELD_OUT_MARK] = split.sampled - sampled, 0  # none can be tried yet
    await tallies.add(db, ref, counts)
    return [placed[name] for name in names]


async def place_suspected(pool: Pool, ref: Ref, manifest: Manifest, version: int) -> None:
    async with transaction(pool) as db:
        await lock_cases(db, ref)
        runs = [Run.model_validate(body) for _, _, body in await suspicions.standing(db, ref, version)]
        placed = await place_runs(db, ref, manifest, runs, lambda _, studied: scanning.is_early(manifest, studied))
    await pool.executemany(
        f"update suspicions set case_id = $4 where {OWN} and run = $3",
        [(*key(ref), run.id, case.id) for run, case in zip(runs, placed, strict=True)],
    )


async def suspected(db: Db, ref: Ref, version: int) -> list[scanning.Suspected]:
    found = await suspicions.standing(db, ref, version)
    known = await by_id(db, ref, {name for _, name, _ in found if name})
    studied = [scanning.as_studied(known[name], each, run, version) for each, name, run in found if name in known]
    return list({case.id: case for case in studied if case}.values())


async def _draw(db: Db, ref: Ref, manifest: Manifest, most: int) -> list[Drawn]:
    """The runs with the lowest tickets. A run keeps its ticket, so the sample changes only as traffic does."""
    lowest = f"""
        select runs.id, runs.seq, runs.body from (
            select id, md5(id) as ticket from (
                select id from runs where {OWN} and answered order by seq desc limit $3
            ) newest order by ticket limit $4
        ) drawn, lateral (select * from runs where (workspace, agent, id) = ($1, $2, drawn.id) limit 1) runs
        order by ticket
    """
    query = f"select id, seq, body from {query_helpers.within(lowest, SAMPLE_BYTES)} lowest"
    rows = await db.fetch(query, *key(ref), max(sampling.WINDOW, most), most)
    drawn, size = [], 0
    for run, seq, body in rows:
        conversation, asked = body.get("conversation"), before_answer(body["input"], body["output"])
        asked = await intake.as_agent_takes(db, ref, manifest, asked, conversation, seq)
        calls = body.get("tool_calls", ())
        drawn.append(Drawn(run, asked, body["output"], body.get("key"), conversation, calls, body.get("subject")))
        if manifest.messages and (size := size + len(canonical(asked))) >= SAMPLE_BYTES:  # with the earlier turns
            break
    return drawn
