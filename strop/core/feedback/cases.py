"""How feedback becomes cases, and which side of the split each one is on."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from strop.core.agent.manifest import Manifest
from strop.core.feedback.items import PASS_MARK, Feedback, SuiteCase
from strop.core.feedback.wording import Wording, wording
from strop.core.trial.actions import FIELDS, Actions, taken
from strop.core.trial.scoring import matches, needs_expected
from strop.core.trial.text import loose
from strop.core.values import Json, chance, digest, texts_in

EVEN_SPLIT_CASES = 400
FIRST_FAILURES = 10
FIRST_FAILURES_OF_A_VERSION = 3
UNRATED_HELD_OUT = 0.8  # they teach a proposer little, and the gate needs many to see through a judge's noise
LONGEST_RESULT = 4_000  # a proposer reads only the start of a tool's result

Source = Literal["suite", "import", "feedback", "sample"]


@dataclass(frozen=True)
class Case:
    id: str
    input: Json
    held_out: bool = False
    seq: int = 0  # its place among the agent's cases, from 1
    source: Source = "feedback"
    complaint: bool = False  # it came to us because the agent failed, so it is no sample of traffic
    expected: Json = None
    confirmed: bool = False  # `expected` is only an answer that someone rated good
    expected_by: str | None = None
    critical: bool = False
    key: str | None = None
    extra: dict[str, Json] = field(default_factory=dict)
    tool_calls: list[Json] = field(default_factory=list)  # what a trial replays
    retired: bool = False
    struck: bool = False  # a person retired it, so neither feedback nor sampling brings it back
    changed_by: str | None = None  # the last person to fix, retire or restore it
    overrules: str | None = None  # the row of a file that it was then, as `corrections.as_written` names it
    # The latest word from production:
    failed_on: int | None = None  # the version that it was about, if it was a failure
    output: Json = None
    comment: str | None = None
    comment_by: str | None = None
    run: str | None = None

    @property
    def authors(self) -> list[str]:
        return sorted({author for author in (self.expected_by, self.comment_by) if author})

    @cached_property
    def texts(self) -> list[tuple[str, str]]:
        """Each text that a proposer may read in it, with the name of its field."""
        said = [self.input, self.comment, self.output, self.expected, self.actions.as_fields()]
        looked_up = [[call.get("arguments"), call.get("result")] for call in self.tool_calls]
        return [*texts_in(said), *((key, text[:LONGEST_RESULT]) for key, text in texts_in(looked_up))]

    @cached_property
    def wording(self) -> Wording:
        return wording(self.input)

    @property
    def alternatives(self) -> list[Json]:
        """Answers that are as right as `expected`: the list in a suite row's field of this name."""
        listed = self.extra.get("alternatives")
        return [each for each in listed if each is not None] if isinstance(listed, list) else []

    @property
    def unrated(self) -> bool:
        """A run drawn from traffic, whose `output` nobody has called right or wrong."""
        return self.source == "sample"

    @cached_property
    def score_key(self) -> str:
        """Names the case and all that its score depends on, so that a corrected case is run again."""
        return f"{self.id}:{digest(self.expected, self.extra, *self.tool_calls)[:8]}"

    @cached_property
    def actions(self) -> Actions:
        """Those that it lists. An owner's scorer may read fields of these names in a shape of its own."""
        try:
            return Actions.of(self.extra)
        except ValueError:
            return Actions()

    def actions_to_check(self, manifest: Manifest) -> Actions:
        """The `actions` scorer falls back on what a run did that was rated good, or that nobody challenged."""
        if self.actions or manifest.scorer != "actions":
            return self.actions
        approved = self.confirmed and not self.complaint and self.run
        return (
            Actions(taken(self.tool_calls)) if approved or (self.unrated and self.expected is not None) else Actions()
        )

    @property
    def has_reference(self) -> bool:
        """With none, a judge compares two answers and does not grade each."""
        return self.expected is not None and not self.confirmed

    @cached_property
    def labelled(self) -> bool:
        return self.expected is not None or bool(self.actions)

    def scorable(self, manifest: Manifest) -> bool:
        if self.input is None:  # a result that came alone
            return False
        if manifest.scorer == "actions":
            return bool(self.actions_to_check(manifest))
        if self.labelled:
            return True
        # An owner's scorer may give every unrated run a 0, and those would pass for failures.
        return manifest.scorer == "judge" if self.unrated else not needs_expected(manifest)

    def for_scorer(self) -> dict[str, Json]:
        known = {"input": self.input, "expected": self.expected, "key": self.key, "critical": self.critical}
        return {"comment": self.comment, "side_effects": [], **self.extra, **known}


def case_id(case_input: Json) -> str:
    """The same input is one case, however its text was padded or composed."""
    if isinstance(case_input, str):
        case_input = unicodedata.normalize("NFC", case_input.strip())
    return digest(case_input)


def new_case(case_input: Json, seq: int, *, study: bool = False, unrated: bool = False) -> Case:
    """Place an input on its side of the split, for good."""
    name = case_id(case_input)
    share = UNRATED_HELD_OUT if unrated else 0.5 if seq <= EVEN_SPLIT_CASES else 0.25
    return Case(name, case_input, held_out=not study and chance("split", name) < share, seq=seq)


def is_early(failures: int, of_version: int) -> bool:
    """Whether the latest failure is to be studied whatever its lot, so that a cycle has something to learn from."""
    return failures <= FIRST_FAILURES or of_version <= FIRST_FAILURES_OF_A_VERSION


def is_heard(manifest: Manifest, item: Feedback) -> bool:
    return manifest.trigger.authors is None or item.author in manifest.trigger.authors


def is_failure(manifest: Manifest, item: Feedback, tool_calls: Sequence[Json] | None = None) -> bool:
    """`tool_calls` are those of the item's run, or None if that is not known."""
    if item.score is not None and item.score < PASS_MARK:
        return True
    if item.actions and (item.score is None if tool_calls is None else item.actions.fault(taken(tool_calls))):
        return True
    if item.expected is None:
        return bool(item.critical) and item.score is None
    if item.output is None:  # a correction that does not say what was answered, unless it was rated good
        return item.score is None
    if item.score is not None and loose(item.output) == loose(item.expected):  # whoever rated it saw no difference
        return False
    return not matches(manifest, item.expected, item.output)


def awaits_grade(manifest: Manifest, item: Feedback) -> bool:
    """A result that nobody has scored or corrected, where there is a skill to hold it to."""
    return manifest.grades_results and item.output is not None and item.score is None and not item.corrects


def with_suite(case: Case, row: SuiteCase, source: Source) -> Case:
    """The owner's word on a case outranks all feedback about it."""
    return replace(
        case,
        source=source,
        complaint=False,
        expected=row.expected,
        confirmed=False,
        critical=row.critical,
        key=row.key or case.key,
        extra=row.model_extra or {},
        tool_calls=[call.model_dump(exclude_none=True) for call in row.tool_calls or ()],
        retired=False,
        struck=False,
        changed_by=None,
        overrules=None,
    )


def without_feedback(case: Case) -> Case:
    """The case as it would be had nobody commented on it. Its place in the split stays."""
    if case.struck:
        return case
    if case.source in ("suite", "import"):
        return replace(case, failed_on=None, output=None, comment=None, run=None)
    return Case(case.id, case.input, case.held_out, case.seq, retired=True)


def with_feedback(case: Case, item: Feedback, *, failure: bool, version: int, tool_calls: Sequence[Json] = ()) -> Case:
    """`tool_calls` are those of the run that the feedback is about."""
    if case.struck:
        return case
    rates = failure or item.score is not None or item.corrects
    if case.retired and item.picked_as and not (failure if item.picked_as == "suspected" else rates):
        return case  # it would pass for a sample of traffic
    if case.retired or case.unrated:
        sampled = case.tool_calls if case.unrated else []
        # A selected rating adds nothing to the weight of complaints, so a case that the lottery drew stays ordinary.
        drawn = item.picked_as == "for_proposal" or (case.unrated and not case.retired and item.is_selected)
        case = Case(case.id, case.input, case.held_out, case.seq, complaint=failure and not drawn, tool_calls=sampled)
    if rates:
        comment = item.comment or case.comment
        case = replace(case, failed_on=version if failure else None, output=item.output, run=item.run)
        case = replace(case, comment=comment if failure else None)
    elif item.comment:
        case = replace(case, comment=item.comment)
    if item.comment:
        case = replace(case, comment_by=item.author)
    if case.source != "feedback":
        return case
    case = replace(case, key=item.key or case.key, critical=case.critical or bool(item.critical))
    # An answer is right for what the tools said at the time, so the two change together.
    if tool_calls and (item.corrects or not case.labelled or not case.tool_calls):
        case = replace(case, tool_calls=list(tool_calls))
    if item.actions:
        rest = {name: value for name, value in case.extra.items() if name not in FIELDS}
        # A label that two people made is neither's word alone.
        author = item.author if case.expected is None or case.expected_by == item.author else None
        case = replace(case, extra=rest | item.actions.as_fields(), expected_by=author)
    if item.expected is not None:
        return replace(case, expected=item.expected, confirmed=False, expected_by=item.author)
    if failure and case.confirmed and item.output == case.expected:
        return replace(case, expected=None, confirmed=False)
    if not failure and item.score is not None and item.output is not None and case.expected is None:
        return replace(case, expected=item.output, confirmed=True)
    return case
