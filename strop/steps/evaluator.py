"""Scores for snapshots on cases, each paid for once and within a budget."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from strop.core.feedback.cases import Case
from strop.core.trial.scoring import Scored
from strop.sandbox.bench import Bench
from strop.sandbox.runner import Runner
from strop.steps.room import require_room
from strop.store import snapshots
from strop.store.workings import Workings

SAVE_EVERY = 0.05
MOST_SEATED = 3


class Evaluator:
    def __init__(self, bench: Bench, scratch: Path, workings: Workings, spent: int) -> None:
        self.manifest = bench.manifest
        self.runs_left = bench.manifest.budget.runs - spent
        self._bench = bench
        self._scratch = scratch
        self._workings = workings
        self._seated: dict[str, tuple[Runner, AsyncExitStack]] = {}  # the least recently used first
        self._known: dict[str, dict[str, Scored]] = {}
        self._unsaved: list[tuple[str, str, Scored]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(seat.aclose() for _, seat in self._seated.values()))

    async def known(self, snapshot: str) -> dict[str, Scored]:
        """What has been paid for so far, by `Case.score_key`."""
        if snapshot not in self._known:
            self._known[snapshot] = await self._workings.scores(snapshot)
        return self._known[snapshot]

    async def run(self, names: Sequence[str], cases: Sequence[Case], *, must: bool = False) -> bool:
        """Run the cases that these snapshots have not all met. False if the budget ended first.

        A name of the form "snapshot#tag" has scores of its own, and so runs its cases afresh.
        """
        known = [await self.known(name) for name in names]
        unmet = [case for case in cases if not all(case.score_key in scores for scores in known)]
        affordable = unmet if must else unmet[: max(self.runs_left, 0) // len(names)]
        if affordable:
            self.runs_left -= len(affordable) * len(names)
            runners = {name: await self._runner(name.partition("#")[0]) for name in names}
            queue = iter(affordable)
            lanes = [self._lane(runners, queue) for _ in range(self.manifest.trial.concurrency)]
            await self._save_while([asyncio.create_task(lane) for lane in lanes])
        return len(affordable) == len(unmet)

    async def _runner(self, snapshot: str) -> Runner:
        if snapshot in self._seated:
            self._seated[snapshot] = self._seated.pop(snapshot)
        else:
            if len(self._seated) == MOST_SEATED:
                await self._seated.pop(next(iter(self._seated)))[1].aclose()
            files = await snapshots.load(self._workings.db, self._workings.ref.workspace, snapshot)
            seat = AsyncExitStack()
            self._seated[snapshot] = await seat.enter_async_context(self._bench.seat(files)), seat
        return self._seated[snapshot][0]

    async def _lane(self, runners: Mapping[str, Runner], queue: Iterator[Case]) -> None:
        # The scope is in each run's label, so that the gate never gets a reply that the search has seen.
        names = {f"{self._workings.scope}/{name}": name for name in runners}
        labelled = {label: runners[name] for label, name in names.items()}
        for case in queue:
            for label, scored in (await self._bench.run(labelled, case)).items():
                if scored.error or scored.scorer_error:  # a score is kept for good
                    require_room(self._scratch)
                self._known[names[label]][case.score_key] = scored
                self._unsaved.append((names[label], case.score_key, scored))

    async def _save_while(self, lanes: list[asyncio.Task[None]]) -> None:
        try:
            running = set(lanes)
            while running:
                done, running = await asyncio.wait(running, timeout=SAVE_EVERY)
                await self._save()
                for lane in done:
                    lane.result()
        finally:
            for lane in lanes:
                lane.cancel()
            await asyncio.gather(*lanes, return_exceptions=True)
            await self._save()

    async def _save(self) -> None:
        batch, self._unsaved = self._unsaved, []
        if batch:
            await self._workings.add_scores(batch)
