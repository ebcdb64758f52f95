"""One run: start the teams, let a scenario loose on them, wait for rest, and check."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import asyncpg
from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig

from benchmarks.faults import checks, records
from benchmarks.faults.diary import DONE
from benchmarks.faults.doors import Doors
from strop.store.database import UNREACHABLE

ALWAYS_NEEDED = ("acknowledged feedback items", "publishes", "reverts")
# What a terminated workflow had not stored comes in when its history is archived.
AWAITED = (checks.it_is_at_rest, checks.nothing_is_lost)


class Run:
    def __init__(self, options, cluster, diary, teams):
        self.options, self.cluster, self.diary, self.teams = options, cluster, diary, teams
        self.findings, self.remarks, self.work = [], [], Counter()
        self.needed = list(ALWAYS_NEEDED)
        self.doors = None
        self._began = time.monotonic()

    def say(self, text):
        print(f"{time.monotonic() - self._began:4.0f} s  {text}", flush=True)

    async def play(self, scenario):
        await self.within(180, "the start", self.cluster.ready())
        quiet = Runtime(telemetry=TelemetryConfig(logging=None))  # about its retries
        self.doors = Doors(self.cluster, await Client.connect(self.cluster.temporal_address, runtime=quiet))
        async with self.doors.http:
            await asyncio.gather(*(team.register(self.doors) for team in self.teams))
            self.say(f"{len(self.teams)} agents are registered")
            stopping = asyncio.Event()
            async with asyncio.TaskGroup() as group:
                people = [group.create_task(team.serve(self.doors, stopping, self.options.pace)) for team in self.teams]
                people += [group.create_task(team.own(self.doors, stopping)) for team in self.teams]
                await scenario(self)
                self.say("the faults are over")
                await self._until_worth_checking()
                stopping.set()
                await self.within(self.options.patience, "an answer to every sender", asyncio.gather(*people))
            self.say("the senders have stopped")
            await self._check()
            await self._copy_the_log()

    async def within(self, seconds, what, work):
        try:
            async with asyncio.timeout(seconds):
                return await work
        except TimeoutError:
            self.findings.append(f"{what} did not come within {seconds:.0f} s")

    async def until_work(self, activities):
        """Wait until the workers have completed this many more."""
        goal = self.diary.total(DONE) + activities
        while self.diary.total(DONE) < goal:
            await asyncio.sleep(0.05)

    async def sql(self, query, *arguments):
        while True:
            with suppress(*UNREACHABLE):
                db = await asyncpg.connect(self.cluster.database_url)
                try:
                    return await db.fetch(query, *arguments)
                finally:
                    db.terminate()
            await asyncio.sleep(0.5)

    async def _until_worth_checking(self):
        deadline = time.monotonic() + self.options.patience
        while time.monotonic() < deadline:
            if not checks.vacuous(self._work_in(await self._read(ask=False)), self.needed):
                return
            await asyncio.sleep(1)

    async def _read(self, *, ask=True):
        db = await asyncpg.connect(self.cluster.database_url)
        try:
            return {
                team: await records.read(db, team.name, await self.doors.state(team.name) if ask else None)
                for team in self.teams
            }
        finally:
            await db.close()

    async def _copy_the_log(self):
        """The database goes with the run, and this is where a fault is traced."""
        entries = await self.sql("select at, agent, event, left(text, 300) from log order by agent, seq")
        lines = [f"{at:%X} {agent} {event}: {' '.join(text.split())}\n" for at, agent, event, text in entries]
        (self.cluster.home.logs / "agents.txt").write_text("".join(lines))

    def _work_in(self, found):
        work = Counter()
        for team, its in found.items():
            work.update(checks.work_done(its, team.ledger))
        return work

    async def _check(self):
        """Rest is two readings in a row that are the same and show nothing in hand."""
        deadline, earlier = time.monotonic() + self.options.patience, None
        while time.monotonic() < deadline:
            found = await self._read()
            if found == earlier and not _faults(found, AWAITED):
                self.say("every agent is at rest")
                break
            earlier = found
            await asyncio.sleep(1)
        self.findings += _faults(found, checks.CHECKS)
        self.work = self._work_in(found)
        self.findings += checks.vacuous(self.work, self.needed) + checks.unclear(self.doors.refusals)


def _faults(found, by):
    return [f"{team.name}: {fault}" for team, its in found.items() for check in by for fault in check(its, team.ledger)]
