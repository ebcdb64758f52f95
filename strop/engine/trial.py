"""A paired trial of one snapshot against another, run until the gate is sure or the cases are used up."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from strop.core import messages as m
from strop.core.agent.manifest import MANIFEST, Manifest, manifest_of
from strop.core.agent.manifest_schema import Fitness, Publish
from strop.core.agent.snapshot import Files, snapshot_hash
from strop.core.announcements import Growth
from strop.core.explain.cycle_summary import reason_with_loss
from strop.core.feedback.cases import Case
from strop.core.guard.code import shape_change
from strop.core.guard.owner_changes import changes_models
from strop.core.trial import baselines, pairing, sampling, spot_checks, weighting
from strop.core.trial.fitness import Assessment, Runs, assess
from strop.core.trial.gate import Evidence, Pair, next_look, weigh
from strop.core.trial.judge_record import judge_id, rubric_of
from strop.core.trial.owner_edits import SuiteEdit, by_either
from strop.core.trial.recap import Course, Met, differences
from strop.core.trial.scoring import Result, Scored, ScorerError, needs_expected
from strop.core.trial.used_cases import used_between
from strop.core.values import Json, clip, counted, digest
from strop.engine import scorer_check
from strop.engine.evaluator import Evaluator, RunsCases
from strop.engine.evidence import scope_of
from strop.engine.judge import background
from strop.engine.ports import CaseRunner, Checkpoints, Ports, Program, Version
from strop.engine.scoring import LONGEST_KEPT
from strop.errors import OverBudgetError
from strop.importing import suite_of

MOST_STUDIED = 10_000  # the newest study cases, among which near-duplicates are looked for


@dataclass(frozen=True)
class Match:
    base: str
    challenger: str
    record: Checkpoints  # where the evidence is kept
    account: str  # what its tokens are counted against
    watched: Version | None = None  # the challenger is this published version
    cycle: int | None = None  # or it is this cycle's proposal
    after: int | None = None  # and no case with a later `seq` has shaped it
    study_failures: Sequence[str] = ()
    shows_fixes: bool = True  # it runs the `study_failures` that are no complaints too
    runs_spent: int = 0
    caution: float = 1.0  # `trial.alpha` is divided by this
    told: bool = False  # the owner's word has no gain to prove, and meets only the critical cases
    live: int | None = None  # the number of the base version, whose suspected runs may have shaped a proposal


async def play(ports: Ports, match: Match) -> m.Judgement:
    old, new = [await ports.history.files(name) for name in (match.base, match.challenger)]
    manifest, edit = manifest_of(old), None
    if match.watched and not match.watched.cycle:
        edit = await asyncio.to_thread(lambda: SuiteEdit.of(suite_of(old), suite_of(new)))
        if manifest.runnable and needs_expected(manifest):  # the edit's scorer may do with fewer answers
            manifest = manifest_of(new)
    marks = await ports.cases.marks()  # before the cases, so that none that comes now is missed
    unseen, first = await _draw(ports, match, manifest, edit)
    used = used_between(old, new)
    unseen = [case for case in unseen if case.id not in used]
    studied = await ports.cases.by_id(used) if unseen and used and not match.watched else {}
    if unseen and not match.watched:
        studied |= {case.id: case for case in await ports.cases.study(MOST_STUDIED, match.after)}
        for case in await ports.cases.suspected(match.live) if match.live else ():
            if match.after is None or case.seq <= match.after:
                studied.setdefault(case.id, case)
    strata = await ports.cases.strata(unseen, list(studied.values()))
    unseen = [case for case in unseen if case.id in strata.units]
    first = [case for case in first if case.critical or case.id not in strata.units]  # evidence comes in random order
    scope = ports.checkpoints(scope_of(match.base, match.challenger))

    async def show(runs: str) -> None:
        if match.cycle:
            await ports.history.show_step(match.cycle, f"trial: {runs}")

    async with (
        _open(ports, match, old, new, edit, [*first, *unseen]) as runner,
        _on_own_models(ports, match, old, new, runner) as runs,
        Evaluator(runs, ports.history, scope, match.runs_spent, show) as evaluator,
    ):
        trial = _Trial(
            ports, match, manifest, evaluator, strata, weighting.in_order(unseen, strata.units, match.challenger), first
        )
        await trial.run()
        if not isinstance(runner, _EditRunner):
            await trial.check_scorer(runner)
    return await trial.conclude(marks)


class _Trial:
    def __init__(
        self,
        ports: Ports,
        match: Match,
        manifest: Manifest,
        evaluator: Evaluator,
        strata: weighting.Weighting,
        unseen: Sequence[Case],
        first: Sequence[Case],
    ) -> None:
        self._history, self._match, self._manifest, self._evaluator = ports.history, match, manifest, evaluator
        self._strata, self._unseen, self._first = strata, unseen, first
        self._cases = {case.id: case for case in (*first, *unseen)}
        self._sides, self._alpha = [match.base, match.challenger], manifest.trial.alpha / match.caution
        self._spot_checks = ports.spot_checks if match.cycle and manifest.scorer == "judge" else None
        # A watch looks for harm to the score. The objective and the floors are terms for proposals.
        self._terms = Fitness() if match.watched else manifest.fitness
        self._by_score = self._terms == Fitness()
        self._pairs: dict[str, Pair] = {}
        self._broken: dict[str, bool] = {}  # of the critical cases
        self._stopped: str | None = None  # which budget ran out
        self._earlier = Met()
        self._doubts: list[str] = []  # about the scorer
        self._live: Mapping[str, Scored] = {}
        self._proposal: Mapping[str, Scored] = {}

    async def run(self) -> None:
        match = self._match
        self._live, self._proposal = [await self._evaluator.known(side) for side in self._sides]
        self._earlier = await match.record.get(Met) or Met()
        # Until the first verdict, the course is kept at every look, for whoever watches. After it, only with a verdict.
        is_shown = match.cycle and not await match.record.get(Evidence)
        await self._run_critical([case for case in self._first if case.critical])
        await self._run([case for case in self._first if case.critical or case.complaint])
        evidence = self._look([*self._first, *self._unseen]).evidence
        unmet = [case for case in self._unseen if case.id not in self._pairs]
        while unmet and not self._stopped and evidence.verdict == "unsure":
            met = len(self._unseen) - len(unmet)
            if match.cycle:
                await self._history.show_step(match.cycle, f"trial: {met:,} of at most {len(self._unseen):,} cases")
            if is_shown:
                await match.record.put(self._course(list(self._pairs.values())))
            if not (size := self._next_batch(evidence, met, len(unmet))):
                break
            batch, unmet = unmet[:size], unmet[size:]
            await self._run(batch)
            evidence = self._look(batch).evidence
        if not self._stopped:  # these only show what was fixed, so they get what the evidence has left of the budget
            with suppress(OverBudgetError):
                await self._evaluator.run(self._sides, self._first if match.shows_fixes else [])
            self._look(self._first)

    async def check_scorer(self, runner: CaseRunner) -> None:
        """Only where the score could publish a proposal."""
        match, terms = self._match, self._terms
        if match.watched or match.told or terms.objective in terms.metrics:
            return
        verdict = self._look([], last=True).evidence.verdict
        if verdict == "worse" or (verdict == "unsure" and self._manifest.publish.unsure == Publish().unsure):
            return
        met = [(case, self._proposal[case.score_key]) for case in map(self._cases.__getitem__, self._pairs)]
        cases = digest(match.base, match.challenger, sorted(case.score_key for case, _ in met))
        if (kept := await match.record.get(baselines.Doubts)) and kept.cases == cases:
            self._doubts = kept.concerns
            return
        try:
            self._doubts = await scorer_check.check(runner, met, "the proposal")
            if self._doubts and (more := await self._meet_rare_answers()):
                self._doubts = await scorer_check.check(runner, [*met, *more], "the proposal")
            await match.record.put(baselines.Doubts(cases=cases, concerns=self._doubts))
        except OverBudgetError as error:
            self._doubts = self._doubts or [f"the scorer could not be checked: {error}"]

    async def _meet_rare_answers(self) -> list[baselines.Met]:
        """A short trial may have met only the commonest answer. These runs are chosen, and so are no evidence."""
        met = [self._cases[name] for name in self._pairs]
        rare = baselines.rare([case for case in self._unseen if case.id not in self._pairs], met)
        await self._evaluator.run([name := f"{self._match.challenger}#baselines"], rare)
        runs = await self._evaluator.known(name)
        return [(case, runs[case.score_key]) for case in rare if case.score_key in runs]

    async def _run_critical(self, undecided: Sequence[Case]) -> None:
        """Whatever the budget. Every draw is kept, so a trial that is taken up again comes to the same view."""
        draws: list[list[dict[str, Scored]]] = []
        while undecided:
            names = [f"{side}#{len(draws)}" if draws else side for side in self._sides]
            await self._evaluator.run(names, undecided, must=True)
            draws.append([await self._evaluator.known(name) for name in names])
            for case in undecided:
                found = pairing.is_broken(case, [(live[case.score_key], new[case.score_key]) for live, new in draws])
                self._broken |= {} if found is None else {case.id: found}
            undecided = [case for case in undecided if case.id not in self._broken]

    async def _run(self, batch: Sequence[Case]) -> None:
        try:
            if not await self._evaluator.run(self._sides, batch):
                self._stopped = f"the budget of {counted(self._manifest.budget.runs, 'run')} (`budget.runs`) ran out"
        except OverBudgetError as error:
            self._stopped = str(error)

    def _next_batch(self, evidence: Evidence, met: int, unmet: int) -> int:
        """The gate knows when the score is hopeless, but not when a floor or another objective is."""
        size = next_look(evidence, met, unmet, max(self._evaluator.runs_left, 2)) if self._by_score else met // 4 + 1
        to_draw_from = spot_checks.LEAST_PAIRS - met if self._spot_checks else 0
        return size and max(size, self._manifest.trial.concurrency * 4, to_draw_from)

    def _look(self, at: Sequence[Case], *, last: bool = False) -> Assessment:
        """Take in those of these cases that both sides have met, and weigh all the evidence so far."""
        live, proposal, pairs = self._live, self._proposal, self._pairs
        for case in at:
            if (key := case.score_key) in live and key in proposal:
                pair = self._strata.paired(case, live[key], proposal[key])
                pairs[case.id] = replace(pair, broken=self._broken.get(case.id, False))
        pool = self._strata.pool(pairs)
        evidence = weigh(list(pairs.values()), pool, self._alpha)
        if self._by_score:
            return Assessment(evidence, {}, [], [])
        keys = {name: self._cases[name].score_key for name, pair in pairs.items() if pair.held_out and pair.scored}
        runs = [
            Runs(pairs[name], *pairing.as_counted(pairs[name], live[key], proposal[key])) for name, key in keys.items()
        ]
        return assess(self._terms, evidence, runs, pool, last=last)

    def _course(self, pairs: Sequence[Pair]) -> Course:
        return Course.of(pairs, self._strata.pool(self._pairs), self._alpha, self._earlier)

    async def conclude(self, marks: m.Marks) -> m.Judgement:
        found, live, proposal = self._look([], last=True), self._live, self._proposal
        evidence = found.evidence
        evidence.reason = self._reason(evidence)
        await self._keep(found)
        broken = " and ".join(limit.partition(" (")[0] for limit in found.broken)
        return m.Judgement(
            verdict=evidence.verdict,
            reason=reason_with_loss(evidence),
            clean=evidence.clean,
            lesson=f"it broke {broken}" if broken else None,
            concerns=[
                *self._doubts,
                *filter(None, [shape_change(_outputs(live), _outputs(proposal))]),
                *(f"the floor on {name} could not be measured" for name in found.unmeasured),
                *pairing.concerns(self._manifest, list(self._cases.values()), live, proposal),
            ],
            marks=marks,
            wealth=evidence.wealth,
            lead=evidence.won - evidence.lost,
            after=(after := self._match.after),
            later=0 if after is None else sum(c.seq > after and c.id in self._pairs for c in self._unseen),
        )

    def _reason(self, evidence: Evidence) -> str:
        reason, live, proposal = evidence.reason, self._live, self._proposal
        if self._match.told and not evidence.broken_critical:
            reason = f"the owner's word needs no proof of gain; {counted(len(self._pairs), 'critical case')} tried"
        if not self._manifest.runnable:
            reason = "the agent has no `entry` or `command` to try"
        elif self._manifest.uses_skill_runner and not self._cases:
            reason = "there is no case to try the skill on: a result needs an `input` to become one"
        if evidence.verdict == "unsure" and self._stopped:
            reason = f"{reason}; {self._stopped}" if self._pairs else f"no case was tried: {self._stopped}"
        if evidence.broken_critical:
            reason += f", such as {clip(self._cases[evidence.broken_critical[0]].input)!r}"
        if fault := next((s.scorer_error for side in (proposal, live) for s in side.values() if s.scorer_error), None):
            reason += f"; scorer error: {clip(fault.strip().splitlines()[-1], 200)}"
        return reason + pairing.caveats(list(self._cases.values()), live, proposal)

    async def _keep(self, found: Assessment) -> None:
        growth = _growth(list(self._live.values()), list(self._proposal.values()))
        growth.metrics = {name: found.means[name] for name in self._terms.metrics if name in found.means}
        if cycle := self._match.cycle:
            played = self._earlier.in_order(self._pairs.values())
            kept: list[m.Checkpoint] = [found.evidence, self._course(played), Met(cases=[pair.case for pair in played])]
            await self._history.keep_trial(cycle, kept, differences(played, self._cases, self._live, self._proposal))
            await self._draw_spot_checks(cycle, played)
        else:
            await self._match.record.put(found.evidence)
        await self._match.record.put(growth)

    async def _draw_spot_checks(self, cycle: int, played: Sequence[Pair]) -> None:
        if store := self._spot_checks:
            name, judge = spot_checks.trial_name(*self._sides), judge_id(self._manifest)
            strata, runs = self._strata.pool(self._pairs).as_played(played), (self._live, self._proposal)
            drawn = await store.of_trial(name)
            shown = partial(background, rubric=rubric_of(self._manifest))
            await store.add(name, cycle, spot_checks.draw(name, judge, played, strata, self._cases, runs, drawn, shown))


async def _draw(
    ports: Ports, match: Match, manifest: Manifest, edit: SuiteEdit | None
) -> tuple[list[Case], list[Case]]:
    """The unseen cases, and those to run first: critical ones and a few of the complaints studied."""
    if not manifest.runnable:
        return [], []
    unseen, first, watched = [], {}, match.watched
    if not match.told:
        after, limit = watched.cases_known if watched else match.after, manifest.trial.max_cases
        unseen = await ports.cases.unseen(after=after, with_expected=needs_expected(manifest), limit=limit)
        judged = await _can_judge(ports, match, manifest, unseen)
        # A changed answer proves no harm, and harm is all that a watch looks for.
        unseen = sampling.for_trial(manifest, unseen, judged=judged, references=not watched)
        first = await ports.cases.by_id(match.study_failures)
    first |= {case.id: case for case in await ports.cases.critical()}

    def is_current(case: Case) -> bool:
        return not (edit and watched and edit.outdates(case, watched.number))

    usable = [case for case in first.values() if case.scorable(manifest) and not case.retired]
    return [*filter(is_current, unseen)], [*filter(is_current, usable)]


async def _can_judge(ports: Ports, match: Match, manifest: Manifest, unseen: Sequence[Case]) -> bool:
    """Whether the scorer can grade a run that nobody rated.

    An owner's scorer is shown a few real answers, the same ones on the wrong inputs, and empty ones.
    """
    # The oldest, so that a trial which is taken up again comes to the same view.
    oldest = sorted((case for case in unseen if case.unrated), key=lambda case: case.seq)[: sampling.PROBES]
    if not manifest.scorer_file or not oldest:
        return manifest.scorer == "judge"
    real = [case.output for case in oldest]
    answers = {"real": real, "swapped": real[1:] + real[:1], "empty": [type(answer)() for answer in real]}
    async with ports.open(await ports.history.files(match.base), match.record.scope) as session:

        async def score(case: Case, answer: Json, name: str) -> float | None:
            try:
                return await session.runner.score(replace(case, source="feedback"), answer, f"probe/{name}")
            except (ScorerError, OverBudgetError):
                return None

        scores = [
            [await score(case, answer, name) for case, answer in zip(oldest, given, strict=True)]
            for name, given in answers.items()
        ]
    return sampling.tells_apart(*scores)


@asynccontextmanager
async def _open(
    ports: Ports, match: Match, old: Files, new: Files, edit: SuiteEdit | None, cases: Sequence[Case]
) -> AsyncIterator["CaseRunner | _EditRunner"]:
    """With no `edit`, the challenger is a patch, and the base version alone says how it is run and scored."""
    async with ports.open(old, match.account) as before:
        before.runner.learn_labels(cases)
        if edit:
            async with ports.open(new, match.account) as after:
                after.runner.learn_labels(cases)
                yield _EditRunner(before.runner, after.runner, edit)
            return
        if match.watched:
            before.runner.trust(new)
        yield before.runner


@asynccontextmanager
async def _on_own_models(
    ports: Ports, match: Match, old: Files, new: Files, runner: RunsCases
) -> AsyncIterator[RunsCases]:
    """A person's proposal may name other models. It runs on those, and the base version still scores it."""
    if isinstance(runner, _EditRunner) or not changes_models(old, new):
        yield runner
        return
    async with ports.open({**old, MANIFEST: new[MANIFEST]}, match.account) as other:
        if match.watched:
            other.runner.trust(new)
        yield _ModelChangeRunner(runner, other.runner)


class _ModelChangeRunner:
    def __init__(self, old: RunsCases, new: CaseRunner) -> None:
        self.manifest = old.manifest
        self._old, self._new = old, new

    def start(self, files: Files) -> AbstractAsyncContextManager[Program]:
        return (self._new if files[MANIFEST] == self._new.base[MANIFEST] else self._old).start(files)

    async def run(self, versions: Mapping[str, Program], case: Case) -> dict[str, Scored]:
        return await self._old.run(versions, case)


class _EditRunner:
    """For an owner's edit. Each version runs with its own manifest and models, and both scorers read every answer."""

    def __init__(self, old: CaseRunner, new: CaseRunner, suite: SuiteEdit) -> None:
        self.manifest = new.manifest
        self._old_name = snapshot_hash(old.base)
        self._old, self._new, self._suite = old, new, suite
        # An owner's scorer may import any file, so nothing short of running it shows that it is the same.
        terms = [
            (each.scorer, each.rubric or each.purpose, each.trial.tolerance, each.extract)
            for each in (old.manifest, new.manifest)
        ]
        self._same_scorer = terms[0] == terms[1] and not new.manifest.scorer_file

    def start(self, files: Files) -> AbstractAsyncContextManager[Program]:
        return (self._old if files == self._old.base else self._new).start(files)

    async def run(self, versions: Mapping[str, Program], case: Case) -> dict[str, Scored]:
        return await self._new.run(versions, case, self._score_all)

    async def _score_all(self, case: Case, results: Mapping[str, Result]) -> dict[str, Scored]:
        before = self._suite.as_before(case)
        new = await self._new.score_all(case, results)
        if self._same_scorer and before is case:
            return new
        old = await self._old.score_all(before, results)
        own, other = {}, {}
        for label in results:  # each ends in the name of its snapshot
            is_old = label.rpartition("/")[2].startswith(self._old_name)
            own[label], other[label] = (old[label], new[label]) if is_old else (new[label], old[label])
        return by_either(own, other)


def _outputs(scores: Mapping[str, Scored]) -> list[Json]:
    return [scored.output for scored in scores.values() if not scored.error and scored.characters <= LONGEST_KEPT]


def _growth(live: Sequence[Scored], proposal: Sequence[Scored]) -> Growth:
    if not live or not proposal:
        return Growth()
    return Growth(
        live_characters=fmean(scored.characters for scored in live),
        proposal_characters=fmean(scored.characters for scored in proposal),
        live_tokens=fmean(scored.tokens for scored in live),
        proposal_tokens=fmean(scored.tokens for scored in proposal),
        live_seconds=fmean(scored.seconds for scored in live),
        proposal_seconds=fmean(scored.seconds for scored in proposal),
    )
