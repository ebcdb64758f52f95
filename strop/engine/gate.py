"""The last step of a cycle, and the trials outside one: which two snapshots meet, and on what terms."""

import sys
from dataclasses import replace

from strop.core import cost
from strop.core import messages as m
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.propose.candidates import Choice
from strop.core.propose.merge import holds
from strop.engine import carry, crashes, regression, spot_checks
from strop.engine.candidates import waiting_edit
from strop.engine.evidence import scope_of, shaped_until
from strop.engine.judge_record import play_on_record
from strop.engine.ports import Ports
from strop.engine.search import Opening
from strop.engine.trial import Match, play
from strop.errors import OverBudgetError


async def gate(ports: Ports, order: m.CycleOrder) -> m.Proposal:
    kept = ports.of_cycle(order.cycle)
    choice = await kept.get(Choice)
    assert choice and choice.chosen and choice.chosen.snapshot
    snapshot = choice.chosen.snapshot
    proposal = m.Proposal(
        cycle=order.cycle,
        base=order.base,
        snapshot=snapshot,
        kinds=choice.chosen.kinds,
        concerns=choice.chosen.concerns,
        judgement=await _try_proposal(ports, order, order.cycle, snapshot, await kept.runs_spent(), order.told),
        by=order.by,
        told=order.told,
        approved_by=order.by if order.told else None,
        edited_by=order.edited_by,
    )
    if order.rechecks and order.rebases:  # it was approved once, and the same files need no second approval
        earlier = await ports.history.proposal(order.rebases)
        if earlier.snapshot == snapshot:
            proposal.approved_by = earlier.approved_by
    if not order.by and (edit := await waiting_edit(ports.history, order.base)):
        await _relate_to_edit(ports, proposal, edit)
    await _note_spending(ports, order, snapshot)
    return proposal


async def _note_spending(ports: Ports, order: m.CycleOrder, snapshot: str) -> None:
    kept, live = ports.of_cycle(order.cycle), (await ports.history.versions())[order.base].snapshot
    runs = await kept.runs_spent() + await ports.checkpoints(scope_of(live, snapshot)).runs_spent()
    await kept.put(spent := (await ports.history.spent(order.cycle))[0] + cost.Spent(runs=runs))
    if not (order.snapshot or order.told or order.rebases):
        estimates = ports.checkpoints(cost.SCOPE)
        await estimates.put((await estimates.get(cost.Past) or cost.Past()).plus(order.cycle, spent))


async def _relate_to_edit(ports: Ports, proposal: m.Proposal, edit: m.Proposal) -> None:
    """A person's waiting proposal gives way only to another person's, or to one that holds it."""
    sides = [await ports.history.files(each.snapshot) for each in (proposal, edit)]
    if holds(await ports.history.files_of(proposal.base), *sides):
        proposal.builds_on, proposal.edited_by = edit.cycle, edit.by or edit.edited_by
    else:
        proposal.lacks = edit.cycle


async def trial(ports: Ports, order: m.TrialOrder) -> m.Judgement:
    """A waiting proposal on the cases that have come since, or a watched version against the stable one."""
    if order.problems:
        return await regression.check_version(ports, order)
    if order.rechecks:
        return await crashes.recheck(ports, order)
    if order.crashes:
        return await crashes.trial(ports, order)
    if order.cycle:
        proposal = await ports.history.proposal(order.cycle)
        if order.reweighs:
            return await _reweigh(ports, order, proposal)
        return await _try_proposal(ports, order, order.cycle, proposal.snapshot, 0, proposal.told)
    assert order.version
    versions = await ports.history.versions()
    watched = versions[order.version]
    record = ports.checkpoints(f"watch of v{order.version}")
    match = Match(versions[order.base].snapshot, watched.snapshot, record, order.child, watched)
    judgement = await play_on_record(ports, match)
    text = f"v{order.version} against v{order.base}: {judgement.verdict}, {judgement.reason}"
    await ports.history.log(order.child, "watched", text, version=order.version)
    return judgement


async def _try_proposal(
    ports: Ports, order: m.Order, cycle: int, snapshot: str, spent: int, told: str | None
) -> m.Judgement:
    record = ports.of_cycle(cycle)
    diagnosis = await record.get(Diagnosis) or Diagnosis()
    match = Match(
        (await ports.history.versions())[order.base].snapshot,
        snapshot,
        record,
        record.scope if isinstance(order, m.CycleOrder) else order.child,
        cycle=cycle,
        after=await shaped_until(ports, order, snapshot),
        shows_fixes=isinstance(order, m.CycleOrder),
        study_failures=[failure.id for failure in diagnosis.failures[-cost.STUDY_COMPLAINTS :]],
        runs_spent=spent,
        caution=await carry.caution_due(ports) if await record.get(Opening) else 1.0,
        told=bool(told),
        live=order.base,
    )
    judgement = await _play(ports, match)
    await _note_verdict(ports, order, cycle, snapshot, judgement)
    return judgement


async def _play(ports: Ports, match: Match) -> m.Judgement:
    """First the fixed problems' cases, then the trial, and last the open problems' with the runs that are left."""
    scope, unmet = ports.checkpoints(scope_of(match.base, match.challenger)), []
    earlier = await scope.runs_spent()
    try:
        if back := await regression.brought_back(ports, match, match.runs_spent - earlier):
            # No evidence can outweigh that, so none is paid for.
            return await regression.refuse(match, await play(ports, replace(match, runs_spent=sys.maxsize)), *back)
    except OverBudgetError as error:
        unmet = [f"it has not met the regression cases of fixed problems: {error}"]
    spent = match.runs_spent + await scope.runs_spent() - earlier
    found = await play_on_record(ports, replace(match, runs_spent=spent))
    found.concerns += unmet
    judgement = await spot_checks.after_trial(ports, match.record, match.base, match.challenger, found)
    if judgement.verdict != "worse":
        await regression.note_mended(ports, match, match.runs_spent - earlier)
    return judgement


async def _reweigh(ports: Ports, order: m.TrialOrder, proposal: m.Proposal) -> m.Judgement:
    judgement = await spot_checks.reweigh(ports, proposal)
    if judgement.verdict != proposal.judgement.verdict:
        await _note_verdict(ports, order, proposal.cycle, proposal.snapshot, judgement)
    return judgement


async def _note_verdict(ports: Ports, order: m.Order, cycle: int, snapshot: str, judgement: m.Judgement) -> None:
    await carry.note_verdict(ports, snapshot, judgement.verdict, again=isinstance(order, m.TrialOrder))
    text = f"cycle {cycle}: {judgement.verdict}, {judgement.reason}"
    await ports.history.log(order.child, "verdict", text, cycle=cycle)
