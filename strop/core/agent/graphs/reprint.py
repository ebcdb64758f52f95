"""Writing a changed value back into its JSON text, so that only what changed shows in a diff."""

import json
import re
from dataclasses import dataclass

from strop.core.values import Json

_WIDTH = 100
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class _Member:
    lead: str  # the white space before it
    label: str  # in an object, its key and colon as they were written
    text: str


def reprint(text: str, value: Json) -> str:
    """`text` must be valid JSON. Whatever is the same in `value` keeps its layout."""
    body = text.strip()
    start = text.index(body)
    indent = re.search(r"\n([ \t]+)", body)
    printer = _Printer(indent[1] if indent else "  ", "\r\n" if "\r\n" in text else "\n")
    return text[:start] + printer.merge(body, value, "") + text[start + len(body) :]


@dataclass(frozen=True)
class _Printer:
    unit: str
    newline: str

    def merge(self, text: str, new: Json, margin: str) -> str:
        old = json.loads(text)
        if _flat(old) == _flat(new):
            return text
        if not (isinstance(old, dict | list) and type(old) is type(new) and old and new):
            return self.fresh(new, margin)
        members = _members(text)
        inner = members[-1].lead.rpartition("\n")[2] if "\n" in members[-1].lead else margin
        if isinstance(new, dict):
            known = dict(zip(old, members, strict=True))
            parts = [
                known[key].label + self.merge(known[key].text, item, inner)
                if key in known
                else f"{_flat(key)}: {self.fresh(item, inner)}"
                for key, item in new.items()
            ]
        else:
            written = {_flat(item): member.text for item, member in zip(old, members, strict=True)}
            parts = [written.get(_flat(item)) or self.fresh(item, inner) for item in new]
        leads = [member.lead for member in members] + [members[-1].lead or " "] * len(parts)
        tail = text[len(text[:-1].rstrip()) :]
        return text[0] + ",".join(lead + part for lead, part in zip(leads, parts, strict=False)) + tail

    def fresh(self, value: Json, margin: str) -> str:
        if not isinstance(value, dict | list) or not value or len(margin + _flat(value)) <= _WIDTH:
            return _flat(value)
        inner = margin + self.unit
        if isinstance(value, dict):
            ends, parts = "{}", [f"{_flat(key)}: {self.fresh(item, inner)}" for key, item in value.items()]
        else:
            ends, parts = "[]", [self.fresh(item, inner) for item in value]
        return ends[0] + ",".join(self.newline + inner + part for part in parts) + self.newline + margin + ends[1]


def _flat(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _members(text: str) -> list[_Member]:
    """The parts of an object or array that is not empty."""

    def skip(at: int) -> int:
        space = _SPACE.match(text, at)
        return space.end() if space else at

    members = []
    at = 0
    while text[at] not in "]}":
        start = value = skip(at + 1)
        if text[0] == "{":
            value = skip(skip(_DECODER.raw_decode(text, start)[1]) + 1)
        end = _DECODER.raw_decode(text, value)[1]
        members.append(_Member(text[at + 1 : start], text[start:value], text[value:end]))
        at = skip(end)
    return members
