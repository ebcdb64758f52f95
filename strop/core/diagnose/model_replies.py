"""What the analyst and the judge answer, and the checks that code makes on it."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from strop.core.diagnose.diagnosis import MOST_CAUSES, Cause, Diagnosis, Severity
from strop.core.diagnose.prompt_context import SHORT_ID
from strop.core.values import clip, first_of, storable

LONGEST = 1_000


def prose(text: str, longest: int = LONGEST) -> str:
    """A model's words, fit to store and to show."""
    return clip(" ".join(storable(text).replace("\0", "").split()), longest)


class FoundCause(BaseModel):
    summary: str
    severity: Severity
    where: str
    assumption: str
    evidence: str
    cases: list[str]
    problem: int | None = None


class Analysis(BaseModel):
    causes: list[FoundCause]
    unexplained: str = ""
    mislabelled: list[str] = []
    worth_fixing: list[int] | None = None
    reason: str = ""
    advice: str = ""

    def fault(self, given: Sequence[str]) -> str | None:
        cited = [*(name for cause in self.causes for name in cause.cases), *self.mislabelled]
        if unknown := [name for name in cited if name not in given]:
            return f"These are not ids of failures that you were given: {clip(', '.join(unknown), 200)}."
        for cause in self.causes:
            if not cause.cases:
                return f"The cause {clip(cause.summary)!r} cites no failure. Cite some, or leave it out."
        if not all(1 <= number <= len(self.causes) for number in self.worth_fixing or ()):
            return f"`worth_fixing` takes the places of your causes, from 1 to {len(self.causes)}."
        return None

    def decision(self) -> "Decision | None":
        """None if the analyst has left it open, as an owner's command may."""
        if self.worth_fixing is None:
            return None
        causes = [number for number in self.worth_fixing if number <= MOST_CAUSES]
        reason = self.reason or (
            "a cause is worth fixing" if causes else f"no cause is worth fixing. {self.unexplained}"
        )
        outcome: Literal["change", "do_nothing"] = "change" if causes else "do_nothing"
        return Decision(outcome=outcome, causes=causes, reason=prose(reason), advice=prose(self.advice))

    def applied_to(self, diagnosis: Diagnosis) -> Diagnosis:
        whole = {failure.id[:SHORT_ID]: failure.id for failure in diagnosis.failures}
        causes = [
            Cause(
                severity=found.severity,
                problem=found.problem,
                cases=[whole[name] for name in dict.fromkeys(found.cases)],
                **{name: prose(getattr(found, name)) for name in ("summary", "where", "assumption", "evidence")},
            )
            for found in self.causes[:MOST_CAUSES]
        ]
        doubted, notes = [*dict.fromkeys(self.mislabelled)], [*diagnosis.notes]
        if doubted:
            notes.append(f"No patch is aimed at cases whose expected answer looks wrong: {first_of(doubted, 10)}.")
        found = {"causes": causes, "unexplained": prose(self.unexplained), "notes": notes}
        return diagnosis.model_copy(update=found | {"mislabelled": [whole[name] for name in doubted]})


class Decision(BaseModel):
    KEY: ClassVar[str] = "Decision"

    reason: str
    outcome: Literal["change", "do_nothing"]
    causes: list[int] = Field(default=[], description="Numbers of the causes worth fixing, most effect first.")
    advice: str = Field(default="", description="For the owner, or empty.")

    def fault(self, cause_count: int) -> str | None:
        if self.outcome == "change" and not (self.causes and all(1 <= n <= cause_count for n in self.causes)):
            return f"`change` needs at least one of the causes, which are numbered from 1 to {cause_count}."
        return None

    def chosen(self, diagnosis: Diagnosis) -> list[Cause]:
        return [diagnosis.causes[number - 1] for number in dict.fromkeys(self.causes)]

    def renumbered(self, before: Sequence[Cause], parts: Sequence[Cause]) -> "Decision":
        """The same choice, once the causes have been split into parts."""
        numbers = [
            place
            for cause in (before[number - 1] for number in self.causes)
            for place, part in enumerate(parts, 1)
            if set(part.cases) <= set(cause.cases)
        ]
        return self if before == parts else self.model_copy(update={"causes": numbers})

    def left_alone(self, diagnosis: Diagnosis) -> set[str]:
        """The failures that only causes which are not worth fixing explain."""
        explained = {case for cause in diagnosis.causes for case in cause.cases}
        return explained.difference(*(cause.cases for cause in self.chosen(diagnosis)))
