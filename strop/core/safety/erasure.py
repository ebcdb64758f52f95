"""What is a subject's in one agent's records, and how a copy of it is blanked."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from strop.core.feedback.cases import Case
from strop.core.safety.mentions import FILLER, Quotes
from strop.core.safety.namesakes import WAYS, Match, Way
from strop.core.values import Json, digest

# The fields that hold what users sent, wherever Strop has copied it.
SENT = frozenset({"input", "output", "expected", "comment", "error", "steps", "tool_calls", "documents", "key"})
# Strop reads these again, so they stay whatever a subject happens to have said.
_STRUCTURE = frozenset(
    {"workspace", "agent", "type", "state", "verdict", "severity", "kind", "kinds", "group", "proposer", "source"}
    | {"snapshot", "base", "parents", "before", "after", "told", "file", "path", "folder", "branch", "channel"}
    | {"at", "since", "action", "outcome", "traceparent"}
)
# The fields of workflows' messages that are sentences. No decision hangs on their words, so a replay is the same.
_PROSE = frozenset(
    {"reason", "reasons", "summary", "stop", "lesson", "concerns", "due", "progress", "trigger", "asks", "revert"}
    | {"last_outcome", "trouble", "undelivered", "problem", "notes"}
)


def filed_under(value: Json) -> str:
    """How a name or an answer stands in the stub of an expired record."""
    return "" if value is None else digest("subject", value)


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
