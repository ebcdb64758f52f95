"""What is a subject's in one agent's records, and how a copy of it is blanked.

Texts are compared word by word, without case or punctuation. A quote is a phrase of LONG characters, a whole text
that is shorter, an e-mail address, or one word that looks like an identifier.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from strop.core.feedback.cases import Case
from strop.core.values import Json, filed_under
from strop.privacy.subject_matching import WAYS, Match, Way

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

# The fields that hold what users sent, wherever Strop has copied it.
SENT = frozenset(
    {"input", "output", "expected", "comment", "error", "steps", "tool_calls", "documents", "key"}
    | {"attempted_actions", "expected_actions", "forbidden_actions", "scorer_reason"}
)
# Strop reads these again, so they stay whatever a subject happens to have said.
_STRUCTURE = frozenset(
    {"workspace", "agent", "type", "state", "verdict", "severity", "kind", "kinds", "group", "proposer", "source"}
    | {"snapshot", "base", "parents", "before", "after", "told", "file", "path", "folder", "branch", "channel"}
    | {"at", "since", "action", "outcome", "traceparent", "out_of_reach"}
)
# The fields of workflows' messages that are sentences. No decision hangs on their words, so a replay is the same.
_PROSE = frozenset(
    {"reason", "reasons", "summary", "stop", "lesson", "concerns", "due", "progress", "trigger", "asks", "revert"}
    | {"last_outcome", "trouble", "undelivered", "problem", "notes"}
)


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


def with_expired(rebuilt: Case, case: Case, answers: Collection[str]) -> Case:
    """What other subjects' expired feedback still vouches for. `rebuilt` has only the feedback that is left."""
    if not answers or case.retired or case.source != "feedback":
        return rebuilt
    rebuilt = replace(rebuilt, retired=False, complaint=case.complaint, critical=case.critical)
    if rebuilt.expected is None and filed_under(case.expected) in answers:
        return replace(rebuilt, expected=case.expected, confirmed=case.confirmed)
    return rebuilt


@dataclass
class Theirs(Match):
    """Their own records, and what was made of those."""

    subject: str
    quotes: Quotes
    ways: Collection[Way] = WAYS
    cases: set[str] = field(default_factory=set)  # those that came from them alone
    shaped: set[str] = field(default_factory=set)  # cases that stay, though their feedback had a part in them

    def named(self, way: Way) -> list[str]:
        """Their name, if it is theirs in this way."""
        return [self.subject] if way in self.ways else []

    def owns(self, item: dict[str, Json]) -> bool:
        """Whether an item of feedback, as it was sent, is about them, by them, or a correction of such."""

        def among(name: str, ids: Collection[str]) -> bool:
            return item.get(name) is not None and str(item[name]) in ids

        return (
            among("author", self.named("author"))
            or among("conversation", self.conversations)
            or among("run", self.runs)
            or among("id", self.feedback)
            or among("replaces", self.feedback)
        )

    def blank(self, value: Json, *, sent: bool = False, of_their_case: bool = False) -> Json:
        """One of Strop's own records, with the same shape and nothing of theirs."""
        if isinstance(value, str):
            return self.quotes.blank(value)
        if isinstance(value, list):
            return [self.blank(item, sent=sent, of_their_case=of_their_case) for item in value]
        if not isinstance(value, dict):
            return value
        of_their_case |= str(value.get("case") or value.get("id")) in self.cases
        blanked = {}
        for name, held in value.items():
            if of_their_case and name in SENT and held is not None:
                blanked[name] = [] if name == "tool_calls" else FILLER
            elif not sent and (name in _STRUCTURE or name.endswith("_at")) and not isinstance(held, dict):
                blanked[name] = held
            else:
                blanked[name] = self.blank(held, sent=sent or name in SENT, of_their_case=of_their_case)
        return blanked

    def blank_message(self, value: Json, prose: bool = True) -> Json:
        """What a workflow sent or was sent."""
        if isinstance(value, dict):
            return {name: self.blank_message(held, name in _PROSE) for name, held in value.items()}
        if isinstance(value, list):
            return [self.blank_message(item, prose) for item in value]
        return self.quotes.blank(value) if prose and isinstance(value, str) else value

    def blank_signal(self, signal: bytes) -> bytes:
        """Of the same length, since the workflow batches signals by size. Other subjects' items keep their places."""
        try:
            value = json.loads(signal)
        except (ValueError, RecursionError):
            value = signal.decode(errors="replace")
        items = value if isinstance(value, list) else [value]
        gone = [self.owns(item) if isinstance(item, dict) else self.quotes.are_in(str(item)) for item in items]
        if not any(gone):
            return signal
        left = [None if theirs else item for item, theirs in zip(items, gone, strict=True)]
        text = json.dumps(left if isinstance(value, list) else None, ensure_ascii=False, separators=(",", ":"))
        filler = text.encode(errors="backslashreplace")
        return (filler if len(filler) <= len(signal) else b"").ljust(len(signal))
