"""What is known of a history without reading it: whose it is, and how it ended."""

from datetime import datetime

from pydantic import BaseModel

from strop.core.agent.fields import NAME
from strop.core.messages import Ref


class Entry(BaseModel):
    id: str  # Temporal's run id
    workflow_id: str
    type: str
    status: str  # running, completed, failed, canceled, terminated, continued_as_new or timed_out
    started_at: datetime
    closed_at: datetime | None
    events: int | None  # None while it is open
    archived: bool = False

    @property
    def place(self) -> tuple[datetime, str]:
        return self.started_at, self.id


def owner_of(workflow_id: str) -> Ref | None:
    match workflow_id.split("/"):
        case ["strop", workspace, agent, *_] if NAME.fullmatch(workspace) and NAME.fullmatch(agent):
            return Ref(workspace=workspace, agent=agent)
    return None


def job_of(workflow_id: str) -> str:
    """What the workflow is for, in a word or two: "agent", "cycle 3", "trial"."""
    match workflow_id.split("/")[3:]:
        case ["cycle", number]:
            return f"cycle {number}"
        case [job, *_]:
            return job
    return "agent" if owner_of(workflow_id) else workflow_id
