"""The work on new feedback does not grow with an agent's past, whatever PostgreSQL's statistics say of that past."""

from datetime import UTC, datetime

import pytest

from strop import feedback_processing
from strop.activities import survey
from strop.core.feedback.cases import case_id
from strop.core.feedback.items import Feedback, Run
from strop.core.messages import Ref
from strop.server import workflow_client
from strop.store import (
    agents,
    cases,
    database,
    intake,
    introspection,
    line_history,
    pending_feedback,
    scans,
    snapshots,
    suspicions,
    trigger_state,
)
from tests.helpers.agents import complaints, packed, router

PAST = 2_000
TABLES = ("runs", "feedback", "cases", "exposures")


class OneTransaction:
    """Stands for a pool, so that the statistics of one transaction hold all that was read."""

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
async def pool(new_database):
    """A database whose statistics change only when the test says so."""
    async with await database.connect(new_database()) as connected:
        for table in TABLES:
            await connected.execute(f"alter table {table} set (autovacuum_enabled = false)")
        yield connected


async def new_agent(pool, name):
    ref = Ref(workspace="default", agent=name)
    snapshot = await snapshots.save(pool, "default", packed(router(name=name, trigger={"within": "1h"})))
    await agents.route(pool, ref, live=1, stable=1, revision=1)
    await pool.execute("insert into reports values ('default', $1, 1, $2, '{}')", name, snapshot)
    await pool.execute("insert into versions values ('default', $1, 1, $2, null, null, false, '', 0)", name, snapshot)
    return ref, await agents.manifest_of(pool, ref, 1)


async def live_through(db, ref, manifest, count):
    await intake.add_runs(db, ref, [Run(id=n, input=f"billing {n}?", output="billing") for n in range(count)], 1)
    await intake.add_feedback(db, ref, [Feedback(id=n, run=n, score=n % 2) for n in range(count)], 1)
    assert await feedback_processing.process(db, ref, manifest, seconds=0) == (count < feedback_processing.BATCH)
    assert await feedback_processing.process(db, ref, manifest)
    await db.execute(
        "insert into exposures (workspace, agent, run, rollout, revision, share, on_new, unit, crashed, readings)"
        " select 'default', $1, n, 2, 2, 10, true, n, false, '{}' from generate_series(0, $2 - 1) n",
        *(ref.agent, count),
    )


async def rows_read(db):
    return await db.fetchval(
        "select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables where relname = any($1)", TABLES
    )


@pytest.mark.parametrize(
    ("others", "analysed"),
    [(0, "never"), (2, "before"), (300, "before"), (0, "meanwhile"), (60, "meanwhile")],
)
async def test_new_feedback_is_dealt_with_without_reading_the_past(pool, others, analysed):
    """An analysis sees another agent's rows at most: this one's come later, or are not yet committed."""
    await live_through(pool, *await new_agent(pool, "other"), others)
    if analysed == "before":
        await pool.execute("analyze")
    ref, manifest = await new_agent(pool, "old")
    async with database.transaction(pool) as connection:
        db = OneTransaction(connection)
        start = await rows_read(db)
        await live_through(db, ref, manifest, PAST)
        assert await rows_read(db) - start < 10 * PAST
        await db.execute("update feedback set created_at = now() - interval '1 day' where agent = 'old'")
        news = [Feedback(id="complaint", run=1_999, score=0), Feedback(id="correction", replaces=8, score=1)]
        await intake.add_feedback(db, ref, news, 1)
        if analysed == "meanwhile":
            await pool.execute("analyze")
        work = {
            "a survey": lambda: survey.survey(db, ref),
            "scores": lambda: trigger_state.scores(db, ref, 1, 1, 10),
            "steps": lambda: intake.steps_of(db, ref, ["7", "8"]),
            "latest runs": lambda: trigger_state.runs(db, ref, 10),
            "runs to study": lambda: introspection.latest_runs(db, ref, 10),
            "study cases": lambda: cases.study(db, ref, 10),
            "unseen cases": lambda: cases.unseen(db, ref, after=PAST, with_expected=False, limit=10),
            "sampled cases": lambda: cases.sampled(db, ref),
            "critical cases": lambda: cases.critical(db, ref),
            "a case's witnesses": lambda: line_history.said_of(db, ref, case_id("billing 7?"), datetime.now(UTC)),
            "graded results": lambda: pending_feedback.tally_grades(db, ref, 1),
        }
        read = {}
        for name, do in work.items():
            before = await rows_read(db)
            await do()
            read[name] = await rows_read(db) - before
    assert await pool.fetchval("select count(*) from feedback where not digested") == 0
    assert await pool.fetchval("select feedback from bets") == "complaint"
    assert {name: count for name, count in read.items() if count > PAST / 4} == {}


async def test_suspected_runs_that_have_all_been_rated_are_not_all_read_again(pool, monkeypatch):
    monkeypatch.setattr(suspicions, "WINDOW", 20)
    monkeypatch.setattr(scans.scanning, "RISE_RUNS", 20)
    ref, _ = await new_agent(pool, "rated")
    await intake.add_runs(pool, ref, [Run(id=n, input=n, output="I don't know") for n in range(500)], 1)
    await intake.add_feedback(pool, ref, [Feedback(id=n, run=n, score=0) for n in range(500)], 1)
    await intake.add_runs(pool, ref, [Run(id="unrated", input="?", output="I don't know")], 1)
    async with database.transaction(pool) as db:
        before = await rows_read(db)
        assert (await scans.found(db, ref, 1, None, 5)).fresh == 1
        assert len(await suspicions.standing(db, ref, 1)) == 1
        assert await rows_read(db) - before < 100


async def test_the_records_give_a_resting_agents_status_as_its_workflow_does(register, stack):
    resting, waiting = register(trigger={"failures": 20}), register()
    resting.send(complaints("refund", 3))
    waiting.send([{"run": "not yet sent", "score": 0}])
    asked = resting.rest()
    waiting.rest()
    async with await database.connect(stack.database_url) as pool:
        known = await workflow_client.from_records(pool, "default")
    assert known[resting.name].model_dump(mode="json") == asked | {"last_outcome": None}
    assert "3 of 20 failures" in asked["detail"] and waiting.name not in known
