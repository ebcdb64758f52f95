"""The engine's ports in memory, for a cycle with no server.

    agent = MemoryAgent(files, answer)          # answer(files, input) is the agent
    agent.feedback(Feedback(input="I want a refund", expected="billing"))
    finished = await agent.cycle()

Nothing here is sandboxed, so no file of a version is ever run: `answer` reads what it needs from the files.
"""

import inspect
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import NoReturn, TypeAlias

from strop.core import messages as m
from strop.core import triggers
from strop.core.agent.manifest import Manifest, manifest_of
from strop.core.agent.snapshot import Change, Files, snapshot_hash
from strop.core.cost import Spent
from strop.core.diagnose import scanning, trouble
from strop.core.diagnose.scanning import Suspected, Suspicion
from strop.core.explain.blame import Grounds
from strop.core.feedback.cases import Case, case_id, is_early, is_failure, with_feedback, with_suite
from strop.core.feedback.conversations import opening, with_history
from strop.core.feedback.items import PASS_MARK, Feedback, Run, SuiteCase, with_tool_calls
from strop.core.feedback.ratings import Rating, is_persons_rating
from strop.core.feedback.split import MANY_SUBJECTS, Split, answer_of
from strop.core.guard.base import Provenance
from strop.core.lifecycle import waiting
from strop.core.problems import checking
from strop.core.problems.problem import Problem, Releases
from strop.core.rollout import Crash
from strop.core.trial import sampling, weighting
from strop.core.trial.recap import Difference
from strop.core.trial.scoring import Result, Scored
from strop.core.trial.spot_checks import Choice, SpotCheck
from strop.core.trial.tool_matching import Shareable, Wanted, outcome_of, shareable
from strop.core.trial.weighting import Origin, Served, Weighting
from strop.core.values import Json, chance, filed_under
from strop.engine import cycle, evidence, gate, lessons, scan
from strop.engine.lessons import OWN_LESSONS
from strop.engine.ports import Kept, Model, Ports, Program, ScoreAll, Session, Version
from strop.engine.scoring import Scoring, storable_result
from strop.errors import InputError
from strop.importing import suite_of

Answer: TypeAlias = Callable[[Files, Json], Json]  # plain or async
Scorer: TypeAlias = Callable[[Files, dict[str, Json], Json], Json]  # the base's files, the case and the output


@dataclass(frozen=True)
class _Function:
    function: Callable[[Json], Json]

    async def call(self, value: Json, run: str | None = None, tool_calls: Sequence[Json] = ()) -> Result:
        began = time.perf_counter()
        try:
            output = self.function(value)
            output = await output if inspect.isawaitable(output) else output
        except Exception as error:
            return Result(error=f"{type(error).__name__}: {error}")
        return Result(output, seconds=time.perf_counter() - began)


class FunctionRunner(Scoring):
    """Runs a function in this process. An exception that it raises is a crash."""

    def __init__(self, base: Files, answer: Answer, scorer: Scorer | None, model: Model | None) -> None:
        own = _Function(lambda arguments: scorer(base, *arguments)) if scorer else None
        super().__init__(manifest_of(base), model, own)
        self.base, self._answer = base, answer

    @asynccontextmanager
    async def start(self, files: Files) -> AsyncIterator[Program]:
        yield _Function(partial(self._answer, files))

    async def run(
        self, versions: Mapping[str, Program], case: Case, score: ScoreAll | None = None
    ) -> dict[str, Scored]:
        results = {name: storable_result(await version.call(case.input)) for name, version in versions.items()}
        return await (score or self.score_all)(case, results)

    async def check(self, files: Files, patch: Sequence[Change]) -> None:
        """There is no program to start."""

    def trust(self, files: Files) -> None:
        """There is nothing to install."""

    async def command(self, argv: Sequence[str], *_: object, **__: object) -> NoReturn:
        raise InputError(f"The command {argv[0]} needs the sandbox, and this agent runs without one.")

    edit = command


class MemoryToolResults:
    """For a sandbox with no database: `SandboxRunner(..., tool_results=MemoryToolResults(each run's tool_calls))`."""

    def __init__(self, runs: Iterable[Sequence[Json]] = ()) -> None:
        self._by_digest: defaultdict[tuple[str, str], list[tuple[Shareable, int, Json]]] = defaultdict(list)
        self._kept: dict[str, Json] = {}
        self._runs = 0
        for calls in runs:
            self.add(calls)

    def add(self, calls: Sequence[Json]) -> None:
        """The tool calls of one more run, which is the newest."""
        self._runs += 1
        for read in shareable(calls):
            for pair in read.digests.items():
                self._by_digest[pair].append((read, self._runs, calls[read.place]))

    async def shared(self, wanted: Wanted) -> Json:
        fewest = min((self._by_digest.get(pair, []) for pair in wanted.required().items()), key=len)
        best_first = sorted(fewest, key=lambda each: (each[0].rank, -each[1]))
        return next((outcome_of(call) for read, _, call in best_first if wanted.matches(read.digests)), None)

    async def kept(self, key: str) -> Json:
        return self._kept.get(key)

    async def keep(self, key: str, outcome: Json) -> Json:
        return self._kept.setdefault(key, outcome)


@dataclass
class MemoryCheckpoints:
    scope: str
    values: dict[str, Json] = field(default_factory=dict)
    withheld: int = 0  # runs of the budget that are not to be had
    _scores: defaultdict[str, dict[str, Scored]] = field(default_factory=lambda: defaultdict(dict))

    async def get(self, model: type[Kept], name: str = "") -> Kept | None:
        body = self.values.get(name or model.KEY)
        return None if body is None else model.model_validate(body)

    async def put(self, value: m.Checkpoint, name: str = "") -> None:
        self.values[name or value.KEY] = value.model_dump(mode="json")

    async def scores(self, snapshot: str) -> dict[str, Scored]:
        return dict(self._scores[snapshot])

    async def add_scores(self, scores: Sequence[tuple[str, str, Scored]]) -> None:
        for snapshot, case, scored in scores:
            self._scores[snapshot].setdefault(case, scored)

    async def runs_spent(self) -> int:
        return self.withheld + sum(map(len, self._scores.values()))


def _calls(run: Run) -> list[Json]:
    return [call.model_dump(exclude_none=True) for call in run.tool_calls or ()]


def _is_answered(run: Run) -> bool:
    return None not in (run.input, run.output) and not run.error


class MemorySuspicions:
    """What rules and the judge make of runs. `now` is set by whoever has the judge read."""

    def __init__(self, runs: dict[str, Run]) -> None:
        self.of: dict[str, Suspicion] = {}
        self.now = datetime.now(UTC)
        self._runs = runs
        self._came: dict[str, datetime] = {}
        self._read: dict[str, datetime] = {}
        self._found: dict[str, datetime] = {}
        self._turns: defaultdict[str, list[Run]] = defaultdict(list)

    def _change(self, name: str, at: datetime, **changes: Json) -> None:
        self.of[name] = replace(self.of.get(name) or Suspicion(name), **changes)
        if self.of[name].stands and _is_answered(self._runs[name]):
            self._found.setdefault(name, at)

    def add(self, manifest: Manifest, run: Run, at: datetime) -> None:
        self._came[run.id], marks = at, [(run, trouble.signs(run, manifest.abstentions))]
        if run.conversation:
            marks += scanning.reactions(self._turns[run.conversation], [run])
            self._turns[run.conversation].append(run)
        for marked, signs in marks:
            known = self.of[marked.id].signs if marked.id in self.of else ()
            self._change(marked.id, at, signs=tuple(dict.fromkeys([*known, *signs])))

    def rate(self, name: str) -> None:
        self._change(name, self.now, rated=True)

    def standing(self, version: int) -> list[Suspicion]:
        """In the order found."""
        return [self.of[name] for name in self._found if self.of[name].stands and self._runs[name].version == version]

    def found(self, version: int, since: datetime | None) -> scanning.Found:
        own = [(self._came[name], self.of[name]) for name, run in self._runs.items() if run.version == version][::-1]
        drawn = [(at, each.score < PASS_MARK) for at, each in own if each.drawn and each.score is not None]
        return scanning.Found(
            sum(not since or self._found[each.run] > since for each in self.standing(version)),
            drawn[: scanning.RISE_RUNS],
            [(at, bool(each.signs)) for at, each in own[: scanning.RISE_RUNS]],
        )

    def _pool(self) -> list[Suspicion]:
        newest = max(self._came.values(), default=self.now)
        recent = [self.of[name] for name, at in self._came.items() if at > newest - scanning.POOL]
        return [each for each in recent if not each.rated and _is_answered(self._runs[each.run])]

    async def used(self) -> tuple[int, int]:
        today = [name for name, at in self._read.items() if at > self.now - scanning.DAY]
        return len(today), sum(self.of[name].drawn for name in today)

    async def draw(self, most: int) -> list[str]:
        names = sorted((each.run for each in self._pool() if not each.drawn), key=partial(chance, "scan"))[:most]
        for name in self._read.keys() & names:
            self._change(name, self.now, drawn=True)
        return [name for name in names if name not in self._read]

    async def marked(self, most: int) -> list[str]:
        return [each.run for each in reversed(self._pool()) if each.signs and each.run not in self._read][:most]

    async def run(self, name: str) -> Run | None:
        run = self._runs[name]
        turns = self._turns.get(run.conversation or "", [run])
        earlier = [(turn.input, turn.output) for turn in turns[: turns.index(run)] if _is_answered(turn)]
        return run.model_copy(update={"input": with_history(earlier, run.input)}) if earlier else run

    async def note(self, name: str, score: float | None, reason: str, *, drawn: bool) -> None:
        self._read[name] = self.now
        self._change(name, self.now, score=score, reason=reason, drawn=drawn)


class MemoryCases:
    """Cases are made from runs and feedback by the rules that the service uses, one item at a time."""

    def __init__(self) -> None:
        self.cases: dict[str, Case] = {}
        self.runs: dict[str, Run] = {}
        self.tool_results = MemoryToolResults()
        self.suspicions = MemorySuspicions(self.runs)
        self._served: dict[str, Served] = {}
        self._controlled: set[str] = set()
        self._compared: dict[str, Case] = {}  # the last trial's runs as cases, which remember their wording
        self._failures: list[int] = []  # the version of each
        self._rated: dict[str, tuple[Feedback, list[Json]]] = {}  # each case's latest rating, and its run's calls
        self._split = Split()
        self._subjects: set[str] = set()
        self._marks = m.Marks()
        self._conversations: dict[str, str | None] = {}  # by case, as its feedback named it
        self.diagnosed: Callable[[], tuple[int, int] | None] = lambda: None  # as in `Split`

    def set_suite(self, files: Files) -> None:
        self.set_rows(suite_of(files))

    def set_rows(self, suite: Iterable[SuiteCase]) -> None:
        rows = {case_id(row.input): row for row in suite}
        for case in [case for case in self.cases.values() if case.source == "suite" and case.id not in rows]:
            self._put(replace(case, retired=True))
        for name, row in rows.items():
            case = self._split.place(self.cases.get(name), row.input, row.conversation, None, row.expected)
            self._put(with_suite(case, row, "suite"))

    def add_run(self, manifest: Manifest, run: Run, at: datetime, *, controlled: bool = False) -> None:
        """`run` names its version. `controlled` says that another version had part of the traffic."""
        assert run.version is not None
        if self.runs.setdefault(run.id, run) is run:
            self._served.setdefault(run.id, Served(run.id, at, "other"))
            self.tool_results.add(_calls(run))
            self.suspicions.add(manifest, run, at)
            self._controlled |= {run.id} if controlled else set()
            if run.error:
                crash = Feedback(run=run.id, score=0, comment=run.error, rater_kind="rule")
                self.add_feedback(manifest, crash, run.version, at)

    def add_feedback(self, manifest: Manifest, item: Feedback, live: int, at: datetime) -> bool:
        """Return whether it is a failure."""
        run = self.runs.get(item.run or "")
        of_run = run.model_dump(include={"input", "output", "key", "conversation"}) if run else {}
        item = Feedback.model_construct(**of_run | item.model_dump(exclude_none=True))
        calls = _calls(run) if run else []
        version, failure = (run and run.version) or live, is_failure(manifest, item, calls if run else None)
        self._failures += [version] * failure
        if run and (failure or item.score is not None or item.corrects):
            self.suspicions.rate(run.id)
        served = self._served.get(name := item.run or f"feedback {len(self._served)}") or Served(name, at, "other")
        failed = failure and not item.is_selected
        outcome: weighting.Outcome = "crashed" if run and run.error else "failed" if failed else served.outcome
        self._served[name] = replace(served, outcome=outcome, case=None if item.input is None else case_id(item.input))
        if item.input is not None:
            self._split.diagnosed, of_version = self.diagnosed(), self._failures.count(version) if failure else 0
            early = failure and is_early(len(self._failures), of_version)
            study = early or bool(item.critical) or self._split.is_for_study(of_version)
            self._subjects |= {run.subject} if run and run.subject else set()
            self._split.many_subjects = len(self._subjects) >= MANY_SUBJECTS
            coming = item.input, item.conversation, run.subject if run else None, answer_of(item.expected, calls)
            case = self._split.place(self.cases.get(case_id(item.input)), *coming, study=study)
            self._put(with_feedback(case, item, failure=failure, version=version, tool_calls=calls))
            self._conversations.setdefault(case.id, item.conversation)
            if is_persons_rating(item) and item.output is not None and not item.is_selected:
                self._rated[case.id] = item, calls
        return failure

    def sample(self, manifest: Manifest) -> None:
        """Draw unrated runs as ordinary cases."""
        if not self.runs:
            return
        labelled = sum(c.held_out and not c.complaint and c.labelled for c in self._current())
        if most := sampling.size(manifest, labelled):
            answered = [run for run in self.runs.values() if _is_answered(run)]
            drawn = [
                sampling.Drawn(run.id, run.input, run.output, run.key, run.conversation, _calls(run), run.subject)
                for run in sorted(answered, key=lambda run: chance(run.id))[:most]
            ]
            for case in sampling.resample(self._split, self.cases, drawn, most, keep=True).values():
                self._put(case)

    def place_suspected(self, manifest: Manifest, version: int) -> None:
        """Give each suspected run's input its side of the split."""
        studied = 0
        for suspicion in self.suspicions.standing(version)[-scanning.MOST_STUDIED :]:
            run, early = self.runs[suspicion.run], scanning.is_early(manifest, studied)
            coming = run.input, run.conversation, run.subject, answer_of(None, _calls(run))
            case = self._split.place(self.cases.get(case_id(run.input)), *coming, study=early, unrated=True)
            self.cases[case.id], studied = case, studied + (not case.held_out)

    async def suspected(self, version: int) -> list[Suspected]:
        found = {}
        for suspicion in self.suspicions.standing(version)[-scanning.MOST_STUDIED :]:
            run = self.runs[suspicion.run]
            case = self.cases.get(case_id(run.input))
            if case and (studied := scanning.as_studied(case, suspicion, run.model_dump(exclude_none=True), version)):
                found[case.id] = studied
        return list(found.values())

    def _put(self, case: Case) -> None:
        if case != self.cases.get(case.id):
            self.cases[case.id] = case
            self._marks.held_out += case.held_out
            self._marks.critical += case.critical

    def _current(self) -> list[Case]:
        return [case for case in self.cases.values() if not case.retired]

    async def study(self, limit: int, until: int | None = None) -> list[Case]:
        study = (c for c in reversed(self.cases.values()) if not (c.held_out or c.retired))
        return [*islice(study if until is None else (c for c in study if c.seq <= until), limit)][::-1]

    async def unseen(self, *, after: int | None, with_expected: bool, limit: int) -> list[Case]:
        usable = [
            case
            for case in reversed(self.cases.values())
            if (case.held_out or (after is not None and case.seq > after))
            and not case.retired
            and (case.unrated or case.labelled or not with_expected)
        ]
        usable.sort(key=lambda case: case.unrated)
        return [case for side in (True, False) for case in [c for c in usable if c.complaint == side][:limit]]

    async def critical(self) -> list[Case]:
        return [case for case in self.cases.values() if case.critical and not case.retired]

    async def by_id(self, ids: Iterable[str]) -> dict[str, Case]:
        return {name: self.cases[name] for name in ids if name in self.cases}

    async def ratings(self, each: int) -> list[Rating]:
        drawn = [
            Rating.of(self.cases[name], item, calls, good=(item.score or 0) >= PASS_MARK)
            for name, (item, calls) in sorted(self._rated.items(), key=lambda rated: chance("rating", rated[0]))
            if not self.cases[name].retired
        ]
        return [rating for side in (True, False) for rating in [r for r in drawn if r.good == side][:each]]

    async def marks(self) -> m.Marks:
        return self._marks.model_copy(update={"cases": self._split.cases})

    async def served(self) -> Sequence[Served]:
        return weighting.recent([*reversed(self._served.values())][: weighting.WINDOW])

    async def strata(self, unseen: Sequence[Case], studied: Sequence[Case]) -> Weighting:
        def origin(name: str | None, case: Case) -> Origin:
            run = self.runs.get(name or "")
            talk = (run and run.conversation) or self._conversations.get(case.id) or opening(case.input)
            return Origin((run and run.subject) or "", filed_under(talk), bool(run and run.error))

        served, compared = await self.served(), []
        # As in the store, which reads where the studied cases came from only if that can matter.
        origins = {case.id: origin(case.run, case) for case in unseen}
        if any(origins[case.id].conversation for case in unseen if not case.held_out):
            origins |= {case.id: origin(case.run, case) for case in studied}
        earlier, self._compared = self._compared, {}
        for run in served[: weighting.MOST_COMPARED]:
            if known := self.runs.get(run.id) or self.cases.get(run.case or ""):
                case = earlier.get(run.id)
                case = case if case and case.input is known.input else Case(f"run {run.id}", known.input)
                compared.append((run.outcome, case))
                self._compared[run.id], origins[case.id] = case, origin(run.id, case)
        return Weighting.of(unseen, studied, served, compared, origins, by_side=True)

    async def production(self, version: int) -> tuple[int, int]:
        return sum(run.version == version for run in self.runs.values()), self._failures.count(version)

    async def steps_of(self, runs: Sequence[str]) -> dict[str, Json]:
        known = [self.runs[name].model_dump(exclude_none=True) for name in runs if name in self.runs]
        steps = {run["id"]: with_tool_calls(run.get("steps"), run.get("tool_calls")) for run in known}
        return {name: taken for name, taken in steps.items() if taken is not None}

    async def without_input(self, cycle: int, version: int) -> list[Case]:
        """Only the service grades the results of skills."""
        return []

    async def count_without_input(self, cycle: int) -> int:
        return sum(run.outcome != "other" and run.case is None for run in self._served.values())

    async def crashes(self, version: int, manifest: Manifest, most: int) -> list[Crash]:
        found = {
            case_id(run.input): Crash(seq, run.input, run.error, run.id in self._controlled)
            for seq, run in enumerate(self.runs.values(), 1)
            if run.error and run.version == version
        }
        return sorted(found.values(), key=lambda crash: -crash.seq)[:most]

    async def errors_since(self, version: int, after: int) -> list[str]:
        return [run.error for run in [*self.runs.values()][after:] if run.error and run.version == version]


class MemoryHistory:
    def __init__(self) -> None:
        self.published: dict[int, Version] = {}
        self.snapshots: dict[str, Files] = {}
        self.proposals: dict[int, m.Proposal] = {}  # by cycle
        self.waiting_cycle: int | None = None
        self.learned: dict[str, tuple[str, str]] = {}  # each lesson's fingerprint and text
        self.entries: dict[tuple[str, str], str] = {}  # the log's texts, by event and key
        self.grounds: dict[str, Grounds] = {}  # by snapshot
        self.differences: dict[int, Sequence[Difference]] = {}  # by cycle
        self.step = ""
        self.calls_of: Callable[[str | None], Spent] = lambda account: Spent()  # set it to `MemoryLedger.spent`
        self._scopes: dict[str, MemoryCheckpoints] = {}
        self._began: dict[int, float] = {}

    def checkpoints(self, scope: str) -> MemoryCheckpoints:
        return self._scopes.setdefault(scope, MemoryCheckpoints(scope))

    async def versions(self) -> dict[int, Version]:
        return self.published

    async def files(self, snapshot: str) -> Files:
        return self.snapshots[snapshot]

    async def files_of(self, version: int) -> Files:
        return self.snapshots[self.published[version].snapshot]

    async def save(self, files: Files) -> str:
        self.snapshots[name := snapshot_hash(files)] = files
        return name

    async def proposal(self, cycle: int) -> m.Proposal:
        return self.proposals[cycle]

    async def waiting(self, live: int) -> m.Proposal | None:
        proposal = self.proposals.get(self.waiting_cycle or 0)
        return proposal if proposal and proposal.base == live else None

    async def edit_of(self, cycle: int) -> int | None:
        """Only the dashboard edits a proposal."""
        return None

    async def provenance(self, manifest: Manifest, *, with_rejected: bool) -> Provenance:
        edit = [version for version in self.published.values() if not version.cycle][-1]
        return Provenance([self.snapshots[edit.sent or edit.snapshot]])

    async def lessons(self, manifest: Manifest) -> list[str]:
        return [text for _, text in self.learned.values()][-OWN_LESSONS:]

    async def banned(self) -> dict[str, str]:
        return {fingerprint: text for fingerprint, text in self.learned.values() if fingerprint}

    async def learn(self, once: str, fingerprint: str, text: str) -> None:
        self.learned.setdefault(once, (fingerprint, text))

    async def spent(self, cycle: int) -> tuple[Spent, float]:
        return self.calls_of(m.cycle_scope(cycle)), time.monotonic() - self._began.setdefault(cycle, time.monotonic())

    async def total(self) -> Spent:
        """The runs, calls, tokens and dollars of every cycle and trial so far."""
        return self.calls_of(None) + Spent(
            runs=sum([await kept.runs_spent() - kept.withheld for kept in [*self._scopes.values()]])
        )

    async def log(
        self, once: str, event: str, text: str, *, version: int | None = None, cycle: int | None = None
    ) -> None:
        self.entries.setdefault((event, once), text)

    async def show_step(self, cycle: int, step: str) -> None:
        self._began.setdefault(cycle, time.monotonic())
        self.step = step

    async def add_grounds(self, cycle: int, snapshot: str, grounds: Grounds) -> None:
        self.grounds.setdefault(snapshot, grounds)

    async def keep_trial(self, cycle: int, found: Sequence[m.Checkpoint], differences: Sequence[Difference]) -> None:
        for value in found:
            await self.checkpoints(m.cycle_scope(cycle)).put(value)
        self.differences[cycle] = differences


class MemorySpotChecks:
    def __init__(self, cases: MemoryCases) -> None:
        self._cases = cases
        self._drawn: defaultdict[str, list[SpotCheck]] = defaultdict(list)
        self._answered: list[SpotCheck] = []

    async def of_trial(self, trial: str) -> list[SpotCheck]:
        return list(self._drawn[trial])

    async def add(self, trial: str, cycle: int, checks: Sequence[SpotCheck]) -> None:
        self._drawn[trial] += checks

    async def answered(self, judge: str, limit: int) -> list[SpotCheck]:
        return [check for check in reversed(self._answered) if check.judge == judge][:limit]

    def answer(self, trial: str, choice: Choice) -> None:
        """The first of the trial's that has no answer."""
        check = next(check for check in self._drawn[trial] if not check.choice)
        check.choice = choice
        self._answered.append(check)
        self._cases._marks.spot_checks += 1


class MemoryProblems:
    def __init__(self, history: MemoryHistory, live: Callable[[], int]) -> None:
        self.known: list[Problem] = []
        self._history, self._live = history, live

    async def all(self) -> list[Problem]:
        return self.known

    async def releases(self) -> Releases:
        """A version that the live one does not come from has been reverted."""
        others = {number: version.snapshot for number, version in self._history.published.items()}
        lineage, number = {}, self._live()
        while number:
            lineage[number], number = others.pop(number), self._history.published[number].previous or 0
        proposal = await self._history.waiting(self._live())
        waits = {proposal.snapshot: proposal.cycle} if proposal else {}
        return Releases(dict(reversed(lineage.items())), waiting=waits, reverted=others)

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[list[Problem]]:
        yield self.known
        for news in checking.news(self.known, await self.releases()):
            await self._history.log(news.once, news.event, news.text, version=news.version)

    async def recount(self) -> None:
        """Only the service counts failures by day."""


class MemoryAgent:
    """An agent's records, and its ports. `on_trigger` acts on verdicts, and `cycle` leaves that to the caller."""

    def __init__(
        self, files: Files, answer: Answer, *, scorer: Scorer | None = None, model: Model | None = None
    ) -> None:
        @asynccontextmanager
        async def open_session(base: Files, account: str) -> AsyncIterator[Session]:
            yield Session(FunctionRunner(base, answer, scorer, model), model)

        self.clock: Callable[[], datetime] = partial(datetime.now, UTC)  # tells when feedback comes
        self.cases, self.history = MemoryCases(), MemoryHistory()
        self.spot_checks = MemorySpotChecks(self.cases)
        self.problems = MemoryProblems(self.history, lambda: self.live)
        self.ports = Ports(
            self.cases, self.history, self.history.checkpoints, open_session, self.spot_checks, self.problems
        )
        self.ref = m.Ref(workspace="default", agent=manifest_of(files).name)
        self.live = self.cycles = 0
        self._fired: dict[int, scanning.Fired] = {}  # by version
        self.cases.diagnosed = self._diagnosed
        self.publish(files)

    @property
    def files(self) -> Files:
        """Of the live version."""
        return self.history.snapshots[self.history.published[self.live].snapshot]

    @property
    def waiting(self) -> m.Proposal | None:
        proposal = self.history.proposals.get(self.history.waiting_cycle or 0)
        return proposal if proposal and proposal.base == self.live else None

    def _diagnosed(self) -> tuple[int, int] | None:
        if not self.waiting or self.waiting.judgement.verdict != "unsure":
            return None
        reach = evidence.Reach(**self.history.checkpoints(evidence.SCOPE).values.get(evidence.Reach.KEY, {}))
        return reach.diagnosed, reach.failures

    def publish(self, change: Files | m.Proposal) -> int:
        """Make a proposal, or an owner's files, the next version and the live one."""
        number = len(self.history.published) + 1
        if isinstance(change, m.Proposal):
            version = Version(number, change.snapshot, self.live, change.cycle, cases_known=len(self.cases.cases))
        else:
            known = self.history.published[self.live].cases_known if self.live else 0
            version = Version(number, snapshot_hash(change), self.live or None, published_by="owner", cases_known=known)
            self.history.snapshots[version.snapshot] = change
            self.cases.set_suite(change)
        self.history.published[number], self.live = version, number
        return number

    def feedback(self, *items: Feedback) -> None:
        manifest = manifest_of(self.files)
        for item in items:
            self.cases.add_feedback(manifest, item, self.live, self.clock())

    async def scan(self) -> triggers.Reading:
        """Have the judge read what the day has room for, and tell whether the suspected failures fire a cycle."""
        manifest, suspicions = manifest_of(self.files), self.cases.suspicions
        if not manifest.scan:
            return triggers.Reading(None, "")
        suspicions.now = now = self.clock()
        async with self.ports.open(self.files, "scan") as session:
            if session.model:
                await scan.scan(suspicions, self.history, session.model, manifest, self.live)
        fired = self._fired.get(self.live, scanning.Fired())
        reading = scanning.trigger(manifest, suspicions.found(self.live, fired.at), fired, now)
        if reading.due:
            self._fired[self.live] = scanning.Fired(fired.times + 1, now)
        return reading

    async def cycle(self, plan: m.Plan | None = None) -> m.Finished:
        """Diagnose, search and gate, on the live version."""
        self.cycles += 1
        manifest, child = manifest_of(self.files), self.ref.cycle_id(self.cycles)
        if scanning.is_studied(manifest):
            self.cases.place_suspected(manifest, self.live)
        self.cases.sample(manifest)
        terms = (plan or m.Plan()).model_dump() | {"time_budget": manifest.budget.time}
        order = m.CycleOrder(ref=self.ref, child=child, base=self.live, cycle=self.cycles, **terms)
        finished = await cycle.run(self.ports, order)
        if finished.proposal:
            self.history.proposals[self.cycles] = finished.proposal
        return finished

    async def on_trigger(self, runs: int | None = None) -> m.Finished:
        """As the service does when a trigger fires, for an owner who approves whatever is `better` and nothing else.

        The waiting proposal meets the new cases, and then a cycle studies them. `runs` bounds the two together.
        """
        before = (await self.history.total()).runs
        await self.retry()
        if runs is not None:
            left = runs - (await self.history.total()).runs + before
            kept = self.history.checkpoints(m.cycle_scope(self.cycles + 1))
            kept.withheld = max(manifest_of(self.files).budget.runs - left, 0)
        finished = await self.cycle()
        if finished.proposal:
            await self.offer(finished.proposal)
        return finished

    async def retry(self) -> m.Judgement | None:
        """Try the waiting proposal on the cases that have come since, if there are any."""
        proposal, marks = self.waiting, await self.cases.marks()
        if not proposal or not waiting.is_unsettled(proposal, marks):
            return None
        child, budget = f"{self.ref.cycle_id(proposal.cycle)}/{marks.cases}", manifest_of(self.files).budget.time
        order = m.TrialOrder(ref=self.ref, child=child, base=self.live, cycle=proposal.cycle, time_budget=budget)
        judgement, self.history.waiting_cycle = await gate.trial(self.ports, order), None
        await self.offer(proposal.model_copy(update={"judgement": judgement}))
        return judgement

    async def offer(self, proposal: m.Proposal) -> None:
        """Drop it, publish it, or let it wait."""
        self.history.proposals[proposal.cycle], other = proposal, self.waiting
        if proposal.judgement.verdict == "worse":
            await lessons.from_drop(self.ports, proposal, proposal.judgement.reason)
        elif proposal.judgement.verdict == "better":
            self.publish(proposal)
        elif not other or other.snapshot == proposal.snapshot or not waiting.stands(other, proposal):
            self.history.waiting_cycle = proposal.cycle
