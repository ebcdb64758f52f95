"""Every activity as a typed function. Workflows do not import the activities themselves, which do I/O."""

import hashlib
from dataclasses import dataclass
from datetime import timedelta
from types import NoneType
from typing import Any, Generic, TypeVar

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError

from strop.core import messages as m
from strop.workflows.summaries import as_text

# A dead worker is found by its missing heartbeats, so the time limits can be generous.
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=30))

Order = TypeVar("Order")
Result = TypeVar("Result")


def fairness_key() -> Priority:
    """Where Temporal's fairness is on, agents take turns on a task queue, however much one of them has queued."""
    agent = "/".join(workflow.info().workflow_id.split("/")[:3])
    return Priority(fairness_key=hashlib.sha256(agent.encode()).hexdigest()[:32])  # a key may have 64 bytes


@dataclass(frozen=True)
class Activity(Generic[Order, Result]):
    """Call it to run the activity of this name, which is tried until it succeeds or fails for good."""

    name: str
    takes: type[Order]
    returns: type[Result]

    async def __call__(self, order: Order, *payload: bytes, summary: str) -> Result:
        return await self._execute([order, *payload], summary, start_to_close_timeout=timedelta(hours=1))

    async def _execute(self, arguments: list[object], summary: str, **options: Any) -> Result:
        result: Result = await workflow.execute_activity(
            self.name,
            args=arguments,
            result_type=None if self.returns is NoneType else self.returns,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RETRY,
            summary=summary,
            priority=fairness_key(),
            **options,
        )
        return result


@dataclass(frozen=True)
class TrialActivity(Activity[Order, Result]):
    """One that may run an owner's code or call a model, and so runs on a trial worker."""

    queue: str = m.TRIAL_QUEUE

    async def within(self, time: timedelta, order: Order, *, summary: str) -> Result:
        workflow.set_current_details(as_text(summary))
        limit = max(time, timedelta(milliseconds=1))
        return await self._execute([order], summary, task_queue=self.queue, schedule_to_close_timeout=limit)


restore = Activity("restore", m.Restore, m.Records)
store_signals = Activity("store_signals", m.SignalBatch, m.Rejected)
collect_signals = Activity("collect_signals", m.SignalBatch, m.Rejected)
survey = Activity("survey", m.Survey, m.Surveyed)
announce = Activity("announce", m.Announce, m.Announced)
publish = Activity("publish", m.Publish, m.Published)
revert = Activity("revert", m.Revert, m.Reverted)
hand_over = Activity("hand_over", m.HandOver, m.HandedOver)
route = Activity("route", m.Route, NoneType)
set_paused = Activity("set_paused", m.SetPaused, NoneType)
keep_edit = Activity("keep_edit", m.KeepEdit, NoneType)
mark_cycle = Activity("mark_cycle", m.MarkCycle, NoneType)

diagnose = TrialActivity("diagnose", m.CycleOrder, m.Finding)
decide = TrialActivity("decide", m.CycleOrder, m.Finding)
search = TrialActivity("search", m.CycleOrder, m.Finding)
gate = TrialActivity("gate", m.CycleOrder, m.Proposal)
trial = TrialActivity("trial", m.TrialOrder, m.Judgement)
check = TrialActivity("check", m.CheckOrder, m.Checked)
rerun = TrialActivity("rerun", m.RerunOrder, m.Finding)
tell = TrialActivity("tell", m.TellOrder, m.Finding)
introspect = TrialActivity("introspect", m.IntrospectOrder, m.Finding)
deliver = TrialActivity("run_errands", m.DeliveryOrder, m.Finding, m.DELIVERY_QUEUE)


def cause_of(error: ActivityError) -> str:
    if isinstance(error.cause, TimeoutError):
        return "its time budget (`budget.time`) ran out"
    return error.cause.message if isinstance(error.cause, ApplicationError) else error.message
