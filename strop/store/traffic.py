"""An agent's recent runs, and whose its cases are. Both are read from the rows, when a trial needs them."""

import asyncio
from collections.abc import Sequence

from strop.core.feedback.cases import Case
from strop.core.feedback.conversations import opening
from strop.core.messages import Ref
from strop.core.trial import weighting
from strop.core.trial.weighting import Origin, Outcome, Served, Weighting
from strop.core.values import filed_under
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import rows_with

COMPARED_BYTES = 32 * 2**20

_RUN = "(select * from runs where (workspace, agent, id) = ($1, $2, {}) limit 1)"
# Runs and feedback are cut at one time, or what outlasts the other would count for too much. For the same reason a run
# is left out once it is past its retention, and stays only for the feedback about it.
_SERVED = f"""
    with ran as (
        select id, created_at from runs where {OWN} and seq > 0 order by seq desc limit $3
    ), said as (
        select id, run, created_at, crash, case_id, failure and not ungraded and not replaced as failed,
               (failure or counted_at is not null) and not ungraded and not replaced as rates
        from feedback where {OWN} and seq > 0 and not selected order by seq desc limit $3
    ), since as (
        select greatest(
            (select min(created_at) from ran having count(*) = $3),
            (select min(created_at) from said having count(*) = $3),
            (select now() - make_interval(secs => keep_runs) from workspaces
             where workspace = $1 and exists (select from ran)),
            (select now() - make_interval(secs => keep_feedback) from workspaces where workspace = $1),
            '-infinity'
        ) as at
    ), served as (
        select id, coalesce(min(created_at) filter (where sent), min(created_at)) as at, bool_or(sent) as sent,
               case when bool_or(crash) then 'crashed' when bool_or(failed) then 'failed' else 'other' end as outcome,
               min(case_id) as case_id
        from (
            select id, created_at, true as sent, false as crash, false as failed, null as case_id from ran
            union all
            select coalesce(run, chr(1) || id), created_at, false, crash, failed, case_id from said where rates or crash
        ) every group by id
    )
    select id, at, outcome, case_id from served
    where at >= (select at from since) and (sent or not exists {_RUN.format("served.id")}) order by at desc, id
"""


def _fields(body: str) -> str:
    """PostgreSQL's JSON functions fail on a body that holds \\u0000."""
    text = rf"replace({body}::text, '\u0000', '\ufffd')::json"
    return f"json_to_record({text}) as fields (input json, subject text, conversation text, error text)"


async def served(db: Db, ref: Ref) -> Sequence[Served]:
    return weighting.recent([Served(*row) for row in await db.fetch(_SERVED, *key(ref), weighting.WINDOW)])


async def strata(db: Db, ref: Ref, unseen: Sequence[Case], studied: Sequence[Case]) -> Weighting:
    runs = await served(db, ref) if unseen else []
    compared, origins = await _compared(db, ref, runs)
    origins |= await _origins(db, ref, unseen)
    if any(origins[case.id].conversation for case in unseen if not case.held_out):
        origins |= await _origins(db, ref, studied)
    return await asyncio.to_thread(Weighting.of, unseen, studied, runs, compared, origins, by_side=True)


async def _compared(db: Db, ref: Ref, runs: Sequence[Served]) -> tuple[list[tuple[Outcome, Case]], dict[str, Origin]]:
    """A random part of the runs, each with its input. Feedback that stands for a run has that of its case."""
    rows = await db.fetch(
        f"""
        select place, fields.input, fields.subject, fields.conversation from (
            select *, sum(octet_length(body::text)) over (order by ticket rows unbounded preceding) as size from (
                select place, ticket, coalesce(
                    (select body from {_RUN.format("drawn.id")} run),
                    (select body from cases where (workspace, agent, id) = ($1, $2, drawn.case_id))
                ) as body
                from (
                    select *, md5(id) as ticket
                    from unnest($3::text[], $4::text[]) with ordinality as named (id, case_id, place)
                    order by ticket limit {weighting.MOST_COMPARED}
                ) drawn order by ticket offset 0
            ) found
        ) sized, {_fields("body")} where size <= {COMPARED_BYTES} and body is not null
        """,
        *key(ref),
        [run.id for run in runs],
        [run.case for run in runs],
    )
    compared, origins = [], {}
    for place, asked, subject, conversation in rows:
        name = f"run {place}"
        compared.append((runs[place - 1].outcome, Case(name, asked)))
        origins[name] = Origin(filed_under(subject), filed_under(conversation or opening(asked)))
    return compared, origins


async def _origins(db: Db, ref: Ref, unseen: Sequence[Case]) -> dict[str, Origin]:
    """From each case's latest run, or else from its feedback, or from what those left when they expired."""
    about = rows_with("feedback", "case_id", "named.id")
    rows = await db.fetch(
        f"""
        select named.id, ran.subject, coalesce(ran.conversation, said.conversation), gone.subject, gone.conversation,
               coalesce(ran.error <> '' and not exists (
                   select from {about} f where failure and not replaced and not crash and run is distinct from named.run
               ), false)
        from unnest($3::text[], $4::text[]) as named (id, run)
        left join lateral (select fields.* from {_RUN.format("named.run")} run, {_fields("body")}) ran on true
        left join lateral (
            select fields.conversation from (select body from {about} f limit 1) f, {_fields("body")}
        ) said on true
        left join lateral (
            select max(subject) as subject, max(conversation) as conversation from case_subjects
            where (workspace, agent, case_id) = ($1, $2, named.id)
        ) gone on true
        """,
        *key(ref),
        [case.id for case in unseen],
        [case.run for case in unseen],
    )
    inputs = {case.id: case.input for case in unseen}
    return {
        name: Origin(
            filed_under(subject) or old_subject or "",
            filed_under(talk) or old_talk or filed_under(opening(inputs[name])),
            crashed,
        )
        for name, subject, talk, old_subject, old_talk, crashed in rows
    }
