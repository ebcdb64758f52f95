"""The engine's ports as the service gives them: PostgreSQL, the sandbox and the agent's model provider."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NoReturn, cast

from strop import feedback_processing
from strop.core import messages as m
from strop.core.agent.manifest import Manifest, manifest_of
from strop.core.agent.snapshot import File, Files, changes
from strop.core.cost import Spent
from strop.core.diagnose.scanning import Suspected
from strop.core.explain.blame import Grounds
from strop.core.feedback.cases import Case
from strop.core.feedback.conversations import before_answer
from strop.core.feedback.ratings import Rating
from strop.core.guard.base import PROSE, Provenance, new_lines
from strop.core.problems.problem import Problem, Releases
from strop.core.propose import examples
from strop.core.rollout import Crash
from strop.core.trial.recap import Difference
from strop.core.trial.weighting import Served, Weighting
from strop.core.values import Json
from strop.delivery import problem_news
from strop.engine.lessons import OWN_LESSONS, SHARED_LESSONS
from strop.engine.ports import Ports, Session, Version
from strop.errors import InputError
from strop.llm.gateway import Gateway
from strop.llm.model_client import ModelClient
from strop.llm.retries import Retries
from strop.sandbox.case_runner import SandboxRunner
from strop.sandbox.scratch import require_disk_space
from strop.store import (
    agents,
    audit_log,
    cases,
    cycles,
    exposures,
    intake,
    line_history,
    model_calls,
    pending_feedback,
    problems,
    ratings,
    snapshots,
    tallies,
    traffic,
)
from strop.store.checkpoints import StoredCheckpoints
from strop.store.database import Db, Pool, transaction
from strop.store.spot_checks import StoredSpotChecks
from strop.store.tool_results import StoredToolResults


@dataclass(frozen=True)
class WorkerSession(Session):
    runner: SandboxRunner
    model: ModelClient | None


@dataclass(frozen=True)
class WorkerContext:
    """What a trial worker's activities work with."""

    pool: Pool
    scratch: Path
    retries: Retries | None = None  # with none, a model's faults are waited out only briefly

    def ports(self, ref: m.Ref) -> Ports:
        return replace(stored_ports(self.pool, ref), open=partial(self.open, ref))

    @asynccontextmanager
    async def open(self, ref: m.Ref, base: Files, account: str) -> AsyncIterator[WorkerSession]:
        """A case runner for this base version, and its models. Their tokens are counted against `account`."""
        manifest = manifest_of(base)
        require_disk_space(self.scratch)
        async with AsyncExitStack() as stack:
            caller = None
            if manifest.models:
                caller = await stack.enter_async_context(ModelClient(self.pool, ref, manifest, account, self.retries))
            runner = SandboxRunner(
                base,
                self.scratch,
                Gateway(caller) if caller else None,
                caller,
                workspace=ref.workspace,
                tool_results=StoredToolResults(self.pool, ref, account),
            )
            yield WorkerSession(await stack.enter_async_context(runner), caller)
            require_disk_space(self.scratch)  # or a proposer or a check that could not write would end the cycle


def stored_ports(db: Db, ref: m.Ref) -> Ports:
    """For a worker that runs no owner's code, and so can open no session."""

    def refuse(base: Files, account: str) -> NoReturn:
        raise AssertionError("only a trial worker may run an agent")

    checkpoints = partial(StoredCheckpoints, db, ref)
    return Ports(
        StoredCases(db, ref),
        StoredHistory(db, ref),
        checkpoints,
        refuse,
        StoredSpotChecks(db, ref),
        StoredProblems(db, ref),
    )


@dataclass(frozen=True)
class StoredProblems:
    db: Db
    ref: m.Ref

    async def all(self) -> list[Problem]:
        return await problems.load(self.db, self.ref)

    async def releases(self) -> Releases:
        return await problems.releases(self.db, self.ref)

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[list[Problem]]:
        async def tell(db: Db) -> None:
            if await problem_news.follow(db, self.ref):
                await intake.request_wake(db, self.ref)

        async with problems.changing(cast(Pool, self.db), self.ref, tell) as (_, known):
            yield known

    async def recount(self) -> None:
        await problems.recount(cast(Pool, self.db), self.ref)


@dataclass(frozen=True)
class StoredCases:
    db: Db
    ref: m.Ref

    async def study(self, limit: int, until: int | None = None) -> list[Case]:
        return await cases.study(self.db, self.ref, limit, until)

    async def unseen(self, *, after: int | None, with_expected: bool, limit: int) -> list[Case]:
        return await cases.unseen(self.db, self.ref, after=after, with_expected=with_expected, limit=limit)

    async def suspected(self, version: int) -> list[Suspected]:
        return await cases.suspected(self.db, self.ref, version)

    async def critical(self) -> list[Case]:
        return await cases.critical(self.db, self.ref)

    async def by_id(self, ids: Iterable[str]) -> dict[str, Case]:
        return await cases.by_id(self.db, self.ref, ids)

    async def ratings(self, each: int) -> list[Rating]:
        return await ratings.sample(self.db, self.ref, each)

    async def marks(self) -> m.Marks:
        return tallies.marks(await tallies.read(self.db, self.ref))

    async def served(self) -> Sequence[Served]:
        return await traffic.served(self.db, self.ref)

    async def strata(self, unseen: Sequence[Case], studied: Sequence[Case]) -> Weighting:
        return await traffic.strata(self.db, self.ref, unseen, studied)

    async def production(self, version: int) -> tuple[int, int]:
        counts = await tallies.read(self.db, self.ref)
        return counts[tallies.on_version(tallies.TRAFFIC, version)], counts[
            tallies.on_version(tallies.FAILURES, version)
        ]

    async def steps_of(self, runs: Sequence[str]) -> dict[str, Json]:
        return await intake.steps_of(self.db, self.ref, runs)

    async def without_input(self, cycle: int, version: int) -> list[Case]:
        return await pending_feedback.without_input(self.db, self.ref, cycle, version)

    async def count_without_input(self, cycle: int) -> int:
        return await feedback_processing.failures_without_input(self.db, self.ref, cycle)

    async def crashes(self, version: int, manifest: Manifest, most: int) -> list[Crash]:
        found = []
        for run in await exposures.crashed_runs(self.db, self.ref, version, most):
            turn = before_answer(run.get("input"), run.get("output"))
            asked = await intake.as_agent_takes(self.db, self.ref, manifest, turn, run.get("conversation"), run["seq"])
            found.append(Crash(run["seq"], asked, run["error"], run["share"] < 100, run.get("tool_calls", ())))
        return found

    async def errors_since(self, version: int, after: int) -> list[str]:
        return await exposures.errors_since(self.db, self.ref, version, after)


@dataclass(frozen=True)
class StoredHistory:
    db: Db
    ref: m.Ref

    async def versions(self) -> dict[int, Version]:
        names = ("version", "snapshot", "previous", "cycle", "published_by", "cases_known", "sent")
        return {
            row["version"]: Version(*map(row.__getitem__, names)) for row in await agents.versions(self.db, self.ref)
        }

    async def files(self, snapshot: str) -> Files:
        return await snapshots.load(self.db, self.ref.workspace, snapshot)

    async def files_of(self, version: int) -> Files:
        return await agents.files_of(self.db, self.ref, version)

    async def save(self, files: Files) -> str:
        return await snapshots.save(cast(Pool, self.db), self.ref.workspace, files)

    async def proposal(self, cycle: int) -> m.Proposal:
        return m.Proposal.model_validate((await cycles.get(self.db, self.ref, cycle))["proposal"])

    async def waiting(self, live: int) -> m.Proposal | None:
        return (await cycles.loose_ends(self.db, self.ref, live))[2]

    async def edit_of(self, cycle: int) -> int | None:
        return await cycles.edit_of(self.db, self.ref, cycle, "waiting", "published", "handed_over")

    async def provenance(self, manifest: Manifest, *, with_rejected: bool) -> Provenance:
        db, ref = self.db, self.ref

        def has_kind(path: str, kinds: Collection[str]) -> bool:
            return manifest.kind_of(path) in kinds or ("prompt" in kinds and bool(manifest.constants_in(path)))

        async def files(snapshot: str, kinds: Collection[str]) -> Files:
            listing = await snapshots.listing(db, ref.workspace, snapshot)
            wanted = {path: name for path, (name, _) in listing.items() if has_kind(path, kinds)}
            contents = await snapshots.contents(db, ref.workspace, wanted.values())
            return {path: contents[name] for path, name in wanted.items()}

        folders = [(await agents.records(db, ref)).registered_snapshot]
        edits = [version for version in await agents.versions(db, ref) if not version["cycle"]]
        if edits[-1]["reverted"]:  # the live version then comes from an earlier folder
            folders += [version["snapshot"] for version in edits if not version["reverted"]][-1:]

        rejected: dict[str, int] = {}
        lines: dict[str, int] = {}
        for proposal in await cycles.rejected(db, ref) if with_rejected else []:
            if "examples" in proposal.kinds:
                before = await files(await agents.snapshot_of(db, ref, proposal.base), ["examples"])
                after = await files(proposal.snapshot, ["examples"])
                rejected |= dict.fromkeys(await asyncio.to_thread(_added, before, after), proposal.cycle)
            if set(PROSE) & set(proposal.kinds):
                before = await files(await agents.snapshot_of(db, ref, proposal.base), PROSE)
                after = await files(proposal.snapshot, PROSE)
                lines |= dict.fromkeys(await asyncio.to_thread(new_lines, changes(before, after)), proposal.cycle)

        written = [await files(folder, ["examples", "prompt", "skill"]) for folder in folders]
        for proposal, edited in await cycles.sent_by_people(db, ref):
            if "examples" in proposal.kinds:
                before = await files(edited or await agents.snapshot_of(db, ref, proposal.base), ["examples"])
                after = await files(proposal.snapshot, ["examples"])
                written.append(await asyncio.to_thread(_only_added, before, after))
        return Provenance(written, rejected, lines)

    async def lessons(self, manifest: Manifest) -> list[str]:
        db, ref, shared = self.db, self.ref, []
        for agent, live, text in (
            await audit_log.shared_with(db, ref, SHARED_LESSONS * 4) if manifest.lessons.share else []
        ):
            if (await agents.manifest_of(db, m.Ref(workspace=ref.workspace, agent=agent), live)).lessons.share:
                shared.append(text)
        return [*shared[:SHARED_LESSONS], *await audit_log.lessons(db, ref, OWN_LESSONS)]

    async def banned(self) -> dict[str, str]:
        return await audit_log.refused(self.db, self.ref)

    async def learn(self, once: str, fingerprint: str, text: str) -> None:
        await audit_log.learn(self.db, self.ref, once, fingerprint, text)

    async def spent(self, cycle: int) -> tuple[Spent, float]:
        started = (await cycles.get(self.db, self.ref, cycle))["started_at"]
        calls = await model_calls.spent(self.db, self.ref, m.cycle_scope(cycle))
        return calls, (datetime.now(UTC) - started).total_seconds()

    async def log(
        self, once: str, event: str, text: str, *, version: int | None = None, cycle: int | None = None
    ) -> None:
        await audit_log.write(self.db, self.ref, once, event, text, version=version, cycle=cycle)

    async def show_step(self, cycle: int, step: str) -> None:
        await cycles.show_step(self.db, self.ref, cycle, step)

    async def add_grounds(self, cycle: int, snapshot: str, grounds: Grounds) -> None:
        await line_history.add_grounds(self.db, self.ref, cycle, snapshot, grounds)

    async def keep_trial(self, cycle: int, found: Sequence[m.Checkpoint], differences: Sequence[Difference]) -> None:
        async with transaction(cast(Pool, self.db)) as db:
            for value in found:
                await StoredCheckpoints.of_cycle(db, self.ref, cycle).put(value)
            await cycles.keep_differences(db, self.ref, cycle, differences)


def _only_added(before: Files, after: Files) -> Files:
    found = {}
    for path, file in after.items():
        with suppress(InputError):  # `strop forget` may have blanked it
            rows = examples.rows_added(examples.read(before.get(path), path), examples.read(file, path))
            found[path] = File("".join(f"{row.line}\n" for row in rows).encode())
    return found


def _added(before: Files, after: Files) -> list[str]:
    rows = []
    for path, file in after.items():
        if file != before.get(path):
            with suppress(InputError):  # `strop forget` may have blanked it
                rows += examples.rows_added(examples.read(before.get(path), path), examples.read(file, path))
    return [row.key for row in rows]
