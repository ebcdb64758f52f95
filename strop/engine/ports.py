"""What the engine needs: a model, a case runner, a source of cases, checkpoints, and the agent's history."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from pydantic import BaseModel

from strop.core import messages as m
from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Change, Files
from strop.core.cost import Spent
from strop.core.diagnose.scanning import Suspected
from strop.core.explain.blame import Grounds
from strop.core.feedback.cases import Case
from strop.core.feedback.items import Run
from strop.core.feedback.ratings import Rating
from strop.core.guard.base import Provenance
from strop.core.images import Image
from strop.core.problems.problem import Problem, Releases
from strop.core.rollout import Crash
from strop.core.trial.hangs import Hangs
from strop.core.trial.recap import Difference
from strop.core.trial.scoring import Result, Scored
from strop.core.trial.spot_checks import SpotCheck
from strop.core.trial.tool_matching import Wanted
from strop.core.trial.weighting import Served, Weighting
from strop.core.values import Json

Reply = TypeVar("Reply", bound=BaseModel)
Kept = TypeVar("Kept", bound=m.Checkpoint)
ScoreAll: TypeAlias = Callable[[Case, Mapping[str, Result]], Awaitable[dict[str, Scored]]]


class Model(Protocol):
    async def ask(
        self,
        task: str,
        system: str,
        user: Sequence[str | Image],
        schema: type[Reply],
        *,
        check: Callable[[Reply], Awaitable[None]] | None = None,
        max_tokens: int = 16_000,
        salt: str = "",
    ) -> Reply:
        """`task` picks a model of `[models]`. If `check` raises RepairError, the model gets one more try."""


class Program(Protocol):
    """A version, or an owner's scorer, that is ready to be called."""

    async def call(self, value: Json, run: str | None = None, tool_calls: Sequence[Json] = ()) -> Result:
        """Its own faults are in the result. Calls with the same `run` get the same replies from a model."""


class ToolResults(Protocol):
    """What answers a tool call that its case has no recording of. An outcome has a `result` or an `error`."""

    async def shared(self, wanted: Wanted) -> Json:
        """The outcome of this call in one of the agent's runs, or None."""

    async def kept(self, key: str) -> Json:
        """The outcome that was kept under this key, or None."""

    async def keep(self, key: str, outcome: Json) -> Json:
        """Return the first that was kept under this key, so that every version and retry gets the same."""


@dataclass(frozen=True)
class CommandResult:
    ok: bool
    output: str = ""  # standard output, up to the limit
    error: str = ""  # why it failed, and the last that it printed


class CaseRunner(Protocol):
    """Runs versions on cases, and scores them all by the scorer of `base`."""

    base: Files
    manifest: Manifest
    hangs: Hangs  # which versions it has found to time out

    def start(self, files: Files) -> AbstractAsyncContextManager[Program]: ...

    async def run(
        self, versions: Mapping[str, Program], case: Case, score: ScoreAll | None = None
    ) -> dict[str, Scored]:
        """One case on each version, by a label that is the same on a retry. `score` stands in for `score_all`."""

    async def score_all(self, case: Case, results: Mapping[str, Result]) -> dict[str, Scored]: ...

    def learn_labels(self, cases: Iterable[Case]) -> None:
        """Take the agent's labels from these cases, if their expected answers are a small set."""

    async def score(self, case: Case, output: Json, name: str) -> float:
        """Score an answer that none of its runs gave. Raises ScorerError."""

    async def check(self, files: Files, patch: Sequence[Change]) -> None:
        """Raises GuardError unless the patched files parse, start, and pass the owner's `check`."""

    def trust(self, files: Files) -> None:
        """These files are a published version, and so may install their dependencies."""

    async def command(
        self, argv: Sequence[str], files: Files | None = None, *, stdin: Json = None, run: str
    ) -> CommandResult:
        """Run an owner's program on a copy, by default of `base`, and throw the copy away."""

    async def edit(self, argv: Sequence[str], files: Files, stdin: Json, *, run: str) -> tuple[CommandResult, Files]:
        """The same, but return the copy as the program left it."""


@dataclass(frozen=True)
class Session:
    """A case runner and a model that share one budget. An agent with no `[models]` has no model."""

    runner: CaseRunner
    model: Model | None


class CaseSource(Protocol):
    """An agent's cases, and the traffic that they came from."""

    async def study(self, limit: int, until: int | None = None) -> list[Case]:
        """The newest cases that a proposer may see, up to the `seq` given, oldest first."""

    async def unseen(self, *, after: int | None, with_expected: bool, limit: int) -> list[Case]:
        """Held-out cases, and study cases later than `after`. Complaints and the others each have the limit."""

    async def suspected(self, version: int) -> list[Suspected]:
        """The version's newest suspected runs that have been placed on the study side, one for each input."""

    async def critical(self) -> list[Case]: ...

    async def by_id(self, ids: Iterable[str]) -> dict[str, Case]: ...

    async def ratings(self, each: int) -> list[Rating]:
        """A random sample of the answers that people rated good, and one of those that they rated bad."""

    async def marks(self) -> m.Marks: ...

    async def served(self) -> Sequence[Served]:
        """The recent runs, newest first."""

    async def strata(self, unseen: Sequence[Case], studied: Sequence[Case]) -> Weighting:
        """`studied` may have shaped the version to be tried. Later cases that are tied to those get no unit."""

    async def production(self, version: int) -> tuple[int, int]:
        """How many runs the version has had, and how many failures."""

    async def steps_of(self, runs: Sequence[str]) -> dict[str, Json]:
        """The steps and tool calls that these runs recorded."""

    async def without_input(self, cycle: int, version: int) -> list[Case]:
        """The cycle's failures that made no case, but have an output or a comment to study."""

    async def count_without_input(self, cycle: int) -> int: ...

    async def crashes(self, version: int, manifest: Manifest, most: int) -> list[Crash]:
        """The latest crashes of the version's rollout, one for each input, as an agent of `manifest` takes it."""

    async def errors_since(self, version: int, after: int) -> list[str]:
        """The version's first errors after the run with this `seq`."""


class Checkpoints(Protocol):
    """What one cycle or trial has worked out and paid for so far, so that a retry pays nothing twice."""

    @property
    def scope(self) -> str: ...

    async def get(self, model: type[Kept], name: str = "") -> Kept | None: ...

    async def put(self, value: m.Checkpoint, name: str = "") -> None: ...

    async def scores(self, snapshot: str) -> dict[str, Scored]:
        """By `Case.score_key`."""

    async def add_scores(self, scores: Sequence[tuple[str, str, Scored]]) -> None:
        """Each is a snapshot, a case's key, and how the one did on the other."""

    async def runs_spent(self) -> int: ...


@dataclass(frozen=True)
class Version:
    number: int
    snapshot: str
    previous: int | None = None
    cycle: int | None = None  # None for an owner's edit
    published_by: str = "strop"
    cases_known: int = 0  # no later case can have shaped it
    sent: str | None = None  # the owner's own folder, if `snapshot` is its merge with what Strop had learned


class History(Protocol):
    """An agent's versions, proposals and lessons, and what its owner is shown of a cycle."""

    async def versions(self) -> dict[int, Version]: ...

    async def files(self, snapshot: str) -> Files: ...

    async def files_of(self, version: int) -> Files: ...

    async def save(self, files: Files) -> str:
        """Return their snapshot."""

    async def proposal(self, cycle: int) -> m.Proposal: ...

    async def waiting(self, live: int) -> m.Proposal | None: ...

    async def edit_of(self, cycle: int) -> int | None:
        """The cycle whose proposal, which waits or has gone out, is a person's edit of this one's."""

    async def provenance(self, manifest: Manifest, *, with_rejected: bool) -> Provenance: ...

    async def lessons(self, manifest: Manifest) -> list[str]:
        """The latest of its own, after any that other agents share with it."""

    async def banned(self) -> dict[str, str]:
        """The patches that are not to be offered again: each one's lesson by its fingerprint."""

    async def learn(self, once: str, fingerprint: str, text: str) -> None:
        """A second lesson with the same `once` changes nothing."""

    async def spent(self, cycle: int) -> tuple[Spent, float]:
        """The cycle's calls to models, and the seconds that it has taken."""

    async def log(
        self, once: str, event: str, text: str, *, version: int | None = None, cycle: int | None = None
    ) -> None: ...

    async def show_step(self, cycle: int, step: str) -> None: ...

    async def add_grounds(self, cycle: int, snapshot: str, grounds: Grounds) -> None:
        """Why a candidate was made, for `strop why`."""

    async def keep_trial(self, cycle: int, found: Sequence[m.Checkpoint], differences: Sequence[Difference]) -> None:
        """Put these in the cycle's checkpoints all at once, with the cases that were won and lost."""


class SpotChecks(Protocol):
    """The pairs that were drawn for people to compare, and their choices."""

    async def of_trial(self, trial: str) -> list[SpotCheck]:
        """In the order drawn."""

    async def add(self, trial: str, cycle: int, checks: Sequence[SpotCheck]) -> None: ...

    async def answered(self, judge: str, limit: int) -> list[SpotCheck]:
        """The latest on trials that this judge scored. They may lack their texts."""


class Unrated(Protocol):
    """The recent runs that answered and that nobody has rated, for the judge to read."""

    async def used(self) -> tuple[int, int]:
        """How many were read in the last 24 hours, and how many of those are of the random part."""

    async def draw(self, most: int) -> list[str]:
        """Those with the lowest tickets join the random part, even with a selected rating. Return the unread ones."""

    async def marked(self, most: int) -> list[str]:
        """Those that a rule marked and that have not been read, newest first."""

    async def run(self, name: str) -> Run | None:
        """With its version, and its conversation's earlier turns. None if it is gone, or the agent has been paused."""

    async def note(self, name: str, score: float | None, reason: str, *, drawn: bool) -> None: ...


class Problems(Protocol):
    """The causes that earlier cycles have found."""

    async def all(self) -> list[Problem]:
        """Merged ones too, oldest first."""

    async def releases(self) -> Releases: ...

    def changing(self) -> AbstractAsyncContextManager[list[Problem]]:
        """Change the list in place, with no other writer. It is then saved, and what has become of each is told."""

    async def recount(self) -> None:
        """Bring the counts of their failures up to date."""


@dataclass(frozen=True)
class Ports:
    """All for one agent. `open` takes the base version, and the account that tokens are counted against."""

    cases: CaseSource
    history: History
    checkpoints: Callable[[str], Checkpoints]
    open: Callable[[Files, str], AbstractAsyncContextManager[Session]]
    spot_checks: SpotChecks
    problems: Problems | None = None  # None where there is only ever one cycle

    def of_cycle(self, cycle: int) -> Checkpoints:
        return self.checkpoints(m.cycle_scope(cycle))
