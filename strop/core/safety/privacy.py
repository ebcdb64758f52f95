"""Masking secrets and personal details in what Strop sends to a model, or shows."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import chain

from strop.core.safety import sensitive
from strop.core.safety.sensitive import Found, Names
from strop.core.values import Json


def mask(value: Json, names: Collection[str] = ()) -> Json:
    """The value with a label, such as [email], in place of each secret and personal detail."""
    return _mask(value, _finder(frozenset(names)), None)


@lru_cache(maxsize=4)
def _finder(names: frozenset[str]) -> Names:
    """One cycle masks many values with the same authors."""
    return Names(names)


def mask_secrets(text: str) -> str:
    """For source files, whose addresses and names are the owner's own. Lines keep their numbers."""
    return _labelled(text, sensitive.secrets(text, source=True))


def _mask(value: Json, names: Names, label: str | None) -> Json:
    if isinstance(value, dict):
        masked: dict[Json, Json] = {}
        for place, (key, item) in enumerate(value.items(), 1):
            shown = _mask(key, names, None)
            shown = f"{shown} {place}" if shown in masked else shown
            masked[shown] = _mask(item, names, sensitive.field_label(str(key)) or label)
        return masked
    if isinstance(value, list | tuple):
        return [_mask(item, names, label) for item in value]
    if label and value != "" and type(value) in (str, int):
        return f"[{label}]"
    if not isinstance(value, str):
        return value
    finders = (sensitive.secrets, sensitive.details, sensitive.introduced_names, names.find)
    return _labelled(value, chain.from_iterable(find(value) for find in finders))


def _labelled(text: str, found: Iterable[Found]) -> str:
    pieces, done = [], 0
    for start, end, label in sorted(found, key=lambda one: (one.start, -one.end)):
        if start >= done:
            pieces += [text[done:start], f"[{label}]", "\n" * text.count("\n", start, end)]
        done = max(done, end)
    return "".join(pieces) + text[done:]
