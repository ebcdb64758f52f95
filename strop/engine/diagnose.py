"""The first two steps of a cycle: why does the live version fail, and is that worth a change?"""

import asyncio
from contextlib import suppress

from strop.core import messages as m
from strop.core.agent.manifest import Manifest, manifest_of
from strop.core.agent.skills import by_skill, skills_of
from strop.core.agent.snapshot import Files, snapshot_hash
from strop.core.diagnose import prompt_context, scanning
from strop.core.diagnose.diagnosis import (
    FEW_FAILURES,
    NO_CASES,
    Diagnosis,
    examine,
    most_reruns,
    worth_running,
    worth_running_first,
)
from strop.core.diagnose.model_replies import Analysis, Decision, prose
from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.problems import filing
from strop.core.search.working_set import working_set
from strop.core.trial import replay_gaps
from strop.core.trial.scoring import Scored
from strop.core.values import counted
from strop.engine import evidence, judge_record, lessons, problems, prompting
from strop.engine.evaluator import Evaluator, remembering_hangs
from strop.engine.ports import CaseRunner, Ports, Session
from strop.engine.proposers import fitting
from strop.errors import OverBudgetError, RepairError
from strop.skills.ranking import behind

MOST_STUDY_CASES = 20_000
NO_FAILURE = "the live version fails no study case"


async def study_cases(ports: Ports, order: m.CycleOrder, manifest: Manifest) -> list[Case]:
    """A skill says what a good result is, so a bad one teaches something even with no input."""
    alone = await ports.cases.without_input(order.cycle, order.base) if manifest.of_skills else []
    suspected = await ports.cases.suspected(order.base) if scanning.is_studied(manifest) else []
    study = await ports.cases.study(MOST_STUDY_CASES)
    # The suspected stand first, so that where only the newest failures are read, those that people reported are.
    names = {case.id for case in suspected}
    return [*suspected, *(case for case in study if case.id not in names), *alone]


def _is_taken(step: prompting.Step, manifest: Manifest, files: Files, order: m.CycleOrder) -> bool:
    """A model's tokens are spent on a step only if the mechanic will use what comes of it."""
    by_model = manifest.models and "mechanic" in fitting(manifest, files)
    return not order.snapshot and bool(getattr(manifest.propose, step) or by_model)


async def diagnose(ports: Ports, order: m.CycleOrder) -> m.Finding:
    kept = ports.of_cycle(order.cycle)
    if not (diagnosis := await kept.get(Diagnosis)):
        await ports.history.show_step(order.cycle, "looking for the cause")
        files, decision = await ports.history.files_of(order.base), None
        async with ports.open(files, kept.scope) as session:
            # Kept, so that a retry asks the model the same question although more feedback has come.
            diagnosis = await kept.get(Diagnosis, "by rule") or await _by_rule(ports, order, session.runner)
            if diagnosis.failures and _is_taken("analysis", session.runner.manifest, files, order):
                await kept.put(diagnosis, "by rule")
                diagnosis, decision = await _by_analyst(ports, order, session, diagnosis)
            causes = diagnosis.causes
            await asyncio.to_thread(_one_skill_to_a_cause, session.runner.manifest, files, diagnosis)
            if decision:
                await kept.put(decision.renumbered(causes, diagnosis.causes))
            has_cases = diagnosis.failures or diagnosis.passing or order.snapshot
            record = await judge_record.review(ports, session) if has_cases and not order.told else None
            if record and record.standing == "disagrees":
                await ports.history.log(record.judge, "judge_disagrees", record.text(), cycle=order.cycle)
        await kept.put(diagnosis)
        if not order.snapshot:
            await evidence.note_diagnosed(ports, diagnosis)
    await problems.file(ports, order, diagnosis)
    if not diagnosis.failures and not order.snapshot:
        if diagnosis.ignored:
            return m.Finding(stop="the live version fails only on problems that are ignored")
        return m.Finding(stop="; ".join(diagnosis.notes) or NO_FAILURE)
    return m.Finding(
        summary=f"{counted(diagnosis.failure_count, 'failure')}, {counted(len(diagnosis.causes), 'cause')}"
    )


async def _by_rule(ports: Ports, order: m.CycleOrder, runner: CaseRunner) -> Diagnosis:
    manifest, live, kept = runner.manifest, snapshot_hash(runner.base), ports.of_cycle(order.cycle)
    until = (await ports.cases.marks()).cases
    study = await study_cases(ports, order, manifest)
    runner.learn_labels(study)
    known = await problems.known(ports, order)
    ignored = filing.ignored_cases(known).intersection(case.id for case in study)
    study = working_set(
        [case for case in study if case.id not in ignored],
        lambda case: case.failed_on is not None,
        manifest.budget.runs,
    )
    diagnosed = (await evidence.reach(ports)).diagnosed
    tried, _ = await evidence.tried(ports, manifest, order.base, study)

    async def show(progress: str) -> None:
        await ports.history.show_step(order.cycle, f"looking for the cause: {progress}")

    async with (
        remembering_hangs(runner, kept),
        Evaluator(runner, ports.history, kept, await kept.runs_spent(), show) as evaluator,
    ):
        if manifest.runnable and not order.snapshot:
            untried = [case for case in study if case.score_key not in tried]
            first = unknown = worth_running(manifest, untried, order.base)
            older = {}
            if until > diagnosed and "mechanic" in fitting(manifest, runner.base):
                # The search remembers the cases that an earlier cycle had, and may have fixed them by now.
                old = {case.score_key for case in study if case.seq <= diagnosed and case.failed_on is None}
                older = {key: tried.pop(key) for key in old & tried.keys()}
                first = worth_running_first(unknown, diagnosed, len(tried))
            if not tried and (stop := await _why_unscorable(evaluator, runner.base, study, first)):
                return Diagnosis(notes=[stop])
            await evaluator.run([live], first)
            if older or len(first) < len(unknown):
                found = examine(manifest, study, tried | await evaluator.known(live), order.base)
                if found.failure_count < FEW_FAILURES:
                    tried |= older
                    await evaluator.run([live], unknown)
        elif manifest.runnable and not order.told:
            # Nothing is searched for, but the report names failures, and a correction may have come with no output.
            known_to_fail = [case for case in study if case.failed_on == order.base]
            with suppress(OverBudgetError):
                await evaluator.run([live], worth_running(manifest, known_to_fail, order.base))
        scores = tried | await evaluator.known(live)
    diagnosis = examine(manifest, study, scores, order.base)
    if ignored_too := await problems.set_aside(ports, order, known, diagnosis):
        diagnosis = examine(manifest, [case for case in study if case.id not in ignored_too], scores, order.base)
    diagnosis.until, diagnosis.ignored = until, sorted(ignored | ignored_too)
    is_clear = not (diagnosis.failures or diagnosis.ignored or order.snapshot)
    if is_clear and (failing := await _held_out_failures(ports, order, runner)):
        advice = (
            f"{NO_FAILURE}, but it fails {counted(failing, 'held-out case')}, which no proposer may see. Send a "
            "failure of the same kind in other words, or fix it yourself and test that with `strop propose`"
        )
        diagnosis.notes = [advice, *(note for note in diagnosis.notes if note != NO_CASES)]
        await ports.history.log(f"held out from v{order.base}", "advice", advice, cycle=order.cycle)
    if study and not manifest.of_skills and (unusable := await ports.cases.count_without_input(order.cycle)):
        diagnosis.notes.append(
            f"{counted(unusable, 'failure')} could not be used: feedback needs an `input` or a `run`"
        )
    fitness = diagnosis.fitness
    fitness.production_runs, fitness.production_failures = await ports.cases.production(order.base)
    runs = {case.id: case.run for case in study if case.run and case.failed_on == order.base}
    steps = await ports.cases.steps_of([runs[f.id] for f in diagnosis.failures if f.id in runs])
    for failure in diagnosis.failures:
        failure.steps = steps.get(runs.get(failure.id, ""), failure.steps)
    return diagnosis


async def _held_out_failures(ports: Ports, order: m.CycleOrder, runner: CaseRunner) -> int:
    """Only the owner is told. The runs are kept for as long as this version is live."""
    manifest, live = runner.manifest, snapshot_hash(runner.base)
    held = await ports.cases.unseen(after=None, with_expected=False, limit=most_reruns(manifest))
    if (known := sum(case.failed_on == order.base for case in held)) or not manifest.runnable:
        return known
    held = [case for case in held if case.labelled and case.scorable(manifest)][: most_reruns(manifest)]
    kept, spent = ports.checkpoints(evidence.scope_of(live, live)), await ports.of_cycle(order.cycle).runs_spent()
    async with Evaluator(runner, ports.history, kept, spent) as evaluator:
        with suppress(OverBudgetError):
            await evaluator.run([live], held)
        runs = await evaluator.known(live)
    scores = [runs[case.score_key].score for case in held if case.score_key in runs]
    return sum(score is not None and score < PASS_MARK for score in scores)


async def _why_unscorable(evaluator: Evaluator, files: Files, study: list[Case], unknown: list[Case]) -> str | None:
    """Run a few cases first, since nothing is worth paying for if missing recordings cut nearly all of them short."""
    live, due = snapshot_hash(files), {case.id for case in unknown}
    usable = [case for case in (study if replay_gaps.may_call_tools(files) else unknown) if case.input is not None]
    usable = [case for case in usable if case.scorable(evaluator.manifest)] or usable
    # Those that are to be run anyway go first, in the order of their hashes, which favours no source or age.
    waiting = sorted(usable, key=lambda case: (case.id not in due, case.id))[: replay_gaps.MOST_TRIED]
    runs: list[Scored] = []
    while size := replay_gaps.still_needed(runs, len(usable)):
        if not (batch := waiting[len(runs) :][:size]):
            return replay_gaps.too_few(runs)
        # A failure from production is studied as it happened, so its run here is kept apart.
        for name, is_due in ((live, True), (f"{live}#replay", False)):
            cases = [case for case in batch if (case.id in due) == is_due]
            if not await evaluator.run([name], cases):
                return None
            runs += [(await evaluator.known(name))[case.score_key] for case in cases]
    return replay_gaps.undeclared_model(runs)


async def _by_analyst(
    ports: Ports, order: m.CycleOrder, session: Session, diagnosis: Diagnosis
) -> tuple[Diagnosis, Decision | None]:
    manifest, files = session.runner.manifest, session.runner.base
    learned = await lessons.for_step(ports.history, ports.of_cycle(order.cycle), manifest)
    task, notes = await asyncio.to_thread(prompt_context.for_analysis, manifest, files, diagnosis, learned)
    if known := filing.for_analyst(await problems.known(ports, order)):
        task["known_problems"] = known

    async def check(analysis: Analysis) -> None:
        if fault := analysis.fault([failure["id"] for failure in task["failures"]]):
            raise RepairError(fault)

    analysis = await prompting.ask(session, "analysis", task, Analysis, check, model="analysis")
    diagnosis = analysis.applied_to(diagnosis)
    diagnosis.notes += notes
    return diagnosis, None if manifest.decides_apart else analysis.decision()


def _one_skill_to_a_cause(manifest: Manifest, files: Files, diagnosis: Diagnosis) -> None:
    if manifest.of_skills and len(skills := skills_of(manifest, files)) > 1:
        found = {f.id: behind(skills, f.key, f.input, f.output or f.comment)[0] for f in diagnosis.failures}
        diagnosis.causes = by_skill(diagnosis.causes, found)


async def decide(ports: Ports, order: m.CycleOrder) -> m.Finding:
    kept, files = ports.of_cycle(order.cycle), await ports.history.files_of(order.base)
    if not _is_taken("judge", manifest_of(files), files, order):
        return m.Finding()
    if not (decision := await kept.get(Decision)):
        await ports.history.show_step(order.cycle, "deciding whether to act")
        decision = await _decision(ports, order, files)
        decision.reason, decision.advice = prose(decision.reason), prose(decision.advice)
        await kept.put(decision)
    decision = await problems.steer(ports, order, decision)
    advice = decision.advice and f" Advice for the owner: {decision.advice}"
    if advice:
        await ports.history.log(order.child, "advice", advice.strip(), cycle=order.cycle)
    if decision.outcome == "do_nothing":
        return m.Finding(stop=f"do nothing: {decision.reason}{advice}")
    return m.Finding(summary=decision.reason)


async def _decision(ports: Ports, order: m.CycleOrder, files: Files) -> Decision:
    kept, manifest = ports.of_cycle(order.cycle), manifest_of(files)
    diagnosis = await kept.get(Diagnosis) or Diagnosis()
    learned = await lessons.for_step(ports.history, kept, manifest)
    if not diagnosis.causes:
        return Decision(outcome="do_nothing", reason=f"no cause was found. {diagnosis.unexplained}")

    async def check(decision: Decision) -> None:
        if fault := decision.fault(len(diagnosis.causes)):
            raise RepairError(fault)

    task = await asyncio.to_thread(prompt_context.for_judge, manifest, files, diagnosis, learned)
    async with ports.open(files, kept.scope) as session:
        return await prompting.ask(session, "judge", task, Decision, check, model="judge")
