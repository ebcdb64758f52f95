"""An agent's problems, and the counts of their failures."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from datetime import datetime

from strop.core.feedback.items import PASS_MARK
from strop.core.messages import Ref
from strop.core.problems import problem as rules
from strop.core.problems.problem import Problem, Releases
from strop.store import agents
from strop.store.database import OWN, Db, Pool, key, transaction
from strop.store.query_helpers import rows_with
from strop.store.suspicions import is_rated


async def load(db: Db, ref: Ref, *, with_cases: bool = True) -> list[Problem]:
    """Merged ones too, oldest first."""
    cases = "cases" if with_cases else "'{}'::json"
    rows = await db.fetch(f"select body, {cases} from problems where {OWN} order by id", *key(ref))
    return [Problem.model_validate(body | {"cases": cases}) for body, cases in rows]


async def releases(db: Db, ref: Ref) -> Releases:
    now = await agents.standing(db, ref)
    rows = await db.fetch(
        f"""select version, snapshot, exists (select from reverts where {OWN} and version = v.version)
            from versions v where {OWN} order by version""",
        *key(ref),
    )
    lineage, reverted = ({row[0]: row[1] for row in rows if row[2] == side} for side in (False, True))
    waiting = await db.fetch(
        f"""select proposal ->> 'snapshot', cycle from cycles
            where {OWN} and state in ('waiting', 'handed_over') and (proposal ->> 'base')::int = $3 order by cycle""",
        *key(ref),
        now.live,
    )
    in_stages = now.live != now.stable and now.stage < len((await agents.manifest_of(db, ref, now.live)).stages)
    return Releases(lineage, in_stages, {row[0]: row[1] for row in waiting}, reverted)


async def lock(db: Db, ref: Ref) -> None:
    """One writer at a time, until the transaction ends. No publish or revert takes this lock."""
    await db.execute("select pg_advisory_xact_lock(hashtextextended($1, 0))", f"{ref.workflow_id}/problems")


async def try_lock(db: Db, ref: Ref) -> bool:
    query = "select pg_try_advisory_xact_lock(hashtextextended($1, 0))"
    return bool(await db.fetchval(query, f"{ref.workflow_id}/problems"))


@asynccontextmanager
async def changing(
    pool: Pool, ref: Ref, then: Callable[[Db], Awaitable[None]] | None = None
) -> AsyncIterator[tuple[Db, list[Problem]]]:
    """Change the list in place. It is saved in the transaction that comes with it, which `then` is the end of."""
    async with transaction(pool) as db:
        await lock(db, ref)
        problems = await load(db, ref)
        before = {problem.id: problem.model_dump(mode="json") for problem in problems}
        merged = sum(bool(problem.merged_into) for problem in problems)
        yield db, problems
        is_merge = sum(bool(problem.merged_into) for problem in problems) > merged
        for problem in problems:
            if (body := problem.model_dump(mode="json")) != (old := before.get(problem.id)):
                is_seen = not old or body["sightings"][-1:] != old["sightings"][-1:]
                is_seen = is_seen or not body["cases"].keys() <= (old or body)["cases"].keys()
                cases = body.pop("cases")
                await db.execute(
                    """insert into problems as p (workspace, agent, id, body, cases) values ($1, $2, $3, $4, $5)
                       on conflict (workspace, agent, id) do update set body = $4, cases = $5, followed = 0,
                           last_seen = case when $6 then now() else p.last_seen end""",
                    *key(ref),
                    problem.id,
                    body,
                    cases,
                    is_seen and not is_merge,
                )
        if then and problems:
            await then(db)


async def unfollowed(db: Db, ref: Ref) -> bool:
    """Whether a problem or the routing has changed since the statuses were last logged."""
    query = f"select exists (select from problems where {OWN} and followed < (select revision from agents where {OWN}))"
    return bool(await db.fetchval(query, *key(ref)))


async def mark_followed(db: Db, ref: Ref, revision: int) -> None:
    await db.execute(f"update problems set followed = $3 where {OWN} and followed < $3", *key(ref), revision)


_MEMBERS = """unnest($3::int[], $4::text[], $5::int[], $6::text[], $7::bool[])
    as member (problem, case_id, since, suspected_run, in_sandbox)"""
_AT_THE_TIME = "since > version, abs(since - version), problem"
_REPORTS = f"""(
    select * from {rows_with("feedback", "case_id", "member.case_id")} f where failure and not (replaced or ungraded)
)"""


async def recount(pool: Pool, ref: Ref) -> None:
    """A case in two problems counts for the one that it was in at the time. Days past their retention stay."""
    async with transaction(pool) as db:
        await lock(db, ref)
        rows = [
            (problem.id, name, member.version, member.suspected_run, member.in_sandbox)
            for problem in await load(db, ref)
            for name, member in problem.cases.items()
        ]
        if not rows:
            return
        members = [*key(ref), *zip(*rows, strict=True)]
        await db.execute(
            f"""delete from problem_days where {OWN} and day > coalesce((
                    select (now() - make_interval(secs => least(keep_runs, keep_feedback))) at time zone 'UTC'
                    from workspaces where workspace = $1
                ), '-infinity')""",
            *key(ref),
        )
        await db.execute(
            f"""
            insert into problem_days as d
            select $1, $2, problem, (at at time zone 'UTC')::date, version, count(*) filter (where kind <> 'drawn'),
                   count(*) filter (where kind = 'selected'), count(distinct run) filter (where kind = 'reported'),
                   count(*) filter (where kind = 'drawn')
            from (
                (
                    select distinct on (f.id) problem, coalesce(counted_at, created_at) as at, version, run,
                           case when selected and counted_at is null then 'selected' else 'reported' end as kind
                    from {_MEMBERS}, lateral {_REPORTS} f order by f.id, {_AT_THE_TIME}
                ) union all (
                    select distinct on (run) problem, at, version, run, 'drawn'
                    from suspicions join {_MEMBERS} using (case_id)
                    where {OWN} and drawn and score < {PASS_MARK} order by run, {_AT_THE_TIME}
                )
            ) failed group by 3, 4, 5
            on conflict (workspace, agent, problem, day, version) do update
            set (reported, selected, runs, drawn) = (greatest(d.reported, excluded.reported),
                greatest(d.selected, excluded.selected), greatest(d.runs, excluded.runs),
                greatest(d.drawn, excluded.drawn))
            """,
            *members,
        )
        await db.execute(
            f"""
            update problems set unreported = counts.unreported, suspected = counts.suspected from (
                select problem, count(*) filter (where silent and suspected_run is null) as unreported,
                       count(*) filter (
                           where silent and suspected_run is not null and not {is_rated("member.suspected_run")}
                       ) as suspected
                from {_MEMBERS}, lateral (
                    select not exists {_REPORTS} and (in_sandbox or not exists (
                        select from case_subjects where {OWN} and case_id = member.case_id and rated
                    )) as silent
                ) found group by 1
            ) counts where {OWN} and id = counts.problem
            """,
            *members,
        )


async def add_counts(db: Db, ref: Ref, source: int, target: int) -> None:
    """For a merge."""
    await db.execute(
        f"""with moved as (delete from problem_days where {OWN} and problem = $3 returning *)
            insert into problem_days as d select $1, $2, $4, day, version, reported, selected, runs, drawn from moved
            on conflict (workspace, agent, problem, day, version) do update
            set (reported, selected, runs, drawn) = (d.reported + excluded.reported, d.selected + excluded.selected,
                d.runs + excluded.runs, d.drawn + excluded.drawn)""",
        *key(ref),
        source,
        target,
    )
    await db.execute(
        f"""update problems set (unreported, suspected, first_seen, last_seen) = (
                select sum(unreported), sum(suspected), min(first_seen), max(last_seen)
                from problems where {OWN} and id in ($3, $4)
            ) where {OWN} and id = $4""",
        *key(ref),
        source,
        target,
    )


async def forget(pool: Pool, ref: Ref, cases: Collection[str]) -> None:
    """A problem that came from these cases alone loses its words and its counts. Its number is not given out again."""
    async with changing(pool, ref) as (db, problems):
        gone = [problem for problem in problems if rules.forget(problem, cases)]
        for problem in gone:
            problems[problems.index(problem)] = Problem(id=problem.id, summary="", severity="low")
        query = f"delete from problem_days where {OWN} and problem = any($3)"
        await db.execute(query, *key(ref), [problem.id for problem in gone])


async def expire(pool: Pool, workspace: str, before: datetime) -> None:
    """The words of problems that were last seen before then. A later diagnosis describes such a problem again."""
    rows = await pool.fetch(
        """select agent, array_agg(id) from problems
           where workspace = $1 and last_seen < $2 and body ->> 'summary' not in ('', $3) group by 1""",
        workspace,
        before,
        rules.EXPIRED,
    )
    for agent, expired in rows:
        async with changing(pool, Ref(workspace=workspace, agent=agent)) as (_, problems):
            for problem in problems:
                if problem.id in expired and problem.summary:
                    problem.summary, problem.where, problem.advice = rules.EXPIRED, None, None
