"""Following problems as versions come and go: the log, the news of one that returns, and the check of a new version."""

from strop.core import announcements
from strop.core import messages as m
from strop.core.problems import checking
from strop.delivery import dispatch
from strop.store import agents, audit_log, deliveries, problems
from strop.store.database import Db, Pool, transaction

CHECK = "problem check"  # a delivery's kind and destination


async def catch_up(pool: Pool, ref: m.Ref) -> None:
    """For a survey, which must wait for nobody. Whoever holds the lock follows them, or leaves it to the next one."""
    if await problems.unfollowed(pool, ref):
        async with transaction(pool) as db:
            if await problems.try_lock(db, ref):
                await follow(db, ref)


async def follow(db: Db, ref: m.Ref) -> bool:
    """Call it with the problems' lock. Return whether a delivery has been added."""
    revision = (await agents.standing(db, ref)).revision
    known, releases = await problems.load(db, ref, with_cases=False), await problems.releases(db, ref)
    news, is_due = checking.news(known, releases), False
    told = await audit_log.written(db, ref, [(each.event, each.once) for each in news])
    for each in (each for each in news if (each.event, each.once) not in told):
        await audit_log.write(db, ref, each.once, each.event, each.text, version=each.version)
        if each.version:
            notice = announcements.of_return(ref, each.problem.id, each.problem.summary, each.version)
            is_due |= await dispatch.returned(db, notice, each.once, [releases.live, *releases.before(each.version)])
    live, snapshot = releases.live, releases.lineage[releases.live]
    is_edit = await dispatch.registered(db, ref, live) == live
    guarded = checking.fixed([each for each in known if not each.is_checked(snapshot)], releases, snapshot)
    is_wanted = (is_edit and guarded) or checking.untried(known, releases, snapshot)
    if is_wanted and (await agents.manifest_of(db, ref, live)).runnable:
        once = f"{live}.{max([live, *releases.reverted])}"
        is_due |= not await deliveries.add(db, ref, CHECK, once, CHECK, {"version": live})
    await problems.mark_followed(db, ref, revision)
    return is_due
