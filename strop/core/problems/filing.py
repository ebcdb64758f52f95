"""Putting a diagnosis's causes with the problems that are known, so that none gets a twin."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from strop.core.diagnose.diagnosis import Cause, Diagnosis, Failure, trait
from strop.core.diagnose.model_replies import Decision
from strop.core.feedback.cases import Case
from strop.core.problems.problem import (
    EXPIRED,
    MOST_CASES,
    MOST_EXAMPLES,
    MOST_KEPT,
    Member,
    OutOfReach,
    Problem,
    Releases,
    Sighting,
    current,
    standing,
)
from strop.core.safety.masking import mask
from strop.core.values import Json, clip, digest

MOST_SHOWN = 20
LONGEST_SHOWN = 160
LEAST_TO_RETURN = 2  # reports, since one may be a slip


def for_analyst(problems: Sequence[Problem]) -> list[dict[str, Json]]:
    """The ones that the owner has steered, and then those seen last."""
    known = [problem for problem in current(problems) if problem.summary != EXPIRED]
    known.sort(key=lambda each: (not (each.next or each.ignored), -max((s.cycle for s in each.sightings), default=0)))
    return [{"problem": each.id, "summary": clip(each.summary, LONGEST_SHOWN)} for each in known[:MOST_SHOWN]]


def ignored_cases(problems: Sequence[Problem]) -> set[str]:
    ignored = {name for problem in problems if problem.ignored for name in problem.cases}
    return ignored.difference(*(problem.cases for problem in problems if not problem.ignored))


def by_trait(problems: Sequence[Problem], failures: Sequence[Failure]) -> dict[int, list[str]]:
    """The failures that each problem which was found by rule takes in."""
    owners = {name: problem.id for problem in problems for name in problem.traits}
    found = defaultdict(list)
    for failure in failures if owners else ():
        if number := owners.get(digest(trait(failure))):
            found[number].append(failure.id)
    return found


class Filing:
    """Changes the problems and the diagnosis in place. Doing it again adds nothing."""

    def __init__(self, diagnosis: Diagnosis, cases: Mapping[str, Case], seen: Sighting, now: Releases) -> None:
        self._diagnosis, self._cases, self._seen, self._now = diagnosis, cases, seen, now.as_of(seen.version)
        self._failures = {failure.id: failure for failure in diagnosis.faults}
        self._problems: list[Problem] = []

    def file(self, problems: list[Problem], kinds: Mapping[str, str]) -> None:
        """`kinds` says of each file what may be changed in it."""
        self._problems, diagnosis, found = problems, self._diagnosis, defaultdict[int, list[str]](list)
        for cause in diagnosis.causes:
            if cases := [name for name in cause.cases if name in self._failures]:
                problem = self._place(cause, cases, kinds)
                cause.problem = problem.id
                found[problem.id] += cases
            else:
                cause.problem = None
        # Only the largest few groups are causes, and the analyst reads only a sample.
        placed = {name for cases in found.values() for name in cases}
        rest = [failure for failure in self._failures.values() if failure.id not in placed]
        for number, cases in by_trait(self._problems, rest).items():
            found[number] += cases
        for problem in current(self._problems):
            cases = list(dict.fromkeys(found[problem.id]))
            if problem.next:
                self._put_first(problem, cases)
            if cases:
                self.add(problem, cases)
            if problem.ignored:
                diagnosis.ignored += [name for name in cases if name not in diagnosis.ignored]
        ignored = set(diagnosis.ignored)
        left = [failure for failure in diagnosis.failures if failure.id not in ignored]
        diagnosis.failure_count -= len(diagnosis.failures) - len(left)
        diagnosis.failures = left

    def _place(self, cause: Cause, cases: Sequence[str], kinds: Mapping[str, str]) -> Problem:
        is_by_rule, authors = cause.assumption is None, {a for name in cases for a in self._failures[name].authors}
        shared = trait(self._failures[cases[0]])
        summary, traits = mask(shared if is_by_rule else cause.summary, authors), [digest(shared)] * is_by_rule
        if not (problem := self._match(cause, cases, summary, traits)):
            number = max((each.id for each in self._problems), default=0) + 1
            self._problems.append(problem := Problem(id=number, summary=summary, severity="low", traits=traits))
        if problem.summary == EXPIRED or not (is_by_rule or problem.where):  # the analyst's words replace a rule's
            problem.summary = summary
        if not standing(problem, self._now).fixed_in:
            problem.severity = cause.severity
        if cause.where:
            problem.where, problem.out_of_reach = mask(cause.where, authors), _out_of_reach(cause.where, kinds)
        return problem

    def _match(self, cause: Cause, cases: Sequence[str], summary: str, traits: Sequence[str]) -> Problem | None:
        known, by_number = current(self._problems), {each.id: each for each in self._problems}
        named = by_number.get(cause.problem or 0)
        named = by_number[named.merged_into] if named and named.merged_into else named
        # Two causes that one diagnosis tells apart stay apart, and a crash is not the wrong answer that it replaced.
        taken = {each.problem for each in self._diagnosis.causes[: self._diagnosis.causes.index(cause)]}
        crashes = cause.severity == "fatal"
        near = [p for p in known if p.id not in taken and not (traits and crashes != (p.severity == "fatal"))]
        shared = {problem.id: sum(name in problem.cases for name in cases) for problem in near}

        def among(problem: Problem) -> int:
            """A rule's group has one trait, which a few cases that it took over from a small problem do not change."""
            return len(cases) if traits else min(len(cases), len(problem.cases))

        likely = [
            *([named] if named and named.summary else []),
            *(problem for problem in known if set(traits) & set(problem.traits)),
            *(problem for problem in known if _words(problem.summary) == _words(summary)),
            *sorted(
                (problem for problem in near if 2 * shared[problem.id] > among(problem)),
                key=lambda problem: -shared[problem.id],
            ),
        ]
        return next(iter(likely), None)

    def _put_first(self, problem: Problem, cases: Sequence[str]) -> None:
        """It is a cause of this cycle, whether or not the analyst has named it."""
        diagnosis = self._diagnosis
        if not any(cause.problem == problem.id for cause in diagnosis.causes):
            if not (failing := [name for name in self._failures if name in problem.cases or name in cases]):
                return
            described = problem.model_dump(include={"summary", "severity", "where"})
            diagnosis.causes.append(Cause(**described, cases=failing, problem=problem.id))
        diagnosis.first = problem.id

    def add(self, problem: Problem, cases: Sequence[str]) -> None:
        seen, now = self._seen, standing(problem, self._now)
        evidence = self._since_its_fix(problem, cases, now.fixed_in) if now.fixed_in else cases
        for name in cases:
            member, failure = problem.cases.setdefault(name, Member(version=seen.version)), self._failures[name]
            if case := self._cases.get(name):
                # An unrated run has no right answer, so short of a crash only the judge's word is against it.
                is_suspected = failure.suspected or (case.unrated and not failure.error)
                member.suspected_run, member.in_sandbox = case.run if is_suspected else None, case.failed_on is None
        problem.cases = dict([*problem.cases.items()][-MOST_CASES:])
        if evidence:
            is_same = problem.sightings and problem.sightings[-1].version == seen.version
            latest = sorted(evidence, key=self._worth_showing)
            problem.examples = [*dict.fromkeys([*latest, *(problem.examples if is_same else ())])][:MOST_EXAMPLES]
            self.sight(problem)

    def sight(self, problem: Problem) -> None:
        if self._seen not in (older := problem.sightings):
            problem.sightings = [*older[:1], *older[1:][2 - MOST_KEPT :], self._seen]

    def in_doubt(self, problems: Sequence[Problem]) -> dict[int, Sequence[str]]:
        """The regression cases of each fixed problem that this diagnosis points to, on too little to reopen it."""
        named = {cause.problem for cause in self._diagnosis.causes}
        fixed = {each.id: standing(each, self._now).regression for each in current(problems)}
        return {n: cases for n, cases in fixed.items() if cases and (n in named or self._failures.keys() & cases)}

    def _worth_showing(self, name: str) -> tuple[bool, bool, bool, int]:
        """Corrections first, then reports, and last the unrated runs that have no failing answer on record."""
        if not (case := self._cases.get(name)):
            return True, True, True, 0
        return not case.labelled, case.unrated, bool(self._failures[name].suspected), -case.seq

    def _since_its_fix(self, problem: Problem, cases: Sequence[str], fixed_in: int) -> list[str]:
        """The failures that show a fixed problem to be back, if they are enough. Old or suspected ones show nothing."""
        later = {version for version in self._now.lineage if version >= fixed_in}
        reported = [
            name
            for name in cases
            if (case := self._cases.get(name)) and case.failed_on in later and not self._failures[name].suspected
        ]
        return reported if len(reported) >= min(LEAST_TO_RETURN, max(len(problem.cases), 1)) else []


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _out_of_reach(where: str, kinds: Mapping[str, str]) -> OutOfReach | None:
    if named := [path for path in kinds if path in where]:
        return "frozen" if kinds[min(named, key=lambda path: (where.index(path), -len(path)))] == "frozen" else None
    return "outside" if _words(where)[:1] == ["outside"] else None


def advise(problems: Sequence[Problem], diagnosis: Diagnosis, decision: Decision) -> None:
    """The advice is for the causes that the mechanic is not to mend, if there are any."""
    chosen = {cause.problem for cause in decision.chosen(diagnosis)} if decision.outcome == "change" else set()
    named = {cause.problem for cause in diagnosis.causes}
    filed = [problem for problem in current(problems) if problem.id in named and not problem.ignored]
    left = [problem for problem in filed if problem.id not in chosen]
    authors = {author for failure in diagnosis.failures for author in failure.authors}
    for problem in [each for each in filed if each.out_of_reach] or left or filed:
        problem.advice = mask(decision.advice, authors) or problem.advice


def steered(decision: Decision, diagnosis: Diagnosis) -> Decision:
    """The owner outranks the analyst: no ignored problem is aimed at, and the one to fix next comes first."""
    ignored, chosen = set(diagnosis.ignored), decision.causes if decision.outcome == "change" else []
    first = [n for n, cause in enumerate(diagnosis.causes, 1) if diagnosis.first and cause.problem == diagnosis.first]
    causes = [*first, *(n for n in chosen if n not in first and not ignored.issuperset(diagnosis.causes[n - 1].cases))]
    if causes == chosen:
        return decision
    if not causes:
        return Decision(outcome="do_nothing", reason="every cause that is worth fixing is an ignored problem")
    reason = f"the owner wants problem {diagnosis.first} fixed next" if first else decision.reason
    return Decision(outcome="change", causes=causes, reason=reason, advice=decision.advice)
