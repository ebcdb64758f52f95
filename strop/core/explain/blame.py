"""Following the lines of a file back through the versions that led to it."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from strop.core.values import clip, first_of
from strop.errors import InputError, NotFoundError

MOST_LISTED = 20


def locate(place: str, paths: Collection[str], owner: str) -> tuple[str, int | None]:
    """The file and line in FILE or FILE:LINE. A name may itself hold a colon, so the whole is tried first."""
    while place.startswith("./"):
        place = place[2:].lstrip("/")
    if place in paths:
        return place, None
    path, colon, line = place.rpartition(":")
    is_number = bool(colon) and line.isascii() and line.isdigit() and len(line) < 10
    if colon and path in paths:
        if not (is_number and int(line)):
            raise InputError(f"{clip(line)!r} is not a line's number. Write {path}:1 for the first line.")
        return path, int(line)
    missing = path if is_number else place
    raise NotFoundError(f"{owner} has no file {clip(missing, 200)!r}. {_hint(missing, sorted(paths))}")


def _hint(missing: str, paths: Sequence[str]) -> str:
    inside = [path for path in paths if path.startswith(missing.rstrip("/") + "/")]
    namesakes = [path for path in paths if path.rpartition("/")[2].lower() == missing.rpartition("/")[2].lower()]
    if not inside and (close := difflib.get_close_matches(missing, namesakes or paths, 1, 0 if namesakes else 0.6)):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {first_of(inside or paths, MOST_LISTED)}."


def kept_lines(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each line of `new` that `old` had, where it stood there. Both count from 0. A line that moved is kept."""
    head, tail, most = 0, 0, min(len(old), len(new))
    while head < most and old[head] == new[head]:
        head += 1
    while tail < most - head and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    kept = {place: place for place in range(head)}
    kept |= {len(new) - back: len(old) - back for back in range(1, tail + 1)}
    before, after = range(head, len(old) - tail), range(head, len(new) - tail)
    # A line that stands once on each side is the same line, wherever it went. The rest go by their order.
    there, here = Counter(old[place] for place in before), Counter(new[place] for place in after)
    lone = {old[place]: place for place in before if there[old[place]] == 1 == here[old[place]] and old[place].strip()}
    if any(text in there and text not in lone for text in here):
        matcher = difflib.SequenceMatcher(None, old[head : before.stop], new[head : after.stop])
        for old_start, start, size in matcher.get_matching_blocks():
            kept |= {head + start + step: head + old_start + step for step in range(size)}
    return kept | {place: lone[new[place]] for place in after if new[place] in lone}


class Blame:
    """Give it a version's lines, and then those of each earlier version in turn, until it is `done`."""

    def __init__(self, version: int, lines: Sequence[str], wanted: Iterable[int]) -> None:
        self.found: dict[int, tuple[int, int]] = {}  # by line: the version that brought it, and its place there
        self._version, self._lines = version, lines
        self._open = {place: place for place in wanted}

    @property
    def done(self) -> bool:
        return not self._open

    def back(self, version: int, lines: Sequence[str]) -> None:
        """A version without the file has no lines, and so has what came before the first."""
        if lines is not self._lines:
            kept = kept_lines(lines, self._lines)
            self.found |= {line: (self._version, place) for line, place in self._open.items() if place not in kept}
            self._open = {line: kept[place] for line, place in self._open.items() if place in kept}
        self._version, self._lines = version, lines

    def stretches(self) -> list[tuple[int, list[int]]]:
        """Each run of lines that one version brought."""
        return [(version, [*run]) for version, run in groupby(sorted(self.found), lambda line: self.found[line][0])]
