"""Finding where some texts are quoted, though a copy may be clipped, escaped or set in other words.

Texts are compared word by word, without case or punctuation. A quote is a phrase of LONG characters, a whole text
that is shorter, an e-mail address, or one word that looks like an identifier.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from strop.core.values import Json

FILLER = "[forgotten]"
LONG = 20
SHORTEST_TEXT = 6
SHORTEST_NAME = 3

_UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"  # scripts in which each character counts as a word
_ESCAPED_UNSPACED = r"\\u(?:0e[0-7]|[3-9][0-9a-f]{2})[0-9a-f]"
_WORD = re.compile(rf"\\[nrt]|([{_UNSPACED}]|{_ESCAPED_UNSPACED}|(?:\\u0[0-9a-f]{{3}}|[^\W_{_UNSPACED}])+)")
_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")
_IDENTIFIER = re.compile(r"(?=.*\d).{6,}|.{12,}")
_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w.-]{1,255}")


def texts_in(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)


def _split(text: str) -> tuple[list[str], list[tuple[int, int]]]:
    found = [match for match in _WORD.finditer(text) if match[1]]
    words = [_ESCAPE.sub(lambda code: chr(int(code[1], 16)), match[1]).casefold() for match in found]
    return words, [match.span() for match in found]


def _phrases(words: Sequence[str], start: int) -> Iterator[str]:
    """Of one word, of two, and so on until one is long."""
    phrase = ""
    for word in words[start : start + LONG]:
        phrase = f"{phrase} {word}" if phrase else word
        yield phrase[:LONG]
        if len(phrase) >= LONG:
            return


class Quotes:
    def __init__(self, name: str, own: Iterable[str] = (), others: Iterable[str] = ()) -> None:
        self._name, self._name_words = name, _split(name)[0] if len(name) >= SHORTEST_NAME else []
        # Hashes, which take less memory than the texts.
        self._marks: set[int] = set()
        self._openings: set[int] = set()
        self._neighbours: set[int] = set()
        self.learn(own)
        self.discount(others)

    def learn(self, own: Iterable[str]) -> None:
        for text in set(own):
            for part in (text, *_ADDRESS.findall(text)):
                self._learn(_split(part)[0])

    def discount(self, others: Iterable[str]) -> None:
        """What others also say is nobody's own: a label, a greeting, the agent's set phrases. Do this last."""
        for text in set(others) if self._marks else ():
            words = _split(text)[0]
            starts = (start for start, word in enumerate(words) if hash(word[:LONG]) in self._openings)
            self._marks.difference_update(hash(phrase) for start in starts for phrase in _phrases(words, start))

    def _learn(self, words: Sequence[str]) -> None:
        self._neighbours.update(map(hash, pairwise(words)))
        for start, word in enumerate(words):
            *_, longest = _phrases(words, start)
            marks = [longest] if len(longest) >= (LONG if start else SHORTEST_TEXT) else []
            if marks := marks + ([word[:LONG]] if _IDENTIFIER.fullmatch(word) else []):
                self._marks.update(map(hash, marks))
                self._openings.add(hash(word[:LONG]))

    def blank(self, text: str) -> str:
        """The text with FILLER for each quote. Doing it again changes nothing."""
        if text == self._name:
            return FILLER
        return FILLER.join(map(self._blank, text.split(FILLER)))

    def are_in(self, text: str) -> bool:
        return self.blank(text) != text

    def _blank(self, text: str) -> str:
        words, places = _split(text)
        quoted = self._quoted(words)
        parts, done = [], 0
        for index in sorted(quoted):
            if index - 1 not in quoted:
                parts += [text[done : places[index][0]], FILLER]
            done = places[index][1]
        return "".join([*parts, text[done:]])

    def _quoted(self, words: list[str]) -> set[int]:
        quoted: set[int] = set()
        named = len(self._name_words)
        for start, word in enumerate(words):
            if named and words[start : start + named] == self._name_words:
                quoted.update(range(start, start + named))
            if hash(word[:LONG]) in self._openings:
                for count, phrase in enumerate(_phrases(words, start), 1):
                    if hash(phrase) in self._marks:
                        quoted.update(range(start, start + count))
        # A quote takes in the words around it for as long as they stood there in the original.
        joined = [index for index, pair in enumerate(pairwise(words)) if quoted and hash(pair) in self._neighbours]
        for index in joined:
            if index in quoted:
                quoted.add(index + 1)
        for index in reversed(joined):
            if index + 1 in quoted:
                quoted.add(index)
        return quoted
