"""What the analyst, the judge and the mechanic are shown: a masked sample that fits in a context window."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from strop.core.agent.manifest import MANIFEST, Manifest
from strop.core.agent.prompts_in_code import separated
from strop.core.agent.snapshot import Change, Files
from strop.core.diagnose.diagnosis import Cause, Diagnosis, Failure, trait
from strop.core.guard.guards import kind_of_change
from strop.core.images import Attachments
from strop.core.safety.masking import mask, mask_secrets
from strop.core.trial.used_cases import is_record
from strop.core.values import Json, as_text, canonical, counted

# In characters, at about four to a token.
SOURCE_ROOM = 240_000
FAILURE_ROOM = 120_000
LONGEST_FIELD = 3_000
LONGEST_DATA = 2_000
MOST_FAILURES = 60
MOST_LESSONS = 25
MOST_NAMES = 200
SHORT_ID = 8
FEW_SUCCESSES = 4
LONGEST_DIFF = 1_200

_DATA = (".jsonl", ".ndjson", ".csv", ".tsv", ".log")


@dataclass(frozen=True)
class DroppedPatch:
    """A patch that this cycle's search did not keep, and study cases that passed without it."""

    diff: str
    outcome: str
    broke: Sequence[Failure]


def shown(value: Json, authors: Collection[str] = (), longest: int = LONGEST_FIELD) -> Json:
    """Masked, and then cut in the middle if it is long, so that no cut hides a secret from the mask."""
    return cut(mask(Attachments().take(value), authors), longest)


def cut(value: Json, longest: int) -> Json:
    text = as_text(value)
    return value if len(text) <= longest else f"{text[: longest // 2]} [cut] {text[-longest // 2 :]}"


def row(failure: Failure) -> dict[str, Json]:
    fields = failure.model_dump(exclude={"id", "authors", "trusted"}, exclude_none=True)
    masked = {name: shown(value, failure.authors) for name, value in fields.items()}
    return {"id": failure.id[:SHORT_ID], **masked, **({"trusted": True} if failure.trusted else {})}


def sample(failures: Sequence[Failure], most: int = MOST_FAILURES) -> list[Failure]:
    """The newest of each sort in turn, so that a flood of one sort hides no other."""
    sorts: dict[str, list[Failure]] = defaultdict(list)
    for failure in reversed(failures):
        sorts[trait(failure)].append(failure)
    chosen: list[Failure] = []
    room = FAILURE_ROOM
    for failure in filter(None, chain(*zip_longest(*sorted(sorts.values(), key=len, reverse=True)))):
        room -= len(canonical(row(failure)))
        if len(chosen) == most or room < 0:
            break
        chosen.append(failure)
    return chosen


def kinds_by_file(manifest: Manifest, files: Files) -> dict[str, str]:
    """Every file that a model may see. The scorer is not one: a patch must not be written to please it."""
    hidden = {MANIFEST, manifest.cases, manifest.scorer_file} - {manifest.entry_file}
    return {
        path: kind_of_change(manifest, Change(path, file, file)) or "frozen"
        for path, file in sorted(separated(manifest, files).items())
        if path not in hidden and not file.binary and not is_record(path)
    }


def source(manifest: Manifest, files: Files, clues: str) -> tuple[list[dict[str, str]], list[str]]:
    """The files to show, and those left out or cut. `clues` is text that may name the ones that matter."""
    files = separated(manifest, files)
    kinds = kinds_by_file(manifest, files)
    words = set(re.findall(r"\w{5,}", clues.lower()))

    def worth(path: str) -> tuple[bool, bool, bool, float]:
        starts = path == manifest.entry_file or path in (manifest.command or ())
        own = set(re.findall(r"\w{5,}", files[path].content[:SOURCE_ROOM].decode(errors="ignore").lower()))
        return path in clues, starts, kinds[path] != "frozen", len(words & own) / (len(own) + 20)

    listed, missing, room = [], [], SOURCE_ROOM
    for path in sorted(kinds, key=worth, reverse=True):
        text = files[path].text.replace("\r\n", "\n")
        # Rows of data may be users' words, so they are masked as feedback is, and a taste of them is enough.
        is_data = kinds[path] == "examples" or (kinds[path] == "frozen" and path.lower().endswith(_DATA))
        longest = LONGEST_DATA if is_data else SOURCE_ROOM // 2
        if min(len(text), longest) > room:
            missing.append(path)
            continue
        kept = text if len(text) <= longest else text[:longest].rpartition("\n")[0] + "\n[cut]"
        if kept != text and not is_data:
            missing.append(path)
        room -= len(kept)
        listed.append({"path": path, "kind": kinds[path], "text": (mask if is_data else mask_secrets)(kept)})
    return sorted(listed, key=lambda file: file["path"]), missing


def _common(manifest: Manifest, diagnosis: Diagnosis, lessons: Sequence[str]) -> dict[str, Json]:
    return {
        "purpose": manifest.purpose,
        "rubric": manifest.rubric,
        "lessons": [shown(lesson) for lesson in lessons[-MOST_LESSONS:]],
        "successes": [row(success) for success in diagnosis.successes],
    }


def changed_lines(patch: Sequence[Change], longest: int = LONGEST_DIFF) -> str:
    lines = [
        f"{sign}{line.strip()}"
        for change in patch
        for hunk in change.hunks
        for sign, side in (("-", hunk.removed), ("+", hunk.added))
        for line in side
    ]
    return str(shown("\n".join(lines), longest=longest))


def for_a_model(task: dict[str, Json], *, cites: bool) -> dict[str, Json]:
    """The task without what only an owner's command has a use for. `cites` says whether the reply names failures."""
    facts = (
        any(file["kind"] == "knowledge" for file in task["source"])
        or "knowledge" in task.get("may_change", {}).values()
    )
    unused = set() if facts else {"trusted"} if cites else {"trusted", "id"}
    step = 1 if cites else len(task["successes"]) // FEW_SUCCESSES or 1
    return task | {
        "cause": None,
        "successes": [_without(each, {"id"}) for each in task["successes"][::step]],
        "failures": [_without(each, unused) for each in task["failures"]],
    }


def _without(fields: dict[str, Json], names: Collection[str]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if name not in names}


def _cause(cause: Cause, failures: Sequence[Failure]) -> dict[str, Json]:
    """One that was found by rule quotes answers, corrections and errors."""
    summary = shown(cause.summary, {author for failure in failures for author in failure.authors})
    return cause.model_dump(exclude={"problem"}, exclude_none=True) | {
        "summary": summary,
        "cases": [name[:SHORT_ID] for name in cause.cases],
    }


def for_analysis(
    manifest: Manifest, files: Files, diagnosis: Diagnosis, lessons: Sequence[str]
) -> tuple[dict[str, Json], list[str]]:
    """The task, and notes for the report on what did not fit in it."""
    rows = [row(failure) for failure in sample(diagnosis.failures)]
    listed, missing = source(manifest, files, canonical(rows))
    notes = []
    if len(rows) < diagnosis.failure_count:
        notes.append(f"The analysis read a sample of {len(rows):,} of {diagnosis.failure_count:,} failures.")
    if missing:
        notes.append(f"The source is larger than a model's context: {counted(len(missing), 'file')} left out or cut.")
    task = {"source": listed, "files_not_shown_whole": missing[:MOST_NAMES], **_common(manifest, diagnosis, lessons)}
    return task | {"fitness": diagnosis.fitness.model_dump(exclude_defaults=True), "failures": rows}, notes


def for_judge(manifest: Manifest, files: Files, diagnosis: Diagnosis, lessons: Sequence[str]) -> dict[str, Json]:
    kinds = sorted(kinds_by_file(manifest, files).items(), key=lambda item: item[1] == "frozen")
    return {
        **_common(manifest, diagnosis, lessons),
        "fitness": diagnosis.fitness.model_dump(exclude_none=True),
        "files": dict(kinds[:MOST_NAMES]),
        "failures": [row(failure) for failure in sample(diagnosis.failures)],
        "causes": [
            {"number": number, **_cause(cause, diagnosis.failures)} for number, cause in enumerate(diagnosis.causes, 1)
        ],
        "unexplained": diagnosis.unexplained or None,
    }


def for_mechanic(
    manifest: Manifest,
    files: Files,
    diagnosis: Diagnosis,
    lessons: Sequence[str],
    cause: Cause,
    failures: Sequence[Failure],
    causes: Sequence[Cause] = (),
    dropped: Sequence[DroppedPatch] = (),
) -> dict[str, Json]:
    """`cause` is the main one, for an owner's command. A model reads `causes`, those that no patch has dealt with."""
    rows = [row(failure) for failure in sample(failures)]
    listed, missing = source(manifest, files, f"{cause.where} {cause.summary} {canonical(rows)}")
    bounds = manifest.model_dump(include={"parameters"}, exclude_none=True)["parameters"]
    return {
        "source": listed,
        "files_not_shown_whole": missing[:MOST_NAMES],
        **_common(manifest, diagnosis, lessons),
        "may_change": manifest.may_change,
        "bounds": bounds,
        "required_tools": manifest.tools.required,
        "model_tasks": list(manifest.models.tasks)
        if manifest.models and "graph" in manifest.may_change.values()
        else [],
        "cause": _without(_cause(cause, failures), {"cases"}),
        "causes": [_without(_cause(each, failures), {"cases", "severity", "evidence"}) for each in causes],
        "dropped_patches": [
            {
                "diff": each.diff,
                "outcome": each.outcome,
                "broke": [_without(row(f), {"id", "trusted"}) for f in each.broke],
            }
            for each in dropped
        ],
        "failures": rows,
    }
