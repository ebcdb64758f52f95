"""The workflow behind `strop doctor`."""

from datetime import timedelta
from typing import Any

from temporalio import workflow

from strop.core import messages as m


@workflow.defn
class DoctorWorkflow:
    """Asks a trial worker, since only it knows what can start on its machine."""

    @workflow.run
    async def run(self) -> Any:
        return await workflow.execute_activity(
            "isolation",
            task_queue=m.ERRAND_QUEUE,
            schedule_to_close_timeout=timedelta(minutes=1),
            summary="Try the sandbox",
        )
