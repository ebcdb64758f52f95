"""An agent's state in its owner's terms: the phase, what it waits for, and why."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from strop.core import messages as m
from strop.core.lifecycle.state import Cycle, State
from strop.core.lifecycle.transitions import step
from strop.core.pacing import Forecast
from strop.core.trial.rubrics import RubricProposal

RUNS_LOOKED_AT = 100
TRIGGER_FACT, SCANNING_FACT = "Cycle trigger: ", "Scanning: "
COOLDOWN_CLAUSE, COOLDOWN_FACT = "cooling down until ", "The cooldown ends at "
UNUSED_IN_A_ROW = 10  # an application may answer some requests without its prompt

Phase = Literal["idle", "improving", "awaiting_approval", "cooling_down", "rolling_out", "watching", "paused"]


class Waiting(BaseModel):
    cycle: int
    snapshot: str
    verdict: str
    reason: str
    kinds: list[str]
    needs_approval: str | None
    expires_at: datetime | None
    waits_for_rollout: bool = False


class Status(BaseModel):
    workspace: str
    agent: str
    phase: Phase
    detail: str
    live_version: int
    stable_version: int
    share: int  # the percentage of traffic on the live version
    feedback_total: int
    cycles: int
    cycle: int | None
    proposal: Waiting | None
    cooldown_until: datetime | None
    last_outcome: str | None
    rejected_signals: m.Rejected
    trouble: str | None
    busy: bool
    archived: bool = False
    facts: list[str] = []  # `detail` as sentences, the most important first
    set_aside: m.SetAside = m.SetAside()  # the API fills it in from the records
    warnings: list[str] = []  # these too
    rubric_proposal: RubricProposal | None = None  # and this
    rollout: Forecast | None = None  # and this

    def forget_past_cooldown(self, now: datetime) -> None:
        """A workflow's clock stands at its last event, and a cooldown that holds nothing back ends with none."""
        if self.cooldown_until and self.cooldown_until <= now and self.phase != "cooling_down":
            self.cooldown_until = None
            self.facts = [fact for fact in self.facts if not fact.startswith(COOLDOWN_FACT)]
            clauses = [clause for clause in self.detail.split("; ") if not clause.startswith(COOLDOWN_CLAUSE)]
            self.detail = "; ".join(clauses) or "waiting for feedback"


def describe(state: State, now: datetime, *, busy: bool = False) -> Status:
    proposal, waits = state.proposal, list(_waits(state, now))
    waiting = proposal and Waiting(
        cycle=proposal.cycle,
        snapshot=proposal.snapshot,
        verdict=proposal.judgement.verdict,
        reason=proposal.judgement.reason,
        kinds=proposal.kinds,
        needs_approval=state.needs_approval(proposal),
        expires_at=state.expires_at,
        waits_for_rollout=state.waits_for_rollout,
    )
    return Status(
        workspace=state.ref.workspace,
        agent=state.ref.agent,
        phase=_phase(state, now),
        detail="; ".join(clause for clause, *_ in waits),
        facts=[fact for _, *facts in waits for fact in facts],
        live_version=state.live,
        stable_version=state.stable,
        share=state.share,
        feedback_total=state.survey.feedback_total,
        cycles=state.cycles,
        cycle=state.cycle and state.cycle.number,
        proposal=waiting,
        cooldown_until=state.cooldown_until(now),
        last_outcome=state.last_outcome,
        rejected_signals=state.rejected,
        trouble=state.trouble or state.survey.trouble or state.undelivered,
        busy=busy or bool(state.children),
        archived=state.archived,
    )


def describe_records(ref: m.Ref, records: m.Records, now: datetime) -> Status:
    """The status as far as PostgreSQL knows it, for when the workflow cannot be asked."""
    state, _ = step(State(ref=ref), records.model_copy(update={"unfinished": []}), now)
    if records.unfinished:
        state.cycle = Cycle(number=records.unfinished[0].number, trigger="as last recorded")
    return describe(state, now, busy=not records.archived)


def use_warnings(uses: Sequence[tuple[int, bool | None]]) -> list[str]:
    """`uses` has the latest runs, newest first: each one's version and whether it used that, if its sender said."""
    told = [(version, used) for version, used in uses if used is not None]
    # The newest version in service: a prompt that was read once, at the start, is right for the older one.
    version = max((version for version, _ in told[:UNUSED_IN_A_ROW]), default=None)
    latest = [used for number, used in told if number == version][:UNUSED_IN_A_ROW]
    if not latest or any(latest):
        return []
    runs = "run" if len(latest) == 1 else f"{len(latest)} runs"
    return [
        f"The last {runs} on v{version} used nothing of that version. So no fix reaches your "
        "users, and a rollout compares a version with itself. In each run, read the prompt with `strop.prompt` or "
        "`run.files`."
    ]


def _phase(state: State, now: datetime) -> Phase:
    if state.paused or state.archived:
        return "paused"
    if state.in_stages:
        return "rolling_out"
    if state.cycle or state.queue or state.owners_edit:
        return "improving"
    if state.proposal and state.needs_approval(state.proposal):
        return "awaiting_approval"
    if state.proposal and not state.waits_for_rollout:
        return "cooling_down" if state.cooldown_until(now) else "improving"
    return "watching" if state.watch else "idle"


def _waits(state: State, now: datetime) -> Iterator[tuple[str, ...]]:
    """Each thing that the agent waits for: its clause of `detail`, which programs read, and then its `facts`."""
    if state.archived:
        yield _both(f"archived until `strop unarchive {state.ref.agent}`", "It is ")
        return
    others, progress = list(_waits_besides_feedback(state, now)), state.survey.progress
    yield from others
    facts = [
        f"{SCANNING_FACT if part.startswith(m.SCANNING_CLAUSE) else TRIGGER_FACT}{part}."
        for part in progress.split("; ")
        if part
    ]
    if not others:
        yield "waiting for feedback" + f": {progress}" * bool(progress), "It is waiting for feedback.", *facts
    elif progress:
        yield progress, *facts


def _waits_besides_feedback(state: State, now: datetime) -> Iterator[tuple[str, ...]]:
    agent, proposal, watch = state.ref.agent, state.proposal, state.watch
    if state.paused:
        yield f"paused until `strop resume {agent}`", f"It starts and publishes nothing until `strop resume {agent}`."
    if state.owners_edit or (state.untold and not state.policy.hands_over):
        yield _both(f"v{state.newest + 1} waits until it is announced")
    if state.cycle:
        running = f"{state.cycle.number} is running ({state.cycle.trigger})"
        yield f"cycle {running}", f"Cycle {running}."
    if state.rechecking:
        yield _both(f"trying the inputs that crashed v{state.rechecking.what.version}", "Strop is ")
    if proposal:
        whose = f"cycle {proposal.cycle}'s proposal ({proposal.judgement.verdict})"
        if why := state.needs_approval(proposal):
            choice = f"`strop approve {agent}` or `strop reject {agent}`"
            needs = f"Cycle {proposal.cycle}'s proposal needs your approval, since {why}."
            yield f"{whose} waits for {choice}, since {why}", needs, f"Read `strop report {agent}`, then run {choice}."
        elif state.waits_for_crashes:
            crashes = f"waits until v{state.live}'s crashes are explained, or for `strop approve {agent}`"
            yield f"{whose} {crashes}", f"Cycle {proposal.cycle}'s proposal {crashes}."
        elif state.waits_for_rollout:
            end = f"waits for the end of v{state.live}'s rollout, or for `strop promote {agent} --all`"
            yield f"{whose} {end}", f"Cycle {proposal.cycle}'s proposal {end}."
        else:
            yield f"{whose} is next to be published", f"Cycle {proposal.cycle}'s proposal is next to be published."
        if state.retrial and state.has_new_spot_checks:
            yield "its spot checks are being counted", "The proposal's new spot checks are being counted."
        elif state.retrial:
            yield "it is being tried on new cases", "The proposal is being tried on new cases."
    if state.survey.due and state.may_soon_be_reverted:
        yield _both(f"no trigger starts a cycle while v{state.live} shows signs of harm", "For now, ")
    if until := state.cooldown_until(now):
        yield f"{COOLDOWN_CLAUSE}{_clock(until, now)}", f"{COOLDOWN_FACT}{_clock(until, now)}."
    if watch:
        reading, doing = state.rollout_reading, "rolling out" if state.in_stages else "watching"
        on = f"{doing} v{state.live}" + (f" on {state.share}% of traffic" if state.share < 100 else "")
        period = "This stage of the rollout" if state.in_stages else f"The watch for harm from v{state.live}"
        if watch.trial:
            yield _both(f"trying v{state.live} against v{state.stable}, since it has failures", "Strop is ")
        elif reading.filled:
            yield f"{on} until {_clock(watch.until, now)}", f"{period} ends at {_clock(watch.until, now)}."
        elif reading.progress:
            yield f"{on}: {reading.progress}", f"{period} is under way: {reading.progress}."
        else:
            yield on, f"{period} has just begun."


def _both(clause: str, lead: str = "") -> tuple[str, str]:
    return clause, f"{lead}{clause}."


def _clock(time: datetime, now: datetime) -> str:
    return time.strftime("%H:%M UTC" if time.date() == now.date() else "%Y-%m-%d %H:%M UTC")
