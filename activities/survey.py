"""The survey that follows every wake: it reads what has come in, and tells the agent's workflow what it means.

It needs the lock on the agent's cases, which an import may hold for long. So traffic moves first, and this catches up.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

import asyncpg

from strop import feedback_processing
from strop.activities import scanning
from strop.activities.ports import stored_ports
from strop.core import lifecycle, rollout, triggers
from strop.core import messages as m
from strop.core.agent.manifest import Manifest
from strop.core.agent.manifest_schema import Outcomes, Trigger
from strop.core.feedback import delayed_outcomes
from strop.core.values import clip, counted
from strop.delivery import command_target, problem_news
from strop.engine import lessons
from strop.importing import suite_of
from strop.store import (
    agents,
    cases,
    cycles,
    deliveries,
    exposures,
    intake,
    introspection,
    outcome_checks,
    pending_feedback,
    tallies,
    trigger_state,
)
from strop.store.database import UNREACHABLE, Db, Pool, lock_cases, transaction

CHECKING_SECONDS = 1  # checks that are left over are still due, and so bring the next survey

# The workflow answers no request during a survey, so a backlog is read over several, and no step is waited for long.
READING_SECONDS = 3
URGENT_SECONDS = 1
LOCK_SECONDS = 1
STEP_SECONDS = 10
RETRY = timedelta(seconds=10)
_NOTHING = triggers.Reading(None, "")

Result = TypeVar("Result")

log = logging.getLogger("strop")
_overrunning: set[asyncio.Future[Any]] = set()


async def catch_up(pool: Pool, ref: m.Ref, wait: float | None = None) -> bool:
    """Returns true, or raises if it is locked out for `wait` seconds."""
    if not (due := await agents.suite_due(pool, ref)):
        return True
    reverts = await agents.unsettled_reverts(pool, ref)
    for revert in reverts:
        if revert.fault:
            await lessons.from_revert(stored_ports(pool, ref), revert)
    async with transaction(pool, wait=wait) as db:
        await lock_cases(db, ref)
        files = await agents.files_of(db, ref, (await agents.standing(db, ref)).live)
        await cases.replace_suite(db, ref, await asyncio.to_thread(suite_of, files))
        for revert in reverts:
            await trigger_state.claim_failures(db, ref, 0, version=revert.version)
        await agents.caught_up(db, ref, due, [revert.version for revert in reverts])
    return True


async def check_outcomes(pool: Pool, ref: m.Ref, terms: Outcomes | None, live: int) -> triggers.Reading:
    """Each truth that is due becomes feedback on its run."""
    if not terms:  # any that an earlier version opened can wait, and must not make each run wake the workflow
        await outcome_checks.set_timer(pool, ref)
        return _NOTHING
    end = time.monotonic() + CHECKING_SECONDS
    while time.monotonic() < end:
        async with transaction(pool) as db:
            if not (ripe := await outcome_checks.take_ripe(db, ref)):
                break
            added = await intake.add_outcomes(db, ref, [truth.as_feedback() for truth in ripe], live)
            await tallies.add(db, ref, {tallies.FEEDBACK: added})
    async with transaction(pool) as db:
        await outcome_checks.give_up(db, ref, terms.expire, fetching=bool(terms.command))
    pending, earliest = await outcome_checks.set_timer(pool, ref)
    if terms.command and await outcome_checks.to_fetch(pool, ref, 1):
        await command_target.request_fetch(pool, ref)
        earliest = None  # a survey follows every round of deliveries
    return delayed_outcomes.reading(terms, pending, (await tallies.read(pool, ref))[tallies.NO_OUTCOME], earliest)


async def read_triggers(pool: Pool, ref: m.Ref, manifest: Manifest, live: int) -> triggers.Reading:
    trigger = manifest.trigger
    readings = [
        triggers.of_failures(trigger, await trigger_state.failures(pool, ref, trigger)),
        triggers.of_critical(trigger, await trigger_state.critical_reports(pool, ref)).named("critical reports"),
        *await _of_runs(pool, ref, manifest, live),
    ]
    if triggers.SCORE in trigger.floors:
        readings.append((await _of_scores(pool, ref, trigger, live)).named("floor score"))
    if trigger.every:
        since, news = await trigger_state.last_cycle(pool, ref)
        readings.append(triggers.of_schedule(trigger.every, since, datetime.now(UTC), news=news).named("schedule"))
    return triggers.combined(readings)


async def _of_scores(pool: Pool, ref: m.Ref, trigger: Trigger, live: int) -> triggers.Reading:
    last = (await trigger_state.signs(pool, ref)).get(triggers.SCORE, trigger_state.LastReading())
    if last.due and last.version == live:
        return triggers.fired(last.due)
    scores = await trigger_state.scores(pool, ref, live, last.spent, trigger.window)
    reading = triggers.of_floor(trigger, triggers.SCORE, list(scores.values()))
    await trigger_state.note_sign(pool, ref, triggers.SCORE, live, reading, max(scores, default=0))
    return reading


async def _of_runs(pool: Pool, ref: m.Ref, manifest: Manifest, live: int) -> list[triggers.Reading]:
    counts = await tallies.read(pool, ref)
    names = triggers.signs_watched(manifest.trigger)
    look_at = triggers.next_look(manifest.trigger, counts[tallies.TRAFFIC])
    known = await trigger_state.signs(pool, ref) if names else {}
    readings, runs = [], None
    for name in names:
        last = known.get(name, trigger_state.LastReading())
        if last.version == live and last.due:
            readings.append(triggers.fired(last.due))
        elif last.version == live and look_at == counts[tallies.NEXT_LOOK] and last.progress:
            readings.append(triggers.Reading(None, last.progress))
        else:
            runs = runs or await trigger_state.runs(pool, ref, (triggers.BASELINE + 1) * manifest.trigger.window)
            fresh = [run for run in runs if run["seq"] > last.spent]
            readings.append(await asyncio.to_thread(triggers.of_sign, manifest, name, fresh, live))
            await trigger_state.note_sign(pool, ref, name, live, readings[-1], fresh[-1]["seq"] if fresh else 0)
    await tallies.add(pool, ref, {tallies.NEXT_LOOK: look_at - counts[tallies.NEXT_LOOK]})
    return [reading.named(name) for name, reading in zip(names, readings, strict=True)]


class _Steps:
    """Runs the parts of a survey that the harm test can do without, so that none of them can fail it or hold it up."""

    def __init__(self) -> None:
        self.troubles: list[str] = []
        self.locked_out = False  # something else is writing the agent's cases

    async def run(self, name: str, work: Awaitable[Result], otherwise: Result) -> Result:
        try:
            async with asyncio.timeout(STEP_SECONDS):
                return await work
        except Exception as error:
            log.warning("A survey goes on without %s.", name, exc_info=not isinstance(error, UNREACHABLE))
            cause = str(error) or ("it took too long" if isinstance(error, TimeoutError) else type(error).__name__)
            self.troubles.append(f"{name} failed: {clip(cause, 300)}")
            return otherwise

    async def write_cases(self, name: str, work: Callable[[], Awaitable[Result]], otherwise: Result) -> Result:
        """Work that overruns is left to finish, or one very large row would be begun again for ever."""

        async def unless_locked_out() -> Result:
            task = asyncio.ensure_future(work())
            _overrunning.add(task)
            task.add_done_callback(_overrunning.discard)
            await asyncio.wait([task], timeout=STEP_SECONDS / 2)
            if task.done() and not isinstance(task.exception(), asyncpg.LockNotAvailableError):
                return task.result()
            self.locked_out = True
            return otherwise

        return otherwise if self.locked_out else await self.run(name, unless_locked_out(), otherwise)


async def survey(pool: Pool, ref: m.Ref) -> m.Surveyed:
    now = await agents.standing(pool, ref)
    manifest = await agents.manifest_of(pool, ref, now.live)
    steps = _Steps()
    caught_up = await steps.write_cases("loading the suite", partial(catch_up, pool, ref, LOCK_SECONDS), False)
    checks = await steps.run("checking outcomes", check_outcomes(pool, ref, manifest.outcomes, now.live), _NOTHING)
    behind, heard = await _process_feedback(steps, pool, ref, manifest, now)
    if await steps.run("sampling runs", cases.is_due(pool, ref), False):
        await steps.write_cases("sampling runs", partial(cases.sample, pool, ref, manifest, LOCK_SECONDS), None)
    trigger = await steps.run("reading the triggers", _triggers(pool, ref, manifest, now.live, checks), _NOTHING)
    recheck, outage = await steps.run("looking at reverts", _recheck(pool, ref, manifest), (None, _NOTHING))
    scanned = await steps.run("scanning", scanning.survey(pool, ref, manifest, now.live), _NOTHING)
    trigger = triggers.combined([trigger, scanned, outage])
    if steps.locked_out:
        text = "new feedback is read once the cases that are being written are stored"
        trigger = triggers.combined([trigger, triggers.Reading(None, text).named("unread feedback")])
    counts = await tallies.read(pool, ref)
    traffic = await _traffic(pool, ref, manifest, now, counts)
    if not heard:  # no stage ends while complaints about it may be unread
        traffic = replace(traffic, filled=False)
    introspects_at = await steps.run("scheduling introspection", introspection.keep_schedule(pool, ref, manifest), None)
    if caught_up:
        await steps.run("following the problems", problem_news.catch_up(pool, ref), None)
    undone = await deliveries.next_up(pool, ref)
    policy = await agents.policy(pool, ref, manifest)
    shown = trigger_state.Gauges(
        triggers=list(trigger.gauges), revision=now.revision, traffic=traffic, cooldown=policy.cooldown
    )
    await steps.run("saving the survey", _save(pool, ref, shown, policy, now.live), None)
    retry_at = datetime.now(UTC) + RETRY if steps.troubles else None
    return m.Surveyed(
        feedback_total=counts[tallies.FEEDBACK],
        behind=behind or steps.locked_out,
        trouble="; ".join(steps.troubles) or None,
        due=trigger.due if caught_up else None,
        progress=trigger.progress,
        wake_at=min(filter(None, (trigger.wake_at, introspects_at, retry_at)), default=None),
        marks=tallies.marks(counts),
        policy=policy,
        errands=bool(undone),
        new_errands=any(not delivery.attempts and not delivery.wait for delivery in undone),
        live_failures=counts[tallies.on_version(tallies.FAILURES, now.live)],
        rollout=m.RolloutReading.model_validate(vars(traffic) | {"revision": now.revision, "live": now.live}),
        recheck=recheck,
    )


async def _process_feedback(
    steps: _Steps, pool: Pool, ref: m.Ref, manifest: Manifest, now: agents.Standing
) -> tuple[bool, bool]:
    """Whether a backlog is left, and whether every complaint about the live version has been seen."""
    troubles = len(steps.troubles)
    read = partial(feedback_processing.process, pool, ref, manifest, wait=LOCK_SECONDS)
    all_read = heard = await steps.write_cases("reading feedback", partial(read, READING_SECONDS), False)
    behind = not all_read and len(steps.troubles) == troubles  # after a failure, the next survey waits a while
    if not all_read and now.live != now.stable:
        # With no control group there are no bets. Complaints start a trial instead, for which they must be cases.
        alone = now.share == 100
        marking = feedback_processing.mark_urgent(pool, ref, manifest, now.live, URGENT_SECONDS, without_runs=alone)
        heard = await steps.run("finding complaints about the rollout", marking, False)
        if alone:
            heard &= await steps.write_cases("reading complaints", partial(read, URGENT_SECONDS, urgent=True), False)
    join = partial(
        pending_feedback.join_runs,
        pool,
        ref,
        lambda db, case: feedback_processing.rebuilt(db, ref, manifest, case),
        LOCK_SECONDS,
    )
    await steps.write_cases("joining feedback to its runs", join, None)
    return behind, heard


async def _triggers(
    pool: Pool, ref: m.Ref, manifest: Manifest, live: int, checks: triggers.Reading
) -> triggers.Reading:
    readings = [await read_triggers(pool, ref, manifest, live), checks.named("outcomes")]
    if early := await feedback_processing.awaiting_runs(pool, ref):
        text = f"{counted(early, 'feedback item names', 'feedback items name')} a run that has not come"
        readings.append(triggers.Reading(None, text).named("unread feedback"))
    return triggers.combined(readings)


async def _save(db: Db, ref: m.Ref, shown: trigger_state.Gauges, policy: m.Policy, live: int) -> None:
    proposal = (await cycles.loose_ends(db, ref, live))[2]
    asks = proposal.cycle if proposal and lifecycle.State(ref=ref, policy=policy).needs_approval(proposal) else None
    await trigger_state.save_gauges(db, ref, shown, stages=len(policy.stages), asks=asks)


async def _traffic(
    db: Db, ref: m.Ref, manifest: Manifest, now: agents.Standing, counts: Counter[str]
) -> rollout.TrafficReading:
    bets = await exposures.bets(db, ref, now.live)
    if now.live == now.stable:  # complaints about the rollout still count, however late
        return rollout.TrafficReading(revert=rollout.harm(manifest, bets))
    names = list(manifest.rollout.limits)
    new, old = [await exposures.side(db, ref, now.routing, on_new=on_new, names=names) for on_new in (True, False)]
    watching = now.stage >= len(manifest.stages)
    needed = manifest.rollout.watch_runs if watching else manifest.rollout.stage_runs
    stage = await exposures.stage(db, ref, now.routing, watching=watching, needed=needed)
    if now.share == 100:  # feedback that stands for a run which was not sent counts here too
        runs = counts[tallies.on_version(tallies.TRAFFIC, now.live)]
        stage = replace(stage, runs=runs, units=runs, units_on_new=runs)
    if now.share == 100 or not old.runs:  # a few stragglers on the stable version are no control group
        old = replace(exposures.before_the_rollout(counts, now.stable), means=old.means)
    reading = rollout.read(manifest, stage, new, old, bets)
    if reading.for_crashes:
        distinct = rollout.without_repeats(await exposures.latest(db, ref, now.routing))
        reading = rollout.read(manifest, stage, new, old, bets, distinct)
    return reading


async def _recheck(db: Db, ref: m.Ref, manifest: Manifest) -> tuple[m.Recheck | None, triggers.Reading]:
    """A version's last return is not spent on the outage that has reverted it twice."""
    if not (number := await agents.to_recheck(db, ref)):
        return None, _NOTHING
    history = await agents.versions(db, ref)
    row = next(row for row in history if row["version"] == number)
    if (
        sum(each["snapshot"] == row["snapshot"] and each["version"] < number for each in history)
        == rollout.MOST_RETURNS - 1
    ):
        ages = await exposures.outage_ages(db, ref, number)
        if wait := rollout.outage_wait(*ages, quiet=manifest.budget.outage, longest=rollout.LONGEST_WAIT):
            text = f"v{number} is waiting for a run that does not crash"
            return None, triggers.Reading(None, text, datetime.now(UTC) + timedelta(seconds=wait)).named("outage")
    if not row["cycle"]:
        edit = m.Register(snapshot=row["snapshot"], sent=row["sent"], by=row["published_by"], force=True)
        return m.Recheck(version=number, edit=edit), _NOTHING
    plan = m.Proposal.model_validate((await cycles.get(db, ref, row["cycle"]))["proposal"]).rebase()
    return m.Recheck(version=number, plan=plan.model_copy(update={"rechecks": number})), _NOTHING
