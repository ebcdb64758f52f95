"""An agent with a long life behind it, for `benchmarks.pages` and `benchmarks.scale`.

Its first cycle and its waiting proposal are real. The versions between them are copies of that first cycle, each with
files of its own, and its traffic is written by SQL as intake and the reading of feedback would have left it.
"""

import asyncio
import json
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import asyncpg
from temporalio.client import Client

from strop.core.agent.snapshot import snapshot_hash, tree
from strop.core.feedback.cases import Case
from strop.core.messages import Ref
from strop.core.problems.problem import MOST_EXAMPLES, Check, Ignored, Member, Problem, Sighting
from strop.store import database, problems
from strop.workers.embedded import control
from tests.helpers.agents import Agent, complaints, packed, router, topics

NAME = "router"
LIFE = timedelta(days=180)
REVERTED_EVERY = 25
FAILING_EVERY = 10
PROBLEMS = 200
CRASHING_EVERY = 50_000
MINE = f"workspace = 'default' and agent = '{NAME}'"


def seed(api, runs: int, versions: int) -> None:
    agent = Agent.register(api, router(name=NAME, publish={"auto": []}))
    agent.send(complaints("refund"))
    assert agent.improve()["state"] == "waiting"
    agent.ask("approve")
    agent.wait_for(live_version=2, busy=False)
    born = datetime.now(UTC) - LIFE
    asyncio.run(_add_versions(api.home, agent, versions, born))
    agent.wait_for(live_version=versions, busy=False)
    agent.send(complaints("loans"))
    assert agent.improve()["state"] == "waiting"
    api.introspect(NAME)
    asyncio.run(add_traffic(api.home, runs, versions, born))
    asyncio.run(_add_problems(api.home))
    assert agent.rest()["proposal"]


async def _add_versions(home, agent: Agent, versions: int, born: datetime) -> None:
    """The workflow is ended afterwards, so that a new one reads these records."""
    db = await asyncpg.connect(control.database_url(home))
    await db.execute("set session_replication_role = replica")  # versions refuse to be backdated otherwise
    await db.execute(f"update agents set created_at = $1 where {MINE}", born)
    for table, column in [("versions", "created_at"), ("routings", "at"), ("log", "at"), ("cycles", "started_at")]:
        await db.execute(f"update {table} set {column} = $1 where {MINE}", born)
    await db.execute(f"update cycles set updated_at = started_at where {MINE}")

    async def copy(table, which, **changes):
        new = f"json_populate_record({table}, $1)"
        query = f"insert into {table} select new.* from {table}, {new} new where {table}.agent = '{NAME}' and {which}"
        await db.execute(query, json.dumps(changes, default=str))

    proposal = json.loads(await db.fetchval(f"select proposal from cycles where {MINE} and cycle = 1"))
    report = json.loads(await db.fetchval(f"select report from reports where {MINE} and version = 2"))
    revision = await db.fetchval(f"select revision from agents where {MINE}")
    live, learned = 2, ["refund"]
    async with db.transaction():
        for version in range(3, versions + 1):
            cycle, at = version - 1, born + LIFE * (version - 1) / versions
            files = packed(agent.folder | topics(*learned, f"topic{version}"))
            snapshot = snapshot_hash(files)
            await db.execute("insert into files values ('default', $1, $2)", *_stored(files["topics.txt"]))
            await db.execute("insert into snapshots values ('default', $1, $2)", snapshot, json.dumps(tree(files)))
            same = {"version": version, "snapshot": snapshot, "cycle": cycle, "created_at": at, "at": at}
            told = report | {"from_version": live, "to_version": version, "cycle": cycle}
            made = proposal | {"cycle": cycle, "base": live, "snapshot": snapshot}
            await copy("reports", "reports.version = 2", report=told, **same)
            await copy("versions", "versions.version = 2", previous=live, **same)
            await copy("cycles", "cycles.cycle = 1", proposal=made, started_at=at, updated_at=at, **same)
            await copy("workings", "workings.scope = 'cycle 1'", scope=f"cycle {cycle}")
            await copy("scores", "scores.scope = 'cycle 1'", scope=f"cycle {cycle}")
            await copy("differences", "differences.cycle = 1", cycle=cycle)
            await copy("grounds", "grounds.cycle = 1", **same)
            await db.execute(
                f"""
                insert into log (workspace, agent, key, event, text, actor, version, cycle, at)
                select workspace, agent, key || '/' || $1::int, event, text, actor, version * 0 + $1, cycle * 0 + $2, $3
                from log where {MINE} and (cycle = 1 or version = 2) order by seq
                """,
                *(version, cycle, at),
            )
            routed = [version]
            if version % REVERTED_EVERY == 0 and version < versions:
                reverted = (version, at + LIFE / versions / 2)
                await db.execute(
                    f"insert into reverts values ('default', '{NAME}', $1, 'worse', 'strop', $2)", *reverted
                )
                await db.execute(
                    f"insert into lessons values ('default', '{NAME}', $1, $1, 'a topic was added in vain', $2)",
                    *(str(version), at),
                )
                routed.append(live)
            else:
                learned.append(f"topic{version}")
            for live in routed:
                revision += 1
                await copy("routings", "routings.revision = 1", revision=revision, live=live, stable=live, at=at)
        await db.execute(f"update agents set (live, stable, revision) = ($1, $1, $2) where {MINE}", live, revision)
    await db.close()
    temporal = await Client.connect(json.loads(home.address_file.read_text())["temporal_address"])
    await temporal.get_workflow_handle(agent.workflow_id).terminate()


async def _add_problems(home) -> None:
    """The failed study cases are dealt out by their age. A problem ends fixed, back again, ignored or still open.

    The scan has drawn one run in fifty. The counts by day are made by the code that a diagnosis calls.
    """
    ref = Ref(workspace="default", agent=NAME)
    async with await database.connect(control.database_url(home)) as pool:
        await pool.execute(
            f"""
            insert into suspicions (workspace, agent, run, seq, version, at, drawn, read_at, score, reason)
            select workspace, agent, id, seq, version, created_at, true, created_at, (seq % 350 <> 0)::int,
                   'The ticket went to the wrong queue.'
            from runs where {MINE} and seq % 50 = 0 on conflict do nothing
            """
        )
        failed = await pool.fetch(
            f"select id, failed_on from cases where {MINE} and failed_on is not null and not held_out order by seq"
        )
        rows = await pool.fetch(f"select version, snapshot, cycle from versions where {MINE} order by version")
        versions = {row["version"]: row for row in rows}
        async with problems.changing(pool, ref) as (_, known):
            for place in range(PROBLEMS):
                own = failed[len(failed) * place // PROBLEMS : len(failed) * (place + 1) // PROBLEMS]
                if own:
                    known.append(_problem(len(known) + 1, own, versions))
        await problems.recount(pool, ref)
        await pool.execute("analyze problems, problem_days, suspicions")


def _problem(number: int, own, versions) -> Problem:
    seen, examples = sorted({version for _, version in own}), [name for name, _ in own[-MOST_EXAMPLES:]]
    later = [versions[version] for version in versions if version > seen[-1]]
    checks = [
        Check(snapshot=row["snapshot"], cycle=row["cycle"], mends=mends, cases=examples[:3] * mends)
        for row, mends in zip(later, [[False], [True], [False, True], [True, False]][number % 4], strict=False)
    ]
    return Problem(
        id=number,
        summary=f"Tickets about being charged twice go to no queue, since the list lacks topic {number}",
        severity=("high", "medium", "low")[number % 3],
        where="topics.txt",
        advice="Send the ticket's subject line too, since it often names the topic." if number % 5 == 0 else None,
        examples=examples,
        cases={name: Member(version=version) for name, version in own},
        sightings=[Sighting(cycle=each, version=each, snapshot=versions[each]["snapshot"]) for each in seen],
        checks=checks,
        ignored=Ignored(by="the owner", reason="It is rare") if number % 20 == 0 else None,
    )


def _stored(file):
    return file.hash, file.content


async def add_traffic(home, runs: int, versions: int, born: datetime) -> None:
    """Each run has one item of feedback, and an input of its own, which makes it a case."""
    async with asyncpg.create_pool(control.database_url(home), min_size=2, max_size=2) as pool:
        known = await pool.fetchval(f"select max(seq) from cases where {MINE}")
        indexes = await pool.fetch(
            """
            select indexname, indexdef from pg_indexes
            where tablename in ('runs', 'feedback', 'cases') and indexname not like '%pkey'
            """
        )
        for name, _ in indexes:
            await pool.execute(f"drop index {name}")
        rows = f"""(
            select *, left(encode(sha256(convert_to('["' || input || '"]', 'UTF8')), 'hex'), 20) as case_id,
                   case when failure then 'unknown' else topic end as output
            from (
                select n, 'run-' || lpad(n::text, 8, '0') as run, topic, n % {FAILING_EVERY} = 0 as failure,
                       topic || ' question ' || n || ': my order has not come, and I was charged for it twice' as input,
                       1 + (n - 1)::bigint * {versions} / {runs} as version,
                       date_trunc('minute', '{born}'::timestamptz + interval '{LIFE.days} days' * n / {runs}) as at
                from generate_series(1, {runs}) n,
                     lateral (select ('{{billing,shipping,account,returns}}'::text[])[n / 7 % 4 + 1] as topic) chosen
            ) plain
        ) made"""
        plain_case = {name: value for name, value in asdict(Case("", "")).items() if name not in _CASE_OWN}
        statements = [
            f"""
            insert into feedback (workspace, agent, id, run, has_input, version, body, created_at, counted_at,
                                  digested, failure, case_id, key, author, claimed_by)
            select 'default', '{NAME}', 'on-' || run, run, false, version, json_strip_nulls(json_build_object(
                       'id', 'on-' || run, 'run', run, 'score', (not failure)::int, 'author', 'user-' || n % 5000,
                       'expected', case when failure then topic end, 'comment', case when failure then 'Wrong queue' end
                   )), at, at, true, failure, case_id, topic, 'user-' || n % 5000,
                   case when failure then version end
            from {rows}
            """,
            f"""
            insert into runs (workspace, agent, id, version, conversation, answered, body, created_at)
            select 'default', '{NAME}', run, version, 'talk-' || n / 4, n % {CRASHING_EVERY} <> 0,
                   json_strip_nulls(json_build_object(
                       'id', run, 'input', input, 'output', output, 'seconds', 0.4, 'tokens', 300, 'cost', 0.001,
                       'key', topic, 'subject', 'user-' || n % 5000, 'conversation', 'talk-' || n / 4,
                       'steps', json_build_array(json_build_object('name', 'choose', 'queue', output)),
                       'error', case when n % {CRASHING_EVERY} = 0 then 'TimeoutError' end
                   )), at
            from {rows}
            """,
            f"""
            insert into cases (workspace, agent, id, seq, held_out, source, complaint, critical, retired, has_expected,
                               failed_on, body)
            select 'default', '{NAME}', id, seq, held_out, 'feedback', complaint, false, false, true, failed_on,
                   ('{json.dumps(plain_case)[:-1]}, ' || substr(row_to_json(own)::text, 2))::json
            from (
                select case_id as id, input, n % 4 = 0 as held_out, {known} + n as seq, failure as complaint,
                       topic as expected, not failure as confirmed, topic as key, output, run,
                       case when failure then version end as failed_on
                from {rows} order by id
            ) own
            """,
        ]
        await asyncio.gather(*map(pool.execute, statements))
        await asyncio.gather(*(pool.execute(definition) for _, definition in indexes))
        await pool.execute(_ROLLUPS.format(born=born))
        await asyncio.gather(*(pool.execute(f"vacuum analyze {table}") for table in ("runs", "feedback", "cases")))
        await pool.execute("analyze quality, versions, cycles, workings, scores, log; checkpoint")


async def run_sql(home, statement: str) -> None:
    db = await asyncpg.connect(control.database_url(home))
    await db.execute(statement)
    await db.close()


def long_conversation(turns: int = 120) -> list[dict]:
    """Unrated runs of one turn each, with a long tool result."""
    call = {"name": "look_up", "arguments": {"order": 7}, "result": [{"item": n, "state": "lost"} for n in range(100)]}
    own = {"conversation": "long", "output": "It was lost. " * 30, "tool_calls": [call]}
    return [{"id": f"turn-{n}", "input": f"And parcel {n}?", **own} for n in range(turns)]


# One run in ten, and each has been rated.
SUSPECT_MANY = f"""
    insert into suspicions (workspace, agent, run, seq, version, at, signs)
    select workspace, agent, id, seq, version, created_at, '{{objects}}' from runs where {MINE} and seq % 10 = 0
    on conflict (run, workspace, agent) do update set signs = excluded.signs;
    analyze suspicions
"""
SUSPECT_NONE = f"update suspicions set signs = '{{}}', score = 1 where {MINE} and suspected"
UNSETTLE = f"""
    update cycles set proposal = jsonb_set(proposal::jsonb, '{{judgement,verdict}}', '"unsure"')::json
    where {MINE} and state = 'waiting'
"""

_CASE_OWN = {
    "id",
    "input",
    "held_out",
    "seq",
    "complaint",
    "expected",
    "confirmed",
    "key",
    "output",
    "run",
    "failed_on",
}

_ROLLUPS = f"""
    create temporary table rated as
    select counted_at, version, failure, count(*) from feedback where {MINE} and id like 'on-run-%' group by 1, 2, 3;

    insert into quality
    select 'default', '{NAME}', grain, at, version, case when failure then 'failures' else 'good' end, sum(count)
    from rated, slots(counted_at, '{{born}}') group by 3, 4, 5, 6
    on conflict (workspace, agent, grain, at, version, name) do update set count = quality.count + excluded.count;

    insert into tallies select 'default', '{NAME}', name, sum(count)
    from rated, unnest(array['feedback', 'cases', 'traffic', 'traffic on v' || version]
                       || case when failure then array['failures', 'failures on v' || version] end) name
    group by name
    on conflict (workspace, agent, name) do update set count = tallies.count + excluded.count;

    insert into model_calls (workspace, agent, account, model, tokens, cost, held, held_until, at)
    select workspace, agent, 'cycle ' || cycle, 'small-model', 2000, 0.004, 0, now(), started_at
    from cycles, generate_series(1, 200) where {MINE};
    update model_calls set held_until = null where {MINE};
"""
