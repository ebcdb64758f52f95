"""A person's changes to cases, and their ratings of one run. None moves a case across the split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from strop.core.agent.manifest import Manifest
from strop.core.feedback.cases import Case, is_failure
from strop.core.feedback.items import PASS_MARK, Feedback, Value
from strop.core.trial.actions import Actions
from strop.core.trial.text import same
from strop.core.values import Json, as_text, clip, digest
from strop.errors import InputError


class Change(BaseModel, extra="forbid"):
    """What is left out stays as it is. A null `expected` takes the expected answer away."""

    expected: Value = None
    critical: bool | None = None
    retired: bool | None = None


def as_written(case: Case) -> str:
    """Names all that a row of a case file says of its case."""
    return digest(case.score_key, case.critical)


def changed(case: Case, change: Change, by: str) -> Case:
    new = case
    if "expected" in change.model_fields_set and digest(change.expected) != digest(case.expected):
        new = replace(new, expected=change.expected, confirmed=False, expected_by=None)
        if new.expected is not None and new.expected == new.output:  # the complaint was what was wrong
            new = replace(new, failed_on=None, comment=None)
    if change.critical is not None:
        new = replace(new, critical=change.critical)
    if change.retired is not None:
        new = replace(new, retired=change.retired, struck=change.retired)
    if not differences(case, new):
        return case
    # It is now the owner's, as an imported case is. So is one that had lapsed, or it would lapse again.
    fixed = as_written(new) != as_written(case) and case.source != "suite"
    revived = case.retired and not case.struck and not new.retired
    overrules = case.overrules or (as_written(case) if case.source in ("suite", "import") else None)
    return replace(new, source="import" if fixed or revived else case.source, changed_by=by, overrules=overrules)


def keep_correction(before: Case | None, written: Case) -> Case:
    """A person's change outlives the row that it corrected, until that row itself changes."""
    if not before or before.overrules != as_written(written):
        return written
    kept = ("expected", "critical", "struck", "changed_by", "overrules")
    return replace(written, retired=before.struck, **{name: getattr(before, name) for name in kept})


def follows_its_editors(case: Case) -> bool:
    """Whether a person made or changed it in Strop, so that no file holds its answer and feedback cannot change it."""
    return case.source == "import" and bool(case.changed_by) and not case.retired


def why_not_applied(case: Case | None, expected: Json, *, read: bool) -> str | None:
    """Why a correction has not changed its case, and never will. `read` is whether Strop has got to it yet."""
    if not case or expected is None:
        return None
    if case.struck:
        return f"Its case was retired by {case.changed_by or 'a person'}, so no cycle or trial uses the correction."
    if case.retired or (case.expected is not None and same(case.expected, expected)):
        return None
    if case.source in ("suite", "import"):
        origin = "is in the case file" if case.source == "suite" else "was imported"
        origin = f"was changed by {case.changed_by}" if case.changed_by else origin
        why = f"it {origin}, and feedback cannot overrule that"
    elif read and case.expected is not None:
        why = "other feedback says so"
    else:
        return None
    return f"Its case still expects {_answer(case)}, since {why}."


def why_not_listed(case: Case | None, actions: Actions) -> str | None:
    """The same for the actions that feedback lists."""
    if not case or not actions or case.actions == actions:
        return None
    if case.struck:
        return f"Its case was retired by {case.changed_by or 'a person'}, so no cycle or trial uses these actions."
    if case.retired or case.source not in ("suite", "import"):
        return None
    where = "the case file" if case.source == "suite" else "a file, and import that with `--as cases`"
    return f"Its case is the owner's, so feedback cannot change its actions. List them in {where}."


def _answer(case: Case) -> str:
    return "nothing" if case.expected is None else repr(clip(case.expected))


def _where_they_differ(*cases: Case) -> list[str]:
    """Each one's answer, from a few words before the first difference."""
    if any(case.expected is None for case in cases):
        return [_answer(case) for case in cases]
    texts = [as_text(case.expected) for case in cases]
    alike = next(
        (at for at, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), min(map(len, texts))
    )
    start = 0 if alike <= 60 else texts[0].rfind(" ", alike - 60, alike - 20) + 1 or alike - 30
    return [repr("…" * bool(start) + clip(text[start:], 200)) for text in texts]


def differences(old: Case, new: Case) -> list[str]:
    """For the audit log."""
    said = []
    if digest(old.expected) != digest(new.expected):
        said.append("now expects {}, not {}".format(*_where_they_differ(new, old)))
    if old.critical != new.critical:
        said.append("is now critical" if new.critical else "is no longer critical")
    if (old.retired, old.struck) != (new.retired, new.struck):
        said.append("is retired" if new.retired else "is restored")
    return said


@dataclass(frozen=True)
class Said:
    """An item of feedback on a run."""

    item: Feedback
    replaced: bool = False
    outcome: bool = False
    read: bool = False


@dataclass(frozen=True)
class Rating:
    good: bool
    expected: Json = None
    comment: str | None = None

    @classmethod
    def of(cls, item: Feedback) -> "Rating":
        return cls((item.score or 0) >= PASS_MARK, item.expected, item.comment)


def correction(said: Sequence[Said]) -> Said | None:
    """The latest item that gives the right answer. `said` is newest first."""
    return next((each for each in said if not each.replaced and each.item.expected is not None), None)


def right_answer(manifest: Manifest, output: Json, said: Sequence[Said]) -> Json:
    """The run's correction, or else its output. None if that was rated bad, and nobody has said what is right."""
    if found := correction(said):
        return found.item.expected
    standing = [each.item for each in said if not each.replaced]
    latest = next((item for item in standing if item.score is not None or item.critical), None)
    return None if latest and is_failure(manifest, latest) else output


def revised(manifest: Manifest, output: Json, typed: Rating, shown: Rating | None, current: Rating | None) -> Rating:
    """A person's new rating. Their form showed `shown`, and they may have given `current` in another tab since.

    A box that they left alone keeps what it holds now, except that a good rating takes an earlier correction back.
    """

    def fails(expected: Json) -> bool:
        return is_failure(manifest, Feedback.model_construct(score=1, expected=expected, output=output))

    shown, new = shown or Rating(typed.good), typed
    if current and current.good == typed.good and typed.comment == shown.comment:
        new = replace(new, comment=current.comment)
    untouched = digest(typed.expected) == digest(shown.expected)
    if current and untouched:
        new = replace(new, expected=current.expected)
    if new.expected is None or output is None or not (fails(new.expected) if new.good else same(new.expected, output)):
        return new
    if untouched:
        return replace(new, expected=None)
    if new.good:
        raise InputError(
            "Your answer differs from the run's, which makes it a correction. Nothing was stored. "
            "Press Bad answer to correct the run, or empty the box to rate it good."
        )
    raise InputError(
        "Your answer is the one that the run gave. Nothing was stored. "
        "Press Good answer if it is right. If it is not, change it or empty the box."
    )
