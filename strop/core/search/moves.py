"""What a search asks for, and what it is told.

A search is a generator. It yields moves, is sent each one's result, and returns an `Outcome`. It has no I/O, and its
only chance comes from `Start.seed`, so a driver can rebuild it after a crash by sending it the same results again.
Candidates and cases are opaque names to it, and every case is a study case.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic import BaseModel

from strop.core.values import digest


@dataclass(frozen=True)
class Study:
    id: str
    key: str | None = None
    text: str = ""
    cause: int | None = None  # the place, from 0, of the diagnosed cause that explains it, the gravest first
    failed: bool | None = None  # on the live version, in production or in the diagnosis; None if nobody knows
    scorable: bool = True  # if not, it can be shown to a proposer but not run
    readable: bool = True  # it has words, an expected answer or a comment for a proposer to learn from
    score: float | None = None  # in a recent run of the work that the search starts from
    weight: float = 1.0  # how much traffic it stands for, up to 1


class Memory(BaseModel):
    """What one cycle's search hands to the next. It is stored as JSON."""

    carried: str | None = None  # work that has not yet passed the gate
    waited: int = 0  # how many times in a row the gate was unsure of it
    shown: list[str] = []  # cases that the proposers of published work saw
    shown_carried: list[str] = []  # and those that the proposers of carried work saw
    scores: dict[str, tuple[float, float]] = {}  # a case's fading sum of scores, and count of runs
    helped: list[float] = []  # for each recent patch, the chance that it fixed cases which it was not shown
    trust: float = 1.0  # while it is above 0, the proposer is shown most failures
    unproven: int = 0  # how many searches there have been since the gate last found work `better`
    repeats: tuple[float, float] = (0.0, 0.0)  # a fading sum of how far runs differed from a case's history, and count


@dataclass(frozen=True)
class Start:
    candidate: str  # the carried work or else the live version, with what the one-shot proposers added
    study: Sequence[Study]
    memory: Memory
    runs: int  # for the search and the gate together
    patches: int  # each Propose and Merge costs one
    seed: str
    unseen: int | None = None  # how many cases the gate has to run, if that is known
    rewrites: bool = False  # the files are prose, so that one patch can deal with every cause
    urgent: bool = False  # the first patch is to be for the first cause


@dataclass(frozen=True)
class Run:
    """Run a candidate afresh. Answered with a score for each case, None where it gave none."""

    KIND = "Run"

    candidate: str
    cases: tuple[str, ...]


@dataclass(frozen=True)
class Propose:
    """Patch `parent`, showing the proposer these failures. Answered with Made, or None."""

    KIND = "Propose"

    parent: str
    failures: tuple[str, ...]


@dataclass(frozen=True)
class Merge:
    """Cross two candidates over. Answered with Made, or None if they conflict."""

    KIND = "Merge"

    first: str
    second: str


@dataclass(frozen=True)
class Made:
    candidate: str
    shown: frozenset[str] = frozenset()  # cases that its proposer saw, beyond the failures asked for


@dataclass(frozen=True)
class Screened:
    """Tells the record what became of a candidate, with the figures. Answered with None."""

    KIND = "Screened"

    candidate: str
    kept: bool
    reason: str


class SpentError(Exception):
    """Thrown into a search when tokens or time have run out. It returns the best that it has."""


@dataclass(frozen=True)
class Outcome:
    candidate: str
    memory: Memory


Move: TypeAlias = Run | Propose | Merge | Screened
Search: TypeAlias = Generator[Move, Any, Outcome]


def name_of(move: Move, place: int) -> str:
    """What a move's result and scores are stored under. The kinds and the names of the fields are part of it."""
    return digest(place, move.KIND, vars(move))
