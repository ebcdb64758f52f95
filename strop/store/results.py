"""Results that came with no score. Each stands as a failure, so that it counts for the trigger, until it is graded."""

from strop.core.feedback.cases import Case
from strop.core.messages import Ref
from strop.core.values import Json, digest
from strop.store.database import Db, key

MOST_STUDIED = 200
_CLAIMED = "workspace = $1 and agent = $2 and failure and not replaced and claimed_by = $3"


async def take_ungraded(db: Db, ref: Ref, cycle: int, most: int) -> list[tuple[str, Json]]:
    """The oldest that this cycle claimed, each with its run's fields. The others go back, to start the next cycle."""
    rows = await db.fetch(
        f"""
        select id, body, (select body from runs r where (r.workspace, r.agent, r.id) = ($1, $2, feedback.run)) as ran
        from feedback where {_CLAIMED} and ungraded order by seq limit $4
        """,
        *key(ref),
        cycle,
        most,
    )
    await db.execute(
        f"update feedback set claimed_by = null where {_CLAIMED} and ungraded and id <> all($4)",
        *key(ref),
        cycle,
        [row["id"] for row in rows],
    )
    return [(row["id"], (row["ran"] or {}) | row["body"]) for row in rows]


async def set_grade(db: Db, ref: Ref, item: str, grade: dict[str, Json]) -> None:
    """The digest then reads the item again, as if it had come with these fields."""
    await db.execute(
        """
        update feedback set grade = $4, ungraded = false, failure = false, digested = false
        where (workspace, agent, id) = ($1, $2, $3) and ungraded
        """,
        *key(ref),
        item,
        grade,
    )


async def tally(db: Db, ref: Ref, cycle: int) -> tuple[int, int]:
    """Of what this cycle claimed: the results that were graded good, and the failures."""
    row = await db.fetchrow(
        f"""
        select count(*), (select count(*) from feedback where {_CLAIMED} and not ungraded) from feedback
        where workspace = $1 and agent = $2 and claimed_by = $3 and grade is not null and not failure and not replaced
        """,
        *key(ref),
        cycle,
    )
    assert row
    return row[0], row[1]


async def without_input(db: Db, ref: Ref, cycle: int, live: int) -> list[Case]:
    """The cycle's failures that made no case. They can be studied like one, though never run."""
    rows = await db.fetch(
        f"""
        select id, body, grade from feedback where {_CLAIMED} and not ungraded and case_id is null
        order by seq desc limit {MOST_STUDIED}
        """,
        *key(ref),
        cycle,
    )
    items = {row["id"]: row["body"] | (row["grade"] or {}) for row in reversed(rows)}
    return [
        Case(
            digest("result", name),
            None,
            complaint=True,
            failed_on=live,
            comment_by=item.get("author"),
            **{field: item.get(field) for field in ("output", "expected", "comment", "key")},
        )
        for name, item in items.items()
        if item.get("output") is not None or item.get("comment")
    ]
