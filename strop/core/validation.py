"""Pydantic's complaints, reworded so that each names the key and the fix."""

import difflib
import typing
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from strop.core.values import clip

MOST_PROBLEMS = 20
_A_SLIP = 0.75  # how like one of a few choices a word must be, for a guess to help more than the list

_WANTED = {
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "int_from_float": "a whole number",
    "int_parsing_size": "a smaller number",
    "float_parsing": "a valid number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "datetime_from_date_parsing": "a time such as 2026-01-31T09:00:00Z",
    "timezone_aware": "a time with its zone, such as 2026-01-31T09:00:00Z",
}


def nearest(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that suggests the nearest known word, or lists them all."""
    words = list(known)
    close = difflib.get_close_matches(word[:200].lower(), words, n=1, cutoff=likeness)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(words)}."


def problems(model: type[BaseModel], error: ValidationError) -> list[str]:
    more = error.error_count() - MOST_PROBLEMS
    told = [_reword(model, detail) for detail in error.errors(include_url=False)[:MOST_PROBLEMS]]
    return told + [f"There are {more:,} more such faults."] * (more > 0)


def of_request(detail: ErrorDetails) -> str:
    """The place begins with the part of the request, such as `query`, which the field's name makes needless."""
    if detail["type"] == "json_invalid":
        return f"The body is not JSON: {detail['ctx']['error']}, at character {detail['loc'][-1]}."
    return _reword(None, detail | {"loc": detail["loc"][1:] or detail["loc"]})


def _reword(model: type[BaseModel] | None, detail: ErrorDetails) -> str:
    place = [clip(str(part), 200) for part in detail["loc"]]
    key = ".".join(place)
    match detail["type"]:
        case "extra_forbidden":
            return f"`{key}` is not a known key. {_suggest(model, place) if model else 'Leave it out.'}"
        case "missing":
            return f"`{key}` is missing. Add it."
        case "value_error":
            cause = str(detail["ctx"]["error"])
            return f"`{key}` {cause}" if key else cause
        case "literal_error":
            choices = [word.strip("' ") for word in detail["ctx"]["expected"].replace(" or ", ",").split(",")]
            return f"`{key}` cannot be {_shown(detail)}. {nearest(str(detail['input']), choices, _A_SLIP)}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{f'`{key}`' if key else 'It'} should be a table of keys, not {_shown(detail)}."
        case "string_too_long":
            return f"`{key}` may have {detail['ctx']['max_length']:,} characters, and has {len(detail['input']):,}."
        case kind if kind in _WANTED:
            return f"`{key}` should be {_WANTED[kind]}, not {_shown(detail)}."
    message = detail["msg"].removeprefix("Input ").removeprefix("String ").removeprefix("List ")
    return f"`{key}` {message}, not {_shown(detail)}."


def _shown(detail: ErrorDetails) -> str:
    return clip(repr(detail["input"]), 60)


def _tables(annotation: object) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for argument in typing.get_args(annotation) for table in _tables(argument)]


def _suggest(root: type[BaseModel], place: list[str]) -> str:
    table = root
    for part in place[:-1]:
        if part in table.model_fields:
            table = next(iter(_tables(table.model_fields[part].annotation)), table)
    if table is not root and place[-1] in root.model_fields:
        return "It belongs at the top, above the first [table]."
    for name, field in root.model_fields.items():
        if any(place[-1] in other.model_fields for other in _tables(field.annotation)):
            return f"It belongs under [{name}]."
    return nearest(place[-1], table.model_fields)
