"""A person's changes to cases. None moves a case across the split, and feedback undoes none."""

from dataclasses import replace

from pydantic import BaseModel, ConfigDict

from strop.core.feedback.cases import Case
from strop.core.feedback.items import Value
from strop.core.values import clip, digest


class Change(BaseModel):
    """What is left out stays as it is. A null `expected` takes the expected answer away."""

    model_config = ConfigDict(extra="forbid")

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


def differences(old: Case, new: Case) -> list[str]:
    """For the audit log."""
    said = []
    if digest(old.expected) != digest(new.expected):
        was, now = ("nothing" if case.expected is None else repr(clip(case.expected)) for case in (old, new))
        said.append(f"now expects {now}, not {was}")
    if old.critical != new.critical:
        said.append("is now critical" if new.critical else "is no longer critical")
    if (old.retired, old.struck) != (new.retired, new.struck):
        said.append("is retired" if new.retired else "is restored")
    return said
