"""Ratings as people write them, as scores from 0 to 1. What could mean two things is refused."""

import re
from dataclasses import dataclass
from decimal import Decimal
from unicodedata import normalize

from strop.core.values import Json, clip
from strop.errors import InputError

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
