"""Which column of a file is which field, and ratings as people write them. What could mean two things is refused."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Literal
from unicodedata import normalize

from pydantic import BaseModel

from strop.core.feedback.items import Feedback, SuiteCase
from strop.core.validation import nearest
from strop.core.values import Json, clip
from strop.errors import InputError
from strop.importing.shapes import CHAT_COLUMNS

STAR_COLUMNS = ("stars", "starrating")
VOTE_COLUMNS = ("thumbs", "thumb", "vote", "helpful", "correct", "success", "passed", "pass")
UNSCALED_COLUMNS = ("rating", "grade")  # a 1 here is as often the worst mark as the best

_GOOD = "yes y true up thumbsup thumbup good pass passed correct helpful like liked positive 👍 ✅ ✓ ✔"
_BAD = "no n false down thumbsdown thumbdown bad fail failed incorrect wrong unhelpful nothelpful dislike disliked"
_WORDS = dict.fromkeys(_GOOD.split(), 1.0) | dict.fromkeys(f"{_BAD} negative 👎 ❌ ✗ ✘".split(), 0.0)
_DECORATION = re.compile("[\\s_:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # with emoji variants and skin tones
_NUMBER = r"[-+]?(?:[0-9]++(?:[.,][0-9]++)?|[.,][0-9]++)(?:e[-+]?[0-9]{1,3})?"
_RATING = re.compile(rf"({_NUMBER})\s*+(?:(%)|(?:/|out of|of)\s*+([0-9]++))?\s*+(stars?|[★⭐]\ufe0f?)?")
_DRAWN = re.compile("([★⭐]+)(☆*)")
_SCALE = re.compile(rf"({_NUMBER})\s*(?:\.\.|-|\u2013|:|to)\s*({_NUMBER})")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_ASK = "Give the worst and the best mark with --scale, such as --scale 1..5 or --scale 0..100."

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
# These fill only a field that no name above gives, so a file keeps the fields that 0.1.0 found. The first one wins.
_SURELY_RIGHT = ("referenceanswer", "correctanswer", "goldanswer", "groundtruths", "expectedresponse", "expectedresult")
_FURTHER = {
    "input": (
        "userinput",
        "userquery",
        "inputtext",
        "inputs",
        "instruction",
        "problem",
        "sentence",
        "premise",
        *CHAT_COLUMNS,
    ),
    "expected": (
        *_SURELY_RIGHT,
        *(
            "target",
            "targets",
            "finalanswer",
            "correctlabel",
            "answerkey",
            "gold",
            "answers",
            "reference",
            "references",
            "solution",
        ),
    ),
    "output": ("actualoutput", "actualanswer", "modeloutput", "generatedanswer"),
}
_WRITTEN_ANSWERS = ("completion", "output", "response")  # in a case that nobody rated, these are what is wanted
_OF_A_RUN = {"score", "retrievedcontexts", *_USUAL["score"]}
_PART_OF_INPUT = {
    "question": ("context", "passage"),
    "instruction": ("context",),
    "input": ("instruction",),
    "premise": ("hypothesis",),
}
_NO_MISSPELLING = ("toolscalled", "expectedtools")
_LABEL = re.compile(r"(?i:id|idx|index|no|uuid|.*[ _-]id)|.*Id")
_SPACING = re.compile(r"[\s_\-\u200b\ufeff]+|(?<![:*?])[:*?]++$")


@dataclass(frozen=True)
class Scale:
    worst: float
    best: float

    @classmethod
    def parse(cls, text: str) -> "Scale":
        ends = _SCALE.fullmatch(text.strip())
        if not ends or _decimal(ends[1]) == _decimal(ends[2]):
            raise InputError(f"--scale {text} is not a range. {_ASK}")
        return cls(float(_decimal(ends[1])), float(_decimal(ends[2])))

    def place(self, number: float) -> float:
        if not min(self.worst, self.best) <= number <= max(self.worst, self.best):
            raise InputError(f"the score {clip(number, 20)} is outside {self.worst:g}..{self.best:g}. {_ASK}")
        return abs(round((number - self.worst) / (self.best - self.worst), 12))


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "."))


class Scorer:
    """Reads the scores of one file, a row at a time."""

    def __init__(self, scale: Scale | None) -> None:
        self._scale = scale
        self._low_votes: set[float] = set()

    def read(self, value: Json, column: str) -> float | None:
        """`column` is the column's name, as `columns.plain` gives it."""
        if isinstance(value, bool):
            return self._verdict(float(value))
        if isinstance(value, int | float):
            return self._number(value, column)
        text = normalize("NFKC", value).strip().lower().replace("\u2212", "-") if isinstance(value, str) else "?"
        if not text:
            return None
        if rating := _RATING.fullmatch(text):
            return self._rating(rating, column)
        word = _DECORATION.sub("", text)
        if word in _WORDS:
            return self._verdict(_WORDS[word])
        if drawn := _DRAWN.fullmatch(word):
            return (self._scale or Scale(1, max(len(word), 2) if drawn[2] else 5)).place(len(drawn[1]))
        raise InputError(
            f"`score` should be a valid number, a thumb, yes or no, or stars, not {clip(value, 40)!r}. "
            "Leave the cell empty where there is no score."
        )

    def _verdict(self, score: float) -> float:
        """Where less is better, as for `toxic`, a yes is bad."""
        return 1 - score if self._scale == Scale(1, 0) else score

    def _rating(self, rating: re.Match[str], column: str) -> float:
        number, percent, out_of, stars = rating.groups()
        if self._scale and max(self._scale.worst, self._scale.best) >= 1_000 and _GROUPED.fullmatch(number):
            raise InputError(f"the comma in {number} may mark thousands or decimals. Write the score without it.")
        amount = _decimal(number)
        if percent:
            return self._verdict(Scale(0, 100).place(float(amount)))
        if out_of and int(out_of[:9]) > 1:
            top = int(out_of[:9])
            if self._scale and top in (self._scale.worst, self._scale.best):
                return self._scale.place(float(amount))
            return Scale(1 if stars or column in STAR_COLUMNS else 0, top).place(float(amount))
        return self._number(float(amount), "stars" if stars else column)

    def _number(self, number: float, column: str) -> float:
        if self._scale:
            return self._scale.place(number)
        if column in STAR_COLUMNS:
            return Scale(1, 5).place(number)
        if column in VOTE_COLUMNS and number in (0, -1):
            self._low_votes.add(number)
            if len(self._low_votes) == 1:
                return 0.0
            raise InputError("the votes hold both 0 and -1. If 0 lies between down and up, give --scale=-1..1.")
        if column in UNSCALED_COLUMNS or not 0 <= number <= 1:
            raise InputError(f"the scale of the {column} {clip(number, 20)} is not known. {_ASK}")
        return float(number)


@lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """`Expected Output`, `expected_output` and `expectedOutput` are one name."""
    return _SPACING.sub("", column).casefold()


def parse_map(pairs: Sequence[str], kind: Kind) -> dict[str, str]:
    """The field of each column in `FIELD=COLUMN`. The other order is taken too, where only it can be meant."""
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
        if plain(column) in map(plain, mapping) or (plain(field) != "input" and plain(field) in mapping.values()):
            raise InputError(f"--map {pair}: that field or column is mapped already. Keep one.")
        mapping[column] = plain(field)
    return mapping


@dataclass(frozen=True)
class Layout:
    columns: dict[str, str]  # by field
    others: tuple[str, ...]  # a case keeps them for its scorer, and feedback leaves them out
    inputs: tuple[str, ...] = ()  # if the input is an object of several columns


class Recogniser:
    """`first_release` reads columns as 0.1.0 did, to tell what it stored from a file."""

    def __init__(
        self, kind: Kind, mapping: Mapping[str, str], ignored: Collection[str], *, first_release: bool = False
    ) -> None:
        self._kind, self._first_release = kind, first_release
        later = ("expected_actions", "forbidden_actions", "rater_kind", "picked_as") if first_release else ()
        self._fields = [name for name in MODELS[kind].model_fields if name not in later]
        self._mapped = {plain(column): field for column, field in mapping.items()}
        self._ignored = set(map(plain, ignored))

    def field_of(self, column: str) -> str | None:
        name = plain(column)
        field = self._mapped.get(name) or _FIELD_OF.get(name) or self._own(name)
        return field if field in self._fields else None

    def may_be(self, column: str) -> str | None:
        """The same, with the names that count only where a field has no other."""
        further = (field for field, names in _FURTHER.items() if plain(column) in names and field in self._fields)
        return self.field_of(column) or next(further, None)

    def wants(self, column: str) -> bool:
        return plain(column) not in self._ignored

    def _own(self, name: str) -> str | None:
        return next((field for field in self._fields if plain(field) == name), None)

    def layout(self, names: Sequence[str]) -> Layout:
        names = [name for name in names if plain(name) not in self._ignored]
        claims: dict[str, list[str]] = {}
        for name in names:
            if field := self.field_of(name):
                claims.setdefault(field, []).append(name)
        if not self._first_release:
            self._claim_further(names, claims)
        self._move_a_rated_answer(claims)
        inputs = self._inputs(names, claims.get("input", []))
        if inputs:
            claims["input"] = [inputs[0]]
        columns = {field: self._strongest(field, rivals) for field, rivals in claims.items()}
        others = tuple(name for name in names if name not in columns.values() and name not in inputs)
        self._check(columns, others)
        return Layout(columns, others, inputs)

    def _claim_further(self, names: Sequence[str], claims: dict[str, list[str]]) -> None:
        free = {plain(name): name for name in names if not self.field_of(name)}
        for field, usual in _FURTHER.items():
            if field == "expected" and list(map(plain, claims.get(field, ()))) == ["answer"]:
                usual = _SURELY_RIGHT
                if "answer" in self._mapped or "output" in claims or free.keys() & _FURTHER["output"]:
                    continue
            elif field in claims or field not in self._fields:
                continue
            elif field == "expected" and self._kind == "cases" and not free.keys() & _OF_A_RUN:
                usual += _WRITTEN_ANSWERS
            if found := next((free[name] for name in usual if name in free), None):
                claims.setdefault(field, []).append(found)

    def _inputs(self, names: Sequence[str], rivals: Sequence[str]) -> tuple[str, ...]:
        if mapped := tuple(name for name in rivals if plain(name) in self._mapped):
            return mapped if len(mapped) > 1 else ()
        if self._first_release or self._kind != "cases" or len(rivals) != 1 or {"input", "expected"} <= set(names):
            return ()
        parts = _PART_OF_INPUT.get(plain(rivals[0]), ())
        beside = [name for name in names if plain(name) in parts and not self.field_of(name)]
        return (rivals[0], *beside) if beside else ()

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
            close = (
                difflib.get_close_matches(plain(name), absent, cutoff=0.8) if plain(name) not in _NO_MISSPELLING else []
            )
            if close or (about_nothing and (name == others[-1] or not _LABEL.fullmatch(name))):
                shown = clip(name, 40)
                pairs = f"{close[0] if close else 'input'}={shown}"
                last = [other for other in others if other != name and not _LABEL.fullmatch(other)][-1:]
                if last and not close and self._kind == "cases" and "expected" in absent:
                    pairs += f",expected={clip(last[0], 40)}"
                raise InputError(
                    f"`{shown}` is not a known column. {nearest(name, self._fields)} "
                    f"Name its field, as in --map '{pairs}', or leave it out with --ignore '{shown}'."
                )
