"""The difference between two snapshots, as changes by file and line."""

import difflib
from dataclasses import dataclass
from functools import cached_property

from strop.core.agent.snapshot import File, Files
from strop.core.values import digest


@dataclass(frozen=True)
class Hunk:
    line: int  # where it starts in the new file, from 1
    removed: list[str]
    added: list[str]


def lines_of(file: File | None) -> list[str]:
    lines = file.text.replace("\r\n", "\n").split("\n") if file else [""]
    return lines if lines[-1] else lines[:-1]


@dataclass(frozen=True)
class Change:
    path: str
    before: File | None
    after: File | None

    @property
    def binary(self) -> bool:
        return any(file.binary for file in (self.before, self.after) if file)

    @cached_property
    def hunks(self) -> list[Hunk]:
        old, new = lines_of(self.before), lines_of(self.after)
        return [
            Hunk(start + 1, old[old_start:old_end], new[start:end])
            for action, old_start, old_end, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes()
            if action != "equal"
        ]

    @property
    def lines(self) -> int:
        return sum(max(len(hunk.removed), len(hunk.added)) for hunk in self.hunks)

    def unified(self) -> str:
        old = f"a/{self.path}" if self.before else "/dev/null"
        new = f"b/{self.path}" if self.after else "/dev/null"
        if self.binary:
            return f"Binary files {old} and {new} differ\n"
        lines = difflib.unified_diff(lines_of(self.before), lines_of(self.after), old, new, lineterm="")
        return ("\n".join(lines) or f"{self.path}: only its mode or line ends differ") + "\n"


def changes(before: Files, after: Files) -> list[Change]:
    paths = sorted(before.keys() | after.keys())
    return [Change(path, before.get(path), after.get(path)) for path in paths if before.get(path) != after.get(path)]


def unified_diff(before: Files, after: Files) -> str:
    return "".join(change.unified() for change in changes(before, after))


def fingerprint(patch: list[Change]) -> str:
    """Names what a patch does, so that it is known again on another base version."""
    return digest(
        [
            (
                change.path,
                [([*filter(str.strip, h.removed)], [*filter(str.strip, h.added)]) for h in change.hunks],
            )
            for change in patch
        ]
    )
