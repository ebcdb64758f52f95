"""The workflow behind `strop rerun`."""

from datetime import timedelta

from temporalio import workflow

from strop.core import messages as m
from strop.workflows.calls import call_sandboxed

WITHIN = timedelta(minutes=15)


@workflow.defn
class RerunWorkflow:
    """The input and the result stay in PostgreSQL."""

    @workflow.run
    async def run(self, order: m.RerunOrder) -> m.Finding:
        summary = f"Run the recorded input on v{order.version}"
        found: m.Finding = await call_sandboxed("rerun", order, m.Finding, within=WITHIN, summary=summary)
        return found
