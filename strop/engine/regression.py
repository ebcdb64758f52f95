"""Trying a proposal or a new version on the problems' cases: which does it mend, and which does it bring back?

These are study cases, and their runs are kept apart from a trial's, so they are never evidence of gain.
"""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from strop.core import messages as m
from strop.core.agent.manifest import MANIFEST, Manifest, manifest_of
from strop.core.agent.snapshot import Files, snapshot_hash
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.diagnose.model_replies import Decision
from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.guard.owner_changes import changes_models
from strop.core.problems import checking
from strop.core.problems.filing import LEAST_TO_RETURN
from strop.core.problems.problem import MOST_EXAMPLES, Check, Problem, standing
from strop.core.trial import pairing
from strop.core.trial.gate import Evidence
from strop.core.trial.scoring import Scored
from strop.core.values import counted
from strop.engine.evaluator import Evaluator
from strop.engine.evidence import scope_of
from strop.engine.ports import Checkpoints, Ports
from strop.engine.trial import Match
from strop.errors import OverBudgetError

MOST_READ_FOR_LABELS = 2_000


class _Side:
    """One snapshot, started only when it first has a case to run. `terms` are the files that say how it is scored."""

    def __init__(self, ports: Ports, snapshot: str, terms: Files, kept: Checkpoints, account: str, spent: int) -> None:
        self._ports, self._terms, self._kept, self._account, self._spent = ports, terms, kept, account, spent
        self._evaluator: Evaluator | None = None
        self.snapshot, self.manifest, self.stack = snapshot, manifest_of(terms), AsyncExitStack()

    async def run(self, cases: Sequence[Case], draw: int = 0) -> list[Scored]:
        """Raises OverBudgetError. A first draw is taken from the trial where that has graded the answer by itself."""
        name = f"{self.snapshot}#problems {draw}"
        tried = {} if draw else await self._kept.scores(self.snapshot)
        known = {c.score_key: tried[c.score_key] for c in cases if c.score_key in tried and self._is_graded(c)}
        known |= await self._kept.scores(name)
        if unmet := [case for case in cases if case.score_key not in known]:
            evaluator = await self._started()
            evaluator.runs_left = self.manifest.budget.runs - self._spent - await self._kept.runs_spent()
            if not await evaluator.run([name], unmet):
                raise OverBudgetError("`budget.runs` ran out")
            known |= await evaluator.known(name)
        return [known[case.score_key] for case in cases]

    def _is_graded(self, case: Case) -> bool:
        return self.manifest.scorer != "judge" or case.has_reference

    async def _started(self) -> Evaluator:
        if not self._evaluator:
            ports = self._ports
            runner = (await self.stack.enter_async_context(ports.open(self._terms, self._account))).runner
            runner.learn_labels(await ports.cases.study(MOST_READ_FOR_LABELS))
            self._evaluator = await self.stack.enter_async_context(Evaluator(runner, ports.history, self._kept, 0))
        return self._evaluator


def _passes(run: Scored) -> bool:
    return (run.score or 0) >= PASS_MARK and not run.unrecorded


def _fails(run: Scored) -> bool:
    """A run that could not be scored neither passes nor fails."""
    return run.score is not None and run.score < PASS_MARK and not run.unrecorded


async def _usable(ports: Ports, manifest: Manifest, problems: Sequence[Problem], names: Sequence[str]) -> list[Case]:
    """A suspected run is stored as no case of its own, so it is read again as its diagnosis had it.

    An unrated run's case lapses when the sample moves on or the run expires. It still guards the fix that it proved.
    """
    found = await ports.cases.by_id(names) if manifest.runnable else {}
    members = [each.cases[name] for each in problems for name in found if name in each.cases]
    for version in {member.version for member in members if member.suspected_run}:
        found |= {case.id: case for case in await ports.cases.suspected(version) if case.id in found}
    guards = {
        name
        for problem in problems
        for check in problem.checks
        for name in check.cases
        if name in problem.cases and problem.cases[name].suspected_run
    }
    usable = [case for name in names if (case := found.get(name)) and case.scorable(manifest) and not case.struck]
    return [case for case in usable if not case.retired or case.unrated or case.id in guards]


async def _suspects(
    ports: Ports, new: _Side, problems: Sequence[Problem], fixed: Mapping[int, Sequence[str]]
) -> dict[int, list[Case]]:
    """The fixed problems that fail most of their regression cases at the first draw."""
    usable = {
        case.id: case
        for case in await _usable(ports, new.manifest, problems, [n for each in fixed.values() for n in each])
    }
    cases = {number: [name for name in names if name in usable] for number, names in fixed.items()}
    first = checking.first_round(cases)
    runs = await new.run([usable[name] for name in first])
    failed = {name for name, run in zip(first, runs, strict=True) if not _passes(run)}
    found: dict[int, list[Case]] = {}
    for number, names in cases.items():
        if failed.intersection(names) and len(found) < checking.MOST_REPEATED:
            own = [usable[name] for name in names]
            if checking.is_most(sum(not _passes(run) for run in await new.run(own)), len(own)):
                found[number] = own
    return found


async def _brings_back(old: _Side, new: _Side, cases: Sequence[Case]) -> bool:
    """Most of them break, each as repeatably as a critical case has to."""
    broken, undecided = 0, list(cases)
    draws: dict[str, list[tuple[Scored, Scored]]] = {case.id: [] for case in cases}
    while not checking.is_most(broken, len(cases)) and checking.is_most(broken + len(undecided), len(cases)):
        draw = len(draws[undecided[0].id])
        runs = [await side.run(undecided, draw) for side in (old, new)]
        for case, before, after in zip(list(undecided), *runs, strict=True):
            draws[case.id].append((before, after))
            if (found := pairing.is_broken(case, draws[case.id])) is not None:
                broken += found
                undecided.remove(case)
    return checking.is_most(broken, len(cases))


async def _try(ports: Ports, problem: Problem, old: _Side, new: _Side) -> Check:
    """It is mended if the new side passes the latest failures, and the old side really does fail them."""
    cases = await _usable(ports, new.manifest, [problem], problem.examples)
    cases = (
        cases or (await _usable(ports, new.manifest, [problem], [*problem.cases][-4 * MOST_EXAMPLES :]))[:MOST_EXAMPLES]
    )
    if not cases:
        return Check(snapshot=new.snapshot, mends=None)
    failed = Check(snapshot=new.snapshot, mends=False)
    if not any(map(_passes, await new.run(cases[:2]))):
        return failed
    passed = [case for case, run in zip(cases, await new.run(cases), strict=True) if _passes(run)]
    if len(passed) < checking.LEAST_MENDED * len(cases):
        return failed
    passed = passed[: checking.REGRESSION_CASES]
    won = [case for case, run in zip(passed, await old.run(passed), strict=True) if not _passes(run)]
    if not checking.is_most(len(won), len(passed)):
        return Check(snapshot=new.snapshot, mends=None)
    if len(won) < checking.REGRESSION_CASES and not all(map(_passes, await new.run(won, 1))):  # so few may be luck
        return failed
    return Check(snapshot=new.snapshot, mends=True, cases=[case.id for case in won])


async def _note(ports: Ports, checks: Mapping[int, Check]) -> None:
    if ports.problems and checks:
        async with ports.problems.changing() as problems:
            for problem in problems:
                if problem.id in checks and problem.summary:
                    problem.note(checks[problem.id])


@asynccontextmanager
async def _sides(ports: Ports, match: Match, spent: int) -> AsyncIterator[tuple[_Side, _Side]]:
    """The base version scores both, though a person's proposal may run on other models.

    The runs made so far are `spent` and all that the trial's scope holds.
    """
    base, files = [await ports.history.files(name) for name in (match.base, match.challenger)]
    kept = ports.checkpoints(scope_of(match.base, match.challenger))
    terms = {**base, MANIFEST: files[MANIFEST]} if changes_models(base, files) else base
    old = _Side(ports, match.base, base, kept, match.account, spent)
    new = _Side(ports, match.challenger, terms, kept, match.account, spent)
    async with old.stack, new.stack:
        yield old, new


async def brought_back(ports: Ports, match: Match, spent: int) -> tuple[Problem, list[Case]] | None:
    """The first fixed problem that the proposal brings back, with its regression cases. Raises OverBudgetError."""
    if not ports.problems or not (problems := await ports.problems.all()):
        return None
    if not (fixed := checking.fixed(problems, await ports.problems.releases(), match.challenger)):
        return None
    async with _sides(ports, match, spent) as (old, new):
        for number, cases in (await _suspects(ports, new, problems, fixed)).items():
            if await _brings_back(old, new, cases):
                return next(problem for problem in problems if problem.id == number), cases
    return None


async def failing_again(
    ports: Ports, order: m.CycleOrder, problems: Sequence[Problem], doubted: Mapping[int, Sequence[str]]
) -> list[int]:
    """The fixed problems whose regression cases the live version now fails, every one of them twice.

    A problem can come back with no new version, as when the agent's model changes, and with nobody reporting it.
    """
    found: list[int] = []
    if not doubted:
        return found
    kept, files = ports.of_cycle(order.cycle), await ports.history.files_of(order.base)
    live = _Side(ports, snapshot_hash(files), files, kept, kept.scope, 0)
    async with live.stack:
        with suppress(OverBudgetError):
            for number, names in doubted.items():
                cases = await _usable(ports, live.manifest, problems, names)
                if len(cases) < LEAST_TO_RETURN or not all(map(_fails, await live.run(cases))):
                    continue
                if all(map(_fails, await live.run(cases, 1))):
                    found.append(number)
    return found


async def refuse(match: Match, judgement: m.Judgement, problem: Problem, cases: Sequence[Case]) -> m.Judgement:
    reason = (
        f"it brings back {problem.name}, which has {counted(len(cases), 'regression case')}. To allow that, "
        "ignore the problem or retire those cases, and propose the change again"
    )
    found = {"verdict": "worse", "reason": reason, "clean": False}
    if evidence := await match.record.get(Evidence):
        await match.record.put(evidence.model_copy(update=found | {"more_cases": None, "brings_back": problem.id}))
    return judgement.model_copy(update=found | {"lesson": f"it brought back {problem.name}"})


async def note_mended(ports: Ports, match: Match, spent: int) -> None:
    """With the runs that the trial has left."""
    if not ports.problems or not (problems := await ports.problems.all()):
        return
    aimed, checks = await _aimed_at(match.record), {}
    async with _sides(ports, match, spent) as (old, new):
        for problem in checking.untried(problems, await ports.problems.releases(), match.challenger, aimed):
            check = Check(snapshot=match.challenger, mends=None)
            with suppress(OverBudgetError):
                check = await _try(ports, problem, old, new)
            if problem.id in aimed or check.mends is not None:
                checks[problem.id] = check.model_copy(update={"cycle": match.cycle, "aimed": problem.id in aimed})
    await _note(ports, checks)


async def _aimed_at(record: Checkpoints) -> Collection[int | None]:
    diagnosis, decision = await record.get(Diagnosis) or Diagnosis(), await record.get(Decision)
    return {cause.problem for cause in (decision.chosen(diagnosis) if decision else diagnosis.causes)}


async def check_version(ports: Ports, order: m.TrialOrder) -> m.Judgement:
    """What no gate has found out about a version that went live, such as an owner's edit. This reverts nothing."""
    assert ports.problems and order.version
    problems, versions = await ports.problems.all(), await ports.history.versions()
    version, releases = versions[order.version], (await ports.problems.releases()).as_of(order.version)
    kept, checks = ports.checkpoints(f"problems on {version.snapshot}"), {}

    async def side(number: int) -> _Side:
        """Each version is scored by its own manifest, since an owner's edit may change that."""
        return _Side(ports, versions[number].snapshot, await ports.history.files_of(number), kept, order.child, 0)

    async with (new := await side(version.number)).stack:
        with suppress(OverBudgetError):
            fixed = {} if version.cycle else checking.fixed(problems, releases, version.snapshot)
            suspects = await _suspects(ports, new, problems, fixed)
            for problem in (each for each in problems if each.id in suspects):
                async with (old := await side(standing(problem, releases).known_in or order.base)).stack:
                    if await _brings_back(old, new, suspects[problem.id]):
                        broken = [case.id for case in suspects[problem.id]]
                        await _note(ports, {problem.id: Check(snapshot=version.snapshot, mends=False, cases=broken)})
            for problem in checking.untried(problems, releases, version.snapshot):
                failing = problem.sightings[-1].version if problem.sightings else order.base
                async with (old := await side(standing(problem, releases).known_in or failing)).stack:
                    if (check := await _try(ports, problem, old, new)).mends is not None:
                        checks[problem.id] = check.model_copy(update={"cycle": version.cycle})
    await _note(ports, checks)
    return m.Judgement(verdict="unsure", reason=f"v{version.number} has met the problems' cases")
