"""Waking an agent's workflow, which starts one if there is none."""

from temporalio.client import Client

from strop.core.messages import TASK_QUEUE, Ref

AGENT_WORKFLOW = "AgentWorkflow"


async def wake(client: Client, ref: Ref) -> None:
    await client.start_workflow(
        AGENT_WORKFLOW, id=ref.workflow_id, task_queue=TASK_QUEUE, start_signal="wake", static_summary=life_of(ref)
    )


def life_of(ref: Ref) -> str:
    return f"The agent {ref.agent}: its feedback, cycles and rollouts"
