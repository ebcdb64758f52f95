"""An agent that scans, runs cycles and acts on their verdicts, as its workflow would."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial

from strop.core import messages as m
from strop.core import triggers
from strop.core.agent.manifest import manifest_of
from strop.core.agent.snapshot import Files, snapshot_hash
from strop.core.diagnose import scanning
from strop.core.feedback.items import Feedback
from strop.core.lifecycle import waiting
from strop.engine import cycle, evidence, gate, lessons, scan
from strop.engine.memory.cases import MemoryCases
from strop.engine.memory.records import MemoryHistory, MemoryProblems, MemorySpotChecks
from strop.engine.memory.runner import Answer, FunctionRunner, Scorer
from strop.engine.ports import Model, Ports, Session, Version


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
