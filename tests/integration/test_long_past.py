"""The work on new feedback does not grow with an agent's past, although PostgreSQL has no statistics on that past."""

from datetime import UTC, datetime

import pytest

from strop.core.agent.manifest import parse_manifest
from strop.core.feedback.cases import case_id
from strop.core.feedback.items import Feedback, Run
from strop.core.messages import Ref
from strop.server import statuses
from strop.steps import survey
from strop.store import cases, database, digest, evidence, intake, introspection, origins, results
from tests.agents import complaints

PAST = 2_000
TABLES = ("runs", "feedback", "cases", "exposures")


class OneTransaction:
    """Stands for a pool, so that the statistics of one transaction hold all that was read, and nothing is kept."""

    def __init__(self, connection):
        self._connection = connection

    def __getattr__(self, name):
        return getattr(self._connection, name)

    def acquire(self):
        return self

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass


@pytest.fixture
async def pool(stack):
    async with await database.connect(stack.database_url) as connected:
        yield connected


async def rows_read(db):
    return await db.fetchval(
        "select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables where relname = any($1)", TABLES
    )


async def test_new_feedback_is_dealt_with_without_reading_the_past(register, pool):
    agent = register(trigger={"within": "1h"})
    agent.rest()
    ref, manifest = Ref(workspace="default", agent=agent.name), parse_manifest(agent.folder["strop.toml"].encode())
    async with pool.acquire() as connection:
        db = OneTransaction(connection)
        undone = connection.transaction()
        await undone.start()
        try:
            start = await rows_read(db)
            await intake.add_runs(db, ref, [Run(id=n, input=f"billing {n}?", output="billing") for n in range(PAST)], 1)
            await intake.add_feedback(db, ref, [Feedback(id=n, run=n, score=n % 2) for n in range(PAST)], 1)
            assert not await digest.digest(db, ref, manifest, seconds=0)
            assert await digest.digest(db, ref, manifest)
            assert await rows_read(db) - start < 10 * PAST
            await db.execute("update feedback set created_at = now() - interval '1 day' where agent = $1", agent.name)
            await db.execute(
                "insert into exposures (workspace, agent, run, rollout, revision, share, on_new, unit, crashed,"
                " readings) select 'default', $1, n, 2, 2, 10, true, n, false, '{}' from generate_series(1, $2) n",
                *(agent.name, PAST),
            )
            news = [Feedback(id="complaint", run=1_999, score=0), Feedback(id="correction", replaces=8, score=1)]
            await intake.add_feedback(db, ref, news, 1)
            work = {
                "a survey": lambda: survey.survey(db, ref),
                "scores": lambda: evidence.scores(db, ref, 1, 1, 10),
                "steps": lambda: intake.steps_of(db, ref, ["7", "8"]),
                "latest runs": lambda: evidence.runs(db, ref, 10),
                "runs to study": lambda: introspection.latest_runs(db, ref, 10),
                "study cases": lambda: cases.study(db, ref, 10),
                "unseen cases": lambda: cases.unseen(db, ref, after=PAST, with_expected=False, limit=10),
                "sampled cases": lambda: cases.sampled(db, ref),
                "critical cases": lambda: cases.critical(db, ref),
                "a case's witnesses": lambda: origins.said_of(db, ref, case_id("billing 7?"), datetime.now(UTC)),
                "graded results": lambda: results.tally(db, ref, 1),
            }
            read = {}
            for name, do in work.items():
                before = await rows_read(db)
                await do()
                read[name] = await rows_read(db) - before
            assert await db.fetchval("select count(*) from feedback where agent = $1 and not digested", agent.name) == 0
            assert await db.fetchval("select feedback from bets where agent = $1", agent.name) == "complaint"
        finally:
            await undone.rollback()
    assert {name: count for name, count in read.items() if count > PAST / 4} == {}


async def test_the_records_give_a_resting_agents_status_as_its_workflow_does(register, pool):
    resting, waiting = register(trigger={"failures": 20}), register()
    resting.send(complaints("refund", 3))
    waiting.send([{"run": "not yet sent", "score": 0}])
    asked = resting.rest()
    waiting.rest()
    known = await statuses.from_records(pool, "default")
    assert known[resting.name].model_dump(mode="json") == asked | {"last_outcome": None}
    assert "3 of 20 failures" in asked["detail"] and waiting.name not in known
