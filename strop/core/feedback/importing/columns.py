"""Which column of a file, or key of a row, is which field."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel

from strop.core.feedback.importing.scores import STAR_COLUMNS, UNSCALED_COLUMNS, VOTE_COLUMNS
from strop.core.feedback.items import Feedback, SuiteCase
from strop.core.validation import nearest
from strop.core.values import clip
from strop.errors import InputError

Kind = Literal["feedback", "cases"]

MODELS: dict[Kind, type[BaseModel]] = {"feedback": Feedback, "cases": SuiteCase}
_USUAL = {
    "input": ("text", "question", "prompt", "query"),
    "expected": ("label", "answer", "ideal", "expectedoutput", "expectedanswer", "groundtruth", "correction"),
    "output": ("response", "completion", "prediction", "actual"),
    "score": (*STAR_COLUMNS, *VOTE_COLUMNS, *UNSCALED_COLUMNS),
    "comment": ("comments", "note", "notes"),
    "run": ("runid", "traceid"),
    "conversation": ("conversationid",),
}
_FIELD_OF = {name: field for field, names in _USUAL.items() for name in names}
_SPACING = re.compile(r"[\s_\-\u200b\ufeff]+|(?<![:*?])[:*?]++$")


@lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """`Expected Output`, `expected_output` and `expectedOutput` are one name."""
    return _SPACING.sub("", column).casefold()


def parse_map(pairs: Sequence[str], kind: Kind) -> dict[str, str]:
    """Each `FIELD=COLUMN`, by field. The other order is taken too, where only it can be meant."""
    fields = MODELS[kind].model_fields
    mapping: dict[str, str] = {}
    for pair in (part for each in pairs for part in re.split(r",(?=[^,=]+=)", each)):
        field, _, column = (part.strip() for part in pair.partition("="))
        if not field or not column:
            raise InputError(f"--map {pair} should be FIELD=COLUMN, such as --map input=Ticket.")
        if plain(field) not in fields and plain(column) in fields:
            field, column = column, field
        if plain(field) not in fields:
            raise InputError(f"--map {pair}: `{field}` is not a field. {nearest(field, fields)}")
        if plain(field) in mapping or plain(column) in map(plain, mapping.values()):
            raise InputError(f"--map {pair}: that field or column is mapped already. Keep one.")
        mapping[plain(field)] = column
    return mapping


@dataclass(frozen=True)
class Layout:
    columns: dict[str, str]  # by field
    others: tuple[str, ...]  # a case keeps them for its scorer, and feedback leaves them out


class Recogniser:
    def __init__(self, kind: Kind, mapping: Mapping[str, str], ignored: Collection[str]) -> None:
        self._fields = list(MODELS[kind].model_fields)
        self._mapped = {plain(column): field for field, column in mapping.items()}
        self._ignored = set(map(plain, ignored))

    def field_of(self, column: str) -> str | None:
        name = plain(column)
        field = self._mapped.get(name) or _FIELD_OF.get(name) or self._own(name)
        return field if field in self._fields else None

    def _own(self, name: str) -> str | None:
        return next((field for field in self._fields if plain(field) == name), None)

    def layout(self, names: Sequence[str]) -> Layout:
        names = [name for name in names if plain(name) not in self._ignored]
        claims: dict[str, list[str]] = {}
        for name in names:
            if field := self.field_of(name):
                claims.setdefault(field, []).append(name)
        self._move_a_rated_answer(claims)
        columns = {field: self._strongest(field, rivals) for field, rivals in claims.items()}
        others = tuple(name for name in names if name not in columns.values())
        self._check(columns, others)
        return Layout(columns, others)

    def _move_a_rated_answer(self, claims: dict[str, list[str]]) -> None:
        """An `answer` beside a rating or the right answer is the agent's own. As `expected` it would teach errors."""
        rivals = claims.get("expected", [])
        answer = next((name for name in rivals if plain(name) == "answer" and "answer" not in self._mapped), None)
        if answer and "output" not in claims and ("score" in claims or len(rivals) > 1):
            rivals.remove(answer)
            if "output" in self._fields:
                claims["output"] = [answer]
            if not rivals:
                del claims["expected"]

    def _strongest(self, field: str, rivals: list[str]) -> str:
        best = (
            [name for name in rivals if plain(name) in self._mapped]
            or [name for name in rivals if name == field]
            or [name for name in rivals if plain(name) == plain(field)]
            or rivals
        )
        if len(best) > 1:
            raise InputError(
                f"both `{best[0]}` and `{best[1]}` may be the {field}. Choose one, as in --map '{field}={best[0]}'."
            )
        return best[0]

    def _check(self, columns: dict[str, str], others: Sequence[str]) -> None:
        absent = [field for field in self._fields if field not in columns]
        about_nothing = not columns.keys() & {"input", "run", "replaces"}
        for name in others:
            if about_nothing or difflib.get_close_matches(plain(name), absent, cutoff=0.8):
                shown = clip(name, 40)
                raise InputError(
                    f"`{shown}` is not a known column. {nearest(name, self._fields)} "
                    f"Name its field with --map 'FIELD={shown}', or leave it out with --ignore '{shown}'."
                )
