"""The histories that Temporal still holds."""

from datetime import UTC, datetime, timedelta

from temporalio.api.history.v1 import History
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from strop.core.explain.histories import Entry, owner_of
from strop.core.messages import TASK_QUEUE

# Temporal's list lags, so a workflow may show up there after one that closed later.
OVERLAP = timedelta(minutes=10)


def closed_since(mark: datetime | None, overlap: timedelta = OVERLAP) -> str:
    since = mark - overlap if mark else datetime(2000, 1, 1, tzinfo=UTC)
    # Temporal's SQL stores count an open workflow as closing at the end of time.
    return f"(ExecutionStatus != 'Running' AND CloseTime >= '{since.isoformat()}')"


async def listed(client: Client, query: str) -> list[Entry]:
    """Only the workflows of Strop's agents, since the namespace may be shared."""
    found = client.list_workflows(f"TaskQueue = '{TASK_QUEUE}' AND ({query})")
    return [_entry(execution) async for execution in found if owner_of(execution.id)]


async def latest(client: Client, workflow_id: str, run_id: str | None = None) -> Entry | None:
    """Unlike the list, this is never behind."""
    try:
        return _entry(await client.get_workflow_handle(workflow_id, run_id=run_id).describe())
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


async def fetch(client: Client, workflow_id: str, run_id: str) -> History | None:
    try:
        history = await client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None
    return History(events=history.events)


def _entry(execution: WorkflowExecution) -> Entry:
    return Entry(
        id=execution.run_id,
        workflow_id=execution.id,
        type=execution.workflow_type,
        status=execution.status.name.lower() if execution.status else "unknown",
        started_at=execution.start_time,
        closed_at=execution.close_time,
        events=execution.history_length if execution.close_time else None,
    )
