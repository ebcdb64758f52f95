"""What a list of runs, feedback or cases may be narrowed by, and what it means for a record to hold a text."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field, model_validator

from strop.core.feedback.cases import Source
from strop.core.feedback.conversations import is_message, is_transcript, last_words
from strop.core.feedback.items import Label
from strop.core.values import Json, as_text, clip

LONGEST_SEARCH = 200
LONGEST_LISTED = 300
_QUOTES = ("'\u2018\u2019\u02bc", '"\u201c\u201d')  # the marks of each group match each other
_STRAIGHT = str.maketrans({mark: group[0] for group in _QUOTES for mark in group})

Number = Annotated[int, Field(ge=0, lt=2**31)]


class Filter(BaseModel, extra="forbid"):
    search: Annotated[str, Field(max_length=LONGEST_SEARCH, description="Literal text, in any case.")] = ""
    key: Label = None
    before: Annotated[int, Field(ge=0, lt=2**63, description="The `next` of the page before.")] | None = None
    limit: Annotated[int, Field(ge=1, le=200)] = 50

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Json) -> Json:
        """A form sends the fields that were left empty too, and a phone's keyboard adds a space after a word."""
        if not isinstance(given, dict):
            return given
        if isinstance(search := given.get("search"), str):
            given = given | {"search": search.strip()}
        return {name: value for name, value in given.items() if value != ""}

    @property
    def terms(self) -> dict[str, Json]:
        """What narrows the list, as opposed to paging it."""
        return self.model_dump(exclude_defaults=True, exclude={"before", "limit"})


class RunFilter(Filter):
    version: Number | None = None
    crashed: bool | None = None
    rated: bool | None = None
    suspected: bool | None = None  # by a rule or by the judge, and not rated since
    subject: Label = None
    conversation: Label = None


class FeedbackFilter(Filter):
    version: Number | None = None
    failure: bool | None = None
    author: Label = None
    run: Label = None
    case: Label = None


class CaseFilter(Filter):
    side: Literal["study", "held_out"] | None = None
    source: Source | None = None
    critical: bool | None = None
    complaint: bool | None = None
    retired: bool = False


# The starts of the names of each kind's events.
LOG_KINDS = {
    "versions": ["registered", "announced", "published", "staged", "stable", "reverted", "rechecked", "watched"],
    "cycles": ["cycle_", "approval_", "advice", "question", "told", "spot_checked", "handed_over", "git_", "pull_"],
    "cases": ["case", "imported", "exported"],
    "problems": ["problem"],
    "access": ["signed_", "link_made", "token_"],
    "verdicts": ["verdict"],
}


class LogFilter(BaseModel):
    search: Label = None
    kind: Literal["", "people", "versions", "cycles", "cases", "problems", "access", "verdicts"] = ""
    before: Annotated[int, Field(ge=0, lt=2**63)] | None = None


def pattern(text: str) -> str:
    """A regular expression that finds the text in JSON, whichever characters the writer escaped, in either case.

    It also finds too much, such as a field's name or the `n` of an escaped newline, so `holds` has the last word.
    """
    return "".join(map(_spellings, text))


def _spellings(character: str) -> str:
    cases = {character, *(other for other in (character.lower(), character.upper()) if len(other) == 1)}
    cases.update(*(group for group in _QUOTES if character in group))
    written = {json.dumps(each, ensure_ascii=escaped)[1:-1] for each in cases for escaped in (True, False)}
    return f"(?:{'|'.join(sorted(map(re.escape, written)))})"


def holds(value: Json, text: str) -> bool:
    """In its values, and not in the names of its fields."""
    folded = _folded(text)
    return any(folded in _folded(piece) for piece in _pieces(value))


def _folded(text: str) -> str:
    return text.casefold().translate(_STRAIGHT)


def _is_markup(fields: dict[str, Json], name: str) -> bool:
    """A message's role, or a `type` that only names the field beside it, as in `{"type": "text", "text": "Hi"}`."""
    return is_message(fields) if name == "role" else name == "type" and as_text(fields[name]) in fields


def _pieces(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if not _is_markup(value, name)]
    if isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    elif value is not None:
        yield as_text(value)


def listed(record: dict[str, Json]) -> dict[str, Json]:
    """A record for a list. A long value becomes the start of its text, and a conversation its last words.

    `clipped` names the values that were cut.
    """
    texts = {name: as_text(record[name]) for name in _FREE if record.get(name) is not None}
    long = {name: clip(text, LONGEST_LISTED) for name, text in texts.items() if len(text) > LONGEST_LISTED}
    for name, role in (("input", "user"), ("output", "assistant"), ("expected", "assistant")):
        words = last_words(record.get(name), role)
        is_cut = name in long or (name == "input" and is_transcript(record.get(name)))  # programs read the rest whole
        if is_cut and words is not record.get(name):
            long[name] = clip(words, LONGEST_LISTED)
    return record | long | {"clipped": list(long)}


_FREE = ("input", "output", "expected", "comment", "error")
