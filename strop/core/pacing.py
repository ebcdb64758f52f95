"""How long a rollout's stages last, and when they are expected to end.

Time is measured from a stage's first run to its latest, so only a run can end a stage. Silence never does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from pydantic import BaseModel

from strop.core.values import counted

LEAST_RUNS = 5  # on the new version in each stage, however little traffic there is
NARROWEST = 10  # percent; a stage with a smaller side gets as much time as this one
ENOUGH_FOR_A_RATE = 20  # runs
RATE_WINDOW = timedelta(days=7)
FAR_OFF = timedelta(days=21)
OVERRUN = 1.5  # times `rollout.within`
HORIZON = timedelta(days=36_500)
DAY = timedelta(days=1)


def split(within: float, shares: Sequence[int]) -> list[float]:
    """The seconds that each stage gets.

    A run tells the harm test about p(1 - p) at a share of p. Its square gives most time to the even splits.
    """
    weights = [max(share * (100 - share), NARROWEST * (100 - NARROWEST)) ** 2 for share in shares]
    return [within * weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class Size:
    """What one stage, or the watch, needs."""

    share: int
    runs: int  # on the new version
    least_time: float
    time: float | None = None  # its part of `rollout.within`, after which fewer runs will do

    def done(self, runs: int, span: float) -> float:
        """1 is a full stage."""
        by_time = min(runs / LEAST_RUNS, span / self.time) if self.time else 0
        return max(runs / self.runs, by_time)

    def needed(self, runs: int, span: float) -> int:
        """The runs that it will have had when it is full, at its traffic so far."""
        if self.time and runs < LEAST_RUNS:  # too few to tell a rate from
            return min(LEAST_RUNS, self.runs)
        if not self.time or not span:
            return self.runs
        return min(max(math.ceil(runs * self.time / span), LEAST_RUNS), self.runs)

    def seconds_left(self, rate: float, runs: int = 0, elapsed: float = 0) -> float:
        """`rate` is the runs that come in a second, on both versions."""

        def until(count: int) -> float:
            return max(count - runs, 0) / (rate * self.share / 100)

        return min(until(self.runs), max(until(LEAST_RUNS), self.time - elapsed)) if self.time else until(self.runs)


class Traffic(NamedTuple):
    runs: int
    since: datetime | None  # the first of them


@dataclass(frozen=True)
class Pace:
    """Where a rollout stands, as the last survey found."""

    sizes: list[Size]  # of this stage and the later ones
    within: float | None
    runs: int  # on the new version in this stage
    units: int  # on both versions
    first_at: datetime | None


class StageEnd(BaseModel):
    share: int
    watch: bool
    ends_at: datetime | None  # None if there is too little traffic to go by


class Forecast(BaseModel):
    stages: list[StageEnd]  # this one and the later ones
    runs_per_day: float
    warning: str | None = None  # why it ends so late, and what to do

    def text(self, now: datetime) -> str:
        if not self.stages[-1].ends_at:
            return "With too little recent traffic, the rollout has no expected end."
        ends = [
            f"{'the watch' if stage.watch else f'the {stage.share}% stage'}{' should end' * (not place)} "
            + (f"at {end:%H:%M} UTC" if end.date() == now.date() else f"on {end:%Y-%m-%d}")
            for place, stage in enumerate(self.stages)
            if (end := stage.ends_at)
        ]
        rate = f"{round(self.runs_per_day):,}" if self.runs_per_day >= 10 else f"{self.runs_per_day:.2g}"
        return f"At {rate} {'run' if rate == '1' else 'runs'} a day, {', '.join(ends)}."


def forecast(pace: Pace, began: datetime, recent: Traffic, now: datetime) -> Forecast:
    """`began` is when this stage did. Until it has runs enough of its own, the agent's `recent` ones give the rate."""
    own = Traffic(pace.units, pace.first_at)
    traffic = own if pace.units >= ENOUGH_FOR_A_RATE or pace.units > recent.runs else recent
    span = now - (traffic.since or now)
    tells_a_rate = traffic.runs >= ENOUGH_FOR_A_RATE or span >= DAY  # one run a second ago is not 86,400 a day
    rate = traffic.runs / max(span.total_seconds(), 1) if tells_a_rate else 0
    stages = [StageEnd(share=size.share, watch=size is pace.sizes[-1], ends_at=None) for size in pace.sizes]
    if not rate:
        return Forecast(stages=stages, runs_per_day=0)
    this, *later = pace.sizes
    elapsed = (now - (pace.first_at or now)).total_seconds()
    lengths = [max(this.seconds_left(rate, pace.runs, elapsed), this.least_time - (now - began).total_seconds())]
    lengths += [max(size.seconds_left(rate), size.least_time) for size in later]
    left = timedelta()
    for stage, length in zip(stages, lengths, strict=True):
        left += timedelta(seconds=min(length, HORIZON.total_seconds()))
        stage.ends_at = now + min(left, HORIZON)
    return Forecast(stages=stages, runs_per_day=rate * DAY.total_seconds(), warning=_far_off(pace, left))


def _far_off(pace: Pace, left: timedelta) -> str | None:
    late = f"This rollout needs about {counted(round(left / DAY), 'more day')}"
    if sum(size.least_time for size in pace.sizes) >= left.total_seconds():  # as its owner asked
        return None
    if pace.within is None:
        advice = 'Set `rollout.within = "14d"` to size the stages from your traffic, or use `strop promote`.'
        return f"{late}. {advice}" if left > FAR_OFF else None
    if left < DAY or left.total_seconds() < OVERRUN * pace.within:
        return None
    return (
        f"{late}, well past `rollout.within`, since each stage needs {LEAST_RUNS} runs on the new version. "
        "Set fewer or wider `rollout.stages`, or use `strop promote`."
    )
