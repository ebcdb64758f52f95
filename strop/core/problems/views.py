"""What the API, the command and the pages show of a problem."""

from datetime import date, datetime
from typing import Literal

from pydantic import BaseModel, Field

from strop.core.diagnose.diagnosis import Severity
from strop.core.problems.problem import Ignored, OutOfReach, Status
from strop.core.values import Json

RECENT_DAYS = 7
SHOWN_DAYS = 90


class Share(BaseModel):
    """How much of some traffic the problem spoiled. A diagnosis sees only study cases, so this is a range."""

    basis: Literal["reported", "scan"] = Field(
        description="Reported failures over all runs, or suspected ones over the runs that the scan drew at random."
    )
    runs: int
    failures: int = Field(description="Those of the runs that a diagnosis has put down to this problem.")
    unsorted: int = Field(description="Failures that are in no problem: held out, unexplained, or not yet studied.")
    at_least: float
    at_most: float = Field(description="If all of `unsorted` were this problem's too.")

    @classmethod
    def of(cls, basis: Literal["reported", "scan"], runs: int, failures: int, unsorted: int) -> "Share | None":
        if not runs:
            return None
        unsorted = max(unsorted, 0)
        least, most = (round(min(count / runs, 1), 6) for count in (failures, failures + unsorted))
        return cls(basis=basis, runs=runs, failures=failures, unsorted=unsorted, at_least=least, at_most=most)

    @property
    def range(self) -> str:
        """Such as "1.2% to 3.0%"."""
        least, most = (f"{share:.{2 if 0 < share < 0.001 else 1}%}" for share in (self.at_least, self.at_most))
        return least if least == most else f"{least} to {most}"


class Listed(BaseModel):
    id: int
    summary: str
    severity: Severity
    status: Status
    detail: str = Field(description="Why it has this status.")
    failures: int = Field(description="Reported failures, and study cases that fail with no report. None is suspected.")
    suspected: int = Field(description="Unrated runs that only a rule or the judge finds bad.")
    share: Share | None = Field(description=f"Reported, in the last {RECENT_DAYS} days. Null with no runs.")
    scan_share: Share | None = Field(description="The same by the scan's random part. Null if it read none.")
    where: str | None
    out_of_reach: OutOfReach | None = Field(description="Why Strop may not fix it.")
    advice: str | None
    ignored: Ignored | None
    next: bool = Field(description="The next cycle aims at it first.")
    fixed_in: int | None
    returned_in: int | None
    cycles: list[int] = Field(description="Those whose proposals addressed it.")
    versions: list[int] = Field(description="Those that went out with a fix, reverted or not.")
    first_seen: datetime
    last_seen: datetime


class Example(BaseModel):
    """A study case, masked."""

    case: str
    run: str | None = Field(description="Null if there was none, or it has expired.")
    version: int | None
    suspected: bool
    input: Json
    output: Json
    expected: Json
    comment: str | None


class Day(BaseModel):
    day: date
    share: Share | None
    scan_share: Share | None


class OnVersion(BaseModel):
    version: int
    share: Share | None
    scan_share: Share | None = Field(None, description=f"In the last {SHOWN_DAYS} days.")


class Attempt(BaseModel):
    """A proposal or an owner's edit, and what it did to the problem."""

    cycle: int | None
    state: str | None = Field(description="The cycle's.")
    version: int | None
    reverted: bool
    mends: bool | None = Field(description="Null if no trial could tell.")


class Detail(Listed):
    examples: list[Example]
    days: list[Day] = Field(description=f"Those with runs among the last {SHOWN_DAYS}, in UTC, oldest first.")
    by_version: list[OnVersion]
    attempts: list[Attempt]
    seen_in: list[int] = Field(description="The cycles whose diagnoses found it.")
    regression_cases: list[str]
