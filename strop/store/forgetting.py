"""Finding and deleting a subject's own records. `copies` deals with what Strop has made of them.

Subjects have no index, which would slow intake. Bodies are sifted as text and then read here, since PostgreSQL's JSON
operators fail on a body that holds \\u0000.
"""

import asyncio
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from strop.core.agent.manifest import Manifest
from strop.core.feedback.cases import Case, case_id
from strop.core.feedback.conversations import before_answer
from strop.core.messages import Ref
from strop.core.safety.erasure import SENT, Theirs, filed_under
from strop.core.safety.mentions import Quotes, texts_in
from strop.core.values import Json
from strop.store import agents, cases, digest, intake
from strop.store.database import Db, key, lock_cases

OTHERS = 2_000  # how many other runs, feedback items and suite cases show what is common talk
_MINE = "workspace = $1 and agent = $2"
_NAMING = "exists (select from unnest($3::text[]) name where strpos(body::text, name) > 0)"
_ON_SPANS = ("user.id", "session.id", "gen_ai.conversation.id")


def spellings(names: Iterable[str]) -> list[str]:
    """As they may stand in JSON, where a sender's id may also be a number."""
    return list({json.dumps(name, ensure_ascii=escaped)[1:-1] for name in names for escaped in (True, False)})


async def _rows(db: Db, ref: Ref, table: str, where: str, *arguments: object) -> dict[str, Json]:
    rows = await db.fetch(f"select * from {table} where {_MINE} and {where}", *key(ref), *arguments)
    return {row["id"]: row for row in rows}


async def _naming(db: Db, ref: Ref, table: str, names: Iterable[str]) -> dict[str, Json]:
    return await _rows(db, ref, table, _NAMING, [f'"{name}"' for name in spellings(names)])


async def live_manifest(db: Db, ref: Ref) -> Manifest:
    return await agents.manifest_of(db, ref, (await agents.standing(db, ref)).live)


async def cases_of_run(db: Db, ref: Ref, manifest: Manifest, run: Json) -> list[str]:
    """The ids that a case made of it would have: by its own turn, and with the earlier ones."""
    asked = before_answer(run["body"].get("input"), run["body"].get("output"))
    whole = await intake.as_agent_takes(db, ref, manifest, asked, run["conversation"], run["seq"])
    return [] if asked is None else [case_id(asked), case_id(whole)]


async def find(db: Db, ref: Ref, subject: str) -> Theirs:
    homonym = await _own_conversation(db, ref, subject)
    runs, beside = await _runs(db, ref, subject, homonym)
    talks = {run["conversation"] for run in runs.values()} - {run["conversation"] for run in beside.values()}
    theirs = Theirs(subject, Quotes(subject), set(runs), conversations=(talks - {None}) | homonym)
    feedback = await _feedback(db, ref, theirs)
    query = f"select case_id from case_subjects where {_MINE} and subject = $3"
    drawn = {row[0] for row in await db.fetch(query, *key(ref), filed_under(subject))}
    if not (theirs or drawn):
        return theirs

    manifest = await live_manifest(db, ref)
    for run in runs.values():
        drawn.update(await cases_of_run(db, ref, manifest, run))
    for run in beside.values():  # a case of a shared conversation holds their turns too
        alone, whole = await cases_of_run(db, ref, manifest, run) or ("", "")
        theirs.cases.update({whole} - {alone})
    rated = {item["case_id"] for item in feedback.values() if item["case_id"]}
    others = await _others(db, ref, theirs, [item["run"] for item in feedback.values()], drawn | rated)
    known = await cases.by_id(db, ref, drawn | rated | theirs.cases)
    theirs.cases &= known.keys()
    await _sort_cases(db, ref, theirs, known.values(), drawn, others)

    own = [row["body"] for row in (*runs.values(), *feedback.values())] + [vars(known[name]) for name in theirs.cases]
    own += [item["grade"] for item in feedback.values() if item["grade"]]
    ids = [*runs, *feedback, *theirs.conversations]
    theirs.quotes = await asyncio.to_thread(Quotes, subject, [*_said(own), *ids], _said(others, "id", "conversation"))
    return theirs


def _said(bodies: Sequence[Json], *more: str) -> list[str]:
    return list(texts_in([body.get(name) for body in bodies for name in (*SENT, *more)]))


async def _own_conversation(db: Db, ref: Ref, subject: str) -> set[str]:
    """The conversation of that name, unless someone else had it: customer 42 is not conversation 42."""
    turns = await _rows(db, ref, "runs", "conversation = $3", subject)
    return {subject} if all(run["body"].get("subject", subject) == subject for run in turns.values()) else set()


async def _runs(db: Db, ref: Ref, subject: str, homonym: set[str]) -> tuple[dict[str, Json], dict[str, Json]]:
    """Theirs, with the nameless turns of their conversations; and other subjects' turns in those."""
    named = await _naming(db, ref, "runs", [subject])
    runs = {name: run for name, run in named.items() if run["body"].get("subject") == subject}
    if not (talks := homonym | {run["conversation"] for run in runs.values() if run["conversation"]}):
        return runs, {}
    turns = await _rows(db, ref, "runs", "conversation = any($3)", talks)
    runs |= {name: run for name, run in turns.items() if "subject" not in run["body"]}
    return runs, {name: run for name, run in turns.items() if name not in runs}


async def _feedback(db: Db, ref: Ref, theirs: Theirs) -> dict[str, Json]:
    named = await _naming(db, ref, "feedback", theirs.conversations | {theirs.subject})
    new = {name: item for name, item in named.items() if theirs.owns(item["body"])}
    new |= await _rows(db, ref, "feedback", "run = any($3)", theirs.runs) if theirs.runs else {}
    found: dict[str, Json] = {}
    while new:
        found |= new
        corrections = await _rows(db, ref, "feedback", "replaces = any($3)", list(new))
        new = {name: item for name, item in corrections.items() if name not in found}
    theirs.feedback = set(found)
    return found


async def _others(db: Db, ref: Ref, theirs: Theirs, rated_runs: Sequence[str], shaped: Collection[str]) -> list[Json]:
    latest = f"seq > 0 and id <> all($3) order by seq desc limit {OTHERS}"
    runs = await _rows(db, ref, "runs", latest, theirs.runs)
    runs |= await _rows(db, ref, "runs", "id = any($3)", set(rated_runs) - theirs.runs)
    feedback = await _rows(db, ref, "feedback", latest, theirs.feedback)
    suite = await _rows(db, ref, "cases", f"source = 'suite' and not retired and {latest}", shaped)
    # The suite's inputs are left out, since its owner may have copied theirs.
    answers = [{"expected": case["body"]["expected"]} for case in suite.values()]
    return [row["body"] for row in (*runs.values(), *feedback.values())] + answers


async def _sort_cases(
    db: Db, ref: Ref, theirs: Theirs, touched: Collection[Case], drawn: Collection[str], others: Sequence[Json]
) -> None:
    """A case stays if it is also the owner's or another subject's. `drawn` are those with the input of their runs."""
    rows = await db.fetch(
        f"select distinct case_id from feedback where {_MINE} and case_id = any($3) and not replaced and id <> all($4)",
        *key(ref),
        [case.id for case in touched],
        theirs.feedback,
    )
    rated_by_others, asked_by_others = {row[0] for row in rows}, {case_id(body.get("input")) for body in others}
    for case in touched:
        if case.id in theirs.cases:
            continue
        imported = case.source == "import" and not case.changed_by
        owners = case.source == "suite" or (imported and (case.id not in drawn or case.id in asked_by_others))
        if owners or case.id in rated_by_others:
            theirs.shaped.add(case.id)
        elif not (case.unrated and case.run not in theirs.runs and case.id in asked_by_others):
            theirs.cases.add(case.id)


async def cycle_is_running(db: Db, ref: Ref) -> bool:
    return bool(await db.fetchval(f"select count(*) from cycles where {_MINE} and state = 'running'", *key(ref)))


async def erase(db: Db, ref: Ref, theirs: Theirs) -> None:
    """Call it in a transaction. The tallies and the quality counts stay, and name nobody."""
    await lock_cases(db, ref)
    await delete_feedback(db, ref, theirs.feedback)
    await delete_runs(db, ref, theirs.runs)
    for table, column, names in (
        ("bets", "unit", {theirs.subject, *theirs.runs}),
        ("bets", "feedback", theirs.feedback),
        ("exposures", "unit", [theirs.subject]),
        ("sides", "name", [f"id {name}" for name in theirs.conversations]),
        ("cases", "id", theirs.cases),
        ("case_subjects", "case_id", theirs.cases),
        ("case_subjects", "subject", [filed_under(name) for name in theirs.conversations]),
    ):
        await db.execute(f"delete from {table} where {_MINE} and {column} = any($3)", *key(ref), names)
    await db.execute(f"update feedback set case_id = null where {_MINE} and case_id = any($3)", *key(ref), theirs.cases)
    manifest, before = await live_manifest(db, ref), await cases.by_id(db, ref, theirs.shaped)
    await cases.save(db, ref, [await _without(db, ref, manifest, case, theirs) for case in before.values()], before)


async def _without(db: Db, ref: Ref, manifest: Manifest, case: Case, theirs: Theirs) -> Case:
    new = await digest.rebuilt(db, ref, manifest, replace(case, struck=False, comment_by=None))
    return replace(
        new,
        struck=case.struck,
        retired=new.retired or case.struck,
        expected_by=None if new.expected_by == theirs.subject else new.expected_by,
    )


async def delete_runs(db: Db, ref: Ref, ids: Collection[str]) -> None:
    for table, column in (("outcomes", "run"), ("exposures", "run"), ("runs", "id")):
        await db.execute(f"delete from {table} where {_MINE} and {column} = any($3)", *key(ref), ids)


async def delete_feedback(db: Db, ref: Ref, ids: Collection[str]) -> None:
    await db.execute(
        f"""with gone as (delete from feedback where {_MINE} and id = any($3) returning run)
            update runs set spared = false where {_MINE} and spared and id = any(array(select run from gone))""",
        *key(ref),
        ids,
    )


async def traces(db: Db, workspace: str, subject: str, runs: Iterable[str]) -> list[str]:
    """Those whose spans are still held. The id of a run that came over OTLP begins with its trace's."""
    rows = await db.fetch(
        f"""select trace, trace = any($2) as of_a_run, body from spans
            where workspace = $1 and (trace = any($2) or {_NAMING})""",
        workspace,
        [run.partition("-")[0] for run in runs],
        spellings([subject]),
    )
    named = [(row, row["body"].get("attributes", {})) for row in rows]
    return list(
        {row["trace"] for row, on in named if row["of_a_run"] or subject in texts_in([*map(on.get, _ON_SPANS)])}
    )


async def erase_traces(db: Db, workspace: str, names: Sequence[str]) -> None:
    await db.execute("delete from spans where workspace = $1 and trace = any($2)", workspace, names)
