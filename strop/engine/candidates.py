"""Making one cycle's candidates. Each is held to the guards, and put on record whatever becomes of it."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from strop.core import messages as m
from strop.core.agent import builds
from strop.core.agent.manifest import manifest_of
from strop.core.agent.skills import misrouted, skills_of
from strop.core.agent.snapshot import Files, changes, snapshot_hash
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.explain.blame import Grounds
from strop.core.feedback.cases import Case
from strop.core.guard import owner_changes
from strop.core.guard.base import GuardError, Provenance
from strop.core.guard.guards import Passed, check_patch, kind_of_change
from strop.core.propose import examples, owner_rules
from strop.core.propose.candidates import PROSE, Candidate, Choice, Draft, low_confidence, words_changed
from strop.core.propose.merge import ConflictError, cross
from strop.core.trial.fitness import utility
from strop.core.trial.gate import Strata
from strop.core.values import clip, digest
from strop.engine.evaluator import Evaluator
from strop.engine.ports import CaseRunner, History, Ports, Session
from strop.engine.proposers.base import Brief, NoPatchError, Patched, Proposer, QuestionError
from strop.errors import InputError
from strop.skills.ranking import pick

MOST_MEASURED = 400


class PatchGuard:
    def __init__(
        self,
        runner: CaseRunner,
        refused: Mapping[str, str],
        cases: Sequence[Case],
        *,
        told: bool = False,
        by_person: bool = False,
        provenance: Provenance | None = None,
    ) -> None:
        self.provenance = provenance or Provenance()
        self._runner = runner
        self._refused = refused
        self._cases = cases
        self._told = told
        self._by_person = by_person
        self._passed: dict[str, Passed] = {}

    def whole(self, files: Files) -> Files:
        """A proposer's copy, with the case file that it was not shown."""
        path = self._runner.manifest.cases
        return {path: self._runner.base[path], **files} if path else files

    def without_rejected(self, files: Files) -> Files:
        """A patch without the examples that a person has rejected, so that one of them does not sink the rest."""
        kept, rejected = dict(files), self.provenance.rejected
        for change in changes(self._runner.base, files) if rejected else []:
            if change.after and self._runner.manifest.kind_of(change.path) == "examples":
                with suppress(InputError):  # the guard says what is wrong with the file
                    if file := examples.without_rejected(change.before, change.after, change.path, rejected):
                        kept[change.path] = file
                    else:
                        del kept[change.path]
        return kept

    async def check(self, files: Files) -> Passed:
        """Raises GuardError. `files` are compared with the base version, so stacked patches count as one."""
        name = snapshot_hash(files)
        if name not in self._passed:
            try:
                self._passed[name] = await self._check(files)
            except InputError as error:
                raise GuardError(str(error)) from None
        return self._passed[name]

    async def _check(self, files: Files) -> Passed:
        runner, manifest = self._runner, self._runner.manifest
        patch = changes(runner.base, files)
        guarded = owner_changes.to_guard(manifest, patch, runner.base, files) if self._by_person else patch
        other_models = self._by_person and owner_changes.changes_models(runner.base, files)
        passed = Passed([], [])
        if guarded or not other_models:
            passed = await asyncio.to_thread(
                check_patch,
                manifest,
                guarded,
                self._refused,
                files=files,
                base=runner.base,
                cases=self._cases,
                told=self._told,
                provenance=self.provenance,
            )
        if other_models:  # `publish.auto` and a workspace's cap count a model's name as a parameter
            passed = replace(passed, kinds=sorted({*passed.kinds, "parameters"}))
        passed = replace(passed, concerns=[*passed.concerns, *builds.concerns(manifest, runner.base, files)])
        if manifest.of_skills:
            libraries = skills_of(manifest, runner.base), skills_of(manifest, files)
            if fault := await asyncio.to_thread(misrouted, *libraries, self._cases, pick):
                raise GuardError(fault)
        await runner.check(files, patch)
        return passed


async def waiting_edit(history: History, live: int) -> m.Proposal | None:
    """The waiting proposal, if it holds a person's work. Strop's next patch is built on it."""
    waiting = await history.waiting(live)
    return waiting if waiting and (waiting.by or waiting.edited_by) else None


@dataclass
class CandidateBuilder:
    ports: Ports
    order: m.CycleOrder
    session: Session
    evaluator: Evaluator
    guard: PatchGuard
    diagnosis: Diagnosis
    study: Sequence[Case]
    traffic: tuple[float, float]
    lessons: list[str]
    choice: Choice

    @property
    def live(self) -> str:
        return snapshot_hash(self.session.runner.base)

    async def files(self, snapshot: str | None) -> Files:
        if snapshot in (None, self.live):
            return self.session.runner.base
        return await self.ports.history.files(str(snapshot))

    async def brief(self, parent: str) -> Brief:
        manifest = self.session.runner.manifest
        tried = [
            f"{c.reason} This was tried just now: {c.dropped}" for c in self.choice.candidates if c.reason and c.dropped
        ]
        return Brief(
            manifest=manifest,
            files=manifest.without_cases(await self.files(parent)),
            diagnosis=self.diagnosis,
            study=self.study,
            lessons=[*self.lessons, *tried],
            session=self.session,
            check=lambda files: self.guard.check(self.guard.whole(files)),
            measure=self._measure,
            provenance=self.guard.provenance,
        )

    async def propose(self, name: str, proposer: Proposer, brief: Brief, parent: str) -> str | None:
        try:
            patched = await proposer.propose(brief)
        except NoPatchError as error:
            self.choice.candidates.append(Candidate(proposer=name, dropped=str(error)))
            if isinstance(error, QuestionError):
                once = f"{self.order.cycle}/{digest(str(error))}"
                await self.ports.history.log(once, "question", str(error), cycle=self.order.cycle)
            return None
        return await self.admit(name, replace(patched, files=self.guard.whole(patched.files)), parent)

    async def merge(self, first: str, second: str) -> str | None:
        sides = [await self.files(name) for name in (self.choice.common_ancestor(first, second), first, second)]
        try:
            files = cross(self.session.runner.manifest, *sides)
        except ConflictError as error:
            self.choice.candidates.append(Candidate(proposer="crossover", parents=[first, second], dropped=str(error)))
            return None
        return await self.admit("crossover", Patched(files, ""), first, second)

    async def chosen_in(self, cycle: int) -> Candidate:
        choice = await self.ports.of_cycle(cycle).get(Choice)
        assert choice and choice.chosen
        return choice.chosen

    async def take(self, snapshot: str) -> str | None:
        """A folder that a person or the agent sent."""
        by, base = self.order.by, self.order.made_on or self.order.base
        if not (files := await self._on_live(base, snapshot, f"{by}'s proposal")):
            return None
        return await self.admit(
            "owner" if by else "agent", Patched(files, f"proposed by {by or 'the agent itself'}"), self.live
        )

    async def rebase(self, cycle: int) -> str | None:
        """Make an earlier cycle's proposal again, on the version that is live now."""
        if not self.order.rechecks and (edit := await self.ports.history.edit_of(cycle)):
            dropped = f"cycle {edit} holds an edit of cycle {cycle}'s proposal, and that stands"
            self.choice.candidates.append(Candidate(proposer="rebase", dropped=dropped))
            return None
        proposal = await self.ports.history.proposal(cycle)
        if not (files := await self._on_live(proposal.base, proposal.snapshot, f"cycle {cycle}'s proposal")):
            return None
        earlier = await self.chosen_in(cycle)
        reasons = {path: "; ".join(whys) for path, whys in earlier.reasons.items()}
        patched = Patched(files, earlier.story, reasons, proposal.concerns)
        return await self.admit("rebase", patched, self.live, copied_from=proposal.snapshot)

    async def told(self, talk: str) -> str | None:
        """The owner's rules are made afresh on the cycle's base, so that they undo nothing published meanwhile."""
        runner, told = self.session.runner, await self.ports.checkpoints(m.talk_scope(talk)).get(owner_rules.Told)
        assert told
        try:
            files = owner_rules.carry_out(runner.manifest, runner.base, told.edits)
        except GuardError:  # its words are for the model that made the edits
            reason = "the rules have changed since, and this change no longer fits them. Say it again"
            self.choice.candidates.append(Candidate(proposer="owner", dropped=reason))
            return None
        return await self.admit("owner", Patched(files, told.message or f"told by {self.order.by}"), self.live)

    async def suggested(self, snapshot: str) -> str | None:
        """What an introspection drafted, on the cycle's base, which may have moved while it was queued."""
        draft = await self.ports.checkpoints(m.INTROSPECTION_SCOPE).get(Draft, snapshot)
        assert draft
        if not (files := await self._on_live(draft.base, snapshot, "the suggestion")):
            return None
        return await self.admit("introspection", Patched(files, draft.reason, draft.reasons, draft.concerns), self.live)

    async def _on_live(self, base: int, snapshot: str, what: str) -> Files | None:
        """The live version, with the change that leads from the version `base` to `snapshot`."""
        runner, old = self.session.runner, await self.ports.history.files_of(base)
        suite = manifest_of(old).cases
        changed = {
            **({suite: old[suite]} if suite else {}),
            **await self.files(snapshot),
        }  # a download has no case file
        try:
            return cross(runner.manifest, old, runner.base, changed)
        except ConflictError as error:
            conflict = f"{what} conflicts with v{self.order.base}: {error}"
            self.choice.candidates.append(Candidate(proposer="rebase", dropped=conflict))
            return None

    async def admit(self, proposer: str, patched: Patched, *parents: str, copied_from: str | None = None) -> str | None:
        """Return the candidate's snapshot, or None if it is refused."""
        files = await asyncio.to_thread(self.guard.without_rejected, patched.files)
        if files != patched.files and files == self.session.runner.base:
            dropped = "the patch only adds examples that were rejected before"
            self.choice.candidates.append(Candidate(proposer=proposer, dropped=dropped))
            return None
        if files != patched.files:
            patched = replace(patched, files=files, reason=f"{patched.reason} (without the rejected examples)".strip())
        touched = changes(await self.files(parents[0]), patched.files) if patched.reason else []
        reasons = {change.path: [patched.reasons.get(change.path, patched.reason)] for change in touched}
        candidate = Candidate(proposer=proposer, reason=patched.reason, reasons=reasons, concerns=patched.concerns)
        try:
            passed = await self.guard.check(patched.files)
        except GuardError as error:
            self.choice.candidates.append(candidate.model_copy(update={"dropped": f"refused: {error}"}))
            if touched:
                lesson = f"a change to {', '.join(list(reasons)[:5])} was refused: {clip(str(error), 300)}"
                await self.ports.history.learn(digest(lesson), "", lesson)
            return None
        candidate.snapshot = await self.ports.history.save(patched.files)
        grounds = Grounds(
            proposer=proposer,
            parents=[parent for parent in (*parents, copied_from) if parent and parent != self.live],
            reasons={path: why for path, (why,) in reasons.items()},
            cause=patched.cause,
            cases=list(patched.cases),
        )
        await self.ports.history.add_grounds(self.order.cycle, candidate.snapshot, grounds)
        manifest = self.session.runner.manifest
        if patched.confidence is not None and touched and {kind_of_change(manifest, each) for each in touched} <= PROSE:
            candidate.confidences = {candidate.snapshot: (patched.confidence, words_changed(touched))}
            candidate.concerns = [why for why in candidate.concerns if why != low_confidence(patched.confidence)]
        if not self.choice.find(candidate.snapshot):
            below = [*filter(None, map(self.choice.find, parents))]
            self.choice.candidates.append(candidate.stacked_on(below, passed, manifest.propose.confidence))
        return candidate.snapshot

    async def _measure(self, files: Files) -> float | None:
        manifest, evaluator = self.session.runner.manifest, self.evaluator
        # The newest of each stratum, few enough that the budget pays for some dozens of settings.
        most = max(min(MOST_MEASURED, manifest.budget.runs // 50), 2)
        scorable = [case for case in self.study if case.scorable(manifest)]
        sample = [case for case in scorable if case.complaint][-most // 2 :]
        sample += [case for case in scorable if not case.complaint][len(sample) - most :]
        snapshot = await self.ports.history.save(self.guard.whole(files))
        scores = await evaluator.known(snapshot)
        cost = sum(case.score_key not in scores for case in sample)
        if not sample or (cost and evaluator.runs_left - cost < manifest.budget.runs // 4):  # the gate's share
            return None
        await evaluator.run([snapshot], sample)
        weights = Strata.of(sample, self.traffic).weights()
        worth = [utility(manifest.fitness, scores[case.score_key], self.diagnosis.usual) or 0 for case in sample]
        # Where the live version lacked a tool's recording, there is nothing to have beaten.
        void = {key for key, run in (await evaluator.known(self.live)).items() if run.unrecorded}
        counted = [(case, value) for case, value in zip(sample, worth, strict=True) if case.score_key not in void]
        earned = sum(weights[case.complaint] * value for case, value in counted)
        return earned / sum(weights[case.complaint] for case in sample)
