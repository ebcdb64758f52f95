"""Quality over time: what the feedback at hand can honestly be read as, and in what steps.

Where people rate good answers too, quality is the share of ratings that are good. Where they only complain, that share
is always nought, so complaints are set against the runs. Where no runs are sent either, they can only be counted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

Measure = Literal["ratings", "runs", "complaints"]
Period = Literal["hour", "day", "week", "month", "all"]

MINUTE, HOUR, DAY = 60, 3_600, 86_400
LENGTHS = {"hour": HOUR, "day": DAY, "week": 7 * DAY, "month": 30 * DAY}
GRAINS = (1, MINUTE, HOUR, DAY)  # what the store keeps
STEPS = (1, 2, 5, 15, 30, *(n * MINUTE for n in (1, 2, 5, 15, 30)), *(n * HOUR for n in (1, 3, 6, 12)), DAY)
MOST_SLOTS = 62
LEAST_GOOD = 0.1  # with a smaller share of good ratings, they are strays among complaints
LEAST_IN_A_POINT = 20


@dataclass(frozen=True)
class Counts:
    runs: int = 0
    good: int = 0
    failures: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.runs + other.runs, self.good + other.good, self.failures + other.failures)

    @property
    def rated(self) -> int:
        return self.good + self.failures

    def weight(self, measure: Measure) -> int:
        """How many things the value rests on."""
        return self.runs if measure == "runs" else self.rated

    def value(self, measure: Measure) -> float | None:
        if not self.weight(measure):
            return None
        if measure == "complaints":
            return self.failures
        return max(1 - self.failures / self.weight(measure), 0)


@dataclass(frozen=True)
class Slot:
    """One step of time, on the versions that were reverted or on those that were not."""

    at: int
    reverted: bool
    oldest: int
    newest: int
    counts: Counts


@dataclass(frozen=True)
class Span:
    """In seconds since 1970."""

    start: int
    end: int
    step: int

    @property
    def grain(self) -> int:
        return max(grain for grain in GRAINS if self.step % grain == 0)


@dataclass(frozen=True)
class Point:
    start: datetime
    end: datetime
    reverted: bool
    oldest_version: int
    newest_version: int
    counts: Counts
    value: float


@dataclass(frozen=True)
class Mark:
    at: datetime
    event: Literal["published", "reverted"]
    version: int


@dataclass(frozen=True)
class Quality:
    measure: Measure
    start: datetime
    end: datetime
    step: int  # in seconds
    total: Counts
    points: list[Point]
    marks: list[Mark]


def span(born: int, last: int, length: int | None = None, slots: int = MOST_SLOTS) -> Span:
    """Whole steps that cover the `length` seconds up to `last`, or the agent's life if that is shorter."""
    last = max(last, born)
    first = max(born, last - length) if length else born
    least = (last - first + 1) / (slots - 1)
    steps = STEPS if last < born + HOUR else STEPS[STEPS.index(MINUTE) :]  # seconds are kept for the first hour only
    step = next((step for step in steps if step >= least), int(-(-least // DAY)) * DAY)
    return Span(first // step * step, (last // step + 1) * step, step)


def _fitting_measure(total: Counts, slots: Sequence[Slot]) -> Measure:
    """One burst of good ratings must not make a long time of bare complaints read as nought."""
    well_rated = [slot.counts for slot in slots if slot.counts.rated >= LEAST_IN_A_POINT]
    steady = 2 * sum(counts.good > 0 for counts in well_rated) >= len(well_rated)
    if total.good and steady and (total.good >= LEAST_GOOD * total.rated or total.runs <= 2 * total.rated):
        return "ratings"
    return "runs" if total.runs >= total.failures else "complaints"


def read(over: Span, slots: Sequence[Slot], marks: Iterable[Mark] = (), measure: Measure | None = None) -> Quality:
    """`slots` are oldest first. An agent that nobody has rated has no points, since silence is not a good score."""
    total = sum((slot.counts for slot in slots), Counts())
    measure = measure or _fitting_measure(total, slots)
    points = []
    for reverted in (False, True) if total.rated else ():
        for pool in _pooled([slot for slot in slots if slot.reverted == reverted], measure):
            counts = sum((slot.counts for slot in pool), Counts())
            points.append(
                Point(
                    start=moment(pool[0].at),
                    end=moment(pool[-1].at + over.step),
                    reverted=reverted,
                    oldest_version=min(slot.oldest for slot in pool),
                    newest_version=pool[-1].newest,
                    counts=counts,
                    value=counts.value(measure) or 0,
                )
            )
    points.sort(key=lambda point: point.start)
    return Quality(measure, moment(over.start), moment(over.end), over.step, total, points, list(marks))


def _pooled(slots: Sequence[Slot], measure: Measure) -> list[list[Slot]]:
    """Thin slots are joined, or the line would jump between 0 and 1. None is joined across a publish."""
    pools: list[list[Slot]] = []
    weight = 0
    for slot in slots:
        if not slot.counts.weight(measure):
            continue
        if not pools or weight >= LEAST_IN_A_POINT or slot.newest != pools[-1][-1].newest or measure == "complaints":
            pools.append([])
            weight = 0
        pools[-1].append(slot)
        weight += slot.counts.weight(measure)
    return pools


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
