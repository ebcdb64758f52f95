"""What PostgreSQL and the workflow say of one agent, as plain values for the checks."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Version:
    version: int
    snapshot: str
    previous: int | None
    at: float
    cycle: int | None = None
    reverted: bool = False
    # Of a cycle's proposal:
    verdict: str | None = None  # as the gate stored it, not as the workflow passed it on
    scores: int = 0  # in the trial of this snapshot against the previous version's
    ready_at: float | None = None  # its first verdict


@dataclass
class Records:
    state: dict | None  # the workflow's answer to the query, or None if it gave none
    feedback: list[str]  # each row's comment
    runs: list[str]
    failures: int
    tallies: dict[str, int]
    versions: list[Version]
    routings: list[dict]  # oldest first
    head: dict  # the agent's own row
    log: list[tuple[str, int]]  # each publish and revert, with its version
    cycles: dict[int, str]  # each one's state
    waiting: dict[str, int] = field(default_factory=dict)  # how much is in each queue


_MINE = "workspace = 'default' and agent = $1"
_VERSIONS = f"""
    select v.version, v.snapshot, v.previous, extract(epoch from v.created_at)::float as at, v.cycle,
        exists (select from reverts where {_MINE} and version = v.version) as reverted,
        (select body ->> 'verdict' from workings where {_MINE} and scope = 'cycle ' || v.cycle and name = 'Evidence')
            as verdict,
        (select count(*) from scores where {_MINE} and snapshot = v.snapshot and scope = 'trial of ' || v.snapshot
            || ' against ' || (select snapshot from versions where {_MINE} and version = v.previous)) as scores,
        (select extract(epoch from min(at))::float from log where {_MINE} and event = 'verdict' and cycle = v.cycle)
            as ready_at
    from versions v where {_MINE} order by version
"""
_WAITING = f"""
    select (select count(*) from feedback where {_MINE} and not digested) as "unread feedback",
           (select count(*) from outbox where {_MINE}) as "unsent wakes",
           (select count(*) from errands where {_MINE} and state = 'pending') as "undone errands"
"""


async def read(db, agent, state):
    async def rows(query):
        return await db.fetch(query.replace("MINE", _MINE), agent)

    async with db.transaction(isolation="repeatable_read", readonly=True):
        return Records(
            state=state,
            feedback=[
                name for (name,) in await rows("select body ->> 'comment' from feedback where MINE and not crash")
            ],
            runs=[name for (name,) in await rows("select id from runs where MINE")],
            failures=len(await rows("select from feedback where MINE and failure and not replaced")),
            tallies=dict(await rows("select name, count from tallies where MINE")),
            versions=[Version(**row) for row in await rows(_VERSIONS)],
            routings=[
                *map(dict, await rows("select revision, live, stable, share from routings where MINE order by 1"))
            ],
            head=dict((await rows("select revision, live, stable from agents where MINE"))[0]),
            log=[
                *map(
                    tuple,
                    await rows("select event, version from log where MINE and event in ('published', 'reverted')"),
                )
            ],
            cycles=dict(await rows("select cycle, state from cycles where MINE")),
            waiting=dict((await rows(_WAITING))[0]),
        )
