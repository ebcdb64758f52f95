"""When a worker stops, its trials go back to Temporal for another worker to carry on from the stored scores."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from strop.sandbox import shift

AT_ONCE = timedelta(milliseconds=1)  # Temporal takes a delay of zero for none given


class HandBack(Interceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next)


class _Inbound(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        work = asyncio.current_task()
        assert work
        stopping = asyncio.create_task(_stop(work, shift.begin()))
        try:
            return await super().execute_activity(input)
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if not activity.is_worker_shutdown() or (details and details.cancel_requested):
                raise
            activity.logger.info("Handed %s back to Temporal.", activity.info().activity_type)
            raise ApplicationError(
                "Its worker stopped.", next_retry_delay=AT_ONCE, category=ApplicationErrorCategory.BENIGN
            ) from None
        finally:
            stopping.cancel()


async def _stop(work: asyncio.Task[Any], its_shift: shift.Shift) -> None:
    await activity.wait_for_worker_shutdown()
    await its_shift.end()
    if not work.cancelling():  # a second cancellation would cut its clean-up short
        work.cancel()
