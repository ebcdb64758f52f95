"""Scanning in the service: a survey asks for each round, and a trial worker has the judge read."""

from datetime import UTC, datetime

from strop.activities.ports import StoredHistory
from strop.core import messages as m
from strop.core import triggers
from strop.core.agent.manifest import Manifest
from strop.core.diagnose import scanning
from strop.core.diagnose.model_replies import prose
from strop.core.values import counted
from strop.engine.scan import scan
from strop.errors import StropError
from strop.llm.model_client import ModelClient
from strop.store import agents, deliveries, scans, tallies, trigger_state
from strop.store.database import Pool, transaction

SIGN = "suspected failures"


async def survey(pool: Pool, ref: m.Ref, manifest: Manifest, live: int) -> triggers.Reading:
    """Its `wake_at` is that of the next round, and is set only while there are runs that no round has met."""
    wake_at = await _keep_schedule(pool, ref, manifest)
    if not manifest.scan:
        return triggers.Reading(None, "")
    fired = await scans.fired(pool, ref, live)
    found = await scans.found(pool, ref, live, fired.at, manifest.trigger.failures)
    last = (await trigger_state.signs(pool, ref)).get(SIGN, trigger_state.LastReading())
    if last.due and last.version == live:
        reading = triggers.fired(last.due)
    elif (reading := scanning.trigger(manifest, found, fired, datetime.now(UTC))).due:
        async with transaction(pool) as db:
            await trigger_state.note_sign(db, ref, SIGN, live, reading, 0)
            await scans.note_fired(db, ref, live, fired.times + 1)
    filled = found.fresh / manifest.trigger.failures
    findings = scanning.findings(found, (await scans.rounds(pool, ref)).trouble)
    gauge = reading.named(SIGN, 1 if reading.due else filled if filled < 1 else None)
    return triggers.combined([gauge, triggers.Reading(None, findings, wake_at).named("scan")])


async def _keep_schedule(pool: Pool, ref: m.Ref, manifest: Manifest) -> datetime | None:
    """While a round is owed, a timer brings the next survey, and runs wake nothing. Otherwise the next run does."""
    counts, now, at, wake_from = await tallies.read(pool, ref), datetime.now(UTC), None, 0
    traffic = counts[tallies.TRAFFIC]
    if manifest.scan and await scans.is_active(pool, ref):
        most, at = manifest.scan.runs_per_day, (await scans.rounds(pool, ref)).next_at(traffic, now)
        if at and most:
            at = max(at, await scans.frees_at(pool, ref, most) or at)
        if at and at <= now:
            async with transaction(pool) as db:
                await scans.begin(db, ref, now)
                if most:
                    await deliveries.add(db, ref, scans.DELIVERY, now.isoformat(), scans.DELIVERY, {})
                else:
                    await scans.end(db, ref, traffic)
            at = (await scans.rounds(pool, ref)).next_at(traffic, now)
        wake_from = 0 if at else traffic + 1
    await tallies.add(pool, ref, {tallies.NEXT_SCAN: wake_from - counts[tallies.NEXT_SCAN]})
    if wake_from and (await tallies.read(pool, ref))[tallies.TRAFFIC] >= wake_from:  # it came unseen by either side
        return now
    return at


async def read(pool: Pool, ref: m.Ref) -> m.Finding:
    """One day's rounds share an account, and so one `budget.tokens` and `budget.dollars`."""
    traffic, live = (await tallies.read(pool, ref))[tallies.TRAFFIC], (await agents.standing(pool, ref)).live
    manifest, count = await agents.manifest_of(pool, ref, live), 0
    try:
        if manifest.scan and manifest.models and await scans.is_active(pool, ref):
            async with ModelClient(pool, ref, manifest, f"{scans.ACCOUNT}{datetime.now(UTC):%Y-%m-%d}") as model:
                unrated = scans.StoredUnrated(pool, ref, manifest)
                count = await scan(unrated, StoredHistory(pool, ref), model, manifest, live)
            if await scans.is_active(pool, ref):  # or the rest is read once it is resumed
                await scans.end(pool, ref, traffic)
        return m.Finding(summary=f"read {counted(count, 'run')}")
    except StropError as error:  # the round stays open, and a later survey asks for it again
        if await scans.is_idle(pool, ref):  # but an idle agent keeps no timer: its next run begins a round
            await scans.end(pool, ref, traffic)
        await scans.stop(pool, ref, why := prose(str(error), 300).removesuffix(".").replace("; ", ", "))
        return m.Finding(stop=why)
