"""Pydantic's complaints, reworded so that each names the key and the fix."""

import difflib
import typing
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from strop.core.values import clip

MOST_PROBLEMS = 20


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or lists them all."""
    words = list(known)
    close = difflib.get_close_matches(word[:200].lower(), words, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(words)}."


def problems(model: type[BaseModel], error: ValidationError) -> list[str]:
    more = error.error_count() - MOST_PROBLEMS
    told = [_reword(model, detail) for detail in error.errors(include_url=False)[:MOST_PROBLEMS]]
    return told + [f"There are {more:,} more such faults."] * (more > 0)


def _reword(model: type[BaseModel], detail: ErrorDetails) -> str:
    place = [clip(str(part), 200) for part in detail["loc"]]
    key = ".".join(place)
    match detail["type"]:
        case "extra_forbidden":
            return f"`{key}` is not a known key. {_suggest(model, place)}"
        case "missing":
            return f"`{key}` is missing. Add it."
        case "value_error":
            cause = str(detail["ctx"]["error"])
            return f"`{key}` {cause}" if key else cause
        case "literal_error":
            choices = [word.strip("' ") for word in detail["ctx"]["expected"].replace(" or ", ",").split(",")]
            return f"`{key}` cannot be {_shown(detail)}. {nearest(str(detail['input']), choices)}"
        case "model_type" | "dict_type":
            return f"{f'`{key}`' if key else 'It'} should be a table of keys, not {_shown(detail)}."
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
