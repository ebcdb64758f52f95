"""Pages of cycles and versions, and what they share with the review page."""

import asyncio
from dataclasses import dataclass

from fastapi import Request
from fastapi.responses import Response

from strop.core import messages as m
from strop.core.agent.snapshot import Change, File
from strop.core.announcements import Growth
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.diagnose.model_replies import Decision
from strop.core.explain import diffs
from strop.core.explain.cycle_summary import Plain, chance, ending, loss, plain, reason_with_loss, sentence
from strop.core.propose.candidates import Choice, Sent
from strop.core.trial.gate import Evidence
from strop.core.trial.recap import Course, Difference, Group
from strop.server.context import About, Subject
from strop.server.dashboard import pages
from strop.server.dashboard.plots import TrialPlot, trial_plot
from strop.server.routes import status
from strop.store import agents, audit_log, cycles, snapshots
from strop.store.checkpoints import StoredCheckpoints

CASES_SHOWN: dict[Group, int] = {"broken": 5, "lost": 5, "won": 5, "studied": 3}
MOST_FILES = 40
MOST_ROWS = 1_200
LARGEST_FILE = 2 * 2**20
DIFFS_KEPT = 16

PAGE = 30

router = pages.page_router()


@dataclass(frozen=True)
class Diff:
    files: list[diffs.FileDiff]
    more_files: int

    @property
    def partial(self) -> bool:
        return bool(self.more_files) or any(file.partial for file in self.files)


@dataclass(frozen=True)
class Patch:
    """What a cycle would put in place of its base version."""

    base: int
    snapshot: str
    proposal: m.Proposal | None  # None until it has a verdict
    sent: Sent | None


@dataclass(frozen=True)
class Trial:
    evidence: Evidence | None  # None until the first verdict
    plain: Plain | None
    growth: Growth | None
    course: Course | None
    plot: TrialPlot | None
    groups: list[tuple[Group, int, list[Difference]]]  # each one's size, and its first cases


# A live page asks again every second or two, and snapshots never change.
_diffs: dict[tuple[str, str | None, str], Diff] = {}


async def diff(about: Subject, version: int | None, snapshot: str) -> Diff:
    old = await agents.snapshot_of(about.pool, about.ref, version) if version else None
    name = (about.workspace, old, snapshot)
    found = _diffs.pop(name, None) or await _compare(about, old, snapshot)
    _diffs[name] = found
    if len(_diffs) > DIFFS_KEPT:
        del _diffs[next(iter(_diffs))]
    return found


async def diff_of(about: Subject, patch: Patch) -> Diff:
    found = await diff(about, patch.base, patch.snapshot)
    if patch.proposal:
        return found
    # A folder may be sent without its case file, which then stays as it is.
    cases = (await agents.manifest_of(about.pool, about.ref, patch.base)).cases
    return Diff([file for file in found.files if (file.path, file.status) != (cases, "deleted")], found.more_files)


async def _compare(about: Subject, old: str | None, new: str) -> Diff:
    before = await snapshots.listing(about.pool, about.workspace, old) if old else {}
    after = await snapshots.listing(about.pool, about.workspace, new)
    paths = [path for path in sorted(before.keys() | after.keys()) if before.get(path) != after.get(path)]
    files, room = [], MOST_ROWS
    for path in paths[:MOST_FILES]:
        sides = before.get(path), after.get(path)
        hashes = {side[0] for side in sides if side}
        contents = await snapshots.contents(about.pool, about.workspace, hashes, LARGEST_FILE)
        if hashes - contents.keys():
            status = diffs.status_of(before=path in before, after=path in after)
            note = f"Not shown: it is larger than {LARGEST_FILE >> 20} MiB."
            files.append(diffs.FileDiff(path, status, notes=[note], partial=True))
            continue
        change = Change(path, *(File(contents[side[0]].content, side[1]) if side else None for side in sides))
        files.append(await asyncio.to_thread(diffs.lay_out, change, min(room, diffs.MOST_ROWS)))
        room -= len(files[-1].rows)
    return Diff(files, len(paths) - len(files))


async def patch_of(about: Subject, cycle: int) -> Patch | None:
    """The cycle's proposal, or else the folder that it was sent. Raises NotFoundError if there is no such cycle."""
    row = await cycles.get(about.pool, about.ref, cycle)
    sent = await StoredCheckpoints.of_cycle(about.pool, about.ref, cycle).get(Sent)
    if not sent and (plan := await cycles.plan_of(about.pool, about.ref, cycle)).snapshot and plan.made_on:
        sent = Sent(snapshot=plan.snapshot, base=plan.made_on, edits=plan.edits)  # in a cancelled cycle's place
    if row["proposal"]:
        proposal = m.Proposal.model_validate(row["proposal"])
        return Patch(proposal.base, proposal.snapshot, proposal, sent)
    return Patch(sent.base, sent.snapshot, None, sent) if sent else None


async def reasons_of(about: Subject, cycle: int) -> dict[str, list[str]]:
    """Why the proposal changes each file."""
    choice = await StoredCheckpoints.of_cycle(about.pool, about.ref, cycle).get(Choice)
    return choice.chosen.reasons if choice and choice.chosen else {}


async def trial_of(about: Subject, cycle: int, *, told: bool = False) -> Trial:
    stored = StoredCheckpoints.of_cycle(about.pool, about.ref, cycle)
    evidence, course = await stored.get(Evidence), await stored.get(Course)
    sizes = await cycles.group_sizes(about.pool, about.ref, cycle)
    groups = [
        (group, sizes[group], await cycles.differences(about.pool, about.ref, cycle, group, after=0, limit=most))
        for group, most in CASES_SHOWN.items()
        if group in sizes
    ]
    words = plain(evidence, told=told) if evidence else None
    return Trial(evidence, words, await stored.get(Growth), course, trial_plot(course) if course else None, groups)


pages.templates.filters |= {"chance": chance, "sentence": sentence, "loss": loss, "reason_with_loss": reason_with_loss}


@router.get("/{agent}/cycles")
async def cycle_list(request: Request, about: About, before: status.Number = None) -> Response:
    rows = await status.cycle_list(about, before, PAGE + 1)
    listed = [(row, ending(row)) for row in rows[:PAGE]]
    older = rows[PAGE - 1]["cycle"] if len(rows) > PAGE else None
    return pages.render(request, "cycles.html", about, cycles=listed, before=before, older=older)


@router.get("/{agent}/cycles/{number}")
async def cycle(request: Request, about: About, number: int) -> Response:
    patch = await patch_of(about, number)
    [row] = await cycles.list_cycles(about.pool, about.ref, before=number + 1, limit=1)
    stored = StoredCheckpoints.of_cycle(about.pool, about.ref, number)
    diagnosis, proposal = await stored.get(Diagnosis), patch.proposal if patch else None
    choice = await stored.get(Choice) or Choice()
    status = await pages.status(about) if row["state"] in ("queued", "running", "waiting") else None
    waits = row["state"] == "waiting" and status and status.proposal and status.proposal.cycle == number
    return pages.render(
        request,
        "cycle.html",
        about,
        cycle=row,
        ending=ending(row, paused=bool(status and status.phase == "paused")),
        trouble=status and status.trouble != row["trouble"] and status.trouble,
        status=status if waits else None,
        diagnosis=diagnosis,
        failures={failure.id: failure for failure in diagnosis.failures} if diagnosis else {},
        decision=await stored.get(Decision),
        choice=choice,
        lineage=choice.ancestry(choice.chosen.snapshot or "") if choice.chosen else set(),
        patch=patch,
        diff=await diff_of(about, patch) if patch else None,
        trial=await trial_of(about, number, told=bool(proposal and proposal.told)),
        spent=await cycles.spent(about.pool, about.ref, number, stored.scope),
        total=await cycles.total(about.pool, about.ref, number),
        events=await cycles.events(about.pool, about.ref, number),
        workflow=about.ref.cycle_id(number),
    )


@router.get("/{agent}/cycles/{number}/cases")
async def cases(
    request: Request, about: About, number: int, group: Group = "lost", after: status.Number = None
) -> Response:
    found = await status.cycle_cases(about, number, group, after, PAGE)
    sizes = await cycles.group_sizes(about.pool, about.ref, number)
    return pages.render(request, "cycle_cases.html", about, number=number, group=group, cases=found, sizes=sizes)


@router.get("/{agent}/versions")
async def versions(request: Request, about: About, before: status.Number = None) -> Response:
    rows = await cycles.list_versions(about.pool, about.ref, before=before, limit=PAGE + 1)
    older = rows[PAGE - 1]["version"] if len(rows) > PAGE else None
    promotions = await audit_log.promotions(about.pool, about.ref, [row["version"] for row in rows])
    return pages.render(
        request, "versions.html", about, versions=rows[:PAGE], promotions=promotions, before=before, older=older
    )


@router.get("/{agent}/versions/{number}")
async def version(request: Request, about: About, number: int) -> Response:
    report = await agents.report(about.pool, about.ref, number)
    [row] = await cycles.list_versions(about.pool, about.ref, before=number + 1, limit=1)
    patch = await patch_of(about, row["cycle"]) if row["cycle"] else None
    told = bool(patch and patch.proposal and patch.proposal.told)
    return pages.render(
        request,
        "version.html",
        about,
        version=row,
        report=report,
        promotions=(await audit_log.promotions(about.pool, about.ref, [number]))[number],
        diff=await diff(about, row["previous"], row["snapshot"]),
        reasons=await reasons_of(about, row["cycle"]) if patch and not patch.sent else {},
        trial=await trial_of(about, row["cycle"], told=told) if patch else None,
    )
