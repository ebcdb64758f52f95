"""Activities that run an owner's code or call a model. They have task queues of their own."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from strop.activities import check, introspection, rerun_input, scanning, skill_grading, survey, tell
from strop.activities.interceptors import FULL_DISK
from strop.activities.ports import WorkerContext
from strop.core import cost
from strop.core import messages as m
from strop.core.agent.manifest import manifest_of
from strop.core.agent.snapshot import snapshot_hash
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.diagnose.scanning import is_studied
from strop.core.isolation import Isolation
from strop.core.values import clip, counted
from strop.delivery import dispatch, problem_news, runner
from strop.engine import diagnose, estimate, gate, search
from strop.engine.ports import Ports
from strop.llm.retries import Retries
from strop.sandbox.backends import probe
from strop.sandbox.scratch import is_full_disk
from strop.store import agents, audit_log, cases, cycles
from strop.store.checkpoints import StoredCheckpoints
from strop.store.database import UNREACHABLE, Pool
from strop.store.deliveries import Delivery
from strop.store.introspection import DELIVERY as INTROSPECTION
from strop.store.scans import DELIVERY as SCAN

Outcome = TypeVar("Outcome")

SHOW_EVERY = 0.2
TIME_TO_REPORT = 5  # seconds before `budget.time` ends, so that an outage is not taken for a slow cycle


class ModelRequests:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    @activity.defn(name="tell")
    async def tell(self, order: m.TellOrder) -> m.Finding:
        return await tell.tell(self._context, order)

    @activity.defn(name="introspect")
    async def introspect(self, order: m.IntrospectOrder) -> m.Finding:
        if order.scan:
            found = await scanning.read(self._context.pool, order.ref)
            with suppress(RPCError):  # the survey's timer makes up for it
                await activity.client().get_workflow_handle(order.ref.workflow_id).signal("wake")
            return found
        studied = await introspection.introspect(self._context, order)
        report, latest = studied.report, StoredCheckpoints.of_introspection(self._context.pool, order.ref)
        if draft := studied.draft:
            reason = clip(draft.reason, 300)
            request = m.Improve(
                by="introspection", reason=reason, snapshot=draft.snapshot, by_agent=True, suggested=True
            )
            agent = activity.client().get_workflow_handle(order.ref.workflow_id)
            try:  # the id makes a retry join the same cycle
                report.cycle = (await agent.execute_update("improve", request, id=order.id, result_type=m.Answer)).cycle
            except (WorkflowUpdateFailedError, RPCError) as error:
                report.notes.append(f"The proposal was not taken: {getattr(error.__cause__, 'message', error)}")
        await latest.put(report)
        text = f"read {counted(report.runs, 'run')}, and made {counted(len(report.suggestions), 'suggestion')}"
        once = str(report.newest_run) if order.scheduled else order.id
        await audit_log.write(self._context.pool, order.ref, once, "introspected", text, cycle=report.cycle)
        return m.Finding(summary=text)


async def start_introspection(_: Pool, __: Path, delivery: Delivery) -> None:
    """The delivery only starts it, since a publish may be waiting for the round of deliveries to end."""
    with suppress(WorkflowAlreadyStartedError):  # the last one is still at work
        await activity.client().start_workflow(
            "IntrospectWorkflow",
            m.IntrospectOrder(ref=delivery.ref, id=delivery.id, scheduled=True, scan=delivery.kind == SCAN),
            id=f"{delivery.ref.workflow_id}/{delivery.kind}",
            task_queue=m.TASK_QUEUE,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
            static_summary=f"Scheduled {delivery.kind} of {delivery.ref.agent}",
        )


async def start_problem_check(pool: Pool, _: Path, delivery: Delivery) -> None:
    """A trial that is no child of the agent's workflow, so that neither a publish nor a revert can wait for it."""
    ref, version = delivery.ref, delivery.payload["version"]
    name, manifest = f"{ref.workflow_id}/trial/problems.{delivery.key}", await agents.manifest_of(pool, ref, version)
    order = m.TrialOrder(
        ref=ref, child=name, base=version, time_budget=manifest.budget.time, version=version, problems=True
    )
    with suppress(WorkflowAlreadyStartedError):
        await activity.client().start_workflow(
            "TrialWorkflow",
            order,
            id=name,
            task_queue=m.TASK_QUEUE,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
            static_summary=f"Try v{version} of {ref.agent} on the problems' cases",
        )


class Deliveries:
    """Telling a target may run an owner's command, so it is done where trials run."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    @activity.defn(name="run_errands")
    async def deliver(self, order: m.DeliveryOrder) -> m.Finding:
        await dispatch.drop_stale(self._context.pool, order.ref, order.wanted)
        handlers = runner.HANDLERS | {INTROSPECTION: start_introspection, SCAN: start_introspection}
        handlers[problem_news.CHECK] = start_problem_check
        problems = await runner.deliver_pending(self._context.pool, self._context.scratch, order.ref, handlers)
        return m.Finding(stop=" ".join(problems) or None)


class Trials:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    @activity.defn(name="isolation")
    async def isolation(self) -> Isolation:
        return await asyncio.to_thread(probe)

    @activity.defn(name="check")
    async def check(self, order: m.CheckOrder) -> m.Checked:
        return await check.check(self._context, order, f"check {activity.info().workflow_run_id}")

    @activity.defn(name="diagnose")
    async def diagnose(self, order: m.CycleOrder) -> m.Finding:
        return await self._in_cycle(self._diagnose, order)

    @activity.defn(name="decide")
    async def decide(self, order: m.CycleOrder) -> m.Finding:
        return await self._in_cycle(diagnose.decide, order)

    @activity.defn(name="search")
    async def search(self, order: m.CycleOrder) -> m.Finding:
        return await self._in_cycle(search.search, order)

    @activity.defn(name="gate")
    async def gate(self, order: m.CycleOrder) -> m.Proposal:
        return await self._in_cycle(gate.gate, order)

    @activity.defn(name="trial")
    async def trial(self, order: m.TrialOrder) -> m.Judgement:
        return await gate.trial(replace(self._context, retries=await self._retries(order)).ports(order.ref), order)

    @activity.defn(name="rerun")
    async def rerun(self, order: m.RerunOrder) -> m.Finding:
        return await rerun_input.rerun(self._context, order)

    async def _diagnose(self, ports: Ports, order: m.CycleOrder) -> m.Finding:
        """The cases are brought up to date first: the suite, skills' results, and suspected and unrated runs."""
        pool, kept = self._context.pool, ports.of_cycle(order.cycle)
        if not await kept.get(Diagnosis):
            files = await ports.history.files_of(order.base)
            await survey.catch_up(pool, order.ref)
            if manifest_of(files).grades_results and not order.snapshot:
                async with ports.open(files, kept.scope) as session:
                    if all_good := await skill_grading.grade_results(pool, order, session):
                        return m.Finding(stop=all_good)
            if is_studied(manifest_of(files)):
                await cases.place_suspected(pool, order.ref, manifest_of(files), order.base)
            await cases.sample(pool, order.ref, manifest_of(files))
        found = await diagnose.diagnose(ports, order)
        files, study = await ports.history.files_of(order.base), await ports.cases.study(estimate.MOST_MEASURED)
        tried = [*(await kept.scores(snapshot_hash(files))).values()]
        await ports.checkpoints(cost.SCOPE).put(await asyncio.to_thread(check.basis_of, files, study, tried))
        return found

    async def _retries(self, order: m.Order) -> Retries:
        info, left = activity.info(), math.inf
        if info.schedule_to_close_timeout:
            left = (info.scheduled_time + info.schedule_to_close_timeout - datetime.now(UTC)).total_seconds()
        manifest = await agents.manifest_of(self._context.pool, order.ref, order.base)
        return Retries(manifest.budget.outage, left - TIME_TO_REPORT)

    async def _in_cycle(
        self, step: Callable[[Ports, m.CycleOrder], Awaitable[Outcome]], order: m.CycleOrder
    ) -> Outcome:
        """While the step waits for a model, or Temporal for room on the disk, `strop status` says why."""
        retries, ended = await self._retries(order), asyncio.Event()
        showing = asyncio.create_task(self._show_waits(order, retries, ended))
        try:
            try:
                outcome = await step(replace(self._context, retries=retries).ports(order.ref), order)
            finally:
                ended.set()
                await showing
        except Exception as error:
            if is_full_disk(error):
                await cycles.show_trouble(
                    self._context.pool, order.ref, order.cycle, f"waiting to try again. {FULL_DISK}"
                )
            raise
        if activity.info().attempt > 1:
            await cycles.show_trouble(self._context.pool, order.ref, order.cycle, None)
        return outcome

    async def _show_waits(self, order: m.CycleOrder, retries: Retries, ended: asyncio.Event) -> None:
        shown, last = None, False
        while not last:
            with suppress(TimeoutError):
                last = await asyncio.wait_for(ended.wait(), SHOW_EVERY)
            if (trouble := None if last else retries.trouble) != shown:
                with suppress(*UNREACHABLE):
                    await cycles.show_trouble(self._context.pool, order.ref, order.cycle, trouble)
                    shown = trouble
