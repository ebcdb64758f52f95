"""JSON values as users send them: comparing, hashing and showing them."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

Json: TypeAlias = Any

MAX_DEPTH = 64
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def canonical(value: Json) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest(*values: Json) -> str:
    """A short name for these values that is the same in every process and release."""
    return hashlib.sha256(canonical(values).encode()).hexdigest()[:20]


def chance(*values: Json) -> float:
    """A number in [0, 1) that looks random, and is the same for the same values."""
    return int(digest(*values)[:12], 16) / 16**12


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def clip(value: Json, length: int = 80) -> str:
    text = as_text(value)
    return text if len(text) <= length else text[: length - 1] + "…"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_of(names: Sequence[str], most: int) -> str:
    """As "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def last_line(text: str) -> str:
    """Of a traceback, the line that names the fault."""
    return text.strip().rpartition("\n")[2]


def storable(value: Json, depth: int = 0) -> Json:
    """The value with broken Unicode mended. Raises ValueError for what JSON cannot hold."""
    if isinstance(value, str):
        return value if value.isascii() else _LONE_SURROGATE.sub("\ufffd", value)
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {storable(key): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"holds {value}, which is not a JSON number")
    return value
