"""What a write to a watched file means: when it is whole, and which feedback it is."""

import json
from typing import NamedTuple

from strop.core.feedback.items import Feedback, parse
from strop.core.values import digest
from strop.errors import InputError

SETTLE = 0.2  # seconds for which a file must stay as it is
PATIENCE = 10.0  # the same, for a file that shows signs of being unfinished
MOST_BYTES = 2**20


class Written(NamedTuple):
    item: Feedback
    problem: str | None = None


def looks_cut_short(text: str) -> bool:
    """Whether it starts as a JSON object and does not end as one."""
    if not text.lstrip().startswith("{"):
        return False
    try:
        json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return True
    return False


def as_feedback(path: str, modified_ns: int, text: str) -> Written:
    """The id names the write, so that one which is seen twice, or by two watches, is stored once."""
    name = "file-" + digest(path, modified_ns, text)
    result = parse(Feedback, {"id": name, "output": text.strip(), "key": path.rpartition("/")[2]}, path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Written(result)
    if not isinstance(value, dict) or value.keys().isdisjoint({"score", "expected", "comment", "output", "replaces"}):
        return Written(result)
    try:
        item = parse(Feedback, value)
    except InputError as error:
        return Written(result, f"{path} is stored as an ungraded result, since it is not valid feedback: {error}")
    item.id = item.id or name
    return Written(item)
