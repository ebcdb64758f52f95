"""Runs and scores a Python function in place of a sandboxed version."""

import inspect
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeAlias

from strop.core.agent.manifest import manifest_of
from strop.core.agent.snapshot import Change, Files
from strop.core.feedback.cases import Case
from strop.core.trial.scoring import Result, Scored
from strop.core.trial.tool_matching import Shareable, Wanted, outcome_of, shareable
from strop.core.values import Json
from strop.engine.ports import Model, Program, ScoreAll
from strop.engine.scoring import Scoring, storable_result
from strop.errors import InputError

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
