"""The API's side of Temporal: waking agents, asking things of them, and reading their status."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
    WorkflowQueryRejectedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import QueryRejectCondition, WorkflowIDConflictPolicy
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from strop.connections import AGENT_WORKFLOW, life_of, wake
from strop.core import lifecycle, pacing
from strop.core import messages as m
from strop.core.isolation import Isolation
from strop.core.lifecycle.status import RUNS_LOOKED_AT, SCANNING_FACT, TRIGGER_FACT, use_warnings
from strop.core.trial import judge_record
from strop.core.trial.rubrics import RubricProposal
from strop.errors import RefusedError, StropError
from strop.store import (
    agents,
    cycles,
    exposures,
    intake,
    otlp_spans,
    pending_feedback,
    summaries,
    tallies,
    trigger_state,
)
from strop.store.checkpoints import StoredCheckpoints
from strop.store.database import Pool

QUERY_PATIENCE = timedelta(seconds=3)
UPDATE_PATIENCE = 120
BETWEEN_WAKES = 0.1
SWEEP = 30  # for outbox rows that another API process left behind
SLOTS = 2  # for each agent's checks, reruns and talks, so that one agent cannot take every trial slot
SLOT_WAIT = 10
BETWEEN_ROLL_CALLS = 5
ROLL_CALLS_MISSED = 3  # in a row, since a Temporal that has just restarted lists no worker
UNREACHABLE = (RPCError, TimeoutError, RuntimeError)  # the last is that of a client which has never connected
# A trial worker with every slot taken stops asking for trials, but not for deliveries.
_WORKERS = {
    "workflows": (m.TASK_QUEUE, TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW),
    "trials": (m.DELIVERY_QUEUE, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY),
}

Result = TypeVar("Result")
Handle = TypeVar("Handle")

log = logging.getLogger("strop")

ALL_ASKED_UP_TO = 100
ASKED_AT_ONCE = 16


class WorkflowClient:
    def __init__(self, client: Client, pool: Pool) -> None:
        self.client = client
        self._pool = pool
        self._outbox_filled = asyncio.Event()
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._silences: dict[str, str] = {}  # why each workflow did not answer when it was last asked

    def outbox_filled(self) -> None:
        self._outbox_filled.set()

    async def keep_waking(self) -> None:
        """However much comes in, each agent gets a few signals a second at most."""
        while True:
            self._outbox_filled.clear()
            try:
                sent = await intake.send_wakes(self._pool, self._wake_all)
            except Exception as error:  # either server may be restarting, and the rows are still there
                log.warning("Could not wake the workflows, and will try again: %s", error)
                await asyncio.sleep(1)
                continue
            if sent:
                await asyncio.sleep(BETWEEN_WAKES)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._outbox_filled.wait(), SWEEP)

    async def wake_last(self) -> None:
        """For a process that is stopping. What it cannot send is left to another's sweep."""
        with suppress(Exception):
            await asyncio.wait_for(intake.send_wakes(self._pool, self._wake_all), 1)

    async def _wake_all(self, refs: set[m.Ref]) -> None:
        await asyncio.gather(*(wake(self.client, ref) for ref in refs))

    async def ask(self, ref: m.Ref, request: m.Request) -> m.Answer:
        start: WithStartWorkflowOperation[None, None] = WithStartWorkflowOperation(
            AGENT_WORKFLOW,
            id=ref.workflow_id,
            task_queue=m.TASK_QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            static_summary=life_of(ref),
        )
        try:
            async with asyncio.timeout(UPDATE_PATIENCE):
                answer: m.Answer = await self.client.execute_update_with_start_workflow(
                    request.UPDATE,
                    request,
                    start_workflow_operation=start,
                    result_type=m.Answer,
                )
        except WorkflowUpdateFailedError as error:
            raise RefusedError(_innermost(error)) from None
        except (TimeoutError, WorkflowUpdateRPCTimeoutOrCancelledError):
            raise StropError(f"The agent's workflow did not answer. `strop status {ref.agent}` says why.") from None
        return answer

    async def check(self, order: m.CheckOrder) -> m.Checked:
        summary, failed = f"Check that {order.ref.agent} works", "The agent could not be tried: "
        return await self._run_once("CheckWorkflow", "check", order, m.Checked, summary, failed)

    async def consult(self, workflow: str, order: m.TellOrder | m.IntrospectOrder) -> m.Finding:
        doing = "Read the owner's words to" if isinstance(order, m.TellOrder) else "Study the runs of"
        return await self._run_once(workflow, "talk", order, m.Finding, f"{doing} {order.ref.agent}")

    async def rerun(self, order: m.RerunOrder) -> m.Finding:
        summary = f"Run a recorded input again on v{order.version} of {order.ref.agent}"
        return await self._run_once(
            "RerunWorkflow", "rerun", order, m.Finding, summary, "The run could not be repeated: "
        )

    async def _run_once(
        self,
        workflow: str,
        job: str,
        order: m.CheckOrder | m.TellOrder | m.IntrospectOrder | m.RerunOrder,
        returns: type[Result],
        summary: str,
        failed: str = "",
    ) -> Result:
        """Run a workflow of its own for one request, and wait for it. `failed` opens the error's message."""
        line, deadline = f"{order.ref.workflow_id}/{job}", time.monotonic() + SLOT_WAIT
        start = partial(
            self.client.start_workflow,
            workflow,
            order,
            task_queue=m.TASK_QUEUE,
            result_type=returns,
            execution_timeout=timedelta(minutes=16),
            static_summary=summary,
        )
        async with self._lines.setdefault(line, asyncio.Lock()):
            while not (handle := await _start_in_free_slot(line, start)):
                if time.monotonic() > deadline:
                    raise RefusedError(
                        f"{order.ref.agent} has {SLOTS} {job}s under way, which is the most at once. Try again later."
                    )
                await asyncio.sleep(0.2)
        watching = asyncio.create_task(self._end_if_no_worker(handle))
        try:
            result: Result = await handle.result()
        except WorkflowFailureError as error:
            raise StropError(failed + _innermost(error)) from None
        finally:
            watching.cancel()
        return result

    async def _end_if_no_worker(self, handle: WorkflowHandle[Any, Any]) -> None:
        """Or the request would wait in silence for a quarter of an hour."""
        missed = 0
        while True:
            await asyncio.sleep(BETWEEN_ROLL_CALLS)
            with suppress(RPCError):
                why = await self.missing_worker()
                missed = missed + 1 if why else 0
                if missed >= ROLL_CALLS_MISSED:
                    return await handle.terminate(reason=why)

    async def status(self, ref: m.Ref) -> lifecycle.Status:
        """The records fill in what the workflow has not heard yet, and answer for it if it cannot."""
        if await agents.is_archived(self._pool, ref):  # it has no workflow, and a look must not start one
            return await self._filled_in(ref, await self._from_records(ref))
        pending = await intake.wake_requested(self._pool, ref)
        try:
            status = await self._query(ref)
        except (*UNREACHABLE, WorkflowQueryFailedError, WorkflowQueryRejectedError) as error:
            self._silences[ref.workflow_id] = await self._why_silent(ref, error)
            return await self.recorded_status(ref)
        self._silences.pop(ref.workflow_id, None)
        # A new workflow may still be reading the records, and any may have yet to hear of a rollback.
        if not status.live_version or await agents.is_reverted(self._pool, ref, status.live_version):
            status = await self._from_records(ref)
        status.busy |= pending
        return await self._filled_in(ref, status)

    async def recorded_status(self, ref: m.Ref) -> lifecycle.Status:
        """In place of a workflow that does not answer."""
        why = self._silences.get(ref.workflow_id, "The agent's workflow is slow, or cannot be reached.")
        status = await self._from_records(ref)
        status.trouble = f"{why} This status comes from the records."
        return await self._filled_in(ref, status)

    async def _from_records(self, ref: m.Ref) -> lifecycle.Status:
        return lifecycle.describe_records(ref, await agents.records(self._pool, ref), datetime.now(UTC))

    async def _filled_in(self, ref: m.Ref, status: lifecycle.Status) -> lifecycle.Status:
        status.forget_past_cooldown(datetime.now(UTC))
        status.facts = status.facts or [status.detail]  # a worker of 0.1.0 gives none
        if status.cycle:
            step, trouble = await cycles.progress(self._pool, ref, status.cycle)
            status.trouble = status.trouble or trouble
            if step:
                status.detail, *status.facts = (
                    text.replace(" is running (", f" is running: {step} (", 1)
                    for text in (status.detail, *status.facts)
                )
        status.feedback_total = (await tallies.read(self._pool, ref))[tallies.FEEDBACK]
        status.set_aside = await pending_feedback.read_set_aside(self._pool, ref)
        status.warnings = use_warnings(await intake.latest_uses(self._pool, ref, RUNS_LOOKED_AT))
        status.warnings += await otlp_spans.warnings(self._pool, ref)
        proposed = await StoredCheckpoints(self._pool, ref, judge_record.SCOPE).get(RubricProposal)
        if proposed and proposed.applies_to(await agents.manifest_of(self._pool, ref, status.live_version)):
            status.rubric_proposal = proposed
        if status.live_version != status.stable_version and status.phase != "paused":
            await self._add_forecast(ref, status)
        return status

    async def _add_forecast(self, ref: m.Ref, status: lifecycle.Status) -> None:
        """Here and not in a survey, since the end moves on while no run comes, and then there is no survey."""
        gauges, now = await trigger_state.read_gauges(self._pool, ref), datetime.now(UTC)
        if not (pace := gauges.traffic.pace) or gauges.revision != (await agents.standing(self._pool, ref)).revision:
            return
        began = await exposures.stage_began(self._pool, ref, gauges.revision)
        status.rollout = pacing.forecast(pace, began, await exposures.recent_traffic(self._pool, ref), now)
        triggers = [fact for fact in status.facts if fact.startswith((TRIGGER_FACT, SCANNING_FACT))]
        status.facts.insert(len(status.facts) - len(triggers), status.rollout.text(now))
        status.warnings += filter(None, [status.rollout.warning])

    async def _query(self, ref: m.Ref, *, start: bool = True) -> lifecycle.Status:
        try:
            async with asyncio.timeout(QUERY_PATIENCE.total_seconds()):
                status: lifecycle.Status = await self.client.get_workflow_handle(ref.workflow_id).query(
                    "state", result_type=lifecycle.Status, reject_condition=QueryRejectCondition.NOT_OPEN
                )
        except (RPCError, WorkflowQueryRejectedError) as error:
            lost = not isinstance(error, RPCError) or error.status == RPCStatusCode.NOT_FOUND
            if not (lost and start):
                raise
            await wake(self.client, ref)
            return await self._query(ref, start=False)
        return status

    async def _why_silent(self, ref: m.Ref, error: Exception) -> str:
        try:
            async with asyncio.timeout(QUERY_PATIENCE.total_seconds()):
                described = await self.client.get_workflow_handle(ref.workflow_id).describe()
        except UNREACHABLE:
            return "Temporal does not answer."
        if described.raw_description.pending_workflow_task.attempt > 1 or isinstance(error, WorkflowQueryFailedError):
            return "The agent's workflow task keeps failing: see the worker's log."
        return "The agent's workflow does not answer: its worker is down or busy."

    async def isolation(self, seconds: float) -> Isolation:
        async with asyncio.timeout(seconds):
            found: Isolation = await self.client.execute_workflow(
                "DoctorWorkflow",
                id=f"strop-doctor/{uuid.uuid4().hex}",
                task_queue=m.TASK_QUEUE,
                result_type=Isolation,
                execution_timeout=timedelta(seconds=seconds),
                static_summary="Ask a trial worker how it isolates trials",
            )
        return found

    async def has_worker(self, kind: str = "workflows") -> bool:
        """Temporal lists a worker for minutes after it has died."""
        queue, queue_type = _WORKERS[kind]
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace, task_queue=TaskQueue(name=queue), task_queue_type=queue_type
        )
        described = await self.client.workflow_service.describe_task_queue(request, timeout=QUERY_PATIENCE)
        return bool(described.pollers)

    async def missing_worker(self) -> str | None:
        """Which kind of worker is not running, and the fix."""
        for kind in _WORKERS:
            if not await self.has_worker(kind):
                return (
                    f"No worker for {kind} runs in Temporal's namespace {self.client.namespace}. "
                    f"Start `strop worker`, or `strop worker --only {kind}`."
                )
        return None


async def _start_in_free_slot(line: str, start: Callable[..., Awaitable[Handle]]) -> Handle | None:
    """A slot is a workflow id. Temporal lets one workflow have it at a time, whichever API process asks."""
    for slot in range(1, SLOTS + 1):
        with suppress(WorkflowAlreadyStartedError):
            return await start(id=f"{line}/{slot}")
    return None


def _innermost(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return error.message if isinstance(error, FailureError) else str(error)


async def of_workspace(pool: Pool, workflow_client: WorkflowClient, workspace: str) -> list[lifecycle.Status]:
    """A workflow that has left the worker's cache must replay to answer. So among many, those at rest are not asked."""
    names = await agents.names(pool, workspace)
    known = await from_records(pool, workspace) if len(names) > ALL_ASKED_UP_TO else {}
    at_once = asyncio.Semaphore(ASKED_AT_ONCE)

    async def ask(name: str) -> None:
        async with at_once:
            known[name] = await workflow_client.status(m.Ref(workspace=workspace, agent=name))

    await asyncio.gather(*(ask(name) for name in names if name not in known))
    return [known[name] for name in names]


async def from_records(pool: Pool, workspace: str) -> dict[str, lifecycle.Status]:
    """Of the agents at rest. Only their workflows know `last_outcome` and `rejected_signals`."""
    now = datetime.now(UTC)
    return {state.ref.agent: lifecycle.describe(state, now) for state in await summaries.at_rest(pool, workspace)}
