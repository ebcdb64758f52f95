"""Every workflow, and the runner that both the worker and a replay give them."""

from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from strop.workflows.agent import AgentWorkflow
from strop.workflows.cycle import CycleWorkflow, DeliveryWorkflow, TrialWorkflow
from strop.workflows.one_shot import CheckWorkflow, DoctorWorkflow, IntrospectWorkflow, RerunWorkflow, TellWorkflow

# By the names that histories know them under.
WORKFLOWS = {
    "AgentWorkflow": AgentWorkflow,
    "CycleWorkflow": CycleWorkflow,
    "TrialWorkflow": TrialWorkflow,
    "ErrandWorkflow": DeliveryWorkflow,
    "CheckWorkflow": CheckWorkflow,
    "DoctorWorkflow": DoctorWorkflow,
    "TellWorkflow": TellWorkflow,
    "IntrospectWorkflow": IntrospectWorkflow,
    "RerunWorkflow": RerunWorkflow,
}


def workflow_runner() -> SandboxedWorkflowRunner:
    """Strop's modules hold no state, so importing them afresh for every run would only cost time."""
    return SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("strop"))
