"""Which problems a proposal or a new version is tried on, and what their changes of status are worth telling."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import get_args

from strop.core.diagnose.diagnosis import Severity
from strop.core.problems.problem import Problem, Releases, current, standing
from strop.core.values import chance

REGRESSION_CASES = 3  # that one fix leaves
MOST_REGRESSION_CASES = 30  # that one proposal meets, of all problems
MOST_REPEATED = 5  # problems whose failing regression cases are repeated
MOST_TRIED = 12  # problems that are not fixed yet
LEAST_MENDED = 0.75


def _gravest_first(problems: Sequence[Problem], snapshot: str) -> list[Problem]:
    """Among equals each snapshot draws its own order, so that none is always past a limit."""
    return sorted(problems, key=lambda each: (get_args(Severity).index(each.severity), chance(snapshot, each.id)))


def fixed(problems: Sequence[Problem], releases: Releases, snapshot: str) -> dict[int, Sequence[str]]:
    """The regression cases by problem, the gravest first."""
    found = {each.id: standing(each, releases).regression for each in _gravest_first(current(problems), snapshot)}
    return {number: cases for number, cases in found.items() if cases}


def first_round(cases: Mapping[int, Sequence[str]]) -> list[str]:
    """One case of each problem in turn. A problem's other cases are run if one of these fails."""
    return [*dict.fromkeys(filter(None, chain(*zip_longest(*cases.values()))))][:MOST_REGRESSION_CASES]


def untried(
    problems: Sequence[Problem], releases: Releases, snapshot: str, aimed: Collection[int | None] = ()
) -> list[Problem]:
    """Those that are not fixed, and of which nobody knows what this snapshot does."""
    due = [
        problem
        for problem in _gravest_first(current(problems), snapshot)
        if not (problem.ignored or problem.is_checked(snapshot) or standing(problem, releases).fixed_in)
    ]
    return sorted(due, key=lambda problem: problem.id not in aimed)[:MOST_TRIED]


def is_most(count: int, among: int) -> bool:
    return 2 * count > among


@dataclass(frozen=True)
class News:
    event: str
    once: str
    text: str
    problem: Problem
    version: int | None = None  # that brought it back


def news(problems: Sequence[Problem], releases: Releases) -> list[News]:
    """What the log should hold by now."""
    found = []
    for problem in current(problems):
        now = standing(problem, releases)
        if problem.sightings:
            first = problem.sightings[0]
            text = f"{problem.name} is open: cycle {first.cycle} found it on v{first.version}"
            found.append(News("problem_found", str(problem.id), text, problem))
        if now.status == "fixed" and now.fixed_in:
            # Once more for each version that brought it back and was reverted.
            back = [version for version, name in releases.reverted.items() if problem.fails_on(name)]
            once = f"{problem.id}/{now.fixed_in}/{max(back, default=0)}"
            text = f"{problem.name} is fixed in v{now.fixed_in}"
            found.append(News("problem_fixed", once, text, problem))
        elif now.returned_in and not problem.ignored:
            text = f"{problem.name} has come back in v{now.returned_in}"
            found.append(News("problem_returned", f"{problem.id}/{now.returned_in}", text, problem, now.returned_in))
    return found
