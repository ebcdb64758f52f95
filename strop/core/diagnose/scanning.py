"""Finding the failures that nobody reports. What is found is suspected, and is never taken for a person's rating."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Literal

from strop.core import triggers, warning_signs
from strop.core.agent.manifest import Manifest
from strop.core.diagnose import trouble
from strop.core.feedback.cases import Case
from strop.core.feedback.conversations import is_transcript, is_users
from strop.core.feedback.items import PASS_MARK, Run
from strop.core.messages import SCANNING_CLAUSE
from strop.core.values import Json, counted

Whose = Literal["rule", "model"]

DAY = timedelta(days=1)
RANDOM_SHARE = 0.8  # of `scan.runs_per_day`
POOL = 2 * DAY  # the judge reads no run that is this much older than the newest
SHORTEST_GAP, RETRY_GAP, LONGEST_GAP = timedelta(seconds=2), timedelta(minutes=1), timedelta(hours=1)
MOST_STUDIED = 200  # the newest suspected runs of the live version
STUDIED_FIRST = 8
LONGEST_PAUSE = 32  # days
RISE_WINDOWS = (25, 50, 100, 200)  # of the newest runs
RISE_RUNS = 1_200  # these, and those that they are compared with


@dataclass(frozen=True)
class Suspicion:
    """What the rules and the judge made of one run."""

    run: str
    signs: tuple[str, ...] = ()
    drawn: bool = False  # the lottery chose it, knowing nothing of how it went
    score: float | None = None  # the judge's
    reason: str | None = None
    rated: bool = False  # feedback has said how it went, which overrules both

    @property
    def by(self) -> Whose | None:
        """Who suspects it, if anyone does."""
        if self.rated:
            return None
        if self.score is not None and self.score < PASS_MARK:
            return "model"
        return "rule" if self.signs else None

    @property
    def stands(self) -> bool:
        """A rule's mark on a run that the judge found good is still shown, but is not studied and fires nothing."""
        return self.by == "model" or (self.by == "rule" and self.score is None)

    @property
    def why(self) -> str | None:
        if self.by == "model":
            return self.reason
        return "; ".join(trouble.DESCRIPTIONS.get(sign, sign) for sign in self.signs) if self.by else None


@dataclass(frozen=True)
class Suspected(Case):
    """A suspected run as one cycle studies it. It is never stored, so the gate knows nothing of it."""

    by: Whose = "rule"
    why: str | None = None


def reactions(earlier: Sequence[Run], new: Sequence[Run]) -> Iterator[tuple[Run, list[str]]]:
    """What each turn of one conversation says of the one before. Both lists are in the order in which they came.

    Only a turn that holds its history can tell that it came late, or that one before it is missing.
    """
    turns, fresh = [*earlier, *new], {run.id for run in new}
    places = {run.id: sum(map(is_users, run.input)) if is_transcript(run.input) else 0 for run in turns}
    if is_numbered := all(places.values()) and len(set(places.values())) == len(turns):
        turns.sort(key=lambda run: places[run.id])
    for run, following in pairwise(turns):
        is_next = not is_numbered or places[following.id] == places[run.id] + 1
        if is_next and fresh & {run.id, following.id} and (signs := trouble.reaction(run, following)):
            yield run, signs


def allowance(runs_per_day: int, read: int, drawn: int) -> tuple[int, int]:
    """How many more the judge may read, and how many of those the lottery picks, given those of the last 24 hours."""
    left = max(runs_per_day - read, 0)
    return left, max(min(math.ceil(RANDOM_SHARE * runs_per_day) - drawn, left), 0)


def is_studied(manifest: Manifest) -> bool:
    """A suspected run has no right answer, so an agent with no model can learn nothing from one unless it asks to."""
    return bool(manifest.scan or manifest.models)


def is_early(manifest: Manifest, studied: int) -> bool:
    """Whether a version's next suspected run is studied whatever its lot, so that its first cycle has some to read.

    The rest keep the side that any unrated run would get. To take more out of the sample would hide a fix's gain.
    """
    return bool(manifest.scan) and studied < STUDIED_FIRST


def as_studied(case: Case, suspicion: Suspicion, run: dict[str, Json], version: int) -> Suspected | None:
    """None if its input is held out, or if feedback or the owner has had a word on it."""
    if case.held_out or case.struck or not (case.retired or case.unrated) or not suspicion.stands:
        return None
    return Suspected(
        id=case.id,
        input=case.input,
        seq=case.seq,
        source="sample",
        key=run.get("key"),
        tool_calls=run.get("tool_calls", []),
        failed_on=version,
        output=run["output"],
        run=suspicion.run,
        by=suspicion.by or "rule",
        why=suspicion.why,
    )


@dataclass(frozen=True)
class Rounds:
    """How far an agent's scanning has come. A round reads what the day's allowance has room for."""

    first_at: datetime | None = None
    begun_at: datetime | None = None
    ended_at: datetime | None = None
    traffic: int = 0  # when the last round that ended began
    trouble: str | None = None  # why the last one did not end

    @property
    def is_open(self) -> bool:
        return bool(self.begun_at and (not self.ended_at or self.ended_at < self.begun_at))

    def next_at(self, traffic: int, now: datetime) -> datetime | None:
        """None until another run comes. The gaps grow, so that a new owner waits for little and wakes stay few."""
        if traffic <= self.traffic and not self.is_open:
            return None
        if not (self.first_at and self.begun_at):
            return now
        least = RETRY_GAP if self.is_open else SHORTEST_GAP
        return self.begun_at + min(max((self.begun_at - self.first_at) / 4, least), LONGEST_GAP)


@dataclass(frozen=True)
class Fired:
    """How often suspected failures have fired a cycle on the live version, which none of those has replaced."""

    times: int = 0
    at: datetime | None = None


@dataclass(frozen=True)
class Found:
    """The live version's suspected failures. The lists have each run's time and whether it is one, newest first."""

    fresh: int  # found since they last fired
    drawn: Sequence[tuple[datetime, bool]]  # the random part, by the judge
    marked: Sequence[tuple[datetime, bool]]  # all runs, by the rules


def trigger(manifest: Manifest, found: Found, fired: Fired, now: datetime) -> triggers.Reading:
    """A judge suspects some good runs for ever, so each cycle doubles the pause before the next. A rise ends it."""
    needed = manifest.trigger.failures
    name = counted(found.fresh, "suspected failure")
    if found.fresh < needed:
        return triggers.Reading(None, f"{found.fresh:,} of {counted(needed, 'suspected failure')}")
    if not fired.at or now >= (until := fired.at + DAY * min(2**fired.times, LONGEST_PAUSE)):
        return triggers.fired(name)
    if rise := _rise(found.drawn, fired.at) or _rise(found.marked, fired.at):
        return triggers.fired(f"{name}, {rise}")
    return triggers.Reading(None, f"{name}, which start no cycle before {until:%Y-%m-%d %H:%M} UTC unless they rise")


def _rise(runs: Sequence[tuple[datetime, bool]], since: datetime) -> str | None:
    fresh, flags = sum(at > since for at, _ in runs), [flag for _, flag in runs]
    for size in sorted({min(window, fresh) for window in RISE_WINDOWS} - {0, len(runs)}):
        new, old, before = sum(flags[:size]), sum(flags[size:]), len(runs) - size
        if warning_signs.excess(new, size, old, before) <= triggers.RISE_ALPHA:
            return f"a rise from {old / before:.0%} to {new / size:.0%} of runs"
    return None


def findings(found: Found, why_stopped: str | None) -> str:
    """The rules read every run and the judge a random part, so both figures are rates."""
    parts = [
        f"{who} {sum(flag for _, flag in runs):,} of {which.format(counted(len(runs), 'run'))}"
        for who, runs, which in (
            ("the judge suspects", found.drawn, "{} drawn at random"),
            ("rules mark", found.marked, "the latest {}"),
        )
        if runs
    ]
    parts += [f"the judge's reading has stopped: {why_stopped}"] * bool(why_stopped)
    return SCANNING_CLAUSE + ", and ".join(parts) if parts else ""
