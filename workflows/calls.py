"""Calling activities. They go by name, since workflows do not import them."""

import hashlib
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError

from strop.core import messages as m
from strop.workflows.summaries import as_text

# A dead worker is found by its silence, so the time limits can be generous.
SILENCE = timedelta(seconds=10)
RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=30))


def fair_share() -> Priority:
    """Where Temporal's fairness is on, agents take turns on a task queue, however much one of them has queued."""
    agent = "/".join(workflow.info().workflow_id.split("/")[:3])
    return Priority(fairness_key=hashlib.sha256(agent.encode()).hexdigest()[:32])  # a key may have 64 bytes


async def call(name: str, *arguments: object, returns: type | None = None, summary: str) -> Any:
    return await workflow.execute_activity(
        name,
        args=arguments,
        result_type=returns,
        start_to_close_timeout=timedelta(hours=1),
        heartbeat_timeout=SILENCE,
        retry_policy=RETRY,
        summary=summary,
        priority=fair_share(),
    )


async def call_sandboxed(name: str, order: object, returns: type, *, within: timedelta, summary: str) -> Any:
    workflow.set_current_details(as_text(summary))
    return await workflow.execute_activity(
        name,
        order,
        result_type=returns,
        task_queue=m.ERRAND_QUEUE if name == "run_errands" else m.TRIAL_QUEUE,
        schedule_to_close_timeout=max(within, timedelta(milliseconds=1)),
        heartbeat_timeout=SILENCE,
        retry_policy=RETRY,
        summary=summary,
        priority=fair_share(),
    )


def cause_of(error: ActivityError) -> str:
    if isinstance(error.cause, TimeoutError):
        return "its time budget (`budget.time`) ran out"
    return error.cause.message if isinstance(error.cause, ApplicationError) else error.message
