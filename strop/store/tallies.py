"""Running counts for each agent, so that nothing has to count a million rows."""

from collections import Counter
from collections.abc import Mapping

from strop.core.messages import Marks, Ref
from strop.store.database import OWN, Db, key

FEEDBACK = "feedback"
FAILURES = "failures"
TRAFFIC = "traffic"  # runs, and feedback that stands for a run which was not sent
CRASHES = "crashes"
CASES = "cases"
SAMPLED = "sampled"  # cases that began as unrated runs
NEXT_SAMPLE = "next sample"  # the traffic at which more may be drawn, or 0 if no more are wanted
NEXT_LOOK = "next look"  # the traffic at which triggers read the runs again, or 0 if none does
NEXT_SCAN = "next scan"  # the traffic at which scanning goes on, or 0 if it waits for a time or there is none
NO_OUTCOME = "outcomes given up"
HELD_OUT_MARK = "held-out mark"
CRITICAL_MARK = "critical mark"
SPOT_CHECKS = "spot checks"  # that have been answered


def on_version(name: str, version: int) -> str:
    return f"{name} on v{version}"


async def add(db: Db, ref: Ref, counts: Mapping[str, int]) -> None:
    """Call this last in a transaction, and once: it locks the rows until the commit."""
    names = sorted(name for name, count in counts.items() if count)
    if names:
        await db.execute(
            """
            insert into tallies select $1, $2, * from unnest($3::text[], $4::bigint[])
            on conflict (workspace, agent, name) do update set count = tallies.count + excluded.count
            """,
            *key(ref),
            names,
            [counts[name] for name in names],
        )


async def read(db: Db, ref: Ref) -> Counter[str]:
    rows = await db.fetch(f"select name, count from tallies where {OWN}", *key(ref))
    return Counter({row["name"]: row["count"] for row in rows})


def marks(counts: Counter[str]) -> Marks:
    return Marks(
        held_out=counts[HELD_OUT_MARK],
        critical=counts[CRITICAL_MARK],
        spot_checks=counts[SPOT_CHECKS],
        cases=counts[CASES],
    )
