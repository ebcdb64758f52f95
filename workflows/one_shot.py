"""Workflows that each take one request to a trial worker, since only those run an owner's code or hold a key."""

from datetime import timedelta
from typing import Any

from temporalio import workflow

from strop.core import messages as m
from strop.workflows import calls

TIMEOUT = timedelta(minutes=15)


@workflow.defn(name="CheckWorkflow")
class CheckWorkflow:
    @workflow.run
    async def run(self, order: m.CheckOrder) -> m.Checked:
        return await calls.check.within(TIMEOUT, order, summary="Start the agent")


@workflow.defn(name="RerunWorkflow")
class RerunWorkflow:
    """The input and the result stay in PostgreSQL."""

    @workflow.run
    async def run(self, order: m.RerunOrder) -> m.Finding:
        return await calls.rerun.within(TIMEOUT, order, summary=f"Run the recorded input on v{order.version}")


@workflow.defn(name="TellWorkflow")
class TellWorkflow:
    @workflow.run
    async def run(self, order: m.TellOrder) -> m.Finding:
        return await calls.tell.within(TIMEOUT, order, summary="Read the words")


@workflow.defn(name="IntrospectWorkflow")
class IntrospectWorkflow:
    @workflow.run
    async def run(self, order: m.IntrospectOrder) -> m.Finding:
        return await calls.introspect.within(TIMEOUT, order, summary="Study the runs")


@workflow.defn(name="DoctorWorkflow")
class DoctorWorkflow:
    """Asks a trial worker, since only it knows what can start on its machine."""

    @workflow.run
    async def run(self) -> Any:
        return await workflow.execute_activity(
            "isolation",
            task_queue=m.DELIVERY_QUEUE,
            schedule_to_close_timeout=timedelta(minutes=1),
            summary="Try the sandbox",
        )
