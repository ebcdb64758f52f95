"""The ways into Strop, for callers that try again until they have an answer."""

import asyncio
from collections import Counter
from datetime import timedelta

import httpx2
from temporalio.client import WorkflowQueryFailedError
from temporalio.service import RPCError, RPCStatusCode

from strop.core.messages import TASK_QUEUE, Ref

PAUSE = 0.5
PATIENCE = timedelta(seconds=10)


def workflow_id(agent):
    return Ref(workspace="default", agent=agent).workflow_id


class Doors:
    def __init__(self, cluster, temporal):
        self.temporal = temporal
        self.refusals = Counter()  # by status and message
        headers = {"Authorization": f"Bearer {cluster.token}"}
        self.http = httpx2.AsyncClient(
            base_url=f"{cluster.url}/v1", headers=headers, timeout=150, trust_env=False, verify=False
        )

    async def call(self, path, body=None, *, may_refuse=False):
        """A POST, or with no body a GET. Returns None if Strop may say no, and does."""
        while True:
            try:
                response = await self.http.request("GET" if body is None else "POST", path, json=body)
            except httpx2.TransportError:
                self.refusals["no answer", "The API is down."] += 1
            else:
                if response.is_success:
                    return response.json()
                later = response.status_code == 429 or "Try again later" in response.text
                if response.status_code == 409 and may_refuse and not later:
                    return None
                if response.status_code < 500 and not later:
                    raise RuntimeError(f"{path} was refused with {response.status_code}: {response.text}")
                self.refusals[response.status_code, response.json()["error"][:100]] += 1
            await asyncio.sleep(PAUSE)

    async def signal_once(self, agent, items):
        """Return whether it was acknowledged. A workflow that has been terminated is started again."""
        try:
            try:
                handle = self.temporal.get_workflow_handle(workflow_id(agent))
                await handle.signal("feedback", items, rpc_timeout=PATIENCE)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                await self.temporal.start_workflow(
                    "AgentWorkflow",
                    id=workflow_id(agent),
                    task_queue=TASK_QUEUE,
                    start_signal="feedback",
                    start_signal_args=[items],
                    rpc_timeout=PATIENCE,
                )
        except RPCError as error:
            self.refusals["signal", error.status.name] += 1
            return False
        return True

    async def signal(self, agent, items):
        while not await self.signal_once(agent, items):
            await asyncio.sleep(PAUSE)

    async def state(self, agent):
        """Straight from the workflow, since the API's status would wake it and fill in from the records."""
        try:
            return await self.temporal.get_workflow_handle(workflow_id(agent)).query("state", rpc_timeout=PATIENCE)
        except (RPCError, WorkflowQueryFailedError):
            return None
