"""A problem is a record of what was found on which files. Its status is worked out from that and from the versions.

So a publish, a rejection or a revert changes the status, and writes nothing here.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

from pydantic import BaseModel

from strop.core.diagnose.diagnosis import Severity
from strop.core.values import clip
from strop.errors import InputError, NotFoundError, RefusedError

Status = Literal["open", "fix_waiting", "fixed", "returned", "ignored"]
OutOfReach = Literal["frozen", "outside"]

EXPIRED = "Its description has expired with the feedback that it came from."
MOST_EXAMPLES = 5
MOST_CASES = 5_000
MOST_KEPT = 100  # sightings, and checks

_URGENCY: dict[Status, int] = {"returned": 0, "open": 0, "fix_waiting": 1, "fixed": 2, "ignored": 3}


class Member(BaseModel):
    """One of a problem's study cases."""

    version: int  # that was live when it was filed
    suspected_run: str | None = None  # nobody reported this run, and a rule or the judge suspects it
    in_sandbox: bool = False  # it failed when Strop ran it, and is not known to have failed in production


class Sighting(BaseModel):
    """A cycle's diagnosis found the problem on this version."""

    cycle: int
    version: int
    snapshot: str


class Check(BaseModel):
    """How a proposal or a version did on the problem's cases."""

    snapshot: str
    mends: bool | None  # None if no trial can tell: the cases cannot be scored, or the failure does not repeat
    cycle: int | None = None  # whose proposal it was
    aimed: bool = False  # that cycle set out to fix this problem
    cases: list[str] = []  # the regression cases that it leaves, or else that it breaks


class Ignored(BaseModel):
    by: str
    reason: str


class Problem(BaseModel):
    id: int
    summary: str
    severity: Severity
    where: str | None = None
    out_of_reach: OutOfReach | None = None
    advice: str | None = None
    traits: list[str] = []  # digests, if it was found by rule
    examples: list[str] = []  # cases of its latest sighting
    cases: dict[str, Member] = {}
    sightings: list[Sighting] = []
    checks: list[Check] = []
    ignored: Ignored | None = None
    next: bool = False
    merged_into: int | None = None

    @property
    def name(self) -> str:
        return f"problem {self.id} ({clip(self.summary, 120)})"

    def is_checked(self, snapshot: str) -> bool:
        return self.fails_on(snapshot) or any(check.snapshot == snapshot and check.mends for check in self.checks)

    def fails_on(self, snapshot: str) -> bool:
        seen = any(sighting.snapshot == snapshot for sighting in self.sightings)
        return seen or any(check.snapshot == snapshot and check.mends is False for check in self.checks)

    def note(self, check: Check) -> None:
        earlier = [each for each in self.checks if each.snapshot == check.snapshot]
        check.aimed |= any(each.aimed for each in earlier)
        self.checks = [*(each for each in self.checks if each not in earlier), check][-MOST_KEPT:]


@dataclass(frozen=True)
class Releases:
    """Where an agent's versions and proposals stand."""

    lineage: Mapping[int, str]  # the snapshots of the versions not reverted, oldest first
    in_stages: bool = False  # of the live one
    waiting: Mapping[str, int] = field(default_factory=dict)  # proposals that may yet go out, each with its cycle
    reverted: Mapping[int, str] = field(default_factory=dict)

    @cached_property
    def live(self) -> int:
        return max(self.lineage)

    @cached_property
    def _by_snapshot(self) -> dict[str, list[int]]:
        versions: dict[str, list[int]] = {}
        for version, snapshot in self.lineage.items():
            versions.setdefault(snapshot, []).append(version)
        return versions

    def holding(self, snapshots: Collection[str]) -> list[tuple[int, str]]:
        """The part of the lineage with these snapshots. A page asks for each of hundreds of problems."""
        return sorted((version, name) for name in snapshots for version in self._by_snapshot.get(name, ()))

    def before(self, version: int) -> list[int]:
        """The version that this one followed, if there is one."""
        return [number for number in self.lineage if number < version][-1:]

    def as_of(self, version: int) -> "Releases":
        """For work on a version that may have been followed or reverted since."""
        lineage = {number: name for number, name in self.lineage.items() if number <= version}
        return Releases(lineage | ({version: self.reverted[version]} if version in self.reverted else {}))


@dataclass(frozen=True)
class Standing:
    status: Status
    detail: str
    fixed_in: int | None = None  # the version since which it has been gone
    returned_in: int | None = None
    known_in: int | None = None  # the latest version on which it was found, or found to be gone
    regression: Sequence[str] = ()


def standing(problem: Problem, releases: Releases) -> Standing:
    seen = {sighting.snapshot for sighting in problem.sightings}
    checks = {check.snapshot: check for check in problem.checks}
    fixed_in = returned_in = known_in = untested = None
    regression: list[str] = []
    for version, snapshot in releases.holding({*seen, *checks}):
        check = checks.get(snapshot)
        if snapshot in seen or (check and check.mends is False and (check.cases or not fixed_in)):
            returned_in = version if fixed_in or (check and check.mends) else returned_in
            fixed_in, known_in, untested, regression = None, version, None, []
        elif check and check.mends:
            fixed_in, returned_in, known_in, regression = fixed_in or version, None, version, check.cases
        elif check and check.mends is None:
            untested = version
    aimed = [cycle for name, cycle in releases.waiting.items() if name in checks and not problem.fails_on(name)]

    status: Status
    if problem.ignored:
        status, detail, regression = "ignored", f"ignored by {problem.ignored.by}: {problem.ignored.reason}", []
    elif fixed_in == releases.live and releases.in_stages:
        status, detail = "fix_waiting", f"v{fixed_in} fixes it, and is rolling out"
    elif fixed_in:
        status, detail = "fixed", _how_fixed(problem, releases, fixed_in)
    elif aimed:
        status, detail = "fix_waiting", f"cycle {max(aimed)}'s proposal addresses it, and waits"
    elif returned_in:
        own = checks.get(releases.lineage[returned_in])
        status, detail = "returned", f"came back in v{returned_in}" + ", which had fixed it" * bool(own and own.mends)
    elif untested:
        status, detail = "open", f"v{untested} was aimed at it, but no trial could show that it is mended"
    else:
        reach = {"frozen": "in a frozen file", "outside": "outside the agent"}.get(problem.out_of_reach or "")
        last = _last_seen(problem, releases, known_in)
        status, detail = "open", f"Strop may not fix it: the cause is {reach}" if reach else last
    return Standing(status, detail, fixed_in, returned_in, known_in, regression)


def _how_fixed(problem: Problem, releases: Releases, fixed_in: int) -> str:
    """A version that is older than the problem has not fixed it."""
    seen = [sighting.version for sighting in problem.sightings]
    if seen and fixed_in < min(seen) and max(seen) in releases.reverted:
        return f"gone since v{max(seen)} was reverted"
    return f"fixed in v{fixed_in}"


def _last_seen(problem: Problem, releases: Releases, known_in: int | None) -> str:
    if known_in:
        return f"last seen on v{known_in}"
    if problem.sightings:
        return f"seen only on v{problem.sightings[-1].version}, which was reverted, but not yet shown to be gone"
    return "not fixed yet"


def rank(status: Status, severity: Severity, failures: int) -> tuple[int, int, int]:
    """The worst sorts first."""
    return _URGENCY[status], get_args(Severity).index(severity), -failures


def current(problems: Sequence[Problem]) -> list[Problem]:
    """One that has been merged or forgotten has no summary, and stays only to hold its number."""
    return [problem for problem in problems if problem.summary]


def find(problems: Sequence[Problem], number: int, agent: str, *, follow: bool = False) -> Problem:
    """With `follow`, a merged problem's number stands for the one that it became part of."""
    problem = next((each for each in problems if each.id == number), None)
    if not problem or not (problem.summary or problem.merged_into):
        raise NotFoundError(f"{agent} has no problem {number}. `strop problems {agent}` lists them.")
    if problem.merged_into and not follow:
        raise RefusedError(f"Problem {number} has been merged into problem {problem.merged_into}. Use that number.")
    return find(problems, problem.merged_into, agent) if problem.merged_into else problem


def ignore(problem: Problem, by: str, reason: str) -> None:
    if not reason.strip():
        raise InputError("Give a reason for ignoring it, so that others can tell why it stays unfixed.")
    problem.ignored, problem.next = Ignored(by=by, reason=reason.strip()), False


def put_next(problems: Sequence[Problem], problem: Problem, releases: Releases) -> None:
    now = standing(problem, releases)
    if problem.ignored:
        raise RefusedError(f"Problem {problem.id} is ignored. Stop ignoring it first.")
    if now.fixed_in:
        raise RefusedError(f"Problem {problem.id} needs no fix: v{now.fixed_in} mends it.")
    for each in problems:
        each.next = each is problem


def merge(problems: Sequence[Problem], source: Problem, target: Problem, releases: Releases) -> None:
    """The target keeps its number, its summary and whether it is ignored. A fix has to have mended both."""
    if source is target:
        raise InputError(f"Problem {source.id} cannot be merged with itself. Name another.")
    sides = [({c.snapshot: c for c in each.checks}, standing(each, releases)) for each in (source, target)]
    for snapshot, check in (sides[0][0] | sides[1][0]).items():
        found = [
            checks.get(snapshot) or Check(snapshot=snapshot, mends=bool(now.fixed_in), cases=list(now.regression))
            for checks, now in sides
        ]
        mends = [each.mends for each in found]
        both = False if False in mends else None if None in mends else True
        cases = [case for each in found if each.mends == both for case in each.cases]
        target.note(check.model_copy(update={"mends": both, "cases": _spread(cases)}))
    sightings = {each.cycle: each for each in (*source.sightings, *target.sightings)}
    target.sightings = [sightings[cycle] for cycle in sorted(sightings)][-MOST_KEPT:]
    target.cases, target.traits = source.cases | target.cases, sorted({*source.traits, *target.traits})
    target.examples = _spread([*source.examples, *target.examples])
    target.severity = min(source.severity, target.severity, key=get_args(Severity).index)
    target.advice, target.next = target.advice or source.advice, (source.next or target.next) and not target.ignored
    for each in problems:
        each.merged_into = target.id if source.id in (each.id, each.merged_into) else each.merged_into
    source.cases, source.examples, source.sightings, source.checks, source.traits = {}, [], [], [], []
    source.summary, source.where, source.advice, source.ignored, source.next = "", None, None, None, False


def _spread(cases: Sequence[str]) -> list[str]:
    """A few from each end."""
    return list(dict.fromkeys([*cases[: MOST_EXAMPLES // 2], *cases[MOST_EXAMPLES // 2 - MOST_EXAMPLES :]]))


def forget(problem: Problem, cases: Collection[str]) -> bool:
    """Take these cases out. Return whether it came from them alone."""
    had = bool(problem.cases)
    problem.cases = {name: member for name, member in problem.cases.items() if name not in cases}
    problem.examples = [name for name in problem.examples if name not in cases] or [*problem.cases][-MOST_EXAMPLES:]
    for check in problem.checks:
        check.cases = [name for name in check.cases if name not in cases]
    return had and not problem.cases
