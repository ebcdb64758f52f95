"""Drives a real Strop along every path of its workflows, and saves the histories. `scripts/record-histories` runs it.

Each scene has an agent of its own name. A new workflow, activity or update needs a place in one.
"""

import asyncio
import fnmatch
import gzip
import os
import re
import socket
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.client import Client, WorkflowUpdateFailedError

import strop
from strop.client.api import Api
from strop.errors import RefusedError, StropError
from strop.histories.archive import job_of, owner_of
from tests.acceptance.test_rollouts import QUICK, complain, traffic
from tests.acceptance.test_talking import change, edit, ruled
from tests.helpers.agents import Agent, complaints, router, topics
from tests.helpers.github import Repository
from tests.helpers.model_server import ModelServer
from tests.helpers.services import Services, announce
from tests.helpers.stack import Stack, wait_until

FOLDER = Path(__file__).parents[1] / "releases" / strop.__version__ / "histories"
SLOW = {"learn.py": "import time\ntime.sleep(300)\n"}
PRIVATE_FIELDS = {"identity", "stack_trace", "binary_checksum", "build_id"}


class Scenes:
    def __init__(self, stack, api, services, scratch):
        self.stack, self.api, self.services, self.scratch = stack, api, services, scratch

    def _agent(self, name, files=None, **manifest):
        return Agent.register(self.api, router(files, name=name, **manifest))

    def _temporal(self, workflow_id, act):
        async def connected():
            await act((await Client.connect(self.stack.temporal_address)).get_workflow_handle(workflow_id))

        asyncio.run(connected())

    def improving(self):
        """From a trigger to a stable version, with no person involved."""
        agent = self._agent("improving", trigger={"failures": 5}, rollout=QUICK | {"stage_time": "3s", "watch": "3s"})
        self._temporal(agent.workflow_id, lambda handle: handle.signal("feedback", complaints("refund")))
        for share in (20, 50, 90):
            agent.wait_for(share=share, busy=False)
            traffic(self.stack, agent, 300)
        agent.wait_for(phase="idle", stable_version=2)
        agent.improve()  # which finds nothing to do

    def reviewing(self):
        agent = self._agent("reviewing", publish={"cooldown": "15s"})
        agent.send(complaints("refund", 5))
        agent.improve()
        agent.ask("reject", reason="Not like this.")
        agent.improve(topics("refund", "loan"))
        agent.send(complaints("refund", 4, start=5) + complaints("fraud", 12))  # it is tried again on these
        agent.rest()
        agent.ask("approve")
        agent.improve(topics("refund", "loan", "fraud"))
        with suppress(StropError):  # it may need no approval
            agent.ask("approve")
        agent.wait_for(live_version=3)
        agent.ask("rollback", reason="It was a mistake.")
        agent.rest()

    def cooling(self):
        agent = self._agent("cooling", publish={"cooldown": "1h", "unsure": "always"})
        agent.send(complaints("refund", 5) + complaints("loan", 5))
        agent.improve(topics("refund"))
        agent.improve(topics("refund", "loan"))
        agent.wait_for(phase="cooling_down", busy=False)

    def expiring(self):
        agent = self._agent("expiring", publish={"expire": "1s"})
        agent.send(complaints("refund", 5))
        agent.improve()
        agent.wait_for(phase="idle")
        agent.improve(topics(without=("billing", "shipping", "account")))

    def scheduled(self):
        agent = self._agent("scheduled", trigger={"every": "2s"})
        agent.send(complaints("refund", 5))
        agent.wait_for(cycles=1)
        agent.rest()
        agent.ask("pause")

    def reverting(self):
        agent = self._agent("reverting", rollout=QUICK | {"stage_time": "1h"})
        agent.edit(topics("refunds"))
        complain(agent, [run for run in traffic(self.stack, agent, 200) if run["version"] == 2])
        agent.wait_for(live_version=1)
        agent.edit(topics("loan"))
        agent.edit(topics("fraud"))  # which cuts the last one's rollout short
        agent.ask("promote")
        agent.ask("promote", all=True)
        agent.rest()

    def watching(self):
        """With no stages, failures start a trial against the stable version."""
        agent = self._agent("watching")
        agent.edit(topics(without=("billing", "shipping")))
        agent.send(complaints("billing", 20, start=100))
        agent.wait_for(live_version=1, busy=False)

    def crashing(self):
        """One subject's crashes are tried. An outage's revert the edit as a precaution, and it goes out again."""
        agent = self._agent("crashing")
        agent.edit(topics("refunds"))
        for subject in ("ann", None):
            crash = {"input": "billing 1", "subject": subject, "error": "APIConnectionError"}
            agent.send_runs([crash | {"id": f"{subject} {number}"} for number in range(5)])
            agent.rest()
        agent.wait_for(live_version=3)

    def stopping(self):
        """A cycle is cancelled, one is terminated, and then the agent's own workflow is."""
        agent = self._agent("stopping", SLOW)
        agent.send(complaints("refund", 5))
        agent.rest()
        number = agent.start_cycle()
        wait_until(lambda: agent.cycle(number)["step"] == "making patch 1")
        agent.ask("pause")
        agent.ask("resume")
        for lost in (f"{agent.workflow_id}/cycle/2", agent.workflow_id):
            agent.start_cycle()
            self._temporal(lost, lambda handle: handle.terminate(reason="By an operator."))
            agent.rest()

    def overrunning(self):
        agent = self._agent("overrunning", SLOW, budget={"time": "2s"})
        agent.send(complaints("refund", 5))
        assert agent.improve()["state"] == "failed"

    def stalling(self):
        """The records move behind the workflow's back, so that it must read them again."""
        agent = self._agent("stalling")
        agent.edit(topics("refund"))
        agent.rest()
        for table in ("agents", "routings"):
            self.stack.sql(f"update {table} set revision = revision + 10 where agent = $1", agent.name)
        with suppress(RefusedError):
            agent.ask("promote")
        agent.wait_for(trouble=None, busy=False)

    def announcing(self):
        hook = self.services.hook("webhook")
        agent = self._agent("announcing", announce=announce(hook))
        agent.wait_for(live_version=1, busy=False)
        hook.refusal = (500, {}, "")
        agent.edit(topics("loan"))
        agent.edit({})  # which takes that edit back
        agent.edit(topics("refund"))
        self._temporal(agent.workflow_id, lambda handle: handle.terminate(reason="By an operator."))
        hook.refusal = None
        agent.wait_for(live_version=2, busy=False)

    def handing_over(self):
        git = {"repository": str(self.scratch / "bare.git")}
        folder = router(name="handing_over", publish={"target": "git"}, git=git)
        Repository(self.scratch, folder)
        agent = Agent.register(self.api, folder)
        agent.send(complaints("refund"))
        assert agent.improve()["state"] == "handed_over"

    def talking(self):
        with ModelServer(lambda _: change(edit("add", "Be short."))) as server:
            agent = ruled(self.api, server, name="talking")
            self.api.introspect(agent.name)
            self.api.tell(agent.name, "Keep answers short")
            agent.wait_for(live_version=2, busy=False)

    def scanning(self):
        with ModelServer(lambda _: {"explanation": "It is right.", "score": 1}) as server:
            agent = ruled(self.api, server, name="scanning", scan={"runs_per_day": 5})
            agent.send_runs([{"id": "one", "input": "billing 1", "output": "billing"}])
            wait_until(lambda: "suspects 0 of 1 run" in self.api.status(agent.name)["detail"])

    def returning(self):
        """A problem is fixed, and an owner's edit brings it back. A rule marks one run."""
        agent = self._agent("returning")
        agent.send_runs([{"id": "one", "input": "loans", "output": "Sorry, I cannot help with that."}])
        agent.send(complaints("refund"))
        agent.improve()
        agent.wait_for(live_version=2, busy=False)
        agent.edit(topics("cards"))
        wait_until(lambda: "returned" in [problem["status"] for problem in self.api.problems(agent.name)])
        agent.rest()

    def asking(self):
        """The workflows that serve one request."""
        agent = self._agent("asking")
        agent.send_runs([{"id": "one", "input": "billing 1", "output": "billing"}])
        self.api.rerun("one", agent=agent.name)
        self.api.health()

    def refusing(self):
        async def misuse(handle):
            await handle.signal("feedback", {"score": 7})
            await handle.signal("feedback")
            await handle.signal("fedback", {"score": 1})
            await handle.signal("finished", "text")
            for _ in range(3):  # a busy workflow takes an update in, and only then refuses it
                await handle.signal("wake")
                with suppress(WorkflowUpdateFailedError):
                    await handle.execute_update("approve")

        agent = self._agent("refusing")
        self._temporal(agent.workflow_id, misuse)
        agent.rest()

    def archiving(self):
        agent = self._agent("archiving", SLOW)
        agent.send(complaints("refund", 5))
        agent.rest()
        agent.start_cycle()
        self.api.archive(agent.name)
        self.api.unarchive(agent.name)
        agent.rest()

    def continuing(self):
        """A flood carries the workflow across continue-as-new, with a proposal waiting."""

        async def flood(handle):
            first = (await handle.describe()).run_id
            for _ in range(3):  # the last of these come when the history is full, and are left to the next run
                item = {"score": 1, "comment": "x" * 350_000}
                await asyncio.gather(*(handle.signal("feedback", item) for _ in range(4)))
            async with asyncio.timeout(90):
                while (await handle.describe()).run_id == first:
                    await asyncio.sleep(0.2)

        agent = self._agent("continuing")
        agent.send(complaints("refund", 5))
        agent.improve()

        async def gather_and_renew(handle):
            first = (await handle.describe()).run_id
            await asyncio.gather(*(handle.signal("feedback", {"score": 1}) for _ in range(150)))
            await handle.signal("renew")
            while (await handle.describe()).run_id == first:
                await asyncio.sleep(0.2)

        self._temporal(agent.workflow_id, flood)
        self._temporal(agent.workflow_id, gather_and_renew)
        agent.ask("approve")
        agent.rest()


def scrub(message, private):
    """Take out what tells of this machine. Replay reads none of it."""
    if isinstance(message, Payload):
        message.data = re.sub(private.encode(), b"elsewhere", message.data)
        return
    if isinstance(message, TaskQueue) and message.normal_name:  # a worker's own queue is named for its host
        message.name = "sticky"
    for field, value in message.ListFields():
        if field.name in PRIVATE_FIELDS:
            message.ClearField(field.name)
        elif isinstance(value, str):
            setattr(message, field.name, re.sub(private, "elsewhere", value))
        elif isinstance(value, Message):
            scrub(value, private)
        elif field.message_type:
            for each in value.values() if hasattr(value, "values") else value:
                if isinstance(each, Message):
                    scrub(each, private)


async def collect(address, scratch):
    places = (scratch, Path(__file__).parents[2], sys.prefix, sys.base_prefix, Path.home())
    private = "|".join(
        [*(re.escape(str(place)) + r"\b" for place in places), rf"(?<=@){re.escape(socket.gethostname())}"]
    )
    client, counts, files = await Client.connect(address), Counter(), {}
    for found in sorted([each async for each in client.list_workflows()], key=lambda each: each.start_time):
        ref = owner_of(found.id)
        name = f"{ref.agent}-{job_of(found.id).split()[0]}" if ref else "asking-doctor"
        counts[name] += 1
        if name.endswith("-check") and name != "asking-check":  # they are all alike
            continue
        history = await client.get_workflow_handle(found.id, run_id=found.run_id).fetch_history()
        for event in history.events:
            scrub(event, private)
        files[f"{name}-{counts[name]}.json.gz"] = gzip.compress(history.to_json().encode(), mtime=0)
    return files


def play(scenes, name):
    try:
        getattr(scenes, name)()
    except Exception:
        print(f"{name} did not play to its end, and keeps its old histories.\n{traceback.format_exc()}", flush=True)
        return False
    print(f"Played {name}.", flush=True)
    return True


def main(names):
    every = [name for name in vars(Scenes) if not name.startswith("_")]
    if set(names) - set(every):
        sys.exit(f"The scenes are {', '.join(every)}.")
    os.environ["LOGNAME"] = "owner"  # requests are made in this name
    with tempfile.TemporaryDirectory() as folder, Services() as services:
        scratch = Path(folder).resolve()
        with Stack(scratch / "home", services.variables) as stack, Api(stack.url, stack.token) as api:
            scenes, names = Scenes(stack, api, services, scratch), names or every
            with ThreadPoolExecutor(5) as threads:
                played = list(compress(names, threads.map(lambda name: play(scenes, name), names)))
            files = asyncio.run(collect(stack.temporal_address, scratch))
    FOLDER.mkdir(parents=True, exist_ok=True)
    for scene in played:
        for old in FOLDER.glob(f"{scene}-*"):
            old.unlink()
        for name in fnmatch.filter(files, f"{scene}-*"):
            (FOLDER / name).write_bytes(files[name])
    sys.exit(played != names)


if __name__ == "__main__":
    main(sys.argv[1:])
