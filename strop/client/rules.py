"""Filling a frozen core prompt with its rules. Standard library only."""

import re

from strop.core.agent.rulebook import Slot, read, slot_key

_MARKER = re.compile(r"\{\{\s*rules\s*(?::([^{}\n]*))?\}\}")


def fill(prompt: str, rules: str) -> str:
    """Put each slot's rules at its `{{rules:slot}}`. Slots with no marker go to `{{rules}}`, or else to the end."""
    slots = read(rules).slots
    markers = [slot_key(name) for name in _MARKER.findall(prompt)]
    rest = "\n\n".join(
        f"## {slot.name}\n{_listed(slot)}" if slot.name else _listed(slot)
        for key, slot in slots.items()
        if slot.rules and not (key and key in markers)
    )

    def text_for(marker: re.Match[str]) -> str:
        key = slot_key(marker[1] or "")
        return rest if not key else _listed(slots[key]) if key in slots else ""

    filled = _MARKER.sub(text_for, prompt)
    if not rest or "" in markers:
        return filled
    return f"{filled.rstrip()}\n\n{rest}\n".lstrip("\n")


def _listed(slot: Slot) -> str:
    return "\n".join(f"- {rule.text}" for rule in slot.rules)
