"""What the judge's scanning reads, how far it has come, and what the trigger is told of it."""

from dataclasses import dataclass, fields
from datetime import datetime

from strop.core.agent.manifest import Manifest
from strop.core.diagnose import scanning
from strop.core.diagnose.scanning import Fired, Found, Rounds
from strop.core.feedback.conversations import before_answer
from strop.core.feedback.items import PASS_MARK, Run
from strop.core.messages import Ref
from strop.core.trial.sampling import WINDOW
from strop.store import intake, suspicions
from strop.store.database import OWN, Db, key
from strop.store.suspicions import is_rated, ratings_of

DELIVERY = "scan"
ACCOUNT = "scan of "  # and the day
MOST_COUNTED = 1_000

_POOL = f"""(
    select id, seq, (select s from suspicions s where (run, workspace, agent) = (recent.id, $1, $2)) as known from (
        select *, max(created_at) over () as newest from (
            select id, seq, created_at from runs where {OWN} and answered order by seq desc limit {WINDOW}
        ) latest
    ) recent where created_at > newest - $4::interval order by {{}} offset 0
) pool"""
# A run that was rated for looking bad stays in the lottery, or the random part would look better than traffic does.
_IN_LOTTERY = f"not exists (select from {ratings_of('pool.id')} rating where counted_at is not null or not selected)"


@dataclass(frozen=True)
class StoredUnrated:
    db: Db
    ref: Ref
    manifest: Manifest

    async def used(self) -> tuple[int, int]:
        query = f"""select count(*), count(*) filter (where drawn) from suspicions
                    where {OWN} and read_at > now() - $3::interval"""
        [(read, drawn)] = await self.db.fetch(query, *key(self.ref), scanning.DAY)
        return read, drawn

    async def draw(self, most: int) -> list[str]:
        """The tickets are not those of the gate's sample, so that the two are independent."""
        pool = _POOL.format("md5('scan' || id)")
        query = f"select id, (known).read_at from {pool} where (known).drawn is not true and {_IN_LOTTERY} limit $3"
        rows = await self.db.fetch(query, *key(self.ref), most, scanning.POOL)
        read = [name for name, at in rows if at]
        await self.db.execute(f"update suspicions set drawn = true where {OWN} and run = any($3)", *key(self.ref), read)
        return [name for name, at in rows if not at]

    async def marked(self, most: int) -> list[str]:
        unread = "(known).suspected and (known).read_at is null"
        query = f"select id from {_POOL.format('seq desc')} where {unread} and not {is_rated('pool.id')} limit $3"
        return [name for (name,) in await self.db.fetch(query, *key(self.ref), most, scanning.POOL)]

    async def run(self, name: str) -> Run | None:
        query = f"select seq, version, body from runs where {OWN} and id = $3"
        if not await is_active(self.db, self.ref) or not (row := await self.db.fetchrow(query, *key(self.ref), name)):
            return None
        run = Run.model_validate(row["body"] | {"version": row["version"]})
        run.input = before_answer(run.input, run.output)
        if run.conversation:  # the judge needs the earlier turns, whether the agent is given them or not
            manifest = self.manifest.model_copy(update={"messages": True})
            run.input = await intake.as_agent_takes(
                self.db, self.ref, manifest, run.input, run.conversation, row["seq"]
            )
        return run

    async def note(self, name: str, score: float | None, reason: str, *, drawn: bool) -> None:
        await self.db.execute(
            f"""
            insert into suspicions as s
                (workspace, agent, run, seq, version, at, drawn, read_at, score, reason, found_at)
            select $1, $2, id, seq, version, created_at, $4, now(), $5::float8, $6,
                   case when $5 < {PASS_MARK} then clock_timestamp() end
            from runs where {OWN} and id = $3 for key share
            on conflict (run, workspace, agent) do update
            set drawn = $4, read_at = now(), score = $5, reason = $6,
                found_at = case when $5 is null or $5 < {PASS_MARK} then coalesce(s.found_at, excluded.found_at) end
            """,
            *key(self.ref),
            name,
            drawn,
            score,
            reason,
        )


async def is_active(db: Db, ref: Ref) -> bool:
    return bool(await db.fetchval(f"select not paused and archived_at is null from agents where {OWN}", *key(ref)))


async def is_idle(db: Db, ref: Ref) -> bool:
    """Whether even the newest run is older than the judge would look back."""
    query = f"select created_at > now() - $3::interval from runs where {OWN} and seq > 0 order by seq desc limit 1"
    return not await db.fetchval(query, *key(ref), scanning.POOL)


async def frees_at(db: Db, ref: Ref, runs_per_day: int) -> datetime | None:
    """When the judge may read again, if it has read all that 24 hours allow."""
    query = f"""select read_at + $3::interval from suspicions where {OWN} and read_at > now() - $3::interval
                order by read_at desc offset $4 - 1 limit 1"""
    at: datetime | None = await db.fetchval(query, *key(ref), scanning.DAY, runs_per_day)
    return at


async def rounds(db: Db, ref: Ref) -> Rounds:
    names = ", ".join(field.name for field in fields(Rounds))
    return Rounds(*await db.fetchrow(f"select {names} from scans where {OWN}", *key(ref)) or ())


async def begin(db: Db, ref: Ref, now: datetime) -> None:
    query = """insert into scans as s (workspace, agent, first_at, begun_at) values ($1, $2, $3, $3)
               on conflict (workspace, agent) do update set first_at = coalesce(s.first_at, $3), begun_at = $3"""
    await db.execute(query, *key(ref), now)


async def end(db: Db, ref: Ref, traffic: int) -> None:
    """`traffic` is what it was when the round began."""
    query = f"update scans set ended_at = begun_at, traffic = $3, trouble = null where {OWN}"
    await db.execute(query, *key(ref), traffic)


async def stop(db: Db, ref: Ref, trouble: str) -> None:
    await db.execute(f"update scans set trouble = $3 where {OWN}", *key(ref), trouble)


async def delete_replies(db: Db, ref: Ref) -> None:
    """They quote runs, and are needless once their readings are stored."""
    await db.execute(f"delete from model_replies where {OWN} and starts_with(account, $3)", *key(ref), ACCOUNT)


async def fired(db: Db, ref: Ref, version: int) -> Fired:
    query = f"select fired, fired_at from scans where {OWN} and version = $3"
    return Fired(*await db.fetchrow(query, *key(ref), version) or ())


async def note_fired(db: Db, ref: Ref, version: int, times: int) -> None:
    await db.execute(
        """insert into scans (workspace, agent, version, fired, fired_at) values ($1, $2, $3, $4, clock_timestamp())
           on conflict (workspace, agent) do update set version = $3, fired = $4, fired_at = excluded.fired_at""",
        *key(ref),
        version,
        times,
    )


async def found(db: Db, ref: Ref, version: int, since: datetime | None, most: int) -> Found:
    """Fresh ones are counted no further than `most`, or a thousand, and only among the newest."""
    fresh = f"""
        select from (
            select run from suspicions where {OWN} and version = $3
              and found_at > coalesce($4::timestamptz, '-infinity') order by found_at desc
            limit {most + suspicions.WINDOW:d}
        ) s where not {is_rated("s.run")} limit $5
    """
    drawn = f"""
        select at, score < {PASS_MARK} from (
            select * from suspicions where {OWN} and drawn order by at desc limit {scanning.RISE_RUNS}
        ) latest where version = $3 and score is not null
    """
    marked = f"""
        select created_at, coalesce(
            (select signs <> '{{}}' from suspicions where (run, workspace, agent) = (latest.id, $1, $2)), false
        ) from (
            select id, version, created_at from runs where {OWN} and seq > 0
            order by seq desc limit {scanning.RISE_RUNS}
        ) latest where version = $3
    """
    count = len(await db.fetch(fresh, *key(ref), version, since, max(most, MOST_COUNTED)))
    series = [[(at, flag) for at, flag in await db.fetch(query, *key(ref), version)] for query in (drawn, marked)]
    return Found(count, *series)
