"""What workflows, activities and clients send each other.

Histories record these, and old histories must replay: add fields with defaults, and never tighten one.
They carry ids and short summaries, never files or transcripts.
"""

from datetime import datetime
from typing import Any, ClassVar, Literal, Protocol, Self

from pydantic import BaseModel

TASK_QUEUE = "strop"
TRIAL_QUEUE = "strop-trials"
DELIVERY_QUEUE = "strop-errands"
AGENT_ATTRIBUTE = "StropAgent"  # Temporal's search attributes, both of type Keyword
PHASE_ATTRIBUTE = "StropPhase"
SEPARATOR = b"\x1e"  # between the signals of one delivery; JSON cannot hold it
WITHDRAWN = "the owner registered a new version"  # the stored reason of a revert that only makes way for an edit

SCANNING_CLAUSE = "so far, "  # begins the part of a survey's `progress` that tells what scanning has found
INTROSPECTION_SCOPE = "introspection"  # of checkpoints, as `cycle_scope` and `talk_scope` are

CycleState = Literal["queued", "running", "waiting", "published", "handed_over", "dropped", "failed", "cancelled"]


class Checkpoint(Protocol):
    """What a step keeps so that a retry, a later step or a page can read it. Histories carry only its scope."""

    KEY: ClassVar[str]  # the name that it is stored under

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...

    @classmethod
    def model_validate(cls, obj: Any) -> Self: ...


def cycle_scope(cycle: int) -> str:
    return f"cycle {cycle}"


def talk_scope(talk: str) -> str:
    return f"talk {talk}"


class Ref(BaseModel, frozen=True):
    workspace: str
    agent: str

    @property
    def workflow_id(self) -> str:
        return f"strop/{self.workspace}/{self.agent}"

    def cycle_id(self, number: int) -> str:
        return f"{self.workflow_id}/cycle/{number}"


class Policy(BaseModel):
    """The part of the live version's manifest that the lifecycle acts on. Durations are in seconds."""

    cooldown: float = 0
    auto: list[str] = []
    unsure: str = "ask"
    stages: list[int] = []
    stage_time: float = 0
    control: int = 0
    watch: float = 0
    expire: float = 0
    hands_over: bool = False  # proposals go to git, not to traffic
    time_budget: float = 3_600
    cycles_in_stages: bool = False  # false only in the histories of 0.1.0

    def share(self, stage: int) -> int:
        """The live version's percentage of traffic. The stage after the last is the watch."""
        if stage < len(self.stages):
            return self.stages[stage]
        return max(100 - self.control, self.stages[-1]) if self.stages else 100

    def least_time(self, stage: int) -> float:
        return self.stage_time if stage < len(self.stages) else self.watch


class Marks(BaseModel):
    """Counters that rise when cases arrive or change, and so tell when a trial has more to run."""

    held_out: int = 0
    critical: int = 0
    spot_checks: int = 0  # that people have answered
    cases: int = 0  # on either side, and so the `seq` of the newest


class Judgement(BaseModel):
    verdict: str
    reason: str
    clean: bool = False
    lesson: str | None = None  # what proposers may learn of a `worse`, beyond the word itself
    concerns: list[str] = []
    marks: Marks = Marks()
    wealth: float = 0  # the e-value for `better`
    lead: int = 0  # cases won, less cases lost
    after: int | None = None  # study cases with a later `seq` are evidence too
    later: int = 0  # how many cases with a later `seq` it has met


class Plan(BaseModel):
    """What a cycle is to do. With none of these set, it searches for a patch of its own."""

    snapshot: str | None = None
    by: str | None = None
    rebases: int | None = None  # the cycle whose proposal `snapshot` is
    told: str | None = None
    suggested: bool = False
    made_on: int | None = None  # the version that a person made `snapshot` from
    edits: int | None = None  # the cycle whose waiting proposal it is an edit of
    edited_by: str | None = None  # it is Strop's patch on top of this person's
    rechecks: int | None = None  # `snapshot` was this version, and was reverted for crashes that were not its fault


class Proposal(BaseModel):
    cycle: int
    base: int
    snapshot: str
    kinds: list[str]
    judgement: Judgement
    by: str | None = None  # set if a person proposed it
    told: str | None = None  # the talk, if it is the owner's word
    concerns: list[str] = []  # reasons to ask a person, whatever the verdict
    approved_by: str | None = None
    since: datetime | None = None  # when it began to wait
    builds_on: int | None = None  # the cycle whose waiting proposal, a person's work, it holds
    edited_by: str | None = None  # that person
    lacks: int | None = None  # the cycle whose waiting proposal, a person's work, it does not hold
    after_watch: bool = False  # it was begun in its base's stages, and so waits until that is stable

    def rebase(self) -> Plan:
        return Plan(snapshot=self.snapshot, by=self.by, rebases=self.cycle, told=self.told, edited_by=self.edited_by)


class Publication(BaseModel):
    ref: Ref
    version: int
    snapshot: str
    previous: int | None
    revision: int
    by: str
    proposal: Proposal | None = None  # None for the owner's own edits
    hands_over: bool = False  # it goes to git, and so does not take the number in `version`
    sent: str | None = None  # as in `Register`


# Requests, which arrive as updates.


class Request(BaseModel):
    UPDATE: ClassVar[str]  # the name of the update that carries it

    by: str = "a Temporal client"
    reason: str = ""
    cycle: int | None = None  # approve or reject this cycle's proposal only
    hash: str | None = None  # or only the one whose snapshot starts so
    version: int | None = None  # promote or roll back only if this version is live


class Register(Request):
    UPDATE = "register"

    snapshot: str
    force: bool = False
    sent: str | None = None  # the owner's own folder, if `snapshot` is its merge with what Strop has learned
    onto: int | None = None  # register only if this version is live


class Improve(Request):
    UPDATE = "improve"

    snapshot: str | None = None  # the owner's own proposal
    by_agent: bool = False  # or the agent's own, which has no person's standing
    told: str | None = None  # the talk in which the owner asked for it
    suggested: bool = False  # by introspection
    made_on: int | None = None  # the version that the owner made it from. With this, it outlasts a pause or a publish
    edits: int | None = None  # the cycle whose waiting proposal it is an edit of


class Approve(Request):
    UPDATE = "approve"


class Reject(Request):
    UPDATE = "reject"


class Promote(Request):
    UPDATE = "promote"

    all: bool = False  # straight to stable, not only to the next stage


class Rollback(Request):
    UPDATE = "rollback"

    recorded: bool = False  # the API has changed the routing already, and the workflow is only to follow


class Pause(Request):
    UPDATE = "pause"


class Resume(Request):
    UPDATE = "resume"


# Things to do, each an activity or a child workflow.


class Restore(BaseModel):
    ref: Ref
    lost: bool = False
    live: int = 0  # as far as the workflow knows


class Survey(BaseModel):
    ref: Ref


class SignalBatch(BaseModel):
    ref: Ref
    # The workflow's run and a signal's number in it name the items without an id, however they are batched.
    run: str
    first: int


class Announce(BaseModel):
    publication: Publication


class Publish(BaseModel):
    publication: Publication


class HandOver(BaseModel):
    publication: Publication


class Revert(BaseModel):
    ref: Ref
    version: int
    to: int
    revision: int
    by: str
    reason: str
    fault: bool = True  # the version was at fault, and not merely cut short
    precaution: bool = False  # whether it was at fault is yet to be found


class Route(BaseModel):
    """A wider stage, another way of splitting traffic, or the end of a watch."""

    ref: Ref
    live: int
    stable: int
    revision: int
    share: int
    stage: int
    by_run: bool
    by: str
    reason: str


class SetPaused(BaseModel):
    ref: Ref
    paused: bool
    by: str


class KeepEdit(BaseModel):
    """Put an owner's edit that has to wait in the records, or take it out again."""

    ref: Ref
    version: int  # that it is to become
    at: datetime
    edit: Register | None = None
    reason: str = ""  # why it is given up
    by: str = "strop"


class MarkCycle(BaseModel):
    ref: Ref
    cycle: int
    state: CycleState
    reason: str
    by: str = "strop"
    proposal: Proposal | None = None
    plan: Plan | None = None  # of one that is queued
    version: int | None = None
    lesson: bool = False  # remember not to offer the proposal again
    asks: str | None = None  # why it waits for a person
    claim: bool = True  # a cycle that starts takes up the fresh failures
    release: bool = False  # its failures count towards the trigger again


class Order(BaseModel):
    """The input of a child workflow."""

    ref: Ref
    child: str
    base: int
    time_budget: float


class CycleOrder(Order, Plan):
    cycle: int


class DeliveryOrder(Order):
    """Tell the channels and the target whatever they have yet to be told."""

    wanted: list[str] = []  # the snapshots that are live or may yet be; no other is worth announcing


class TrialOrder(Order):
    """Try a cycle's proposal, or else a published version, against the base version."""

    cycle: int | None = None
    version: int | None = None
    crashes: bool = False  # only the inputs on which the version crashed in production
    rechecks: bool = False  # the same, for a version that was reverted. It is `better` if it is to go out again
    reweighs: bool = False  # run nothing, and only take in the proposal's new spot checks
    problems: bool = False  # only try the version on the problems' cases. Nothing waits for the result


class Cancel(BaseModel):
    child: str


# What came of them.


class Unfinished(BaseModel):
    """A cycle that is queued, is running, or waits with a proposal for a version that is no longer live."""

    number: int
    state: CycleState
    trigger: str
    plan: Plan = Plan()


class Records(BaseModel):
    """What PostgreSQL knows of an agent: enough to start a workflow that was lost."""

    lineage: list[int] = []
    newest: int = 0
    stable: int = 0
    revision: int = 0
    stage: int = 0
    by_run: bool = False
    lost: bool = False  # a new workflow asks, so nobody has been minding the rollout
    rolled_back: bool = False  # the version that the workflow took for live has been reverted
    live_snapshot: str = ""
    registered_snapshot: str = ""
    policy: Policy = Policy()
    paused: bool = False
    archived: bool = False
    cycles: int = 0
    unfinished: list[Unfinished] = []
    waiting_edit: Register | None = None
    proposal: Proposal | None = None
    last_publish_at: datetime | None = None


class RolloutReading(BaseModel):
    revision: int = 0
    live: int = 0
    revert: str | None = None
    for_crashes: bool = False  # so the revert is a precaution, until it is known whether the version was at fault
    suspect_crashes: int = 0  # too many, but from too few subjects to revert on before they have been tried
    in_doubt: bool = False  # it crashes more than usual, so no proposal goes out on top of it unattended
    near_revert: bool = False  # complaints are mounting, so a patch of it would probably be wasted
    filled: bool = False
    by_run: bool = False
    progress: str = ""


class Recheck(BaseModel):
    """A version that was reverted as a precaution, and how it goes out again if it was not at fault."""

    version: int
    plan: Plan | None = None  # of a proposal
    edit: Register | None = None  # or of an owner's edit


class Surveyed(BaseModel):
    feedback_total: int = 0
    due: str | None = None  # the trigger that fires
    progress: str = ""
    marks: Marks = Marks()
    policy: Policy | None = None
    rollout: RolloutReading = RolloutReading()
    errands: bool = False
    new_errands: bool = False  # one could be done now that has never been tried
    live_failures: int = 0
    recheck: Recheck | None = None
    behind: bool = False  # feedback is left that it had no time to read
    wake_at: datetime | None = None  # when to survey again, though nothing has come in
    trouble: str | None = None  # the parts of it that failed, and why
    searchable: bool = False  # the namespace has the search attributes, so the workflow may set them


class Rejected(BaseModel):
    count: int = 0
    reasons: list[str] = []


class SetAsideItem(BaseModel):
    id: str
    reason: str


class SetAside(BaseModel):
    """Feedback that cannot be read."""

    count: int = 0
    items: list[SetAsideItem] = []  # the latest, newest first


class Announced(BaseModel):
    publication: Publication
    told: bool = True  # every channel has it


class HandedOver(BaseModel):
    publication: Publication


class Published(BaseModel):
    publication: Publication
    policy: Policy


class Reverted(BaseModel):
    snapshot: str
    policy: Policy
    may_be_inherited: bool = False  # the version had crashes, and they are not an outage's


class Stalled(BaseModel):
    reason: str
    for_good: bool = False  # what was asked for is wrong, so no later try can help


class Finished(BaseModel):
    """A child's report to the agent's workflow."""

    child: str
    reason: str = ""
    failed: bool = False
    outage: bool = False  # it failed only since a model's provider did
    proposal: Proposal | None = None
    judgement: Judgement | None = None


class Finding(BaseModel):
    """How a step of a cycle ended. `stop` holds the reason if the cycle goes no further."""

    summary: str = ""
    stop: str | None = None
    more: bool = False  # the step is to be called again


class Answer(BaseModel):
    """The reply to a request."""

    live_version: int
    changed: bool = True
    announcing: int | None = None  # the owner's edit gets this number once the channels have been told
    cycle: int | None = None
    notes: list[str] = []  # after a rollback: what has yet to follow it


class TellOrder(BaseModel):
    ref: Ref
    base: int
    talk: str


class IntrospectOrder(BaseModel):
    ref: Ref
    id: str
    scheduled: bool = False
    scan: bool = False  # a round of `[scan]`, in place of a report


class RerunOrder(BaseModel):
    ref: Ref
    id: str  # what its result is kept under
    run: str
    version: int


class CheckOrder(BaseModel):
    ref: Ref
    snapshot: str
    cases: int = 0  # how many of the suite to run, beyond starting the agent


class Checking(BaseModel):
    KEY: ClassVar[str] = "Checking"

    step: str | None = None  # None unless it is under way


class Checked(BaseModel):
    problem: str | None = None
    tried: int = 0
    passed: int = 0
    unfinished: int = 0  # cases that crashed, or lacked a tool's recording
    model: str | None = None  # how the one call to the default model went
    judged: int = 0  # rated answers that the `judge` scorer graded
    agreed: int = 0
    notes: list[str] = []
