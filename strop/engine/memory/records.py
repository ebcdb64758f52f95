"""What cycles read and leave: checkpoints, versions, proposals, spot checks and problems."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from strop.core import messages as m
from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files, snapshot_hash
from strop.core.cost import Spent
from strop.core.explain.blame import Grounds
from strop.core.guard.base import Provenance
from strop.core.problems import checking
from strop.core.problems.problem import Problem, Releases
from strop.core.trial.recap import Difference
from strop.core.trial.scoring import Scored
from strop.core.trial.spot_checks import Choice, SpotCheck
from strop.core.values import Json
from strop.engine.lessons import OWN_LESSONS
from strop.engine.memory.cases import MemoryCases
from strop.engine.ports import Kept, Version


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
