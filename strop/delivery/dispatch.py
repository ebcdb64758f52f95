"""Which deliveries each event adds, and which it makes stale. All of it runs in the event's own transaction."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta

from strop.core import announcements
from strop.core import messages as m
from strop.core.agent.manifest_schema import Channel
from strop.core.values import Json
from strop.delivery import git_target
from strop.store import agents, audit_log, deliveries, snapshots
from strop.store.database import Db

REPORT, REQUEST, REVERT, RETURN = NOTICES = ("report", "request", "revert", "return")
FOLDER, COMMAND = TARGETS = ("folder", "command")
OLD_NEWS = timedelta(days=7)


async def announced(db: Db, publication: m.Publication, report: announcements.Report) -> bool:
    """Return whether it may go out. The channels are the new version's own, so registering mends a wrong one."""
    ref = publication.ref
    manifest = await snapshots.manifest(db, ref.workspace, publication.snapshot)
    channels, to_git = manifest.announce.channels, publication.hands_over
    named = {str(channel) for channel in channels}
    await deliveries.drop(db, [e for e in await deliveries.pending(db, ref, NOTICES) if e.destination not in named])
    notice = announcements.of_publication(publication, report, to_git=to_git)
    told = await _tell(db, channels, REPORT, f"{publication.version}/{report.cycle}/{publication.snapshot}", notice)
    # A first version replaces nothing, and until it is live there is no status to say why it waits.
    return told or publication.previous is None


async def cycle_marked(db: Db, mark: m.MarkCycle, report: announcements.Report | None) -> None:
    """Ask once for each snapshot and verdict, and no longer once nobody's answer is wanted."""
    ref, proposal = mark.ref, mark.proposal
    once = proposal and mark.asks and f"{proposal.snapshot}/{proposal.judgement.verdict}"
    about_it = [e for e in await deliveries.pending(db, ref, [REQUEST]) if _notice(e).cycle == mark.cycle]
    await deliveries.drop(db, [delivery for delivery in about_it if delivery.key != f"{REQUEST}/{once}"])
    if proposal and mark.asks and once and report:
        notice = announcements.of_request(ref, proposal, mark.asks, report)
        await audit_log.write(db, ref, once, "approval_requested", notice.text, cycle=mark.cycle)
        manifest = await snapshots.manifest(db, ref.workspace, proposal.snapshot)
        await _tell(db, manifest.announce.channels, REQUEST, once, notice)


async def published(db: Db, publication: m.Publication) -> None:
    version = publication.version
    await _deliver(db, publication.ref, "publish", version, publication.revision, targets_of=[version])


async def reverted(db: Db, revert: m.Revert) -> None:
    """Whoever heard of the reverted version, or holds it, is told too, though the older manifest may not name them."""
    ref, both = revert.ref, [revert.to, revert.version]
    channels = {
        channel for version in both for channel in (await agents.manifest_of(db, ref, version)).announce.channels
    }
    await _tell(db, channels, REVERT, str(revert.version), announcements.of_revert(revert))
    await _deliver(db, ref, "revert", revert.to, revert.revision, targets_of=both)
    await git_target.add_revert(db, revert)


async def returned(db: Db, notice: announcements.Notice, once: str, versions: Collection[int]) -> bool:
    """A problem has come back. Return whether any of these versions names a channel to tell."""
    manifests = [await agents.manifest_of(db, notice.ref, version) for version in versions]
    channels = {channel for manifest in manifests for channel in manifest.announce.channels}
    return not await _tell(db, channels, RETURN, once, notice)


async def restored(db: Db, ref: m.Ref, live: int, revision: int) -> None:
    """The live version's target gets it again, and so does an earlier target that had yet to hear of a revert."""
    behind = await deliveries.pending(db, ref, TARGETS)
    await _deliver(db, ref, "publish", live, revision, targets_of=[live])
    for delivery in behind:
        await deliveries.add(
            db, ref, delivery.destination, str(revision), delivery.kind, delivery.payload | {"revision": revision}
        )


async def drop_stale(db: Db, ref: m.Ref, wanted: Collection[str]) -> None:
    """Reports of what will not go out after all, and reverts that a dead channel has not taken for a week."""
    for delivery in await deliveries.pending(db, ref, [REPORT, REVERT]):
        notice = _notice(delivery)
        if delivery.kind == REPORT and notice.snapshot not in wanted:
            await deliveries.drop(db, [delivery])
        elif delivery.kind == REVERT and delivery.attempts and datetime.now(UTC) - delivery.created_at > OLD_NEWS:
            text = f"{delivery.destination} was never told that v{notice.version} is reverted"
            await audit_log.write(db, ref, str(delivery.seq), "untold", text, version=notice.version)
            await deliveries.drop(db, [delivery])


async def _tell(db: Db, channels: Iterable[Channel], kind: str, once: str, notice: announcements.Notice) -> bool:
    payload = {"notice": notice.model_dump(mode="json")}
    done = [
        await deliveries.add(db, notice.ref, str(channel), f"{kind}/{once}", kind, payload | {"channel": channel})
        for channel in channels
    ]
    return all(done)


def _notice(delivery: deliveries.Delivery) -> announcements.Notice:
    return announcements.Notice.model_validate(delivery.payload["notice"])


async def _deliver(db: Db, ref: m.Ref, event: str, version: int, revision: int, *, targets_of: list[int]) -> None:
    """A target only ever needs the latest version. Of two manifests that name the same one, the first counts."""
    await deliveries.drop(db, await deliveries.pending(db, ref, TARGETS))
    news: dict[str, Json] = {"event": event, "version": version, "revision": revision}
    for source in targets_of:
        terms = (await agents.manifest_of(db, ref, source)).publish
        if terms.folder:
            await deliveries.add(db, ref, terms.folder, str(revision), FOLDER, news | {"folder": terms.folder})
        elif terms.command:
            owners = await registered(db, ref, source)
            await deliveries.add(db, ref, "the deploy command", str(revision), COMMAND, news | {"registered": owners})


async def registered(db: Db, ref: m.Ref, version: int) -> int:
    """The version that the owner registered, and that this one grew from."""
    history = {row["version"]: row for row in await agents.versions(db, ref)}
    while history[version]["cycle"]:
        version = history[version]["previous"]
    return version
