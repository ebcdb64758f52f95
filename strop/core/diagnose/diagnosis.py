"""What is going wrong, worked out by rule: failures grouped by what they have in common."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import BaseModel

from strop.core.agent.manifest import Manifest
from strop.core.diagnose.scanning import Suspected, Whose
from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.safety.masking import mask
from strop.core.trial.actions import Actions, taken
from strop.core.trial.fitness import measurable, reading
from strop.core.trial.scoring import Scored
from strop.core.values import Json, as_text, clip, counted, last_line

Severity = Literal["fatal", "high", "medium", "low"]

MOST_CAUSES = 8
MOST_RERUNS = 400
LEAST_RERUNS = 20  # ordinary cases, for the figures and for successes to show
FEW_FAILURES = 3
MOST_FAILURES = 1_000
MOST_SUCCESSES = 12
MOST_LAGGARDS = 8
LONGEST_LABEL = 60
NO_CASES = "there is no case to study: feedback needs an `input`, or a `run` that Strop has been sent"


class Failure(BaseModel):
    """A study case and the live version's answer to it, as proposers see it."""

    id: str
    input: Json
    output: Json = None
    expected: Json = None
    comment: str | None = None
    error: str | None = None
    scorer_reason: str | None = None
    key: str | None = None
    steps: Json = None
    attempted_actions: Json = None
    expected_actions: Json = None
    forbidden_actions: Json = None
    authors: list[str] = []
    trusted: bool = False  # its correction is the word of the owner, or of someone whom they trust
    suspected: Whose | None = None  # nobody reported it, so it may be no failure


class Cause(BaseModel):
    summary: str
    severity: Severity
    cases: list[str]
    where: str | None = None
    assumption: str | None = None
    evidence: str | None = None
    problem: int | None = None  # the one that it belongs to


class Fitness(BaseModel):
    """How the live version does: in production, and on the study cases, complaints among them."""

    production_runs: int = 0
    production_failures: int = 0
    ordinary_cases_tried: int = 0
    score: float | None = None
    accuracy: float | None = None
    seconds_per_run: float | None = None
    tokens_per_run: float | None = None
    dollars_per_run: float | None = None


class Diagnosis(BaseModel):
    KEY: ClassVar[str] = "Diagnosis"

    failures: list[Failure] = []
    failure_count: int = 0
    successes: list[Failure] = []
    passing: list[str] = []
    usual: tuple[str, float] | None = None  # with an objective other than the score: its name, and its mean now
    fitness: Fitness = Fitness()
    causes: list[Cause] = []
    unexplained: str = ""
    mislabelled: list[str] = []  # failures whose expected answer the analyst holds to be wrong
    notes: list[str] = []
    until: int = 0  # the `seq` of the newest case when it began
    laggards: list[str] = []  # failures only in that they do worst on the objective
    ignored: list[str] = []  # the cases of ignored problems, which are not among `failures`
    first: int | None = None  # the problem that the owner wants fixed next
    filed: bool = False  # its causes have been put with the problems

    @property
    def faults(self) -> list[Failure]:
        """The failures in which the agent is wrong."""
        blameless = {*self.mislabelled, *self.laggards}
        return [failure for failure in self.failures if failure.id not in blameless]


def most_reruns(manifest: Manifest) -> int:
    return min(MOST_RERUNS // 4 if manifest.models else MOST_RERUNS, manifest.budget.runs // 4)


def worth_running(manifest: Manifest, study: Sequence[Case], live: int) -> list[Case]:
    """Cases on which the live version's answer is not known, complaints and the newest first."""
    unknown = [case for case in reversed(study) if case.failed_on != live or case.output is None]
    most = most_reruns(manifest)
    complaints = [case for case in unknown if case.failed_on is not None]
    ordinary = [case for case in unknown if case.failed_on is None and case.scorable(manifest)]
    complaints = complaints[: max(most - len(ordinary), most * 3 // 4)]
    return complaints + ordinary[: most - len(complaints)]


def worth_running_first(due: Sequence[Case], diagnosed: int, known: int) -> list[Case]:
    """Without the ordinary cases that an earlier cycle had, since a search remembers those. `known` have been run."""
    old = [case for case in due if case.seq <= diagnosed and case.failed_on is None]
    spare = {case.id for case in old[max(LEAST_RERUNS - known - len(due) + len(old), 0) :]}
    return [case for case in due if case.id not in spare]


def examine(manifest: Manifest, study: Sequence[Case], scores: Mapping[str, Scored], live: int) -> Diagnosis:
    """Sort the study cases into those that the live version fails, in production or in the sandbox, and the rest."""
    # Silence is no success.
    study = [case for case in study if not case.unrated or case.score_key in scores or isinstance(case, Suspected)]
    if not study:
        return Diagnosis(notes=[NO_CASES])
    failing, passing = [], []
    for case in study:
        scored = scores.get(case.score_key)
        if case.failed_on == live or (scored and _fails_again(case, scored)):
            failing.append(case)
        elif scored.score is not None if scored else case.failed_on is None and case.output is not None:
            passing.append(case)
    failures = [as_failure(manifest, case, scores.get(case.score_key)) for case in failing[-MOST_FAILURES:]]
    usual, laggards = _laggards(manifest, passing, scores)
    failures += laggards
    passing = [case for case in passing if case.id not in {laggard.id for laggard in laggards}]
    # Successes that look like the failures show best where the line between the two runs.
    words = set().union(*(_words(failure.input) for failure in failures[-50:]))
    passing.sort(key=lambda case: -len(words & _words(case.input)) / (len(_words(case.input)) + 1))
    rest = sorted(passing[MOST_SUCCESSES // 2 :], key=lambda case: case.id)
    successes = [*passing[: MOST_SUCCESSES // 2], *rest[: MOST_SUCCESSES // 2]]
    tried = [(case, scores[case.score_key]) for case in study if case.score_key in scores]
    errors = [scored.scorer_error for case, scored in tried if scored.scorer_error and case.scorable(manifest)]
    return Diagnosis(
        failures=failures,
        failure_count=len(failing) + len(laggards),
        passing=[case.id for case in passing if case.score_key in scores],
        usual=usual,
        laggards=[laggard.id for laggard in laggards],
        successes=[
            Failure(id=case.id, input=case.input, output=scores.get(case.score_key, case).output) for case in successes
        ],
        fitness=_fitness(study, scores, {case.id for case in failing}),
        causes=group_failures(failures),
        notes=[f"scorer error: {error}" for error in errors[:1]],
    )


def _laggards(
    manifest: Manifest, passing: Sequence[Case], scores: Mapping[str, Scored]
) -> tuple[tuple[str, float] | None, list[Failure]]:
    """With an objective such as cost, the right answers that do worst on it are what there is to fix."""
    terms = manifest.fitness
    ran = [(case, scores[case.score_key]) for case in passing if case.score_key in scores]
    name = measurable(terms.objective, [run for _, run in ran])
    measured = [(value, case, run) for case, run in ran if (value := reading(name, run)) is not None]
    if name in ("score", "accuracy") or not measured:
        return None, []
    way = terms.directions[name]
    measured.sort(key=lambda row: row[0], reverse=way == "down")
    laggards = [
        as_failure(manifest, case, run).model_copy(
            update={"comment": f"Answered right, with {name} at {value:.4g}. The owner wants {name} to go {way}."}
        )
        for value, case, run in measured[: min(MOST_LAGGARDS, len(measured) // 2 + 1)]
    ]
    return (name, fmean(value for value, _, _ in measured)), laggards


def _words(value: Json) -> set[str]:
    return set(re.findall(r"\w{3,}", clip(value, 2_000).lower()))


def as_failure(manifest: Manifest, case: Case, scored: Scored | None) -> Failure:
    if scored and scored.unrecorded:  # all that followed the missing recording is Strop's doing, and not the agent's
        scored = None
    trusted, listed = manifest.knowledge.trusted_authors, case.actions_to_check(manifest)
    # A suite's calls are its owner's writing, and do not show what the agent did.
    attempts = scored.attempts if scored else taken(case.tool_calls) if case.source == "feedback" and case.run else None
    sources = [case.comment_by] if case.comment else []
    sources += [case.expected_by] if case.labelled and case.source == "feedback" else []
    corrects = bool(case.comment) or (case.expected is not None and not case.confirmed)
    suspected = case if isinstance(case, Suspected) else None
    return Failure(
        id=case.id,
        input=case.input,
        output=scored.output if scored else case.output,
        expected=case.expected,
        comment=case.comment,
        error=scored.error if scored else None,
        scorer_reason=scored.scorer_reason if scored else suspected and suspected.why,
        suspected=suspected and suspected.by,
        key=case.key,
        steps=scored.steps if scored else None,
        attempted_actions=attempts if attempts or listed else None,
        expected_actions=listed.expected,
        forbidden_actions=listed.forbidden,
        authors=case.authors,
        trusted=corrects and all(source in trusted for source in sources),
    )


def _fitness(study: Sequence[Case], scores: Mapping[str, Scored], failing: set[str]) -> Fitness:
    """The ordinary cases that were run stand for the rest of them. Alone, they would leave out every known failure."""
    ordinary = [case for case in study if not (case.complaint or isinstance(case, Suspected))]
    runs = [run for case in ordinary if (run := scores.get(case.score_key)) and run.score is not None]
    if not runs:
        return Fitness()
    mended = sum(case.complaint and case.id not in failing for case in study)

    def overall(mean: float) -> float:
        return round((mean * len(ordinary) + mended) / len(study), 3)

    costs = [run.cost for run in runs if run.cost is not None]
    return Fitness(
        ordinary_cases_tried=len(runs),
        score=overall(fmean(run.score or 0 for run in runs)),
        accuracy=overall(fmean((run.score or 0) >= PASS_MARK for run in runs)),
        seconds_per_run=round(fmean(run.seconds for run in runs), 3),
        tokens_per_run=round(fmean(run.tokens for run in runs)),
        dollars_per_run=round(fmean(costs), 6) if len(costs) == len(runs) else None,
    )


def _fails_again(case: Case, scored: Scored) -> bool:
    if scored.score is not None:
        return scored.score < PASS_MARK
    return not scored.unrecorded and case.failed_on is not None and case.output in (None, scored.output)


def group_failures(failures: Sequence[Failure]) -> list[Cause]:
    """The commonest crashes, confusions and keys, largest first."""
    groups: dict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        groups[trait(failure)].append(failure)
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:MOST_CAUSES]
    return [
        Cause(
            summary=f"{shared} ({counted(len(members), 'failure')})",
            severity=_severity(members, len(failures)),
            cases=[member.id for member in members],
        )
        for shared, members in largest
    ]


def trait(failure: Failure) -> str:
    if failure.error:
        # Masked first, since half a secret is not known for one.
        return f"crashes with {clip(mask(last_line(failure.error)))}"
    if fault := _wrong_action(failure):
        return fault
    answers = [as_text(answer) for answer in (failure.output, failure.expected) if answer is not None]
    if len(answers) == 2 and answers[0] == answers[1]:
        return "answers right, but not well enough"
    if len(answers) == 2 and max(map(len, answers)) <= LONGEST_LABEL:
        return f"answers {answers[0]!r} where {answers[1]!r} is expected"
    if failure.suspected:
        return f"is suspected of failing, by a {failure.suspected}"
    if failure.key:
        return f"fails on the key {failure.key!r}"
    return "gives a wrong answer" if failure.expected is not None else "is rated badly, with no correction"


def _wrong_action(failure: Failure) -> str | None:
    lists = failure.attempted_actions, failure.expected_actions, failure.forbidden_actions
    if not isinstance(lists[0], list) or any(isinstance(each, str) for each in lists):  # not known, or forgotten
        return None
    return Actions(*lists[1:]).fault(lists[0])


def _severity(members: Sequence[Failure], total: int) -> Severity:
    if members[0].error:
        return "fatal"
    return "high" if len(members) >= total / 3 else "medium" if len(members) >= total / 10 else "low"
