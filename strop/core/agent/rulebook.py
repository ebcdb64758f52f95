"""Reading a rules file: `## slot` headings, each over a list of `- rule` lines.

The SDK fills prompts with this and the guards check patches with it, so they agree on what a rule is.
It uses the standard library only.
"""

import re
from dataclasses import dataclass, field

_HEADING = re.compile(r"##[ \t]+(\S.*)")
_BULLET = re.compile(r"[-*+][ \t]+(?=\S)")
PIN = re.compile(r"<!--\s*pinned\s*-->", re.IGNORECASE)
_COMMENT = re.compile(r"<!--.*?-->|(<!--.*)")  # one that is never closed stays, and is not searched again


@dataclass
class Rule:
    start: int  # its lines are lines[start:end]
    end: int
    source: str  # without the bullet

    @property
    def text(self) -> str:
        return " ".join(_COMMENT.sub(r"\1", self.source).split())

    @property
    def pinned(self) -> bool:
        return bool(PIN.search(self.source))


@dataclass
class Slot:
    name: str  # empty for rules that stand under no heading
    end: int = 0  # just past its last line that is not blank
    rules: list[Rule] = field(default_factory=list)


@dataclass
class Rulebook:
    lines: list[str]  # with their line ends
    slots: dict[str, Slot]  # by `slot_key`
    notes: list[str]  # every other line that is not blank


def slot_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def read(text: str) -> Rulebook:
    """Any text can be read. What is neither a heading nor a rule is a note of the owner's."""
    slot = Slot("")
    book = Rulebook(re.findall(r"[^\n]*\n|[^\n]+", text), {"": slot}, [])
    closer = ""  # what ends the code fence or comment that this line is in
    for number, whole in enumerate(book.lines):
        line = whole.removeprefix("\ufeff").rstrip()
        if not line:
            continue
        if closer:
            closer = "" if closer in line else closer
            book.notes.append(line)
        elif heading := _HEADING.fullmatch(line):
            name = _COMMENT.sub(r"\1", heading[1]).strip()
            slot = book.slots.setdefault(slot_key(name), Slot(name))
        elif bullet := _BULLET.match(line):
            slot.rules.append(Rule(number, number + 1, line[bullet.end() :]))
        elif line[0] in " \t" and slot.rules and slot.rules[-1].end == number:
            slot.rules[-1].end += 1
            slot.rules[-1].source += line
        else:
            closer = line[:3] if line.startswith(("```", "~~~")) else "-->" * ("<!--" in _COMMENT.sub(r"\1", line))
            book.notes.append(line)
        slot.end = number + 1
    if len(book.slots) > 1 and not book.slots[""].rules:
        del book.slots[""]
    return book
