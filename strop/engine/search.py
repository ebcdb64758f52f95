"""The third step of a cycle: make candidates, and choose the proposal.

The proposers that need no model go first, once each. Then `core.search` directs the mechanic, one patch to each
call of this step unless it is to go on to the end. The moves' results are stored, and the search is rebuilt from them
at every call.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import ClassVar, TypeAlias

from pydantic import BaseModel

from strop.core import messages as m
from strop.core.agent.snapshot import changes
from strop.core.cost import STUDY_COMPLAINTS
from strop.core.diagnose.diagnosis import Cause, Diagnosis, as_failure, group_failures
from strop.core.diagnose.model_replies import Decision
from strop.core.diagnose.prompt_context import DroppedPatch, changed_lines
from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.guard.base import GuardError
from strop.core.guard.private_text import Quotable
from strop.core.propose.candidates import Candidate, Choice
from strop.core.search import search as new_search
from strop.core.search.moves import Made, Memory, Merge, Move, Outcome, Propose, Run, SpentError, Start, Study, name_of
from strop.core.search.working_set import working_set
from strop.core.trial.fitness import utility
from strop.core.trial.gate import Strata
from strop.core.trial.scoring import Scored
from strop.core.trial.weighting import for_search
from strop.core.values import Json, clip, counted
from strop.engine import evidence, lessons, problems
from strop.engine.candidates import CandidateBuilder, PatchGuard, waiting_edit
from strop.engine.carry import Carry, recall
from strop.engine.diagnose import study_cases
from strop.engine.evaluator import Evaluator, remembering_hangs
from strop.engine.ports import Checkpoints, Ports, Session
from strop.engine.proposers import NONE_FITS, PROPOSERS, fitting
from strop.errors import OverBudgetError

SPENT = "spent"
MOST_DROPPED, MOST_BROKEN = 2, 5  # patches that the mechanic is shown, and cases for each
FEW_CASES = 3_000  # with no more, choosing a move is too quick to need a thread

GoOn: TypeAlias = Callable[[], Awaitable[None]]  # called between two patches, in place of ending the step


class Opening(BaseModel):
    """What the search began with. Cases that come later wait for the next cycle."""

    KEY: ClassVar[str] = "Opening"

    candidate: str
    study: list[Study]
    memory: Memory
    runs: int
    unseen: int | None = None
    built_on: Candidate | None = None  # the waiting proposal, if `candidate` holds it


class Progress(BaseModel):
    KEY: ClassVar[str] = "Progress"

    choice: Choice = Choice()
    results: list[tuple[str, Json]] = []  # each move's digest, and what came of it
    done: bool = False


async def search(ports: Ports, order: m.CycleOrder, *, to_the_end: bool = False) -> m.Finding:
    kept = ports.of_cycle(order.cycle)
    progress = await kept.get(Progress) or Progress()
    if not progress.done:
        step = ""

        async def begin_patch() -> None:
            nonlocal step
            if step:  # for whoever interrupts the search, and wants the best so far
                await kept.put(progress.choice)
            await ports.history.show_step(order.cycle, step := f"making patch {len(progress.choice.candidates) + 1}")

        async def show(runs: str) -> None:
            await ports.history.show_step(order.cycle, f"{step}: {runs}")

        await begin_patch()
        async with (
            ports.open(await ports.history.files_of(order.base), kept.scope) as session,
            remembering_hangs(session.runner, kept),
            Evaluator(session.runner, ports.history, kept, await kept.runs_spent(), show) as evaluator,
        ):
            builder = await _builder(ports, order, session, evaluator, progress.choice)
            if best := await _advance(builder, kept, progress, begin_patch if to_the_end else None):
                progress.choice.chosen, progress.done = progress.choice.find(best), True
        await kept.put(progress)
    choice = progress.choice
    await kept.put(choice)
    if not progress.done:
        return m.Finding(more=True, summary=f"Go on after {counted(len(choice.candidates), 'patch', 'patches')}")
    await problems.had_its_turn(ports, await kept.get(Diagnosis) or Diagnosis())
    if choice.chosen:
        return m.Finding(summary=clip(choice.chosen.story, 300))
    return m.Finding(stop=choice.why_none or ("no failure was left to aim at" if progress.results else NONE_FITS))


async def _builder(
    ports: Ports, order: m.CycleOrder, session: Session, evaluator: Evaluator, choice: Choice
) -> CandidateBuilder:
    manifest, kept = session.runner.manifest, ports.of_cycle(order.cycle)
    study, diagnosis = Quotable(await study_cases(ports, order, manifest)), await kept.get(Diagnosis) or Diagnosis()
    session.runner.learn_labels(study)
    # A person may always try a patch or an example again, and a proposal that is only made again keeps its own.
    banned = {} if order.by else await ports.history.banned()
    provenance = await ports.history.provenance(manifest, with_rejected=not (order.by or order.rebases))
    sent = bool(order.by and order.snapshot and not order.suggested)
    ignored = set(diagnosis.ignored)
    return CandidateBuilder(
        ports=ports,
        order=order,
        session=session,
        evaluator=evaluator,
        guard=PatchGuard(session.runner, banned, study, told=bool(order.told), by_person=sent, provenance=provenance),
        diagnosis=diagnosis,
        study=[case for case in study if case.id not in ignored] if ignored else study,
        traffic=for_search(await ports.cases.served(), crashes_again=any(each.error for each in diagnosis.failures)),
        lessons=await lessons.for_step(ports.history, kept, manifest),
        choice=choice,
    )


async def _advance(builder: CandidateBuilder, kept: Checkpoints, progress: Progress, go_on: GoOn | None) -> str | None:
    """Return the best snapshot, which may be the live one, or None if there is more to do."""
    order, runner = builder.order, builder.session.runner
    if order.told:
        return await builder.told(order.told) or builder.live
    if order.rebases:
        return await builder.rebase(order.rebases) or builder.live
    if order.snapshot:
        return await (builder.suggested if order.suggested else builder.take)(order.snapshot) or builder.live

    proposers = fitting(runner.manifest, runner.base)
    searches = proposers.pop("mechanic", None) is not None
    decision = await kept.get(Decision)
    causes = decision.chosen(builder.diagnosis) if decision else builder.diagnosis.causes
    causes = sorted(causes, key=lambda cause: not cause.problem or cause.problem != builder.diagnosis.first)
    if not (opening := await kept.get(Opening)):
        carry = await _take_up(builder, searches=searches)
        best = carry.memory.carried or builder.live
        for name, proposer in proposers.items():
            best = await builder.propose(name, proposer, await builder.brief(best), best) or best
        if not searches:
            return best
        left_out = {*builder.diagnosis.mislabelled, *(decision.left_alone(builder.diagnosis) if decision else ())}
        study = _study(builder, causes, await _scores_so_far(builder) if carry.built_on else {})
        opening = Opening(
            candidate=best,
            study=[case for case in study if case.id not in left_out],
            memory=carry.memory,
            runs=await _runs_left(builder),
            unseen=await _for_the_gate(builder),
            built_on=carry.built_on,
        )
        await kept.put(progress)
        await kept.put(opening)

    outcome = await _Driver(builder, kept, progress, causes).step(opening, go_on)
    if outcome:
        made = builder.choice.find(outcome.candidate)
        carry = Carry(base=builder.live, candidate=made, memory=outcome.memory, built_on=opening.built_on)
        await builder.ports.checkpoints(evidence.SCOPE).put(carry)
    return outcome.candidate if outcome else None


async def _take_up(builder: CandidateBuilder, *, searches: bool) -> Carry:
    """Work from an earlier cycle that is not live yet, unless it or what it was built on has been refused since."""
    history, base = builder.ports.history, builder.order.base
    waiting, edit = await history.waiting(base), await waiting_edit(history, base)
    carry = await recall(builder.ports, builder.live, waiting)
    if not searches or (edit and not carry.holds(edit.snapshot)):
        carry = carry.starting_from(await builder.chosen_in(edit.cycle) if edit else None)
    if not (work := carry.candidate):
        return carry
    try:
        if carry.built_on and not (waiting and waiting.snapshot == work.snapshot):
            await builder.guard.check(await builder.files(carry.built_on.snapshot))
        passed = await builder.guard.check(await builder.files(work.snapshot))
    except GuardError:
        return carry.dropped()
    whole = work.stacked_on([], passed, builder.session.runner.manifest.propose.confidence)
    builder.choice.candidates.append(whole.model_copy(update={"proposer": "carried over"}))
    if waiting and waiting.snapshot == work.snapshot:
        carry.built_on = work
    elif not (waiting and carry.holds(waiting.snapshot)):
        carry.built_on = None
    return carry


async def _scores_so_far(builder: CandidateBuilder) -> dict[str, float | None]:
    """The waiting proposal's, on the study cases that have tested it."""
    manifest = builder.session.runner.manifest
    _, runs = await evidence.tried(builder.ports, manifest, builder.order.base, list(builder.study))
    return {key: utility(manifest.fitness, run, builder.diagnosis.usual) for key, run in runs.items()}


async def _runs_left(builder: CandidateBuilder) -> int:
    """Where runs cost tokens, those may end first. The cycle's spending so far tells about how soon."""
    manifest, runs = builder.session.runner.manifest, builder.evaluator.runs_left
    if not (builder.diagnosis.fitness.tokens_per_run or manifest.scorer == "judge") or runs == manifest.budget.runs:
        return runs
    (spent, _), budget = await builder.ports.history.spent(builder.order.cycle), manifest.budget
    tokens, made = max(spent.tokens, 1), budget.runs - runs
    if budget.dollars and spent.cost:
        runs = min(runs, max(int((budget.dollars - spent.cost) * made / spent.cost), 0))
    return min(runs, (budget.tokens - tokens) * made // tokens)


async def _for_the_gate(builder: CandidateBuilder) -> int:
    """At most this many cases: the marks count a case again each time that it changes."""
    marks = await builder.ports.cases.marks()
    return marks.held_out + marks.critical + min(sum(case.complaint for case in builder.study), STUDY_COMPLAINTS)


def _is_readable(case: Case) -> bool:
    return case.labelled or bool(case.comment) or any(map(str.isalpha, clip(case.input, 300)))


def _study(builder: CandidateBuilder, causes: list[Cause], scores: dict[str, float | None]) -> list[Study]:
    manifest = builder.session.runner.manifest
    cause_of = {case: place for place, cause in reversed(list(enumerate(causes))) for case in cause.cases}
    failed = dict.fromkeys(builder.diagnosis.passing, False) | {
        failure.id: True for failure in builder.diagnosis.failures
    }
    diagnosed = {*failed, *cause_of}
    study = working_set(builder.study, lambda case: case.id in diagnosed, manifest.budget.runs)
    weights = Strata.of(study, builder.traffic).weights()
    return [
        Study(
            id=case.id,
            key=case.key,
            text=clip(case.input, 300),
            cause=cause_of.get(case.id),
            failed=failed.get(case.id),
            scorable=manifest.runnable and case.scorable(manifest),
            readable=_is_readable(case),
            score=scores.get(case.score_key),
            weight=weights[case.complaint],
        )
        for case in study
    ]


class _Driver:
    """Carries out the moves of `core.search`."""

    def __init__(self, builder: CandidateBuilder, kept: Checkpoints, progress: Progress, causes: list[Cause]) -> None:
        self._builder = builder
        self._kept = kept
        self._progress = progress
        self._causes = causes
        self._manifest = builder.session.runner.manifest
        self._cases = {case.id: case for case in builder.study}
        self._runs: list[tuple[Run, str]] = []  # with the name that each one's scores are kept under
        self._patches: list[tuple[str, Propose]] = []  # each candidate, and the move that made it

    async def step(self, opening: Opening, go_on: GoOn | None) -> Outcome | None:
        terms, results = self._manifest.search, self._progress.results
        if missing := {case.id for case in opening.study} - self._cases.keys():
            self._cases |= await self._builder.ports.cases.by_id(missing)
        start = Start(
            opening.candidate,
            opening.study,
            opening.memory,
            opening.runs,
            terms.patches,
            self._builder.order.child,
            opening.unseen,
            rewrites=set(self._manifest.may_change.values()) - {"examples", "parameters"} == {"prompt"},
            urgent=bool(self._builder.diagnosis.first),
        )
        moves = new_search(terms.strategy, start)

        def play(result: Json, after: Move | None) -> Move | Outcome:
            try:
                if result == SPENT:
                    return moves.throw(SpentError())
                is_made = result and isinstance(after, Propose | Merge)
                if result and isinstance(after, Propose):
                    self._patches.append((result[0], after))
                return moves.send(Made(result[0], frozenset(result[1])) if is_made else result)
            except StopIteration as end:
                outcome: Outcome = end.value
                return outcome

        def catch_up(result: Json, after: Move | None, place: int) -> tuple[Move | Outcome, int]:
            """The first move that has no stored result, and its place. After an upgrade the search may differ."""
            while not isinstance(move := play(result, after), Outcome):
                name = name_of(move, place)
                if isinstance(move, Run):
                    self._runs.append((move, f"{move.candidate}#{name}"))
                if place == len(results) or results[place][0] != name:
                    break
                result, after, place = results[place][1], move, place + 1
            return move, place

        (move, place), patched = await asyncio.to_thread(catch_up, None, None, 0), False
        if place < len(results) and (best := self._last_kept()) and best != opening.candidate:
            # An earlier release made other moves. Go on from what they gained, which has been paid for.
            opening = opening.model_copy(update={"candidate": best, "runs": await _runs_left(self._builder)})
            await self._kept.put(opening)
            return await _Driver(self._builder, self._kept, self._progress, self._causes).step(opening, go_on)
        is_quick = len(opening.study) <= FEW_CASES
        while not isinstance(move, Outcome):
            if patched and isinstance(move, Propose):
                if not go_on:
                    return None
                await go_on()
            patched |= isinstance(move, Propose)
            results[place:] = [(name_of(move, place), result := await self._perform(move))]
            # The scores of runs are stored anyway, so after a crash those moves are made again at no cost.
            if isinstance(move, Propose | Merge) or result == SPENT:
                await self._kept.put(self._progress)
            done = result, move, place + 1
            move, place = catch_up(*done) if is_quick else await asyncio.to_thread(catch_up, *done)
        return move

    def _last_kept(self) -> str | None:
        made = self._builder.choice.candidates
        return next((each.snapshot for each in reversed(made) if each.screening and not each.dropped), None)

    async def _perform(self, move: Move) -> Json:
        builder = self._builder
        try:
            match move:
                case Run():
                    await self._leave_half_for_the_gate()
                    return await self._run(move)
                case Propose():
                    await self._leave_half_for_the_gate()
                    return await self._propose(move)
                case Merge():
                    merged = await builder.merge(move.first, move.second)
                    return merged and [merged, []]
        except OverBudgetError as error:
            builder.choice.candidates.append(Candidate(proposer="mechanic", dropped=str(error)))
            return SPENT
        if candidate := builder.choice.find(move.candidate):
            candidate.screening, candidate.dropped = move.reason, None if move.kept else move.reason
        return None

    async def _leave_half_for_the_gate(self) -> None:
        """The first patch is always written, if the budget allows it at all."""
        builder, order, budget = self._builder, self._builder.order, self._manifest.budget
        if not any(candidate.proposer == "mechanic" for candidate in builder.choice.candidates):
            return
        spent, seconds = await builder.ports.history.spent(order.cycle)
        if spent.tokens > budget.tokens / 2:
            raise OverBudgetError("the search has used its half of `budget.tokens`")
        if budget.dollars and (spent.cost or 0) > budget.dollars / 2:
            raise OverBudgetError("the search has used its half of `budget.dollars`")
        if seconds > budget.time / 2:
            raise OverBudgetError("the search has used its half of `budget.time`")

    async def _run(self, move: Run) -> list[float | None]:
        name, among = self._runs[-1][1], [self._cases[case] for case in move.cases]
        await self._builder.evaluator.run([name], among)
        scores, usual = await self._builder.evaluator.known(name), self._builder.diagnosis.usual
        runs = [scores.get(case.score_key) for case in among]
        return [utility(self._manifest.fitness, run, usual) if run else None for run in runs]

    async def _propose(self, move: Propose) -> Json:
        builder = self._builder
        diagnosed = {failure.id: failure for failure in builder.diagnosis.failures}
        line = {builder.live, *builder.choice.ancestry(move.parent)}
        latest = await self._latest(line, move.failures)
        failures = []
        for name in move.failures:
            known = diagnosed.get(name) if move.parent == builder.live or name not in latest else None
            failures.append(known or as_failure(self._manifest, self._cases[name], latest.get(name)))
        shares = Counter(
            place for place, cause in enumerate(self._causes) for name in move.failures if name in cause.cases
        )
        causes = [self._causes[place] for place, _ in shares.most_common()]
        # The analysis is of the live version, and no longer describes what a patch has since been written for.
        patched = {name for made, asked in self._patches if made in line for name in asked.failures}
        dropped = await self._dropped(move.parent, line)
        brief = replace(
            await builder.brief(move.parent),
            cause=causes[0] if causes else group_failures(failures)[0],
            causes=[cause for cause in causes if patched.isdisjoint(cause.cases)],
            failures=failures,
            dropped=dropped,
        )
        made = await builder.propose("mechanic", PROPOSERS["mechanic"], brief, move.parent)
        seen = [*builder.diagnosis.successes, *(case for patch in dropped for case in patch.broke)]
        return made and [made, [case.id for case in seen]]

    async def _latest(self, candidates: Collection[str], cases: Collection[str]) -> dict[str, Scored]:
        """Each case's last run in this search by any of these candidates."""
        wanted, found = set(cases), dict[str, Scored]()
        for run, kept in reversed(self._runs):
            if run.candidate in candidates and (names := wanted.intersection(run.cases)):
                scores, wanted = await self._builder.evaluator.known(kept), wanted - names
                found |= {name: scored for name in names if (scored := scores.get(self._cases[name].score_key))}
        return found

    async def _dropped(self, parent: str, line: Collection[str]) -> list[DroppedPatch]:
        """The last patches to this parent that were screened out, each with some of the cases that it broke."""
        builder, found = self._builder, []
        siblings = [builder.choice.find(made) for made, asked in self._patches if asked.parent == parent]
        for sibling in [each for each in siblings if each and each.dropped][-MOST_DROPPED:]:
            ran = {name for run, _ in self._runs if run.candidate == sibling.snapshot for name in run.cases}
            after = await self._latest(
                [str(sibling.snapshot)], [name for name in ran if _is_readable(self._cases[name])]
            )
            failing = sorted(name for name, run in after.items() if not _passes(run))
            before = await self._latest(line, failing)
            broke = [
                as_failure(self._manifest, self._cases[name], after[name])
                for name in failing
                if (_passes(before[name]) if name in before else name in builder.diagnosis.passing)
            ]
            patch = changes(await builder.files(parent), await builder.files(sibling.snapshot))
            found.append(DroppedPatch(changed_lines(patch), str(sibling.dropped), broke[:MOST_BROKEN]))
        return found


def _passes(run: Scored) -> bool:
    return run.score is None or run.score >= PASS_MARK
