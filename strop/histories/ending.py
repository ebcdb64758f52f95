"""Ending an agent's runs in Temporal, and deleting those that have ended."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from strop.core.explain.histories import Entry, owner_of
from strop.core.messages import Ref
from strop.histories import visible

_BETWEEN_LOOKS = 0.2


@contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def children(client: Client, ref: Ref) -> list[Entry]:
    """Those that are running. Some of Temporal's stores match a prefix in any case, and `Acme` is not `acme`."""
    found = await visible.listed(client, f"WorkflowId STARTS_WITH '{ref.workflow_id}/' AND ExecutionStatus = 'Running'")
    return [entry for entry in found if owner_of(entry.workflow_id) == ref]


async def renew(client: Client, entry: Entry) -> None:
    """Have a run of an agent's workflow continue as new, and wait until it has. The caller sets a time limit."""
    handle = client.get_workflow_handle(entry.workflow_id, run_id=entry.id)
    with unless_gone():
        await handle.signal("renew")
        while (await handle.describe()).status == WorkflowExecutionStatus.RUNNING:
            await asyncio.sleep(_BETWEEN_LOOKS)


async def delete(client: Client, workflow_id: str, run_id: str) -> None:
    """Temporal takes the order at once, and carries it out a little later."""
    execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
    with unless_gone():
        await client.workflow_service.delete_workflow_execution(
            DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
        )
